"""The part of a run's result that sweeps and fine-tuning both derive from their predictions."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

import numpy as np

from embedstore.heads.analysis.baselines import predict_baseline
from embedstore.heads.analysis.demographics import evaluate_demographics, read_demographics
from embedstore.heads.analysis.leakage import count_overlapping_speakers, summarize_shared_audio
from embedstore.heads.analysis.longitudinal import score_longitudinal_change
from embedstore.heads.analysis.participants import summarize_exclusions, summarize_participants
from embedstore.heads.analysis.recording_confounds import evaluate_recording_confounds
from embedstore.heads.analysis.subgroups import score_subgroups
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.labels import parse_recoding
from embedstore.heads.evaluation.metrics import (
    BootstrapScorer,
    OutOfFoldPredictions,
    get_primary_metric,
)
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.screening import add_predictive_values
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.evaluation.units import UNIT_LEVEL
from embedstore.heads.results.run import EvaluationSummary, TargetDescription
from embedstore.heads.results.scores import MetricName, ScoresByLevel
from embedstore.store.conditions import read_conditions
from embedstore.store.filters import redact_filter_values
from embedstore.store.reader import Store

_CORRELATION_METRICS: tuple[MetricName, ...] = ("r", "ccc")


def summarize_evaluation(
    store: Store,
    dataset: LabeledDataset,
    plan: CVPlan,
    predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
    options: EvaluationOptions,
    subgroup_columns: Sequence[str],
    covariate_columns: Sequence[str] = (),
) -> EvaluationSummary:
    """Return the headline scores, and each control that needs only the model's `predictions`.

    Each value of `subgroup_columns` is scored separately. The summary of the participants covers
    those columns and `covariate_columns`.
    """
    level = dataset.units.level
    baseline = predict_baseline(dataset, plan)
    conditions = read_conditions(store, dataset.store_indices)
    demographics = read_demographics(dataset, store.suspected_codes)
    used_mask = _compute_used_row_mask(dataset, plan)
    summary: EvaluationSummary = {
        "target": cast(TargetDescription, asdict(dataset.target)),
        "where": _redact_paths(options.where),
        "test_where": _redact_paths(options.test_where),
        "recode": ["=".join(renaming) for renaming in parse_recoding(options.recode)],
        "balance": options.balance,
        "split": options.split,
        "folds": plan.description,
        "repeats": plan.repeat_count,
        "seed": options.seed,
        "segments": int(used_mask.sum()),
        "speakers": dataset.count_speakers(used_mask),
        "tested_speakers": dataset.count_speakers(predictions.rows),
        "overlapping_speakers": count_overlapping_speakers(dataset, plan),
        "shared_audio": summarize_shared_audio(dataset, plan),
        "metric": get_primary_metric(dataset.target),
        "level": level,
        "unit": dataset.units.name,
        "headline": scorer.compute_metrics(predictions),
        "majority": _score_baseline(baseline, scorer),
        "beats_guessing": scorer.is_better_than_baseline(predictions, baseline),
        "over_guessing": scorer.compute_paired_difference(predictions, baseline),
        "recording": evaluate_recording_confounds(
            dataset, plan, conditions, predictions, scorer, options
        ),
        "demographics": evaluate_demographics(
            dataset, plan, demographics, predictions, scorer, options
        ),
        "participants": summarize_participants(
            store, dataset, used_mask, conditions, [*subgroup_columns, *covariate_columns]
        ),
        "exclusions": summarize_exclusions(store, dataset, used_mask),
    }
    headline = summary["headline"]
    if scorer.priors:
        summary["priors"] = scorer.priors.to_description()
    if dataset.target.positive is not None:
        summary["prevalence"] = options.prevalence or _compute_prevalence(dataset, predictions.rows)
        summary["prevalence_given"] = options.prevalence is not None
        headline[level] = add_predictive_values(headline[level], summary["prevalence"])
    if options.unit:  # also for `segment` and `speaker`, so that callers can rely on the key
        headline[UNIT_LEVEL] = headline[level]
    if level == UNIT_LEVEL and (change := score_longitudinal_change(dataset, predictions, scorer)):
        summary["change"] = change
    if subgroup_columns:
        summary["by"] = {
            column: score_subgroups(dataset, column, predictions, scorer)
            for column in subgroup_columns
        }
    return summary


def _compute_used_row_mask(dataset: LabeledDataset, plan: CVPlan) -> np.ndarray:
    """Return a mask of the rows that are in any training, validation or test set."""
    used_mask = np.zeros(len(dataset), bool)
    for fold in plan.outer_folds:
        for rows in (plan.get_train_rows(fold), fold.validation_rows, fold.test_rows):
            used_mask[rows] = True
    return used_mask


def _score_baseline(baseline: OutOfFoldPredictions, scorer: BootstrapScorer) -> ScoresByLevel:
    """Score `baseline` without correlations, which only reflect the folds' different means."""
    scores_by_level = scorer.compute_metrics(baseline, include_auc=False)
    for scores in scores_by_level.values():
        for name in _CORRELATION_METRICS:
            scores.pop(name, None)
            scores["intervals"].pop(name, None)
    if scorer.priors:
        # A model without information predicts the priors of its weighted training data.
        values = np.tile(scorer.priors.training, (len(baseline.rows), 1))
        uninformed = OutOfFoldPredictions(baseline.rows, values)
        for level, scores in scorer.compute_metrics(uninformed, include_auc=False).items():
            scores_by_level[level]["brier"] = scores["brier"]
            scores_by_level[level]["intervals"].pop("brier", None)
    return scores_by_level


def _redact_paths(expression: str | None) -> str | None:
    """Remove paths from a filter, since results are shared. `settings.json` keeps the original."""
    if not expression:
        return expression
    return redact_filter_values(expression, lambda column, _: column == "path", "(a path)")


def _compute_prevalence(dataset: LabeledDataset, rows: np.ndarray) -> float:
    """Return the fraction of the units of `rows` that have the positive class."""
    unit_labels = dataset.y[dataset.units.select_one_row_per_unit(rows)]
    return float(np.mean(unit_labels == dataset.target.positive))
