"""The catalog: the segments, labels and sources of a store, as a log of deltas."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.columns import LABEL_PREFIX, is_annotation_column
from embedstore.segmentation.recipe import DiarizationSettings
from embedstore.store import deltas, storage, tombstones
from embedstore.store.deltas import DeltaContents, SourceEntry
from embedstore.store.log_folding import (
    TEXT_TYPE,
    build_rows,
    factorize_columns,
    find_latest_cells,
    find_removed_edits,
    is_folded,
    take_cells,
)

COLUMN_TYPES = {
    **dict.fromkeys(
        ("entry", "name", "path", "member", "digest", "spans", "key", "speaker", "timing"),
        TEXT_TYPE,
    ),
    "text_key": TEXT_TYPE,
    **dict.fromkeys(("channel", "copy", "position", "start", "end", "samples"), pa.int64()),
}
VECTOR_KEY_COLUMNS = ("key", "text_key")  # these address the vectors of audio and of text
# Rows of different sources that agree in these columns are one segment.
SEGMENT_IDENTITY_COLUMNS = ["path", "member", "key", "copy"]

_METADATA_TYPES = {
    "_order": TEXT_TYPE,
    "_by": TEXT_TYPE,  # "source", or "table" for a change from a label table
    "_deleted": pa.bool_(),
    "source": TEXT_TYPE,
    "id": TEXT_TYPE,
}
_LOG_TYPES = _METADATA_TYPES | COLUMN_TYPES
_LOG_SCHEMA = pa.schema(_LOG_TYPES)
_SMALL_DELTA_BYTES = 4 << 20
_MIN_DELTAS_TO_MERGE = 16


class SourceRecord(TypedDict):
    """What the catalog stores about one source. The keys are part of the format."""

    name: str
    location: str  # empty for uploads and streams
    corpus: str
    options: dict[str, Any]  # the read options that differ from their defaults
    turns: bool  # whether the source lists spans of its recordings
    speaker_prefix: str
    population: str | None  # sources of one population share their speaker ids
    ordered: dict[str, list[str]]  # the class order of each ordinal label
    finished: bool
    clock: NotRequired[bool]  # whether the recordings' timestamps have been checked
    diarized: NotRequired[bool]  # whether `segment` wrote any of the turn files
    diarization: NotRequired[DiarizationSettings]  # how it found them
    speech_share: NotRequired[float | None]  # fraction of speech in a sample of the audio


SourceRecords = dict[str, SourceRecord]  # by source id


class Catalog:
    """A snapshot of the catalog. In a delta, null leaves a cell unchanged and "" clears it."""

    def __init__(self, store: Path) -> None:
        self.directory = store / "catalog"
        self.delta_paths, contents = _read_all_deltas(self.directory)
        self._log = contents.log
        self._source_entries = contents.source_entries
        self._last_merged_number = contents.last_merged_number

    @cached_property
    def sources(self) -> SourceRecords:
        """Each source's latest record, in order of creation, with names made unique."""
        sources: SourceRecords = {}
        used_names: set[str] = set()
        for source_id, record in self._get_latest_records().items():
            name = make_unique_name(record["name"], used_names, "-")
            sources[source_id] = {**record, "name": name}
            used_names.add(name)
        return sources

    @property
    def sequence_gaps(self) -> list[Path]:
        """A glob pattern for each delta whose sequence number is missing."""
        numbers = deltas.find_sequence_gaps(self.delta_paths, self._last_merged_number)
        return [self.directory / f"{number:010}-*.parquet" for number in numbers]

    def find_lost_deltas(self) -> list[Path]:
        """Return the deltas that were lost with their commit markers, as in an incomplete copy."""
        return storage.find_lost_files(self.directory) or self.sequence_gaps

    def get_rows(self, *, exclude_label_edits: bool = False) -> pd.DataFrame:
        """Return every source's live rows, optionally without the changes from label tables."""
        log = self._log
        if exclude_label_edits:
            log = log.filter(pc.equal(log["_by"], "source"))
        return build_rows(log, find_latest_cells(log, list(self.sources)))

    def get_distinct_rows(self) -> pd.DataFrame:
        """As `get_rows`, but a segment that several sources list is one row.

        That row has the first source's id, and the latest speaker, labels and text of any source.
        """
        log = self._log
        latest_cells = find_latest_cells(log, list(self.sources))
        if len(self.sources) > 1:
            segment_codes = factorize_columns(
                *(take_cells(log[name], latest_cells[name]) for name in SEGMENT_IDENTITY_COLUMNS)
            )
            _, first_rows = np.unique(segment_codes, return_index=True)
            for name, log_indices in latest_cells.items():
                if is_annotation_column(name) or name == "text_key":
                    latest_cells[name] = np.full(len(first_rows), -1)
                    np.maximum.at(latest_cells[name], segment_codes, log_indices)
                else:
                    latest_cells[name] = log_indices[first_rows]
        return build_rows(log, latest_cells)

    def select_source(self, source_id: str) -> "Catalog":
        return self._with_log(self._log.filter(pc.equal(self._log["source"], source_id)))

    def select_removed_edits(self) -> "Catalog":
        """Select the removed rows that label tables had edited, as they were before removal."""
        log = self._log.filter(find_removed_edits(self._log))
        return self._with_log(log.filter(pc.invert(log["_deleted"])))

    def select_related_rows(self, source_id: str, rows: pd.DataFrame) -> "Catalog":
        """Select a source's rows, and all that ever shared a speaker or recording with `rows`."""
        log = self._log
        related_mask = pc.equal(log["source"], source_id)
        for name in ("speaker", "digest"):
            values = pa.array(rows[name][rows[name] != ""].unique(), TEXT_TYPE)
            related_mask = pc.or_(related_mask, pc.is_in(log[name], values))
        # Other deltas may set further cells of a related row, so keep all with its source and id.
        related = log.filter(related_mask)
        log = log.filter(pc.is_in(log["source"], related["source"].unique()))
        return self._with_log(log.filter(pc.is_in(log["id"], related["id"].unique())))

    def get_other_source_values(
        self, source_id: str, columns: Sequence[str]
    ) -> dict[str, pd.Series]:
        """Return the distinct values of `columns` in the live rows of all other sources."""
        names = [name for name in columns if name in self._log.column_names]
        log = self._log.select([*_METADATA_TYPES, "key", "entry", "position", *names])
        source_mask = pc.equal(log["source"], source_id)
        if pc.any(source_mask).as_py():
            log = log.filter(pc.invert(source_mask))
        if not is_folded(log):
            latest_cells = find_latest_cells(log, list(self.sources))
            log = pa.table({name: take_cells(log[name], latest_cells[name]) for name in names})
        return {name: log[name].unique().drop_null().to_pandas() for name in names}

    def get_historical_keys(self) -> pd.Series:
        """Return every segment key and text key in the log, including those of removed rows."""
        return pd.concat([self._log[name].drop_null().to_pandas() for name in VECTOR_KEY_COLUMNS])

    def get_historical_values(self, rows: pd.DataFrame) -> dict[str, set[str]]:
        """Return every path and label value that `rows` have ever had, by column."""
        ids = pa.array(rows["id"].unique(), TEXT_TYPE)
        history = self._log.filter(pc.is_in(self._log["id"], ids)).to_pandas()
        history = history.merge(rows[["source", "id"]].drop_duplicates())
        return {
            name: set(history[name].dropna()) - {""}
            for name in history
            if name == "path" or name.startswith(LABEL_PREFIX)
        }

    def find_removed_rows(self, speaker: str) -> pd.DataFrame:
        """Return the `source` and `id` of the removed rows that belonged to `speaker`."""
        speaker_log = self._log.filter(pc.equal(self._log["speaker"], speaker))
        past_rows = speaker_log.select(["source", "id"]).to_pandas()
        joined = past_rows.merge(self.get_rows()[["source", "id"]], "left", indicator=True)
        return joined.loc[joined["_merge"] == "left_only", ["source", "id"]]

    def fill_sequence_gaps(self) -> None:
        """Publish an empty merged delta, which covers the lost sequence numbers."""
        stem = deltas.make_delta_stem(deltas.parse_sequence_number(self.delta_paths[-1]))
        deltas.publish_delta(self.directory, stem, pa.schema(_METADATA_TYPES).empty_table(), [])

    def compact_deltas(self, purge: bool) -> None:
        """Replace this snapshot's deltas with one that has no superseded cells.

        Deletions stay in the log, because another writer may be merging the rows that they delete.
        With `purge`, a second step drops them, and the records of sources that have no rows.
        A removed row that a label table had edited stays, unless its speaker is forgotten.
        """
        if not self.delta_paths:
            return
        is_deletion = self._log["_deleted"].to_numpy().astype(bool)
        removed_mask = self._find_restorable_edits()
        log, has_cells = self._clear_superseded_cells(removed_mask & ~is_deletion)
        keep_mask = has_cells | is_deletion
        is_compact = len(self.delta_paths) == 1 and keep_mask.all() and log.equals(self._log)
        if is_compact and not purge:
            return
        source_entries = self._compact_source_entries()
        path = deltas.replace_deltas(self.delta_paths, log.filter(keep_mask), source_entries)
        if purge:
            live_log = log.filter(has_cells | (removed_mask & is_deletion))
            live_source_ids = set(live_log["source"].unique().to_pylist())
            # The unique names are stored, so that dropping a source renames no other.
            live_entries = [
                entry._replace(record=self.sources[entry.source_id])
                for entry in source_entries
                if entry.source_id in live_source_ids
            ]
            deltas.replace_deltas([path], live_log, live_entries)

    def _with_log(self, log: pa.Table) -> "Catalog":
        catalog = copy(self)
        catalog._log = log
        return catalog

    def _get_latest_records(self) -> SourceRecords:
        return {entry.source_id: entry.record for entry in self._source_entries}

    def _find_restorable_edits(self) -> np.ndarray:
        """Return `find_removed_edits`, without the rows that ever had a forgotten id or audio."""
        mask = find_removed_edits(self._log)
        if mask.any():
            log = self._log.filter(mask)
            cells = log.select(["speaker", "key", "digest"]).to_pandas().fillna("")
            is_forgotten = tombstones.find_forgotten_rows(self.directory.parent, cells)
            row_codes = factorize_columns(log["source"], log["id"])
            mask[mask.copy()] = ~np.isin(row_codes, row_codes[is_forgotten])
        return mask

    def _clear_superseded_cells(self, removed_mask: np.ndarray) -> tuple[pa.Table, np.ndarray]:
        """Return the log with superseded cells set to null, and which log rows still have a cell.

        A cell is kept if it is the latest, with or without the changes from label tables, in the
        whole log or in its rows `removed_mask`.
        """
        log = self._log
        is_listing = pc.equal(log["_by"], "source").to_numpy()
        views = [(np.arange(len(log)), find_latest_cells(log, list(self.sources)))]
        for mask in (is_listing, removed_mask, removed_mask & is_listing):
            latest_cells = find_latest_cells(log.filter(mask), list(self.sources))
            views.append((np.flatnonzero(mask), latest_cells))
        has_cells = np.zeros(len(log), bool)
        for column_index, name in enumerate(log.column_names):
            if name in _METADATA_TYPES:
                continue
            keep_mask = np.zeros(len(log), bool)
            for log_indices, latest_cells in views:
                indices = latest_cells[name]
                keep_mask[log_indices[indices[indices >= 0]]] = True
            log = log.set_column(column_index, name, pc.if_else(keep_mask, log[name], None))
            has_cells |= keep_mask
        return log, has_cells

    def _compact_source_entries(self) -> list[SourceEntry]:
        """Keep each source's first entry, which sets its rank, and its last, for the record."""
        entries = []
        for source_id, record in self._get_latest_records().items():
            orders = [entry.order for entry in self._source_entries if entry.source_id == source_id]
            for order in sorted({orders[0], orders[-1]}):
                entries.append(SourceEntry(order, source_id, record))
        return entries


def write_delta(
    store: Path,
    *,
    listed: pd.DataFrame | None = None,
    labelled: pd.DataFrame | None = None,
    removed: pd.DataFrame | None = None,
    sources: SourceRecords | None = None,
) -> Path:
    """Publish changes atomically. Each frame has `source`, `id` and the cells that it sets.

    `listed` comes from a source and `labelled` from a label table. `removed` is applied first.
    """
    directory = store / "catalog"
    # A Lamport clock: the delta follows all that this writer can see, and a token breaks ties.
    numbers = map(deltas.parse_sequence_number, storage.list_published(directory).present)
    order = deltas.make_delta_stem(max(numbers, default=0) + 1)
    tables = [pa.schema(_METADATA_TYPES).empty_table()]
    changes = [(removed, "source"), (listed, "source"), (labelled, "table")]
    for rank, (frame, author) in enumerate(changes):
        if frame is None or not len(frame):
            continue
        cells = frame.dropna(axis=1, how="all").assign(
            _order=f"{order}-{rank}", _by=author, _deleted=frame is removed
        )
        columns = {name: pa.array(cells[name], _LOG_TYPES.get(name, TEXT_TYPE)) for name in cells}
        tables.append(pa.table(columns))
    source_entries = [SourceEntry(order, *item) for item in (sources or {}).items()]
    table = pa.concat_tables(tables, promote_options="default")
    path = deltas.publish_delta(directory, order, table, source_entries)
    _merge_small_deltas(store)
    return path


def make_unique_name(name: str, used_names: set[str], separator: str) -> str:
    """Return `name`, with a numeric suffix from 2 if it is in `used_names`."""
    number = 1
    candidate = name
    while candidate in used_names:
        number += 1
        candidate = f"{name}{separator}{number}"
    return candidate


def validate_no_lost_deltas(lost_paths: Sequence[Path]) -> None:
    if lost_paths:
        raise deltas.make_delta_error(lost_paths[0], "missing")


def _read_all_deltas(directory: Path) -> tuple[list[Path], DeltaContents]:
    """Read the catalog, and start again if a concurrent merge deletes one of its deltas."""
    while True:
        paths, lost_paths = storage.list_published(directory)
        validate_no_lost_deltas(lost_paths)
        try:
            return paths, deltas.read_deltas(paths, _LOG_SCHEMA)
        except FileNotFoundError:
            if storage.list_published(directory).present == paths:
                raise


def _merge_small_deltas(store: Path) -> None:
    """Rows keep their `_order`, so the merged delta reads exactly as its inputs did."""
    try:
        paths = storage.list_published(store / "catalog").present
        small_paths = [
            path
            for path in paths
            if storage.is_committed(path) and storage.compute_size(path) < _SMALL_DELTA_BYTES
        ]
        if len(small_paths) < _MIN_DELTAS_TO_MERGE:
            return
        contents = deltas.read_deltas(small_paths, _LOG_SCHEMA)
        # A merge would hide a gap. Large deltas may cover it, and are read only in that case.
        may_have_gaps = deltas.find_sequence_gaps(paths, contents.last_merged_number)
        if may_have_gaps and Catalog(store).sequence_gaps:
            return
    except FileNotFoundError:
        return  # another writer merged them first
    deltas.replace_deltas(small_paths, contents.log, contents.source_entries)
