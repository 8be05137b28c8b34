"""Acoustic fingerprints: binary codes that survive transcoding, resampling, gain and trimming.

The bits are those of Haitsma and Kalker (ISMIR 2002): the signs of log band energies, differenced
over frequency and over time. They describe fluctuation, so takes of one sustained vowel differ.
Codes are computed only at anchors, the local energy maxima, which do not depend on the start time.
"""

from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from embedstore.audio.waveform import Waveform

FFT_LENGTH = 512
FINGERPRINT_HOP_LENGTH = 128
CODE_BYTES = 32  # 16 band differences by 16 time differences
# FFT bins from 250 to 3,250 Hz, which telephone audio keeps. The 17 bands widen as on a mel scale.
_BAND_EDGES = np.round(np.geomspace(16, 112, 18)).astype(int) - 8
_WINDOW = np.hanning(FFT_LENGTH).astype(np.float32)
_CODE_FRAME_OFFSETS = np.arange(-40, 41, 5)  # 0.64 s around the anchor
_BAND_SMOOTHING_FRAMES = 2.5
_ENERGY_SMOOTHING_FRAMES = 1.5
_ANCHOR_RADIUS_FRAMES = 7
_EDGE_MARGIN_FRAMES = 20
# An anchor has at least this fraction of the maximum energy within 2 s, which excludes pauses.
_MIN_ANCHOR_ENERGY = 3e-3
_LEVEL_RADIUS_FRAMES = 250
# It also has this fraction of a high percentile of the waveform's energies, which excludes long
# pauses. A codec can fill those with looped comfort noise that unrelated recordings share.
_MIN_GLOBAL_ANCHOR_ENERGY = 3e-4
_GLOBAL_LEVEL_PERCENTILE = 99  # not the maximum, which may be a click
_ENERGY_FLOOR = 1e-5  # relative to the loudest band of a code
_BLOCK_FRAMES = 2048


class AcousticFingerprint(NamedTuple):
    """The anchors of one waveform."""

    codes: np.ndarray  # uint8 (anchors, CODE_BYTES)
    frames: np.ndarray  # int32 (anchors,), in units of FINGERPRINT_HOP_LENGTH
    is_silent: bool  # whether it is digital silence


def compute_band_spectra(samples: np.ndarray, hop_length: int) -> np.ndarray:
    """Return the complex STFT (frames, bins) of `samples` from 250 to 3,250 Hz."""
    frames = sliding_window_view(samples, FFT_LENGTH)[::hop_length]
    return scipy.fft.rfft(frames * _WINDOW, overwrite_x=True)[:, _BAND_EDGES[0] : _BAND_EDGES[-1]]


def compute_acoustic_fingerprint(waveform: Waveform) -> AcousticFingerprint:
    """Return about four anchors for each second of `waveform` that is not a pause."""
    from scipy.ndimage import gaussian_filter1d, maximum_filter1d

    band_energies = _compute_band_energies(waveform)
    frame_count = len(band_energies)
    # The lowest band is left out, because a telephone's high-pass filter would move the maxima.
    energies = gaussian_filter1d(band_energies[:, 1:].sum(1), _ENERGY_SMOOTHING_FRAMES)
    is_anchor = energies == maximum_filter1d(energies, 2 * _ANCHOR_RADIUS_FRAMES + 1)
    is_anchor &= np.diff(energies, prepend=0) > 0  # one anchor for each plateau
    levels = maximum_filter1d(energies, 2 * _LEVEL_RADIUS_FRAMES + 1)
    global_level = np.percentile(energies, _GLOBAL_LEVEL_PERCENTILE) if frame_count else 0.0
    is_anchor &= energies > _MIN_GLOBAL_ANCHOR_ENERGY * global_level
    frames = np.flatnonzero(is_anchor & (energies > _MIN_ANCHOR_ENERGY * levels))
    margin = min(_EDGE_MARGIN_FRAMES, frame_count // 5)
    frames = frames[(frames >= margin) & (frames < frame_count - margin)].astype(np.int32)
    if not len(frames):
        is_silent = frame_count > 0 and not band_energies.any()
        return AcousticFingerprint(np.empty((0, CODE_BYTES), np.uint8), frames, is_silent)

    padding = _CODE_FRAME_OFFSETS[-1]
    smoothed = gaussian_filter1d(band_energies, _BAND_SMOOTHING_FRAMES, axis=0)
    smoothed = np.pad(smoothed, ((padding, padding), (0, 0)), "reflect")
    patches = smoothed[frames[:, None] + padding + _CODE_FRAME_OFFSETS]  # (anchors, times, bands)
    patches /= patches.max((1, 2), keepdims=True)
    bits = np.diff(np.diff(np.log(patches + _ENERGY_FLOOR), axis=1), axis=2) > 0
    return AcousticFingerprint(np.packbits(bits.reshape(len(frames), -1), axis=1), frames, False)


def _compute_band_energies(waveform: Waveform) -> np.ndarray:
    """Return float32 (frames, bands), reading `waveform` in blocks."""
    blocks = [np.empty((0, len(_BAND_EDGES) - 1), np.float32)]
    block_length = _BLOCK_FRAMES * FINGERPRINT_HOP_LENGTH
    for start in range(0, waveform.sample_count - FFT_LENGTH + 1, block_length):
        end = min(start + block_length + FFT_LENGTH - 1, waveform.sample_count)
        samples = np.nan_to_num(waveform.read([(start, end)]), False, 0, 0, 0)
        powers = np.square(np.abs(compute_band_spectra(samples, FINGERPRINT_HOP_LENGTH)))
        blocks.append(np.add.reduceat(powers, _BAND_EDGES[:-1] - _BAND_EDGES[0], axis=1))
    return np.concatenate(blocks)
