"""Detect sustained vowels, which a VAD trained on conversation rejects after about a second."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval

_FRAME_LENGTH = 1024
_HOP_LENGTH = 512
_FFT_LENGTH = 2 * _FRAME_LENGTH
_PITCH_LAGS = slice(SAMPLE_RATE // 500, SAMPLE_RATE // 65)  # 65 to 500 Hz, in samples
_MIN_AUTOCORRELATION = 0.55
_MIN_HARMONIC_COUNT = 2  # a high /i/ has little besides its fundamental, but a tone has nothing
_MIN_VOICED_FRACTION = 0.6
# The median relative deviation of the period. Machine noise has less, and a melody has more.
_MIN_PERIOD_DEVIATION = 0.001
_MAX_PERIOD_DEVIATION = 0.2

_BAND_EDGES = (np.array([60, 500, 1000, 1500, 2200, 3000, 4000]) * _FFT_LENGTH) // SAMPLE_RATE
_SYLLABLE_LAG_FRAMES = 6  # 0.2 s
_MIN_COMPARED_FRAMES = 10
_MAX_COMPARED_SAMPLES = 10 * SAMPLE_RATE  # of each interval
_MAX_STEADY_CHANGE_DB = 6.5  # patients' vowels measure up to 5.7 dB, and speech from 8.7 dB


def is_sustained_vowel(samples: np.ndarray) -> bool:
    """Return whether `samples` are mostly periodic and harmonic, with a voice's pitch variation."""
    window = np.hanning(_FRAME_LENGTH)
    frames = sliding_window_view(samples, _FRAME_LENGTH)[::_HOP_LENGTH]
    power_spectra = _compute_power_spectra((frames - frames.mean(1, keepdims=True)) * window)
    periods, autocorrelations = _estimate_periods(power_spectra, window)
    harmonic_counts = _count_harmonics(power_spectra, periods)
    is_voiced = (autocorrelations > _MIN_AUTOCORRELATION) & (harmonic_counts >= _MIN_HARMONIC_COUNT)
    if is_voiced.mean() < _MIN_VOICED_FRACTION:
        return False
    voiced_periods = periods[is_voiced]
    deviation = np.median(np.abs(voiced_periods / np.median(voiced_periods) - 1))
    return _MIN_PERIOD_DEVIATION < deviation < _MAX_PERIOD_DEVIATION


def has_steady_spectrum(samples: np.ndarray, intervals: Sequence[Interval]) -> bool | None:
    """Return whether the band levels within `intervals` change little over a syllable's length.

    Returns None if `intervals` are too short to tell.
    """
    changes_db: list[float] = []
    for start, end in intervals:
        excerpt = samples[start:end][:_MAX_COMPARED_SAMPLES]
        if len(excerpt) < _FRAME_LENGTH:
            continue
        frames = sliding_window_view(excerpt, _FRAME_LENGTH)[::_HOP_LENGTH]
        power_spectra = _compute_power_spectra(frames * np.hanning(_FRAME_LENGTH))
        band_powers = np.add.reduceat(power_spectra, _BAND_EDGES, axis=1)[:, :-1]
        levels_db = 10 * np.log10(band_powers + 1e-20)
        differences_db = levels_db[_SYLLABLE_LAG_FRAMES:] - levels_db[:-_SYLLABLE_LAG_FRAMES]
        changes_db += np.sqrt(np.mean(differences_db**2, axis=1)).tolist()
    if len(changes_db) < _MIN_COMPARED_FRAMES:
        return None
    return bool(np.median(changes_db) < _MAX_STEADY_CHANGE_DB)


def _compute_power_spectra(frames: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.rfft(frames, _FFT_LENGTH)) ** 2


def _estimate_periods(
    power_spectra: np.ndarray, window: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's pitch period in samples, and its normalized autocorrelation there."""
    lag_count = _PITCH_LAGS.stop + 1
    window_autocorrelation = np.fft.irfft(_compute_power_spectra(window))[:lag_count]
    autocorrelations = np.fft.irfft(power_spectra)[:, :lag_count] / window_autocorrelation
    autocorrelations /= np.maximum(autocorrelations[:, :1], 1e-20)
    # A penalty on long lags selects the period rather than a multiple of it.
    penalized = autocorrelations * np.linspace(1, 0.8, lag_count)
    lags = penalized[:, _PITCH_LAGS].argmax(1) + _PITCH_LAGS.start
    # Parabolic interpolation around the peak.
    frame_indices = np.arange(len(power_spectra))
    before, peak, after = (autocorrelations[frame_indices, lags + step] for step in (-1, 0, 1))
    offsets = (after - before) / np.maximum(4 * peak - 2 * (before + after), 1e-9)
    return lags + offsets.clip(-1, 1), peak


def _count_harmonics(power_spectra: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return how many of each frame's first eight harmonics are prominent."""
    frame_indices = np.arange(len(power_spectra))[:, None]

    def get_powers(pitch_multiples: np.ndarray) -> np.ndarray:
        bins = (_FFT_LENGTH * pitch_multiples / periods[:, None]).round().astype(int)
        return power_spectra[frame_indices, bins]

    harmonic_powers = get_powers(np.arange(1, 9))
    valley_powers = get_powers(np.arange(1, 9) + 0.5)
    is_above_valley = harmonic_powers > 8 * valley_powers
    is_audible = harmonic_powers > 1e-5 * harmonic_powers.max(1, keepdims=True)
    return (is_above_valley & is_audible).sum(1)
