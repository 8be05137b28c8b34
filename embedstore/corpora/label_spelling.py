"""Check that speakers and classes are spelled consistently, and write dates in one format."""

from collections.abc import Mapping

import pandas as pd

from embedstore import dates
from embedstore.columns import LABEL_PREFIX, is_annotation_column
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_option

_MAX_CLASS_COUNT = 30  # A label with more distinct values is free text, in which case may vary.
_STORED_ROW_INDEX = -1  # Marks a value that comes from the store.
_ROUNDED_ID_PATTERN = r"\d(\.\d+)?E\+\d\d"  # How Excel saves a number of 12 digits or more.
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}


def normalize_date_labels(
    cells: pd.DataFrame, order: str | None, notes: MessageLog
) -> pd.DataFrame:
    """Return `cells` with date labels in ISO format. `order` is the `dates` option."""
    iso_columns = {}
    for column in cells:
        if not column.startswith(LABEL_PREFIX):
            continue
        name = column.removeprefix(LABEL_PREFIX)
        values = cells[column]
        if dates.is_date_column(name):
            values = iso_columns[column] = dates.convert_serial_dates(values)
            if len(indices := values.index[values.fillna("") != cells[column].fillna("")]):
                notes.info(
                    f"{name} has Excel's day numbers, so {cells[column][indices[0]]} is read as "
                    f"{values[indices[0]]}."
                )
        parsed_dates = dates.parse_dates(values, name, order)
        if parsed_dates is None:
            continue
        iso_columns[column] = parsed_dates.to_iso(values)
        if len(parsed_dates.ambiguous_values):
            notes.warn(
                f"{name} is kept as typed, since {parsed_dates.ambiguous_values[0]!r} could have "
                "its day or its month first. To sort or filter by it, repeat this with "
                f"{format_option('dates', 'dmy')} or {format_option('dates', 'mdy')}."
            )
    return cells.assign(**iso_columns) if iso_columns else cells


def validate_spelling(cells: pd.DataFrame, location: str, numbered: bool) -> None:
    """Raise SourceError for classes or speakers that differ only in case or spaces.

    They could be one value or two. The message starts with `location`, and if `numbered`, it cites
    the index of `cells` as row numbers.
    """
    for name, values in cells.items():
        if not is_annotation_column(name):
            continue
        distinct_values = values.dropna().drop_duplicates()
        if name != "speaker" and len(distinct_values) > _MAX_CLASS_COUNT:
            continue
        if name == "speaker":
            _reject_rounded_ids(distinct_values, location)
        folded_values = _fold_spelling(distinct_values)
        collisions = folded_values[folded_values.duplicated()]
        if collisions.empty:
            continue
        variants = distinct_values[(folded_values == collisions.iloc[0]).to_numpy()].iloc[:2]
        spellings = " and ".join(
            _format_spelling(value, index, numbered) for index, value in variants.items()
        )
        has_decimal = variants.str.endswith(".0").sum() == 1
        difference = "a decimal point" if has_decimal else "case or spaces"
        raise SourceError(
            f"{location}: {name.removeprefix(LABEL_PREFIX)} has {spellings}, which differ only in "
            f"{difference}. Use one spelling, or pass {format_option('exact_labels', True)} if "
            "they are different."
        )


def validate_spelling_against_store(
    new_cells: pd.DataFrame, stored_cells: pd.DataFrame | Mapping[str, pd.Series], location: str
) -> None:
    """Run `validate_spelling` on `new_cells` together with the values in `stored_cells`."""
    for name in filter(is_annotation_column, new_cells):
        new_values = new_cells[name].drop_duplicates().reset_index(drop=True)
        stored_values = (
            stored_cells[name].drop_duplicates() if name in stored_cells else new_values[:0]
        )
        # Variants that are both in the store were accepted when they were added.
        stored_values = stored_values[~_fold_spelling(stored_values).duplicated()]
        stored_values = stored_values.set_axis([_STORED_ROW_INDEX] * len(stored_values))
        all_values = pd.concat([stored_values, new_values])
        validate_spelling(all_values.to_frame(name), location, numbered=False)


def fold_numeric_ids(values: pd.Series) -> pd.Series:
    """Return `7` for `007` and `7.0`, which is all that a spreadsheet or pandas keeps of them."""
    return values.str.replace(r"^0*(\d+)(?:\.0+)?$", r"\1", regex=True)


def adopt_stored_spelling(
    new_cells: pd.DataFrame, old_cells: pd.DataFrame, notes: MessageLog
) -> pd.DataFrame:
    """Undo what saving a table in Excel or pandas does to the values `old_cells`.

    A cell keeps its old text if the new one is the same number without its leading zeros, or with
    `.0`. Truth values get the spelling that the column already has.
    """
    columns = {}
    for name, values in new_cells.items():
        old_values = old_cells[name]
        is_replaced = values.notna() & (old_values != "") & (values != old_values)
        candidates = values[is_replaced & ~values.str.match(r"0\d")]
        is_same = fold_numeric_ids(candidates) == fold_numeric_ids(old_values[candidates.index])
        values = values.mask(is_same.reindex(values.index, fill_value=False), old_values)
        if name != "speaker":
            values = _adopt_boolean_spelling(values, old_values)
        columns[name] = values
        is_respelled = values.notna() & (values != new_cells[name])
        if is_respelled.any():
            index = is_respelled.idxmax()
            notes.info(
                f"{name.removeprefix(LABEL_PREFIX)} keeps the store's spelling in "
                f"{format_count(int(is_respelled.sum()), 'segment')}, such as {values[index]!r} "
                f"for {new_cells[name][index]!r}."
            )
    return pd.DataFrame(columns, new_cells.index)


def _adopt_boolean_spelling(values: pd.Series, old_values: pd.Series) -> pd.Series:
    old_texts = old_values[old_values != ""].drop_duplicates()
    if len(old_texts) not in (1, 2):
        return values
    new_texts = values[values != ""].dropna().drop_duplicates()
    old_digits, new_digits = (
        fold_numeric_ids(texts).str.lower().replace(_BOOLEAN_DIGITS)
        for texts in (old_texts, new_texts)
    )
    is_boolean = pd.concat([old_digits, new_digits]).isin(["0", "1"]).all()
    if not is_boolean or not old_digits.is_unique:
        return values
    spellings = new_digits.map(old_texts.set_axis(old_digits)).set_axis(new_texts)
    return values.map(spellings).astype("str").fillna(values)


def _reject_rounded_ids(speakers: pd.Series, location: str) -> None:
    if len(rounded_ids := speakers[speakers.str.fullmatch(_ROUNDED_ID_PATTERN)]):
        raise SourceError(
            f"{location}: the speaker {rounded_ids.iloc[0]!r} is a long id that Excel has rounded, "
            "so several people could share it. Restore the ids, in a column formatted as text."
        )


def _fold_spelling(values: pd.Series) -> pd.Series:
    folded_values = values.str.replace(r"\s+", "", regex=True).str.lower()
    if values.name == "speaker":  # pandas writes the id 7 as 7.0 once its column has a blank.
        return folded_values.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    return folded_values


def _format_spelling(value: str, index: int, numbered: bool) -> str:
    if index == _STORED_ROW_INDEX:
        return f"{value!r} (in the store)"
    return f"{value!r} (row {index})" if numbered else repr(value)
