"""Decide from their phase coherence whether two aligned waveforms contain the same audio.

A codec, a filter or a gain leaves a constant phase difference in each frequency bin. Two takes of
a steady vowel can have a high cross-correlation, but they stay in phase in a few bins at most.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.acoustic_fingerprints import FFT_LENGTH, compute_band_spectra
from embedstore.audio.intervals import find_true_runs
from embedstore.audio.waveform import Waveform

_HOP_LENGTH = FFT_LENGTH // 2
_FRAMES_PER_BLOCK = 24
_BLOCK_LENGTH = _FRAMES_PER_BLOCK * _HOP_LENGTH  # 0.38 s
_BLOCKS_PER_READ = 128
_ALIGNMENT_RADIUS = SAMPLE_RATE // 2
_MAX_LAG_ERROR = SAMPLE_RATE // 16
_ALIGNMENT_BAND_HZ = (250, 3250)
# The phase-locking value, averaged over the bins, is 0.18 for unrelated blocks. The weighted one
# favours loud bins, so a shared background under different speech does not match.
_MIN_PHASE_LOCKING = 0.3
_MIN_WEIGHTED_PHASE_LOCKING = 0.7
_MIN_ISOLATED_LOCKING = 0.6  # takes of a steady vowel can stay in phase for one block
_MAX_DIFFERENT_WEIGHTED_PHASE_LOCKING = 0.55
_MIN_ACTIVE_ENERGY = 3e-3  # relative to the loudest block; codecs do not preserve quieter ones
# Digital silence can be a constant other than 0, as in A-law. Its spectral leakage is coherent.
_MAX_SILENT_ENERGY = 1e-7  # relative to the loudest block
_MIN_DIVERGENT_BLOCKS = 2
# A shorter overlap counts as this long, so that a beep at both ends of two recordings is no copy.
_MIN_COMPARED_BLOCKS = 6


class SharedInterval(NamedTuple):
    """Samples `start` to `end` of the first waveform, which are `lag` later in the second."""

    start: int
    end: int
    lag: int


class WaveformComparison(NamedTuple):
    intervals: list[SharedInterval]
    matched_seconds: float
    matched_fraction: float  # of the aligned blocks that are not digital silence
    diverges: bool  # whether aligned audio also clearly differs, as after a shared prompt


class _BlockScores(NamedTuple):
    """One value for each block of the first waveform."""

    phase_locking: np.ndarray
    weighted_phase_locking: np.ndarray
    energy: np.ndarray  # the geometric mean of both waveforms'; 0 where they do not overlap


def compare_waveforms(
    first: Waveform, second: Waveform, alignments: Sequence[tuple[int, int]]
) -> WaveformComparison:
    """Compare all that overlaps at each of `alignments`, which are approximate, best first.

    An alignment is a sample index in `first`, and the corresponding one in `second`. A copy with
    cuts has several.
    """
    block_count = first.sample_count // _BLOCK_LENGTH
    is_matched, is_compared, is_different = np.zeros((3, block_count), bool)
    intervals: list[SharedInterval] = []
    diverges = False
    for alignment in alignments:
        lag = _refine_lag(first, second, *alignment)
        scores = _score_blocks(first, second, lag, block_count)
        match_mask = _find_matching_blocks(scores)
        max_energy = scores.energy.max(initial=0)  # a very short waveform has no block
        silent_mask = match_mask & (scores.energy < _MAX_SILENT_ENERGY * max_energy)
        match_mask &= ~silent_mask
        if not (match_mask & ~is_matched).any():
            continue
        different_mask = scores.energy > _MIN_ACTIVE_ENERGY * max_energy
        different_mask &= scores.weighted_phase_locking < _MAX_DIFFERENT_WEIGHTED_PHASE_LOCKING
        for start, end in find_true_runs(~different_mask):
            if len(blocks := (start + np.flatnonzero(match_mask[start:end])) * _BLOCK_LENGTH):
                intervals.append(SharedInterval(blocks[0], blocks[-1] + _BLOCK_LENGTH, lag))
        is_matched |= match_mask
        is_compared |= (scores.energy > 0) & ~silent_mask
        is_different |= different_mask
        diverges = bool(find_true_runs(is_different & ~is_matched, _MIN_DIVERGENT_BLOCKS))
        if not diverges:  # any further alignment is of a sound that recurs
            break
    min_count = min(_MIN_COMPARED_BLOCKS, block_count, second.sample_count // _BLOCK_LENGTH)
    return WaveformComparison(
        intervals,
        matched_seconds=float(is_matched.sum() * _BLOCK_LENGTH / SAMPLE_RATE),
        matched_fraction=float(is_matched.sum() / max(is_compared.sum(), min_count, 1)),
        diverges=diverges,
    )


def _find_matching_blocks(scores: _BlockScores) -> np.ndarray:
    match_mask = scores.phase_locking > _MIN_PHASE_LOCKING
    match_mask &= scores.weighted_phase_locking > _MIN_WEIGHTED_PHASE_LOCKING
    padded_mask = np.pad(match_mask, 1)
    has_matching_neighbour = padded_mask[:-2] | padded_mask[2:]
    return match_mask & (has_matching_neighbour | (scores.phase_locking > _MIN_ISOLATED_LOCKING))


def _read_padded(waveform: Waveform, start: int, end: int) -> np.ndarray:
    """Return samples `start` to `end`, with zeros outside `waveform`."""
    samples = np.zeros(end - start, np.float32)
    inner_start = max(start, 0)
    inner_end = min(end, waveform.sample_count)
    if inner_start < inner_end:
        samples[inner_start - start : inner_end - start] = waveform.read([(inner_start, inner_end)])
    return np.nan_to_num(samples, False, 0, 0, 0)


def _refine_lag(first: Waveform, second: Waveform, first_index: int, second_index: int) -> int:
    """Return the lag at which the whitened cross-correlation (GCC-PHAT) of both excerpts peaks."""
    first_spectrum, second_spectrum = (
        scipy.fft.rfft(_read_padded(waveform, index - _ALIGNMENT_RADIUS, index + _ALIGNMENT_RADIUS))
        for waveform, index in ((first, first_index), (second, second_index))
    )
    frequencies = scipy.fft.rfftfreq(2 * _ALIGNMENT_RADIUS, 1 / SAMPLE_RATE)
    is_in_band = (frequencies > _ALIGNMENT_BAND_HZ[0]) & (frequencies < _ALIGNMENT_BAND_HZ[1])
    correlation = scipy.fft.irfft(np.sign(second_spectrum * first_spectrum.conj()) * is_in_band)
    corrections = np.arange(-_MAX_LAG_ERROR, _MAX_LAG_ERROR + 1)
    return second_index - first_index + int(corrections[np.abs(correlation[corrections]).argmax()])


def _score_blocks(first: Waveform, second: Waveform, lag: int, block_count: int) -> _BlockScores:
    """Score the blocks of `first` of which at least three quarters overlap `second` at `lag`."""
    scores = _BlockScores(*np.zeros((3, block_count)))
    margin = _BLOCK_LENGTH // 4
    first_block = max(-((lag + margin) // _BLOCK_LENGTH), 0)
    end_block = min((second.sample_count + margin - lag) // _BLOCK_LENGTH, block_count)
    for block in range(first_block, end_block, _BLOCKS_PER_READ):
        blocks = slice(block, min(block + _BLOCKS_PER_READ, end_block))
        start = blocks.start * _BLOCK_LENGTH
        end = blocks.stop * _BLOCK_LENGTH + _HOP_LENGTH
        cross_spectra = compute_band_spectra(_read_padded(first, start, end), _HOP_LENGTH).conj()
        cross_spectra *= compute_band_spectra(
            _read_padded(second, start + lag, end + lag), _HOP_LENGTH
        )
        cross_spectra = cross_spectra.reshape(blocks.stop - block, _FRAMES_PER_BLOCK, -1)
        magnitudes = np.abs(cross_spectra)
        phases = np.sign(cross_spectra)
        weights = np.sqrt(magnitudes)
        scores.phase_locking[blocks] = np.abs(phases.mean(1)).mean(1)
        weighted_sums = np.abs((phases * weights).sum(1)).sum(1)
        scores.weighted_phase_locking[blocks] = weighted_sums / (weights.sum((1, 2)) + 1e-30)
        scores.energy[blocks] = magnitudes.sum((1, 2))
    return scores
