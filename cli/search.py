"""`similar` and `serve`."""

from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import (
    device_option,
    encoder_option,
    missing_option,
    option,
    track_option,
)
from embedstore.cli.output import print_line, print_table
from embedstore.message_log import format_count
from embedstore.search.results import (
    DuplicatesResult,
    NeighboursResult,
    SearchEvaluationResult,
    SegmentNeighbour,
    SimilarResult,
    SpeakerNeighbour,
)
from embedstore.service.results import ServeResult

_model_option = option("--model", help="The feature set to use, if the store has several.")


def _print_search_evaluation(result: SearchEvaluationResult) -> None:
    print_line(
        f"Nearest-clip accuracy {result['top1']:.3f}, equal error rate {result['eer']:.3f}: "
        f"{format_count(result['clips'], 'clip')} of {format_count(result['speakers'], 'speaker')}"
        ", each half scored with the other half's transform."
    )


def _print_duplicates(result: DuplicatesResult) -> None:
    if result["duplicates"]:
        rows = (
            (*pair["speakers"], f"{pair['score']:.2f}", pair["reason"])
            for pair in result["duplicates"]
        )
        header = ("Speaker", "Probably also", "Similarity", "Reason")
        print_table(header, rows, leading_blank_line=False)
        print_line(
            "Listen to them. If they are one person, give them one id with `embedstore label`."
        )
    elif result["single_recordings"]:
        print_line("No pair stands out, but one recording of an id cannot rule out a second id.")
    else:
        print_line("No two ids sound like one person.")


def _format_neighbour_row(neighbour: SpeakerNeighbour | SegmentNeighbour) -> list[str]:
    labels = ", ".join(f"{name} {value}" for name, value in neighbour["labels"].items())
    segment_id = neighbour["closest"][0]["id"] if "closest" in neighbour else neighbour["id"]
    return [neighbour["speaker"] or "", f"{neighbour['score']:.3f}", labels, segment_id]


def _print_neighbours(result: NeighboursResult) -> None:
    if not result["neighbours"]:
        print_line("There is no other candidate.")
        return
    rows = (_format_neighbour_row(neighbour) for neighbour in result["neighbours"])
    print_table(("Speaker", "Cosine", "Labels", "Closest segment"), rows, leading_blank_line=False)


def _print_similar(result: SimilarResult) -> None:
    if "top1" in result:
        _print_search_evaluation(result)
    elif "duplicates" in result:
        _print_duplicates(result)
    else:
        _print_neighbours(result)


@click.command()
@click.argument("store")
@option("--speaker", help="Find the voices nearest to this stored speaker's.")
@option("--segment", help="Find the voices nearest to the stored segment with this id.")
@option("--audio", help="Find the voices nearest to the one in this audio file.")
@option(
    "--channel",
    show_default="as in the store",
    help="The channel of --audio to use: left, right or mix.",
)
@track_option
@option("--evaluate", is_flag=True, help="Measure how well the search discriminates speakers.")
@option("--duplicates", is_flag=True, help="List ids that are probably one person.")
@option("-k", "--k", default=defaults.NEIGHBOUR_COUNT, help="The number of neighbours to list.")
@option("--segments", is_flag=True, help="List segments instead of speakers.")
@option("--where", help="Search only segments that match this: 'gender == f and age >= 30'.")
@missing_option
@option("--layer", type=int, help="Compare this layer's means instead of the speaker embeddings.")
@_model_option
@encoder_option
@option(
    "--seed",
    default=defaults.SEED,
    help="The random seed for the samples of --evaluate and --duplicates.",
)
@device_option
@report_result(_print_similar)
def similar(**options: Any) -> SimilarResult:
    """List the speakers of STORE whose voices are nearest."""
    return embedstore.similar(**options)


@click.command()
@click.argument("store")
@option("--host", default=defaults.HOST, help="The address to listen on.")
@option("--port", default=defaults.PORT, help="The port to listen on, or 0 for any free port.")
@option(
    "--token",
    help="A secret that clients must send. Other users can see a command line, so it is safer to "
    "set EMBEDSTORE_TOKEN.",
    show_default="a random one, in the printed URL",
)
@option("--no-token", is_flag=True, help="Let every user of this machine connect without a token.")
@option("--allow-host", multiple=True, help="A host name by which clients reach this server.")
@option("--audio", is_flag=True, help="Let clients listen to the store's segments.")
@option("--writable", is_flag=True, help="Let clients add labelled audio.")
@_model_option
@encoder_option
@option(
    "--run",
    multiple=True,
    help="Also serve this run or exported model, and load its encoders. Repeatable.",
)
@option("--speaker-model", help="The location of the runs' speaker model, if it has moved.")
@missing_option
@option(
    "--max-upload-mb",
    type=float,
    default=defaults.MAX_UPLOAD_MB,
    help="The maximum size of an upload, in megabytes.",
)
@option(
    "--max-seconds",
    type=float,
    default=defaults.MAX_UPLOAD_SECONDS,
    help="The maximum duration of the audio in one upload.",
)
@option(
    "--queue-seconds",
    type=float,
    show_default="120; on a GPU, 9600",
    help="Reject requests while this much audio is queued.",
)
@device_option
@report_result(lambda result: print_line("Stopped.", to_stderr=True))
def serve(**options: Any) -> ServeResult:
    """Serve STORE over HTTP and WebSocket, with a web page."""
    return embedstore.serve(**options)
