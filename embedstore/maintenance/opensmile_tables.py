"""The CSV and ARFF tables of openSMILE's command line, SMILExtract."""

from dataclasses import replace

import pandas as pd

from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_values
from embedstore.tables import TextTable

NAME_COLUMN = "name"
_TIME_COLUMN = "frametime"
# The position of each frame, and the labels or placeholders that the standard configurations add.
_NON_FEATURE_COLUMNS = (
    *(_TIME_COLUMN, "frameindex", "framelength"),
    *("class", "numeric_class", "emotion"),
)
_DEFAULT_NAMES = ("unknown", "noname")
_MAX_FRAME_STEP_SECONDS = 0.1  # Low-level descriptors have a row every 0.01 s.


def normalize_table(table: TextTable, notes: MessageLog) -> TextTable:
    """Unquote the instance names, and drop openSMILE's columns that are not features.

    With several rows for a recording, their times become `start`. A table without names is
    returned as it is.
    """
    if NAME_COLUMN not in table:
        return table
    names = table[NAME_COLUMN].str.replace(r"^'(.*)'$", r"\1", regex=True)
    cells = table.cells.assign(**{NAME_COLUMN: names})
    table.raise_for_invalid_rows(
        names.isin(_DEFAULT_NAMES),
        NAME_COLUMN,
        "identifies no recording; run SMILExtract with -instname and the file's name",
    )
    if _TIME_COLUMN in table:
        start_seconds = pd.to_numeric(table.get_label_values(_TIME_COLUMN), errors="coerce")
        steps = start_seconds.groupby(names).diff()
        if steps[steps > 0].median() < _MAX_FRAME_STEP_SECONDS:
            raise SourceError(
                f"{table.source_path} has a row for each frame, and a feature set has one for each "
                "segment. Import functionals (-csvoutput), not low-level descriptors."
            )
        if (start_seconds > 0).any():
            cells = cells.assign(start=table[_TIME_COLUMN])
    if dropped_columns := [name for name in cells if name in _NON_FEATURE_COLUMNS]:
        notes.info(
            f"{table.file_name}: {format_values(dropped_columns)} are not taken as features."
        )
    return replace(table, cells=cells.drop(columns=dropped_columns))
