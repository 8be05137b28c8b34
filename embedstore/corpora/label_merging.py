"""Combine the columns of a dataset's several tables, without letting one overwrite another."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from embedstore.message_log import MessageLog, format_values


class TableColumn(NamedTuple):
    table_name: str
    name: str
    values: pd.Series  # Text for each segment, and "" where the table has none.


def merge_columns(columns: Iterable[TableColumn], notes: MessageLog) -> dict[str, pd.Series]:
    """Merge the `columns` that share a name. If they disagree, each becomes `TABLE.NAME`."""
    columns_by_name = defaultdict(list)
    for column in columns:
        columns_by_name[column.name].append(column)
    values_by_name = {}
    for name, namesakes in columns_by_name.items():
        merged_values = _merge_values([column.values for column in namesakes])
        if merged_values is not None:
            values_by_name[name] = merged_values
            continue
        qualified = {f"{column.table_name.lower()}.{name}": column.values for column in namesakes}
        notes.warn(f"The tables disagree on {name!r}, so it is kept as {format_values(qualified)}.")
        values_by_name |= qualified
    return values_by_name


def _merge_values(columns: list[pd.Series]) -> pd.Series | None:
    """Return the non-blank value of each row, or None if a row has two."""
    merged_values = columns[0]
    for values in columns[1:]:
        merged_values = merged_values.mask(merged_values == "", values)
        if ((values != "") & (values != merged_values)).any():
            return None
    return merged_values
