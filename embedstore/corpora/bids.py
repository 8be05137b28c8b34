"""A dataset in the Brain Imaging Data Structure (BIDS), with audio in its `sub-*` directories."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from embedstore import tables
from embedstore.corpora import audio_directory
from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.corpora.label_merging import TableColumn, merge_columns
from embedstore.corpora.listing import (
    CorpusReader,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    get_label_column,
)
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values

_MARKER_FILE_NAMES = ("dataset_description.json", "participants.tsv")
_ENTITY_PATTERN = re.compile(r"(?:^|[/_])([a-z]+)-([^_/]+)")
_LABEL_BY_ENTITY = {"ses": "session", "acq": "acquisition"}
_MISSING_VALUE = "n/a"
# The columns by which a table's rows are matched, and the prefix that their values may have.
_PREFIX_BY_KEY = {"participant_id": "sub-", "session_id": "ses-", "filename": ""}


def is_supported_source(source: Path) -> bool:
    has_marker = any((source / name).is_file() for name in _MARKER_FILE_NAMES)
    return has_marker and any(map(has_audio_suffix, _walk_subject_files(source)))


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    paths = list(_walk_subject_files(source))
    recording_paths = list(filter(has_audio_suffix, paths))
    rows, skipped = audio_directory.build_recording_rows(recording_paths, source, None, notes)
    if not rows:
        raise SourceError(f"{source} has no audio files in directories called sub-*.")
    recordings = pd.DataFrame(rows, dtype="str")
    speakers = recordings["name"].str.replace("/.*", "", regex=True)
    entities = pd.DataFrame(map(_parse_entities, recordings["name"]), recordings.index, dtype="str")
    entities = entities.fillna("")
    keys = pd.DataFrame(
        {
            "participant_id": speakers.str.removeprefix("sub-"),
            "session_id": entities.get("session", ""),
            "filename": recordings["name"],
        }
    )

    columns = [TableColumn("path", name, values) for name, values in entities.items()]
    for name, table_paths in _find_tables(source, paths).items():
        parts = [_read_cells(path, source, skipped, notes) for path in table_paths]
        columns += _join_cells(name, pd.concat(parts, ignore_index=True).fillna(""), keys, notes)
    labels = {
        get_label_column(name): values for name, values in merge_columns(columns, notes).items()
    }
    segments = build_segments(recordings.assign(speaker=speakers, **labels))
    return SourceListing(segments, skipped, is_exhaustive=False)


def _walk_subject_files(source: Path) -> Iterator[Path]:
    """Leave out `stimuli`, `sourcedata` and `derivatives`, which have other or repeated audio."""
    for directory in sorted(source.glob("sub-*/")):
        yield from walk_files(directory)


def _parse_entities(name: str) -> dict[str, str]:
    """Return the `key-value` pairs of the path `name`, without the subject."""
    pairs = _ENTITY_PATTERN.findall(name.rpartition(".")[0])
    return {_LABEL_BY_ENTITY.get(key, key): value for key, value in pairs if key != "sub"}


def _find_tables(source: Path, subject_paths: list[Path]) -> dict[str, list[Path]]:
    """Return the files of each table. Those of sessions and scans are split by subject."""
    paths_by_name = {
        path.stem: [path]
        for pattern in ("participants.tsv", "sessions.tsv", "phenotype/**/[!.]*.tsv")
        for path in sorted(source.glob(pattern))
    }
    for path in subject_paths:
        if match := re.search(r"_(sessions|scans)\.tsv$", path.name):
            paths_by_name.setdefault(match[1], []).append(path)
    return paths_by_name


def _read_cells(
    path: Path, source: Path, skipped: list[SkippedInput], notes: MessageLog
) -> pd.DataFrame:
    """Return the cells of `path`, with keys as `read_source` has them. Appends to `skipped`."""
    table = tables.read_table(path, list(_PREFIX_BY_KEY), notes, raw_columns=["filename"])
    for row_number, reason in table.row_errors.items():
        skipped.append(SkippedInput(str(path), f"row {row_number}: {reason}"))
    cells = pd.DataFrame({name: table.get_label_values(name) for name in table.cells})
    cells = cells.replace(_MISSING_VALUE, "")
    directory = path.parent.relative_to(source)
    if directory.as_posix().startswith("sub-"):
        cells["participant_id"] = directory.parts[0]
        if "filename" in cells:
            cells["filename"] = f"{directory.as_posix()}/" + cells["filename"]
    for key in cells.columns.intersection(list(_PREFIX_BY_KEY)):
        cells[key] = cells[key].str.removeprefix(_PREFIX_BY_KEY[key])
    return cells


def _join_cells(
    table_name: str, cells: pd.DataFrame, keys: pd.DataFrame, notes: MessageLog
) -> list[TableColumn]:
    """Return the table's columns for each row of `keys`, and report what is left out."""
    key_names = [name for name in _PREFIX_BY_KEY if name in cells]
    if (keys["session_id"] == "").all() and key_names == ["participant_id", "session_id"]:
        key_names.remove("session_id")
    cells = cells.drop_duplicates()
    table_keys = pd.MultiIndex.from_frame(cells[key_names])
    recording_keys = pd.MultiIndex.from_frame(keys[key_names])
    unmatched_mask = ~table_keys.isin(recording_keys)
    if unmatched_mask.any() and "filename" not in key_names:  # Scans also list other modalities.
        notes.warn(
            f"The table {table_name} has {format_count(unmatched_mask.sum(), 'row')} without "
            f"audio: {format_values(map(' '.join, table_keys[unmatched_mask]))}."
        )
    unlisted_keys = recording_keys[~recording_keys.isin(table_keys)].unique()
    if len(unlisted_keys) and table_name == "participants":
        notes.warn(
            f"participants.tsv has no row for {format_values(map(' '.join, unlisted_keys))}."
        )
    repeated_mask = table_keys.duplicated(keep=False) & ~unmatched_mask
    if repeated_mask.any():
        notes.warn(
            f"The table {table_name} has several different rows for "
            f"{format_values(map(' '.join, table_keys[repeated_mask].unique()))}, so it gives "
            "them no labels. Keep one row for each, or for each session_id."
        )
    values = cells.drop(columns=key_names).set_axis(table_keys)[~unmatched_mask & ~repeated_mask]
    values = values.reindex(recording_keys).set_axis(keys.index).fillna("")
    return [TableColumn(table_name, name, values[name]) for name in values]


READER = CorpusReader(is_supported_source, read_source)
