"""`review`."""

from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import option
from embedstore.cli.output import print_line
from embedstore.message_log import format_count
from embedstore.service.results import ReviewResult


def _print_review(result: ReviewResult) -> None:
    print_line(
        f"{result['turns']} has {format_count(len(result['swapped']), 'recording')} with swapped "
        f"roles, and {len(result['excluded']):,} excluded. Run extract to update a store."
    )


@click.command()
@click.argument("turns")
@option("--port", default=defaults.REVIEW_PORT, help="The TCP port, or 0 for any free one.")
@report_result(_print_review)
def review(**options: Any) -> ReviewResult:
    """Listen to the speakers in TURNS, from segment, and swap roles or exclude recordings."""
    return embedstore.review(**options)
