"""Pitch, loudness, speaking rate and voice quality from Praat's algorithms, and pauses from VAD."""

import numpy as np
import parselmouth
from scipy.signal import find_peaks

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import sum_lengths
from embedstore.audio.vad.detection import SpeechActivity, detect_speech
from embedstore.audio.vad.timing import SpeakerTimeline
from embedstore.audio.vad.vowels import has_steady_spectrum
from embedstore.audio.waveform import Waveform
from embedstore.encoders.handcrafted import praat_voice
from embedstore.encoders.handcrafted.config import ProsodyArchitecture
from embedstore.encoders.handcrafted.praat_voice import (
    MIN_FRAME_COUNT,
    MIN_SAMPLE_COUNT,
    PITCH_STEP_SECONDS,
    PitchRange,
)

_SPEECH_PITCH_RANGE = PitchRange(65.0, 500.0)
_MIN_VOWEL_VOICED_FRACTION = 0.75


def compute_features(waveform: np.ndarray) -> list[float]:
    """Return the values of `ProsodyArchitecture.COLUMNS` for 16 kHz audio, NaN if undefined."""
    activity = detect_speech(Waveform.from_samples(waveform))
    speech_intervals = activity.intervals
    whole_clip = [(0, len(waveform))]
    timing_features = SpeakerTimeline(speech_intervals, whole_clip).measure_timing(whole_clip)
    features = {}
    if len(waveform) >= MIN_SAMPLE_COUNT and speech_intervals and np.isfinite(waveform).all():
        features = _compute_acoustic_features(waveform, activity)
    acoustic_columns = ProsodyArchitecture.COLUMNS[: -len(timing_features)]
    return [*(features.get(column, np.nan) for column in acoustic_columns), *timing_features]


def _compute_acoustic_features(waveform: np.ndarray, activity: SpeechActivity) -> dict[str, float]:
    """Return features by column name, omitting those that have too few frames.

    A sustained vowel has no syllables, so it has a pitch but no speaking rate.
    """

    def is_speech(times: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.ravel(activity.intervals), times * SAMPLE_RATE) % 2 == 1

    sound = parselmouth.Sound(waveform.astype(float), SAMPLE_RATE)
    coarse_hz = praat_voice.estimate_coarse_pitch(sound)
    is_vowel = _is_vowel(waveform, activity, len(coarse_hz) * praat_voice.COARSE_STEP_SECONDS)
    pitch = praat_voice.track_pitch(sound, _fit_pitch_range(coarse_hz, is_vowel))
    intensity = sound.to_intensity()
    is_voiced = (pitch.selected_array["frequency"] > 0) & is_speech(pitch.xs())

    speech_seconds = sum_lengths(activity.intervals) / SAMPLE_RATE
    features = {"voiced_share": is_voiced.sum() * PITCH_STEP_SECONDS / speech_seconds}
    if not is_vowel:
        features["speaking_rate"] = _count_syllables(intensity, pitch, is_voiced) / speech_seconds
    levels_db = intensity.values[0]
    speech_levels_db = levels_db[is_speech(intensity.xs()) & (levels_db > levels_db.max() - 40)]
    if len(speech_levels_db) >= MIN_FRAME_COUNT:
        features["loudness_sd_db"] = speech_levels_db.std()
    if is_voiced.sum() >= MIN_FRAME_COUNT:
        features |= _compute_voice_features(sound, pitch, is_voiced)
    return features


def _is_vowel(waveform: np.ndarray, activity: SpeechActivity, voiced_seconds: float) -> bool:
    """Return whether the speech in `waveform` is sustained vowels, and not syllables."""
    speech_sample_count = sum_lengths(activity.intervals)
    is_steady = has_steady_spectrum(waveform, activity.intervals)
    if is_steady is None:  # the VAD keeps only the onset of a very hoarse vowel
        is_onset = activity.loud_nonspeech_samples > speech_sample_count
        return is_onset and bool(has_steady_spectrum(waveform, [(0, len(waveform))]))
    # Speech in loud noise has a steady spectrum too, but less of it is voiced.
    voiced_fraction = voiced_seconds * SAMPLE_RATE / speech_sample_count
    return is_steady and voiced_fraction > _MIN_VOWEL_VOICED_FRACTION


def _fit_pitch_range(coarse_hz: np.ndarray, is_vowel: bool) -> PitchRange:
    """Return a narrow range for a vowel. For speech, widen the usual one if the voice needs it."""
    if len(coarse_hz) < MIN_FRAME_COUNT:
        return _SPEECH_PITCH_RANGE
    if is_vowel:
        return praat_voice.fit_vowel_pitch_range(coarse_hz)
    floor_hz, ceiling_hz = _SPEECH_PITCH_RANGE
    median_hz, upper_quartile_hz, high_hz = np.quantile(coarse_hz, [0.5, 0.75, 0.9])
    if high_hz > ceiling_hz:  # the quartile is robust to fricatives that seem to be voiced
        ceiling_hz = max(ceiling_hz, 1.5 * upper_quartile_hz)
    return PitchRange(min(floor_hz, 0.75 * median_hz), ceiling_hz)


def _count_syllables(
    intensity: parselmouth.Intensity, pitch: parselmouth.Pitch, is_voiced: np.ndarray
) -> int:
    """Count the voiced intensity peaks (de Jong and Wempe, 2009)."""
    levels_db = intensity.values[0]
    peak_indices, _ = find_peaks(levels_db, np.quantile(levels_db, 0.99) - 25, prominence=2)
    return int((np.interp(intensity.xs()[peak_indices], pitch.xs(), is_voiced) > 0).sum())


def _compute_voice_features(
    sound: parselmouth.Sound, pitch: parselmouth.Pitch, is_voiced: np.ndarray
) -> dict[str, float]:
    """Return the pitch statistics and voice quality. `is_voiced` masks the frames of `pitch`."""
    periodicity = pitch.selected_array["strength"][is_voiced].clip(1e-6, 1 - 1e-6)
    cycles = praat_voice.GlottalCycles(sound, pitch)
    return praat_voice.summarize_pitch(pitch.selected_array["frequency"][is_voiced]) | {
        "jitter": cycles.measure_jitter("local"),
        "shimmer": cycles.measure_shimmer("local"),
        "hnr_db": np.mean(10 * np.log10(periodicity / (1 - periodicity))),
    }
