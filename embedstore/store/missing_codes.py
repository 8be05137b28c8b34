"""Missing-value codes in labels, such as -999: declare, store, apply and detect them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.columns import LABEL_PREFIX, SEGMENT_COLUMNS, parse_number
from embedstore.errors import StoreError, UsageError
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_command, format_option, get_interface
from embedstore.store import storage
from embedstore.store.segments import fold_column_name, infer_column_type

MISSING_CODES_DIRECTORY = "missing"
NO_CODES = "none"

MissingCodesArgument = str | float | Sequence[str | float] | None
type LabelValue = int | float | str
# For each label and code: True if the code denotes a missing value, False if it is a real one.
type _StoredCodes = dict[str, dict[str, bool]]

# What BIDS, Excel, pandas and databases write for no value. These are missing unless declared real.
_NULL_WORDS = ("n/a", "#n/a", "nan", "<na>", "null")
_NULL_SPELLINGS = (*_NULL_WORDS, *map(str.upper, _NULL_WORDS), "N/a", "NaN", "NaT", "Null")
# These could also be classes. R writes NA for no value, and it is North America too.
_POSSIBLE_NULL_WORDS = ("NA", "na", "-", ".", "?", "#VALUE!", "#DIV/0!", "#REF!", "#NULL!")

_REPEATED_DIGITS = r"9+[789]|8{2,}|7{2,}|6{3,}|5{3,}"  # 99, 998, 88, 777
_POSSIBLE_CODE = re.compile(rf"-?({_REPEATED_DIGITS}|9+\.9+)|-[1-9]|[789]")
_OBVIOUS_CODE = re.compile(rf"-({_REPEATED_DIGITS})|9{{2,}}")


@dataclass(frozen=True)
class MissingCodeDeclaration:
    """A parsed `missing` argument."""

    # Each item is a label, or None for all labels, and a code or NO_CODES.
    column_codes: tuple[tuple[str | None, str], ...]

    @classmethod
    def from_argument(cls, missing: MissingCodesArgument) -> "MissingCodeDeclaration":
        if missing is None:
            return cls(())
        column_codes = []
        for argument in missing if isinstance(missing, list | tuple) else [missing]:
            label = None  # once named, it applies to the codes that follow
            for item in str(argument).split(","):
                name, _, code = item.rpartition("=")
                if not code.strip():
                    raise UsageError(
                        f"{format_option('missing')} takes codes, as in -999,-99 or phq9=99, "
                        f"or none. Got {argument!r}."
                    )
                label = fold_column_name(name) or label
                column_codes.append((label, normalize_code(code)))
        return cls(tuple(column_codes))

    def get_codes(self, label: str) -> set[str]:
        """Return the codes that apply to `label`, which may include NO_CODES."""
        return {code for name, code in self.column_codes if name in (None, label)}

    def select_declared_columns(self, columns: Iterable[str]) -> list[str]:
        """Return the catalog `columns` of the labels that the declaration names."""
        declared_columns = {LABEL_PREFIX + name for name, _ in self.column_codes if name}
        return [column for column in columns if column in declared_columns]

    def validate_columns(self, columns: Iterable[str]) -> None:
        """Raise UsageError if a declared label is not among the catalog `columns`."""
        labels = _get_label_names(columns)
        for name, _ in self.column_codes:
            if name is not None and name not in labels:
                raise UsageError(
                    f"{format_option('missing')} names {name!r}. "
                    f"The labels are: {', '.join(labels)}."
                )


class MissingCodes:
    """The codes that are stored in `store`, overridden by those of `declaration`."""

    def __init__(
        self, store: Path | None, declaration: MissingCodeDeclaration, rows: pd.DataFrame
    ) -> None:
        declaration.validate_columns(rows.columns)
        self._declaration = declaration
        self._stored_codes = _read_stored_codes(store) if store else {}

    def is_missing(self, label: str, value: object) -> bool | None:
        """Return whether `value` denotes a missing `label`, or None if that is undeclared."""
        code = normalize_code(value)
        declared_codes = self._declaration.get_codes(label)
        if code in declared_codes - {NO_CODES}:
            return True
        if (label, NO_CODES) in self._declaration.column_codes:
            return False
        # `none` without a label applies only to values that the store has no declaration for.
        default = False if NO_CODES in declared_codes else None
        if value in _NULL_SPELLINGS:
            default = True
        return self._stored_codes.get(label, {}).get(code, default)

    def mask_missing_values(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the catalog `rows` with an empty string in place of each missing-value code."""
        masked_columns = {}
        for label in _get_label_names(rows.columns):
            declared_codes = self._declaration.get_codes(label) - {NO_CODES}
            column = rows[LABEL_PREFIX + label]
            has_codes = declared_codes or any(self._stored_codes.get(label, {}).values())
            candidates = column if has_codes else column[column.isin(_NULL_SPELLINGS)]
            if codes := [value for value in candidates.unique() if self.is_missing(label, value)]:
                masked_columns[LABEL_PREFIX + label] = column.mask(column.isin(codes), "")
        return rows.assign(**masked_columns) if masked_columns else rows


class SuspectedMissingCodes:
    """The label values in `segments` that look like codes but have not been declared."""

    def __init__(self, segments: pd.DataFrame, missing_codes: MissingCodes) -> None:
        self._segments = segments
        self._missing_codes = missing_codes
        self._cached_codes: dict[str, list[LabelValue]] = {}

    def get_codes(self, name: str) -> list[LabelValue]:
        if name in SEGMENT_COLUMNS:
            return []
        if name not in self._cached_codes:
            self._cached_codes[name] = [
                code
                for code in detect_missing_codes(self._segments[name])
                if self._missing_codes.is_missing(name, code) is None
            ]
        return self._cached_codes[name]

    def get_row_mask(self, name: str) -> pd.Series:
        return self._segments[name].isin(self.get_codes(name)).astype(bool)

    def validate_rows(self, name: str, rows: np.ndarray) -> None:
        """Raise UsageError if column `name` has a suspected code in `rows`, positions or a mask."""
        suspected_codes = self.get_codes(name)
        if not suspected_codes:
            return
        values = self._segments[name].iloc[rows]
        suspected_values = values[values.isin(suspected_codes)]
        if suspected_values.empty:
            return
        codes = [normalize_code(value) for value in sorted(suspected_values.unique())]
        as_missing = format_declaration_hint(f"{name}={','.join(codes)}")
        as_real = format_declaration_hint(f"{name}={NO_CODES}")
        raise UsageError(
            f"{name} is {' or '.join(codes)} in {format_count(len(suspected_values), 'segment')}, "
            f"which looks like a code for a missing value. If it is, {as_missing}. "
            f"If it is a real value, {as_real}. To save the declaration in the store, "
            "repeat your `label` or `extract` command with it."
        )


def format_declaration_hint(declaration: str) -> str:
    """Return advice, as an imperative clause, on how to pass `declaration` as `missing`."""
    if get_interface() == "http":  # it is an option of the server, not of a request
        return f"restart the server with {format_command('serve', missing=declaration)}"
    return f"pass {format_option('missing', declaration)}"


def normalize_code(value: object) -> str:
    """Return one spelling for -999, -999.0 and their full-width forms, or a word in lower case."""
    text = str(value).strip()
    number = parse_number(text)
    return text.lower() if number is None else f"{number:.15g}"


def save_missing_codes(
    store: Path, declaration: MissingCodeDeclaration, cells: pd.DataFrame, notes: MessageLog
) -> None:
    """Store `declaration` for the labels in `cells`. `none` alone resets a label's codes."""
    if not declaration.column_codes:
        return
    stored_codes = _read_stored_codes(store)
    changed_codes = {}
    for label in _get_label_names(cells.columns):
        declared_codes = declaration.get_codes(label)
        codes = {} if declared_codes == {NO_CODES} else dict(stored_codes.get(label, {}))
        codes |= dict.fromkeys(sorted(declared_codes - {NO_CODES}), True)
        column = cells[LABEL_PREFIX + label].fillna("")
        missing_values = [value for value in column.unique() if codes.get(normalize_code(value))]
        missing_mask = column.isin(missing_values)
        if declared_codes and missing_mask.any():
            row_count = format_count(int(missing_mask.sum()), "row")
            notes.info(f"{label} counts as missing in {row_count}.")
        if NO_CODES in declared_codes:
            real_values = detect_missing_codes(infer_column_type(column.mask(missing_mask, "")))
            if (label, NO_CODES) in declaration.column_codes:
                real_values += list(column[column.isin(_NULL_SPELLINGS) & ~missing_mask].unique())
            codes |= dict.fromkeys(map(normalize_code, real_values), False)
        if codes != stored_codes.get(label, {}):
            changed_codes[label] = codes
    if changed_codes:
        _publish_codes(store, changed_codes)


def delete_stored_codes(store: Path, deleted_codes: set[str]) -> None:
    """Remove `deleted_codes` from every label, and from the superseded declarations."""
    contents = storage.read_verified_json(store / MISSING_CODES_DIRECTORY).contents
    code_tables = (codes for content in contents.values() for codes in content.values())
    if all(map(deleted_codes.isdisjoint, code_tables)):
        return
    remaining_codes = {
        label: {code: codes[code] for code in codes if code not in deleted_codes}
        for label, codes in _read_stored_codes(store).items()
    }
    _publish_codes(store, remaining_codes)
    for path in contents:
        storage.delete_published(path)


def _publish_codes(store: Path, codes: _StoredCodes) -> None:
    directory = store / MISSING_CODES_DIRECTORY
    paths = storage.list_published(directory).present
    sequence_number = int(paths[-1].name.split("-")[0]) + 1 if paths else 1
    storage.publish_json(directory, f"{sequence_number:010}", codes)


def detect_missing_codes(column: pd.Series) -> list[LabelValue]:
    """Return the values of `column` that are spelt like a code and are outliers in it."""
    if pd.api.types.is_numeric_dtype(column):
        return _detect_numeric_codes(column)
    values = pd.Series(column.dropna().unique()).astype("str")
    numbers = values[values.str.fullmatch(r"-?[\d.]+")]
    codes = [value for value in numbers if _OBVIOUS_CODE.fullmatch(normalize_code(value))]
    # Among other numbers, such as site ids, only a negative one is an outlier.
    codes = [code for code in codes if len(codes) == len(numbers) or code.startswith("-")]
    return [*codes, *values[values.isin(_POSSIBLE_NULL_WORDS)]]


def _detect_numeric_codes(column: pd.Series) -> list[LabelValue]:
    def is_possible_code(value: float) -> bool:
        return bool(_POSSIBLE_CODE.fullmatch(normalize_code(value)))

    # Codes are at the extremes, and several may be adjacent, as -99 and -98 are.
    values = np.unique(column.dropna().to_numpy(float))
    start = 0
    stop = len(values)
    while start < stop and values[start] < 0 and is_possible_code(values[start]):
        start += 1
    while start < stop and values[stop - 1] > 0 and is_possible_code(values[stop - 1]):
        stop -= 1
    scale = values[start:stop]

    codes: list[float] = []
    for candidate in (*values[:start], *values[stop:][::-1]):
        if not len(scale):
            is_code = bool(_OBVIOUS_CODE.fullmatch(normalize_code(candidate)))
        elif candidate > 0:
            is_code = _is_high_outlier(candidate, scale, has_larger_code=max(codes, default=0) > 0)
        else:
            row_fraction = float((column == candidate).sum() / column.count())
            is_code = _is_low_outlier(candidate, scale, values, row_fraction)
        if is_code:
            codes.append(int(candidate) if candidate % 1 == 0 else float(candidate))
    return [*sorted(codes)]


def _is_high_outlier(candidate: float, scale: np.ndarray, has_larger_code: bool) -> bool:
    """`scale` has the column's sorted ordinary values. A larger code makes this one likelier."""
    if candidate <= 9:  # a code only beyond a short integer scale, such as 0 to 1 or 1 to 5
        is_short_scale = len(scale) > 1 and scale[-1] <= 5 and bool((np.diff(scale) == 1).all())
        return is_short_scale and (candidate == 9 or has_larger_code)
    # 88 and 99 are also ages, so the gap is compared with the range of the scale.
    if has_larger_code:
        min_relative_gap = 0.25
    elif candidate in (88, 99, 999):
        min_relative_gap = 0.5
    else:
        min_relative_gap = 1
    return candidate - scale[-1] > (scale[-1] - scale[0]) * min_relative_gap


def _is_low_outlier(
    candidate: float, scale: np.ndarray, values: np.ndarray, row_fraction: float
) -> bool:
    """`values` has all distinct values, and `row_fraction` of the rows equal `candidate`."""
    if candidate < -9:
        return scale[0] >= 0 or scale[0] - candidate > (scale[-1] - scale[0]) / 2
    # A small negative number is a code on a scale from 0, unless the scale extends below zero.
    negatives = values[(values < 0) & (values >= -9)]
    is_consecutive = len(negatives) > 1 and negatives[0] == -len(negatives)
    is_signed_scale = is_consecutive and (len(negatives) > 3 or scale[-1] <= 2 * len(negatives))
    if scale[0] < 0 or is_signed_scale:
        return False
    is_sign_class = candidate == -1 and scale[-1] <= 1 and row_fraction >= 0.2
    return len(scale) > 1 and not is_sign_class


def _get_label_names(catalog_columns: Iterable[str]) -> list[str]:
    return [
        column.removeprefix(LABEL_PREFIX)
        for column in catalog_columns
        if column.startswith(LABEL_PREFIX)
    ]


def _read_stored_codes(store: Path) -> _StoredCodes:
    contents, invalid_paths = storage.read_verified_json(store / MISSING_CODES_DIRECTORY)
    if invalid_paths:
        raise StoreError(
            f"{invalid_paths[0]} is corrupt or missing, so a missing label could count as a "
            "score. Restore it from a backup. Or delete it, run "
            f"{format_command('verify', accept_losses=True)}, and repeat the commands that had "
            f"{format_option('missing')}."
        )
    stored_codes: _StoredCodes = {}
    for codes_by_label in contents.values():  # for each label, the latest file wins
        stored_codes |= codes_by_label
    return stored_codes
