"""A manifest: a table with one row per segment."""

from pathlib import Path

import pandas as pd

from embedstore import tables
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.spans import CHANNELS_BY_NAME, MIX_CHANNEL
from embedstore.corpora import audio_paths, time_columns
from embedstore.corpora.listing import (
    CorpusReader,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    get_label_column,
)
from embedstore.message_log import MessageLog
from embedstore.tables import ResolvedSource, TextTable

COLUMN_ALIASES = {
    "path": ("file", "filename", "filepath", "file_path", "file_name", "audio_filepath", "wav"),
    "speaker": ("speaker_id", "speaker id", "spk_id", "spk id"),
}
# In a label table, these further names are more likely to be labels.
MANIFEST_ALIASES = COLUMN_ALIASES | {
    "path": (*COLUMN_ALIASES["path"], "audio_path", "audio_file", "wav_path", "audio")
}
_CHANNEL_TEXT_BY_NAME = {
    name: str(channel) for name, channel in (CHANNELS_BY_NAME | {"": MIX_CHANNEL}).items()
}
_INVALID_CHANNEL_PROBLEM = "is not a number from 0, left or right"


def is_supported_source(source: ResolvedSource) -> bool:
    if isinstance(source, pd.DataFrame):
        return True
    return source.is_file() and tables.get_format_suffix(source) in tables.TABLE_SUFFIXES


def read_source(source: ResolvedSource, options: ReadOptions, notes: MessageLog) -> SourceListing:
    table = tables.read_table(source, ["path"], notes, aliases=MANIFEST_ALIASES)
    return list_table(table, options, notes)


def list_table(
    full_table: TextTable,
    options: ReadOptions,
    notes: MessageLog,
    *,
    paths: pd.Series | None = None,
    root: Path | None = None,
) -> SourceListing:
    """List a table that has a manifest's columns. The segments' index is the row number.

    `paths` replaces the resolved column `path`. Names are relative to `root`, which defaults to
    the table's directory.
    """
    if paths is None:
        paths = audio_paths.resolve_paths(full_table["path"], full_table.base_directory)
    names = audio_paths.get_relative_names(paths, root or full_table.base_directory)
    rows = pd.DataFrame({"path": paths, "name": names})

    table = full_table.drop_invalid_rows(full_table["path"] == "", "path", "is empty")
    columns = time_columns.detect_time_columns(table, options.times, notes)
    if columns.column_names:
        table, rows["spans"] = _read_spans(table, columns, paths, options)
    if "channel" in table:
        table = _drop_invalid_channels(table)
    if len(table.cells) < len(rows):
        rows = rows.loc[table.cells.index]

    if "speaker" in table:
        rows["speaker"] = table["speaker"]
    if "channel" in table:
        rows["channel"] = parse_channels(table)
    # A column of durations is not among these: it is also kept as a label.
    non_label_columns = {"path", "speaker", "channel", *columns.boundary_column_names}
    for column in table.cells:
        if column not in non_label_columns:
            rows[get_label_column(column)] = table.get_label_values(column)

    skipped = []
    for row_number, reason in sorted(table.row_errors.items()):
        path = paths[row_number] if full_table["path"].get(row_number) else table.source_path
        skipped.append(SkippedInput(path, f"row {row_number}: {reason}"))
    has_unit = bool(options.times) or any(column.unit for column in columns.present_columns)
    return SourceListing(
        build_segments(rows),
        skipped,
        assumes_seconds=bool(columns.column_names) and not has_unit,
        ambiguous_start_column=columns.column_names[0] if columns.is_start_ambiguous else None,
    )


def get_valid_channel_mask(table: TextTable) -> pd.Series:
    """Return a mask of the rows whose `channel` names one. A blank cell does not."""
    return (table["channel"] != "") & _normalize_channels(table).str.fullmatch(r"[0-9]{1,3}|-1")


def parse_channels(table: TextTable) -> pd.Series:
    """Return the column `channel` as integers, MIX_CHANNEL where blank. Raises SourceError."""
    table.raise_for_invalid_rows(_find_invalid_channels(table), "channel", _INVALID_CHANNEL_PROBLEM)
    return _normalize_channels(table).astype("int64")


def _read_spans(
    table: TextTable,
    columns: time_columns.SegmentTimeColumns,
    paths: pd.Series,
    options: ReadOptions,
) -> tuple[TextTable, pd.Series]:
    """Return the rows with valid times, and spans such as `8000:16000` by row number."""
    times = time_columns.read_segment_times(table, columns, options.times, paths, options.track)
    table = times.table.drop_invalid_rows(
        times.end_seconds <= times.start_seconds,
        columns.column_names[-1],
        "ends it before it starts",
        raise_if_majority=False,
    )
    starts = _format_sample_offsets(times.start_seconds)
    ends = _format_sample_offsets(times.end_seconds).fillna("")
    return table, starts + ":" + ends


def _format_sample_offsets(seconds: pd.Series) -> pd.Series:
    return (seconds * SAMPLE_RATE).round().astype("Int64").astype("str")


def _drop_invalid_channels(table: TextTable) -> TextTable:
    invalid_mask = _find_invalid_channels(table)
    if not get_valid_channel_mask(table).any():
        problem = f"{_INVALID_CHANNEL_PROBLEM}. If the column is a label, rename it"
        table.raise_for_invalid_rows(invalid_mask, "channel", problem)
    return table.drop_invalid_rows(invalid_mask, "channel", _INVALID_CHANNEL_PROBLEM)


def _find_invalid_channels(table: TextTable) -> pd.Series:
    return ~get_valid_channel_mask(table) & (table["channel"] != "")


def _normalize_channels(table: TextTable) -> pd.Series:
    return table["channel"].str.lower().replace(_CHANNEL_TEXT_BY_NAME).str.removesuffix(".0")


READER = CorpusReader(is_supported_source, read_source, accepts_dataframe=True)
