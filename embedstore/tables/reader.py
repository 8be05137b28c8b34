"""`read_table`: choose the format, find the header, and build normalized columns of text."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, SilentMessageLog
from embedstore.option_names import format_option
from embedstore.tables import arff, dataframe, delimited, excel, json_records, limits, parquet
from embedstore.tables.rows import HeaderPredicate, NumberedRow, normalize_column_name
from embedstore.tables.sources import ResolvedSource, get_source_location
from embedstore.tables.table import TextTable
from embedstore.tables.text_files import get_format_suffix, read_bytes, read_file_prefix
from embedstore.text import normalize_text_series

type ColumnAliases = Mapping[str, Collection[str]]

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PARQUET_SUFFIX = ".parquet"
_UNSUPPORTED_FORMAT_HINTS = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "save it as .xlsx or CSV"),
    **dict.fromkeys((".sav", ".zsav", ".por"), "in SPSS, export it as CSV (File > Export)"),
    ".dta": "in Stata, export it as CSV (export delimited)",
    **dict.fromkeys((".sas7bdat", ".xpt"), "in SAS, export it as CSV (PROC EXPORT)"),
    **dict.fromkeys((".rds", ".rdata", ".rda"), "in R, export it as CSV (write.csv)"),
    **dict.fromkeys((".jasp", ".omv", ".jmp", ".mat"), "export it as CSV from its own program"),
    **dict.fromkeys((".pkl", ".pickle", ".feather"), "export it as CSV or Parquet"),
}
# Includes the unsupported formats, so that such a file gets a hint and is not read as audio.
TABLE_SUFFIXES = (
    *_DELIMITED_SUFFIXES,
    *_EXCEL_SUFFIXES,
    *_JSON_SUFFIXES,
    _PARQUET_SUFFIX,
    *_UNSUPPORTED_FORMAT_HINTS,
)

_PREFIX_BYTES = 1 << 17
_MAX_DETECTED_FILE_BYTES = 1 << 20
_MAX_BLOCK_ROWS = 20_000
_MAX_BLOCK_CELLS = 1_000_000


def read_table(
    source: ResolvedSource,
    key_columns: Collection[str],
    notes: MessageLog,
    *,
    aliases: ColumnAliases | None = None,
    fallback_key_columns: Collection[str] = (),
    use_columns: Collection[str] | None = None,
    raw_columns: Collection[str] = ("path",),
    content: bytes | None = None,
    quoted: bool = True,
    rename_columns: Callable[[list[str]], list[str]] = list,
) -> TextTable:
    """Read the table whose header is the first row to name a key column. Raises SourceError.

    - `aliases` lists other names for a column, which apply if the column itself is absent.
    - `fallback_key_columns` also identify the header, for a table that is to be joined.
    - `use_columns` selects columns; all others are ignored.
    - `raw_columns` are exempt from Unicode normalization.
    - `content` replaces the file's bytes, as for a member of an archive.
    - `quoted` is whether quotation marks in delimited text may enclose fields.
    - `rename_columns` maps the normalized names, before they are checked for repeats.
    """
    location = get_source_location(source)
    aliases = aliases or {}
    header_names = {*key_columns, *fallback_key_columns}
    for name in key_columns:
        header_names.update(aliases.get(name, ()))

    def is_header(cells: list[str]) -> bool:
        return any(normalize_column_name(cell) in header_names for cell in cells)

    if content is None:
        content = _read_content(source)
    try:
        rows, separator = _read_rows(source, content, is_header, quoted, notes)
        del content  # Up to 1 GiB, which is not needed once it is decoded.
        header_row_number, header = next(rows, (0, []))
        if not is_header(header):
            raise SourceError(_format_missing_header(key_columns, bool(fallback_key_columns)))
        limits.validate_table_shape(1, len(header))
        _validate_cells(_to_arrow(header), [header_row_number] * len(header))
        names, applied_aliases = _resolve_column_names(header, aliases)
        names = rename_columns(names)
        if use_columns is None:
            for name, alias in applied_aliases.items():
                notes.info(f"{location.name}: the column {alias!r} is read as {name!r}.")
        drop_wide_rows = separator is not None and use_columns is None
        cells, row_errors = _collect_cells(rows, len(names), drop_wide_rows)
    except SourceError as error:
        raise SourceError(f"{location}: {error}.") from error

    named_cells = _select_columns(cells, names, use_columns, raw_columns, location, notes)
    data_row_mask = (named_cells != "").any(axis=1) & ~_find_repeated_headers(cells, header)
    return TextTable(str(location), named_cells[data_row_mask], separator, row_errors)


def read_first_row(path: Path, is_header: HeaderPredicate) -> dict[str, str]:
    """Return the first row's cells by normalized column name, or {} if no header is found.

    This detects a layout, so it reads only the start of a text file, and skips a large workbook.
    """
    suffix = get_format_suffix(path)
    try:
        if suffix == _PARQUET_SUFFIX and path.is_file():
            rows = parquet.read_prefix_rows(path)
        elif suffix in _EXCEL_SUFFIXES:
            if not path.is_file() or path.stat().st_size > _MAX_DETECTED_FILE_BYTES:
                return {}
            rows, _ = _read_rows(path, read_bytes(path), is_header, False, SilentMessageLog())
        else:
            prefix = read_file_prefix(path, _PREFIX_BYTES).decode("utf-8-sig", errors="ignore")
            is_json = suffix in _JSON_SUFFIXES
            rows = (
                json_records.read_prefix_rows(prefix)
                if is_json
                else delimited.read_prefix_rows(prefix, is_header)
            )
        _, header = next(rows, (0, []))
        cells = next((cells for _, cells in rows if any(cells)), [])
    except SourceError:
        return {}
    names = map(normalize_column_name, header if is_header(header) else [])
    return dict(zip(names, chain(cells, repeat("")), strict=False))


def _read_content(source: ResolvedSource) -> bytes:
    if isinstance(source, pd.DataFrame):
        return b""
    if hint := _UNSUPPORTED_FORMAT_HINTS.get(get_format_suffix(source)):
        raise SourceError(f"{source} is in a format that embedstore does not read: {hint}.")
    return read_bytes(source)


def _read_rows(
    source: ResolvedSource,
    content: bytes,
    is_header: HeaderPredicate,
    quoted: bool,
    notes: MessageLog,
) -> tuple[Iterator[NumberedRow], str | None]:
    """Return the rows from the header on, and the separator if the format has one."""
    if isinstance(source, pd.DataFrame):
        return dataframe.read_rows(source), None
    suffix = get_format_suffix(source)
    if suffix in _EXCEL_SUFFIXES:
        return excel.read_rows(content, is_header), None
    if suffix in _JSON_SUFFIXES:
        return json_records.read_rows(content), None
    if suffix == _PARQUET_SUFFIX:
        return parquet.read_rows(content), None
    if arff.has_signature(content):
        return arff.read_rows(content), None
    return delimited.read_rows(
        content, is_header, lambda message: notes.warn(f"{source.name}: {message}"), quoted=quoted
    )


def _format_missing_header(key_columns: Collection[str], is_joined: bool) -> str:
    message = f"found no header with a column called {' or '.join(key_columns)}"
    if is_joined:
        message += f"; name the table's key column, as in {format_option('on', 'speaker=id')}"
    return message


def _resolve_column_names(
    header: list[str], aliases: ColumnAliases
) -> tuple[list[str], dict[str, str]]:
    """Return the normalized column names, and the alias that each renamed column had."""
    names = [normalize_column_name(cell) for cell in header]
    applied_aliases = {}
    for name, candidates in aliases.items():
        alias = next((candidate for candidate in candidates if candidate in names), None)
        if alias and name not in names:
            names[names.index(alias)] = name
            applied_aliases[name] = alias
    return names, applied_aliases


def _collect_cells(
    rows: Iterator[NumberedRow], column_count: int, drop_wide_rows: bool
) -> tuple[pd.DataFrame, dict[int, str]]:
    """Return the stripped cells, by row number and column index, and errors by row number.

    Rows are converted to Arrow in blocks, so that few Python strings exist at once. With
    `drop_wide_rows`, a row with more cells than the header is blanked and reported as an error.
    """
    row_errors: dict[int, str] = {}
    row_numbers: list[int] = []
    chunks_by_column: list[list[pa.Array]] = [[] for _ in range(column_count)]
    character_count = 0
    block_size = min(_MAX_BLOCK_ROWS, 1 + _MAX_BLOCK_CELLS // column_count)
    while block := list(islice(rows, block_size)):
        limits.validate_table_shape(len(row_numbers) + len(block), column_count)
        block_cells: list[str] = []  # Row-major.
        for row_number, cells in block:
            if len(cells) != column_count:
                if drop_wide_rows and "".join(cells[column_count:]).strip():
                    row_errors[row_number] = (
                        f"it has {len(cells)} cells and the header {column_count}; put quotation "
                        "marks around values that contain the separator"
                    )
                    cells = []
                cells = (cells + [""] * column_count)[:column_count]
            row_numbers.append(row_number)
            block_cells += cells
        character_count += sum(map(len, block_cells))
        limits.validate_text_size(character_count)
        block_row_numbers = row_numbers[-len(block) :]
        for column_index, chunks in enumerate(chunks_by_column):
            chunk = _to_arrow(block_cells[column_index::column_count])
            _validate_cells(chunk, block_row_numbers)
            chunks.append(pc.utf8_trim_whitespace(chunk))
    if 2 * len(row_errors) > len(row_numbers):
        first_row_number = min(row_errors)
        raise SourceError(f"row {first_row_number}: {row_errors[first_row_number]}")
    columns = {
        column_index: pd.array(pa.chunked_array(chunks, pa.large_string()), "str")
        for column_index, chunks in enumerate(chunks_by_column)
    }
    return pd.DataFrame(columns, index=np.array(row_numbers, np.int64)), row_errors


def _to_arrow(cells: list[str]) -> pa.Array:
    try:
        return pa.array(cells, pa.large_string())
    except UnicodeError as error:
        raise SourceError(
            "a cell contains an unpaired Unicode surrogate; save the file again"
        ) from error


def _validate_cells(cells: pa.Array, row_numbers: list[int]) -> None:
    max_length = limits.MAX_CELL_CHARACTERS
    for invalid_mask, problem in (
        (pc.match_substring(cells, "\0"), "a NUL character"),
        (pc.greater(pc.utf8_length(cells), max_length), f"over {max_length:,} characters"),
    ):
        first_index = pc.index(invalid_mask, True).as_py()
        if first_index >= 0:
            raise SourceError(f"a cell of row {row_numbers[first_index]} contains {problem}")


def _select_columns(
    cells: pd.DataFrame,
    names: list[str],
    use_columns: Collection[str] | None,
    raw_columns: Collection[str],
    location: Path,
    notes: MessageLog,
) -> pd.DataFrame:
    """Return the named columns of `cells` that are in `use_columns`, with normalized text."""
    columns = {}
    for column_index, name in enumerate(names):
        if name in columns:
            raise SourceError(f"{location} has two columns called {name!r}. Rename or remove one.")
        values = cells[column_index]
        if name and (use_columns is None or name in use_columns):
            columns[name] = values if name in raw_columns else normalize_text_series(values)
        elif use_columns is None and (values != "").any():
            notes.warn(f"{location.name}: column {column_index + 1} has no name, so it is ignored.")
    return pd.DataFrame(columns)


def _find_repeated_headers(cells: pd.DataFrame, header: list[str]) -> np.ndarray:
    """Return a mask of the rows that equal `header`, which concatenated files contain."""
    mask = np.ones(len(cells), bool)
    for column_index, header_cell in enumerate(header):
        mask &= (cells[column_index] == header_cell.strip()).to_numpy()
    return mask
