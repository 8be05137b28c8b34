"""Parse, infer and validate the keys that join a label table to the segments."""

from typing import NamedTuple

import pandas as pd

from embedstore import dates
from embedstore.columns import LABEL_PREFIX, is_visit_column, parse_number
from embedstore.corpora import redcap
from embedstore.corpora.listing import get_label_column
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_option
from embedstore.tables import TextTable, normalize_column_name
from embedstore.text import is_in

NON_LABEL_KEY_COLUMNS = ("path", "speaker")  # Every other key is a label.
_ISO_DATE_PATTERN = r"\d{4}-\d\d-\d\d"


class JoinKey(NamedTuple):
    segment_field: str  # "path", "speaker", or a label's name.
    table_column: str

    @property
    def segment_column(self) -> str:
        if self.segment_field in NON_LABEL_KEY_COLUMNS:
            return self.segment_field
        return get_label_column(self.segment_field)

    def __str__(self) -> str:
        if self.segment_field == self.table_column:
            return self.segment_field
        return f"{self.segment_field}={self.table_column}"


class KeyValues(NamedTuple):
    """The values that are compared in a join."""

    table_values: pd.Series
    segment_values: pd.Series


def concatenate_columns(columns: list[pd.Series], separator: str) -> pd.Series:
    result = columns[0]
    for column in columns[1:]:
        result = result + separator + column
    return result


def parse_join_keys(on: str) -> list[JoinKey]:
    """Parse the `on` option, such as `speaker=record_id,visit`. Raises UsageError."""
    keys: list[JoinKey] = []
    for item in on.split(","):
        segment_field, _, table_column = map(normalize_column_name, item.partition("="))
        is_repeated = any(key.segment_field == segment_field for key in keys)
        if not segment_field or "=" in table_column or is_repeated:
            raise UsageError(
                f"{format_option('on', on)} is invalid: name each column once, as in "
                "speaker,visit. Where the table has another name for one, write the store's name "
                "first: speaker=record_id,visit."
            )
        keys.append(JoinKey(segment_field, table_column or segment_field))
    return keys


def validate_join_keys(keys: list[JoinKey], table: TextTable, segments: pd.DataFrame) -> None:
    """Raise if `segments` has no column for a key, or if the join would overwrite their visits."""
    for key in keys:
        if key.segment_column not in segments:
            field_names = [*NON_LABEL_KEY_COLUMNS, *_list_label_names(segments)]
            raise UsageError(
                f"{format_option('on')} names {key.segment_field!r}, and the segments have: "
                f"{', '.join(field_names)}. The store's name comes first, as in speaker=record_id."
            )
    if len(keys) == 1 and keys[0].segment_field == "speaker":
        for name in _find_shared_labels(table, segments, keys[0]):
            _reject_visit_overwrite(name, keys[0], table, segments)


def infer_join_keys(
    key: JoinKey,
    table: TextTable,
    segments: pd.DataFrame,
    date_order: str | None,
    notes: MessageLog,
) -> list[JoinKey]:
    """Return `key`, and if it is the speaker, the visit columns that both sides have.

    Raises SourceError if a row could apply either to one visit or to all of a speaker's visits.
    """
    if key.segment_field != "speaker":
        return [key]
    joined_segments = _select_joined_segments(table, segments, key)
    shared_names = _find_shared_labels(table, joined_segments, key)
    table_rows = table.cells.assign(speaker=table[key.table_column])
    keys = [key]
    for name in filter(is_visit_column, shared_names):
        segments_vary = _is_varying_within_speaker(joined_segments, get_label_column(name))
        if segments_vary or _is_varying_within_speaker(table_rows, name):
            keys.append(JoinKey(name, name))
    if len(keys) > 1:
        field_names = " and ".join(key.segment_field for key in keys)
        notes.info(f"{table.file_name} is joined by {field_names}.")
    elif len(table.cells.columns) == 2 and shared_names:
        # With no other column, the table can only be a correction of this label.
        _reject_visit_overwrite(shared_names[0], key, table, segments)
    else:
        for name in shared_names:
            _reject_ambiguous_label(name, key, table, joined_segments, date_order)
        _reject_unmatched_visit_column(shared_names, key, table, joined_segments)
    return keys


def normalize_key_values(key: JoinKey, values: KeyValues, date_order: str | None) -> KeyValues:
    """Normalize both sides, so that 01 matches 1.0, V1 matches v1, and date formats match."""
    names = (key.table_column, key.segment_field)
    if any(map(dates.is_date_column, names)) or any(
        side.str.match(_ISO_DATE_PATTERN).any() for side in values
    ):
        values = KeyValues(*map(dates.convert_serial_dates, values))
    sides = [
        _normalize_dates(values.table_values, key.table_column, date_order),
        _normalize_dates(values.segment_values, key.segment_field, date_order),
    ]
    if any(side.str.match(_ISO_DATE_PATTERN).any() for side in sides):
        compact_date = r"^(\d{4})(\d\d)(\d\d)$"
        sides = [side.str.replace(compact_date, r"\1-\2-\3", regex=True) for side in sides]
        if not all(side.str.match(_ISO_DATE_PATTERN + ".").any() for side in sides):
            # One side has no times of day, so only dates are compared.
            date_and_time = f"^({_ISO_DATE_PATTERN}).*"
            sides = [side.str.replace(date_and_time, r"\1", regex=True) for side in sides]
    exact = KeyValues(*sides)
    if key.table_column in redcap.EVENT_COLUMNS:
        sides = list(map(redcap.fold_event_names, sides))
    folded = KeyValues(*map(_fold_key_values, sides))
    # Folding must not merge values that the segments distinguish.
    return folded if folded.segment_values.nunique() == exact.segment_values.nunique() else exact


def is_speaker_attribute(key: JoinKey, segments: pd.DataFrame) -> bool:
    """Return whether `key` is a label, such as a group, that has one value for each speaker."""
    if key.segment_field in NON_LABEL_KEY_COLUMNS or is_visit_column(key.segment_field):
        return False
    return not _is_varying_within_speaker(segments, key.segment_column)


def _normalize_dates(values: pd.Series, name: str, date_order: str | None) -> pd.Series:
    parsed_dates = dates.parse_dates(values, name, date_order)
    if parsed_dates is None:
        return values
    parsed_dates.validate_unambiguous(name)
    return parsed_dates.to_iso(values)


def _fold_key_values(values: pd.Series) -> pd.Series:
    return values.map({text: _fold_key_value(text) for text in values.unique()}).astype("str")


def _fold_key_value(text: str) -> str:
    number = parse_number(text.lstrip("0") or text) if text[:1].isdecimal() else None
    return text.lower() if number is None else f"{number:.15g}"


def _reject_visit_overwrite(
    name: str, speaker_key: JoinKey, table: TextTable, segments: pd.DataFrame
) -> None:
    """Raise SourceError if a join by speaker would give one `name` to several visits."""
    if not _is_visit_identifier(name, segments):
        return
    joined_segments = _select_joined_segments(table, segments, speaker_key)
    if _is_varying_within_speaker(joined_segments, get_label_column(name)):
        raise SourceError(
            f"{table.source_path} would overwrite {name}, which distinguishes a speaker's "
            f"recordings. Pass {format_option('on', f'{speaker_key},{name}')} to match by it, or "
            "delete that column."
        )


def _is_visit_identifier(name: str, segments: pd.DataFrame) -> bool:
    """Return whether the label is named as a visit or, failing any such, varies as one does."""
    if is_visit_column(name):
        return True
    column = get_label_column(name)
    counts = segments[segments[column] != ""].groupby("speaker")[["path", column]].nunique()
    varies_for_most_speakers = (counts[column][counts["path"] > 1] > 1).mean() > 0.5
    return varies_for_most_speakers and not _find_visit_labels(segments)


def _reject_ambiguous_label(
    name: str,
    speaker_key: JoinKey,
    table: TextTable,
    segments: pd.DataFrame,
    date_order: str | None,
) -> None:
    """Raise SourceError if the shared label `name` could be either a key or a correction."""
    if _is_varying_within_speaker(segments, get_label_column(name)) or (
        is_visit_column(name) and _has_conflict(name, speaker_key, table, segments, date_order)
    ):
        raise SourceError(
            f"{table.source_path} and the segments both have {name}, and they differ. To apply a "
            f"row only to the segments with its {name}, pass "
            f"{format_option('on', f'{speaker_key},{name}')}. To replace their {name}, pass "
            f"{format_option('on', str(speaker_key))}."
        )


def _reject_unmatched_visit_column(
    shared_names: list[str], speaker_key: JoinKey, table: TextTable, segments: pd.DataFrame
) -> None:
    """Raise SourceError if both sides have a visit column, but under different names."""
    segment_names = _find_visit_labels(segments)
    table_names = [
        name for name in table.cells if is_visit_column(name) and name not in shared_names
    ]
    if segment_names and table_names:
        visit_key = JoinKey(segment_names[0], table_names[0])
        raise SourceError(
            f"The segments have a {segment_names[0]}, and {table.source_path} has "
            f"{format_values(table_names)}. If a row is about one {segment_names[0]}, pass "
            f"{format_option('on', f'{speaker_key},{visit_key}')}. If it applies to all of a "
            f"speaker's recordings, pass {format_option('on', str(speaker_key))}."
        )


def _has_conflict(
    name: str,
    speaker_key: JoinKey,
    table: TextTable,
    segments: pd.DataFrame,
    date_order: str | None,
) -> bool:
    """Return whether a segment's label `name` differs from its speaker's value in `table`."""
    key = JoinKey(name, name)
    values = KeyValues(table[name], segments[key.segment_column])
    if _has_ambiguous_dates(values.segment_values, name, date_order):
        return False  # Probably the same table again, passed to resolve its dates.
    if not _has_ambiguous_dates(values.table_values, name, date_order):
        values = normalize_key_values(key, values, date_order)
    table_values, segment_values = values
    speakers = table[speaker_key.table_column]
    value_by_speaker = table_values[table_values != ""].groupby(speakers).first()
    new_values = segments["speaker"].map(value_by_speaker)
    return bool(
        (new_values.notna() & (segment_values != "") & (new_values != segment_values)).any()
    )


def _has_ambiguous_dates(values: pd.Series, name: str, date_order: str | None) -> bool:
    parsed_dates = dates.parse_dates(values, name, date_order)
    return parsed_dates is not None and len(parsed_dates.ambiguous_values) > 0


def _select_joined_segments(
    table: TextTable, segments: pd.DataFrame, speaker_key: JoinKey
) -> pd.DataFrame:
    return segments[is_in(segments["speaker"], table[speaker_key.table_column])]


def _find_shared_labels(
    table: TextTable, segments: pd.DataFrame, speaker_key: JoinKey
) -> list[str]:
    """Return the names of the labels that have values on both sides."""
    return [
        name
        for name in table.cells
        if name != speaker_key.table_column
        and get_label_column(name) in segments
        and (segments[get_label_column(name)] != "").any()
        and (table[name] != "").any()
    ]


def _list_label_names(segments: pd.DataFrame) -> list[str]:
    return [name.removeprefix(LABEL_PREFIX) for name in segments if name.startswith(LABEL_PREFIX)]


def _find_visit_labels(segments: pd.DataFrame) -> list[str]:
    """Return the labels that are named as visits, and vary within a speaker."""
    return [
        name
        for name in _list_label_names(segments)
        if is_visit_column(name) and _is_varying_within_speaker(segments, LABEL_PREFIX + name)
    ]


def _is_varying_within_speaker(rows: pd.DataFrame, column: str) -> bool:
    distinct_pairs = rows.loc[rows[column] != "", ["speaker", column]].drop_duplicates()
    return bool(distinct_pairs["speaker"].duplicated().any())
