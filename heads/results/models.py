"""How a run's result describes its encoders, its candidate models and its training."""

from typing import Literal, NotRequired, TypedDict

from embedstore.heads.results.scores import PrimaryMetric, ScoreEstimate


class ModelDescription(TypedDict):
    """A head with its input and hyperparameters."""

    model: str
    """The name of the feature set."""
    head: str
    """The name of the head."""
    input: str
    """The head's input in words, such as `mean of layer 6`."""
    setting: str
    """The selected hyperparameters; for fine-tuning, the selected phase and epoch."""
    approximation: NotRequired[str | None]
    """In a sweep, the approximation that the head used because the training set is large."""
    layers: NotRequired[list[int] | None]
    """In a sweep, the encoder layers that the head reads; null for an ensemble."""
    pooling: NotRequired[str]
    """In a sweep, the statistics that pool frames over time."""


class SelectedModel(ModelDescription):
    """The model that was selected for one fold, or saved. An ensemble joins names with ` + `."""

    fold: NotRequired[str]
    """The name of the outer fold."""
    members: NotRequired[list[ModelDescription]]
    """The members of an ensemble."""
    threshold: NotRequired[float | None]
    """For a saved model, the probability threshold that was selected for `sensitivity`."""
    run: NotRequired[str]
    """For fine-tuning, the directory of the fold's saved model."""


class Elimination(TypedDict):
    """How often a candidate was eliminated early, and what that means for its score."""

    folds: int
    """The number of outer folds that eliminated it, on their training speakers alone."""
    total_folds: int
    """The number of outer folds of all repeats."""
    training_fraction: float
    """The fraction of the training segments that the scored models were fitted on. It is below 1
    for a slow head, whose model from the first inner fold is scored where it was eliminated."""


class ModelEvaluation(TypedDict):
    """How a saved model scored in its run. It contains nothing about an individual."""

    metric: PrimaryMetric
    """The primary metric."""
    score: float
    """The run's headline."""
    interval: list[float] | None
    """The bounds of its 95% confidence interval; null with one test speaker."""
    baseline: float
    """The score of predicting the most frequent class, or the training mean."""
    beats_baseline: bool
    """Whether the model is significantly better than that."""
    confounds: list[str]
    """The controls that explain the score, such as `age and sex`."""
    speakers: int
    """The number of test speakers."""
    summary: str
    """The score in words."""
    warning: str | None
    """Why not to trust the predictions: chance performance, a confound or overlapping speakers."""


class CandidateScore(ScoreEstimate):
    """The out-of-fold score of one cell of a sweep's grid. The best of these is optimistic."""

    model: str | None
    """The name of the feature set; null where each fold selected its own input."""
    head: str
    """The name of the head."""
    approximation: str | None
    """The approximation that the head used because the training set is large."""
    layers: list[int] | None
    """The encoder layers that the head reads; null where each fold selected its own input."""
    pooling: str
    """The statistics that pool frames over time."""
    input: str
    """The head's input in words."""
    role: NotRequired[Literal["default", "full", "raced"]]
    """A `default` candidate is kept unless another is better by over one standard error, a `full`
    one runs on all inner folds, and a `raced` one may be eliminated early. Absent in older runs."""
    elimination: NotRequired[Elimination]
    """Present if some outer folds eliminated the candidate early."""


class TuningSettings(TypedDict):
    """The options of `finetune` that the methods text reports."""

    schedule: str
    """The training phases and their maximum epoch counts."""
    depth: str | int
    """The part of the encoder that a full phase trains."""
    rate: float
    """The learning rate of the encoder."""
    head_rate: float
    """The learning rate of the head."""
    batch: int
    """The number of segments in a batch."""
    accumulate: int
    """The number of batches in an optimizer step."""
    time_mask: float
    """The fraction of frames that time masking replaces."""


class PhaseSummary(TypedDict):
    """One fine-tuning phase of one fold."""

    fold: str
    """The name of the outer fold."""
    phase: int
    """The phase's position in the schedule, from 1."""
    chosen: bool
    """Whether the fold selected this phase."""
    kind: str
    """`head` trains only the head, and `full` also the encoder."""
    epochs: int
    """The number of epochs that ran."""
    kept_epoch: int
    """The epoch with the lowest validation loss, from 1."""
    validation: float
    """The primary metric on the validation speakers."""
    validation_loss: float
    """The loss on the validation speakers."""
    feature_set: str
    """The name of the feature set that the phase's head reads."""
    encoder: str | None
    """The directory of the fine-tuned encoder; null for the pretrained one."""


class EpochLosses(TypedDict):
    """One point of a training curve."""

    training: float
    """The mean training loss."""
    validation: float
    """The validation loss."""
    kind: str
    """The kind of the epoch's phase: `head` or `full`."""


class EncoderProvenance(TypedDict):
    """The origin of a feature set."""

    name: str
    """The checkpoint's public name, or the feature set's name for a local checkpoint."""
    revision: str | None
    """The checkpoint's revision on the Hugging Face hub."""
    weights: str
    """The first 12 digits of the weights' SHA-256; empty for features with a single layer."""
    precision: str
    """The floating-point type in which the audio was encoded."""
    layers: int
    """The number of stored layers."""
    imported: bool
    """Whether the features were imported from a table."""
    text: NotRequired[bool]
    """True for a model that embeds transcripts, and otherwise absent."""
    citation: str | None
    """The publication to cite for the encoder."""


class SegmentationProvenance(TypedDict):
    """How the recordings of one source were segmented."""

    speech: bool | None
    """Whether voice activity detection removed non-speech; null if the option was not set."""
    window: float | None
    """The window length in seconds."""
    hop: float | None
    """The seconds between the starts of windows."""
    turns: bool
    """Whether only annotated speaker turns were kept."""
    diarized: NotRequired[bool]
    """Whether any of those turns came from the automatic diarization of `segment`."""
