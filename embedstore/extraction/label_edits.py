"""Keep the edits of label tables when a source's rows change, are recut, or leave and return."""

from typing import NamedTuple

import pandas as pd
from pandas import DataFrame, Series

from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.listing import CUT_COLUMN, SourceListing
from embedstore.extraction.row_matching import RowMatch, list_annotation_columns, match_rows
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.store.catalog import Catalog
from embedstore.text import is_in

_MAX_EXAMPLE_COUNT = 10


class ReturningRows(NamedTuple):
    """The new rows that the source had listed before. Both fields have the index of those rows."""

    ids: Series
    edits: DataFrame  # the label edits that still apply, with null for no edit


def find_returning_rows(
    match: RowMatch, removed: Catalog, listing: SourceListing, notes: MessageLog
) -> ReturningRows:
    """Match the new rows with `removed`. An edit returns unless the source has changed its cell."""
    removed_rows = removed.get_rows(exclude_label_edits=True)
    if removed_rows.empty or not match.is_new.any():
        return ReturningRows(Series(dtype="str"), DataFrame())
    removed_rows = removed_rows.drop_duplicates("entry", keep="last", ignore_index=True)
    removed_match = match_rows(match.rows[match.is_new], removed_rows, listing)
    old_rows = removed_match.matched_rows[~removed_match.is_new]
    columns = list_annotation_columns(old_rows)
    old_cells = old_rows[columns]
    new_cells = match.rows.loc[old_rows.index].reindex(columns=columns, fill_value="")
    edited_rows = removed.get_rows().set_index("id").reindex(old_rows["id"])
    edited_cells = edited_rows[columns].set_axis(old_rows.index)

    is_edited = edited_cells != old_cells
    is_unchanged = new_cells == old_cells
    # The edits of a row that now has another speaker described the previous one.
    is_same_speaker = is_unchanged["speaker"] | (new_cells["speaker"] == edited_cells["speaker"])
    is_unchanged.loc[~is_same_speaker] = False
    is_superseded = is_edited & ~is_unchanged & (new_cells != edited_cells)
    for mask, report, outcome in (
        (is_edited & is_unchanged, notes.info, "Restoring"),
        (is_superseded, notes.warn, "The source has changed, so it replaces"),
    ):
        if mask.any(axis=None):
            names = mask.columns[mask.any()].str.removeprefix(LABEL_PREFIX)
            segment_count = format_count(int(mask.any(axis=1).sum()), "returning segment")
            report(f"{outcome} the {format_values(names)} that a label table gave {segment_count}.")
    return ReturningRows(old_rows["id"], edited_cells.where(is_edited & is_unchanged))


def report_replaced_labels(
    old_values: Series, new_values: Series, speakers: Series, name: str, notes: MessageLog
) -> int:
    """Warn about the `old_values` of the label `name` that a table replaces, and count them.

    `new_values` is null where the table changes nothing.
    """
    changes = DataFrame({"speaker": speakers, "old": old_values, "new": new_values})
    changes = changes[new_values.notna() & (old_values != "") & (old_values != new_values)]
    if len(changes):
        distinct_changes = changes.drop_duplicates()
        examples = [
            f"{old_value!r} by {new_value!r}" + (f" ({speaker})" if speaker else "")
            for speaker, old_value, new_value in distinct_changes[:_MAX_EXAMPLE_COUNT].to_numpy()
        ]
        if omitted_count := len(distinct_changes) - len(examples):
            examples.append(f"and {omitted_count:,} more")
        notes.warn(
            f"Replacing the {name} of {format_count(len(changes), 'segment')}: "
            f"{', '.join(examples)}."
        )
    return len(changes)


def diff_label_cells(
    label_cells: DataFrame,
    listed_cells: DataFrame,
    listing_updates: dict[str, Series],
    match: RowMatch,
    ids: Series,
    current_rows: DataFrame,
    restored_edits: DataFrame,
    notes: MessageLog,
) -> dict[str, Series]:
    """Return the label edits that apply on top of `listing_updates`, with null for no edit.

    `current_rows` are the source's stored rows with their label edits, indexed by id.
    """
    index = match.rows.index
    empty_values = Series("", index, "str")
    current_cells = current_rows.reindex(ids).set_axis(index)
    speaker_changed = listing_updates.get("speaker", Series(None, index)).notna() & ~match.is_new
    speaker_changed &= current_cells["speaker"].fillna("") != ""
    inherited_labels = _find_inherited_labels(match, current_rows, notes)
    updates = {}
    for column in dict.fromkeys([*label_cells, *list_annotation_columns(current_cells)]):
        unedited = current_cells.get(column, empty_values).fillna("")
        if column in listing_updates:
            unedited = listing_updates[column].fillna(unedited)
        edited = unedited
        if column in inherited_labels:
            edited = inherited_labels[column].reindex(index).fillna(edited)
        if column in restored_edits:
            # A label of the rows that these replace is more recent than a restored one.
            inherited = inherited_labels.get(column, empty_values).reindex(index).fillna("")
            edited = restored_edits[column].reindex(index).where(inherited == "").fillna(edited)
        if column != "speaker" and speaker_changed.any():
            # Earlier label edits described the previous speaker, so the source's values return.
            source_values = listed_cells.get(column, match.matched_rows.get(column, empty_values))
            edited = edited.mask(speaker_changed, source_values.fillna(""))
        if column in label_cells:
            table_values = label_cells[column].mask(label_cells[column] == "")
            name = column.removeprefix(LABEL_PREFIX)
            report_replaced_labels(edited, table_values, match.rows["speaker"], name, notes)
            edited = table_values.fillna(edited)
        updates[column] = edited.mask(edited == unedited)
        if cleared_count := int(((updates[column] == "") & speaker_changed).sum()):
            notes.warn(
                f"{format_count(cleared_count, 'segment')} changed speaker, and lost the "
                f"{column.removeprefix(LABEL_PREFIX)} that a label table gave them."
            )
    return updates


def _find_inherited_labels(
    match: RowMatch, current_rows: DataFrame, notes: MessageLog
) -> dict[str, Series]:
    """For the new rows of a recut recording, return the label edits that all its old rows share."""
    new_rows = match.rows[match.is_new]
    if new_rows.empty or match.stored_rows.empty:
        return {}
    recut_names = match.unmatched_rows["name"]
    if CUT_COLUMN in new_rows:
        recut_names = pd.concat([recut_names, new_rows["name"][new_rows[CUT_COLUMN] == "whole"]])
    new_rows = new_rows[is_in(new_rows["name"], recut_names)]
    if new_rows.empty:
        return {}
    old_rows = match.stored_rows[is_in(match.stored_rows["name"], recut_names)]
    edited_rows = current_rows.reindex(old_rows["id"]).set_axis(old_rows.index)
    inherited_labels = {}
    for column in list_annotation_columns(edited_rows):
        group_columns = list(dict.fromkeys(["name", "speaker", column]))
        old_groups = old_rows.reindex(columns=group_columns, fill_value="")
        new_groups = pd.MultiIndex.from_frame(
            new_rows.reindex(columns=group_columns, fill_value="")
        )
        grouped_values = edited_rows[column].groupby([old_groups[name] for name in group_columns])
        shared_values = grouped_values.first().where(grouped_values.nunique() == 1)
        inherited_labels[column] = shared_values.reindex(new_groups).set_axis(new_rows.index)
        if lost_count := int(new_groups.isin(shared_values.index[shared_values.isna()]).sum()):
            notes.warn(
                f"{format_count(lost_count, 'new segment')} did not inherit the "
                f"{column.removeprefix(LABEL_PREFIX)} that a label table gave, since it differed "
                "within their recordings. Label them again."
            )
    return inherited_labels
