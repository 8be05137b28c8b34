"""Estimate a store's distributions of same-speaker and different-speaker search scores.

A transform's scores are optimistic on the clips that it was fitted on, so each trial fits its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.embedding.arrays import normalize_l2
from embedstore.search import sampling, voiceprint
from embedstore.search.results import ScoreDistribution, ScorePercentiles
from embedstore.store.features import Features

_MAX_SPEAKER_COUNT = voiceprint.MAX_FIT_ROWS // sampling.MAX_CLIPS_PER_SPEAKER
# A smaller sample has few pairs and quick trials, so its trials are repeated.
_SMALL_SAMPLE_ROWS = 500
_REPEAT_COUNT = 3
_QUANTILES = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class _ClipSample:
    rows: np.ndarray
    speakers: np.ndarray  # consecutive indices from 0
    overlap_mask: np.ndarray  # (rows, rows)
    store_row_count: int  # before sampling


class _TrialScores(NamedTuple):
    same_speaker: np.ndarray
    different_speaker: np.ndarray


def estimate_score_distribution(
    features: Features, segments: pd.DataFrame, audio_extents: pd.DataFrame
) -> ScoreDistribution:
    """Return the score percentiles of simulated searches among a sample of `segments`."""
    rng = np.random.default_rng(0)
    sample = _sample_clips(segments, audio_extents, rng)
    speakers = sample.speakers
    clip_counts = np.bincount(speakers)
    clip_ranks = sampling.rank_within_speaker(speakers)
    clip_trials = []
    speaker_trials = []
    for repeat in range(_REPEAT_COUNT if len(sample.rows) < _SMALL_SAMPLE_ROWS else 1):
        # One clip of each speaker simulates a new recording.
        is_drawn = clip_ranks == rng.integers(clip_counts)[speakers]
        query_mask = is_drawn & (clip_counts[speakers] > 1)
        clip_trials.append(_run_trial(features, sample, query_mask, are_queries_stored=False))
        # Half of the clips of every third speaker simulate a second id.
        is_first_half = clip_ranks < clip_counts[speakers] // 2
        query_mask = is_first_half & (speakers % _REPEAT_COUNT == repeat)
        speaker_trials.append(_run_trial(features, sample, query_mask, are_queries_stored=True))
    return {"clip": _summarize_trials(clip_trials), "speaker": _summarize_trials(speaker_trials)}


def _sample_clips(
    segments: pd.DataFrame, audio_extents: pd.DataFrame, rng: np.random.Generator
) -> _ClipSample:
    rows, speakers = sampling.select_unique_speaker_rows(segments)
    indices = np.flatnonzero(rng.permutation(speakers.max() + 1)[speakers] < _MAX_SPEAKER_COUNT)
    kept = sampling.subsample_per_speaker(speakers[indices], sampling.MAX_CLIPS_PER_SPEAKER)
    indices = indices[kept]
    sampled_rows = rows[indices]
    sampled_speakers, _ = pd.factorize(speakers[indices])
    overlap_mask = sampling.compute_overlap_mask(
        segments.loc[sampled_rows], audio_extents.loc[sampled_rows]
    )
    return _ClipSample(sampled_rows, sampled_speakers, overlap_mask, len(rows))


def _run_trial(
    features: Features, sample: _ClipSample, query_mask: np.ndarray, are_queries_stored: bool
) -> _TrialScores:
    """Score the speakers' centroids within `query_mask` against those of the remaining clips.

    If `are_queries_stored`, the transform is also fitted on the queries, under new speaker ids.
    """
    gallery_mask = ~sample.overlap_mask[query_mask].any(0) & ~query_mask
    if not (gallery_mask.any() and query_mask.any()):
        return _TrialScores(np.empty(0), np.empty(0))
    speakers = sample.speakers
    fit_mask = gallery_mask | query_mask if are_queries_stored else gallery_mask
    fit_speakers = np.where(query_mask, speakers + speakers.max() + 1, speakers)
    transform = voiceprint.fit_voiceprint_transform(
        features, sample.rows[fit_mask], fit_speakers[fit_mask], None, sample.store_row_count
    )
    voiceprints = transform.compute_voiceprints(features, sample.rows)
    queries, gallery = (
        pd.DataFrame(voiceprints[mask]).groupby(speakers[mask]).sum()
        for mask in (query_mask, gallery_mask)
    )
    scores = normalize_l2(queries.to_numpy()) @ normalize_l2(gallery.to_numpy()).T
    is_same_speaker = queries.index.to_numpy()[:, None] == gallery.index.to_numpy()
    return _TrialScores(scores[is_same_speaker], scores[~is_same_speaker])


def _summarize_trials(trials: list[_TrialScores]) -> ScorePercentiles:
    return {
        "same": _compute_percentiles([trial.same_speaker for trial in trials]),
        "different": _compute_percentiles([trial.different_speaker for trial in trials]),
    }


def _compute_percentiles(score_arrays: list[np.ndarray]) -> list[float]:
    scores = np.concatenate(score_arrays)
    return np.quantile(scores, _QUANTILES).tolist() if len(scores) else []
