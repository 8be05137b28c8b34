"""Bootstrap resamples of the speakers, and each metric's value in every resample.

A resample is a vector of counts, one for each speaker group. Each metric is a function of sums over
rows, so one matrix multiplication evaluates it for all resamples.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from embedstore.heads.evaluation.priors import ClassPriors
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.results.scores import MetricName

BOOTSTRAP_RESAMPLE_COUNT = 1000
_MAX_AUC_BLOCK_SIZE = 2_000_000  # resamples times levels; it bounds the memory of the AUC
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True)
class SpeakerResamples:
    """How often each resample contains each speaker group."""

    counts: np.ndarray  # (1 + resamples, groups); row 0 is the observed sample

    @classmethod
    def from_groups(
        cls, tested_groups: np.ndarray, group_count: int, seed: int
    ) -> "SpeakerResamples":
        """Resample the distinct `tested_groups` with replacement. Other groups count 0."""
        size = len(tested_groups)
        draws = np.random.default_rng(seed).multinomial(
            size, np.full(size, 1 / size), BOOTSTRAP_RESAMPLE_COUNT
        )
        counts = np.zeros((1 + BOOTSTRAP_RESAMPLE_COUNT, group_count), np.float32)
        counts[:, tested_groups] = np.vstack([np.ones(size), draws])
        return cls(counts)

    def sum_rows(self, values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
        """Sum `values` (rows, columns) within each resample, giving (1 + resamples, columns)."""
        return self.counts @ sum_by_group(values, group_indices, self.counts.shape[1])


def sum_by_group(values: np.ndarray, group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Sum `values` (rows, columns) within each group, giving (group_count, columns)."""
    row_count = len(group_indices)
    membership = csr_array(
        (np.ones(row_count), (group_indices, np.arange(row_count))), (group_count, row_count)
    )
    return membership @ values


@np.errstate(invalid="ignore", divide="ignore")
def compute_resampled_metrics(
    resamples: SpeakerResamples,
    target: PredictionTarget,
    y: np.ndarray,
    values: np.ndarray,
    group_indices: np.ndarray,
    include_auc: bool,
    priors: ClassPriors | None,
) -> dict[MetricName, np.ndarray]:
    """Return each metric of `target` with the shape (1 + resamples,), NaN where undefined.

    `values` is (rows, classes) probabilities, or (rows, 1) for a numeric target.
    """
    if not target.classes:
        return _compute_regression_metrics(resamples, y, values[:, 0], group_indices)
    metrics = _compute_classification_metrics(resamples, target, y, values, group_indices)
    metrics["brier"] = _compute_brier_score(resamples, y, values, group_indices, priors)
    if include_auc:
        classes = range(len(target.classes)) if target.positive is None else [target.positive]
        areas = [_compute_auc(resamples, y == c, values[:, c], group_indices) for c in classes]
        metrics["auc"] = _compute_macro_average(np.stack(areas, 1))
    if target.kind == "ordered" or target.positive is not None:
        step_errors = _compute_regression_metrics(
            resamples, y.astype(float), values.argmax(1).astype(float), group_indices
        )
        metrics["rmse"] = step_errors["rmse"]
        metrics["mae"] = step_errors["mae"]
    return metrics


def _compute_classification_metrics(
    resamples: SpeakerResamples,
    target: PredictionTarget,
    y: np.ndarray,
    probabilities: np.ndarray,
    group_indices: np.ndarray,
) -> dict[MetricName, np.ndarray]:
    predicted = probabilities.argmax(1)
    one_hot = np.eye(len(target.classes), dtype=np.float32)
    # These are all (1 + resamples, classes).
    true_counts = resamples.sum_rows(one_hot[y], group_indices)
    predicted_counts = resamples.sum_rows(one_hot[predicted], group_indices)
    correct_counts = resamples.sum_rows(one_hot[y] * (y == predicted)[:, None], group_indices)
    recall = correct_counts / true_counts
    precision = np.nan_to_num(correct_counts / predicted_counts)
    precision[true_counts + predicted_counts == 0] = np.nan
    f1 = 2 * correct_counts / (true_counts + predicted_counts)

    def reduce_classes(per_class: np.ndarray) -> np.ndarray:
        if target.positive is None:
            return _compute_macro_average(per_class)
        return per_class[:, target.positive]

    row_counts = true_counts.sum(1)
    metrics: dict[MetricName, np.ndarray] = {
        "accuracy": correct_counts.sum(1) / row_counts,
        "uar": _compute_macro_average(recall),
        "precision": reduce_classes(precision),
        "recall": reduce_classes(recall),
        "f1": reduce_classes(f1),
        "macro_f1": _compute_macro_average(f1),
    }
    if target.positive is not None:
        metrics["sensitivity"] = recall[:, target.positive]
        metrics["specificity"] = recall[:, 1 - target.positive]
    return metrics


def _compute_brier_score(
    resamples: SpeakerResamples,
    y: np.ndarray,
    probabilities: np.ndarray,
    group_indices: np.ndarray,
    priors: ClassPriors | None,
) -> np.ndarray:
    """Return the Brier score in a population with the assumed `priors`, or else in the sample."""
    weights = np.ones(len(y))
    if priors:
        probabilities = priors.adjust_probabilities(probabilities)
        weights = priors.compute_weights(y)
    class_count = probabilities.shape[1]
    squared_errors = np.square(probabilities - np.eye(class_count)[y]).sum(1)
    # By convention, the Brier score of two classes counts one class's error; of more, the sum.
    if class_count == 2:
        squared_errors /= 2
    sums = resamples.sum_rows(np.stack([weights * squared_errors, weights], 1), group_indices)
    return sums[:, 0] / sums[:, 1]


def _compute_regression_metrics(
    resamples: SpeakerResamples, y: np.ndarray, predictions: np.ndarray, group_indices: np.ndarray
) -> dict[MetricName, np.ndarray]:
    # Centring avoids cancellation in the variances. Below, t is the truth and p the prediction.
    t = y - y.mean()
    p = predictions - y.mean()
    terms = np.stack([np.ones(len(y)), t, p, t * t, p * p, t * p, abs(t - p), (t - p) ** 2], 1)
    sums = resamples.sum_rows(terms, group_indices)
    mean_t, mean_p, mean_tt, mean_pp, mean_tp, mae, mse = (sums[:, 1:] / sums[:, :1]).T
    variance_t = mean_tt - mean_t**2
    variance_p = mean_pp - mean_p**2
    covariance = mean_tp - mean_t * mean_p
    # A variance at the level of rounding error means a constant.
    predictions_vary = variance_p > 1e-12 * variance_t
    labels_vary = variance_t > 1e-12 * (mean_tt + y.mean() ** 2)
    return {
        "rmse": np.sqrt(mse),
        "mae": mae,
        "r": covariance / np.sqrt(np.where(predictions_vary, variance_t * variance_p, np.nan)),
        "r2": 1 - mse / np.where(labels_vary, variance_t, np.nan),
        "ccc": 2 * covariance / (variance_t + variance_p + (mean_t - mean_p) ** 2),
    }


def _compute_auc(
    resamples: SpeakerResamples,
    is_positive: np.ndarray,
    scores: np.ndarray,
    group_indices: np.ndarray,
) -> np.ndarray:
    """Return the fraction of positive-negative pairs that `scores` rank correctly; a tie is 1/2."""
    # Positives with no negative between them form one level, so a good model has few levels.
    negative_scores = np.sort(scores[~is_positive])
    positive_scores = scores[is_positive]
    doubled_ranks = sum(np.searchsorted(negative_scores, positive_scores, side) for side in _SIDES)
    _, first_indices, positive_levels = np.unique(
        doubled_ranks, return_index=True, return_inverse=True
    )
    level_scores = positive_scores[first_indices]
    shape = (len(level_scores) + 1, resamples.counts.shape[1])

    def count_by_level(levels: np.ndarray, groups: np.ndarray) -> csr_array:
        return csr_array((np.ones(len(levels), np.float32), (levels, groups)), shape)

    positives = count_by_level(positive_levels, group_indices[is_positive])
    # A negative counts once from the first level that it ties, and again from the first above it.
    negatives = count_by_level(
        np.concatenate([np.searchsorted(level_scores, scores[~is_positive], s) for s in _SIDES]),
        np.tile(group_indices[~is_positive], 2),
    )
    block_count = 1 + shape[0] * BOOTSTRAP_RESAMPLE_COUNT // _MAX_AUC_BLOCK_SIZE
    areas = []
    for counts in np.array_split(resamples.counts.T, block_count, axis=1):
        positive_counts = positives @ counts  # (levels, resamples)
        cumulative_negatives = (negatives @ counts).cumsum(0)
        correct_pairs = (positive_counts * cumulative_negatives).sum(0, dtype=float)
        areas.append(correct_pairs / positive_counts.sum(0) / cumulative_negatives[-1])
    return np.concatenate(areas)


def _compute_macro_average(per_class: np.ndarray) -> np.ndarray:
    """Average (1 + resamples, classes) over the classes that each resample contains."""
    return np.nansum(per_class, axis=1) / np.isfinite(per_class).sum(1)
