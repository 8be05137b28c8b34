"""Measure how well voiceprints distinguish a store's speakers.

A transform's scores are optimistic on the speakers that it was fitted on, so it never scores them.
"""

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.option_names import format_option
from embedstore.search import sampling
from embedstore.search.results import SearchEvaluationResult
from embedstore.search.voiceprint import fit_on_other_speakers
from embedstore.store.features import Features

_MAX_CLIPS_PER_FOLD = 4000


def evaluate_speaker_search(
    features: Features,
    segments: pd.DataFrame,
    audio_extents: pd.DataFrame,
    layer: int | None,
    seed: int,
) -> SearchEvaluationResult:
    """Score each half of the speakers in `segments` with a transform fitted on the other half.

    Segments that share audio, such as overlapping windows, are never compared.
    """
    rows, speakers = sampling.select_unique_speaker_rows(segments)
    folds = sampling.assign_speaker_groups(speakers, 2, seed)
    fold_results = []
    for fold in (0, 1):
        test_indices = _select_test_clips(speakers, folds == fold)
        test_rows = rows[test_indices]
        transform = fit_on_other_speakers(features, rows, speakers, folds != fold, layer)
        voiceprints = transform.compute_voiceprints(features, test_rows)
        overlap_mask = sampling.compute_overlap_mask(
            segments.loc[test_rows], audio_extents.loc[test_rows]
        )
        fold_results.append(_score_pairs(voiceprints, speakers[test_indices], ~overlap_mask))
    is_correct, genuine_scores, impostor_scores = map(
        np.concatenate, zip(*fold_results, strict=True)
    )
    if not len(genuine_scores):
        raise UsageError(
            f"{format_option('evaluate')} needs speakers with at least two segments that do not "
            "overlap."
        )
    return {
        "top1": float(is_correct.mean()),
        "eer": compute_equal_error_rate(genuine_scores, impostor_scores),
        "speakers": int(speakers.max() + 1),
        "clips": len(is_correct),
        "pairs": len(genuine_scores) + len(impostor_scores),
    }


def compute_equal_error_rate(genuine_scores: np.ndarray, impostor_scores: np.ndarray) -> float:
    """Return the error rate at the threshold where false rejections equal false acceptances."""
    thresholds = np.sort(genuine_scores)
    false_rejection_rates = np.searchsorted(thresholds, thresholds) / len(thresholds)
    rejected_impostor_counts = np.searchsorted(np.sort(impostor_scores), thresholds)
    false_acceptance_rates = 1 - rejected_impostor_counts / len(impostor_scores)
    index = np.abs(false_rejection_rates - false_acceptance_rates).argmin()
    return float(false_rejection_rates[index] + false_acceptance_rates[index]) / 2


def _select_test_clips(speakers: np.ndarray, fold_mask: np.ndarray) -> np.ndarray:
    """Return up to _MAX_CLIPS_PER_FOLD indices within `fold_mask`, ordered by speaker."""
    indices = np.flatnonzero(fold_mask)
    speaker_count = len(np.unique(speakers[indices]))
    if speaker_count < 2:
        raise UsageError(
            f"{format_option('evaluate')} needs at least four speakers, not {speakers.max() + 1}."
        )
    indices = indices[np.argsort(speakers[indices], kind="stable")]
    if len(indices) <= _MAX_CLIPS_PER_FOLD:
        return indices
    clips_per_speaker = max(sampling.MAX_CLIPS_PER_SPEAKER, _MAX_CLIPS_PER_FOLD // speaker_count)
    sample = sampling.subsample_per_speaker(speakers[indices], clips_per_speaker)
    return indices[sample][:_MAX_CLIPS_PER_FOLD]


def _score_pairs(
    voiceprints: np.ndarray, speakers: np.ndarray, is_comparable: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return whether each clip's nearest clip is correct, and the genuine and impostor scores.

    The first array omits the clips that have no comparable clip of the same speaker.
    """
    scores = voiceprints @ voiceprints.T
    is_same_speaker = speakers[:, None] == speakers
    is_genuine = is_same_speaker & is_comparable
    is_impostor = ~is_same_speaker & is_comparable
    nearest_indices = np.where(is_comparable, scores, -np.inf).argmax(1)
    is_correct = (speakers[nearest_indices] == speakers)[is_genuine.any(1)]
    return is_correct, scores[np.triu(is_genuine)], scores[np.triu(is_impostor)]
