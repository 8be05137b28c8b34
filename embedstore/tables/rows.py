"""The rows of text that every format's `read_rows` yields, starting with the header."""

import datetime
import json
import unicodedata
from collections.abc import Callable
from typing import Any

from embedstore.text import normalize_text

MAX_HEADER_SEARCH_ROWS = 50

type NumberedRow = tuple[int, list[str]]  # (row number in the file, cells)
type HeaderPredicate = Callable[[list[str]], bool]


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with single spaces and no full-width characters."""
    return " ".join(unicodedata.normalize("NFKC", normalize_text(name)).split()).lower()


def format_cell(value: Any) -> str:
    """Return a typed value as the text that a CSV file would contain. None and NaN give ""."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds(), 6), 60)
        return f"{minutes:.0f}:{seconds:09.6f}".rstrip("0").rstrip(".")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
