"""Schemas of the results of `extract`."""

from typing import NotRequired, TypedDict, final

from embedstore.results import SkippedEntry
from embedstore.store.results import SegmentsSummary


class TextSummary(TypedDict):
    """What an extraction did with the source's transcripts."""

    segments: int
    """Number of the source's (or shard's) stored segments that have words."""
    encoded: int
    """Number of texts that this call embedded. Identical texts are embedded once."""
    missing: int
    """Number of segments without words, which have no text vector."""


class ExtractSummary(TypedDict):
    """What an extraction added to a store."""

    corpus: NotRequired[str]
    """The corpus reader, or `live` for standard input. Absent if `watch` read no file."""
    source: NotRequired[str]
    """The source's name in the store. Absent if `watch` read no file."""
    store: str
    """Absolute path of the store."""
    segments: int
    """Number of the source's (or shard's) segments that are now in the store."""
    encoded: int
    """Number of segments that this call encoded. Identical audio is encoded once."""
    reused: int
    """Number of segments that needed no encoding."""
    copies: NotRequired[int]
    """Number of augmented copies encoded. Absent for standard input, or if `watch` read no file."""
    audio_seconds: float
    """Total duration of the `segments`, in seconds."""
    encoded_seconds: float
    """Duration of the audio that this call encoded, in seconds."""
    encoding_seconds: float
    """Wall-clock time of decoding, encoding and writing, in seconds, without loading the models."""
    waiting_seconds: NotRequired[float]
    """The part of `encoding_seconds` in which the encoder was idle because no audio was ready.
    Absent for standard input."""
    text: NotRequired[TextSummary]
    """The counts of transcripts. Absent unless the store has a text feature set."""
    skipped: list[SkippedEntry]
    """The inputs that could not be used."""


@final
class ExtractResult(ExtractSummary):
    """The result of `extract`."""

    notes: list[str]
    """The messages and warnings that were logged."""
    seconds: float
    """Wall-clock time of the whole call, in seconds."""


class DryRunSummary(SegmentsSummary):
    """What an extraction would add to an empty store."""

    corpus: str
    """The corpus reader that listed the source."""
    disk_bytes: int
    """Estimated size of the arrays, in bytes."""
    encoded: int
    """Always 0."""
    reused: int
    """Always 0."""
    skipped: list[SkippedEntry]
    """The inputs that are known to be unusable without decoding them."""


@final
class DryRunResult(DryRunSummary):
    """The result of `extract` with `dry_run`."""

    notes: list[str]
    """The messages and warnings that were logged."""
    seconds: float
    """Wall-clock time of the whole call, in seconds."""
