"""Read JSON Lines, or one JSON array of objects."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from embedstore.errors import SourceError
from embedstore.tables import limits
from embedstore.tables.rows import NumberedRow, format_cell, normalize_column_name
from embedstore.tables.text_files import decode_text

type JsonRecord = dict[str, Any]


def read_rows(content: bytes) -> Iterator[NumberedRow]:
    """Return the union of the records' keys as row 0, then a row for each record."""
    index_by_key: dict[str, int] = {}
    index_by_column_name: dict[str, int] = {}  # Several keys can normalize to one name.
    rows: list[NumberedRow] = []
    for row_number, record in parse_json_records(content):
        for key in record:
            if key not in index_by_key:
                name = normalize_column_name(key)
                index_by_key[key] = index_by_column_name.setdefault(name, len(index_by_column_name))
        limits.validate_table_shape(len(rows), len(index_by_column_name))
        cells = [""] * len(index_by_column_name)
        for key, value in record.items():
            if cells[index_by_key[key]]:
                raise SourceError(f"row {row_number} has {normalize_column_name(key)!r} twice")
            cells[index_by_key[key]] = format_cell(value)
        rows.append((row_number, cells))
    return iter([(0, list(index_by_column_name)), *rows])


def read_prefix_rows(prefix: str) -> Iterator[NumberedRow]:
    """Yield the keys and the values of the first object, if `prefix` has all of it."""
    with suppress(ValueError, RecursionError, AttributeError):
        record, _ = json.JSONDecoder().raw_decode(prefix.lstrip().removeprefix("[").lstrip())
        yield 0, list(record.keys())
        yield 1, list(map(format_cell, record.values()))


def parse_json_records(content: bytes) -> Iterator[tuple[int, JsonRecord]]:
    """Yield each object with its line number, or with its position in the array from 1."""
    limits.validate_table_shape(content.count(b"\n"), 1)
    for row_number, record in _parse_values(decode_text(content)):
        if not isinstance(record, dict):
            raise SourceError(f"row {row_number} is not a JSON object")
        yield row_number, record


def _parse_values(text: str) -> Iterator[tuple[int, Any]]:
    if text.lstrip().startswith("["):
        yield from enumerate(_parse_json(text, 1), 1)
        return
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield line_number, _parse_json(line, line_number)


def _parse_json(text: str, row_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"row {row_number} is not JSON ({error})") from error
