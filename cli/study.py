"""`run`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

import embedstore
from embedstore.cli.execution import report_result
from embedstore.cli.experiments import explore_option
from embedstore.cli.extract import print_diarization, print_extraction
from embedstore.cli.maintenance import print_import, print_label_changes
from embedstore.cli.options import option
from embedstore.cli.output import print_line
from embedstore.cli.run_output import print_run_summary
from embedstore.heads.results.study import StudyResult

_PRINTERS: dict[str, Callable[[Any], None]] = {
    "segment": print_diarization,
    "extract": print_extraction,
    "label": print_label_changes,
    "import": print_import,
}


def _print_study(result: StudyResult, explore: bool) -> None:
    print_run = partial(print_run_summary, explore=explore)
    for number, step in enumerate(result["steps"], 1):
        command = step["command"]
        print_line()
        print_line(
            f"Step {number}, {command}: {'already done' if step['already_done'] else 'done'}"
        )
        # A run's scores are the purpose of a study, so they are printed even if they are not new.
        if command not in _PRINTERS or not step["already_done"]:
            _PRINTERS.get(command, print_run)(step["result"])


@click.command()
@click.argument("study")
@option("--store", show_default="the file's", help="The store that all steps use.")
@explore_option
@report_result(_print_study, "explore")
def run(**options: Any) -> StudyResult:
    """Run the steps of the TOML file STUDY in order, and skip those that are done."""
    return embedstore.run(**options)
