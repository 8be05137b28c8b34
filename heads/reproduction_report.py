"""The report of `reproduce`."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from embedstore.heads.report import html_report, tables
from embedstore.heads.report.control_sentences import describe_confounding
from embedstore.heads.report.formatting import ReportTable
from embedstore.heads.report.text_summary import ReportWarning
from embedstore.heads.results.reproduction import ReproducedExperiment
from embedstore.heads.runs.run_directory import REPORT_FILENAME, read_run_result


def list_confound_warnings(experiments: Sequence[ReproducedExperiment]) -> list[str]:
    """Return a sentence for each of `experiments` whose headline a control explains."""
    warnings = (
        f"{experiment['title']}: {describe_confounding(read_run_result(Path(experiment['run'])))}."
        for experiment in experiments
        if experiment["confounds"]
    )
    return [ReportWarning(warning) for warning in dict.fromkeys(warnings)]


def render_reproduction_page(
    paper: str,
    experiments: Sequence[ReproducedExperiment],
    caveats: Sequence[str],
    ablation_tables: Sequence[ReportTable],
) -> str:
    report_tables = [tables.build_reproduction_table(experiments), *ablation_tables]
    body = [*map(html_report.render_table, report_tables), _render_run_links(experiments)]
    return html_report.render_document(paper, caveats, body)


def _render_run_links(experiments: Sequence[ReproducedExperiment]) -> str:
    titles_by_run = {
        Path(experiment["run"]).name: experiment["title"] for experiment in experiments
    }
    items = [
        f'<li><a href="../runs/{escape(run_name)}/{REPORT_FILENAME}">{escape(title)}</a>'
        for run_name, title in titles_by_run.items()
    ]
    return f"<h2>Each run's report</h2><ul>{''.join(items)}</ul>"
