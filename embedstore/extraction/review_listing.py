"""Describe the turn files of a directory for the review page, as they are on disk now."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

import xxhash

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, merge_intervals
from embedstore.audio.spans import to_samples
from embedstore.corpora import turn_provenance
from embedstore.corpora.turn_provenance import DiarizationBaseline
from embedstore.corpora.turns import read_turns
from embedstore.diarization import review_page
from embedstore.diarization.review_page import ReviewEntry, ReviewListing
from embedstore.errors import SourceError
from embedstore.extraction.turn_decisions import ROLES, TurnFileState
from embedstore.option_names import format_command
from embedstore.results import SkippedEntry
from embedstore.store.output_files import write_output_file

_SNAPSHOT_FILENAME = "check.html"
_INDEX_FILENAME = ".index.json"
_OWNER_ONLY_MODE = 0o600


class TurnDirectoryIndex(TypedDict):
    """What the latest `segment` left in a directory."""

    turn_files: list[str]  # relative paths, from which a deleted subdirectory is recognised
    skipped: list[SkippedEntry]


def write_directory_index(directory: Path, skipped: Sequence[SkippedEntry]) -> None:
    paths = turn_provenance.list_diarized_turn_paths(directory)
    index = TurnDirectoryIndex(
        turn_files=[str(path.relative_to(directory)) for path in paths], skipped=list(skipped)
    )
    write_output_file(directory / _INDEX_FILENAME, json.dumps(index).encode(), _OWNER_ONLY_MODE)


def read_directory_index(directory: Path) -> TurnDirectoryIndex:
    with suppress(OSError, ValueError):
        return json.loads((directory / _INDEX_FILENAME).read_bytes())
    return {"turn_files": [], "skipped": []}


def write_review_snapshot(directory: Path, listing: ReviewListing) -> Path:
    """Write the read-only copy of the review page into `directory`, and return its path."""
    path = directory / _SNAPSHOT_FILENAME
    page = review_page.render_snapshot(listing, str(directory))
    write_output_file(path, page.encode(), _OWNER_ONLY_MODE)
    return path


def read_review_listing(directory: Path) -> ReviewListing:
    entries = []
    skipped = read_directory_index(directory)["skipped"]
    for path in turn_provenance.list_diarized_turn_paths(directory):
        state = TurnFileState.from_path(path)
        if state.baseline:
            entries.append(describe_turn_file(directory, state, state.baseline))
        elif not state.is_excluded:
            reason = f"to review this turn file, run {format_command('segment')} on its recording"
            skipped.append({"path": str(path), "reason": reason})
    return {"recordings": entries, "skipped": skipped}


def compute_entry_id(path: Path) -> str:
    """Return an id for the turn file `path`, so that no path is ever taken from a request."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


def describe_turn_file(
    directory: Path, state: TurnFileState, baseline: DiarizationBaseline
) -> ReviewEntry:
    recording_path = Path(baseline["recording_path"])
    sample_count = baseline["sample_count"]
    turns_by_role, problem = read_turns_by_role(state, baseline)
    return {
        "id": compute_entry_id(state.path),
        "version": state.version,
        "name": str(state.path.relative_to(directory).with_name(recording_path.name)),
        "url": quote(os.fsencode(os.path.relpath(recording_path, directory))),
        "seconds": round(sample_count / SAMPLE_RATE, 1),
        "confidence": round(baseline["confidence"], 3),
        "edit_status": state.edit_status,
        "is_excluded": state.is_excluded,
        "problem": problem,
        "speakers": [
            review_page.describe_speaker(role, turns, sample_count)
            for role, turns in turns_by_role.items()
        ],
    }


def read_turns_by_role(
    state: TurnFileState, baseline: DiarizationBaseline
) -> tuple[dict[str, list[Interval]], str]:
    """Return the file's sorted turns in samples, and why `extract` would reject it, or ""."""
    if state.edit_status != "edited":  # the baseline is ten times faster to read
        order = -1 if state.edit_status == "swapped" else 1
        return dict(zip(ROLES, baseline["turns"][::order], strict=False)), ""
    if state.is_excluded:
        return {}, ""
    try:
        turns = read_turns(state.path).turns
    except SourceError as error:
        return {}, str(error)
    intervals_by_role = defaultdict(list)
    for turn in turns:
        intervals_by_role[turn.speaker.lower()].append(
            (to_samples(turn.start), to_samples(turn.end))
        )
    problem = ""
    if turn_provenance.has_merged_speakers(state.path, turns):
        problem = "Both speakers have the same name. Discard the edits, and then swap the roles."
    roles = sorted(intervals_by_role, key=lambda role: (role != ROLES[0], role))
    return {role: merge_intervals(intervals_by_role[role]) for role in roles}, problem
