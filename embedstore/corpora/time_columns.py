"""Detect the columns that give each segment's start and end, and their unit, and read them."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore import dates
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.recordings import Recording, probe_rate_and_channels
from embedstore.corpora.time_values import parse_seconds
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_option
from embedstore.tables import TextTable

TIMES_AS_LABELS = "labels"  # The value of `times` that disables detection.

_WORDS_BY_UNIT = {
    "seconds": "s|secs?|seconds?|ssmsec|(?:hh?)?mm?ss(?:ms|sss?)?|minsec|秒",
    "ms": "ms|msecs?|millis|milliseconds?|毫秒",
    "minutes": "mins?|minutes?",
    "samples": "samples?",
}
SECONDS_PER_UNIT = {"seconds": 1.0, "ms": 0.001, "minutes": 60.0}
_START_WORDS = "start|beginning|begin|beg|tmin|xmin|beginn|anfang|d[eé]but|inicio|开始|起始"
_END_WORDS = "end|stop|finish|tmax|xmax|ende|fin|结束"
_DURATION_WORDS = "duration|dur|length|len|dauer|dur[eé]e|时长"
_WORDS_BY_KIND = {
    "start": _START_WORDS,
    "end": _END_WORDS,
    "duration": _DURATION_WORDS,
    "onset": "onset|from",
    "offset": "offset",
    "to": "to|until",
    "time": "time|timestamp",
}
_SUBJECT_PATTERN = "(?:segment|seg|clip|utterance|utt|turn|speech|audio|interval|chunk|span)?"
_TIME_PATTERN = "(?:time|timestamp|t|pos|position|at|zeit|时间)?"
_UNIT_PATTERN = "|".join(f"(?P<{unit}>{words})" for unit, words in _WORDS_BY_UNIT.items())
# These match a column name with its punctuation and spaces removed.
_NAME_PATTERN_BY_KIND = {
    kind: re.compile(
        rf"{_SUBJECT_PATTERN}(?:{_TIME_PATTERN}|(?P<sample_prefix>sample))(?:{words})"
        rf"{_TIME_PATTERN}(?:in)?(?:{_UNIT_PATTERN})?"
    )
    for kind, words in _WORDS_BY_KIND.items()
}
_END_NAME_BY_START_NAME = {"t0": "t1", "t1": "t2", "in": "out"}
_CALENDAR_NAME_PATTERN = re.compile(r"(^|[\W_])(age|year|month|week|day)s?($|[\W_])")

_MIN_SEGMENT_SECONDS = 0.025  # One frame.
_SECONDS_PER_DAY = 86_400
_AGREEMENT_TOLERANCE_SECONDS = 0.05
_DATE_SAMPLE_ROWS = 1000


class TimeColumn(NamedTuple):
    name: str
    unit: str | None  # As its header states it.


@dataclass(frozen=True)
class SegmentTimeColumns:
    start: TimeColumn | None = None
    end: TimeColumn | None = None
    duration: TimeColumn | None = None  # Only if the end is computed from it.
    is_start_ambiguous: bool = False  # Its name, such as `onset`, could also be a label's.

    @property
    def present_columns(self) -> list[TimeColumn]:
        return [column for column in (self.start, self.end, self.duration) if column]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.present_columns]

    @property
    def boundary_column_names(self) -> list[str]:
        return [column.name for column in (self.start, self.end) if column]


class ParsedTimes(NamedTuple):
    table: TextTable  # Without the rows whose times are invalid.
    start_seconds: pd.Series
    end_seconds: pd.Series  # NaN for the end of the recording.


def validate_time_unit(times: str | None) -> None:
    if times not in (None, *_WORDS_BY_UNIT, TIMES_AS_LABELS):
        raise UsageError(
            f"{format_option('times')} is {', '.join(_WORDS_BY_UNIT)} or {TIMES_AS_LABELS}, "
            f"not {times!r}."
        )


def detect_time_columns(
    table: TextTable, times: str | None, notes: MessageLog
) -> SegmentTimeColumns:
    """Find the time columns. Raises SourceError for ambiguous ones, unless `times` is set."""
    if times == TIMES_AS_LABELS:
        return SegmentTimeColumns()
    columns = _find_standard_columns(table)
    ambiguous_columns: list[TimeColumn] = []
    if not columns.start and not columns.end:
        columns = _infer_all_columns(table, columns.duration)
        ambiguous_columns = [column for column in (columns.start, columns.end) if column]
    elif not columns.start or not (columns.end or columns.duration):
        columns, ambiguous_columns = _infer_missing_column(table, columns)
    elif _is_possible_illness_onset(table, columns.start):
        ambiguous_columns = columns.present_columns
    if times:
        columns = replace(columns, is_start_ambiguous=False)
    else:
        reject_ambiguous_columns(table, ambiguous_columns)
    if columns.end or not columns.start:
        columns = replace(columns, duration=None)

    names = format_values(columns.column_names)
    if columns.is_start_ambiguous:
        notes.warn(
            f"{table.file_name}: {names} are read as the position of each segment in its "
            "recording. If they describe something else, such as an illness, pass "
            f"{format_option('times', TIMES_AS_LABELS)}."
        )
    elif set(columns.column_names) - {"start", "end"}:
        notes.info(f"{table.file_name}: the segments' times are read from {names}.")
    return columns


def get_column_kind(name: str) -> str | None:
    """Return `start`, `end`, `duration` or another key of _WORDS_BY_KIND, if `name` is standard."""
    return next((kind for kind in _WORDS_BY_KIND if _match_column_name(name, kind)), None)


def reject_ambiguous_columns(table: TextTable, columns: list[TimeColumn]) -> None:
    """Raise SourceError if there are any `columns`, asking whether they are times or labels."""
    if columns:
        raise SourceError(
            f"{table.source_path}: {format_values(column.name for column in columns)} may give "
            "the position of each segment in its recording. If so, pass "
            f"{format_option('times', columns[0].unit or 'seconds')}. If not, pass "
            f"{format_option('times', TIMES_AS_LABELS)} to keep such columns as labels."
        )


def read_segment_times(
    table: TextTable,
    columns: SegmentTimeColumns,
    times: str | None,
    recording_paths: pd.Series,
    track: int | None = None,
) -> ParsedTimes:
    """Parse `columns`. `recording_paths` and `track` give the rate for times in samples."""
    columns_with_unit = [column for column in columns.present_columns if column.unit]
    for column in columns_with_unit:
        if times and column.unit != times:
            raise UsageError(
                f"The column {column.name!r} says {column.unit}, which contradicts "
                f"{format_option('times', times)}."
            )
    declared_unit = times or (columns_with_unit[0].unit if columns_with_unit else None)

    seconds_by_column: dict[TimeColumn | None, pd.Series] = {}
    for column in columns.present_columns:
        unit = column.unit or declared_unit or "seconds"
        scale = SECONDS_PER_UNIT.get(unit) or _probe_sample_periods(recording_paths, track)
        seconds_by_column[column] = parse_seconds(table, column.name, scale)
        table = table.drop_invalid_rows(
            seconds_by_column[column].isna() & ~table[column.name].isin(["", "NaT"]),
            column.name,
            "is not a time from 0; write seconds (62.5) or minutes and seconds (1:02.5)",
        )
    seconds_by_column[None] = pd.Series(np.nan, table.cells.index)

    starts = seconds_by_column[columns.start][table.cells.index].fillna(0)
    ends = seconds_by_column[columns.duration or columns.end][table.cells.index]
    if columns.duration:
        ends = starts + ends
    if not declared_unit and (ends - starts).max() < _MIN_SEGMENT_SECONDS and ends.max() < 1:
        # Too short for seconds: Excel stores a duration as a fraction of a day.
        return ParsedTimes(table, starts * _SECONDS_PER_DAY, ends * _SECONDS_PER_DAY)
    return ParsedTimes(table, starts, ends)


def _is_possible_illness_onset(table: TextTable, start: TimeColumn) -> bool:
    """Return whether `start` could be an age at onset: a plain number, and one for each file."""
    values = table[start.name]
    if "onset" not in start.name or start.unit or values.str.contains(r"[:a-zA-Z]").all():
        return False
    return "path" not in table or values.groupby(table["path"]).nunique().max() <= 1


def _probe_sample_periods(recording_paths: pd.Series, track: int | None) -> pd.Series:
    """Return the seconds per sample of each recording, at the file's native rate."""
    rate_by_path = {
        path: probe_rate_and_channels(Recording(path), track)[0] or SAMPLE_RATE
        for path in recording_paths.unique()
    }
    return 1 / recording_paths.map(rate_by_path).astype(float)


def _find_standard_columns(table: TextTable) -> SegmentTimeColumns:
    """Find the columns whose whole names are standard, such as `Begin Time - msec`."""
    start = _find_column(table, "start")
    end = _find_column(table, "end")
    duration = None if end else _find_column(table, "duration")
    offset = None if start and end else _find_column(table, "offset")
    is_start_ambiguous = False
    if not start:
        start = _find_column(table, "onset")
        is_start_ambiguous = start is not None
    if start and not end:
        end = offset or _find_column(table, "to")
    elif offset and not start:  # In NeMo manifests, `offset` is the start.
        start = offset
        is_start_ambiguous = not (end or duration)
    return SegmentTimeColumns(start, end, duration, is_start_ambiguous)


def _match_column_name(name: str, kind: str) -> re.Match[str] | None:
    return _NAME_PATTERN_BY_KIND[kind].fullmatch(re.sub(r"[\W_]", "", name))


def _find_column(table: TextTable, kind: str) -> TimeColumn | None:
    """Return the best column of `kind`: the one named exactly so, else one not in samples."""
    candidates = []
    for name in table.cells:
        match = _match_column_name(name, kind)
        if match and not dates.parse_dates(table[name].iloc[:_DATE_SAMPLE_ROWS], name):
            prefix_unit = "samples" if match["sample_prefix"] else None
            unit = next((unit for unit in _WORDS_BY_UNIT if match[unit]), prefix_unit)
            candidates.append(TimeColumn(name, unit))
    if not candidates:
        return None
    candidates.sort(key=lambda column: (column.name != kind, column.unit == "samples"))
    if kind in ("start", "end") and candidates[0].name != kind:
        _validate_agreement(table, candidates, kind)
    return candidates[0]


def _validate_agreement(table: TextTable, candidates: list[TimeColumn], kind: str) -> None:
    """Raise SourceError unless `candidates` agree, as ELAN's several forms of one time do."""
    comparable_columns = [column for column in candidates if column.unit != "samples"]
    if len(comparable_columns) < 2:
        return
    reference, *alternatives = (
        parse_seconds(table, name, SECONDS_PER_UNIT[unit or "seconds"])
        for name, unit in comparable_columns
    )
    for seconds in alternatives:
        if ((seconds - reference).abs() > _AGREEMENT_TOLERANCE_SECONDS).any():
            raise SourceError(
                f"{table.source_path}: {format_values(column.name for column in candidates)} could "
                f"each be the {kind} of a segment, and they disagree. Name the right one `{kind}`."
            )


def _infer_all_columns(table: TextTable, duration: TimeColumn | None) -> SegmentTimeColumns:
    """Infer the columns of a table that has neither a standard start nor a standard end."""
    columns = _find_paired_columns(table)
    if columns is None:
        columns = SegmentTimeColumns(*_find_columns_by_keyword(table), duration=duration)
    start = columns.start
    if not start and columns.duration:
        start = _find_column(table, "time")
    if start and parse_seconds(table, start.name).isna().all():
        start = None
    return replace(columns, start=start)


def _infer_missing_column(
    table: TextTable, columns: SegmentTimeColumns
) -> tuple[SegmentTimeColumns, list[TimeColumn]]:
    """Complete `columns`, which has a start or an end, and return it with the ambiguous ones."""
    start, end = _find_columns_by_keyword(table, columns.start, columns.end)
    ambiguous_columns = [
        column for column in (start, end) if column and column not in (columns.start, columns.end)
    ]
    if columns.is_start_ambiguous and columns.start and not columns.start.unit:
        ambiguous_columns = ambiguous_columns or [columns.start]
    return replace(columns, start=columns.start or start, end=columns.end or end), ambiguous_columns


def _find_paired_columns(table: TextTable) -> SegmentTimeColumns | None:
    """Find a start and its end or duration by names that differ in that word only."""
    for name in table.cells:
        end_names = _find_sibling_names(table, name, _END_WORDS)
        if name in _END_NAME_BY_START_NAME and _END_NAME_BY_START_NAME[name] in table:
            end_names.append(_END_NAME_BY_START_NAME[name])
        duration_names = _find_sibling_names(table, name, _DURATION_WORDS)
        if not (end_names or duration_names) or not _contains_times(table, name):
            continue
        start = _parse_column_name(name)
        for end_name in end_names:
            if _is_end_of(table, end_name, name):
                return SegmentTimeColumns(start, end=_parse_column_name(end_name))
        for duration_name in duration_names:
            if _contains_times(table, duration_name):
                return SegmentTimeColumns(start, duration=_parse_column_name(duration_name))
    return None


def _find_sibling_names(table: TextTable, start_name: str, words: str) -> list[str]:
    """Return the columns named as `start_name` is, with one of `words` for its start word."""
    match = re.fullmatch(f"(.*?)(?:{_START_WORDS})(.*)", start_name)
    if not match:
        return []
    pattern = f"{re.escape(match[1])}(?:{words}){re.escape(match[2])}"
    return [name for name in table.cells if re.fullmatch(pattern, name)]


def _find_columns_by_keyword(
    table: TextTable, start: TimeColumn | None = None, end: TimeColumn | None = None
) -> tuple[TimeColumn | None, TimeColumn | None]:
    """Find a start and an end with names such as `story_start`, unless passed as arguments."""
    end_names = [end.name] if end else _find_names_containing(table, f"{_END_WORDS}|offset")
    start_names = [start.name] if start else _find_names_containing(table, f"{_START_WORDS}|onset")
    for start_name in start_names:
        end_name = next((name for name in end_names if _is_end_of(table, name, start_name)), None)
        candidate = _parse_column_name(start_name)
        if end_name:
            return start or candidate, end or _parse_column_name(end_name)
        if "time" in start_name or candidate.unit or table[start_name].str.contains(":").any():
            return start or candidate, end
    return None, None


def _find_names_containing(table: TextTable, words: str) -> list[str]:
    pattern = re.compile(rf"(^|[\W_])({words})($|[\W_]|time)")
    return [name for name in table.cells if pattern.search(name) and _contains_times(table, name)]


def _contains_times(table: TextTable, name: str) -> bool:
    if _CALENDAR_NAME_PATTERN.search(name):
        return False
    return bool(parse_seconds(table, name).notna().mean() > 0.5)


def _is_end_of(table: TextTable, end_name: str, start_name: str) -> bool:
    """Require every end to follow its start, as scores such as `phq_end` seldom all do."""
    if not _contains_times(table, end_name):
        return False
    return not (parse_seconds(table, end_name) <= parse_seconds(table, start_name)).any()


def _parse_column_name(name: str) -> TimeColumn:
    match = re.search(rf"[\W_](?:{_UNIT_PATTERN})\W*$", name)
    return TimeColumn(name, match.lastgroup if match else None)
