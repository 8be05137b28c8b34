"""Schemas of the results of the maintenance functions."""

from typing import NotRequired, TypedDict

from embedstore.results import SkippedEntry


class IntegrityProblem(TypedDict):
    """One corrupt or missing file."""

    path: str
    """Absolute path of the file. It is a glob pattern if the exact name is unknown."""
    reason: str
    """What is wrong with it."""
    segments: NotRequired[list[str]]
    """Ids of the affected segments, where they can be determined."""


class VerifyResult(TypedDict):
    """The result of `verify`."""

    ok: bool
    """Whether the store has no problems, after any repair."""
    files: int
    """Number of files whose checksums were verified."""
    problems: list[IntegrityProblem]
    """The problems that remain."""
    repaired: NotRequired[list[IntegrityProblem]]
    """The problems that were repaired. Present with `repair`."""
    encoded: NotRequired[int]
    """Number of segments that were encoded again. Present with `repair`."""
    notes: NotRequired[list[str]]
    """Why a repair was incomplete. Present if a repair was attempted."""


class StoreSize(TypedDict):
    """The size of a store on disk."""

    parts: int
    """Number of parts in all feature sets."""
    bytes: int
    """Total size of the store's files."""


class CompactResult(TypedDict):
    """The result of `compact`."""

    before: StoreSize
    """The size before compaction."""
    after: StoreSize
    """The size after compaction."""
    format: str
    """The file format of the newest part: `zarr` or `hdf5`."""
    notes: list[str]
    """Warnings, such as the reason why nothing was dropped."""


class RemoveResult(TypedDict):
    """The result of `remove`."""

    removes: list[str]
    """A description of each feature set and run to delete."""
    bytes: int
    """Their total size, including augmented copies."""
    done: bool
    """Whether they were deleted. False without `yes`."""


class ForgetResult(TypedDict):
    """The result of `forget`."""

    speaker: str
    """The speaker's id, in normalised form."""
    segments: int
    """Number of segments to delete."""
    other_ids: list[str]
    """Other speaker ids under which the same audio is stored and deleted."""
    shared_audio_ids: list[str]
    """Other speaker ids that are kept although they share audio, such as a transcoded copy."""
    runs: list[str]
    """The runs from which the speaker's predictions are deleted."""
    deleted_results: list[str]
    """The runs whose results are deleted, being corrupt or having an identifying class."""
    deleted_models: list[str]
    """Directories whose model is deleted, as it has the speaker's vectors or labels."""
    trained_on: list[str]
    """Directories whose model is kept although it was trained on the speaker."""
    tuned_feature_sets: list[str]
    """Feature sets that are kept although their encoder was fine-tuned on the speaker."""
    source_files: list[str]
    """The speaker's audio files, which `forget` does not delete."""
    done: bool
    """Whether the data was deleted. False without `yes`."""


class ForgetUndoResult(TypedDict):
    """The result of `forget` with `undo`."""

    speaker: str
    """The speaker's id."""
    undone: bool
    """Always true."""
    done: bool
    """Always true."""


class LabelResult(TypedDict):
    """The result of `label`."""

    changed: dict[str, int]
    """For each column of the table, the number of segments whose value changed."""
    replaced: dict[str, int]
    """For each column, how many of those segments had another value before."""
    skipped: list[SkippedEntry]
    """The rows of the table that were not used."""
    notes: list[str]
    """Warnings and information about the table."""


class ImportFeaturesResult(TypedDict):
    """The result of `import_features`."""

    name: str
    """The name of the new feature set."""
    columns: list[str]
    """The names of its features."""
    segments: int
    """Number of segments that have the features."""
    skipped: list[SkippedEntry]
    """The rows of the table that were not used."""
    notes: list[str]
    """Warnings and information about the table."""
