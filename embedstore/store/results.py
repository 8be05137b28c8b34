"""Schemas of the results that describe or export a store."""

from typing import Any, NotRequired, TypedDict


class ClassCounts(TypedDict):
    """The size of one class of a label."""

    segments: int
    """Number of segments in the class."""
    speakers: int
    """Number of speakers with a segment in the class."""


class LabelSummary(TypedDict):
    """The distribution of one label."""

    missing: int
    """Number of segments without a value."""
    distinct: int
    """Number of distinct values."""
    classes: NotRequired[dict[str, ClassCounts]]
    """Counts for each value. Present if there are at most 12 distinct values."""
    range: NotRequired[list[float]]
    """Minimum and maximum. Present for a numeric label with more than 12 distinct values."""


class SegmentsSummary(TypedDict):
    """Counts over a table of segments."""

    segments: int
    """Number of segments."""
    speakers: int
    """Number of distinct speaker ids."""
    audio_seconds: float
    """Total duration of the segments, in seconds."""
    labels: dict[str, LabelSummary]
    """The distribution of each label, by name."""


class SourceSummary(TypedDict):
    """One corpus, directory, manifest or stream that was added to the store."""

    name: str
    """The source's name, which prefixes the ids of its segments."""
    corpus: str
    """The corpus reader that listed it, or `live` for uploads and streams."""
    location: str
    """The path that it was read from. Empty for uploads and streams."""
    options: dict[str, Any]
    """The read options that differ from their defaults."""
    finished: bool
    """Whether its last extraction ran to completion."""
    segments: int
    """Number of its segments in the store."""


class FeatureSetSummary(TypedDict):
    """One feature set: the output of one encoder under one configuration."""

    name: str
    """The name that `model` accepts."""
    id: str
    """`name@id`, which distinguishes feature sets with the same name."""
    origin: str
    """The hub id or path of the checkpoint."""
    precision: str
    """The numeric precision that the encoder ran in."""
    layers: int
    """Number of stored layers."""
    dim: int
    """Width of each layer's vectors."""
    formats: list[str]
    """The file formats of its parts: `hdf5`, `zarr` or both."""
    parts: int
    """Number of readable parts."""
    bytes: int
    """Total size of the arrays in those parts."""
    coverage: dict[str, int]
    """Number of segments that have each array, such as `pooled` or `frames/6`."""
    copies: int
    """Number of augmented copies for training."""
    outdated: bool
    """Whether an earlier release measured these named features, whose values are now refused."""
    faults: list[str]
    """An error message for each corrupt or missing part."""


class StoreInfo(SegmentsSummary):
    """The result of `info`."""

    store: str
    """Absolute path of the store."""
    format: int
    """Version of the store format."""
    bytes: int
    """Total size of the store's files."""
    possible_missing_codes: dict[str, list[int | float | str]]
    """For each label, the undeclared values that look like missing-value codes."""
    sources: list[SourceSummary]
    """The sources, in the order in which they were added."""
    feature_sets: list[FeatureSetSummary]
    """The feature sets, by name."""


class SegmentRecord(TypedDict):
    """One segment in JSON, without its path."""

    id: str
    """The segment's id."""
    speaker: str | None
    """The speaker's id, or null if it is unknown."""
    start: float | None
    """Start time in the recording, in seconds."""
    end: float | None
    """End time in the recording, in seconds."""
    duration: float | None
    """Duration of the encoded audio, in seconds."""
    labels: dict[str, int | float | str]
    """The labels that have a value, by name."""


class ExportResult(TypedDict):
    """The result of `export`."""

    path: str
    """Absolute path of the exported file."""
    segments: int
    """Number of exported rows."""
    arrays: list[str]
    """Names of the exported arrays, such as `layer6_mean`, or of the named feature columns."""
