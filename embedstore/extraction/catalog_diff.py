"""Compute the cells and rows that differ between a source and its rows in the catalog."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pandas import DataFrame, Series

from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.listing import SkippedInput, SourceListing
from embedstore.errors import SourceError
from embedstore.extraction import label_edits
from embedstore.extraction.row_matching import RowMatch, list_annotation_columns, match_rows
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.store.catalog import (
    COLUMN_TYPES,
    SEGMENT_IDENTITY_COLUMNS,
    Catalog,
    make_unique_name,
)
from embedstore.text import is_in

# `speaker` is compared with the labels, and the others are known only after decoding.
_LOCATION_COLUMNS = [
    name for name in COLUMN_TYPES if name not in ("speaker", "start", "end", "samples")
]
_MAX_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class CatalogDiff:
    """The changes to write. Every table has `source` and `id` columns."""

    # These two have a row for each segment, with null in each unchanged cell.
    listing_updates: DataFrame  # cells that come from the source
    label_updates: DataFrame  # cells that come from label tables
    removed_rows: DataFrame
    path_updates: DataFrame  # rows of other sources whose files moved with this one
    is_new: np.ndarray


class StoredCatalogRows(NamedTuple):
    """Views of the catalog rows that are related to a source."""

    as_listed: DataFrame  # without the edits of label tables
    current: DataFrame
    removed: Catalog  # the source's removed rows that label tables had edited

    @classmethod
    def from_catalog(cls, catalog: Catalog, source_id: str, current: DataFrame) -> Self:
        """`current` is `catalog.get_rows()`, which the caller already has."""
        removed = catalog.select_source(source_id).select_removed_edits()
        return cls(catalog.get_rows(exclude_label_edits=True), current, removed)


class SourceScan(NamedTuple):
    """What one pass read of a source, which decides the rows that may be removed."""

    listing: SourceListing
    skipped: list[SkippedInput]
    prune: bool
    is_shard: bool
    no_speech_paths: frozenset[str]


def diff_catalog_rows(
    source_id: str,
    rows: DataFrame,
    label_cells: DataFrame,
    stored: StoredCatalogRows,
    scan: SourceScan,
    notes: MessageLog,
) -> CatalogDiff:
    """Compare the segments `rows`, and their `label_cells` from a label table, with `stored`.

    A cell is written only if the source has changed it since it was last listed. A label that was
    corrected from a table therefore survives a second extraction of an unchanged source.
    """
    stored_rows = stored.as_listed[stored.as_listed["source"] == source_id].reset_index(drop=True)
    stored_ids = stored_rows["id"]
    if scan.is_shard:
        stored_rows = _select_shard_rows(stored_rows, rows, scan.listing, notes)
    match = match_rows(rows, stored_rows, scan.listing)
    returning = label_edits.find_returning_rows(match, stored.removed, scan.listing, notes)
    ids = _assign_ids(match, stored_ids, returning.ids)

    is_this_source = stored.current["source"] == source_id
    current_rows = stored.current[is_this_source].set_index("id")
    other_rows = stored.current[~is_this_source]
    listed_cells = _select_listed_cells(match, scan.listing)
    listing_updates = _diff_listed_cells(listed_cells, match, notes)
    label_updates = label_edits.diff_label_cells(
        label_cells, listed_cells, listing_updates, match, ids, current_rows, returning.edits, notes
    )
    _warn_label_conflicts(rows, listing_updates, other_rows, notes)
    address = {"source": source_id, "id": ids}
    return CatalogDiff(
        listing_updates=DataFrame(listing_updates | address),
        label_updates=DataFrame(label_updates | address),
        removed_rows=_find_removed_rows(match, scan, notes)[["source", "id"]],
        path_updates=_find_path_updates(match, other_rows),
        is_new=match.is_new,
    )


def _select_shard_rows(
    stored_rows: DataFrame, rows: DataFrame, listing: SourceListing, notes: MessageLog
) -> DataFrame:
    """Keep the stored rows of this shard's recordings. Other shards update the rest."""
    if not is_in(stored_rows["name"], listing.segments["name"]).all():
        notes.warn(
            f"The source no longer has some stored rows. Run once without {format_option('shard')}."
        )
    return stored_rows[is_in(stored_rows["name"], rows["name"])].reset_index(drop=True)


def _assign_ids(match: RowMatch, stored_ids: Series, returning_ids: Series) -> Series:
    """A new row's id is its entry, with a suffix if a renamed file still has that id."""
    entries = match.rows["entry"]
    ids = match.matched_rows["id"].fillna(returning_ids)
    needs_id = ids.isna()
    ids = ids.fillna(entries)
    stored_ids = pd.concat([stored_ids, returning_ids])
    conflict_indices = ids.index[needs_id & is_in(ids, stored_ids)]
    if len(conflict_indices):
        used_ids = {*stored_ids.tolist(), *entries.tolist()}
        for index in conflict_indices:
            ids[index] = make_unique_name(ids[index], used_ids, "~")
    return ids


def _select_listed_cells(match: RowMatch, listing: SourceListing) -> DataFrame:
    """Return the columns that the source determines. An empty cell clears the stored one."""
    columns = list_annotation_columns(match.rows)
    if listing.is_exhaustive:
        columns = list(dict.fromkeys([*columns, *list_annotation_columns(match.stored_rows)]))
    elif (match.rows["speaker"] == "").all():
        columns.remove("speaker")  # omitting `pattern` does not clear the speakers
    return match.rows.reindex(columns=[*_LOCATION_COLUMNS, *columns], fill_value="")


def _diff_listed_cells(
    listed_cells: DataFrame, match: RowMatch, notes: MessageLog
) -> dict[str, Series]:
    """Return each column of `listed_cells`, with null where it equals the stored cell."""
    previous_cells = match.matched_rows
    updates = {}
    for column, values in listed_cells.items():
        if values.dtype.kind == "i":
            updates[column] = values.astype("Int64").mask(values == previous_cells[column])
        else:
            previous_values = previous_cells[column].fillna("") if column in previous_cells else ""
            updates[column] = values.astype("str").mask(values == previous_values)
    for column in list_annotation_columns(listed_cells):
        if changed_count := int((updates[column].notna() & ~match.is_new).sum()):
            label = column.removeprefix(LABEL_PREFIX)
            notes.info(f"Updating {label} of {format_count(changed_count, 'segment')}.")
    return updates


def _find_removed_rows(match: RowMatch, scan: SourceScan, notes: MessageLog) -> DataFrame:
    """Return the unmatched stored rows to remove. Raises SourceError if the source is unrelated."""
    unmatched_rows = match.unmatched_rows
    if unmatched_rows.empty:
        return unmatched_rows
    rows = match.rows
    listed_names = scan.listing.segments["name"]
    # A recording that is unreadable in this pass keeps its stored segments.
    is_unread = is_in(unmatched_rows["name"], listed_names)
    is_unread |= unmatched_rows["path"].isin([item.path for item in scan.skipped])
    is_recut = is_in(unmatched_rows["name"], rows["name"])
    is_recut |= is_in(unmatched_rows["digest"], rows["digest"])
    is_recut |= unmatched_rows["path"].isin(scan.no_speech_paths)
    is_removed = is_recut | (~is_unread & (scan.listing.is_exhaustive or scan.prune))
    removed_rows = unmatched_rows[is_removed]
    absent_rows = unmatched_rows[~is_removed & ~is_unread]
    if len(removed_rows):
        if not scan.prune:
            _validate_source_overlap(match, listed_names)
        notes.warn(
            f"Removing {format_count(len(removed_rows), 'segment')} that the source no longer has, "
            f"such as {_format_examples(removed_rows)}. Listing them again encodes nothing."
        )
    if len(absent_rows):
        notes.warn(
            f"Keeping {format_count(len(absent_rows), 'segment')} whose files were not found this "
            f"time, such as {_format_examples(absent_rows)}. {format_option('prune', True)} "
            "removes them."
        )
    return removed_rows


def _validate_source_overlap(match: RowMatch, listed_names: Series) -> None:
    stored_rows = match.stored_rows
    has_same_name = is_in(stored_rows["name"], listed_names).any()
    if not (has_same_name or is_in(stored_rows["digest"], match.rows["digest"]).any()):
        raise SourceError(
            f"The store has {format_count(len(stored_rows), 'segment')} from this source, and it "
            f"now lists none of their recordings. Pass {format_option('name', 'NEW')} to keep "
            f"both, or {format_option('prune', True)} to replace them."
        )


def _format_examples(rows: DataFrame) -> str:
    return format_values(rows["entry"][:_MAX_EXAMPLE_COUNT])


def _find_path_updates(match: RowMatch, other_rows: DataFrame) -> DataFrame:
    """Return the new `path` of each row of `other_rows` whose file has moved with this source."""
    rows = match.rows
    previous_rows = match.matched_rows
    moves = DataFrame(
        {"path": previous_rows["path"], "digest": rows["digest"], "new_path": rows["path"]}
    )
    is_same_member = previous_rows["member"] == rows["member"]
    moves = moves[~match.is_new & (moves["path"] != moves["new_path"]) & is_same_member]
    moved_rows = other_rows.merge(moves.drop_duplicates(["path", "digest"]), on=["path", "digest"])
    return moved_rows[["source", "id"]].assign(path=moved_rows["new_path"])


def _warn_label_conflicts(
    rows: DataFrame, listing_updates: dict[str, Series], other_rows: DataFrame, notes: MessageLog
) -> None:
    """Warn where this source overrides another source's label for the same segment."""
    columns = [
        column for column in list_annotation_columns(other_rows) if column in listing_updates
    ]
    if other_rows.empty or not columns:
        return
    join_columns = SEGMENT_IDENTITY_COLUMNS
    updates = rows[join_columns].assign(**{column: listing_updates[column] for column in columns})
    pairs = updates.merge(
        other_rows[join_columns + columns], on=join_columns, suffixes=("", " before")
    )
    for column in columns:
        other_values = pairs[f"{column} before"]
        differs = pairs[column].notna() & (other_values != "") & (pairs[column] != other_values)
        if differs.any():
            notes.warn(
                f"Another source gives {format_count(int(differs.sum()), 'segment')} a different "
                f"{column.removeprefix(LABEL_PREFIX)}, such as {pairs['path'][differs].iloc[0]}. "
                "This source takes precedence."
            )
