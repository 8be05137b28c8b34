"""A table with a row for each turn, such as ADReSSo's CSV, Whisper's TSV or whisper.cpp's CSV."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

import pandas as pd

from embedstore import tables
from embedstore.corpora import manifest, time_columns
from embedstore.corpora.time_values import parse_seconds
from embedstore.corpora.turns.turn import SpeakerTurn, split_speaker_prefixes
from embedstore.message_log import SilentMessageLog
from embedstore.tables import TextTable

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl")

# Each tuple is in order of preference.
_SPEAKER_COLUMNS = (
    *("speaker", *manifest.COLUMN_ALIASES["speaker"], "speaker_label", "speaker label"),
    *("speaker_name", "speaker name", "spk", "role", "who", "talker", "tier", "participant"),
    "label",
)
_TEXT_COLUMNS = ("text", "transcript", "transcription", "utterance", "sentence", "word", "value")
_PATH_COLUMNS = ("path", *manifest.MANIFEST_ALIASES["path"])
_RECORDING_COLUMNS = (*_PATH_COLUMNS, "recording", "recording_id", "file_id", "uri")
_MAX_COLUMN_COUNT = 40
_MISSING_TIMES = ("", "na", "n/a", "nan", "nat", "none")
_CLOCK_OR_DURATION_PATTERN = r":|\d ?[dhmsHMS]"


def is_supported_file(path: Path) -> bool:
    """Return whether the header is that of turns. With a path column, the table is a manifest."""
    header = tables.read_first_row(path, _is_header)
    if not header or _find_name(header, _PATH_COLUMNS):
        return False
    if not _find_name(header, (*_SPEAKER_COLUMNS, *_TEXT_COLUMNS)):
        return all(time_columns.get_column_kind(name) for name in header if name)
    # A study's table of participants can have the dates on which they started and ended.
    return not any(
        re.match(r"\d+[-/.]\d+[-/.]\d+", value)
        for name, value in header.items()
        if time_columns.get_column_kind(name)
    )


def has_turn_columns(path: Path) -> bool:
    """Return whether `path` can be read as turns, even if it could also be a manifest."""
    return path.suffix.lower() in SUFFIXES and bool(tables.read_first_row(path, _is_header))


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    notes = SilentMessageLog()
    header = tables.read_first_row(path, _is_header)
    time_names = [name for name in header if time_columns.get_column_kind(name)]
    table = tables.read_table(path, time_names or ["start"], notes)
    table.raise_for_row_errors()
    columns = time_columns.detect_time_columns(table, "seconds", notes)
    end_column = columns.end or columns.duration
    if not columns.start or not end_column:
        raise ValueError("it needs a column `start`, and a column `end` or `duration`")

    unit = columns.start.unit or end_column.unit or ""
    if end_column.unit not in (None, unit):
        raise ValueError(f"{columns.start.name!r} and {end_column.name!r} have different units")
    if table[end_column.name].str.contains(_CLOCK_OR_DURATION_PATTERN).any():
        unit = "seconds"
    starts, ends = (_parse_times(table, column.name) for column in (columns.start, end_column))
    ends = ends if columns.end else starts + ends
    untimed_mask = starts.isna() | ends.isna()

    speaker_name = _find_name(table.cells, _SPEAKER_COLUMNS)
    texts = _get_values(table, _TEXT_COLUMNS)
    speakers = [name.rstrip(".:") for name in _get_values(table, _SPEAKER_COLUMNS)]
    if not speaker_name:
        speakers, texts = split_speaker_prefixes(texts)
    for speaker, start, end, recording_name, text in zip(
        speakers,
        starts.mask(untimed_mask, 0),
        ends.mask(untimed_mask, 0),
        _get_values(table, _RECORDING_COLUMNS),
        texts,
        strict=True,
    ):
        annotation = text if speaker_name == "tier" else ""
        yield SpeakerTurn(
            speaker, start, end, recording_name, annotation=annotation, text=text, unit=unit
        )


def _is_header(cells: list[str]) -> bool:
    if not 2 <= len(cells) <= _MAX_COLUMN_COUNT:  # Wider tables are of features.
        return False
    kinds = {time_columns.get_column_kind(tables.normalize_column_name(cell)) for cell in cells}
    return bool(kinds & {"start", "onset"} and kinds & {"end", "duration", "offset", "to"})


def _find_name(columns: Container[str], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in columns), None)


def _get_values(table: TextTable, names: tuple[str, ...]) -> list[str]:
    name = _find_name(table.cells, names)
    return table[name].tolist() if name else [""] * len(table.cells)


def _parse_times(table: TextTable, column: str) -> pd.Series:
    """Return the values of `column`, with NaN where it has none. Raises SourceError."""
    times = parse_seconds(table, column)
    invalid_mask = times.isna() & ~table[column].str.lower().isin(_MISSING_TIMES)
    table.raise_for_invalid_rows(invalid_mask, column, "is not a time from 0")
    return times
