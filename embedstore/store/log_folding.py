"""Fold the catalog's log into rows, in which the latest value of each cell wins."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT_TYPE = pa.large_string()


def find_latest_cells(log: pa.Table, source_ids: list[str]) -> dict[str, np.ndarray]:
    """Return, for each column, the log index of each live row's value, or -1 if it has none.

    Rows are sorted by their source's index in `source_ids`, and then by `position`.
    """
    row_codes = factorize_columns(log["source"], log["id"])
    find_last_indices = partial(_find_last_indices, row_codes)
    last_deletions = find_last_indices(log["_deleted"].to_numpy().astype(bool))
    current_mask = np.arange(len(log)) > last_deletions[row_codes]
    last_writes = find_last_indices(current_mask)
    latest_cells = {}
    for name, column in zip(log.column_names, log.columns, strict=True):
        if name.startswith("_"):
            continue
        if column.null_count:
            latest_cells[name] = find_last_indices(current_mask & column.is_valid().to_numpy())
        else:
            latest_cells[name] = last_writes

    # A row exists once it has audio, so a label written after a deletion does not restore it.
    live_rows = np.flatnonzero((latest_cells["key"] >= 0) & (latest_cells["entry"] >= 0))
    sources = log["source"].take(latest_cells["source"][live_rows])
    source_ranks = pc.index_in(sources, pa.array(source_ids, TEXT_TYPE))
    positions = log["position"].take(latest_cells["position"][live_rows])
    live_rows = live_rows[np.lexsort((positions.to_numpy(), source_ranks.to_numpy()))]
    return {name: log_indices[live_rows] for name, log_indices in latest_cells.items()}


def find_removed_edits(log: pa.Table) -> np.ndarray:
    """Return a mask of the log rows of each removed row that a label table had edited.

    It covers the last period in which that row was live, and the deletion that ended it.
    """
    is_deletion = log["_deleted"].to_numpy().astype(bool)
    if not is_deletion.any():
        return is_deletion
    row_codes = factorize_columns(log["source"], log["id"])

    def find_last_indices(mask: np.ndarray) -> np.ndarray:
        return _find_last_indices(row_codes, mask)[row_codes]

    indices = np.arange(len(log))
    last_listings = find_last_indices(log["key"].is_valid().to_numpy())
    is_removed = (last_listings >= 0) & (find_last_indices(is_deletion) > last_listings)
    mask = is_removed & (indices > find_last_indices(is_deletion & (indices < last_listings)))
    return mask & (find_last_indices(mask & pc.equal(log["_by"], "table").to_numpy()) >= 0)


def build_rows(log: pa.Table, latest_cells: Mapping[str, np.ndarray]) -> pd.DataFrame:
    columns = {name: take_cells(log[name], indices) for name, indices in latest_cells.items()}
    return pa.table(columns).to_pandas()


def take_cells(column: pa.ChunkedArray, log_indices: np.ndarray) -> pa.ChunkedArray:
    """Return `column[log_indices]`. An index of -1 gives null, or an empty string in text."""
    if not np.array_equal(log_indices, np.arange(len(column))):
        column = column.take(pa.array(log_indices, mask=log_indices < 0))
    return column.fill_null("") if column.type == TEXT_TYPE else column


def factorize_columns(*columns: pa.ChunkedArray) -> np.ndarray:
    """Number the distinct combinations of values, in order of first appearance."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        codes = pd.factorize(codes * len(encoded.dictionary) + encoded.indices.to_numpy())[0]
    return codes


def is_folded(log: pa.Table) -> bool:
    """Return whether each log row is a segment's complete and only row, as after one `extract`."""
    return not (log["entry"].null_count or log["key"].null_count or log["position"].null_count)


def _find_last_indices(row_codes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return, for each row code, the last log index in `mask`, or -1 if it has none."""
    last_indices = np.full(row_codes.max(initial=-1) + 1, -1)
    np.maximum.at(last_indices, row_codes[mask], np.flatnonzero(mask))
    return last_indices
