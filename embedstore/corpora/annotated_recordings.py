"""Recordings with turn files, which say who speaks when. The selected speakers' turns are kept."""

import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from embedstore.corpora import audio_directory, manifest, speaker_selection, turn_files
from embedstore.corpora.conversation_tracks import find_other_track_turns
from embedstore.corpora.dataset_layouts import detect_dataset_reader
from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.corpora.listing import (
    ROLE_COLUMN,
    CorpusReader,
    ListingRow,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    has_turns,
)
from embedstore.corpora.turn_provenance import find_common_settings
from embedstore.corpora.turn_segments import TurnSegments, cut_turn_segments
from embedstore.corpora.turns import SpeakerTurn, detect_turn_format
from embedstore.corpora.turns.table import has_turn_columns
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.tables import ResolvedSource, get_source_location

SPEAKER_FROM_TURNS_PATTERN = "{speaker}"  # Makes the names in the turn files the speaker ids.
_TURN_ONLY_SUFFIXES = (".rttm", ".textgrid", ".eaf", ".cha")  # Unlike .txt, .json or subtitles.


class _AnnotatedRecordings(NamedTuple):
    rows: list[ListingRow]  # One for each recording that has turns.
    turns_by_path: dict[Path, list[SpeakerTurn]]
    skipped: list[SkippedInput]
    diarized_paths: list[Path]


def is_supported_source(source: Path) -> bool:
    if not source.is_dir():
        return detect_turn_format(source) is not None
    paths = list(walk_files(source))
    turn_paths = turn_files.filter_turn_files(paths)
    if not turn_paths:
        return False
    recording_index = turn_files.RecordingNameIndex(filter(has_audio_suffix, paths))
    return any(
        path.suffix.lower() in _TURN_ONLY_SUFFIXES
        or recording_index.find_by_turn_file_name(path.name)
        for path in turn_paths
    )


def read_source(source: ResolvedSource, options: ReadOptions, notes: MessageLog) -> SourceListing:
    rows, turns_by_path, skipped, diarized_paths = _find_annotated_recordings(
        source, options, notes
    )
    speaker = options.speaker
    selector = None
    if isinstance(speaker, pd.DataFrame):
        rows = _join_speaker_table(speaker, rows, turns_by_path, notes)
    elif speaker is not None and speaker_selection.is_speaker_table(str(speaker)):
        rows = _join_speaker_table(Path(str(speaker)), rows, turns_by_path, notes)
    elif speaker is not None:
        selector = str(speaker)
    segments = cut_turn_segments(rows, turns_by_path, selector, options, notes)
    track_turns = find_other_track_turns(turns_by_path, options.track)
    track_turns_by_name = {row["name"]: track_turns.get(Path(row["path"]), []) for row in rows}
    return SourceListing(
        build_segments(_assign_speaker_ids(segments, options.pattern, notes)),
        skipped,
        other_speaker_turns={
            (name, role): [*turns, *track_turns_by_name[name]]
            for (name, role), turns in segments.other_speaker_turns.items()
        },
        is_diarized=bool(diarized_paths),
        diarization=find_common_settings(diarized_paths),
    )


def _find_annotated_recordings(
    source: ResolvedSource, options: ReadOptions, notes: MessageLog
) -> _AnnotatedRecordings:
    """Pair recordings with turns. `source` is a directory, a turn file, a manifest or audio."""
    location = get_source_location(source)
    is_directory = location.is_dir()
    is_turn_file = not is_directory and detect_turn_format(location) is not None
    root = location if is_directory else location.parent
    paths = list(walk_files(root)) if is_directory or is_turn_file else [location]
    manifest_listing = None if is_turn_file else _read_manifest(source, options, notes)
    if manifest_listing is not None:
        recording_paths = list(map(Path, manifest_listing.segments["path"].unique()))
    elif paths == [location]:  # A file that is named explicitly may have any suffix.
        recording_paths = paths
    else:
        recording_paths = list(filter(has_audio_suffix, paths))

    turns_location = Path(options.turns or (location if is_turn_file else root))
    turn_paths = _list_turn_files(turns_location)
    turns_by_path, skipped, diarized_paths = _match_turns(
        turn_paths, turns_location, recording_paths, options, notes
    )
    if not is_turn_file:
        _warn_recordings_without_turns(recording_paths, turns_by_path, root, notes)
    if is_directory:
        ignored_paths = set(paths) - {*recording_paths, *turn_paths}
        audio_directory.report_ignored_files(sorted(ignored_paths), notes)
    elif not is_turn_file:
        skipped = []  # Unmatched turn files describe recordings that were not requested.

    if manifest_listing is not None:
        records = manifest_listing.segments.to_dict("records")
        rows = [row for row in records if Path(row["path"]) in turns_by_path]
        skipped += manifest_listing.skipped
        return _AnnotatedRecordings(rows, turns_by_path, skipped, diarized_paths)
    pattern = None if options.pattern == SPEAKER_FROM_TURNS_PATTERN else options.pattern
    recordings = audio_directory.build_recording_rows(sorted(turns_by_path), root, pattern, notes)
    return _AnnotatedRecordings(
        recordings.rows, turns_by_path, skipped + recordings.skipped, diarized_paths
    )


def _read_manifest(
    source: ResolvedSource, options: ReadOptions, notes: MessageLog
) -> SourceListing | None:
    """Return the recordings that a manifest or a dataset lists, or None for any other source."""
    reader = None
    if isinstance(source, Path) and not (options.pattern and source.is_dir()):
        reader = detect_dataset_reader(source)
    if reader is None and not manifest.is_supported_source(source):
        return None
    listing = (reader or manifest.READER).read_source(source, options, notes)
    if has_turns(listing) or options.pattern not in (None, SPEAKER_FROM_TURNS_PATTERN):
        raise UsageError(
            f"With {format_option('turns')}, a manifest lists whole recordings, and needs no "
            f"{format_option('pattern')}."
        )
    return listing


def _list_turn_files(location: Path) -> list[Path]:
    all_paths = list(walk_files(location)) if location.is_dir() else [location]
    paths = turn_files.filter_turn_files(all_paths) or list(filter(has_turn_columns, all_paths))
    if not paths:
        raise SourceError(
            f"{location} contains no turn file, such as RTTM, WebVTT or a table of times."
        )
    return paths


def _match_turns(
    turn_paths: list[Path],
    turns_location: Path,
    recording_paths: list[Path],
    options: ReadOptions,
    notes: MessageLog,
) -> turn_files.MatchedTurns:
    matched = turn_files.match_turns_to_recordings(
        turn_paths, turns_location, recording_paths, options, notes
    )
    if matched.skipped and not matched.turns_by_path:
        example = matched.skipped[0]
        raise SourceError(
            "No turn file is named after a recording, as p1.rttm is after p1.wav. "
            f"{example.path}: {example.reason}. {_format_whole_files_hint()}"
        )
    return matched


def _warn_recordings_without_turns(
    recording_paths: list[Path],
    turns_by_path: dict[Path, list[SpeakerTurn]],
    root: Path,
    notes: MessageLog,
) -> None:
    names = [os.path.relpath(path, root) for path in recording_paths if path not in turns_by_path]
    if names:
        notes.warn(
            f"Skipped {format_count(len(names), 'recording')} without turns: "
            f"{format_values(names)}. {_format_whole_files_hint()}"
        )


def _format_whole_files_hint() -> str:
    return f"{format_option('corpus', 'folder')} reads whole files."


def _join_speaker_table(
    source: ResolvedSource,
    rows: list[ListingRow],
    turns_by_path: dict[Path, list[SpeakerTurn]],
    notes: MessageLog,
) -> list[ListingRow]:
    """Return the recordings' `rows` that the speaker table lists, with its cells added."""
    cells_by_path = speaker_selection.read_speaker_table(source, turns_by_path, notes)
    if unlisted_names := [path.name for path in turns_by_path if path not in cells_by_path]:
        notes.warn(
            f"Skipped {format_count(len(unlisted_names), 'recording')} with no row: "
            f"{format_values(unlisted_names)}."
        )
    return [
        row | cells_by_path[Path(row["path"])] for row in rows if Path(row["path"]) in cells_by_path
    ]


def _assign_speaker_ids(
    segments: TurnSegments, pattern: str | None, notes: MessageLog
) -> list[ListingRow]:
    """Use roles as missing speaker ids, unless a role occurs in several recordings.

    `Patient` or `SPEAKER_00` in two recordings need not be one person.
    """
    rows = segments.rows
    roles = {row[ROLE_COLUMN] for row in rows} - {""}
    shared_roles = sorted(role for role in roles if segments.recording_count_by_name[role] > 1)
    if pattern == SPEAKER_FROM_TURNS_PATTERN or not shared_roles:
        return [row | {"speaker": row.get("speaker") or row[ROLE_COLUMN]} for row in rows]
    if not any(row.get("speaker") for row in rows):
        notes.warn(
            f"The turns of several recordings share the names {format_values(shared_roles)}, so "
            f"speakers are left unknown. Supply them with {format_option('pattern')} or "
            f"{format_option('labels')}; if each name is one person, pass "
            f"{format_option('pattern', SPEAKER_FROM_TURNS_PATTERN)}."
        )
    return rows


READER = CorpusReader(
    is_supported_source,
    read_source,
    supported_options=("pattern", "join", "speaker", "keep_overlap", "turns"),
    accepts_dataframe=True,
)
