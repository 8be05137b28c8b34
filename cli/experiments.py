"""`sweep`, `train` and `runs`."""

from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import Decorator, combine_options, device_option, missing_option, option
from embedstore.cli.output import print_line, print_table
from embedstore.cli.run_output import print_run_summary
from embedstore.heads.report import formatting, text_summary
from embedstore.heads.results.listing import RunOverview, RunsResult
from embedstore.heads.results.run import RunResult

explore_option = option(
    "--explore",
    is_flag=True,
    help="Also print every metric, the model selected in each fold, and each head's best score.",
)


def build_evaluation_options(default_folds: int | str, default_repeats: str) -> Decorator:
    """Return the argument and options that `sweep`, `train` and `finetune` share."""
    return combine_options(
        click.argument("store"),
        option(
            "--target",
            required=True,
            help="The label to predict, or a condition such as 'phq9 >= 10' for a binary target.",
        ),
        option(
            "--recode",
            multiple=True,
            help="Rename or merge the target's classes: MDD=depressed,HC=control. A class with no "
            "new name is excluded.",
        ),
        option("--where", help="Use only the segments that match this: 'task == interview'."),
        option(
            "--test-where",
            help="Test once on the speakers who match this, and train on the rest: 'site == B'.",
        ),
        option(
            "--split",
            type=click.Choice(["speaker", "segment"]),
            default=defaults.SPLIT,
            help="What the training and test sets do not share. With segment, speakers overlap, as "
            "in much published work.",
        ),
        option(
            "--folds",
            type=str,
            default=default_folds,
            help="A number of folds; loso for leave-one-speaker-out; a column such as site; or the "
            "ratios of one split.",
        ),
        option(
            "--repeats",
            type=int,
            show_default=default_repeats,
            help="How many times to repeat the cross-validation with new folds.",
        ),
        option(
            "--unit", help="What gets one prediction: speaker, segment, or columns such as visit."
        ),
        missing_option,
        option("--stratify", show_default="the target", help="Stratify the folds by this column."),
        option(
            "--kind",
            show_default="inferred from its values",
            help="Treat the target as classes, ordered or numeric.",
        ),
        option("--order", help="An ordered target's classes, lowest first: mild,moderate,severe."),
        option("--positive", help="The positive class of a binary target."),
        option(
            "--sensitivity",
            type=float,
            help="Choose a decision threshold for this sensitivity, such as 0.9.",
        ),
        option(
            "--prevalence",
            type=float,
            show_default="the study's",
            help="Give predictive values for this fraction of positives.",
        ),
        option(
            "--balance/--no-balance",
            default=defaults.BALANCE,
            help="Give each class the same total weight in training.",
        ),
        option(
            "--by", multiple=True, help="Also score each subgroup of these columns: gender,site."
        ),
        option(
            "--robustness",
            is_flag=True,
            help="Also score the test speakers with a telephone band, reverberation, noise and "
            "compression. This encodes their audio again.",
        ),
        option(
            "--seed",
            default=defaults.SEED,
            help="The random seed for the folds, training and resampling.",
        ),
        device_option,
    )


_sweep_options = combine_options(
    build_evaluation_options(
        defaults.SWEEP_FOLDS, f"{defaults.SMALL_STUDY_REPEATS} in a small study, else 1"
    ),
    option("--model", multiple=True, show_default="all", help="A feature set to use. Repeatable."),
    option(
        "--heads",
        help="The heads to try: any of ridge, lda, logistic, svm, knn, forest, linear, mlp, "
        "weighted and attention, separated by commas.",
    ),
    option("--layers", help="The layers to try singly (6,8 or 0-3 or all) or jointly (2+6, 0:10)."),
    option(
        "--pooling",
        show_default=defaults.POOLING,
        help="The pooling over time: any of mean,max,mean+std.",
    ),
    option(
        "--side-by-side",
        help="Concatenate each speaker's features for the values of this column, such as task, "
        "into one input. Only for sweep.",
    ),
    option("--per-speaker", is_flag=True, help="Standardize the features within each speaker."),
    option(
        "--covariates",
        multiple=True,
        help="Test what the audio adds to these columns, such as age,gender.",
    ),
    option(
        "--ablate",
        multiple=True,
        help="Refit without, and with only, each group of these columns: task,valence.",
    ),
    option(
        "--permutations",
        default=defaults.PERMUTATIONS,
        help="The number of label permutations for a permutation test.",
    ),
    option("--learning-curve", is_flag=True, help="Also train on subsets of the speakers."),
    option(
        "--augment/--no-augment",
        default=defaults.AUGMENT,
        help="Train on the augmented copies that `extract --augment` stored.",
    ),
    option("--out", show_default="in the store", help="Create the run's directory here."),
    explore_option,
)


@click.command()
@_sweep_options
@report_result(print_run_summary, "explore")
def sweep(**options: Any) -> RunResult:
    """Select the best encoder, layer and head, and score that choice on held-out speakers."""
    return embedstore.sweep(**options)


@click.command()
@_sweep_options
@report_result(print_run_summary, "explore")
def train(**options: Any) -> RunResult:
    """Sweep, then save the selected model for `predict`."""
    return embedstore.train(**options)


def _format_run_row(run: RunOverview) -> list[str]:
    if not run["finished"]:
        return [run["name"], "corrupt" if run.get("damaged") else "unfinished", "", "", ""]
    score = formatting.format_with_interval(run["score"], run["interval"])
    headline = f"{formatting.METRIC_LABELS[run['metric']]} {score} by {run['unit']}"
    for confound in run["confounds"]:
        headline += f", matched by {confound}"
    if difference := run.get("difference"):
        change = formatting.format_with_interval(difference["score"], difference["interval"], "+")
        headline += f"; change {change}"
    split = "speakers overlap" if run["split"] == "segment" else "held-out speakers"
    finish_time = run["finished"][:16].replace("T", " ")
    return [run["name"], finish_time, run["target"], f"{split}, {run['folds']}", headline]


def _print_runs(result: RunsResult) -> None:
    runs = result["runs"]
    print_table(
        ["Run", "Finished (UTC)", "Target", "Split", "Headline"], map(_format_run_row, runs)
    )
    for run in runs:
        if "difference" in run:
            print_line()
            for line in text_summary.describe_comparison(
                run["name"], runs[0]["name"], run["difference"]
            ):
                print_line(line)


@click.command()
@click.argument("store")
@click.argument("compare", nargs=-1)
@report_result(_print_runs)
def runs(**options: Any) -> RunsResult:
    """List the runs of STORE, or COMPARE some by name, each with the first."""
    return embedstore.runs(**options)
