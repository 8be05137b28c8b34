"""Detect one speaker id for two people: an id with two sexes, or with ages that are far apart."""

from collections.abc import Iterable

import pandas as pd

from embedstore.columns import LABEL_PREFIX, is_annotation_column, is_visit_column
from embedstore.corpora.audio_directory import COMPOUND_SPEAKER_PATTERN
from embedstore.demographics import get_demographic_variable, parse_ages, parse_sexes
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.store.missing_codes import MissingCodes, detect_missing_codes
from embedstore.store.segments import infer_column_type
from embedstore.text import is_in

_MAX_AGE_GAP_YEARS = 5  # beyond the time between a speaker's dated visits
_MAX_TYPO_YEARS = 9  # an error in the last digit, which is plausible for a single id
_MAX_EXAMPLE_COUNT = 3


def list_demographic_columns(columns: Iterable[str]) -> list[str]:
    """Return the catalog `columns` that hold an age or a sex."""
    return [
        column
        for column in columns
        if column.startswith(LABEL_PREFIX)
        and get_demographic_variable(column.removeprefix(LABEL_PREFIX))
    ]


def append_replaced_values(new_rows: pd.DataFrame, old_rows: pd.DataFrame) -> pd.DataFrame:
    """Return `new_rows`, and those of the aligned `old_rows` that describe the same speaker."""
    is_same_speaker = (old_rows["speaker"] == new_rows["speaker"]) | (old_rows["speaker"] == "")
    old_rows = old_rows.assign(speaker=new_rows["speaker"])[is_same_speaker]
    return pd.concat([old_rows, new_rows], ignore_index=True)


def validate_table_cells(
    stored_rows: pd.DataFrame,
    cells: pd.DataFrame,
    missing_codes: MissingCodes,
    location: str,
    notes: MessageLog,
    *,
    same_speakers: bool,
) -> None:
    """Run `validate_speaker_identity` on a table's `cells` for each of `stored_rows`."""
    columns = [column for column in cells if column == "speaker"]
    columns += list_demographic_columns(cells)
    if columns:
        old_rows = stored_rows[list(filter(is_annotation_column, stored_rows))]
        rows = append_replaced_values(old_rows.assign(**cells[columns]), old_rows)
        validate_speaker_identity(
            old_rows, rows, missing_codes, location, notes, same_speakers=same_speakers
        )


def validate_speaker_identity(
    stored_rows: pd.DataFrame,
    new_rows: pd.DataFrame,
    missing_codes: MissingCodes,
    location: str,
    notes: MessageLog,
    *,
    same_speakers: bool,
) -> None:
    """Raise SourceError if an id in `new_rows` has two sexes or far-apart ages.

    `new_rows` are the catalog rows after a change, together with the values that a table replaces.
    A conflict that `stored_rows` already have was confirmed before. With `same_speakers`, a new one
    gives only a warning.
    """
    problems = []
    for column in list_demographic_columns(new_rows):
        conflicts = _find_conflicts(new_rows, column, missing_codes)
        if len(conflicts) and column in stored_rows:
            known_conflicts = _find_conflicts(stored_rows, column, missing_codes)
            conflicts = conflicts[~is_in(conflicts["speaker"], known_conflicts["speaker"])]
        if conflicts.empty:
            continue
        speakers = conflicts["speaker"].unique()
        examples = "; ".join(
            f"{speaker!r} has {format_values(conflicts['text'][conflicts['speaker'] == speaker])}"
            for speaker in speakers[:_MAX_EXAMPLE_COUNT]
        )
        problems.append(
            f"{column.removeprefix(LABEL_PREFIX)} conflicts within "
            f"{format_count(len(speakers), 'speaker id')} ({examples})"
        )
    if not problems:
        return
    problem = f"{location}: {', and '.join(problems)}."
    if not same_speakers:
        raise SourceError(
            f"{problem} If two people share an id, give each their own, as "
            f"{format_option('pattern', COMPOUND_SPEAKER_PATTERN)} does for `extract`. If each id "
            f"is one person, as in a correction, pass {format_option('same_speakers', True)}."
        )
    notes.warn(f"{problem} Each id is taken as one person.")


def _find_conflicts(rows: pd.DataFrame, column: str, missing_codes: MissingCodes) -> pd.DataFrame:
    """Return the `speaker` and each distinct `text` of the ids that have conflicting values."""
    name = column.removeprefix(LABEL_PREFIX)
    pairs = rows[["speaker", column]].fillna("").astype("str").drop_duplicates(ignore_index=True)
    pairs = missing_codes.mask_missing_values(pairs)
    pairs = pairs[(pairs != "").all(axis=1)].rename(columns={column: "text"})
    if pairs["speaker"].is_unique:
        return pairs[:0]
    values = infer_column_type(pairs["text"]).rename(name)
    values = values.mask(values.isin(detect_missing_codes(values)))
    speakers = pairs["speaker"]
    if get_demographic_variable(name) == "sex":
        sexes = parse_sexes(values)
        if {"female", "male"} <= set(sexes):  # another word, such as `other`, contradicts neither
            sexes = sexes.where(sexes.isin(["female", "male"]))
        return pairs[sexes.groupby(speakers).transform("nunique") > 1]
    ages = parse_ages(values)
    if not pd.api.types.is_numeric_dtype(ages):
        return pairs[:0]
    gaps = ages.groupby(speakers).transform("max") - ages.groupby(speakers).transform("min")
    pairs = pairs[gaps > _MAX_AGE_GAP_YEARS]
    follow_up_years = _compute_follow_up_years(rows[is_in(rows["speaker"], pairs["speaker"])])
    gaps = gaps[pairs.index] - follow_up_years.reindex(pairs["speaker"]).fillna(0).to_numpy(float)
    has_several_ids = pairs["speaker"][gaps > _MAX_AGE_GAP_YEARS].nunique() > 1
    return pairs[gaps > (_MAX_AGE_GAP_YEARS if has_several_ids else _MAX_TYPO_YEARS)]


def _compute_follow_up_years(rows: pd.DataFrame) -> pd.Series:
    """Return the years between each speaker's first and last dated visit."""
    spans = [pd.Series(dtype=float)]
    for column in rows:
        name = column.removeprefix(LABEL_PREFIX)
        if column.startswith(LABEL_PREFIX) and (is_visit_column(name) or name == "year"):
            texts = rows[column].astype("str").str.extract(r"^((?:19|20)\d\d)(?:-|$)")[0]
            years = texts.astype(float).groupby(rows["speaker"].to_numpy())
            spans.append(years.max() - years.min())
    return pd.concat(spans, axis=1).max(axis=1)
