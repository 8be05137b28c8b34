"""A binary classifier as a screening test: decision thresholds and predictive values."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from embedstore.errors import UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.results.scores import LevelScores, MetricName
from embedstore.option_names import format_option


def validate_screening_options(target: PredictionTarget, options: EvaluationOptions) -> None:
    """Raise UsageError unless `sensitivity` and `prevalence` are valid for `target`."""
    for name, value in (("sensitivity", options.sensitivity), ("prevalence", options.prevalence)):
        if value is not None:
            validate_screening_fraction(target, name, value)


def validate_screening_fraction(target: PredictionTarget, name: str, value: float) -> None:
    """Raise UsageError unless `value` of the option `name` is a fraction, and `target` binary."""
    if not 0 < value < 1:
        raise UsageError(
            f"{format_option(name)} must be a fraction between 0 and 1, such as 0.8 for 80%, "
            f"not {value}."
        )
    if target.positive is None:
        raise UsageError(
            f"{format_option(name)} needs a target with two classes, such as "
            f"{format_option('target', 'phq9 >= 10')}."
        )


def select_threshold(
    dataset: LabeledDataset, rows: np.ndarray, probabilities: np.ndarray, target_sensitivity: float
) -> float:
    """Return the highest threshold whose expected sensitivity on new units reaches the target.

    `probabilities` is (rows, 2), for the validation `rows`. The k-th lowest probability among n
    positive units has an expected sensitivity of 1 - k / (n + 1). If n is too small for any k, the
    lowest is used.
    """
    positive = dataset.target.positive
    is_positive = dataset.y[rows] == positive
    unit_indices = dataset.units.indices[rows[is_positive]]
    unit_means = pd.Series(probabilities[is_positive, positive]).groupby(unit_indices).mean()
    case_probabilities = np.sort(unit_means.to_numpy())
    if not len(case_probabilities):
        raise UsageError("No validation row has the positive class, so no threshold can be chosen.")
    rank = max(_compute_threshold_rank(len(case_probabilities), target_sensitivity), 1)
    # Rounding the logit down keeps a participant's exact prediction out of the saved model.
    return float(expit(np.floor(logit(case_probabilities[rank - 1]) * 100) / 100))


def has_enough_positive_cases(
    dataset: LabeledDataset, rows: np.ndarray, target_sensitivity: float
) -> bool:
    """Return whether the validation `rows` can give a threshold for `target_sensitivity`."""
    positive_rows = rows[dataset.y[rows] == dataset.target.positive]
    case_count = len(np.unique(dataset.units.indices[positive_rows]))
    return _compute_threshold_rank(case_count, target_sensitivity) > 0


def apply_threshold(probabilities: np.ndarray, positive: int, threshold: float) -> np.ndarray:
    """Shift `probabilities` (rows, 2) so that the argmax is `positive` from `threshold` upwards."""
    margins = probabilities[:, positive] - threshold + 1e-12
    return 0.5 + np.outer(margins, [-1, 1] if positive else [1, -1])


def add_predictive_values(scores: LevelScores, prevalence: float) -> LevelScores:
    """Return `scores` with `ppv` and `npv` at `prevalence`, if both classes were tested.

    The intervals are conservative: each bound combines that bound of sensitivity and specificity.
    """
    if "sensitivity" not in scores or "specificity" not in scores:
        return scores
    values = _compute_predictive_values(scores["sensitivity"], scores["specificity"], prevalence)
    extended_scores = scores.copy()
    for name, value in values.items():
        extended_scores[name] = value
    intervals = scores["intervals"]
    if "sensitivity" in intervals:
        lower_bounds, upper_bounds = (
            _compute_predictive_values(*rates, prevalence)
            for rates in zip(intervals["sensitivity"], intervals["specificity"], strict=True)
        )
        extended_scores["intervals"] = intervals | {
            name: [lower_bounds.get(name, 0.0), upper_bounds.get(name, 1.0)] for name in values
        }
    return extended_scores


def _compute_threshold_rank(case_count: int, target_sensitivity: float) -> int:
    """Return the largest k for which 1 - k / (case_count + 1) reaches `target_sensitivity`."""
    return int((1 - target_sensitivity) * (case_count + 1) + 1e-9)


def _compute_predictive_values(
    sensitivity: float, specificity: float, prevalence: float
) -> dict[MetricName, float]:
    """Return `ppv` and `npv`, omitting one whose class is never predicted."""
    true_positives = sensitivity * prevalence
    true_negatives = specificity * (1 - prevalence)
    predicted_positives = true_positives + (1 - specificity) * (1 - prevalence)
    predicted_negatives = true_negatives + (1 - sensitivity) * prevalence
    values: dict[MetricName, float] = {}
    if predicted_positives > 0:
        values["ppv"] = true_positives / predicted_positives
    if predicted_negatives > 0:
        values["npv"] = true_negatives / predicted_negatives
    return values
