"""`extract` and `segment`."""

import shlex
from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import (
    corpus_option,
    dates_option,
    errata_option,
    exact_labels_option,
    keep_overlap_option,
    missing_option,
    on_option,
    option,
    pattern_option,
    times_option,
    track_option,
    turns_option,
)
from embedstore.cli.output import print_line
from embedstore.cli.store import print_segment_summary
from embedstore.diarization.results import DiarizationResult
from embedstore.extraction.results import DryRunResult, ExtractResult
from embedstore.message_log import format_bytes, format_count, format_duration


def print_extraction(result: ExtractResult | DryRunResult) -> None:
    if "disk_bytes" in result:
        print_segment_summary(result)
        print_line(f"Disk needed: {format_bytes(result['disk_bytes'])}. Nothing was written.")
        return
    speed = ""
    if result["encoded"]:
        speed = f" at {result['encoded_seconds'] / result['encoding_seconds']:,.1f}x real time"
    print_line(
        f"{format_count(result['segments'], 'segment')} "
        f"({format_duration(result['audio_seconds'])} of audio) in {result['store']}: "
        f"{result['encoded']:,} encoded{speed}, {result['reused']:,} reused, "
        f"{format_count(len(result['skipped']), 'input')} skipped. "
        f"Took {format_duration(result['seconds'])}."
    )
    if result["encoded"] and "waiting_seconds" in result:
        waiting_fraction = result["waiting_seconds"] / result["encoding_seconds"]
        print_line(
            f"The encoder waited {format_duration(result['waiting_seconds'])} for audio, "
            f"{waiting_fraction:.0%} of the encoding time."
        )
    if text := result.get("text"):
        print_line(
            f"{format_count(text['segments'], 'segment')} with words, and {text['missing']:,} "
            f"without: {format_count(text['encoded'], 'text')} embedded."
        )
    if copy_count := result.get("copies"):
        print_line(f"Also encoded {copy_count:,} augmented copies, for training.")


@click.command()
@click.argument("source")
@click.argument("store", required=False)
@option(
    "--model",
    multiple=True,
    show_default=f"the store's, or {defaults.MODEL}",
    help="A short name such as whisper-base, wavlm-base-plus, hubert-base, prosody or phonation; "
    "a hub name; or a directory. text or text:NAME embeds the transcripts. Repeatable.",
)
@option(
    "--last-layer",
    type=int,
    show_default="as in the store",
    help="Stop the encoder at this layer, to save time.",
)
@option("--frames", help="Also store every frame of these layers: 6,8 or all.")
@option(
    "--augment",
    type=int,
    show_default="as in the store, or 0",
    help="Also encode this many augmented copies of each segment for training, with random "
    "reverberation, noise and channel effects.",
)
@option("--keep-audio", is_flag=True, help="Also copy the 16 kHz audio into the store.")
@option(
    "--format",
    type=click.Choice(["zarr", "hdf5"]),
    show_default=f"the store's, or {defaults.FORMAT}",
    help="The file format for new vectors.",
)
@pattern_option
@option("--labels", help="A table of labels, joined by its path or speaker column.")
@on_option
@dates_option
@times_option
@missing_option
@option(
    "--channel",
    show_default="mix",
    help="The channel to use: left, right, a number from 0, or mix.",
)
@track_option
@option("--speech", is_flag=True, help="Keep only speech, and split it at pauses.")
@option("--window", type=float, help="Split audio into windows of this many seconds.")
@option(
    "--hop",
    type=float,
    show_default="the window",
    help="The seconds from one window's start to the next.",
)
@option("--with-whole", is_flag=True, help="Keep each whole segment beside its windows.")
@option("--dry-run", is_flag=True, help="Count segments, classes and disk space; load no model.")
@corpus_option
@option(
    "--join",
    type=int,
    show_default="5 for DAIC, else 1",
    help="Join this many turns into one segment.",
)
@errata_option
@option(
    "--speaker",
    help="Whose turns to keep: NAME,... or all, or a table with path and role. For a pipe, the "
    "speaker's id.",
)
@turns_option
@keep_overlap_option
@option(
    "--picture-valence",
    show_default=defaults.PICTURE_VALENCE,
    help="The valences of MODMA's pictures 26 to 28.",
)
@option("--name", show_default="its directory's", help="The source's name in the store.")
@option(
    "--same-speakers",
    is_flag=True,
    help="Each id is one person, even if another source has it or its age or sex conflicts.",
)
@option("--speaker-prefix", help="Prepend this to each speaker id, to keep sources' ids distinct.")
@option("--prune", is_flag=True, help="Remove this source's segments whose files no longer exist.")
@exact_labels_option
@option(
    "--context",
    type=float,
    show_default=f"the store's, or {defaults.CONTEXT_SECONDS:g}",
    help="The maximum seconds of audio in one encoder input.",
)
@option(
    "--device",
    default=defaults.DEVICE,
    help="The compute device: cpu, cuda, cuda:N, cuda:all, or auto for a GPU if there is one.",
)
@option(
    "--precision",
    show_default="as in the store, or float32 on a CPU and float16 on a GPU",
    help="The encoder's numeric precision: float32; on a CPU the faster int8 or bfloat16; on a GPU "
    "float16.",
)
@option("--watch", is_flag=True, help="Keep watching the directory for new recordings.")
@option("--shard", help="Process only shard I of N, written as I/N, for one job of an array.")
@option("--scheduler", help="Encode on the workers of the Dask scheduler at this address.")
@option(
    "--pcm",
    show_default=defaults.PCM,
    help="The encoding, sample rate and channel count of raw audio in a pipe.",
)
@report_result(print_extraction)
def extract(**options: Any) -> ExtractResult | DryRunResult:
    """Encode SOURCE into STORE. Only segments that are missing from the store are computed.

    SOURCE is an audio file, a directory, a manifest, or a corpus as it was delivered; or - for a
    pipe.
    """
    return embedstore.extract(**options)


def print_diarization(result: DiarizationResult) -> None:
    recordings = format_count(len(result["recordings"]), "recording")
    print_line(
        f"Wrote the turns of {recordings} to {result['out']}, and skipped {len(result['skipped'])}."
    )
    print_line(
        f"Check the roles before you use them: embedstore review {shlex.quote(result['out'])}"
    )


@click.command()
@click.argument("source")
@click.argument("out")
@option(
    "--interviewer",
    multiple=True,
    help="Audio of an interviewer alone, of 10 s or more. Repeatable.",
)
@option(
    "--speakers",
    default=defaults.SPEAKER_COUNT,
    help="The number of speakers in each recording: 1 or 2.",
)
@option(
    "--speaker-model",
    default=defaults.SPEAKER_MODEL,
    help="Use resemblyzer, campplus (more accurate, slower, a download) or a CAM++ checkpoint.",
)
@option("--pattern", help="Read each participant's id from the path: '{speaker}/*.wav'.")
@track_option
@option("--force", is_flag=True, help="Also write turn files that were edited or deleted by hand.")
@report_result(print_diarization)
def segment(**options: Any) -> DiarizationResult:
    """Diarize SOURCE: find the participant's and the interviewer's turns, and write them to OUT."""
    return embedstore.segment(**options)
