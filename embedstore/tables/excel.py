"""Read the table in an Excel workbook as rows of text, with values as the sheet displays them."""

import datetime
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from embedstore.errors import SourceError
from embedstore.tables import limits
from embedstore.tables.rows import MAX_HEADER_SEARCH_ROWS, HeaderPredicate, NumberedRow, format_cell

_MERGE_CELL_PATTERN = re.compile(
    rb"<(?:\w+:)?mergeCell\s+ref=[\"']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"
)


class _MergedRange(NamedTuple):
    """Inclusive bounds, counted from 1."""

    first_column: int
    last_column: int
    last_row: int


type _MergedRangesByFirstRow = dict[int, list[_MergedRange]]


def read_rows(content: bytes, is_header: HeaderPredicate) -> Iterator[NumberedRow]:
    """Return the rows of the sheet that has the header. Raises SourceError if several have it."""
    import openpyxl

    # openpyxl warns about styles and extensions, which are not read.
    with warnings.catch_warnings(action="ignore"), _translate_workbook_errors():
        limits.validate_workbook_size(content)
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    rows_by_sheet = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs declare too few rows.
        rows = _iter_sheet_rows(sheet)
        for row_number, cells in islice(rows, MAX_HEADER_SEARCH_ROWS):
            if is_header(cells):
                rows_by_sheet[sheet.title] = _expand_merged_cells((row_number, cells), rows, sheet)
                break
    if len(rows_by_sheet) > 1:
        raise SourceError(
            f"the sheets {' and '.join(rows_by_sheet)} each contain such a table; keep one"
        )
    return next(iter(rows_by_sheet.values()), iter(()))


@contextmanager
def _translate_workbook_errors() -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class.
        raise SourceError(f"it is not a readable workbook ({error})") from error


def _iter_sheet_rows(sheet: Any) -> Iterator[NumberedRow]:
    column_count = 1
    with _translate_workbook_errors():  # A read-only sheet is parsed during iteration.
        for row_number, cells in enumerate(sheet.iter_rows(), 1):
            column_count = max(column_count, len(cells))
            limits.validate_sheet_shape(row_number, column_count)
            yield row_number, ["" if cell.value is None else _format_value(cell) for cell in cells]


def _expand_merged_cells(
    header: NumberedRow, rows: Iterator[NumberedRow], sheet: Any
) -> Iterator[NumberedRow]:
    """Yield the header and `rows` with merged cells filled, joining a header of several rows."""
    merged_ranges = _read_merged_ranges(sheet)
    header_row_number, names = header
    last_header_row_number = max(
        (merged.last_row for merged in merged_ranges.get(header_row_number, ())),
        default=header_row_number,
    )
    if extra_row_count := last_header_row_number - header_row_number:
        header_rows = chain([header], islice(rows, extra_row_count))
        levels = [cells for _, cells in _fill_merged_ranges(header_rows, merged_ranges, None)]
        columns = zip_longest(*levels, fillvalue="")
        names = [" ".join(dict.fromkeys(filter(None, column))) for column in columns]
    yield header_row_number, names
    yield from _fill_merged_ranges(rows, merged_ranges, len(names)) if merged_ranges else rows


def _fill_merged_ranges(
    rows: Iterator[NumberedRow], merged_ranges: _MergedRangesByFirstRow, column_count: int | None
) -> Iterator[NumberedRow]:
    """Copy each merged range's value to all of its cells in the first `column_count` columns."""
    open_fills: dict[int, tuple[int, str]] = {}  # column index -> (last row, text)
    for row_number, cells in rows:
        for first_column, last_column, last_row in merged_ranges.get(row_number, ())[: len(cells)]:
            text = cells[first_column - 1] if first_column <= len(cells) else ""
            column_indices = range(first_column - 1, min(last_column, column_count or last_column))
            open_fills |= dict.fromkeys(column_indices, (last_row, text))
        open_fills = {
            column_index: (last_row, text)
            for column_index, (last_row, text) in open_fills.items()
            if last_row >= row_number
        }
        filled_cells = cells + [""] * (max(open_fills, default=-1) + 1 - len(cells))
        for column_index, (_, text) in open_fills.items():
            filled_cells[column_index] = text
        yield row_number, filled_cells


def _read_merged_ranges(sheet: Any) -> _MergedRangesByFirstRow:
    """Scan the sheet's XML: openpyxl lists merged ranges only after loading every cell."""
    from openpyxl.utils import range_boundaries

    merged_ranges: _MergedRangesByFirstRow = defaultdict(list)
    with sheet._get_source() as xml_file:
        for reference in _MERGE_CELL_PATTERN.findall(xml_file.read()):
            first_column, first_row, last_column, last_row = range_boundaries(reference.decode())
            merged_ranges[first_row].append(_MergedRange(first_column, last_column, last_row))
    return merged_ranges


def _format_value(cell: Any) -> str:
    """Apply the cell's number format where it carries meaning: leading zeros, and durations."""
    value = cell.value
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        if "s" not in cell.number_format:
            value /= 60  # Typed as 1:02, which Excel parsed as hours and minutes.
        elif value.days > 0 and round(value.total_seconds(), 3) % 60 == 0:
            # Perhaps typed as 24:10. The parser of times decides, as it does for CSV.
            hours, minutes = divmod(round(value.total_seconds() / 60), 60)
            return f"{hours}:{minutes:02}:00"
    return format_cell(value)
