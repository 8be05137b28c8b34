"""The results of `predict` and `export_model`."""

from typing import TypedDict

from embedstore.heads.results.models import ModelEvaluation
from embedstore.results import SkippedEntry


class Prediction(TypedDict):
    """A model's output for one segment, or its mean output over several."""

    prediction: str | bool | int | float
    """The predicted class, or the predicted value of a numeric target."""
    probabilities: dict[str, float]
    """The probability of each class. Empty for a numeric target."""


class SegmentPrediction(Prediction):
    """The prediction for one segment."""

    path: str
    """The recording's path, followed by its name in the archive if it is in one."""
    speaker: str | None
    """The speaker id, or null if the source gives none."""
    channel: int | None
    """The channel index, or null for the mix of all channels."""
    start: float
    """The segment's start in the recording, in seconds."""
    end: float
    """The segment's end in the recording, in seconds."""
    segments: int
    """The number of segments with this start and end, which is normally 1."""


class RecordingPrediction(Prediction):
    """The mean prediction over one speaker's segments in one channel of a recording."""

    path: str
    """The recording's path, followed by its name in the archive if it is in one."""
    speaker: str | None
    """The speaker id, or null if the source gives none."""
    channel: int | None
    """The channel index, or null for the mix of all channels."""
    segments: int
    """The number of segments that were averaged."""
    unfamiliar: list[str]
    """The recording conditions, or `vectors`, that lie far outside the training distribution."""


class SpeakerPrediction(Prediction):
    """The mean prediction over all of one speaker's segments."""

    speaker: str
    """The speaker id."""
    segments: int
    """The number of segments that were averaged."""
    unfamiliar: list[str]
    """The recording conditions, or `vectors`, that lie far outside the training distribution."""


class ModelContext(TypedDict):
    """What is needed to interpret a model's predictions."""

    target: str
    """The name of the predicted label."""
    threshold: float | None
    """The probability from which the positive class is predicted; null for the most probable."""
    assumption: str | None
    """A sentence on the class frequencies that the probabilities assume; null for a number."""
    evaluation: ModelEvaluation | None
    """The model's score, with any warning; null for an export of version 0.2.0 or earlier."""


class PredictResult(ModelContext):
    """The result of `predict`."""

    run: str
    """The directory of the run or the exported model."""
    predictions: list[RecordingPrediction]
    """One for each recording, speaker and channel, in the order of the sources."""
    speakers: list[SpeakerPrediction]
    """One for each speaker id. Empty for a model trained with `per_speaker`."""
    segments: list[SegmentPrediction]
    """One for each segment."""
    skipped: list[SkippedEntry]
    """The audio that could not be scored."""
    notes: list[str]
    """Warnings and information. The last says that predictions are not diagnoses."""


class ExportModelResult(TypedDict):
    """The result of `export_model`."""

    path: str
    """The new directory."""
    files: list[str]
    """The files in it, as sorted relative paths."""
