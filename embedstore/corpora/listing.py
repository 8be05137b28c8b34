"""The interface of a corpus reader: the options that it takes, and the listing that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from embedstore import defaults
from embedstore.audio.intervals import Interval
from embedstore.audio.spans import WHOLE_RECORDING_SPANS
from embedstore.columns import LABEL_PREFIX, SEGMENT_COLUMNS, is_annotation_column
from embedstore.corpora.schema import LISTING_SCHEMA
from embedstore.message_log import MessageLog
from embedstore.paths import PathLike
from embedstore.segmentation.recipe import DiarizationSettings
from embedstore.tables import TableSource
from embedstore.text import normalize_text_series

# With `with_whole`: "window", "whole", or "none" for a segment that was not cut.
CUT_COLUMN = LABEL_PREFIX + "cut"
# The speaker's name in a turn file.
ROLE_COLUMN = LABEL_PREFIX + "role"

MAX_TIME_SECONDS = 1e9  # A larger time in a source is invalid.

# One row of LISTING_SCHEMA, by column name. Columns with a default may be absent.
type ListingRow = dict[str, Any]
# By the recording's `name`, and the segment's role or else its speaker.
type OtherSpeakerTurns = Mapping[tuple[str, str], list[Interval]]
# (window, hop) in seconds by task, or None for a task that is not cut into windows.
type TaskWindows = Mapping[str, tuple[float, float] | None]


@dataclass(frozen=True)
class ReadOptions:
    """How a source is cut into segments. `extract` documents the fields.

    Source records store these field names.
    """

    pattern: str | None = None
    window: float | None = None
    hop: float | None = None
    join: int | None = None
    errata: bool = defaults.ERRATA
    speaker: TableSource | int | None = None
    keep_overlap: bool = False
    picture_valence: str | None = None
    with_whole: bool = False
    channel: str | int | None = None
    track: int | None = None
    speech: bool = False
    turns: PathLike | None = None
    times: str | None = None
    dates: str | None = None


@dataclass(frozen=True)
class SkippedInput:
    """A file, or a row of a table, that could not be used."""

    path: str
    reason: str


@dataclass(frozen=True)
class SourceListing:
    """A source's segments, before any audio is read. `segments` must follow LISTING_SCHEMA."""

    segments: pd.DataFrame
    skipped: list[SkippedInput] = field(default_factory=list)
    # Whether a stored segment that is no longer listed is to be removed. False for a directory,
    # whose files may have been deleted only to free disk space.
    is_exhaustive: bool = True
    # The classes of each ordinal label, lowest first.
    ordinal_classes: dict[str, list[str]] = field(default_factory=dict)
    # Sources of one population share their speaker ids.
    population: str | None = None
    # Whether the times came from a table that states no unit.
    assumes_seconds: bool = False
    # The column of start times, if its name could also be a label's.
    ambiguous_start_column: str | None = None
    other_speaker_turns: OtherSpeakerTurns = field(default_factory=dict)
    # Whether `segment` wrote any of the turn files.
    is_diarized: bool = False
    # How it found the turns of most of them, if it recorded that.
    diarization: DiarizationSettings | None = None

    def __post_init__(self) -> None:
        LISTING_SCHEMA.validate_table(self.segments)


@dataclass(frozen=True)
class CorpusReader:
    """One corpus layout. Its module defines this as `READER`, and the registry names it."""

    is_supported_source: Callable[[Path], bool]
    read_source: Callable[[Path, ReadOptions, MessageLog], SourceListing]
    # The fields of ReadOptions that it takes, besides those that apply to every corpus.
    supported_options: tuple[str, ...] = ()
    # Whether `read_source` also takes a DataFrame.
    accepts_dataframe: bool = False
    # True for one study's corpus, and False for a layout that any study can use.
    is_published: bool = False
    # The number of turns in a segment, unless the `join` option is set.
    default_join_count: int | None = None
    task_windows: TaskWindows = field(default_factory=dict)


def build_segments(rows: Iterable[ListingRow] | pd.DataFrame) -> pd.DataFrame:
    """Return `rows` as a table of LISTING_SCHEMA, with speakers and labels normalized."""
    cells = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
    segments = LISTING_SCHEMA.build_table(cells)
    for name in segments:
        if is_annotation_column(name):
            segments[name] = normalize_text_series(segments[name])
    return segments


def merge_listings(listings: Sequence[SourceListing]) -> SourceListing:
    """Concatenate the listings of one source's tables, which may have different labels."""
    segments = pd.concat([listing.segments for listing in listings], ignore_index=True)
    return replace(
        listings[0],
        segments=LISTING_SCHEMA.build_table(segments),
        skipped=[entry for listing in listings for entry in listing.skipped],
        assumes_seconds=any(listing.assumes_seconds for listing in listings),
    )


def has_turns(listing: SourceListing) -> bool:
    """Return whether the source gives the times of speech within its recordings."""
    return bool((listing.segments["spans"] != WHOLE_RECORDING_SPANS).any())


def get_label_column(name: str) -> str:
    """Return the column of the label `name`. A name in SEGMENT_COLUMNS is prefixed `label_`."""
    return f"{LABEL_PREFIX}label_{name}" if name in SEGMENT_COLUMNS else LABEL_PREFIX + name


def make_label_cells(**labels: object) -> dict[str, object]:
    """Return `labels` keyed by their columns, to merge into a row."""
    return {get_label_column(name): value for name, value in labels.items()}
