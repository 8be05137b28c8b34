"""The Praat analyses that `prosody` and `phonation` share: pitch, its range, and perturbation."""

from typing import NamedTuple

import numpy as np
import parselmouth
from parselmouth import praat

from embedstore.audio import SAMPLE_RATE

PITCH_STEP_SECONDS = 0.01
COARSE_STEP_SECONDS = 0.04
MIN_SAMPLE_COUNT = SAMPLE_RATE // 8  # Praat rejects a sound shorter than its analysis window
MIN_FRAME_COUNT = 5  # for a statistic

_MIN_PITCH_HZ = 50.0
_MAX_PITCH_HZ = 1100.0
# With Praat's default of 0.01, a subharmonic 20 dB below the fundamental halves the estimate.
_COARSE_OCTAVE_COST = 0.035
_OCTAVE_TOLERANCE = 0.125  # in octaves
_MIN_UPPER_OCTAVE_FRACTION = 0.15
# Praat's defaults for jitter and shimmer: the time range (0, 0 is all), the shortest and longest
# period in seconds, and the maximum period factor.
_PERIOD_ARGUMENTS = (0, 0, 0.0001, 0.02, 1.3)
_MAX_AMPLITUDE_FACTOR = 1.6


class PitchRange(NamedTuple):
    floor_hz: float
    ceiling_hz: float


def estimate_coarse_pitch(sound: parselmouth.Sound) -> np.ndarray:
    """Return the F0 in Hz of the voiced frames, from a coarse search of every voice's range."""
    pitch = sound.to_pitch_ac(
        COARSE_STEP_SECONDS,
        _MIN_PITCH_HZ,
        octave_cost=_COARSE_OCTAVE_COST,
        pitch_ceiling=_MAX_PITCH_HZ,
    )
    frequencies = pitch.selected_array["frequency"]
    return frequencies[frequencies > 0]


def fit_vowel_pitch_range(coarse_hz: np.ndarray) -> PitchRange:
    """Return a range around the non-empty `coarse_hz`, which excludes a steady voice's octaves."""
    octaves = np.log2(coarse_hz / np.quantile(coarse_hz, 0.5, method="higher"))
    if np.mean(np.abs(octaves - 1) < _OCTAVE_TOLERANCE) >= _MIN_UPPER_OCTAVE_FRACTION:
        octaves -= 1  # a rough voice doubles its period for much of the vowel
    low_hz, high_hz = np.quantile(coarse_hz[np.abs(octaves) < 1 - _OCTAVE_TOLERANCE], [0.1, 0.9])
    return PitchRange(max(0.7 * low_hz, _MIN_PITCH_HZ), 1.5 * high_hz)


def track_pitch(sound: parselmouth.Sound, pitch_range: PitchRange) -> parselmouth.Pitch:
    return sound.to_pitch_ac(
        PITCH_STEP_SECONDS, pitch_range.floor_hz, pitch_ceiling=pitch_range.ceiling_hz
    )


def summarize_pitch(pitch_hz: np.ndarray) -> dict[str, float]:
    """Return the pitch columns for the F0 of the voiced frames."""
    semitones = 12 * np.log2(pitch_hz)
    low_semitones, high_semitones = np.quantile(semitones, [0.1, 0.9])
    return {
        "pitch_hz": float(np.median(pitch_hz)),
        "pitch_sd_semitones": semitones.std(),
        "pitch_range_semitones": high_semitones - low_semitones,
    }


class GlottalCycles:
    """The pulses of `sound`. `measure` is the name in Praat's command, such as "local"."""

    def __init__(self, sound: parselmouth.Sound, pitch: parselmouth.Pitch) -> None:
        self._sound = sound
        self._pulses = praat.call([sound, pitch], "To PointProcess (cc)")

    def measure_jitter(self, measure: str) -> float:
        return praat.call(self._pulses, f"Get jitter ({measure})", *_PERIOD_ARGUMENTS)

    def measure_shimmer(self, measure: str) -> float:
        return praat.call(
            [self._sound, self._pulses],
            f"Get shimmer ({measure})",
            *_PERIOD_ARGUMENTS,
            _MAX_AMPLITUDE_FACTOR,
        )
