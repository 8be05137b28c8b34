"""Read a pandas DataFrame as rows of text."""

from collections.abc import Iterator

import pandas as pd

from embedstore.tables.rows import NumberedRow, format_cell


def read_rows(frame: pd.DataFrame) -> Iterator[NumberedRow]:
    """Yield the header as row 0, then the rows. A named index level counts as a column."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    if index_names:
        frame = frame.reset_index(index_names)
    yield 0, list(map(str, frame.columns))
    columns = [_to_python_values(column) for _, column in frame.items()]
    for row_number, values in enumerate(zip(*columns, strict=True), 1):
        yield row_number, list(map(format_cell, values))


def _to_python_values(column: pd.Series) -> pd.Series:
    # Widening a float32 to a Python float would turn 21.3 into 21.299999237060547.
    dtype = "str" if column.dtype == "float32" else object
    return column.astype(dtype).where(column.notna(), None)
