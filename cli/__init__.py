"""The command line. Each command parses its options, calls one library function and prints."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from embedstore.cli import (
    doctor,
    experiments,
    extract,
    finetuning,
    maintenance,
    predict,
    review,
    search,
    store,
    study,
)

_COMMANDS = [
    doctor.doctor,
    experiments.runs,
    experiments.sweep,
    experiments.train,
    extract.extract,
    extract.segment,
    finetuning.finetune,
    finetuning.reproduce,
    maintenance.compact,
    maintenance.forget,
    maintenance.import_features,
    maintenance.label,
    maintenance.remove,
    maintenance.verify,
    predict.export_model,
    predict.predict,
    review.review,
    search.serve,
    search.similar,
    store.export,
    store.info,
    study.run,
]


class _StrictGroup(click.Group):
    """Rejects a repeated single-value option, of which click would silently keep the last value."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, command_args = super().resolve_command(ctx, args)
        if command is not None:
            _reject_repeated_options(command, ctx, command_args)
        return name, command, command_args


def _reject_repeated_options(
    command: click.Command, parent_context: click.Context, args: list[str]
) -> None:
    parser = command.make_parser(click.Context(command, parent_context))
    try:
        _, _, parameters = parser.parse_args(list(args))
    except click.UsageError:
        return  # the command's own parser reports it
    for parameter in parameters:
        is_single_value = isinstance(parameter, click.Option) and not (
            parameter.multiple or parameter.is_flag
        )
        if is_single_value and parameters.count(parameter) > 1:
            raise click.UsageError(f"{parameter.opts[0]} is given twice, and takes one value.")


def _skip_final_garbage_collection() -> None:
    if "triton" not in sys.modules:  # Triton prints leak warnings for frozen objects
        gc.freeze()


@click.group(
    cls=_StrictGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="embedstore")
def main() -> None:
    """Encode speech once, keep every layer, and work from the store.

    A research tool, not a diagnostic device.
    """
    # Garbage collection of torch's objects, on import and at exit, takes over half a second.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_garbage_collection)
    # Huge pages avoid most page faults in large tensors. torch reads the variable once.
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
