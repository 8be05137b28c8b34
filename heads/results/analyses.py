"""The results of the controls and analyses that accompany a headline score."""

from typing import Annotated, Literal, NotRequired, TypedDict

from embedstore.heads.results.scores import (
    ClassLabel,
    LevelScores,
    MetricScores,
    ScoreEstimate,
    ScoresBySubgroup,
    ScoreWithChange,
)


class ControlScore(ScoreEstimate):
    """The primary metric of a control model, which sees no embedding."""

    clear: bool
    """Whether the control model is significantly better than the baseline."""


class RecordingConfounds(ScoreEstimate):
    """How well the recording conditions alone predict the target, on the same folds."""

    explains: bool | None
    """Whether they beat the baseline and approach the headline; null if the store has none."""
    clear: NotRequired[bool]
    """Whether they are significantly better than the baseline."""
    kinds: NotRequired[dict[str, ControlScore]]
    """If `clear`, the score of each group of conditions alone, such as `hum`."""
    differs: NotRequired[list[str]]
    """If `clear`, the causes that the evidence supports, the most predictive first, if any."""
    checks_reverberation: NotRequired[bool]
    """Whether the conditions include reverberation; absent in runs of version 0.2.0 and earlier."""
    level: NotRequired[ControlScore]
    """The score of the speech level alone."""
    length: NotRequired[ControlScore]
    """The score of the amount of speech alone."""


class CovariateBalance(TypedDict):
    """The largest difference between two groups' means, in within-group standard deviations."""

    before: float | None
    """Among all test speakers; null where it is undefined or infinite."""
    after: float | None
    """Among the matched speakers; null where too few match."""


class MatchedScore(ScoreEstimate):
    """The headline's predictions, scored on matched test speakers. It is null if too few match.

    The matched groups are the classes, or the lower and upper half of a numeric target.
    """

    speakers: int
    """The number of matched speakers."""
    group_size: int
    """The number of matched speakers in each group."""
    balance: dict[str, CovariateBalance]
    """The standardised difference in each matched variable. `forget` sets them to null."""
    baseline: NotRequired[float | None]
    """The score of predicting the matched speakers' own most frequent class or mean."""
    clear: NotRequired[bool]
    """Whether `score` is significantly better than `baseline`."""


class DemographicConfounds(ScoreEstimate):
    """How well age and sex alone predict the target, on the same folds."""

    explains: bool | None
    """Whether they go with the target and approach the headline; null if the store has neither."""
    clear: NotRequired[bool]
    """Whether they are significantly better than the baseline."""
    columns: NotRequired[list[str]]
    """The variables that were used: `age`, `sex` or both, whatever their columns are called."""
    differs: NotRequired[list[str]]
    """Those of `columns` that are significantly associated with the target."""
    missing: NotRequired[dict[str, int]]
    """For each of `columns`, the number of speakers with a segment that lacks it."""
    matched: NotRequired[MatchedScore]
    """The model's score on test speakers who are matched on `columns`."""


class CovariateComparison(TypedDict):
    """What covariates such as age achieve alone, and what the audio adds to them."""

    segment: LevelScores
    """The scores of the covariates alone, by segment."""
    speaker: NotRequired[LevelScores]
    """The same by speaker, where each speaker has one label."""
    unit: NotRequired[LevelScores]
    """The same by unit, where the run is scored by unit."""
    clear: bool
    """Whether the covariates alone are significantly better than the baseline."""
    adds: bool
    """Whether both together are significantly better than the covariates and the baseline."""
    columns: list[str]
    """The covariates."""
    gain: ScoreEstimate
    """The score of the audio alone minus that of the covariates alone."""
    together: ScoreEstimate
    """The score of the audio and the covariates combined."""
    added: ScoreEstimate
    """The combined score minus that of the covariates alone."""
    strata: dict[str, ScoresBySubgroup]
    """For each categorical covariate, the audio model's scores within each of its values."""
    matched: MatchedScore
    """The audio model's score on test speakers who are matched on the covariates."""


class ThresholdScores(MetricScores):
    """Sensitivity, specificity and predictive values at a threshold that each fold selected."""

    wanted: float
    """The target sensitivity."""
    enough_cases: bool
    """Whether every fold had enough positive validation cases for the target sensitivity."""
    folds: list[float]
    """The probability threshold of each fold of the first repeat."""


class LongitudinalChange(TypedDict):
    """How well predictions track a speaker between visits. Scores need 3 changing speakers."""

    speakers: int
    """The number of speakers whose label changes."""
    direction: NotRequired[ScoreEstimate]
    """The fraction of pairs of visits in which prediction and label change in one direction."""
    within: NotRequired[ScoreEstimate]
    """The within-speaker correlation of predictions and labels."""
    between: NotRequired[ScoreEstimate]
    """The correlation of the speakers' mean predictions and mean labels."""


class FeatureSetScore(ScoreWithChange):
    """The nested score of one feature set alone, or of the ensemble of several."""

    model: str
    """The name of the feature set; several are joined by ` + `."""


class ModalityComparison(TypedDict):
    """The nested scores of the voice, the transcripts and both, on the same segments and folds."""

    voice: ScoreEstimate
    """The score of the model selected among the feature sets that are not text."""
    text: ScoreEstimate
    """The score of the model selected among the text feature sets."""
    both: ScoreEstimate
    """The score of the average of those two models."""
    voice_minus_text: ScoreEstimate
    """The paired difference between the two modalities."""
    both_minus_voice: ScoreEstimate
    """What the text adds to the voice, as a paired difference."""
    both_minus_text: ScoreEstimate
    """What the voice adds to the text, as a paired difference."""


class SideBySideInput(TypedDict):
    """The tasks whose features form one input."""

    column: str
    """The column that `side_by_side` names."""
    tasks: list[str]
    """Its values, in the order of their features."""


class LearningCurvePoint(ScoreEstimate):
    """The score of the selected models when they are refitted on fewer speakers."""

    speakers: int
    """The mean number of training speakers in a fold."""


AblationKind = Literal["without", "alone"]


class AblationScore(ScoreWithChange):
    """The score of the selected models when they are refitted and tested on part of the data."""

    group: str
    """The subgroup: a value of the `ablate` columns."""
    kind: AblationKind
    """Whether the subgroup was excluded or used alone."""
    segments: int
    """The number of segments that were scored."""


class PermutationTest(TypedDict):
    """The whole procedure, repeated on permuted labels."""

    p: float
    """The p-value of the headline score."""
    permutations: int
    """The number of permutations."""
    mean: float
    """The mean of the primary metric over the permutations."""


# `class` is a keyword, so the class syntax cannot declare it, and it cannot have a docstring.
ClassKey = TypedDict(
    "ClassKey",
    {"class": Annotated[ClassLabel | None, "A class of the target; null in a row for no class."]},
)


class FeatureSummary(TypedDict):
    """A named feature in one group of speakers, in the feature's own units."""

    speakers: int
    """The number of speakers who have a value."""
    mean: float
    """The mean of the speakers' means."""
    deviation: float
    """The standard deviation of the speakers' means."""


class FeatureAssociation(TypedDict):
    """The size and the test of a feature's association with the target."""

    speakers: int
    """The number of independent speakers in the test."""
    effect: float | None
    """The standardised difference from the other classes, or the correlation; null if infinite."""
    interval: list[float] | None
    """The bounds of the effect's 95% confidence interval."""
    p: float
    """The two-sided p-value."""
    q: float
    """`p`, corrected for the false discovery rate over the feature set's features and classes."""


class FeatureEffect(ClassKey, FeatureAssociation):
    """The association of a named feature with `class`, or with a numeric target if that is null."""

    model: str
    """The name of the feature set."""
    feature: str
    """The name of the feature."""
    groups: NotRequired[list[FeatureSummary]]
    """The feature in `class` and in the other classes, or in all speakers. `forget` removes it."""
    adjusted: FeatureAssociation | None
    """The association given `demographics.columns`; null without them, or if it is undefined."""


class ColumnSummary(TypedDict):
    """A label column among some speakers. It is empty where a mean would cover fewer than 3."""

    mean: NotRequired[float]
    """For a numeric column, the mean of the speakers' means."""
    deviation: NotRequired[float]
    """For a numeric column, the standard deviation of the speakers' means."""
    counts: NotRequired[dict[str, int]]
    """For a categorical column, the number of speakers who have each value."""


class AudioAmounts(TypedDict):
    """How much audio was analysed. Audio in overlapping windows counts once."""

    minutes: float
    """The total duration."""
    median_minutes: float
    """The median duration per speaker."""
    kept_share: float | None
    """The fraction of the recordings' duration; null where a recording's duration is unknown."""


class ParticipantGroup(ClassKey, AudioAmounts):
    """The participants of one `class`, or all of them if that is null."""

    speakers: int
    """The number of speakers."""
    segments: int
    """The number of segments."""
    units: int
    """The number of evaluation units."""
    columns: dict[str, ColumnSummary]
    """Age, sex, gender, subgroup columns, covariates and the target's source columns."""


class ExclusionCounts(TypedDict):
    """How much data was excluded."""

    segments: int
    """The number of excluded segments."""
    speakers: int
    """The number of speakers who have no segment left."""


class SharedAudioSummary(TypedDict):
    """The result of the search for the same audio under several speaker ids."""

    speakers: int
    """The number of selected ids that share audio with another."""
    groups: int
    """The number of groups that they form. A split by speaker never divides one."""
    excluded_speakers: int
    """The number of ids left out of a predefined split, because another part has their audio."""
    excluded_segments: int
    """The number of their segments."""
    unreadable_segments: int
    """The number of segments without readable audio, which were compared by their vectors."""


ExclusionReason = Literal["filter", "label", "task", "split"]


class ExclusionStep(ExclusionCounts):
    """The data that one step of the selection excluded."""

    reason: ExclusionReason
    """Whether the segments failed `where`, have no label, belong to a unit that lacks a task of
    `side_by_side`, or are in no part of the split."""
    by_class: list[ExclusionCounts]
    """The counts for each of the target's classes."""
