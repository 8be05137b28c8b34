"""Parse a column of times, written as numbers, clock times or durations, into seconds."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.corpora.listing import MAX_TIME_SECONDS
from embedstore.tables import TextTable

_NUMBER_PATTERN = r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_CLOCK_PATTERN = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:\.\d*)?)")
_DURATION_PATTERN = re.compile(
    r"\d+ days?( [\d:.]+)?|P(\d+D)?T[\d.HMS]+|([\d.]+ ?(h|min|ms|m|sec|s) ?)+"
)
# Excel parses a typed 24:10 as hours and minutes, and displays and saves it as 24:10:00.
_EXCEL_MINUTES_PATTERN = r"(2[4-9]|[3-9]\d|\d{3}):[0-5]\d:00"
_MINUTES_HEADER_PATTERN = r"(?<![h:])\b(mm?:ss|min:sec)"
# Another time above this suggests a day-long recording, in which 24:10:00 does mean hours.
_LONG_RECORDING_SECONDS = 12 * 3600


def parse_seconds(
    table: TextTable, column: str, seconds_per_unit: float | pd.Series = 1.0
) -> pd.Series:
    """Parse times such as `62.5`, `62,5`, `1:02.5` or `0 days 00:01:02.5`. Others give NaN.

    `seconds_per_unit`, a scalar or a value per row, scales only the plain numbers.
    """
    is_minutes_column = re.search(_MINUTES_HEADER_PATTERN, column)
    if not is_minutes_column and isinstance(seconds_per_unit, float):
        # The usual case, which takes a tenth of the pandas calls. A corpus has many small tables.
        array = pa.array(table[column])
        if pc.all(pc.match_substring_regex(array, r"^\d{1,7}(\.\d*)?$")).as_py():
            values = pc.cast(array, pa.float64()).to_numpy(zero_copy_only=False)
            return pd.Series(values * seconds_per_unit, table.cells.index)
    texts = table.normalize_decimal_commas(column)
    if is_minutes_column:
        texts = texts.str.replace(r"^(\d+:\d\d):00$", r"\1", regex=True)  # Excel appends :00.
        texts = texts.mask(texts.str.fullmatch(r"\d+\.\d*"), "?")  # 1.30 could mean 1:30.
    number_mask = texts.str.fullmatch(_NUMBER_PATTERN)
    numbers = pc.cast(pa.array(texts.where(number_mask).str.removeprefix("+")), pa.float64())
    seconds = pd.Series(numbers.to_numpy(zero_copy_only=False), texts.index)
    seconds = (seconds * seconds_per_unit)[texts.index]
    clock_texts = texts[~number_mask & (texts != "")]
    if len(clock_texts):
        seconds[clock_texts.index] = _parse_clock_times(clock_texts)
    return seconds.where(seconds < MAX_TIME_SECONDS)


def _parse_clock_times(texts: pd.Series) -> pd.Series:
    seconds = texts.map(_parse_clock_time).astype(float)
    excel_minutes_mask = texts.str.fullmatch(_EXCEL_MINUTES_PATTERN)
    if seconds[~excel_minutes_mask].max() > _LONG_RECORDING_SECONDS:
        return seconds
    return seconds.mask(excel_minutes_mask, seconds / 60)


def _parse_clock_time(text: str) -> float:
    if match := _CLOCK_PATTERN.fullmatch(text):
        hours, minutes, seconds = (float(group or 0) for group in match.groups())
        return hours * 3600 + minutes * 60 + seconds
    if not _DURATION_PATTERN.fullmatch(text):
        return np.nan
    duration = pd.to_timedelta(text, errors="coerce")
    return np.nan if pd.isna(duration) else duration.total_seconds()
