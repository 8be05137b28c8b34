"""The catalog's files: immutable, numbered Parquet deltas, which concatenate into a log."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import StoreError
from embedstore.option_names import format_command
from embedstore.store import storage
from embedstore.text import normalize_text_array

_MAX_REPORTED_GAPS = 100


class SourceEntry(NamedTuple):
    """One version of a source's record, stored as a JSON list in a delta's metadata."""

    order: str
    source_id: str
    record: Any  # a catalog.SourceRecord


class DeltaContents(NamedTuple):
    """The concatenation of some deltas, in write order."""

    log: pa.Table
    source_entries: list[SourceEntry]
    last_merged_number: int  # the highest sequence number of a merged delta, or 0


def parse_sequence_number(delta_path: Path) -> int:
    return int(delta_path.name.split("-")[0])


def make_delta_stem(sequence_number: int) -> str:
    return f"{sequence_number:010}-{storage.generate_token()}"


def find_sequence_gaps(delta_paths: Sequence[Path], last_merged_number: int) -> list[int]:
    """Return the missing sequence numbers. A merged delta covers all numbers up to its own."""
    numbers = set(map(parse_sequence_number, delta_paths))
    expected_numbers = range(last_merged_number + 1, max(numbers, default=0))
    gaps = (number for number in expected_numbers if number not in numbers)
    return list(islice(gaps, _MAX_REPORTED_GAPS))


def read_deltas(paths: Sequence[Path], schema: pa.Schema) -> DeltaContents:
    """Read and verify `paths`. The log has the columns of `schema`, followed by any others."""
    tables = [schema.empty_table()]
    source_entries = []
    last_merged_number = 0
    for path in paths:
        if not storage.is_intact(path):
            raise make_delta_error(path, "corrupt")
        with pq.ParquetFile(path) as file:
            table = file.read()
        entries = [SourceEntry(*entry) for entry in json.loads(table.schema.metadata[b"sources"])]
        if _is_merged(path, table, entries):
            last_merged_number = max(last_merged_number, parse_sequence_number(path))
        tables.append(table)
        source_entries += entries

    log = pa.concat_tables(tables, promote_options="default").combine_chunks()
    # Speaker ids that differ only in the encoding of accents or digits are one person.
    speakers = normalize_text_array(log["speaker"])
    log = log.set_column(log.column_names.index("speaker"), "speaker", speakers)
    orders = log["_order"]
    if len(log) > 1 and pc.any(pc.less(orders[1:], orders[:-1])).as_py():
        log = log.sort_by("_order")
    source_entries.sort(key=lambda entry: entry.order)
    return DeltaContents(log, source_entries, last_merged_number)


def publish_delta(
    directory: Path, stem: str, table: pa.Table, source_entries: Sequence[SourceEntry]
) -> Path:
    with storage.reserve_temp_path(directory) as temp_path:
        table = table.replace_schema_metadata({"sources": json.dumps(source_entries)})
        pq.write_table(table, temp_path, compression="zstd")
        return storage.publish_file(temp_path, stem, ".parquet")


def replace_deltas(
    paths: Sequence[Path], table: pa.Table, source_entries: Sequence[SourceEntry]
) -> Path:
    """Publish a merged delta with the number of the last of `paths`, and then delete `paths`."""
    stem = make_delta_stem(parse_sequence_number(paths[-1]))
    merged_path = publish_delta(paths[-1].parent, stem, table, source_entries)
    for path in paths:
        storage.delete_published(path)
    return merged_path


def make_delta_error(path: Path, state: str) -> StoreError:
    return StoreError(
        f"The catalog file {path} is {state}, so rows or labels could be wrong. Restore it from a "
        "backup, or finish copying the store. Or delete it, run "
        f"{format_command('verify', accept_losses=True)}, and repeat your extract and label "
        "commands, which encode nothing again."
    )


def _is_merged(path: Path, table: pa.Table, source_entries: Sequence[SourceEntry]) -> bool:
    """Only an original delta is named after the `_order` of its contents."""
    stem = path.stem.rpartition("-")[0]
    orders = [*table["_order"][:1].to_pylist(), *(entry.order for entry in source_entries)]
    return not any(order.startswith(stem) for order in orders)
