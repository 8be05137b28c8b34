"""Check the join of a label table: its repeated keys, shared keys and unmatched keys."""

import pandas as pd

from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.audio_directory import COMPOUND_SPEAKER_PATTERN, SPEAKER_PART_SEPARATOR
from embedstore.corpora.join_keys import (
    NON_LABEL_KEY_COLUMNS,
    JoinKey,
    KeyValues,
    concatenate_columns,
)
from embedstore.corpora.label_spelling import fold_numeric_ids
from embedstore.demographics import get_demographic_variable
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.tables import TextTable
from embedstore.text import is_in


def merge_duplicate_rows(
    table: TextTable,
    cells: pd.DataFrame,
    table_keys: pd.Series,
    display_keys: pd.Series,
    key_description: str,
    notes: MessageLog,
) -> pd.DataFrame:
    """Return one row of `cells` per key. Raises SourceError if two non-blank cells conflict."""
    is_repeated = table_keys.duplicated()
    if not is_repeated.any():
        return cells.set_axis(table_keys)
    cells = cells.mask(cells == "")
    cells_by_key = cells.groupby(table_keys, sort=False).first()
    first_cells = cells_by_key.reindex(table_keys).set_axis(cells.index)
    conflict_mask = cells.notna() & (cells != first_cells)
    if conflict_mask.any(axis=None):
        row_number = conflict_mask.any(axis=1).idxmax()
        column = conflict_mask.loc[row_number].idxmax()
        values = cells[column]
        first_row_number = values[table_keys == table_keys[row_number]].first_valid_index()
        raise SourceError(
            f"{table.source_path}: {key_description} {display_keys[row_number]!r} has "
            f"{column.removeprefix(LABEL_PREFIX)} {values[first_row_number]!r} in row "
            f"{first_row_number} and {values[row_number]!r} in row {row_number}. If the rows are "
            "about different visits, name the columns to match, as in "
            f"{format_option('on', 'speaker,visit')}. If they are about two people, give each "
            f"their own id, as {format_option('pattern', COMPOUND_SPEAKER_PATTERN)} does for "
            "`extract`."
        )
    notes.info(
        f"{table.file_name}: merging {format_count(int(is_repeated.sum()), 'row')} into an earlier "
        f"one with the same {key_description} and no conflicting value, such as row "
        f"{is_repeated.idxmax()}."
    )
    return cells_by_key.fillna("")


def validate_one_speaker_per_row(
    table: TextTable, segments: pd.DataFrame, keys: list[JoinKey], key_values: KeyValues
) -> None:
    """Raise SourceError if a row that describes one person matches several speakers.

    A row describes one person if it has an age or a sex, or if its key is the part of a compound
    speaker id that distinguishes most people.
    """
    if any(key.segment_field in NON_LABEL_KEY_COLUMNS for key in keys):
        return
    pairs = pd.DataFrame({"key": key_values.segment_values, "speaker": segments["speaker"]})
    pairs = pairs[pairs["speaker"] != ""].drop_duplicates()
    speaker_counts = pairs["key"].value_counts()
    is_shared = is_in(key_values.table_values, speaker_counts.index[speaker_counts > 1])
    if not is_shared.any():
        return
    key_columns = [key.table_column for key in keys]
    has_demographics = any(map(get_demographic_variable, table.cells.columns.drop(key_columns)))
    is_id = len(speaker_counts) > speaker_counts.max() and any(
        _is_speaker_part(segments.loc[pairs.index], key) for key in keys
    )
    if has_demographics or is_id:
        row_number = is_shared.idxmax()
        speakers = pairs["speaker"][pairs["key"] == key_values.table_values[row_number]]
        raise SourceError(
            f"{table.source_path}, row {row_number}: {key_columns[0]} "
            f"{table[key_columns[0]][row_number]!r} matches the speakers "
            f"{format_values(speakers)}. Add a column that distinguishes them to "
            f"{format_option('on')}, or select the table's segments with the "
            f"{format_option('where')} of `label`. If a row describes all the speakers that it "
            f"matches, pass {format_option('same_speakers', True)}."
        )


def report_unmatched_keys(
    table: TextTable,
    segments: pd.DataFrame,
    keys: list[JoinKey],
    key_values: KeyValues,
    display_keys: pd.Series,
    key_description: str,
    notes: MessageLog,
) -> None:
    """Warn about keys that only one side has. Raises SourceError if no key matches."""
    table_keys, segment_keys = key_values
    matched_mask = is_in(table_keys, segment_keys)
    table_only_keys = display_keys[~matched_mask].unique()
    has_key_mask = segments[keys[0].segment_column] != ""
    unmatched_segments = segments[~is_in(segment_keys, table_keys) & has_key_mask]
    unmatched_columns = [unmatched_segments[key.segment_column] for key in keys]
    segment_only_keys = concatenate_columns(unmatched_columns, " ").unique()
    if not matched_mask.any():
        hint = f"no {key_description}; supply it with {format_option('pattern')}, or join by path"
        raise SourceError(
            f"No {key_description} in {table.source_path} matches. It has "
            f"{format_values(table_only_keys, 3)}; the segments have "
            f"{format_values(segment_only_keys, 3) or hint}."
            f"{_suggest_key(table, segments, keys)}"
        )
    noun = keys[-1].segment_field
    if len(table_only_keys):
        notes.warn(
            f"{table.file_name}: {format_count(len(table_only_keys), noun)} without audio: "
            f"{format_values(table_only_keys)}."
        )
    if len(segment_only_keys):
        notes.warn(
            f"{table.file_name} has no row for {format_count(len(segment_only_keys), noun)}: "
            f"{format_values(segment_only_keys)}."
        )


def _suggest_key(table: TextTable, segments: pd.DataFrame, keys: list[JoinKey]) -> str:
    """Return a sentence that names the label with most of the table's ids, or "" if none has."""
    key = keys[0]
    table_ids = fold_numeric_ids(table[key.table_column])
    for column in segments if key.segment_field == "speaker" else ():
        name = column.removeprefix(LABEL_PREFIX)
        if name == column or not _is_speaker_part(segments, JoinKey(name, name)):
            continue
        if is_in(table_ids, fold_numeric_ids(segments[column])).mean() > 0.5:
            on = ",".join(map(str, [JoinKey(name, key.table_column), *keys[1:]]))
            return f" To match them with the label {name}, pass {format_option('on', on)}."
    return ""


def _is_speaker_part(segments: pd.DataFrame, key: JoinKey) -> bool:
    return all(
        speaker != value and value in speaker and SPEAKER_PART_SEPARATOR in speaker
        for speaker, value in zip(segments["speaker"], segments[key.segment_column], strict=True)
    )
