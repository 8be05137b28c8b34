"""Read CSV, TSV, Excel, JSON, Parquet or a DataFrame into a table of text."""

from embedstore.tables.reader import TABLE_SUFFIXES, read_first_row, read_table
from embedstore.tables.rows import normalize_column_name
from embedstore.tables.sources import (
    ResolvedSource,
    TableSource,
    get_source_location,
    resolve_source,
    resolve_source_path,
)
from embedstore.tables.table import TextTable
from embedstore.tables.text_files import (
    get_format_suffix,
    read_bytes,
    read_file_prefix,
    read_lines,
    read_text,
)

__all__ = [
    "TABLE_SUFFIXES",
    "ResolvedSource",
    "TableSource",
    "TextTable",
    "get_format_suffix",
    "get_source_location",
    "normalize_column_name",
    "read_bytes",
    "read_file_prefix",
    "read_first_row",
    "read_lines",
    "read_table",
    "read_text",
    "resolve_source",
    "resolve_source_path",
]
