"""`finetune` and `reproduce`."""

from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.experiments import build_evaluation_options, explore_option
from embedstore.cli.options import (
    device_option,
    encoder_option,
    errata_option,
    missing_option,
    option,
)
from embedstore.cli.output import print_line
from embedstore.cli.run_output import print_report_table, print_run_summary
from embedstore.heads.report import tables
from embedstore.heads.results.reproduction import ReproduceResult
from embedstore.heads.results.run import RunResult

_DEPTH_HELP = (
    "What to fine-tune: all; transformer, with the convolutions frozen; or K, for the top K blocks."
)
_BATCH_HELP = "The batch size, in clips."
_ACCUMULATE_HELP = "The number of batches whose gradients make one optimizer step."


@click.command()
@build_evaluation_options(defaults.FINETUNE_FOLDS, "1")
@option("--schedule", default=defaults.SCHEDULE, help="The phases and their epoch counts.")
@option("--depth", default=defaults.DEPTH, help=_DEPTH_HELP)
@option("--model", help="The feature set to start from, if the store has several.")
@encoder_option
@option(
    "--head",
    "--heads",
    "head",
    default=defaults.FINETUNE_HEAD,
    help="The head to train: weighted, linear, mlp or attention.",
)
@option(
    "--layers",
    show_default="all for weighted, else the last",
    help="The layers that the head reads.",
)
@option("--pooling", default=defaults.POOLING, help="The pooling over time: mean, max or mean+std.")
@option("--rate", default=defaults.ENCODER_LEARNING_RATE, help="The encoder's learning rate.")
@option("--head-rate", default=defaults.HEAD_LEARNING_RATE, help="The head's learning rate.")
@option("--batch", default=defaults.BATCH_SIZE, help=_BATCH_HELP)
@option("--accumulate", default=defaults.ACCUMULATION_STEPS, help=_ACCUMULATE_HELP)
@option(
    "--warmup",
    default=defaults.WARMUP_FRACTION,
    help="The fraction of a full phase that is learning-rate warmup.",
)
@option(
    "--clip",
    default=defaults.MAX_GRADIENT_NORM,
    help="The maximum gradient norm, or 0 for no clipping.",
)
@option(
    "--patience",
    default=defaults.PATIENCE,
    help="Stop a full phase after this many epochs without improvement.",
)
@option(
    "--time-mask",
    default=defaults.TIME_MASK_FRACTION,
    help="The fraction of frames to mask in training.",
)
@option("--dropout", default=defaults.DROPOUT, help="The dropout probability in each block.")
@option(
    "--layerdrop",
    default=defaults.LAYERDROP,
    help="The probability of skipping a block in training.",
)
@option(
    "--gradient-checkpointing", is_flag=True, help="Use less memory, and about a third more time."
)
@explore_option
@report_result(print_run_summary, "explore")
def finetune(**options: Any) -> RunResult:
    """Train a head and the encoder in phases, and score the best phase on held-out speakers."""
    return embedstore.finetune(**options)


def _print_reproduction(result: ReproduceResult) -> None:
    if "experiments" not in result:  # a dry run only logs its estimate
        return
    for caveat in result["caveats"]:
        print_line(caveat)
    print_report_table(tables.build_reproduction_table(result["experiments"]))
    print_line()
    print_line(f"Report: {result['report']}")


@click.command()
@click.argument("corpus", type=click.Choice(["daic-woz", "modma"]))
@click.argument("source")
@click.argument("store")
@option("--frozen", is_flag=True, help="Skip fine-tuning, so that a laptop can finish.")
@option("--grid", is_flag=True, help="Search the paper's grid, selecting on validation rows.")
@option("--dry-run", is_flag=True, help="Only estimate the time.")
@errata_option
@device_option
@missing_option
@option("--model", help="An encoder instead of the paper's.")
@option("--rate", type=float, help="The encoder's learning rate, instead of the paper's.")
@option("--epochs", type=int, help="The number of epochs, instead of the paper's.")
@option("--pooling", help="The pooling over time, instead of the paper's.")
@option("--layers", help="The layers that the head reads, instead of the paper's.")
@option("--depth", help=_DEPTH_HELP)
@option("--batch", type=int, help=_BATCH_HELP)
@option("--accumulate", type=int, help=_ACCUMULATE_HELP)
@option("--folds", help="The folds or the split's ratios, instead of the paper's.")
@option("--seed", type=int, help="The random seed for the split and training.")
@report_result(_print_reproduction)
def reproduce(**options: Any) -> ReproduceResult:
    """Run a published protocol on SOURCE, from the download to a report."""
    return embedstore.reproduce(**options)
