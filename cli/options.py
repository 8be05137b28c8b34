"""The options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from embedstore import defaults

Decorator = Callable[[Any], Any]

# Like `click.option`, but `--help` shows the default.
option = functools.partial(click.option, show_default=True)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options in the given order."""

    def decorator(function: Any) -> Any:
        for add_option in reversed(decorators):
            function = add_option(function)
        return function

    return decorator


corpus_option = option(
    "--corpus",
    show_default="detected from its layout",
    help="How to read SOURCE: as a manifest, folder, turns, huggingface, common-voice, bids, "
    "speechbrain, audformat, kaldi, lhotse, daic-woz, e-daic or modma.",
)
dates_option = option("--dates", help="The order of a date such as 03/04/2021: dmy, mdy or ymd.")
device_option = option(
    "--device",
    default=defaults.DEVICE,
    help="The compute device: cpu, cuda, cuda:N, or auto for a GPU if there is one.",
)
encoder_option = option("--encoder", help="The location of that set's encoder, if it has moved.")
errata_option = option(
    "--errata/--no-errata", default=defaults.ERRATA, help="Apply the known corrections to DAIC."
)
exact_labels_option = option(
    "--exact-labels", is_flag=True, help="Accept classes that differ only in case or spaces."
)
keep_overlap_option = option(
    "--keep-overlap", is_flag=True, help="Keep speech that overlaps another speaker's turn."
)
missing_option = option(
    "--missing",
    multiple=True,
    help="Missing-value codes in labels: -999,-99 for all columns, phq9=99 for one, or none.",
)
on_option = option("--on", help="The columns to join a table by, such as speaker=record_id,visit.")
pattern_option = option("--pattern", help="Read speakers and labels from paths: '{speaker}/*.wav'.")
times_option = option(
    "--times",
    help="The unit of a table's times: seconds, ms, minutes or samples. With labels, those columns "
    "are labels and not offsets into the audio.",
)
track_option = option(
    "--track", type=int, help="The audio track to use, from 1, in files that have several."
)
turns_option = option("--turns", help="The directory of the turn files, which say who speaks when.")
