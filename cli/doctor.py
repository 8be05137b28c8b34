"""`doctor`."""

from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import device_option, option
from embedstore.cli.output import print_line
from embedstore.embedding.results import DoctorResult


def _print_diagnostics(result: DoctorResult) -> None:
    for name, value in (result["versions"] | result["devices"]).items():
        print_line(f"{name}: {value}")
    print_line()
    print_line(f"Checks of {result['model']} on {result['device']}, with a synthetic test signal:")
    for check in result["checks"]:
        if check["speed"]:
            status = "FAILED" if check["fault"] else "passed"
            kernels = f" with {check['kernels']} kernels" if check["kernels"] else ""
            print_line(
                f"{check['precision']}: {status}, with a cosine of {check['cosine']:.5f} to "
                f"float32 on the CPU; {check['speed']:,.0f} s of audio a second{kernels}"
            )
    for problem in result["problems"]:
        print_line(f"Problem: {problem}")
    if not result["problems"]:
        print_line("No problem was found.")


@click.command()
@option("--model", default=defaults.MODEL, help="The encoder to check and time.")
@device_option
@report_result(_print_diagnostics)
def doctor(**options: Any) -> DoctorResult:
    """Check and time an encoder on this machine, in a form fit for a bug report."""
    return embedstore.doctor(**options)
