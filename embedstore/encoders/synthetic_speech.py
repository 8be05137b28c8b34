"""A deterministic speech-like signal, to calibrate and check encoders without a real recording.

int8 calibration uses it, so any change to the signal changes stored int8 vectors.
"""

import numpy as np

from embedstore.audio import SAMPLE_RATE

# One letter per 125 ms unit: vowel, fricative or pause.
_UNIT_SEQUENCE = "pvfvvpvvfvppvfvvvfpvvfvp"
_RMS_BY_UNIT = {"v": 0.1, "f": 0.02, "p": 0.001}
_UNIT_SAMPLES = SAMPLE_RATE // 8


def make_test_signal() -> np.ndarray:
    """Return 3 s of synthetic vowels, fricatives and pauses, as 16 kHz float32."""
    rng = np.random.RandomState(0)
    units = []
    for kind in _UNIT_SEQUENCE:
        unit = _synthesize_unit(rng, is_voiced=kind == "v")
        units.append(unit / unit.std() * _RMS_BY_UNIT[kind])
    return np.concatenate(units).astype(np.float32)


def _synthesize_unit(rng: np.random.RandomState, is_voiced: bool) -> np.ndarray:
    """Filter a sawtooth, or white noise, through three random formants."""
    if is_voiced:
        times = np.arange(_UNIT_SAMPLES) / SAMPLE_RATE
        source = times * rng.uniform(90, 260) % 1 - 0.5
    else:
        source = rng.randn(_UNIT_SAMPLES)
    formants_hz = rng.uniform((250, 900, 2300), (850, 2200, 3200)) * (1 if is_voiced else 2.2)
    bandwidth_hz = 70 if is_voiced else 600
    frequencies = np.fft.rfftfreq(_UNIT_SAMPLES, 1 / SAMPLE_RATE)
    envelope = (1 / (1 + ((frequencies[:, None] - formants_hz) / bandwidth_hz) ** 2)).sum(1)
    return np.fft.irfft(np.fft.rfft(source) * envelope) * np.hanning(_UNIT_SAMPLES) ** 0.5
