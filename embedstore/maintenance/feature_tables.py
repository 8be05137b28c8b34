"""Read a table of features, select its columns, and join it to a store's segments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.columns import SEGMENT_COLUMNS
from embedstore.corpora import keyed_tables, label_tables
from embedstore.corpora.join_keys import NON_LABEL_KEY_COLUMNS, JoinKey
from embedstore.corpora.label_tables import LabelTable
from embedstore.corpora.listing import get_label_column, make_label_cells
from embedstore.corpora.time_values import parse_seconds
from embedstore.demographics import get_demographic_variable
from embedstore.errors import SourceError, UsageError
from embedstore.maintenance import opensmile_tables
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.tables import ResolvedSource, TextTable, normalize_column_name
from embedstore.text import is_in

type ColumnNames = str | Sequence[str] | None

_END_COLUMN = "end"
_END_TOLERANCE_SECONDS = 0.1  # Decoders disagree about the padding of compressed audio.


@dataclass(frozen=True)
class FeatureTable:
    labels: LabelTable  # Its cells also have the excluded age and sex, and each row's end.
    feature_names: list[str]


def read_feature_table(
    source: ResolvedSource,
    on: str | None,
    exclude: ColumnNames,
    segment_ids: pd.Series,
    notes: MessageLog,
) -> FeatureTable:
    """Read `source`, without the columns `exclude` and those that describe segments."""
    if on:
        table, keys = keyed_tables.read_with_explicit_keys(source, on, notes)
    else:
        other_keys = ("id", opensmile_tables.NAME_COLUMN)
        table = keyed_tables.read_with_default_keys(source, notes, other_keys)
        keys = [_find_key(table, segment_ids, notes)]
    excluded_names = resolve_column_names(exclude, list(table.cells), "exclude")
    key_columns = {"channel", *(key.table_column for key in keys)}
    if opensmile_tables.NAME_COLUMN in key_columns:
        table = opensmile_tables.normalize_table(table, notes)
    unused_names = [
        name
        for name in excluded_names
        if name not in key_columns and not get_demographic_variable(name)
    ]
    table = replace(table, cells=table.cells.drop(columns=unused_names, errors="ignore"))
    labels = label_tables.build_label_table(table, keys, bool(on), None, None, notes)

    cells = labels.table.cells
    metadata_names = [
        name for name in cells if name not in key_columns and _is_metadata(cells[name])
    ]
    if metadata_names:
        notes.info(
            f"{format_values(metadata_names, 9)} describe segments, and are not taken as features."
        )
    cells = cells.drop(columns=metadata_names)
    other_names = {*key_columns, *excluded_names}
    feature_names = [name for name in cells if name not in other_names]
    if not feature_names:
        raise SourceError(f"{table.source_path} has no column of features.")
    if labels.start_seconds is not None:
        if _END_COLUMN in table:
            end_seconds = parse_seconds(table, _END_COLUMN)[cells.index]
            cells = cells.assign(**{_END_COLUMN: end_seconds.astype("str").fillna("")})
        if (labels.start_seconds == 0).all() and cells[keys[0].table_column].is_unique:
            labels = replace(labels, start_seconds=None)  # Each row is a whole recording.
    labels = replace(labels, table=replace(labels.table, cells=cells), has_only_numbers=True)
    return FeatureTable(labels, feature_names)


def join_features(
    feature_table: FeatureTable,
    rows: pd.DataFrame,
    segment_ids: pd.Series,
    notes: MessageLog,
    same_speakers: bool,
) -> pd.DataFrame:
    """Return the table's cells for each of the catalog `rows`, with null where no row matches.

    A row that has an end applies only to a segment with that end or, if it is a whole recording,
    to the segments before that end.
    """
    labels = feature_table.labels
    segments = rows.assign(**make_label_cells(id=segment_ids))
    cells = label_tables.join_labels(labels, segments, notes, same_speakers=same_speakers)
    end_column = get_label_column(_END_COLUMN)
    if end_column not in cells:
        return cells
    table_ends = pd.to_numeric(cells.pop(end_column), errors="coerce")
    segment_ends = rows["end"] / SAMPLE_RATE
    differences = segment_ends - table_ends
    if labels.start_seconds is not None:
        differences = differences.abs()
    is_mismatch = differences > _END_TOLERANCE_SECONDS
    if not is_mismatch.any():
        return cells
    index = is_mismatch.idxmax()
    example = (
        f"{segment_ids[index]} ends at {segment_ends[index]:.2f} s, and its row at "
        f"{table_ends[index]:.2f} s"
    )
    if is_mismatch.sum() == table_ends.count():
        raise SourceError(
            f"{labels.table.source_path} describes other spans than the store's segments: "
            f"{example}. Compute one row for each segment, such as openSMILE's functionals."
        )
    segment_count = format_count(int(is_mismatch.sum()), "segment")
    notes.warn(
        f"The rows that start with {segment_count} end elsewhere, and are not used: {example}."
    )
    return cells.mask(np.broadcast_to(is_mismatch.to_numpy()[:, None], cells.shape))


def resolve_column_names(argument: ColumnNames, columns: Collection[str], option: str) -> list[str]:
    """Return the `columns` that the value `argument` of `option` names. Raises UsageError.

    Each string is one name, or several that are separated by commas and may contain `*`.
    """
    names = []
    for text in [argument] if isinstance(argument, str) else argument or ():
        items = [text] if normalize_column_name(text) in columns else text.split(",")
        for pattern in map(normalize_column_name, items):
            matches = [name for name in columns if fnmatchcase(name, pattern.replace("[", "[[]"))]
            if not matches:
                raise UsageError(
                    f"{format_option(option)} names {pattern!r}, and the table has "
                    f"{format_values(columns, 10)}."
                )
            names += matches
    return list(dict.fromkeys(names))


def _find_key(table: TextTable, segment_ids: pd.Series, notes: MessageLog) -> JoinKey:
    """Prefer an export's segment ids. openSMILE's instance names are the last choice."""
    if "id" in table and is_in(table["id"], segment_ids).any():
        return JoinKey("id", "id")
    has_standard_key = any(column in table for column in NON_LABEL_KEY_COLUMNS)
    first_name = next((name for name in table.cells if not _is_metadata(table[name])), None)
    if not has_standard_key and first_name == opensmile_tables.NAME_COLUMN:
        return JoinKey("path", opensmile_tables.NAME_COLUMN)
    return keyed_tables.find_default_key(table, notes)


def _is_metadata(column: pd.Series) -> bool:
    name = str(column.name)
    is_row_number = name == "index" and column.is_unique and column.str.isdecimal().all()
    return name in SEGMENT_COLUMNS or name.startswith("unnamed") or bool(is_row_number)
