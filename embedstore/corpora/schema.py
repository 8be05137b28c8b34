"""Column schemas for the stages of the segment table, and the first stage: the listing."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from embedstore.audio.spans import MIX_CHANNEL, WHOLE_RECORDING_SPANS
from embedstore.columns import LABEL_PREFIX


@dataclass(frozen=True)
class SegmentColumn:
    name: str
    dtype: str
    description: str
    default: object = None  # For missing cells. None makes the column required.


@dataclass(frozen=True)
class SegmentSchema:
    """The columns of one stage. Every stage may also have a `label:NAME` text column per label."""

    stage: str
    columns: tuple[SegmentColumn, ...]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def extend(
        self, stage: str, *columns: SegmentColumn, without: Collection[str] = ()
    ) -> "SegmentSchema":
        """Return the schema of a later `stage`, which adds `columns` and drops `without`."""
        kept_columns = [column for column in self.columns if column.name not in without]
        return SegmentSchema(stage, (*kept_columns, *columns))

    def validate_table(self, table: pd.DataFrame) -> None:
        """Raise TypeError unless `table` has exactly these columns and dtypes. Reads no rows."""
        columns = self._list_columns(table)
        self._validate_names(table, [column.name for column in columns])
        dtypes = table.dtypes
        for column in columns:
            if dtypes[column.name] != column.dtype:
                raise TypeError(
                    f"The {self.stage} table's column {column.name!r} has dtype "
                    f"{dtypes[column.name]}, expected {column.dtype}."
                )

    def build_table(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return `cells` in the schema's order and dtypes, with defaults for missing cells.

        Raises TypeError for an undeclared column, or if rows are missing a required one.
        """
        required_names = [column.name for column in self.columns if column.default is None]
        self._validate_names(cells, required_names if len(cells) else [])
        values_by_name = {}
        for column in self._list_columns(cells):
            if column.name not in cells:
                values = pd.Series(column.default, cells.index)
            elif column.default is None:
                values = cells[column.name]
            else:
                values = cells[column.name].fillna(column.default)
            values_by_name[column.name] = values.astype(column.dtype)
        return pd.DataFrame(values_by_name)

    def _list_columns(self, table: pd.DataFrame) -> list[SegmentColumn]:
        """Return the declared columns, followed by the label columns of `table`."""
        label_columns = [
            SegmentColumn(name, "str", "A label.", default="")
            for name in table
            if name.startswith(LABEL_PREFIX)
        ]
        return [*self.columns, *label_columns]

    def _validate_names(self, table: pd.DataFrame, required_names: list[str]) -> None:
        if missing_names := [name for name in required_names if name not in table]:
            raise TypeError(f"The {self.stage} table is missing the columns {missing_names}.")
        declared_names = self.column_names
        undeclared_names = [
            name
            for name in table
            if name not in declared_names and not name.startswith(LABEL_PREFIX)
        ]
        if undeclared_names:
            raise TypeError(f"The {self.stage} table has undeclared columns {undeclared_names}.")


# Offsets and lengths are in samples at 16 kHz.
LISTING_SCHEMA = SegmentSchema(
    "listing",
    (
        SegmentColumn("name", "str", "The recording's name within its source."),
        SegmentColumn("path", "str", "The absolute path of the audio file or archive."),
        SegmentColumn("member", "str", "The audio's name in that archive, if any.", default=""),
        SegmentColumn(
            "spans",
            "str",
            "The `start:end` sample ranges that are concatenated, separated by spaces.",
            default=WHOLE_RECORDING_SPANS,
        ),
        SegmentColumn("speaker", "str", "The speaker id, or empty if unknown.", default=""),
        SegmentColumn("channel", "int64", "The channel index, or the mix.", default=MIX_CHANNEL),
        SegmentColumn("window", "int64", "The window length, or 0 for no windows.", default=0),
        SegmentColumn("hop", "int64", "The offset between the starts of windows.", default=0),
        SegmentColumn(
            "end_tolerance", "int64", "How far a span may end past the recording's end.", default=0
        ),
        SegmentColumn("transcript", "object", "The row's Transcript, if any.", default=""),
    ),
)
