"""Read a table that is to be joined to segments, and find its key columns."""

import re
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from embedstore import tables
from embedstore.corpora import join_keys, manifest, redcap
from embedstore.corpora.join_keys import NON_LABEL_KEY_COLUMNS, JoinKey
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_option
from embedstore.tables import ResolvedSource, TextTable
from embedstore.text import is_in

_COLUMN_ALIASES = manifest.COLUMN_ALIASES | {
    "speaker": (
        *manifest.COLUMN_ALIASES["speaker"],
        *("participant", "participant_id", "subject", "subject_id", "subject id"),
    )
}
# These identify the speaker only in a table that has no other key.
_FALLBACK_SPEAKER_COLUMNS = (
    *("record_id", "record id", "participant id"),
    *("patient_id", "patient id", "study_id", "study id", "subject code"),
)
# The names that pandas and R give to a saved index when they read it again.
_INDEX_COLUMN_PATTERN = re.compile(r"unnamed: ?\d+(\.\d+)?|level_0|\.\.\.1")


def read_with_default_keys(
    source: ResolvedSource, notes: MessageLog, other_key_columns: Collection[str] = ()
) -> TextTable:
    """Read a table that has a path, a speaker, or one of `other_key_columns`."""
    return tables.read_table(
        source,
        NON_LABEL_KEY_COLUMNS,
        notes,
        aliases=_COLUMN_ALIASES,
        fallback_key_columns=(
            *_FALLBACK_SPEAKER_COLUMNS,
            *redcap.STRUCTURE_COLUMNS,
            *other_key_columns,
        ),
        rename_columns=redcap.number_repeated_names,
    )


def find_default_key(table: TextTable, notes: MessageLog) -> JoinKey:
    """Return the path or the speaker as the key of `table`. Raises SourceError."""
    for column in NON_LABEL_KEY_COLUMNS:
        if column in table:
            return JoinKey(column, column)
    candidates = [name for name in _FALLBACK_SPEAKER_COLUMNS if name in table]
    names = [name for name in table.cells if not _INDEX_COLUMN_PATTERN.fullmatch(name)]
    if redcap.is_export(names) and names[0] not in redcap.STRUCTURE_COLUMNS:
        candidates.append(names[0])  # REDCap's first field is the record id, under any name.
    if not candidates:
        raise SourceError(
            f"{table.source_path} has no column called path or speaker. Name the table's key "
            f"column, as in {format_option('on', 'speaker=id')}."
        )
    notes.info(f"{table.file_name}: the column {candidates[0]!r} is read as 'speaker'.")
    return JoinKey("speaker", candidates[0])


def read_with_explicit_keys(
    source: ResolvedSource, on: str, notes: MessageLog
) -> tuple[TextTable, list[JoinKey]]:
    """Return the table and the keys of `on`, with a path or speaker key first."""
    keys = join_keys.parse_join_keys(on)
    keys.sort(key=lambda key: key.segment_field not in NON_LABEL_KEY_COLUMNS)
    table = tables.read_table(
        source,
        [keys[0].table_column],
        notes,
        aliases={key.table_column: _COLUMN_ALIASES.get(key.table_column, ()) for key in keys},
        raw_columns=[key.table_column for key in keys if key.segment_field == "path"],
        rename_columns=redcap.number_repeated_names,
    )
    for key in keys:
        if key.table_column not in table:
            raise SourceError(
                f"{table.source_path} has no column {key.table_column!r}. It has: "
                f"{', '.join(table.cells)}."
            )
    return table, keys


def drop_index_columns(table: TextTable, key_columns: list[str], notes: MessageLog) -> TextTable:
    """Return `table` without the row numbers that pandas or R saved in it."""
    names = [
        name
        for name in table.cells.columns.drop(key_columns)
        if _INDEX_COLUMN_PATTERN.fullmatch(name) and table[name].str.fullmatch(r"\d*").all()
    ]
    if names:
        notes.info(f"{table.file_name}: ignoring the row numbers in {format_values(names)}.")
    return replace(table, cells=table.cells.drop(columns=names))


def broadcast_speaker_rows(table: TextTable, key_columns: list[str]) -> TextTable:
    """Copy each speaker's row without a visit to that speaker's visits, and drop it.

    REDCap exports the fields that are collected only once, such as sex, in such a row.
    """
    speaker_column, *visit_columns = key_columns
    cells = table.cells
    speakers = table[speaker_column]
    no_visit_mask = pd.concat([table[column] == "" for column in visit_columns], axis=1).all(axis=1)
    filled_mask = cells.drop(columns=key_columns) != ""
    speaker_level_columns = filled_mask.columns[
        filled_mask[no_visit_mask].any() & ~filled_mask[~no_visit_mask].any()
    ]
    repeated_mask = speakers[no_visit_mask].duplicated(keep=False)
    broadcast_mask = (
        no_visit_mask
        & ~filled_mask.drop(columns=speaker_level_columns).any(axis=1)
        & is_in(speakers, speakers[~no_visit_mask])
        & ~repeated_mask.reindex(cells.index, fill_value=True)
    )
    values_by_speaker = cells[broadcast_mask].set_index(speaker_column)[speaker_level_columns]
    values = values_by_speaker.reindex(speakers).set_axis(cells.index)
    cells = cells.assign(**values.fillna(cells[speaker_level_columns]))
    return replace(table, cells=cells[~broadcast_mask])
