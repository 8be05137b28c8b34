"""The results of `serve` and `review`, and the JSON objects that the service's modules exchange."""

from collections.abc import Mapping
from typing import TypedDict

# An object that another package builds, and that the service only serialises.
type JsonObject = Mapping[str, object]


class ServeResult(TypedDict):
    """The result of `serve`, which returns when the server has stopped."""

    url: str
    """The address at which the store was served, with the actual port."""


class ReviewResult(TypedDict):
    """The result of `review`, which returns when the server has stopped."""

    turns: str
    """The directory of the RTTM files."""
    swapped: list[str]
    """The recordings whose roles are swapped, by their paths within the source."""
    excluded: list[str]
    """The recordings that are excluded, or whose RTTM files were deleted."""


class SegmentTimes(TypedDict):
    """The position of a segment in an upload or a stream."""

    start: float
    """Seconds from the start of the audio to the segment's first sample."""
    end: float
    """Seconds from the start of the audio to the segment's end."""


class SkippedSegment(SegmentTimes):
    """A segment of an upload that was not encoded."""

    reason: str
    """Why the segment cannot be used."""


class AddSegmentsResult(TypedDict):
    """The response of `POST /segments`."""

    ids: list[str]
    """The ids of the upload's segments in the store."""
    new_speaker: bool
    """Whether the store had no segment of this speaker before."""
    skipped: list[SkippedSegment]
    """The windows that were not added."""
