"""`predict` and `export-model`."""

from typing import Any

import click

import embedstore
from embedstore.cli.execution import report_result
from embedstore.cli.options import (
    corpus_option,
    device_option,
    keep_overlap_option,
    option,
    pattern_option,
    times_option,
    track_option,
    turns_option,
)
from embedstore.cli.output import print_line, print_table
from embedstore.heads.runs.prediction_results import (
    ExportModelResult,
    PredictResult,
    RecordingPrediction,
    SegmentPrediction,
    SpeakerPrediction,
)
from embedstore.message_log import RESEARCH_DISCLAIMER

_MAX_DISPLAYED_CLASSES = 4


def _format_outcome(row: RecordingPrediction | SegmentPrediction | SpeakerPrediction) -> list[str]:
    """Return the segment count, the prediction and, for a classifier, its top probabilities."""
    probabilities = row["probabilities"]
    prediction = str(row["prediction"]) if probabilities else f"{row['prediction']:.2f}"
    if row.get("unfamiliar"):
        prediction += " (unlike the training audio)"
    cells = [str(row["segments"]), prediction]
    if probabilities:
        ranked = sorted(probabilities.items(), key=lambda item: -item[1])[:_MAX_DISPLAYED_CLASSES]
        cells.append(", ".join(f"{name} {probability:.2f}" for name, probability in ranked))
    return cells


def _format_recording(row: RecordingPrediction | SegmentPrediction) -> str:
    return row["path"] if row["channel"] is None else f"{row['path']}, channel {row['channel']}"


def _format_segment(row: SegmentPrediction) -> str:
    return f"{_format_recording(row)}, {row['start']:g} to {row['end']:g} s"


def _print_predictions(result: PredictResult) -> None:
    header = ["Segments", result["target"]]
    if any(row["probabilities"] for row in result["segments"]):
        header.append("Probabilities")
    pooled_recordings = {(row["path"], row["speaker"]) for row in result["predictions"]}
    rows_by_title = {
        "Recording": [
            [_format_recording(row), *_format_outcome(row)] for row in result["predictions"]
        ],
        "Segment": [
            [_format_segment(row), *_format_outcome(row)]
            for row in result["segments"]
            if (row["path"], row["speaker"]) not in pooled_recordings
        ],
        "Speaker": [[row["speaker"], *_format_outcome(row)] for row in result["speakers"]],
    }
    for title, rows in rows_by_title.items():
        if rows:
            print_table([title, *header], rows)
    print_line()
    if evaluation := result["evaluation"]:
        print_line(evaluation["summary"])
        if evaluation["warning"]:
            print_line(f"Warning: {evaluation['warning']}")
    if result["assumption"]:
        print_line(result["assumption"])
    if result["threshold"] is not None:
        print_line(
            f"The positive class is predicted from a probability of {result['threshold']:.3f}."
        )
    print_line(RESEARCH_DISCLAIMER)


@click.command()
@click.argument("run")
@click.argument("sources", nargs=-1, required=True)
@corpus_option
@pattern_option
@option("--speaker", help="Whose turns to score: NAME,... or a table with path and role.")
@option(
    "--interviewer",
    multiple=True,
    help="Audio of an interviewer alone, with which to diarize the recordings. Repeatable.",
)
@option(
    "--speaker-model",
    show_default="as in training",
    help="The location of the speaker model for --interviewer, if it has moved.",
)
@turns_option
@times_option
@keep_overlap_option
@option(
    "--channel",
    show_default="as in training",
    help="The channel to score: left, right, a number from 0, or mix.",
)
@track_option
@option("--task", help="For a model trained on MODMA: the task that the audio corresponds to.")
@option("--single-speaker", is_flag=True, help="No interviewer speaks, so no turns are needed.")
@option(
    "--prevalence",
    type=float,
    show_default="as in training",
    help="The fraction of positive cases that the probabilities should assume.",
)
@option(
    "--encoder",
    multiple=True,
    help="The location of one of the run's encoders, if it has moved. Repeatable.",
)
@device_option
@report_result(_print_predictions)
def predict(**options: Any) -> PredictResult:
    """Apply the model of RUN to SOURCES, which are any sources that `extract` reads."""
    return embedstore.predict(**options)


def _print_model_export(result: ExportModelResult) -> None:
    print_line(f"Wrote the model to {result['path']}. `predict` takes that directory.")
    print_line("Its README.md is the model card. Add the study's language and setting to it.")


@click.command("export-model")
@click.argument("run")
@click.argument("out")
@report_result(_print_model_export)
def export_model(**options: Any) -> ExportModelResult:
    """Copy the model of RUN to the new directory OUT, without any participant's data."""
    return embedstore.export_model(**options)
