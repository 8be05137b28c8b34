"""Pair a source's segments with its rows in the catalog."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas import DataFrame, Series

from embedstore.columns import is_annotation_column
from embedstore.corpora.listing import SourceListing
from embedstore.text import is_in


class RowMatch(NamedTuple):
    """A source's segments, paired with its stored rows as they were last listed."""

    rows: DataFrame
    stored_rows: DataFrame
    matched_rows: DataFrame  # aligned with `rows`, and null where `is_new`
    unmatched_rows: DataFrame  # the stored rows that are no longer listed
    is_new: np.ndarray


def list_annotation_columns(rows: DataFrame) -> list[str]:
    """Return the speaker and label columns of `rows`."""
    return [column for column in rows if is_annotation_column(column)]


def match_rows(rows: DataFrame, stored_rows: DataFrame, listing: SourceListing) -> RowMatch:
    """Match by entry, and then by key, so that a renamed file keeps its id."""
    indices = pd.Index(stored_rows["entry"]).get_indexer(rows["entry"])
    candidates = stored_rows[~stored_rows.index.isin(indices)]
    was_read = is_in(candidates["name"], rows["name"])
    candidates = candidates[was_read | ~is_in(candidates["name"], listing.segments["name"])]
    is_unmatched = indices < 0
    if len(candidates) and is_unmatched.any():
        candidate_keys = _build_occurrence_index(candidates["key"])
        key_matches = candidate_keys.get_indexer(_build_occurrence_index(rows["key"][is_unmatched]))
        indices[is_unmatched] = np.where(key_matches < 0, -1, candidates.index[key_matches])
    return RowMatch(
        rows=rows,
        stored_rows=stored_rows,
        matched_rows=stored_rows.reindex(indices).set_axis(rows.index),
        unmatched_rows=stored_rows[~stored_rows.index.isin(indices)],
        is_new=indices < 0,
    )


def _build_occurrence_index(keys: Series) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([keys, keys.groupby(keys).cumcount()])
