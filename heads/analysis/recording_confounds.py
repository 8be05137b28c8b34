"""Test whether the recording conditions alone would reproduce a result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from embedstore.audio.conditions import (
    BACKGROUND_COLUMNS,
    CONDITION_GROUPS,
    FILE_FORMAT_GROUP,
    LEVEL_COLUMN,
    REVERBERATION_GROUP,
)
from embedstore.heads.analysis.baselines import fit_control_model, predict_baseline
from embedstore.heads.analysis.condition_evidence import drop_side_effects, select_supported_causes
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import (
    BootstrapScorer,
    OutOfFoldPredictions,
    get_improvement_sign,
)
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.splits import CVPlan, FitRows
from embedstore.heads.results.analyses import ControlScore, RecordingConfounds
from embedstore.heads.results.controls import MIN_GAIN_FRACTION
from embedstore.heads.results.scores import ScoreEstimate

_MAX_TRAIN_ROWS = 1200  # bounds the cost of k-NN
_MIN_COVERAGE = 0.9  # the fraction of segments that need measured conditions
_MIN_REVERBERATION_COVERAGE = 0.75  # lower, since short or noisy recordings have no estimate


def has_condition_coverage(conditions: pd.DataFrame) -> bool:
    """Return whether enough rows of `conditions` were measured for them to be analysed."""
    return bool(conditions[LEVEL_COLUMN].notna().mean() >= _MIN_COVERAGE)


def evaluate_recording_confounds(
    dataset: LabeledDataset,
    plan: CVPlan,
    conditions: pd.DataFrame,
    headline_predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
    options: EvaluationOptions,
) -> RecordingConfounds:
    """Score models of `conditions`, which has a row for each row of the dataset, on `plan`."""
    if not has_condition_coverage(conditions):
        return {"score": None, "interval": None, "explains": None}
    controls = _ControlScorer(dataset, plan, scorer, options)
    condition_groups = _encode_condition_groups(conditions)
    absolute_conditions = pd.concat(condition_groups.values(), axis=1)
    relative_conditions = absolute_conditions.copy()
    relative_conditions[BACKGROUND_COLUMNS] = absolute_conditions[BACKGROUND_COLUMNS].sub(
        conditions[LEVEL_COLUMN], axis=0
    )
    # A recorder's gain changes only the absolute background, and quiet speech only the background
    # relative to the speech. A different room changes both, so the weaker model counts.
    weaker_score = min(
        controls.score_variables(absolute_conditions, ("ridge", "knn")),
        controls.score_variables(relative_conditions, ("ridge", "knn")),
        key=controls.compute_gain,
    )
    headline_gain = controls.compute_gain(scorer.compute_primary_score(headline_predictions))
    is_near_headline = controls.compute_gain(weaker_score) >= MIN_GAIN_FRACTION * headline_gain
    result: RecordingConfounds = {
        **weaker_score,
        "explains": weaker_score["clear"] and is_near_headline,
        "checks_reverberation": REVERBERATION_GROUP in condition_groups,
    }
    if weaker_score["clear"]:
        result["kinds"] = {
            name: controls.score_variables(table) for name, table in condition_groups.items()
        }
        result["differs"] = _find_causes(result["kinds"], controls, conditions, dataset)
    result["level"] = controls.score_variables(conditions[[LEVEL_COLUMN]])
    result["length"] = controls.score_variables(_compute_log_durations(dataset))
    return result


class _ControlScorer:
    """Fits control models on subsampled training sets, and compares them with the baseline."""

    def __init__(
        self,
        dataset: LabeledDataset,
        plan: CVPlan,
        scorer: BootstrapScorer,
        options: EvaluationOptions,
    ) -> None:
        fits = [
            FitRows(_subsample_rows(dataset, fit.train_rows), fit.scored_rows) for fit in plan.fits
        ]
        self._dataset = dataset
        self._options = options
        self._plan = replace(plan, fits=fits)
        self._scorer = scorer
        self._baseline = predict_baseline(dataset, plan)
        self._baseline_score = scorer.compute_primary_score(self._baseline)["score"]

    def score_variables(
        self, variables: pd.DataFrame, heads: Sequence[str] = ("ridge",)
    ) -> ControlScore:
        model = fit_control_model(
            self._dataset,
            self._plan,
            variables.to_numpy(np.float32),
            heads,
            seed=self._options.seed,
            balance=self._options.balance,
        )
        predictions = model.predict_out_of_fold()
        return {
            **self._scorer.compute_primary_score(predictions),
            "clear": self._scorer.is_better_than_baseline(predictions, self._baseline),
        }

    def compute_gain(self, estimate: ScoreEstimate) -> float:
        """Return by how much `estimate` is better than the baseline."""
        # A plan's test rows have at least two classes, so both scores are defined.
        assert estimate["score"] is not None and self._baseline_score is not None
        sign = get_improvement_sign(self._dataset.target)
        return sign * (estimate["score"] - self._baseline_score)


def _subsample_rows(dataset: LabeledDataset, rows: np.ndarray) -> np.ndarray:
    """Sample each class of `rows` evenly. A recording's segments share their conditions."""
    if len(rows) <= _MAX_TRAIN_ROWS:
        return rows
    labels = dataset.y[rows] if dataset.target.classes else np.zeros(len(rows))
    rows_by_class = [rows[labels == label] for label in np.unique(labels)]
    quota = max(_MAX_TRAIN_ROWS // len(rows_by_class), 2)
    samples = [class_rows[:: math.ceil(len(class_rows) / quota)] for class_rows in rows_by_class]
    return np.sort(np.concatenate(samples))


def _encode_condition_groups(conditions: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the columns of each group of conditions, with the file format one-hot encoded."""
    tables = {name: conditions[columns] for name, columns in CONDITION_GROUPS.items()}
    if tables[REVERBERATION_GROUP].notna().all(axis=1).mean() < _MIN_REVERBERATION_COVERAGE:
        del tables[REVERBERATION_GROUP]
    file_formats = tables[FILE_FORMAT_GROUP].astype("str")
    tables[FILE_FORMAT_GROUP] = pd.get_dummies(file_formats).reindex(conditions.index)
    return {name: table for name, table in tables.items() if table.shape[1]}


def _find_causes(
    group_scores: Mapping[str, ControlScore],
    controls: _ControlScorer,
    conditions: pd.DataFrame,
    dataset: LabeledDataset,
) -> list[str]:
    """Return the significant groups with their own signature, if they are near the best of them."""
    significant_names = [name for name, score in group_scores.items() if score["clear"]]
    gains = {
        name: controls.compute_gain(group_scores[name])
        for name in select_supported_causes(significant_names, conditions, dataset)
    }
    min_gain = MIN_GAIN_FRACTION * max(gains.values(), default=0)
    ranked_names = sorted(gains, key=lambda name: -gains[name])
    return drop_side_effects([name for name in ranked_names if gains[name] >= min_gain])


def _compute_log_durations(dataset: LabeledDataset) -> pd.DataFrame:
    """Return the log duration of each row's segment, and of its whole unit."""
    segment_seconds = dataset.segments["duration"]
    unit_seconds = segment_seconds.groupby(dataset.units.indices).transform("sum")
    return np.log(pd.concat([segment_seconds, unit_seconds], axis=1))
