"""A Hugging Face dataset: Parquet files with an audio column, or an audio folder."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd

from embedstore import tables
from embedstore.corpora import audio_directory, huggingface_parquet, manifest
from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.corpora.listing import (
    CorpusReader,
    ReadOptions,
    SourceListing,
    get_label_column,
    merge_listings,
)
from embedstore.errors import SourceError
from embedstore.message_log import DistinctMessageLog, MessageLog, format_count, format_values

_METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_NAME_PATTERN = re.compile(r"(.+[_ ])?file[_ ]name")
_SPLIT_WORDS = "training|train|validation|valid|val|dev|testing|test|evaluation|eval"
# A shard's name, as in `train-00000-of-00002`, or else one of the words between separators.
_SPLIT_PATTERNS = (
    re.compile(r"([^/]+)-\d{5}-of-\d{5}[^/]*$"),
    re.compile(rf"(?:^|[-._ \d/])({_SPLIT_WORDS})[-._ \d/]", re.IGNORECASE),
)
_SPLIT_COLUMN = get_label_column("split")
_MAX_DETECTION_DEPTH = 4


def is_supported_source(source: Path) -> bool:
    if not source.is_dir():
        return huggingface_parquet.has_audio_column(source)
    paths = list(walk_files(source, _MAX_DETECTION_DEPTH))
    return (
        any(map(_find_file_name_columns, paths))
        or any(map(huggingface_parquet.has_audio_column, paths))
        or _has_split_directories(source, paths)
    )


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    root = source if source.is_dir() else source.parent
    paths = list(walk_files(source)) if source.is_dir() else [source]
    table_notes = DistinctMessageLog(notes)  # The tables have the same columns.
    if metadata_paths := list(filter(_find_file_name_columns, paths)):
        listings = [_list_metadata(path, root, options, table_notes) for path in metadata_paths]
    elif shard_paths := list(filter(huggingface_parquet.has_audio_column, paths)):
        listings = [_list_shard(path, root, options, table_notes) for path in shard_paths]
    else:
        return _list_class_directories(source, options, notes)
    listing = merge_listings(listings)
    _warn_unlisted_recordings(filter(has_audio_suffix, paths), listing, notes)
    # A dataset can be downloaded and deleted in parts, as a directory of recordings can.
    return replace(listing, is_exhaustive=not source.is_dir())


def _find_file_name_columns(path: Path) -> list[str]:
    """Return the columns of audio paths, if `path` is an audio folder's metadata."""
    if path.name not in _METADATA_FILE_NAMES:
        return []
    first_row = tables.read_first_row(
        path,
        lambda cells: any(_FILE_NAME_PATTERN.fullmatch(cell.strip().lower()) for cell in cells),
    )
    names = [name for name in first_row if _FILE_NAME_PATTERN.fullmatch(name)]
    return [name for name in names if has_audio_suffix(Path(first_row[name]))] or names[:1]


def _has_split_directories(source: Path, paths: list[Path]) -> bool:
    """Return whether all audio is in two or more directories such as `train` and `test`."""
    prefix_length = len(source.as_posix()) + 1
    names = {
        path.as_posix()[prefix_length:].removeprefix("data/").partition("/")[0].lower()
        for path in filter(has_audio_suffix, paths)
    }
    return len(names) > 1 and names <= set(_SPLIT_WORDS.split("|"))


def _list_metadata(
    path: Path, root: Path, options: ReadOptions, notes: MessageLog
) -> SourceListing:
    column, *other_columns = _find_file_name_columns(path)
    if other_columns:
        raise SourceError(
            f"{path} has several columns of audio: {format_values([column, *other_columns])}. "
            "Name one of them `path`, and pass that table as the source."
        )
    aliases = {"speaker": huggingface_parquet.SPEAKER_ALIASES}
    table = tables.read_table(path, [column], notes, aliases=aliases, raw_columns=[column])
    table = replace(table, cells=table.cells.rename(columns={"path": "label_path", column: "path"}))
    listing = manifest.list_table(table, options, notes, root=root)
    return _add_splits(listing, listing.segments["name"].str.replace("[^/]*$", "", regex=True))


def _list_shard(path: Path, root: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    listing = huggingface_parquet.list_shard(path, root, options, notes)
    shard_name = path.relative_to(root).as_posix()
    return _add_splits(listing, pd.Series(shard_name, listing.segments.index))


def _list_class_directories(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    """Label each file with its directory, if there are several and all are at one depth."""
    listing = audio_directory.read_source(source, options, notes)
    directories = listing.segments["name"].str.replace("[^/]*$", "", regex=True)
    classes = directories.map(lambda directory: PurePosixPath(directory).name)
    has_one_depth = directories.str.count("/").nunique() == 1
    if (
        has_one_depth
        and classes.nunique() > 1
        and not classes.str.fullmatch(_SPLIT_WORDS, False).any()
    ):
        notes.info("The name of each file's directory is read as 'label'.")
        segments = listing.segments.assign(**{get_label_column("label"): classes.astype("str")})
        listing = replace(listing, segments=segments)
    return _add_splits(listing, directories)


def _add_splits(listing: SourceListing, locations: pd.Series) -> SourceListing:
    """Add the label `split` from each segment's shard or directory, unless a column gives it."""
    splits = locations.map({location: _parse_split(location) for location in locations.unique()})
    if _SPLIT_COLUMN in listing.segments or not (splits != "").any():
        return listing
    return replace(
        listing, segments=listing.segments.assign(**{_SPLIT_COLUMN: splits.astype("str")})
    )


def _parse_split(location: str) -> str:
    matches = (pattern.search(location) for pattern in _SPLIT_PATTERNS)
    return next((match[1].lower() for match in matches if match), "")


def _warn_unlisted_recordings(
    paths: Iterable[Path], listing: SourceListing, notes: MessageLog
) -> None:
    listed_paths = {*listing.segments["path"], *(entry.path for entry in listing.skipped)}
    if names := [path.name for path in paths if path.as_posix() not in listed_paths]:
        notes.warn(
            f"The dataset's tables leave out {format_count(len(names), 'audio file')}: "
            f"{format_values(names)}."
        )


READER = CorpusReader(is_supported_source, read_source)
