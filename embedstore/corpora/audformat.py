"""An audformat database, as audb loads it: `db.yaml`, and its tables in CSV or Parquet."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from embedstore import tables
from embedstore.corpora import manifest
from embedstore.corpora.label_merging import TableColumn, merge_columns
from embedstore.corpora.listing import CorpusReader, ReadOptions, SourceListing
from embedstore.corpora.time_values import parse_seconds
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog
from embedstore.tables import TextTable
from embedstore.tables.rows import format_cell

_HEADER_FILE_NAME = "db.yaml"
_TABLE_SUFFIXES = (".parquet", ".csv")  # Never `.pkl`, since unpickling runs code.
_SEGMENT_KEY = ["file", "start", "end"]
_WHOLE_FILE_TIMES = {"start": "0.0", "end": ""}

type _Header = dict[str, Any]


class _Table(NamedTuple):
    table_id: str
    cells: pd.DataFrame
    key_names: list[str]  # _SEGMENT_KEY, or only `file` for a filewise table.


def is_supported_source(source: Path) -> bool:
    header_path = _get_header_path(source)
    return header_path.name == _HEADER_FILE_NAME and b"\ntables:" in tables.read_file_prefix(
        header_path, 64 << 20
    )


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    import yaml

    header_path = _get_header_path(source)
    try:
        header = yaml.safe_load(tables.read_text(header_path))
        data_tables = [
            _read_data_table(header_path, header, table_id, notes) for table_id in header["tables"]
        ]
        segments = _list_segments(data_tables)
        columns = [column for table in data_tables for column in _align_columns(table, segments)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise SourceError(f"{header_path} is not an audformat header ({error}).") from error
    labels = merge_columns(columns, notes)
    cells = segments.rename(columns={"file": "path"}).assign(**labels).astype("str")
    table = TextTable(str(header_path), cells, None, {})
    return manifest.list_table(table, replace(options, times="seconds"), notes)


def _get_header_path(source: Path) -> Path:
    return source / _HEADER_FILE_NAME if source.is_dir() else source


def _read_table_file(
    header_path: Path, table_id: str, key_names: list[str], notes: MessageLog
) -> TextTable:
    """Raise SourceError for an invalid or repeated row, which audformat never writes."""
    paths = (header_path.with_name(f"{header_path.stem}.{table_id}{s}") for s in _TABLE_SUFFIXES)
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise SourceError(
            f"{header_path} lists the table {table_id!r}, which has no Parquet or CSV file. Save "
            "the database with storage_format='parquet'."
        )
    table = tables.read_table(path, key_names[:1], notes, raw_columns=["file"])
    table.raise_for_row_errors()
    is_repeated = pd.DataFrame({name: table[name] for name in key_names}).duplicated()
    table.raise_for_invalid_rows(
        is_repeated, key_names[0], "has an earlier row with the same index"
    )
    return table


def _read_data_table(
    header_path: Path, header: _Header, table_id: str, notes: MessageLog
) -> _Table:
    """Read a table, with its times in seconds, its split, and the fields of its schemes."""
    description = header["tables"][table_id] or {}
    key_names = _SEGMENT_KEY if description.get("type") == "segmented" else ["file"]
    table = _read_table_file(header_path, table_id, key_names, notes)
    cells = table.cells.copy()
    for name in key_names[1:]:
        seconds = parse_seconds(table, name)
        invalid_mask = seconds.isna() & ~table[name].isin(["", "NaT"])
        table.raise_for_invalid_rows(invalid_mask, name, "is not a time")
        cells[name] = seconds.round(6).astype("str").fillna(_WHOLE_FILE_TIMES[name])
    if (split_id := description.get("split_id")) and "split" not in cells:
        cells["split"] = (header["splits"][split_id] or {}).get("type", split_id)
    for column_id, column in (description.get("columns") or {}).items():
        name = tables.normalize_column_name(str(column_id))
        scheme_id = (column or {}).get("scheme_id")
        if scheme_id is None:
            continue
        labels = (header["schemes"][scheme_id] or {}).get("labels")
        for field, values in _read_scheme_fields(header_path, header, labels, notes).items():
            cells[f"{name}.{field}" if field in cells else field] = table[name].map(values)
        if scheme_id == "speaker" and "speaker" not in cells:
            cells = cells.rename(columns={name: "speaker"})
    return _Table(table_id, cells, key_names)


def _read_scheme_fields(
    header_path: Path, header: _Header, labels: object, notes: MessageLog
) -> pd.DataFrame:
    """Return what a scheme says about each of its `labels`, such as a speaker's age."""
    if isinstance(labels, str):  # The id of a misc table.
        key_name = tables.normalize_column_name(next(iter(header["misc_tables"][labels]["levels"])))
        return _read_table_file(header_path, labels, [key_name], notes).cells.set_index(key_name)
    fields_by_label = {
        format_cell(label): {
            tables.normalize_column_name(str(name)): format_cell(value)
            for name, value in fields.items()
        }
        for label, fields in (labels.items() if isinstance(labels, dict) else ())
        if isinstance(fields, dict)
    }
    return pd.DataFrame.from_dict(fields_by_label, "index")


def _list_segments(data_tables: list[_Table]) -> pd.DataFrame:
    """Return the segments of all segmented tables, and then each file that has none."""
    parts = [table.cells[table.key_names] for table in data_tables]
    rows = pd.concat(parts, ignore_index=True).reindex(columns=_SEGMENT_KEY).astype("str")
    is_filewise = rows["start"].isna()
    rows = rows[~is_filewise | is_filewise.groupby(rows["file"]).transform("all")]
    segments = rows.fillna(_WHOLE_FILE_TIMES).drop_duplicates()
    return segments.set_axis(range(1, len(segments) + 1))


def _align_columns(table: _Table, segments: pd.DataFrame) -> Iterator[TableColumn]:
    """Yield the table's columns for `segments`. A file's values apply to all of its segments."""
    aligned = segments[table.key_names].merge(table.cells, "left", validate="many_to_one")
    for name in table.cells.columns.drop(table.key_names):
        values = aligned[name].astype("str").fillna("").set_axis(segments.index)
        is_reserved = name in ("path", "start", "end", "channel")
        yield TableColumn(table.table_id, f"label_{name}" if is_reserved else name, values)


READER = CorpusReader(is_supported_source, read_source)
