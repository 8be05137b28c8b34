"""The segment table that users see: catalog rows with times in seconds and typed labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.columns import LABEL_PREFIX, NUMBER_PATTERN, SEGMENT_COLUMNS, parse_number
from embedstore.errors import NotFoundError, UsageError
from embedstore.message_log import format_values
from embedstore.store.catalog import SourceRecords
from embedstore.store.results import SegmentRecord
from embedstore.text import normalize_text, normalize_text_series

NA_STRINGS = ("na", "n/a", "nan", "null", "none", "#n/a", "-", ".")


def build_qualified_ids(rows: pd.DataFrame, sources: SourceRecords) -> pd.Series:
    """Return each row's id within the store: its source's name, a slash, and its `id`."""
    return _get_source_names(rows, sources) + "/" + rows["id"]


def to_segment_table(rows: pd.DataFrame, sources: SourceRecords) -> pd.DataFrame:
    """Convert catalog rows to the table of `Store.segments`."""
    paths = rows["path"]
    archive_mask = rows["member"] != ""
    if archive_mask.any():
        paths = paths.mask(archive_mask, paths + "/" + rows["member"])
    source_names = _get_source_names(rows, sources)
    columns = {
        "id": source_names + "/" + rows["id"],
        "path": paths,
        "speaker": rows["speaker"].mask(rows["speaker"] == ""),
        "start": rows["start"] / SAMPLE_RATE,
        "end": rows["end"] / SAMPLE_RATE,
        "duration": rows["samples"] / SAMPLE_RATE,
    }
    class_orders: dict[str, list[str]] = {}
    for record in sources.values():
        class_orders |= record["ordered"]
    for column in rows:
        if column.startswith(LABEL_PREFIX) and (rows[column] != "").any():
            name = column.removeprefix(LABEL_PREFIX)
            columns[name] = infer_column_type(rows[column], class_orders.get(name))
    columns["channel"] = rows["channel"].astype("Int64").mask(rows["channel"] < 0)
    columns["source"] = source_names
    columns["key"] = rows["key"]
    return pd.DataFrame(columns)


def get_label_names(segments: pd.DataFrame) -> list[str]:
    return [column for column in segments if column not in SEGMENT_COLUMNS]


def infer_column_type(text: pd.Series, class_order: list[str] | None = None) -> pd.Series:
    """Convert `text` to ordered classes or to numbers if every value fits, else keep it as text.

    `NA_STRINGS` denote a missing value only in a numeric column: among words, NA is a class.
    """
    text = normalize_text_series(text)
    text = text.mask(text == "")
    codes, values = text.factorize()
    if class_order and values.isin(class_order).all():
        return pd.Series(pd.Categorical(text, class_order, ordered=True), text.index)
    number_mask = values.str.fullmatch(NUMBER_PATTERN)
    if not number_mask.any() or not (number_mask | values.str.lower().isin(NA_STRINGS)).all():
        return text
    numbers = values.where(number_mask).astype("float64").array.take(codes, allow_fill=True)
    column = pd.Series(numbers, text.index, dtype="float64")
    non_null = column.dropna()
    if not ((non_null % 1 == 0) & (non_null.abs() < 2**53)).all():
        return column
    return column.astype("Int64" if column.hasnans else "int64")


def is_compatible_value(column: pd.Series, text: str) -> bool:
    """Return whether the typed `column` keeps its type if `text` is added to it."""
    if column.dtype == "category":
        return not text or text in column.cat.categories
    if not pd.api.types.is_numeric_dtype(column):
        return True
    return text.lower() in ("", *NA_STRINGS) or parse_number(text) is not None


def fold_column_name(name: str) -> str:
    """Return `name` in lower case and with single spaces, as the store keeps column names."""
    return " ".join(name.split()).lower()


def resolve_column_name(segments: pd.DataFrame, name: str) -> str:
    """Return the column of `segments` that matches `name` in any case. Raises UsageError."""
    column = fold_column_name(normalize_text(name))
    if column not in segments:
        available_columns = ", ".join(["speaker", *get_label_names(segments)])
        raise UsageError(f"The store has no column {name!r}. It has: {available_columns}.")
    return column


def make_unknown_speaker_error(speaker: str, known_speakers: pd.Index) -> NotFoundError:
    return NotFoundError(
        f"The store has no speaker {speaker!r}. "
        f"Ids must match exactly, such as {format_values(known_speakers[:3])}."
    )


def to_json_records(segments: pd.DataFrame, positions: np.ndarray) -> list[SegmentRecord]:
    """Return the segments at `positions` as JSON-serialisable records."""

    def take_values(name: str) -> list[Any]:
        values = segments[name].take(positions).tolist()
        return [None if pd.isna(value) else value for value in values]

    fields = {name: take_values(name) for name in ("id", "speaker", "start", "end", "duration")}
    labels = {name: take_values(name) for name in get_label_names(segments)}
    return [
        SegmentRecord(
            id=fields["id"][row],
            speaker=fields["speaker"][row],
            start=fields["start"][row],
            end=fields["end"][row],
            duration=fields["duration"][row],
            labels={
                name: values[row] for name, values in labels.items() if values[row] is not None
            },
        )
        for row in range(len(positions))
    ]


def list_channels(segments: pd.DataFrame) -> list[int]:
    return sorted(map(int, segments["channel"].fillna(MIX_CHANNEL).unique()))


def has_only_whole_segments(segments: pd.DataFrame, read_options: Mapping[str, Any]) -> bool:
    """Return whether `segments`, of a source read with `with_whole`, include no windows."""
    if not read_options.get("with_whole"):
        return False
    cut_kinds = set(segments["cut"].dropna())
    return "whole" in cut_kinds and "window" not in cut_kinds


def _get_source_names(rows: pd.DataFrame, sources: SourceRecords) -> pd.Series:
    codes, source_ids = rows["source"].factorize()
    names = [
        sources[source_id]["name"] if source_id in sources else source_id
        for source_id in source_ids
    ]
    return pd.Series(pd.array(names, "str").take(codes), rows.index)
