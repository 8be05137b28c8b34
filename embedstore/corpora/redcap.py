"""REDCap exports, raw or labelled: events, repeating instruments and checkboxes.

An export has a row for each record and event, and another for each instance of a repeating
instrument. A row fills only the fields of its own forms.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from embedstore.demographics import get_demographic_variable
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.tables import TextTable
from embedstore.text import is_in

# Each pair has the name in a raw export, and that in a labelled one.
EVENT_COLUMNS = ("redcap_event_name", "event name")
_INSTRUMENT_COLUMNS = ("redcap_repeat_instrument", "repeat instrument")
_INSTANCE_COLUMNS = ("redcap_repeat_instance", "repeat instance")
STRUCTURE_COLUMNS = (*EVENT_COLUMNS, *_INSTRUMENT_COLUMNS, *_INSTANCE_COLUMNS)

_CHECKBOX_PATTERN = re.compile(r".+___\w+|.*\(choice=.*\)( \d+)?")
_STATUS_PATTERN = re.compile(r"\w+_complete|complete\?( \d+)?")  # The last column of each form.
_CHECKBOX_CODES = {"Checked": "1", "Unchecked": "0", "1.0": "1", "0.0": "0"}
_UNSAVED_STATUSES = ("", "0", "0.0", "Incomplete")
_ARM_PATTERN = r"_arm_\d+|\(arm \d+:.*\)$"


class SplitExport(NamedTuple):
    visit_table: TextTable  # The rows to join by all keys.
    speaker_table: TextTable  # The record id, and the fields that hold for all of its visits.


def is_export(columns: Collection[str]) -> bool:
    # Other tables have an "event name" too, so it counts only beside a record id.
    markers = {EVENT_COLUMNS[0], *_INSTRUMENT_COLUMNS, *_INSTANCE_COLUMNS, "complete?"}
    return not markers.isdisjoint(columns) or (
        not {"record_id", "record id"}.isdisjoint(columns)
        and any(name in EVENT_COLUMNS or _CHECKBOX_PATTERN.fullmatch(name) for name in columns)
    )


def number_repeated_names(names: list[str]) -> list[str]:
    """Append 2, 3 and so on to the repeated headers of a labelled export, such as `Complete?`."""
    if not is_export(names):
        return names
    counts: Counter[str] = Counter()
    numbered_names = []
    for name in names:
        counts[name] += 1
        numbered_names.append(f"{name} {counts[name]}" if name and counts[name] > 1 else name)
    return numbered_names


def fold_event_names(names: pd.Series) -> pd.Series:
    """Return `week8` for `week_8_arm_1`, `Week 8 (Arm 1: Drug)` and `Week 8`."""
    names = names.str.lower().str.replace(_ARM_PATTERN, "", regex=True)
    return names.str.replace(r"[\s_\-.,:;()/&]", "", regex=True)


def decode_checkboxes(table: TextTable, record_column: str, notes: MessageLog) -> TextTable:
    """Return `table` with checkboxes as 1 and 0, and with the forms that nobody filled in blank.

    REDCap exports each box of such a form as unchecked, which would read as the answer "no".
    """
    cells = table.cells.copy()
    checkboxes = [name for name in cells if _CHECKBOX_PATTERN.fullmatch(name)]
    for name in checkboxes:
        cells[name] = cells[name].replace(_CHECKBOX_CODES)
    zero_count = int((cells[checkboxes] == "0").sum().sum())
    for fields, status_column in _iter_forms(cells.columns.drop(record_column)):
        is_blank = cells[fields] == ""
        form_checkboxes = is_blank.columns.intersection(checkboxes)
        is_blank[form_checkboxes] |= cells[form_checkboxes] == "0"
        is_unsaved = is_blank.all(axis=1) & cells[status_column].isin(_UNSAVED_STATUSES)
        cells.loc[is_unsaved, [*fields, status_column]] = ""
    if blanked_count := zero_count - int((cells[checkboxes] == "0").sum().sum()):
        notes.info(
            f"{table.file_name}: the checkboxes of forms that are empty and incomplete count as "
            f"missing ({format_count(blanked_count, 'cell')})."
        )
    return replace(table, cells=cells)


def split_export(
    table: TextTable,
    key_columns: list[str],
    matched_mask: pd.Series,
    has_explicit_keys: bool,
    notes: MessageLog,
) -> SplitExport:
    """Reduce an export to the fields that have one value for each key, or for each record.

    `key_columns` starts with the record id, and `matched_mask` marks the rows that have audio.
    """
    record_column = key_columns[0]
    cells = _drop_repeating_instruments(table, key_columns, notes)
    events = fold_event_names(_get_column(cells, EVENT_COLUMNS))  # Each arm has its own events.
    cells = cells.drop(
        columns=[name for name in STRUCTURE_COLUMNS if name in cells and name not in key_columns]
    )
    speaker_fields = []
    if len(key_columns) > 1:
        speaker_fields = _find_speaker_fields(cells, key_columns, events, matched_mask[cells.index])
    elif has_explicit_keys:
        cells = _drop_varying_fields(table, cells, record_column, notes)
    if speaker_fields:
        notes.info(
            f"{table.file_name}: collected once, and applied to all of a speaker's segments: "
            f"{format_values(speaker_fields)}."
        )
    has_speaker_value = (cells[speaker_fields] != "").any(axis=1)
    speaker_cells = cells.loc[has_speaker_value, [record_column, *speaker_fields]]

    cells = cells.drop(columns=speaker_fields)
    has_value = (cells.drop(columns=key_columns) != "").any(axis=1)
    has_keys = (cells[key_columns] != "").all(axis=1)
    if len(keyless_rows := cells.index[has_value & ~has_keys]):
        notes.warn(
            f"{table.file_name}: leaving out {format_count(len(keyless_rows), 'row')} with no "
            f"{' or '.join(key_columns[1:])}, such as row {keyless_rows[0]}."
        )
    # A record without audio keeps its rows, so that the join reports it.
    records = cells[record_column]
    is_unreported = ~is_in(records, records[matched_mask[cells.index] | (has_value & has_keys)])
    visit_cells = cells[has_keys & (has_value | matched_mask[cells.index] | is_unreported)]
    if visit_cells.empty:
        raise SourceError(f"{table.source_path} has no row with a {' and '.join(key_columns)}.")
    return SplitExport(replace(table, cells=visit_cells), replace(table, cells=speaker_cells))


def _get_column(cells: pd.DataFrame, names: tuple[str, str]) -> pd.Series:
    return next((cells[name] for name in names if name in cells), pd.Series("", cells.index))


def _iter_forms(columns: pd.Index) -> Iterator[tuple[list[str], str]]:
    """Yield the fields of each form, and its status column."""
    fields: list[str] = []
    for name in columns:
        if _STATUS_PATTERN.fullmatch(name):
            yield fields, name
            fields = []
        elif name not in (*STRUCTURE_COLUMNS, "redcap_data_access_group", "data access group"):
            fields.append(name)


def _drop_repeating_instruments(
    table: TextTable, key_columns: list[str], notes: MessageLog
) -> pd.DataFrame:
    """Return the cells without the instruments that have several rows for one key."""
    cells = table.cells
    instruments = _get_column(cells, _INSTRUMENT_COLUMNS)
    instance_column = next((name for name in _INSTANCE_COLUMNS if name in cells), "instance")
    is_repeated = cells[key_columns].assign(_instrument=instruments).duplicated()
    repeating_names = instruments[is_repeated & (instruments != "")].unique()
    is_dropped = instruments.isin(repeating_names)
    joined_names = instruments[~is_dropped & (instruments != "")].unique()
    if instance_column in key_columns and len(joined_names) > 1:
        notes.warn(
            f"{table.file_name}: the instruments {format_values(joined_names)} are all joined by "
            "their instance, though REDCap numbers each one separately. Use only the fields of "
            "those that are numbered as the recordings are."
        )
    if not is_dropped.any():
        return cells
    is_filled = cells.drop(columns=[*key_columns, *STRUCTURE_COLUMNS], errors="ignore") != ""
    fields = is_filled.columns[is_filled[is_dropped].any() & ~is_filled[~is_dropped].any()]
    notes.warn(
        f"{table.file_name}: leaving out {format_count(int(is_dropped.sum()), 'row')} of "
        f"{format_values(repeating_names)} (fields: {format_values(fields) or 'none'}), which "
        f"repeats within one {key_columns[-1]}. If each instance is a visit, pass "
        f"{format_option('on', f'speaker={key_columns[0]},visit={instance_column}')}."
    )
    return cells[~is_dropped].drop(columns=fields)


def _find_speaker_fields(
    cells: pd.DataFrame, key_columns: list[str], events: pd.Series, matched_mask: pd.Series
) -> list[str]:
    """Return the fields of one event that has no recordings, such as enrolment.

    Age and sex qualify in any single event. Other fields of a recorded event describe that visit.
    """
    has_keys = (cells[key_columns] != "").all(axis=1)
    is_recorded = has_keys & events.isin(events[matched_mask])
    names = []
    for name in cells.columns.drop(key_columns):
        is_filled = cells[name] != ""
        is_collected_once = (
            events[is_filled].nunique() == 1 and cells[key_columns[0]][is_filled].is_unique
        )
        if is_collected_once and (
            get_demographic_variable(name) or not is_recorded[is_filled].any()
        ):
            names.append(name)
    return names


def _drop_varying_fields(
    table: TextTable, cells: pd.DataFrame, record_column: str, notes: MessageLog
) -> pd.DataFrame:
    value_counts = cells.mask(cells == "").groupby(record_column).nunique()
    names = value_counts.columns[(value_counts > 1).any()]
    if len(names):
        notes.warn(
            f"{table.file_name}: leaving out {format_values(names)}, with several values for one "
            f"speaker. To join those, name the visit in {format_option('on')} too."
        )
    return cells.drop(columns=names)
