"""The page for reviewing the output of `segment`, and the data that it shows.

`review` serves it, and saves each click. `check.html` is a read-only snapshot of the same page,
which plays the recordings where they are. Neither contains audio.
"""

import json
import shlex
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal, TypedDict

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, sum_lengths
from embedstore.diarization.previews import select_excerpts
from embedstore.results import SkippedEntry

EditStatus = Literal["unchanged", "swapped", "edited"]

SCRIPT_FILENAME = "review.js"
_SCRIPT_ELEMENT = f'<script type="module" src="{SCRIPT_FILENAME}"></script>'
_TIMELINE_BIN_COUNT = 120
_MAX_TIMELINE_LEVEL = 9  # one digit


class ReviewSpeaker(TypedDict):
    role: str
    seconds: float
    timeline: str  # for each bin of the recording, the fraction in which they speak, from 0 to 9
    excerpts: list[tuple[float, float]]  # in seconds


class ReviewEntry(TypedDict):
    """A recording, with the speakers that its turn file has now."""

    id: str
    version: str
    name: str
    url: str  # of the recording, relative to the snapshot
    seconds: float
    confidence: float
    edit_status: EditStatus
    is_excluded: bool
    problem: str
    speakers: list[ReviewSpeaker]


class ReviewListing(TypedDict):
    recordings: list[ReviewEntry]
    skipped: list[SkippedEntry]


def describe_speaker(role: str, turns: Sequence[Interval], sample_count: int) -> ReviewSpeaker:
    """Summarise the sorted, disjoint `turns`, in a size that does not depend on their number."""
    bounds = np.array([(0, 0), *turns])
    increments = bounds - bounds[:, :1]  # 0 at each start, and the turn's length at its end
    edges = np.linspace(0, sample_count, _TIMELINE_BIN_COUNT + 1)
    fractions = np.diff(np.interp(edges, bounds.ravel(), increments.cumsum())) / edges[1]
    levels = np.rint(fractions * _MAX_TIMELINE_LEVEL).astype(int)
    return {
        "role": role,
        "seconds": round(sum_lengths(turns) / SAMPLE_RATE, 1),
        "timeline": "".join(map(str, levels.tolist())),
        "excerpts": [
            (round(start / SAMPLE_RATE, 2), round(end / SAMPLE_RATE, 2))
            for start, end in select_excerpts(turns)
        ],
    }


def read_page_file(filename: str = "review.html") -> str:
    return (files(__package__) / "page" / filename).read_text("utf-8")


def render_snapshot(listing: ReviewListing, directory: str) -> str:
    """Return the page with `listing` and its script inline, for the turn files in `directory`."""
    snapshot = {**listing, "command": f"embedstore review {shlex.quote(directory)}"}
    # With "<" escaped, no file name can end the script element.
    data = json.dumps(snapshot, separators=(",", ":")).replace("<", r"\u003c")
    scripts = (
        f'<script id="snapshot" type="application/json">{data}</script>\n'
        f'<script type="module">{read_page_file(SCRIPT_FILENAME)}</script>'
    )
    return read_page_file().replace(_SCRIPT_ELEMENT, scripts)
