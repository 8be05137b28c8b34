"""Score a binary classifier at the decision thresholds that its folds selected."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from embedstore.heads.evaluation import screening
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.results.analyses import ThresholdScores
from embedstore.heads.results.scores import MetricName
from embedstore.heads.selection.nested_cv import collect_out_of_fold_predictions

_REPORTED_METRICS: tuple[MetricName, ...] = ("sensitivity", "specificity", "ppv", "npv")


def score_at_thresholds(
    dataset: LabeledDataset,
    plan: CVPlan,
    test_values: Sequence[np.ndarray],
    thresholds: Sequence[float],
    scorer: BootstrapScorer,
    *,
    target_sensitivity: float,
    prevalence: float,
) -> ThresholdScores:
    """Score each outer fold's probabilities, `test_values`, at its entry of `thresholds`."""
    decisions = [
        screening.apply_threshold(probabilities, dataset.target.positive or 0, threshold)
        for probabilities, threshold in zip(test_values, thresholds, strict=True)
    ]
    predictions = collect_out_of_fold_predictions(plan, decisions)
    scores = scorer.compute_metrics(predictions, include_auc=False)[dataset.units.level]
    scores = screening.add_predictive_values(scores, prevalence)

    metrics = [name for name in _REPORTED_METRICS if name in scores]
    result = cast(ThresholdScores, {name: scores[name] for name in metrics})
    result["intervals"] = {
        name: interval for name, interval in scores["intervals"].items() if name in metrics
    }
    result["wanted"] = target_sensitivity
    result["enough_cases"] = all(
        screening.has_enough_positive_cases(dataset, fold.validation_rows, target_sensitivity)
        for fold in plan.outer_folds
    )
    result["folds"] = list(thresholds[: len(plan.first_repeat_folds)])
    return result
