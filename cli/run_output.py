"""Print the result of `sweep`, `train` or `finetune`."""

from embedstore.cli.output import print_line, print_paragraph, print_table
from embedstore.heads.report import control_tables, tables, text_summary
from embedstore.heads.report.formatting import ReportTable
from embedstore.heads.results.run import RunResult


def print_report_table(table: ReportTable) -> None:
    print_line()
    print_line(table.title)
    print_table(table.header, table.rows, leading_blank_line=False)
    print_paragraph(table.caption)


def print_run_summary(result: RunResult, explore: bool) -> None:
    """Print the summary, then the control tables; with `explore`, also the detailed tables."""
    for paragraph in text_summary.summarize_result(result):
        print_paragraph(paragraph)
    print_line()
    for paragraph in text_summary.describe_details(result):
        print_paragraph(paragraph)
    report_tables = list(control_tables.build_control_tables(result))
    if explore:
        report_tables += _build_detailed_tables(result)
    for table in report_tables:
        print_report_table(table)
    if report_tables:
        print_line()
    print_line(f"Report: {result['report']}")
    print_line(f"Run: {result['run']}")


def _build_detailed_tables(result: RunResult) -> list[ReportTable]:
    detailed_tables = []
    if "grid" in result:
        best_per_head = tables.select_best_per_head(result)
        detailed_tables.append(tables.build_exploration_table(result, best_per_head))
    return [
        *detailed_tables,
        tables.build_model_selection_table(result),
        *control_tables.build_recording_condition_tables(result),
        *tables.build_participant_tables(result),
        tables.build_headline_table(result),
    ]
