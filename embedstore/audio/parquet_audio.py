"""Read the audio files that a Parquet file embeds, one in each row, as Hugging Face's do."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embedstore.errors import AudioError

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_READ_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 64
_MAX_RECENT_BYTES = 32 << 20
_MAX_OPEN_FILES = 2


def find_audio_columns(schema: pa.Schema) -> list[str]:
    """Return the column `audio` if it has files, or else all columns of `bytes` and `path`."""
    names = [
        field.name
        for field in schema
        if (pa.types.is_struct(field.type) and {"bytes", "path"} <= set(field.type.names))
        or (field.name == "audio" and field.type in (pa.binary(), pa.large_binary()))
    ]
    return ["audio"] if "audio" in names else names


def format_member(row_index: int, file_name: str) -> str:
    """Return the `member` of a Recording. It ends with `file_name`, which label tables match."""
    return f"{row_index}/{file_name}" if file_name else str(row_index)


def read_member(path: str, member: str, signature: tuple[int, ...]) -> bytes:
    """Return the file in one row. `signature` changes with the content. Raises AudioError."""
    try:
        content = _open_cursor(path, signature).read_row(int(member.partition("/")[0]))
    except (pa.ArrowException, OSError, LookupError, ValueError, StopIteration) as error:
        raise AudioError(f"the Parquet file is corrupt or has changed ({error})") from error
    if content is None:
        raise AudioError("its row of the Parquet file has no audio")
    return content


def find_embedded_rows(path: Path) -> np.ndarray:
    """Return a mask of the rows that have bytes. The file's statistics usually tell."""
    column = _AudioColumn(str(path))
    masks = [np.zeros(0, bool)]
    for group_index in range(column.file.num_row_groups):
        chunk = column.get_chunk(group_index)
        null_count = chunk.statistics.null_count if chunk.is_stats_set else None
        if null_count in (0, chunk.num_values):
            masks.append(np.full(chunk.num_values, null_count == 0))
        else:
            values = column.iter_values(group_index)
            masks.append(np.fromiter((value is not None for value in values), bool))
    return np.concatenate(masks)


class _AudioColumn:
    def __init__(self, path: str) -> None:
        import pyarrow.parquet as pq

        self.file = pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        name = find_audio_columns(self.file.schema_arrow)[0]
        is_struct = pa.types.is_struct(self.file.schema_arrow.field(name).type)
        self._leaf_path = f"{name}.bytes" if is_struct else name
        self._leaf_index = [leaf.path for leaf in self.file.schema].index(self._leaf_path)

    def get_chunk(self, group_index: int) -> "pq.ColumnChunkMetaData":
        return self.file.metadata.row_group(group_index).column(self._leaf_index)

    def iter_values(self, group_index: int) -> Iterator[bytes | None]:
        """Yield the rows of a row group, with only a page and a small batch in memory."""
        chunk = self.get_chunk(group_index)
        batch_size = _BATCH_BYTES * chunk.num_values // max(chunk.total_uncompressed_size, 1)
        for batch in self.file.iter_batches(
            min(1 + batch_size, _MAX_BATCH_ROWS), [group_index], [self._leaf_path], False
        ):
            values = batch[0].flatten()[0] if pa.types.is_struct(batch[0].type) else batch[0]
            yield from (value.as_py() for value in values)


class _RowCursor:
    """Reads rows by index. A row group can only be read from its start, so the position is kept.

    The most recent rows are kept too, since concurrent readers ask slightly out of order.
    """

    def __init__(self, path: str) -> None:
        self._column = _AudioColumn(path)
        groups = map(self._column.file.metadata.row_group, range(self._column.file.num_row_groups))
        self._group_starts = list(accumulate((group.num_rows for group in groups), initial=0))
        self._lock = threading.Lock()
        self._values: Iterator[bytes | None] = iter(())
        self._remaining_indices = range(0)  # The rows that `_values` has yet to yield.
        self._recent_values: OrderedDict[int, bytes | None] = OrderedDict()
        self._recent_byte_count = 0

    def read_row(self, row_index: int) -> bytes | None:
        with self._lock:
            if row_index not in self._recent_values:
                self._advance_to(row_index)
            return self._recent_values[row_index]

    def _advance_to(self, row_index: int) -> None:
        indices = self._remaining_indices
        self._remaining_indices = range(0)  # After an error, the next read starts again.
        if row_index not in indices:
            group_index = bisect_right(self._group_starts, row_index) - 1
            indices = range(self._group_starts[group_index], self._group_starts[group_index + 1])
            self._values = self._column.iter_values(group_index)
        for index in range(indices.start, row_index + 1):
            self._add_recent_value(index, next(self._values))
        self._remaining_indices = range(row_index + 1, indices.stop)
        if not self._remaining_indices:
            self._values = iter(())  # Frees the last page.

    def _add_recent_value(self, index: int, value: bytes | None) -> None:
        while self._recent_byte_count > _MAX_RECENT_BYTES:
            self._recent_byte_count -= len(self._recent_values.popitem(last=False)[1] or b"")
        if index not in self._recent_values:
            self._recent_values[index] = value
            self._recent_byte_count += len(value or b"")


@lru_cache(_MAX_OPEN_FILES)
def _open_cursor(path: str, signature: tuple[int, ...]) -> _RowCursor:
    """`signature` is only part of the cache key."""
    return _RowCursor(path)
