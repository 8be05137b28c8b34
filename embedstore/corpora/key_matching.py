"""Match keys that a table spells differently from the segments: numeric ids, and coded groups."""

from dataclasses import replace

import pandas as pd

from embedstore.corpora.join_keys import KeyValues
from embedstore.corpora.label_spelling import fold_numeric_ids
from embedstore.message_log import MessageLog, format_count
from embedstore.tables import TextTable
from embedstore.text import is_in

_PADDED_NUMBER_PATTERN = r"0\d+"
_MIN_ROWS_PER_CODE = 2


def match_speaker_ids(
    table: TextTable, column: str, speakers: pd.Series, notes: MessageLog
) -> TextTable:
    """Return `table` with the segments' spelling of the ids that were saved as numbers.

    `7` and `7.0` match `007` if one side has lost all of its leading zeros, and neither side has
    two such ids. Raises SourceError for any other id that matches only up to case or zeros.
    """
    table_ids = table[column].drop_duplicates()
    speakers = speakers[speakers != ""].drop_duplicates()
    is_unmatched = ~is_in(table_ids, speakers)
    if not is_unmatched.any():
        return table
    folded_ids = fold_numeric_ids(table_ids)
    folded_speakers = fold_numeric_ids(speakers)
    if not all(ids.str.fullmatch(_PADDED_NUMBER_PATTERN).any() for ids in (table_ids, speakers)):
        speaker_by_number = speakers.set_axis(folded_speakers)
        speaker_by_number = speaker_by_number[~speaker_by_number.index.duplicated(keep=False)]
        is_candidate = is_unmatched & ~folded_ids.duplicated(keep=False)
        matches = folded_ids[is_candidate].map(speaker_by_number).dropna()
        if len(matches):
            matches = matches.set_axis(table_ids[matches.index])
            notes.info(
                f"{table.file_name}: matching {format_count(len(matches), 'speaker')} by number, "
                f"such as {matches.index[0]!r} to {matches.iloc[0]!r}."
            )
            table = _replace_values(table, column, matches)
    _reject_near_matches(table, column, speakers)
    return table


def match_group_codes(
    table: TextTable, column: str, groups: pd.Series, other_keys: KeyValues, notes: MessageLog
) -> TextTable:
    """Return `table` with the segments' `groups` for the codes in `column`, such as 1 and 0.

    The rows that `other_keys` alone identify show which code is which group. The table is
    unchanged unless all of them agree.
    """
    codes = _index_unique_values(table[column], other_keys.table_values).rename("code")
    names = _index_unique_values(groups, other_keys.segment_values).rename("group")
    pair_counts = pd.concat([codes, names], axis=1, join="inner").value_counts()
    pairs = pair_counts.index.to_frame(index=False)
    is_one_to_one = pairs["code"].is_unique and pairs["group"].is_unique
    if len(pairs) < 2 or not is_one_to_one or pair_counts.min() < _MIN_ROWS_PER_CODE:
        return table
    meanings = ", ".join(f"{code!r} is {group!r}" for code, group in pair_counts.index)
    notes.info(
        f"{table.file_name}: in {column}, {meanings}, as in all "
        f"{format_count(int(pair_counts.sum()), 'row')} that the other keys identify."
    )
    return _replace_values(table, column, pairs.set_index("code")["group"])


def _index_unique_values(values: pd.Series, keys: pd.Series) -> pd.Series:
    """Return the value of each key that has exactly one."""
    pairs = pd.DataFrame({"key": keys, "value": values})[values != ""].drop_duplicates()
    return pairs.drop_duplicates("key", keep=False).set_index("key")["value"]


def _replace_values(table: TextTable, column: str, replacements: pd.Series) -> TextTable:
    values = table[column].map(replacements).fillna(table[column]).astype("str")
    return replace(table, cells=table.cells.assign(**{column: values}))


def _reject_near_matches(table: TextTable, column: str, speakers: pd.Series) -> None:
    """Raise SourceError for an id that matches a speaker only up to case or numeric format."""
    table_ids = table[column]
    unmatched_speakers = speakers[~is_in(speakers, table_ids)]
    speaker_by_folded_id = {_fold_id(speaker): speaker for speaker in unmatched_speakers}
    for table_id in table_ids[~is_in(table_ids, speakers)].unique():
        if speaker := speaker_by_folded_id.get(_fold_id(table_id)):
            table.raise_for_invalid_rows(
                table_ids == table_id,
                column,
                f"matches nobody, but the audio has {speaker!r}. Ids must match exactly; a "
                "spreadsheet drops leading zeros unless the column is text",
            )


def _fold_id(speaker_id: str) -> str:
    return speaker_id.lower().removesuffix(".0").lstrip("0")
