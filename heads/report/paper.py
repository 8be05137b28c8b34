"""The files of a run's `paper/` directory: its methods text, tables and figures."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from embedstore.columns import parse_number
from embedstore.heads.report import control_tables, tables
from embedstore.heads.report.figures import ReportFigure
from embedstore.heads.report.formatting import NumberCell, ReportTable
from embedstore.heads.report.methods import build_methods_paragraph, list_references
from embedstore.heads.results.run import RunResult
from embedstore.text import escape_formulas

_MAX_SLUG_LENGTH = 50
_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 as a legacy encoding


def render_paper_files(result: RunResult, figures: Sequence[ReportFigure]) -> dict[str, str]:
    """Return the text of each file, by its name."""
    files = {}
    if methods := build_methods_paragraph(result):
        files["methods.txt"] = "\n\n".join([methods, *list_references(result)]) + "\n"
    paper_tables = [
        tables.build_headline_table(result),
        *tables.build_participant_tables(result),
        *control_tables.build_recording_condition_tables(result),
        *control_tables.build_control_tables(result, is_complete=True),
    ]
    for number, table in enumerate(paper_tables, 1):
        slug = re.sub(r"[^a-z0-9]+", "-", table.name.lower())[:_MAX_SLUG_LENGTH].strip("-")
        files[f"table-{number}-{slug}.csv"] = _render_csv(table)
    for figure in figures:
        files[f"figure-{figure.name}.svg"] = figure.svg
    return files


def _render_csv(table: ReportTable) -> str:
    """Render `table` with one plain number, or text that is not a formula, in each cell."""
    columns = []
    for index, name in enumerate(table.header):
        values = [_split_cell(row[index]) for row in table.rows]
        for template in dict.fromkeys(key for cell_values in values for key in cell_values):
            column = [cell_values.get(template) for cell_values in values]
            columns.append([template.format(name), *map(_format_value, column)])
    cells = pd.Series([cell for row in zip(*columns, strict=True) for cell in row])
    # Labels must not run as spreadsheet formulas, but signed numbers must stay numbers.
    is_text = [parse_number(cell) is None for cell in cells]
    escaped_cells = escape_formulas(cells).where(is_text, cells)
    buffer = io.StringIO()
    csv.writer(buffer).writerows(escaped_cells.to_numpy().reshape(-1, len(columns)))
    return _BYTE_ORDER_MARK + buffer.getvalue()


def _split_cell(cell: str) -> Mapping[str, str | float | None]:
    return cell.numbers if isinstance(cell, NumberCell) else {"{}": cell}


def _format_value(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)
