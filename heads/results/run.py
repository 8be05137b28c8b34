"""The result of `sweep`, `train` and `finetune`, which is also the run's `result.json`."""

from typing import Literal, NotRequired, TypedDict

from embedstore.heads.results.analyses import (
    AblationScore,
    CovariateComparison,
    DemographicConfounds,
    ExclusionStep,
    FeatureEffect,
    FeatureSetScore,
    LearningCurvePoint,
    LongitudinalChange,
    ModalityComparison,
    ParticipantGroup,
    PermutationTest,
    RecordingConfounds,
    SharedAudioSummary,
    SideBySideInput,
    ThresholdScores,
)
from embedstore.heads.results.models import (
    CandidateScore,
    EncoderProvenance,
    EpochLosses,
    PhaseSummary,
    SegmentationProvenance,
    SelectedModel,
    TuningSettings,
)
from embedstore.heads.results.scores import (
    ClassLabel,
    EvaluationLevel,
    PrimaryMetric,
    ScoreEstimate,
    ScoresByLevel,
    ScoresBySubgroup,
    ScoreWithChange,
)

RUN_FORMAT_VERSION = 1
PROBABILITY_COLUMN_PREFIX = "p:"  # in a run's predictions table, followed by the class


class TargetDescription(TypedDict):
    """What a run predicts."""

    name: str
    """The label column, or the condition that defines the target."""
    kind: str
    """`classes`, `ordered` or `numeric`."""
    classes: list[ClassLabel]
    """The classes in order; empty for a numeric target."""
    positive: int | None
    """The index of the positive class; null unless there are two classes."""


PriorSource = Literal["equal", "study", "prevalence"]


class PriorDescription(TypedDict):
    """The class frequencies that probabilities assume, in the order of the classes."""

    training: list[float]
    """Those of the weighted training data, which the run's tables of predictions assume."""
    assumed: list[float]
    """Those of the Brier score, and of the probabilities that are shown or returned."""
    source: PriorSource
    """Where `assumed` comes from: class balancing, the study's classes, or `prevalence`."""


class EvaluationSummary(TypedDict):
    """The design of a run, its headline scores, and the controls that every run has."""

    target: TargetDescription
    """What was predicted."""
    where: str | None
    """The filter that selected the segments, with any paths redacted."""
    test_where: str | None
    """The condition that selected the test set, with any paths redacted."""
    recode: list[str]
    """The recoding of the classes, as `OLD=NEW`."""
    balance: bool
    """Whether training weighted the classes equally."""
    split: str
    """What the folds keep apart: `speaker` or `segment`."""
    folds: str
    """The split in words, such as `5 folds` or `6:2:2`."""
    repeats: int
    """The number of cross-validation repeats."""
    seed: int
    """The random seed."""
    segments: int
    """The number of segments in training, validation or test sets."""
    speakers: int
    """The number of speakers of those segments."""
    tested_speakers: int
    """The number of speakers in test sets."""
    overlapping_speakers: int
    """The number of test speakers who are also in their fold's training or validation set.

    Ids that share audio count as one speaker.
    """
    shared_audio: NotRequired[SharedAudioSummary]
    """The ids that share audio; absent in runs of version 0.2.0 and earlier."""
    metric: PrimaryMetric
    """The primary metric."""
    level: EvaluationLevel
    """The key of `headline` that has the score to quote."""
    unit: str
    """What gets one prediction: `segment`, `speaker`, or the columns that define a unit."""
    headline: ScoresByLevel
    """The test scores of the models that were selected without their test sets."""
    majority: ScoresByLevel
    """The scores of the baseline, which predicts the majority class or the training mean."""
    beats_guessing: bool
    """Whether the headline is significantly better than the baseline."""
    over_guessing: ScoreEstimate
    """The headline's score minus the baseline's."""
    recording: RecordingConfounds
    """Whether the recording conditions could explain the result."""
    demographics: DemographicConfounds
    """Whether age and sex could explain the result."""
    participants: list[ParticipantGroup]
    """A description of all participants, then of each class."""
    exclusions: list[ExclusionStep]
    """The segments of the store that were not used, by reason."""
    priors: NotRequired[PriorDescription]
    """For classes, the class frequencies that the probabilities assume."""
    prevalence: NotRequired[float]
    """For two classes, the prevalence at which the predictive values are computed."""
    prevalence_given: NotRequired[bool]
    """Whether `prevalence` comes from the option, and not from the test set."""
    change: NotRequired[LongitudinalChange]
    """For an ordered target that is scored by unit, how well change is tracked."""
    by: NotRequired[dict[str, ScoresBySubgroup]]
    """For each `by` column or held-out column, the scores of each of its values."""


class RunProvenance(TypedDict):
    """The encoders, segmentation and software of a run. It contains no local path."""

    encoders: list[EncoderProvenance]
    """The origin of each feature set."""
    cuts: list[SegmentationProvenance]
    """How each source was segmented."""
    sample_rates: NotRequired[list[int | None]]
    """The source audio's distinct sample rates in Hz, then null if some were not recorded."""
    versions: dict[str, str]
    """The versions of Python, embedstore and the numerical libraries."""


class RunDetails(TypedDict):
    """The models of a run, and the results that depend on its command and options."""

    chosen: list[SelectedModel]
    """The model that each outer fold selected; in a sweep, for the first repeat only."""
    model: NotRequired[SelectedModel]
    """The saved model, from `train` or from `finetune` with a single split."""
    threshold: NotRequired[ThresholdScores]
    """With `sensitivity`: the scores at the selected thresholds."""
    robustness: NotRequired[dict[str, ScoreWithChange]]
    """With `robustness`: the score under each perturbation of the test audio."""
    speaker_disjoint: NotRequired[ScoresByLevel]
    """With a split by segment: the scores of the same procedure on held-out speakers."""

    copies: NotRequired[dict[str, int]]
    """In a sweep, each feature set's number of augmented copies of a training segment."""
    per_speaker: NotRequired[bool]
    """In a sweep, whether features were standardised within each speaker."""
    side_by_side: NotRequired[SideBySideInput]
    """With `side_by_side`: the tasks whose features were concatenated."""
    grid: NotRequired[list[CandidateScore]]
    """In a sweep, the score of every candidate."""
    feature_sets: NotRequired[list[FeatureSetScore]]
    """In a sweep of several feature sets, the score of each."""
    modalities: NotRequired[ModalityComparison]
    """In a sweep with a text feature set and another, the voice, the text and both."""
    covariates: NotRequired[CovariateComparison]
    """With `covariates`: what the audio adds to them."""
    learning_curve: NotRequired[list[LearningCurvePoint]]
    """With `learning_curve`: the score by number of training speakers."""
    ablation: NotRequired[list[AblationScore]]
    """With `ablate`: the scores without each subgroup, and on it alone."""
    permutation: NotRequired[PermutationTest]
    """With `permutations`: the permutation test."""
    differences: NotRequired[list[FeatureEffect]]
    """In a sweep of named features, their effect sizes, the largest of each feature set first."""

    tuning: NotRequired[TuningSettings]
    """For fine-tuning, the training options."""
    phases: NotRequired[list[PhaseSummary]]
    """For fine-tuning, the validation score of each phase of each fold."""
    speaker_disjoint_phases: NotRequired[list[PhaseSummary]]
    """For fine-tuning, the phases behind `speaker_disjoint`."""
    curves: NotRequired[dict[str, list[EpochLosses]]]
    """For fine-tuning, the training curve of each fold."""
    encoder: NotRequired[str | None]
    """For fine-tuning with a single split, the directory of the fine-tuned encoder, if any."""


class RunResult(EvaluationSummary, RunProvenance, RunDetails):
    """The result of `sweep`, `train` or `finetune`.

    A stored result without `format` was written by version 0.2.0 or earlier. It may lack other keys
    too, so code that reads stored results uses `get` for those that were added over time.
    """

    format: NotRequired[int]
    """The version of the run format; absent in runs of version 0.2.0 and earlier."""
    run: str
    """The run directory."""
    report: str
    """The path of the HTML report."""
    confounds: NotRequired[list[str]]
    """The controls that explain the headline, such as `age and sex` or `the amount of speech`."""
    notes: list[str]
    """The warnings and remarks that were logged during the run."""
    seconds: float
    """The wall-clock duration of the run."""
    finished: str
    """When the run finished, in ISO 8601 and UTC."""
