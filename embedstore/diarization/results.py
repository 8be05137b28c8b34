"""The schema of the result of `segment`."""

from typing import NotRequired, TypedDict

from embedstore.results import SkippedEntry


class DiarizedRecording(TypedDict):
    """A recording whose speakers and roles were identified."""

    path: str
    """The path of the recording."""
    turns: str
    """The path of its RTTM file."""
    confidence: float
    """The fraction of its speech that was confidently assigned to a speaker."""
    participant_seconds: float
    """The total duration of the participant's turns."""
    interviewer_seconds: NotRequired[float]
    """The total duration of the interviewer's turns. Absent with `speakers=1`."""


class DiarizationResult(TypedDict):
    """The result of `segment`."""

    recordings: list[DiarizedRecording]
    """The recordings that were diarized, except those that the user has excluded."""
    out: str
    """The directory of the RTTM files."""
    page: str
    """The path of a read-only copy of the page that `review` serves."""
    skipped: list[SkippedEntry]
    """The recordings that were skipped, each with the reason."""
    notes: list[str]
    """The messages that were logged."""
