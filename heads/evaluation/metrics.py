"""Score out-of-fold predictions, with confidence intervals and paired differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from embedstore.heads.evaluation import intervals
from embedstore.heads.evaluation.bootstrap import (
    SpeakerResamples,
    compute_resampled_metrics,
    sum_by_group,
)
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.priors import ClassPriors
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.results.scores import (
    EvaluationLevel,
    LevelScores,
    MetricName,
    PrimaryMetric,
    ScoreEstimate,
    ScoresByLevel,
    ScoreWithChange,
)

_METRICS_NEEDING_TWO_CLASSES = ("uar", "precision", "f1", "macro_f1")
# With a binary target, these describe the positive or the negative class alone.
_SINGLE_CLASS_METRICS = ("recall", "precision", "f1", "sensitivity", "specificity")


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The test predictions for some `rows` of a dataset, from each cross-validation repeat."""

    rows: np.ndarray
    values: np.ndarray  # of the first repeat: (rows, classes) probabilities, or (rows, 1) numbers
    later_repeat_values: tuple[np.ndarray, ...] = ()

    @property
    def values_by_repeat(self) -> list[np.ndarray]:
        return [self.values, *self.later_repeat_values]

    def select_rows(self, dataset_mask: np.ndarray) -> "OutOfFoldPredictions":
        """Keep the rows that are true in `dataset_mask`, which covers the whole dataset."""
        mask = dataset_mask[self.rows]
        later_values = tuple(values[mask] for values in self.later_repeat_values)
        return OutOfFoldPredictions(self.rows[mask], self.values[mask], later_values)

    def get_point_predictions(self, target: PredictionTarget) -> np.ndarray:
        """Return the first repeat's most probable class indices, or its numbers."""
        return self.values.argmax(1) if target.classes else self.values[:, 0]


def get_primary_metric(target: PredictionTarget) -> PrimaryMetric:
    return "uar" if target.classes else "rmse"


def get_improvement_sign(target: PredictionTarget) -> int:
    """Return 1 if a higher primary metric is better, and -1 if a lower one is."""
    return 1 if target.classes else -1


@dataclass(frozen=True)
class _LevelPredictions:
    """Predictions that are averaged within each segment, unit or speaker."""

    y: np.ndarray
    values_by_repeat: list[np.ndarray]
    group_indices: np.ndarray
    unit_labels: np.ndarray  # one for each evaluation unit among the rows, whatever the level

    @classmethod
    def from_predictions(
        cls, dataset: LabeledDataset, predictions: OutOfFoldPredictions, level: EvaluationLevel
    ) -> "_LevelPredictions":
        rows = predictions.rows
        _, first_indices, item_indices = np.unique(
            dataset.indices_by_level[level][rows], return_index=True, return_inverse=True
        )
        item_rows = rows[first_indices]
        item_sizes = np.bincount(item_indices)[:, None]
        return cls(
            y=dataset.y[item_rows],
            values_by_repeat=[
                sum_by_group(values, item_indices, len(item_rows)) / item_sizes
                for values in predictions.values_by_repeat
            ],
            group_indices=dataset.group_indices[item_rows],
            unit_labels=dataset.y[dataset.units.select_one_row_per_unit(rows)],
        )

    @property
    def speaker_count(self) -> int:
        """The number of independent speakers: those who share audio count as one."""
        return len(np.unique(self.group_indices))

    def find_caveat(self, target: PredictionTarget) -> str | None:
        class_count = len(np.unique(self.y))
        if class_count == 1 and target.classes:
            return "It has one class only, so it cannot show that classes are discriminated."
        if self.speaker_count == 1:
            return "It has one speaker only, so it has no confidence interval."
        if class_count < len(target.classes):
            return f"It has only {class_count} of the {len(target.classes)} classes."
        return None


class BootstrapScorer:
    """Scores predictions for `test_rows`, or for a subset, by resampling their speakers.

    A score is the mean over the cross-validation repeats. All scores of one scorer share their
    resamples, so their differences are paired. `priors` affect only the Brier score.
    """

    def __init__(
        self,
        dataset: LabeledDataset,
        test_rows: np.ndarray,
        seed: int,
        priors: ClassPriors | None = None,
    ) -> None:
        self.priors = priors
        self._dataset = dataset
        self._target = dataset.target
        tested_groups = np.unique(dataset.group_indices[test_rows])
        group_count = int(dataset.group_indices.max() + 1)
        self._resamples = SpeakerResamples.from_groups(tested_groups, group_count, seed)
        self._correction = intervals.compute_variance_correction(len(tested_groups), group_count)

    def compute_metrics(
        self, predictions: OutOfFoldPredictions, *, include_auc: bool = True
    ) -> ScoresByLevel:
        """Return all metrics at each level of the dataset."""
        return {
            level: self._score_level(predictions, level, include_auc)
            for level in self._dataset.indices_by_level
        }

    def compute_primary_score(self, predictions: OutOfFoldPredictions) -> ScoreEstimate:
        """Return the primary metric at the headline's level."""
        scores = self._score_level(predictions, self._dataset.units.level, include_auc=False)
        metric = get_primary_metric(self._target)
        estimate = ScoreEstimate(score=scores.get(metric), interval=scores["intervals"].get(metric))
        if "caveat" in scores:
            estimate["caveat"] = scores["caveat"]
        return estimate

    def compute_paired_difference(
        self, predictions: OutOfFoldPredictions, base_predictions: OutOfFoldPredictions
    ) -> ScoreEstimate:
        """Return the primary score of `predictions` minus that of `base_predictions`."""
        metric = get_primary_metric(self._target)
        level = self._dataset.units.level
        items = _LevelPredictions.from_predictions(self._dataset, predictions, level)
        base_items = _LevelPredictions.from_predictions(self._dataset, base_predictions, level)
        samples = self._resample_metrics(items, include_auc=False).get(metric)
        base_samples = self._resample_metrics(base_items, include_auc=False).get(metric)
        speaker_count = min(items.speaker_count, base_items.speaker_count)
        if speaker_count == 1 or samples is None or base_samples is None:
            caveat = items.find_caveat(self._target) or base_items.find_caveat(self._target)
            return {"score": None, "interval": None, "caveat": caveat}
        difference = float(samples[:, 0].mean() - base_samples[:, 0].mean())
        variance = intervals.estimate_difference_variance(samples, base_samples, self._correction)
        lower, upper = intervals.compute_confidence_interval(
            "difference", difference, variance, speaker_count, max_trial_count=0
        )
        # Two models that agree on every test unit have no bootstrap variance, yet they can still
        # disagree on a fraction of new units.
        trial_count = _count_effective_trials(metric, items.unit_labels, self._target)
        min_margin = intervals.compute_max_unseen_fraction(trial_count, speaker_count)
        if metric == "rmse":  # there, the squared error is taken to double
            min_margin = float(base_samples[:, 0].mean()) * ((1 + min_margin) ** 0.5 - 1)
        interval = [min(lower, difference - min_margin), max(upper, difference + min_margin)]
        return {"score": difference, "interval": interval}

    def compute_score_with_change(
        self, predictions: OutOfFoldPredictions, headline_predictions: OutOfFoldPredictions
    ) -> ScoreWithChange:
        """Return the primary score of `predictions`, and its difference from the headline's."""
        change = self.compute_paired_difference(predictions, headline_predictions)
        return {**self.compute_primary_score(predictions), "change": change}

    def is_better_than_baseline(
        self, predictions: OutOfFoldPredictions, baseline: OutOfFoldPredictions
    ) -> bool:
        """Return whether the whole 95% interval of `predictions` is better than `baseline`."""
        if not self._target.classes:
            difference = self.compute_paired_difference(predictions, baseline)
            return self.is_significant_improvement(difference)
        interval = self.compute_primary_score(predictions)["interval"]
        baseline_score = self.compute_primary_score(baseline)["score"]
        return bool(interval and baseline_score is not None and interval[0] > baseline_score)

    def is_significant_improvement(self, difference: ScoreEstimate) -> bool:
        """Return whether the whole interval of `difference` is on the better side of zero."""
        if not (interval := difference["interval"]):
            return False
        return interval[0] > 0 if self._target.classes else interval[1] < 0

    @np.errstate(invalid="ignore", divide="ignore")
    def bootstrap_statistic(
        self,
        metric: str,
        group_indices: np.ndarray,
        terms_by_repeat: Sequence[np.ndarray],
        statistic: Callable[[np.ndarray], np.ndarray],
    ) -> ScoreEstimate:
        """Estimate a `statistic` of sums over speakers, with an interval on the scale of `metric`.

        Each of `terms_by_repeat` is (speakers, terms), and `group_indices` is (speakers,).
        `statistic` maps sums of the shape (terms, 1 + resamples) to (1 + resamples,).
        """
        sums = [self._resamples.sum_rows(terms, group_indices) for terms in terms_by_repeat]
        samples = np.stack([statistic(repeat_sums.T) for repeat_sums in sums])
        speaker_count = len(np.unique(group_indices))
        if not np.isfinite(samples[:, 0]).all() or speaker_count < 2:
            return {"score": None, "interval": None}
        score = float(samples[:, 0].mean())
        variance = intervals.estimate_score_variance(samples, self._correction)
        interval = intervals.compute_confidence_interval(
            metric, score, variance, speaker_count, max_trial_count=len(group_indices)
        )
        return {"score": score, "interval": interval}

    def _score_level(
        self, predictions: OutOfFoldPredictions, level: EvaluationLevel, include_auc: bool
    ) -> LevelScores:
        items = _LevelPredictions.from_predictions(self._dataset, predictions, level)
        samples_by_metric = self._resample_metrics(items, include_auc)
        means = {name: float(samples[:, 0].mean()) for name, samples in samples_by_metric.items()}
        scores = cast(LevelScores, dict(means))
        scores["intervals"] = self._compute_intervals(items, samples_by_metric, means)
        scores["count"] = len(items.y)
        if classes := self._target.classes:
            confusions = _compute_confusion_matrices(items, len(classes))
            pooled = confusions.sum(axis=0)
            scores["confusion"] = confusions.mean(axis=0).tolist()
            scores["recall_by_class"] = {
                str(classes[c]): float(pooled[c, c] / pooled[c].sum()) for c in np.unique(items.y)
            }
        if caveat := items.find_caveat(self._target):
            scores["caveat"] = caveat
        return scores

    def _resample_metrics(
        self, items: _LevelPredictions, include_auc: bool
    ) -> dict[MetricName, np.ndarray]:
        """Return each metric that is defined for `items`, as (repeats, 1 + resamples)."""
        metrics_by_repeat = [
            compute_resampled_metrics(
                self._resamples,
                self._target,
                items.y,
                values,
                items.group_indices,
                include_auc,
                self.priors,
            )
            for values in items.values_by_repeat
        ]
        undefined_metrics = _METRICS_NEEDING_TWO_CLASSES if len(np.unique(items.y)) == 1 else ()
        samples_by_metric = {}
        for name in metrics_by_repeat[0]:
            samples = np.stack([metrics[name] for metrics in metrics_by_repeat])
            if name not in undefined_metrics and np.isfinite(samples[:, 0]).all():
                samples_by_metric[name] = samples
        return samples_by_metric

    def _compute_intervals(
        self,
        items: _LevelPredictions,
        samples_by_metric: dict[MetricName, np.ndarray],
        means: dict[MetricName, float],
    ) -> dict[MetricName, list[float]]:
        speaker_count = items.speaker_count
        if speaker_count <= 1:
            return {}
        bounds: dict[MetricName, list[float]] = {}
        for name, samples in samples_by_metric.items():
            variance = intervals.estimate_score_variance(samples, self._correction)
            # A perfect score has no variance, and is only as certain as its number of units allows.
            labels = items.y if variance > 1e-12 else items.unit_labels
            trial_count = _count_effective_trials(name, labels, self._target)
            bounds[name] = intervals.compute_confidence_interval(
                name, means[name], variance, speaker_count, trial_count
            )
        classes = self._target.classes
        if classes and "mae" in means and (len(classes) == 2 or means["mae"] == 0):
            # An error is exactly one step with two classes, and at least one step with more.
            error_rate_bounds = 1 - np.array(bounds["accuracy"][::-1])
            bounds["mae"] = error_rate_bounds.tolist()
            bounds["rmse"] = np.sqrt(error_rate_bounds).tolist()
        return bounds


def _compute_confusion_matrices(items: _LevelPredictions, class_count: int) -> np.ndarray:
    """Return counts with the shape (repeats, true classes, predicted classes)."""
    cell_counts = [
        np.bincount(items.y * class_count + values.argmax(1), minlength=class_count**2)
        for values in items.values_by_repeat
    ]
    return np.reshape(cell_counts, (-1, class_count, class_count))


def _count_effective_trials(metric: MetricName, y: np.ndarray, target: PredictionTarget) -> float:
    """Return the maximum number of independent trials behind a proportion, for the labels `y`."""
    if metric == "accuracy" or not target.classes:
        return len(y)
    class_sizes = np.bincount(y, minlength=len(target.classes))
    if target.positive is not None and metric in _SINGLE_CLASS_METRICS:
        class_index = 1 - target.positive if metric == "specificity" else target.positive
        return max(int(class_sizes[class_index]), 1)
    # The rarest class dominates the variance of a macro average, hence the harmonic mean.
    present_sizes = class_sizes[class_sizes > 0]
    return float(len(present_sizes) ** 2 / (1 / present_sizes).sum())
