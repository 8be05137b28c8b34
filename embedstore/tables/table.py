"""A table of text that remembers its row numbers, so that errors can name the row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from embedstore.errors import SourceError

_DECIMAL_COMMA_PATTERN = r"[-+]?[\d:.]*,\d+"
_THOUSANDS_COMMA_PATTERN = r"[-+]?[1-9]\d{0,2},\d{3}"


@dataclass(frozen=True)
class TextTable:
    source_path: str
    cells: pd.DataFrame  # Stripped text, "" where empty. The index is the row number in the file.
    separator: str | None  # None unless the file is delimited text.
    row_errors: Mapping[int, str]  # The reason for each dropped row, by row number.

    @property
    def file_name(self) -> str:
        return Path(self.source_path).name

    @property
    def base_directory(self) -> Path:
        """The directory from which relative paths in the cells start."""
        return Path(self.source_path).parent

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def __getitem__(self, column: str) -> pd.Series:
        if column not in self.cells:
            raise SourceError(
                f"{self.source_path} has no column {column!r}. It has: {', '.join(self.cells)}."
            )
        return self.cells[column]

    def select_rows(self, mask: pd.Series) -> "TextTable":
        return replace(self, cells=self.cells[mask])

    def raise_for_invalid_rows(self, invalid_mask: pd.Series, column: str, problem: str) -> None:
        """Raise SourceError for the first row in `invalid_mask`, naming its value in `column`."""
        if invalid_mask.any():
            row_number = invalid_mask.idxmax()
            value = self[column][row_number]
            raise SourceError(
                f"{self.source_path}, row {row_number}: {column} {value!r} {problem}."
            )

    def raise_for_row_errors(self) -> None:
        """Raise SourceError for the first dropped row, in a table that is useless without it."""
        if self.row_errors:
            row_number, reason = min(self.row_errors.items())
            raise SourceError(f"{self.source_path}, row {row_number}: {reason}.")

    def drop_invalid_rows(
        self, invalid_mask: pd.Series, column: str, problem: str, *, raise_if_majority: bool = True
    ) -> "TextTable":
        """Return a table in which the rows of `invalid_mask` have moved to `row_errors`.

        If most rows are invalid, the column is probably misread, so this raises SourceError.
        """
        invalid_mask = invalid_mask[self.cells.index]
        if not invalid_mask.any():
            return self
        if raise_if_majority and invalid_mask.mean() > 0.5:
            self.raise_for_invalid_rows(invalid_mask, column, problem)
        row_errors = dict(self.row_errors)
        for row_number, value in self[column][invalid_mask].items():
            row_errors[row_number] = f"{column} {value!r} {problem}"
        return replace(self, cells=self.cells[~invalid_mask], row_errors=row_errors)

    def normalize_decimal_commas(self, column: str) -> pd.Series:
        """Return `column`, with decimal points if all of its commas are decimal commas.

        Raises SourceError if they could also be thousands separators.
        """
        values = self[column]
        comma_mask = values.str.contains(",", regex=False)
        if not comma_mask.any():
            return values
        comma_values = values[comma_mask]
        if not comma_values.str.fullmatch(_DECIMAL_COMMA_PATTERN).all():
            return values
        if comma_values.str.contains(".", regex=False).any():
            return values
        if self.separator != ";" and comma_values.str.fullmatch(_THOUSANDS_COMMA_PATTERN).all():
            self.raise_for_invalid_rows(
                comma_mask, column, "may have a decimal or a thousands comma; use a point"
            )
        return values.str.replace(",", ".", regex=False)

    def get_label_values(self, column: str) -> pd.Series:
        """Return `column` as label values, with decimal commas normalized where that is safe."""
        # In a comma-separated file, a quoted "1,2" is as likely to be a list as a number.
        return self[column] if self.separator == "," else self.normalize_decimal_commas(column)
