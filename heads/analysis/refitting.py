"""Ablations and learning curves, which refit each fold's selected model on part of its rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.evaluation.splits import CVPlan, FitRows
from embedstore.heads.results.analyses import AblationKind, AblationScore, LearningCurvePoint
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.nested_cv import (
    FoldPredictions,
    ModelSelection,
    NestedSearch,
    merge_fold_predictions,
    to_prediction_values,
)

LEARNING_CURVE_FRACTIONS = (0.125, 0.25, 0.5, 0.75, 1.0)  # of the training speakers


def run_ablations(
    search: NestedSearch,
    selections: Sequence[ModelSelection],
    group_masks: Mapping[str, np.ndarray],
    scorer: BootstrapScorer,
) -> list[AblationScore]:
    """Refit and test each outer fold's selection without each subgroup, then on it alone."""
    fits: dict[tuple[str, AblationKind], list[FitRows]] = {}
    for group, mask in group_masks.items():
        fits[group, "without"] = _select_fold_rows(search.plan, ~mask)
    for group, mask in group_masks.items():
        fits[group, "alone"] = _select_fold_rows(search.plan, mask)
    headline = search.predict_out_of_fold(selections)
    return [
        {
            "group": group,
            "kind": kind,
            "segments": len(predictions.rows),
            **scorer.compute_score_with_change(predictions, headline),
        }
        for (group, kind), predictions in _fit_variants(search, selections, fits).items()
    ]


def compute_learning_curve(
    search: NestedSearch, selections: Sequence[ModelSelection], scorer: BootstrapScorer
) -> list[LearningCurvePoint]:
    """Refit each outer fold's selection on nested subsets of its training speakers."""
    dataset = search.dataset
    plan = search.plan
    priorities = np.random.default_rng(search.fitter.seed).random(dataset.group_indices.max() + 1)
    fits: dict[float, list[FitRows]] = {fraction: [] for fraction in LEARNING_CURVE_FRACTIONS}
    for fraction, fold_fits in fits.items():
        for fold in plan.outer_folds:
            rows = _subsample_speakers(dataset, plan.get_train_rows(fold), fraction, priorities)
            fold_fits.append(FitRows(rows, fold.test_rows))

    # Where two fractions round to the same number of speakers, the larger replaces the smaller.
    points: dict[int, LearningCurvePoint] = {}
    for fraction, predictions in _fit_variants(search, selections, fits).items():
        speaker_counts = [dataset.count_speakers(fit.train_rows) for fit in fits[fraction]]
        mean_count = round(np.mean(speaker_counts))
        points[mean_count] = {"speakers": mean_count, **scorer.compute_primary_score(predictions)}
    return list(points.values())


def _select_fold_rows(plan: CVPlan, mask: np.ndarray) -> list[FitRows]:
    """Return each outer fold's training and test rows that are true in `mask`."""
    fits = []
    for fold in plan.outer_folds:
        train_rows = plan.get_train_rows(fold)
        fits.append(FitRows(train_rows[mask[train_rows]], fold.test_rows[mask[fold.test_rows]]))
    return fits


def _subsample_speakers(
    dataset: LabeledDataset, rows: np.ndarray, fraction: float, priorities: np.ndarray
) -> np.ndarray:
    """Keep the `rows` of the `fraction` of speaker groups with the lowest `priorities`.

    Where each speaker has one class, the sample is stratified and keeps every class.
    """
    groups, first_indices = np.unique(dataset.group_indices[rows], return_index=True)
    is_stratified = dataset.target.classes and dataset.has_speaker_level_target
    strata = dataset.y[rows[first_indices]] if is_stratified else np.zeros(len(groups))
    priorities_by_stratum = pd.Series(priorities[groups]).groupby(strata)
    quotas = np.maximum((priorities_by_stratum.transform("size") * fraction).round(), 1)
    sampled_groups = groups[priorities_by_stratum.rank() <= quotas]
    return rows[np.isin(dataset.group_indices[rows], sampled_groups)]


def _fit_variants[Variant](
    search: NestedSearch,
    selections: Sequence[ModelSelection],
    fits_by_variant: Mapping[Variant, Sequence[FitRows]],
) -> dict[Variant, OutOfFoldPredictions]:
    """Refit `selections` for each variant, which has one `FitRows` for each outer fold.

    A fold with too few rows is skipped, and so is a variant that is left with no prediction.
    """
    jobs = []
    fits_by_candidate: dict[Candidate, list[FitRows]] = defaultdict(list)
    for variant, fits in fits_by_variant.items():
        for fold, selection, fit in zip(search.plan.outer_folds, selections, fits, strict=True):
            if len(fit.train_rows) > 1 and len(fit.scored_rows):
                jobs.append((variant, fold, selection, fit))
                for member in selection.members:
                    fits_by_candidate[member.candidate].append(fit)

    # Each candidate's scores are in the order of its fits, which is the order of `jobs`.
    scores_by_candidate = search.fitter.fit_and_score(fits_by_candidate)
    pending_scores = {candidate: iter(scores) for candidate, scores in scores_by_candidate.items()}
    fold_predictions = defaultdict(list)
    for variant, fold, selection, fit in jobs:
        member_scores = [next(pending_scores[member.candidate]) for member in selection.members]
        values = to_prediction_values(selection.combine_logits(member_scores))
        fold_predictions[variant].append(
            FoldPredictions(fold.repeat_index, fit.scored_rows, values)
        )
    merged = {variant: merge_fold_predictions(parts) for variant, parts in fold_predictions.items()}
    return {
        variant: predictions for variant, predictions in merged.items() if len(predictions.rows)
    }
