"""Limits on the decompressed size of a table, since a small file can expand to a huge one."""

import io
import zipfile

from embedstore.errors import SourceError

MAX_TABLE_BYTES = 1 << 30
MAX_CELL_CHARACTERS = 131_072
MAX_COLUMNS = 10_000
_MAX_ROWS = 10_000_000
_MAX_CELLS = 100_000_000

# A sheet's XML compresses by a factor of 5 to 20, and is parsed at about 10 MB/s.
_MAX_WORKBOOK_COMPRESSION_RATIO = 50
_SMALL_WORKBOOK_BYTES = 32 << 20  # Allowed at any compression ratio.
_MAX_WORKBOOK_BYTES = 512 << 20
_MAX_SHEET_ROWS = 1 << 20
_MAX_SHEET_CELLS = 20_000_000


def validate_table_shape(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise SourceError(
            f"it has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}; delete those "
            "that you do not need, and any to the right of the data"
        )
    if row_count > _MAX_ROWS or row_count * column_count > _MAX_CELLS:
        raise SourceError(f"it has over {_MAX_ROWS:,} rows or {_MAX_CELLS:,} cells; split it")


def validate_text_size(byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise SourceError("it decompresses to more than 1 GiB; split it")


def validate_workbook_size(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    ratio_limit = max(_SMALL_WORKBOOK_BYTES, _MAX_WORKBOOK_COMPRESSION_RATIO * len(content))
    if byte_count > min(ratio_limit, _MAX_WORKBOOK_BYTES):
        raise SourceError(
            f"it decompresses to {byte_count >> 20:,} MiB, and the limit for a workbook is "
            f"{_MAX_WORKBOOK_COMPRESSION_RATIO} times its size, up to "
            f"{_MAX_WORKBOOK_BYTES >> 20} MiB; save the table as CSV"
        )


def validate_sheet_shape(row_count: int, column_count: int) -> None:
    validate_table_shape(row_count, column_count)
    if row_count > _MAX_SHEET_ROWS or row_count * column_count > _MAX_SHEET_CELLS:
        raise SourceError(
            f"a sheet has over {_MAX_SHEET_ROWS:,} rows or {_MAX_SHEET_CELLS:,} cells, counting "
            "empty ones; save the table as CSV"
        )
