"""Read a Parquet file as rows of text."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import SourceError
from embedstore.tables import limits
from embedstore.tables.rows import NumberedRow, format_cell

_MAX_BATCH_CELLS = 500_000
_PANDAS_INDEX_PREFIX = "__index_level_"  # The column in which pandas saves an unnamed index.


def read_rows(content: bytes) -> Iterator[NumberedRow]:
    """Yield the column names as row 0, then the rows."""
    try:
        table = read_within_limits(content)
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"it is not readable Parquet ({error})") from error
    names = [name for name in table.column_names if not name.startswith(_PANDAS_INDEX_PREFIX)]
    yield 0, names
    yield from enumerate(_iter_text_rows(table.select(names)), 1)


def _iter_text_rows(table: pa.Table) -> Iterator[list[str]]:
    for batch in table.to_batches(1 + _MAX_BATCH_CELLS // max(table.num_columns, 1)):
        columns = [_format_column(array) for array in batch]
        yield from map(list, zip(*columns, strict=True))


def _format_column(array: pa.Array) -> list[str]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return list(map(format_cell, array.to_pylist()))


def read_prefix_rows(path: Path) -> Iterator[NumberedRow]:
    """Yield the column names and the first row, or nothing if `path` is unreadable."""
    import pyarrow.parquet as pq

    with suppress(pa.ArrowException, OSError), pq.ParquetFile(path) as file:
        yield 0, file.schema_arrow.names
        for batch in islice(file.iter_batches(1), 1):
            yield 1, [_format_column(array)[0] for array in batch]


def read_within_limits(source: bytes | Path, columns: list[str] | None = None) -> pa.Table:
    """Read `columns` or all, leaving dictionary-encoded text encoded until its size is checked."""
    import pyarrow.parquet as pq

    reader = pa.BufferReader(source) if isinstance(source, bytes) else source
    metadata = pq.read_metadata(reader)
    limits.validate_table_shape(metadata.num_rows, metadata.num_columns)
    column_chunks = [
        row_group.column(column_index)
        for row_group in map(metadata.row_group, range(metadata.num_row_groups))
        for column_index in range(metadata.num_columns)
    ]
    if columns is not None:
        prefixes = tuple(f"{name}." for name in columns)
        column_chunks = [
            chunk for chunk in column_chunks if f"{chunk.path_in_schema}.".startswith(prefixes)
        ]
    # A list column has more values than rows, and each counts as a cell.
    value_count = sum(chunk.num_values for chunk in column_chunks)
    limits.validate_table_shape(value_count // limits.MAX_COLUMNS, limits.MAX_COLUMNS)
    limits.validate_text_size(sum(chunk.total_uncompressed_size for chunk in column_chunks))
    dictionary_columns = {
        chunk.path_in_schema
        for chunk in column_chunks
        if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
    }
    file = pq.ParquetFile(reader, read_dictionary=list(dictionary_columns))
    table = file.read(columns)
    arrays = [array for column in table.columns for array in column.chunks]
    limits.validate_text_size(sum(map(_count_decoded_bytes, arrays)))
    return table


def _count_decoded_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_string(), safe=False))
        return pc.sum(lengths.take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_count_decoded_bytes, array.flatten()))
    return _count_decoded_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes
