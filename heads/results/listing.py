"""The result of `runs`, and the rows of a run's out-of-fold predictions."""

from typing import NotRequired, TypedDict

from embedstore.heads.results.scores import ClassLabel, EvaluationLevel, PrimaryMetric


class RunDifference(TypedDict):
    """A paired comparison of a run with a base run, on the segments that both scored."""

    score: float
    """The run's primary metric minus the base run's."""
    interval: list[float]
    """The bounds of the difference's 95% confidence interval."""
    metric: PrimaryMetric
    """The primary metric."""
    better: str | None
    """The name of the significantly better run; null if the interval includes zero."""
    segments: int
    """The number of segments that both runs scored."""
    speakers: int
    """The number of speakers of those segments."""
    unshared: dict[str, int]
    """For each of the two runs, the number of segments that only it scored."""


class RunOverview(TypedDict):
    """One run. An unfinished or corrupt run has no design and no score."""

    name: str
    """The name of the run."""
    run: str
    """The run directory."""
    finished: str | None
    """When the run finished, in ISO 8601 and UTC; null if it is unfinished or corrupt."""
    split: NotRequired[str]
    """What the folds keep apart: `speaker` or `segment`."""
    folds: NotRequired[str]
    """The split in words, such as `5 folds`."""
    metric: NotRequired[PrimaryMetric]
    """The primary metric."""
    level: NotRequired[EvaluationLevel]
    """The level of `score`."""
    unit: NotRequired[str]
    """What gets one prediction: `segment`, `speaker`, or the columns that define a unit."""
    repeats: NotRequired[int]
    """The number of cross-validation repeats."""
    target: NotRequired[str]
    """The name of the target."""
    score: NotRequired[float]
    """The headline score."""
    interval: NotRequired[list[float] | None]
    """The bounds of its 95% confidence interval; null with one test speaker."""
    recording_explains: NotRequired[bool | None]
    """Whether the recording conditions could explain the score; null if that was not checked."""
    confounds: NotRequired[list[str]]
    """The controls that explain the score, such as `age and sex` or `the recording conditions`."""
    damaged: NotRequired[bool]
    """True if the run's result cannot be read."""
    difference: NotRequired[RunDifference]
    """With `compare`, for each run after the first: its comparison with the first."""


class RunsResult(TypedDict):
    """The result of `runs`."""

    runs: list[RunOverview]
    """The store's runs, oldest first; or those of `compare`, in that order."""


class OutOfFoldRecord(TypedDict):
    """The out-of-fold prediction for one segment, speaker or unit, averaged over the repeats."""

    id: NotRequired[str]
    """The id of the segment."""
    segment: NotRequired[str]
    """In a list of the worst errors, the id of the unit's segment with the largest error."""
    speaker: str
    """The speaker."""
    truth: ClassLabel
    """The label."""
    prediction: ClassLabel
    """The predicted class or number; in a list of the worst errors, the most frequent error."""
    wrong_repeats: NotRequired[int]
    """In a list of the worst errors, the number of repeats that misclassified the unit."""
    probabilities: dict[str, float]
    """The probability of each class; empty for a numeric target."""
