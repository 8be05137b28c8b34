"""Notice turn files near recordings that are about to be encoded whole, with any interviewer."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import pandas as pd

from embedstore.corpora import tiers
from embedstore.corpora.file_search import has_audio_suffix
from embedstore.corpora.turn_files import RecordingNameIndex, filter_turn_files
from embedstore.corpora.turns import TURN_SUFFIXES, read_turns
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option

_TURN_DIRECTORY_PATTERN = re.compile(
    r"(?i)segment|transcri|turn|diari[sz]|rttm|textgrid|annotation|subtitle|whisper"
)
_ALIGNMENT_TIER_PATTERN = re.compile(
    r"(?i)(word|phone|phoneme|syllable|vowel|segment|sentence|utterance|transcript(ion)?)s?|text"
    r"|(ORT-|KAN-|KAS-)?MAU|MAS"  # WebMAUS
)
_MAX_SAMPLED_FILES = 20

type _Entry = tuple[str, str]  # (directory, name), since a Path for every file would be slow.


def check_unused_turn_files(
    recording_paths: pd.Series, detected_corpus: str | None, notes: MessageLog
) -> None:
    """Warn about turn files beside `recording_paths`, or in a directory such as `../transcripts`.

    `detected_corpus` is None if the user chose the reader. Otherwise this raises SourceError for
    turn files that lie beside the recordings and name their speakers.
    """
    directories = recording_paths.str.replace(r"[^/]*$", "", regex=True).unique().tolist()
    entries = _list_entries(directories)
    adjacent_paths = _find_turn_files(entries)
    nearby_paths = _find_turn_files(_list_entries(_find_turn_directories(directories)))
    if not adjacent_paths and not nearby_paths:
        return
    listed_index = RecordingNameIndex(map(Path, recording_paths.unique()))
    adjacent_index = RecordingNameIndex(
        Path(directory, name) for directory, name in entries if has_audio_suffix(Path(name))
    )
    # A file that is named after no recording may still name them inside.
    adjacent_paths = [
        path
        for path in adjacent_paths
        if listed_index.find_by_turn_file_name(path.name)
        or not adjacent_index.find_by_turn_file_name(path.name)
    ]
    paths = adjacent_paths or [
        path for path in nearby_paths if listed_index.find_by_turn_file_name(path.name)
    ]
    if not paths:
        return
    file_count = format_count(len(paths), "turn file")
    names = format_values(path.name for path in paths)
    turns_option = format_option("turns", os.path.commonpath([path.parent for path in paths]))
    sample = adjacent_paths[:: 1 + len(adjacent_paths) // _MAX_SAMPLED_FILES]
    if detected_corpus and any(_has_speaker_names(path, listed_index) for path in sample):
        raise SourceError(
            f"The recordings would be encoded whole, with any interviewer, but they have "
            f"{file_count}: {names}. To keep one person's turns, pass {turns_option} and "
            f"{format_option('speaker', 'NAME')}. To encode whole recordings, pass "
            f"{format_option('corpus', detected_corpus)}."
        )
    notes.warn(
        f"{file_count} next to the audio will not be used, so any interviewer is included: "
        f"{names}. To use them, pass {turns_option}."
    )


def _list_names(directory: str) -> list[str]:
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".")]
    except (OSError, ValueError):
        return []  # Its recordings are reported when they are read.


def _list_entries(directories: Iterable[str]) -> list[_Entry]:
    return [(directory, name) for directory in directories for name in _list_names(directory)]


def _find_turn_files(entries: list[_Entry]) -> list[Path]:
    return filter_turn_files(
        Path(directory, name) for directory, name in entries if name.lower().endswith(TURN_SUFFIXES)
    )


def _find_turn_directories(audio_directories: list[str]) -> set[str]:
    """Return paths such as `turns` for `audio`, and `turns/patients` for `audio/patients`."""

    @cache
    def list_turn_directories(parent: str) -> list[str]:
        names = filter(_TURN_DIRECTORY_PATTERN.search, _list_names(parent))
        return list(filter(os.path.isdir, (os.path.join(parent, name) for name in names)))

    directories = set()
    for directory in audio_directories:
        parent, name = os.path.split(directory.rstrip("/"))
        directories.update(list_turn_directories(parent))
        mirror_roots = list_turn_directories(os.path.dirname(parent))
        directories.update(os.path.join(root, name) for root in mirror_roots)
    return directories


def _has_speaker_names(path: Path, index: RecordingNameIndex) -> bool:
    """Return whether the turn file `path` says who speaks in a recording of `index`."""
    with suppress(SourceError):
        is_named_after_recording = bool(index.find_by_turn_file_name(path.name))
        turns = [
            turn
            for turn in read_turns(path).turns
            if is_named_after_recording or index.find_by_name(turn.recording_name)
        ]
        turns = tiers.resolve_tier_speakers(turns, lambda name: False, has_selection=False)
        names = {turn.speaker for turn in turns}
        return any(name and not _ALIGNMENT_TIER_PATTERN.fullmatch(name) for name in names)
    return False
