"""Building files of speaker turns, and listing the spans that they select."""

from typing import NamedTuple

import pandas as pd

from embedstore.corpora import list_source
from embedstore.corpora.listing import ReadOptions
from embedstore.message_log import MessageLog
from helpers.audio import SAMPLE_RATE
from helpers.files import write_file


class ListedTurns(NamedTuple):
    boundaries: list[list[float]]  # The starts and ends of each segment's spans, in seconds.
    segments: pd.DataFrame
    result: dict[str, MessageLog]  # Has "notes", for `has_note`.


def write_rttm(path, turns, channel=1):
    """Write an RTTM file of (speaker, start, end) turns, and return `path`."""
    lines = [
        f"SPEAKER  {path.stem}\t{channel} {start} {end - start} <NA> <NA> {speaker} <NA> <NA>"
        for speaker, start, end in turns
    ]
    return write_file(path, "\n".join([";; a comment", *lines]))


def format_textgrid(**tiers):
    """Return a TextGrid. Each tier is a list of (start, end, text) or of (time, text)."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = -1", "xmax = 6"]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, (name, entries) in enumerate(tiers.items(), 1):
        tier_class = "IntervalTier" if len(entries[0]) == 3 else "TextTier"
        lines += [f"item [{tier_number}]:", f'class = "{tier_class}"', f'name = "{name}"']
        lines += ["xmin = -1", "xmax = 6", f"intervals: size = {len(entries)}"]
        for entry_number, (*times, text) in enumerate(entries, 1):
            escaped_text = text.replace('"', '""')
            lines += [f"intervals [{entry_number}]:", *(f"x = {time} " for time in times)]
            lines.append(f'text = "{escaped_text}"')
    return "\n".join(lines)


def list_turn_spans(source, **read_options):
    """List `source` with `read_options`, without decoding audio."""
    notes = MessageLog()
    _, listing = list_source(source, None, ReadOptions(**read_options), notes)
    boundaries = [
        [int(offset) / SAMPLE_RATE for offset in spans.replace(":", " ").split()]
        for spans in listing.segments["spans"]
    ]
    return ListedTurns(boundaries, listing.segments, {"notes": notes})
