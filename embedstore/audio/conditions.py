"""Measure recording conditions with features that depend as little as possible on the voice."""

import math
import statistics
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval
from embedstore.audio.reverberation import REVERBERATION_COLUMNS, measure_reverberation
from embedstore.audio.waveform import SourceFormat, Waveform

_FRAME_LENGTH = 1024  # 64 ms: long enough to resolve mains hum from adjacent frequencies
_HOP_LENGTH = _FRAME_LENGTH // 2
_WINDOW = np.blackman(_FRAME_LENGTH).astype(np.float32)
_POWER_SCALE = _FRAME_LENGTH**2 / np.square(_WINDOW).sum()
# Long audio is sampled in evenly spaced blocks, about two minutes in total.
_HOPS_PER_BLOCK = 64
_BLOCK_LENGTH = _HOPS_PER_BLOCK * _HOP_LENGTH
_MAX_BLOCK_COUNT = 60
_POWER_FLOOR = 1e-12  # -120 dB, below 16-bit quantization noise
_DECIBELS_PER_LOG_POWER = 10 / math.log(10)
_MAX_AMPLITUDE = 1e12
# In FFT bins of 15.6 Hz. Bands are narrow around mains hum, and about a quarter octave elsewhere.
_BAND_EDGE_BINS = np.r_[
    [1, 3, 5, 7, 9, 11, 14, 17, 21, 26, 33, 42, 53, 66, 82, 102, 126, 154],
    [186, 218, 250, 282, 314, 346, 378, 410, 442, 468, 490, 512],
]
_BAND_WIDTH_BINS = np.diff(_BAND_EDGE_BINS)
_BAND_EDGES_HZ = np.round(_BAND_EDGE_BINS * SAMPLE_RATE / _FRAME_LENGTH).astype(int)
_HIGH_FREQUENCY_BINS = slice(160, 480)  # from 2.5 kHz, where the voice's harmonics have decayed
_HUM_BINS = np.outer((50, 60), (1, 2, 3)) * _FRAME_LENGTH / SAMPLE_RATE  # (mains, harmonics)
_LOSSLESS_CODEC_PREFIXES = ("pcm_s", "pcm_f", "flac", "alac", "wavpack", "wmalossless")

FILE_FORMAT_GROUP = "file format"  # its columns are categorical
BACKGROUND_GROUP = "background noise"
REVERBERATION_GROUP = "reverberation"
BACKGROUND_COLUMNS = [f"background {hertz} Hz" for hertz in _BAND_EDGES_HZ[:-1]]
# Each condition that can differ between recordings, as reports name it, and its columns.
CONDITION_GROUPS = {
    BACKGROUND_GROUP: BACKGROUND_COLUMNS,
    "hum": ["hum 50 Hz", "hum 60 Hz"],
    "bandwidth": ["highest", "fall"],
    "compression": ["lossy", "gated", *(f"holes {band}" for band in range(4))],
    "clipping": ["clipping"],
    REVERBERATION_GROUP: REVERBERATION_COLUMNS,
    FILE_FORMAT_GROUP: ["codec", "rate", "channels"],
}
DURATION_COLUMN = "recording seconds"
LEVEL_COLUMN = "level"
CONDITION_COLUMNS = [
    *(column for columns in CONDITION_GROUPS.values() for column in columns),
    DURATION_COLUMN,
    LEVEL_COLUMN,
]

_conditions_by_waveform: WeakKeyDictionary[Waveform, np.ndarray] = WeakKeyDictionary()


class _Hops(NamedTuple):
    samples: np.ndarray  # (hops, _HOP_LENGTH), read-only
    powers: np.ndarray  # of each hop, without its mean
    peak_amplitude: float


def measure_conditions(waveform: Waveform, spans: Sequence[Interval]) -> np.ndarray:
    """Return float32 CONDITION_COLUMNS for the segment at `spans`: levels in dBFS, NaN if unknown.

    Only LEVEL_COLUMN is measured on the segment. The rest are measured on the whole `waveform`,
    because a segment may contain no pause.
    """
    hops = _read_hops(waveform, spans)
    if waveform not in _conditions_by_waveform:
        whole_spans = [(0, waveform.sample_count)]
        recording_hops = hops if spans == whole_spans else _read_hops(waveform, whole_spans)
        _conditions_by_waveform[waveform] = _measure_recording(waveform, *recording_hops)
    louder_half = np.sort(hops.powers)[len(hops.powers) // 2 :]  # pauses must not lower the level
    level_db = _to_decibels(_average_last_axis(louder_half))
    return np.concatenate([_conditions_by_waveform[waveform], [level_db]], dtype=np.float32)


def _measure_recording(
    waveform: Waveform, hops: np.ndarray, hop_powers: np.ndarray, peak_amplitude: float
) -> np.ndarray:
    """Return all of CONDITION_COLUMNS except LEVEL_COLUMN."""
    frame_indices = _sort_frames_by_power(hop_powers, waveform.sample_count)
    if not len(frame_indices):
        return np.full(len(CONDITION_COLUMNS) - 1, np.nan, np.float32)
    quietest_tenth = frame_indices[: max(len(frame_indices) // 10, 1)]
    louder_half = frame_indices[len(frame_indices) // 2 :]
    sampled_loud_frames = louder_half[:: 1 + len(louder_half) // 24]
    spectra = _compute_power_spectra(hops, np.concatenate([quietest_tenth, sampled_loud_frames]))
    quiet_spectrum = _average_last_axis(spectra[: len(quietest_tenth)].T)
    loud_spectra = spectra[len(quietest_tenth) :]
    is_lossy, *format_values = _encode_source_format(waveform.source_format)
    has_digital_silence = not hop_powers.all()
    block_count = _MAX_BLOCK_COUNT if _is_sampled(len(hops), waveform.sample_count) else 1
    values = [
        *_measure_band_levels(quiet_spectrum).tolist(),
        *_measure_hum(quiet_spectrum),
        *_measure_bandwidth(_average_last_axis(loud_spectra.T)),
        is_lossy,
        has_digital_silence,
        *_measure_spectral_holes(loud_spectra),
        _measure_clipping(hops, peak_amplitude),
        *measure_reverberation(hops.reshape(block_count, -1)),
        *format_values,
        waveform.sample_count / SAMPLE_RATE,
    ]
    return np.array(values, np.float32)


def _read_hops(waveform: Waveform, spans: Sequence[Interval]) -> _Hops:
    """Return the audio at `spans`, or blocks of it if it is long, in whole hops."""
    block_starts = [
        offset
        for start, end in spans
        for offset in range(start, end - _BLOCK_LENGTH, _BLOCK_LENGTH)
    ]
    if len(block_starts) > _MAX_BLOCK_COUNT:
        sampled_starts = [
            block_starts[index * len(block_starts) // _MAX_BLOCK_COUNT]
            for index in range(_MAX_BLOCK_COUNT)
        ]
        spans = [(start, start + _BLOCK_LENGTH) for start in sampled_starts]
    samples = waveform.get_view(spans)
    if len(samples) < _FRAME_LENGTH:
        samples = np.resize(samples, _FRAME_LENGTH)
    else:
        samples = samples[: len(samples) // _HOP_LENGTH * _HOP_LENGTH]
    peak_amplitude = max(-samples.min(), samples.max())
    if not peak_amplitude < _MAX_AMPLITUDE:  # only samples inside segments have been validated
        samples = np.nan_to_num(samples).clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)
        peak_amplitude = np.abs(samples).max()
    hops = samples.reshape(-1, _HOP_LENGTH)
    centered = hops - np.vecdot(hops, _get_mean_weights(_HOP_LENGTH))[:, None]
    return _Hops(hops, np.vecdot(centered, centered) / _HOP_LENGTH, peak_amplitude)


def _is_sampled(hop_count: int, sample_count: int) -> bool:
    """Return whether `_read_hops` read separate blocks of a recording, and not all of it."""
    return hop_count * _HOP_LENGTH < sample_count - _HOP_LENGTH


def _sort_frames_by_power(hop_powers: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the indices of the usable frames, quietest first. Frame i is hops i and i + 1."""
    # Digital silence comes from editing, so it does not represent the background.
    is_usable = (hop_powers[:-1] > 0) & (hop_powers[1:] > 0)
    if _is_sampled(len(hop_powers), sample_count):  # these frames straddle two blocks
        is_usable[_HOPS_PER_BLOCK - 1 :: _HOPS_PER_BLOCK] = False
    frame_powers = hop_powers[:-1] + hop_powers[1:]
    return np.flatnonzero(is_usable)[np.argsort(frame_powers[is_usable])]


def _compute_power_spectra(hops: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    frames = hops[frame_indices[:, None] + (0, 1)].reshape(-1, _FRAME_LENGTH)
    frames -= _average_last_axis(frames)[:, None]
    frames *= _WINDOW
    # Without a normalization, NumPy converts to float64 and back.
    squares = np.square(np.fft.rfft(frames, norm="forward").view(np.float32))
    return (squares[:, ::2] + squares[:, 1::2]) * _POWER_SCALE


def _average_last_axis(values: np.ndarray) -> np.ndarray:
    """As `values.mean(-1)`, whose overhead on a short clip's small arrays exceeds its work."""
    return values @ _get_mean_weights(values.shape[-1])


@lru_cache(256)
def _get_mean_weights(length: int) -> np.ndarray:
    return np.full(length, 1 / length, np.float32)


def _to_decibels(power: np.ndarray) -> np.ndarray:
    # Without AVX-512, NumPy has SIMD code for `log` but not for `log10`.
    return _DECIBELS_PER_LOG_POWER * np.log(power + _POWER_FLOOR)


def _encode_source_format(source_format: SourceFormat | None) -> list[float]:
    """Return the columns `lossy`, `codec`, `rate` and `channels`."""
    if source_format is None:
        return [np.nan] * 4
    codec_name, sample_rate, channel_count = source_format
    is_lossy = not codec_name.startswith(_LOSSLESS_CODEC_PREFIXES)
    codec_hash = zlib.crc32(codec_name.encode()) % 2**24  # exact in float32
    return [is_lossy, codec_hash, sample_rate, channel_count]


def _measure_band_levels(spectrum: np.ndarray) -> np.ndarray:
    band_powers = np.add.reduceat(spectrum[:-1], _BAND_EDGE_BINS[:-1])
    return _to_decibels(band_powers / _BAND_WIDTH_BINS)


def _measure_hum(spectrum: np.ndarray) -> list[float]:
    """Return how far the first three harmonics of 50 and 60 Hz exceed their range, in dB."""
    levels_db = _to_decibels(spectrum[:24])
    baseline_db = statistics.median(levels_db[2:].tolist())
    harmonic_levels_db = np.interp(_HUM_BINS, np.arange(len(levels_db)), levels_db)
    return (harmonic_levels_db.max(1) - baseline_db).tolist()


def _measure_bandwidth(spectrum: np.ndarray) -> list[float]:
    """Return the spectrum's upper limit in octaves, and its steepest roll-off in dB."""
    levels_db = _to_decibels(_average_last_axis(spectrum[:-1].reshape(-1, 8)))
    occupied_band_count = np.flatnonzero(levels_db >= levels_db.max() - 60)[-1] + 1
    # The envelope keeps a dip between formants from counting as a filter's edge.
    envelope_db = np.maximum.accumulate(levels_db[::-1])[::-1]
    return [np.log2(occupied_band_count), (envelope_db[12:-6] - envelope_db[16:-2]).max()]


def _measure_spectral_holes(spectra: np.ndarray) -> np.ndarray:
    """Return the depth in dB of the dips left by perceptual codecs, in four high bands."""
    bin_groups = spectra[:, _HIGH_FREQUENCY_BINS].reshape(-1, 16)
    depths_db = _to_decibels(_average_last_axis(bin_groups))
    depths_db -= _average_last_axis(_to_decibels(bin_groups))
    return _average_last_axis(_average_last_axis(depths_db.reshape(len(spectra), 4, -1)).T)


def _measure_clipping(samples: np.ndarray, peak_amplitude: float) -> float:
    """Return log10(1 + the number of samples per 10,000 that are at the peak amplitude)."""
    threshold = 0.999 * peak_amplitude
    peak_count = int(np.count_nonzero(samples > threshold) + np.count_nonzero(samples < -threshold))
    clipped_count = max(peak_count - 4, 0)  # even an unclipped peak spans a few samples
    return math.log10(1 + clipped_count * 1e4 / samples.size)
