"""Read delimited text, such as CSV and TSV, as rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice

from embedstore.errors import SourceError
from embedstore.tables import limits
from embedstore.tables.rows import MAX_HEADER_SEARCH_ROWS, HeaderPredicate, NumberedRow
from embedstore.tables.text_files import decode_text

_SEPARATORS = ",;\t|"
_MAX_HEADER_CHARACTERS = 100_000
_QUOTED_TSV_CELL_PATTERN = re.compile(rb'[\t\r\n] *"')


def read_rows(
    content: bytes, is_header: HeaderPredicate, warn: Callable[[str], None], *, quoted: bool
) -> tuple[Iterator[NumberedRow], str]:
    """Return the rows from the header on, and the separator that splits the header most often."""
    line_count = max(content.count(b"\n"), content.count(b"\r"))
    limits.validate_table_shape(line_count, 1)
    # Buffered as UTF-8, because StringIO uses four bytes a character.
    content = decode_text(content).encode()
    match = _find_header(_iter_lines(content), is_header)
    if not match:
        return iter(()), ","
    header, separator, line = match
    limits.validate_table_shape(line_count, len(header[1]))
    if quoted and separator == "\t" and '"' not in line:
        quoted = _is_quoted_tsv(content, header)
    return chain([header], _parse_rows(content, header, separator, quoted, warn)), separator


def read_prefix_rows(prefix: str, is_header: HeaderPredicate) -> Iterator[NumberedRow]:
    """Yield the header in the start of a file, and the lines after it, each split by itself."""
    lines = iter(prefix.splitlines())
    if match := _find_header(lines, is_header):
        header, separator, _ = match
        yield header
        yield from enumerate((_split_line(line, separator) for line in lines), header[0] + 1)


def _find_header(
    lines: Iterator[str], is_header: HeaderPredicate
) -> tuple[NumberedRow, str, str] | None:
    """Return the header, its separator and its line, leaving `lines` at the line after it."""
    for row_number, line in enumerate(islice(lines, MAX_HEADER_SEARCH_ROWS), 1):
        cells_by_separator = {separator: _split_line(line, separator) for separator in _SEPARATORS}
        headers = {
            separator: cells for separator, cells in cells_by_separator.items() if is_header(cells)
        }
        if headers:
            separator = max(headers, key=lambda separator: len(headers[separator]))
            return (row_number, headers[separator]), separator, line
    return None


def _iter_lines(content: bytes, skipped_count: int = 0) -> Iterator[str]:
    return islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), skipped_count, None)


def _split_line(line: str, separator: str) -> list[str]:
    lines = [line[:_MAX_HEADER_CHARACTERS]]
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_quoted_tsv(content: bytes, header: NumberedRow) -> bool:
    """Return False if more rows have the header's width when quotation marks are plain text.

    Spreadsheets and pandas quote the cells of a TSV file. Common Voice and Whisper do not.
    """

    def count_complete_rows(quoted: bool) -> int:
        row_count = 0
        with suppress(SourceError):
            for _, cells in _parse_rows(content, header, "\t", quoted, lambda message: None):
                row_count += len(cells) == len(header[1])
        return row_count

    if not _QUOTED_TSV_CELL_PATTERN.search(content):
        return True
    return count_complete_rows(quoted=True) >= count_complete_rows(quoted=False)


def _parse_rows(
    content: bytes, header: NumberedRow, separator: str, quoted: bool, warn: Callable[[str], None]
) -> Iterator[NumberedRow]:
    """Yield each row with the number of its first line, since a quoted cell can span lines."""
    header_row_number, names = header
    reader = csv.reader(
        _iter_lines(content, header_row_number),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    row_number = header_row_number + 1
    try:
        for cells in reader:
            last_line_number = header_row_number + reader.line_num
            if last_line_number > row_number:
                _check_multiline_row(
                    cells, separator, len(names), f"lines {row_number} to {last_line_number}", warn
                )
            yield row_number, cells
            row_number = last_line_number + 1
    except csv.Error as error:
        raise SourceError(f"row {row_number}: a quotation mark is misplaced ({error})") from error


def _check_multiline_row(
    cells: list[str], separator: str, column_count: int, location: str, warn: Callable[[str], None]
) -> None:
    """Detect rows that two stray quotation marks have joined into one cell."""
    widths = [line.count(separator) + 1 for line in separator.join(cells).splitlines() if line]
    message = f"quotation marks join {location} into one row"
    hint = "enclose each cell that contains a quotation mark in two more, and double the inner one"
    # Two lines of prose can have the width of a narrow table by chance.
    if set(widths) == {column_count} and len(widths) * (column_count - 1) > 4:
        raise SourceError(f"{message}, but each has the cells of a whole row; {hint}")
    if max(widths[1:], default=0) >= column_count > 1:
        warn(f"{message}. If they are separate rows, {hint}.")
