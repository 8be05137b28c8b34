"""Metrics and their confidence intervals, as they appear throughout a run's result."""

from typing import Literal, NotRequired, TypedDict

# What gets one prediction: a segment, a speaker, or a unit such as a speaker's visit.
EvaluationLevel = Literal["segment", "speaker", "unit"]
PrimaryMetric = Literal["uar", "rmse"]
MetricName = Literal[
    "accuracy",
    "uar",
    "precision",
    "recall",
    "f1",
    "macro_f1",
    "brier",
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "auc",
    "rmse",
    "mae",
    "r",
    "r2",
    "ccc",
]
# A label's value, with the type that it has in the store.
ClassLabel = str | bool | int | float


class ScoreEstimate(TypedDict):
    """One statistic, or a paired difference of two, with its confidence interval."""

    score: float | None
    """The mean over the cross-validation repeats; null where it is undefined."""
    interval: list[float] | None
    """The lower and upper bound of the 95% confidence interval; null with one speaker."""
    caveat: NotRequired[str | None]
    """Why the score or its interval is undefined or unreliable."""


class ScoreWithChange(ScoreEstimate):
    """The primary metric of a variant of the experiment, compared with the headline."""

    change: ScoreEstimate
    """The variant's score minus the headline's, on the same bootstrap resamples."""


class MetricScores(TypedDict):
    """Metrics, averaged over the cross-validation repeats. An undefined metric is absent."""

    accuracy: NotRequired[float]
    """The fraction of predictions that are correct."""
    uar: NotRequired[float]
    """Unweighted average recall (balanced accuracy): the primary metric for classes."""
    precision: NotRequired[float]
    """The precision of the positive class, or the macro average with more than two classes."""
    recall: NotRequired[float]
    """The recall of the positive class, or the macro average with more than two classes."""
    f1: NotRequired[float]
    """The F1 score of the positive class, or the macro average with more than two classes."""
    macro_f1: NotRequired[float]
    """The F1 score, averaged over the classes."""
    brier: NotRequired[float]
    """The mean squared error of the probabilities, with the classes weighted by `priors`."""
    sensitivity: NotRequired[float]
    """The recall of the positive class, for two classes."""
    specificity: NotRequired[float]
    """The recall of the negative class, for two classes."""
    ppv: NotRequired[float]
    """The positive predictive value at the run's `prevalence`."""
    npv: NotRequired[float]
    """The negative predictive value at the run's `prevalence`."""
    auc: NotRequired[float]
    """The area under the ROC curve; the one-against-rest mean with more than two classes."""
    rmse: NotRequired[float]
    """Root mean squared error: the primary metric for a number. For classes, in class steps."""
    mae: NotRequired[float]
    """Mean absolute error. For classes, in class steps."""
    r: NotRequired[float]
    """Pearson's correlation between predictions and labels."""
    r2: NotRequired[float]
    """The coefficient of determination."""
    ccc: NotRequired[float]
    """Lin's concordance correlation coefficient."""
    intervals: dict[MetricName, list[float]]
    """The bounds of each metric's 95% confidence interval; empty with one speaker."""


class LevelScores(MetricScores):
    """The scores of the predictions at one level: by segment, by speaker or by unit."""

    count: int
    """The number of segments, speakers or units that were scored."""
    baseline: NotRequired[float]
    """In a subgroup, the primary metric of predicting its own most frequent class or mean."""
    confusion: NotRequired[list[list[float]]]
    """The mean of the repeats' confusion matrices, indexed by true class, then predicted class."""
    recall_by_class: NotRequired[dict[str, float]]
    """The recall of each class that occurs, pooled over the repeats."""
    caveat: NotRequired[str]
    """Why some metrics or intervals are absent or unreliable."""


ScoresByLevel = dict[EvaluationLevel, LevelScores]
# The keys are the names of subgroups, such as the values of a column.
ScoresBySubgroup = dict[str, ScoresByLevel]
