"""Render all the report files of a run."""

from typing import TYPE_CHECKING, NamedTuple

from embedstore.heads.results.run import RunResult

if TYPE_CHECKING:
    import pandas as pd


class RenderedReport(NamedTuple):
    """The text of `report.html`, and of each file in `paper/` by its name."""

    html: str
    paper_files: dict[str, str]


def render_report(result: RunResult, predictions: "pd.DataFrame") -> RenderedReport:
    """Render `result`, whose `predictions` have a row for each test segment in each repeat."""
    # Imported here because they load matplotlib, which a command that writes no report can skip.
    from embedstore.heads.report import figures, html_report, paper

    rendered_figures = figures.render_figures(result, predictions)
    return RenderedReport(
        html=html_report.render_run_page(result, rendered_figures),
        paper_files=paper.render_paper_files(result, rendered_figures),
    )
