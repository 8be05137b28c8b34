"""Parse columns of dates in common formats, and detect an ambiguous order of day and month."""

import re
from dataclasses import dataclass

import pandas as pd

from embedstore.errors import UsageError
from embedstore.option_names import format_option

# These formats apply after every separator has been replaced by a space.
_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"\d\d(?:\d\d)?"
_SEPARATOR = r"[-/., ]{0,2}"
# Group 1 is the date, and group 2 the time of day. A weekday and a time zone are ignored.
_DATE_PATTERN = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?("
    r"\d{4}[-/._年] ?\d\d?[-/._月] ?\d\d?日?"
    r"|\d\d?[-/._] ?\d\d?[-/._] ?\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|(?:{_DAY}|\d{{4}}){_SEPARATOR}{_MONTH}{_SEPARATOR}{_YEAR}"
    rf"|{_MONTH}{_SEPARATOR}{_DAY}[-/., ]{{1,2}}{_YEAR})"
    r"(?:(?:T|,? +)(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?)(?:Z|[-+]\d\d:?\d\d)?)?$"
)
_ISO_PATTERN = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[^m^M]*)?"
_ID_LIKE_PATTERN = r"\d\d[-.]\d\d[-.]\d\d"
_DATE_COLUMN_PATTERN = re.compile(r"date|day|dob|birth|visit|seen|datum|fecha|日")

_SERIAL_COLUMN_PATTERN = re.compile(
    r"(?<![a-z])(?:visit|birth|recording|interview|start|end)?(?:date|dob|datum|fecha)(?![a-z])|日期"
)
_EXCEL_EPOCH = "1899-12-30"
# A column's latest date: 1982 to 2064. From the epoch of Stata or R, it would be after 2042.
_LATEST_SERIAL_RANGE = (30_000, 60_000)
_MIN_SERIAL = 2100  # A smaller number could be a year.

_MIN_DATE_LENGTH = 6
_MAX_DATE_LENGTH = 60
_MAX_YEARS_AHEAD = 10


@dataclass(frozen=True)
class ParsedDates:
    """The distinct values of a column of dates."""

    timestamps: pd.Series  # Indexed by text. NaT where the order of day and month is ambiguous.
    non_date_values: pd.Index

    @property
    def ambiguous_values(self) -> pd.Index:
        return self.timestamps.index[self.timestamps.isna()]

    def validate_unambiguous(self, name: str) -> None:
        """Raise UsageError if the column `name` has an ambiguous date."""
        if len(self.ambiguous_values):
            raise UsageError(
                f"{name} has dates such as {self.ambiguous_values[0]!r}, in which the order of day "
                "and month is ambiguous. Repeat the `label` or `extract` call that added them with "
                f"{_format_order_options()}."
            )

    def to_iso(self, values: pd.Series) -> pd.Series:
        """Return `values` in ISO format, which sorts by time, unless any date is ambiguous."""
        timestamps = self.timestamps[~self.timestamps.index.str.fullmatch(_ISO_PATTERN)]
        if len(self.ambiguous_values) or timestamps.empty:
            return values
        return values.map(_format_iso(timestamps)).astype("str").fillna(values)


def validate_date_order(order: str | None) -> None:
    if order is not None and order not in _FORMATS_BY_ORDER:
        raise UsageError(f"Unknown date order {order!r}. Use {_format_order_options()}.")


def parse_dates(values: pd.Series, name: str, order: str | None = None) -> ParsedDates | None:
    """Parse the column `name`, or return None unless it mostly contains dates.

    `order` is "dmy", "mdy" or "ymd". A date such as 25/03/2021 determines it for the whole column.
    """
    if not pd.api.types.is_string_dtype(values.dtype):
        return None
    if not values.str.contains(f"^.{{{_MIN_DATE_LENGTH}}}").any():
        return None
    length_mask = values.str.len().between(1, _MAX_DATE_LENGTH)
    distinct_values = pd.Index(values[length_mask].unique(), dtype="str")
    candidates = distinct_values[distinct_values.str.match(_DATE_PATTERN)]
    if candidates.empty:
        return None
    expects_dates = bool(order or _DATE_COLUMN_PATTERN.search(name))
    if not expects_dates and candidates.str.fullmatch(_ID_LIKE_PATTERN).any():
        return None
    timestamps_by_order = _parse_in_each_order(candidates).dropna(how="all")
    if timestamps_by_order.empty:
        return None
    non_date_values = distinct_values[~distinct_values.isin(timestamps_by_order.index)]
    if not expects_dates and len(non_date_values) > max(len(timestamps_by_order), 3):
        return None
    return ParsedDates(_resolve_order(timestamps_by_order, order), non_date_values)


def is_date_column(name: str) -> bool:
    """Return whether `name` says that its column has dates, as `visit_date` and `dob` do."""
    return bool(_SERIAL_COLUMN_PATTERN.search(name))


def convert_serial_dates(values: pd.Series) -> pd.Series:
    """Return a column of dates with Excel's day numbers, such as 44280, in ISO format."""
    is_number = values.str.fullmatch(r"\d{4,}(\.\d+)?") & ~values.str.fullmatch(r"(9+|8+)(\.0)?")
    serials = values[is_number].astype(float)
    if not _LATEST_SERIAL_RANGE[0] <= serials.max() <= _LATEST_SERIAL_RANGE[1]:
        return values
    serials = serials[serials >= _MIN_SERIAL]
    timestamps = pd.to_datetime(serials, unit="D", origin=_EXCEL_EPOCH).dt.round("s")
    return _format_iso(timestamps).reindex(values.index).fillna(values)


def _format_iso(timestamps: pd.Series) -> pd.Series:
    return timestamps.dt.strftime("%Y-%m-%d %H:%M:%S").str.removesuffix(" 00:00:00")


def _format_order_options() -> str:
    return (
        f"{format_option('dates', 'dmy')} (day first), {format_option('dates', 'mdy')} "
        f"(month first) or {format_option('dates', 'ymd')} (year first)"
    )


def _resolve_order(timestamps_by_order: pd.DataFrame, order: str | None) -> pd.Series:
    """Return each date's timestamp, or NaT where the orders that fit the column disagree."""
    valid_orders = [name for name in _FORMATS_BY_ORDER if timestamps_by_order[name].notna().all()]
    if order in valid_orders:
        valid_orders = [order]
    timestamps = timestamps_by_order[valid_orders or list(_FORMATS_BY_ORDER)]
    earliest = timestamps.min(axis=1)
    return earliest.where(earliest == timestamps.max(axis=1))


def _parse_in_each_order(values: pd.Index) -> pd.DataFrame:
    """Return timestamps with a row per value and a column per order, NaT where it does not fit."""
    groups = values.to_series().str.extract(_DATE_PATTERN)
    date_texts = _normalize_date_texts(groups[0])
    times = pd.to_datetime(
        "2000-01-01 " + groups[1].fillna("0:00"), format="mixed", errors="coerce"
    )
    times_of_day = times - times.dt.normalize()
    unambiguous_dates = _parse_with_formats(date_texts, _UNAMBIGUOUS_FORMATS)
    timestamps_by_order = {}
    for order, formats in _FORMATS_BY_ORDER.items():
        dates = _parse_with_formats(date_texts, formats)
        if order == "ymd":  # A leading year has two digits.
            dates = dates.where(date_texts.str.match(r"\d\d "))
        timestamps_by_order[order] = unambiguous_dates.fillna(dates) + times_of_day
    return pd.DataFrame(timestamps_by_order)


def _normalize_date_texts(texts: pd.Series) -> pd.Series:
    """Turn `25th March, 2021` into `25 Mar 2021`."""
    texts = texts.str.replace(r"(?i)(\d)(st|nd|rd|th)", r"\1", regex=True)
    texts = texts.str.replace(r"([A-Za-z]{3})[A-Za-z]*", r" \1 ", regex=True)
    return texts.str.replace(r"[^0-9A-Za-z]+", " ", regex=True).str.strip()


def _parse_with_formats(texts: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    """Parse each text with the first of `formats` that fits it."""
    timestamps = pd.Series(pd.NaT, texts.index, "datetime64[us]")
    for date_format in formats:
        parsed = pd.to_datetime(texts[timestamps.isna()], format=date_format, errors="coerce")
        parsed = parsed.dt.as_unit("us")
        if "%y" in date_format:  # A year such as 55 is a year of birth, not 2055.
            future_mask = parsed.dt.year > pd.Timestamp.now().year + _MAX_YEARS_AHEAD
            parsed = parsed.mask(future_mask, parsed - pd.DateOffset(years=100))
        timestamps = timestamps.fillna(parsed)
    return timestamps
