"""Write a source's catalog changes, each row as soon as its vectors are on disk."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.audio.spans import parse_spans
from embedstore.extraction.planning import CatalogPlan
from embedstore.extraction.source_segments import SourceSegments
from embedstore.store.catalog import Catalog, write_delta


class CatalogWriter:
    """Writes a CatalogPlan as a series of deltas. The first one includes the removals."""

    def __init__(self, store: Path, listed: SourceSegments, plan: CatalogPlan) -> None:
        self._store = store
        self._source_id = listed.identity.source_id
        self._source_row_count = listed.source_row_count
        self._spans = listed.segments.rows["spans"]
        self._keys = pd.Index(listed.segments.rows["key"])
        self._diff = plan.diff
        self._record = plan.record.copy()
        self._stored_record = listed.identity.previous_record
        self._is_first_delta = True
        self.delta_paths: list[Path] = []
        # The rows with new audio, which wait for its vectors. Other rows can be written at once.
        self.pending_mask = plan.diff.listing_updates["key"].notna().to_numpy().copy()

    def write_ready_rows(self, is_stored: np.ndarray, sample_counts: np.ndarray) -> None:
        """Write the rows that are not pending, and those whose vectors are already stored."""
        row_indices = np.flatnonzero(is_stored | ~self.pending_mask)
        if len(row_indices):
            is_finished = len(row_indices) == len(is_stored) and not self._source_row_count
            self._write_rows(row_indices, sample_counts[row_indices], is_finished)

    def commit_encoded_rows(self, sample_counts_by_key: Mapping[str, int]) -> None:
        """Write the pending rows with these keys, whose vectors are now on disk."""
        row_indices = np.sort(self._keys.get_indexer_for(list(sample_counts_by_key)))
        row_indices = row_indices[self.pending_mask[row_indices]]
        sample_counts = [sample_counts_by_key[key] for key in self._keys[row_indices].tolist()]
        self._write_rows(row_indices, np.array(sample_counts, np.int64), is_finished=False)

    def set_speech_fraction(self, fraction: float | None) -> None:
        self._record["speech_share"] = fraction

    def finalize_source(self) -> None:
        """Write the source's final record. With shards, it is finished once all rows are there."""
        if self._stored_record is None:
            return  # no row was ever written, so the source is not added
        is_finished = True
        if self._source_row_count:
            stored_rows = Catalog(self._store).select_source(self._source_id).get_rows()
            is_finished = len(stored_rows) >= self._source_row_count
        self._write_rows(np.empty(0, int), np.empty(0, np.int64), is_finished)

    def _write_rows(
        self, row_indices: np.ndarray, sample_counts: np.ndarray, is_finished: bool
    ) -> None:
        diff = self._diff
        extents = _compute_extents(self._spans.iloc[row_indices], sample_counts)
        new_extents = extents[self.pending_mask[row_indices]]
        listed = _drop_unchanged_rows(
            pd.concat([diff.listing_updates.iloc[row_indices], new_extents], axis=1)
        )
        labelled = _drop_unchanged_rows(diff.label_updates.iloc[row_indices])
        removed = None
        if self._is_first_delta and len(diff.removed_rows):
            removed = diff.removed_rows
        if self._is_first_delta and len(diff.path_updates):
            listed = pd.concat([listed, diff.path_updates])
        has_rows = len(listed) > 0 or len(labelled) > 0 or removed is not None

        record = self._record.copy()
        # A finished source stays finished while only its unreadable files are retried.
        was_finished = self._stored_record is not None and self._stored_record["finished"]
        record["finished"] = is_finished or (was_finished and not has_rows)
        records = {self._source_id: record} if record != self._stored_record else None
        if has_rows or records:
            delta_path = write_delta(
                self._store, listed=listed, labelled=labelled, removed=removed, sources=records
            )
            self.delta_paths.append(delta_path)
        self._stored_record = record
        self._is_first_delta = False
        self.pending_mask[row_indices] = False


def _compute_extents(row_spans: pd.Series, sample_counts: np.ndarray) -> pd.DataFrame:
    """Return the catalog's `start`, `end` and `samples` columns, given the decoded lengths."""
    codes, distinct_spans = row_spans.factorize()
    bounds = [
        (spans[0][0], spans[-1][1] or 0, len(spans))
        for spans in map(parse_spans, distinct_spans.tolist())
    ]
    starts, last_ends, span_counts = np.array(bounds, np.int64).reshape(-1, 3)[codes].T
    ends = np.where(span_counts > 1, last_ends, starts + sample_counts)
    columns = {"start": starts, "end": ends, "samples": sample_counts}
    return pd.DataFrame(columns, row_spans.index, dtype="Int64")


def _drop_unchanged_rows(updates: pd.DataFrame) -> pd.DataFrame:
    return updates[updates.drop(columns=["source", "id"]).notna().any(axis=1)]
