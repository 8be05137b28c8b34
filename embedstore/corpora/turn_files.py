"""Find turn files, and match them to recordings by file name and directory."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from embedstore.audio.fingerprints import probe_recording
from embedstore.audio.recordings import Recording
from embedstore.corpora.listing import ReadOptions, SkippedInput
from embedstore.corpora.turn_provenance import (
    get_provenance_path,
    has_merged_speakers,
    is_from_other_recording,
)
from embedstore.corpora.turns import (
    TURN_SUFFIXES,
    SpeakerTurn,
    detect_turn_format,
    read_turns,
    units,
    words,
)
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command
from embedstore.text import normalize_text

# What tools append to a recording's name to name its turn file.
_TURN_FILE_SUFFIX_PATTERN = re.compile(
    r"\.[^.]*$|[-_ ](labels?|transcript(ion)?|turns|segment(s|ation)|diari[sz]\w*)$"
)
# What Zoom appends to the name of a video, but not to that of its transcript.
_ZOOM_SUFFIX_PATTERN = re.compile(r"(_gallery|_avo|_as|_gvo)?_\d{3,4}x\d{3,4}$")
_MAX_SAMPLED_FILES = 300


class MatchedTurns(NamedTuple):
    turns_by_path: dict[Path, list[SpeakerTurn]]  # By recording.
    skipped: list[SkippedInput]  # Turn files that match no recording.
    diarized_paths: list[Path]  # The chosen turn files that `segment` wrote.


class _TurnCandidate(NamedTuple):
    """The turns that one file has for one recording."""

    rank: tuple[int, ...]  # The lowest is used.
    turn_path: Path
    turns: list[SpeakerTurn]


class RecordingNameIndex:
    """Looks up recordings by file name, ignoring case, with or without the suffix."""

    def __init__(self, recording_paths: Iterable[Path]) -> None:
        paths = list(recording_paths)
        self.directory_names = {path.parent.name for path in paths}
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            for name in {path.stem, path.name}:
                self._paths_by_name[_fold_name(name)].append(path)
        for path in paths:
            meeting_name = _ZOOM_SUFFIX_PATTERN.sub("", path.stem)
            self._paths_by_name.setdefault(_fold_name(meeting_name), [path])

    def find_by_name(self, name: str) -> list[Path]:
        return self._paths_by_name.get(_fold_name(name), [])

    def find_by_turn_file_name(self, name: str) -> list[Path]:
        """Find `p1` for a name such as `p1.transcript.vtt`, `p1.wav.json` or `p1_labels.txt`."""
        name = _fold_name(name)
        while not (paths := self.find_by_name(name)):
            name, removed_count = _TURN_FILE_SUFFIX_PATTERN.subn("", name, count=1)
            if not removed_count:
                break
        return paths


def filter_turn_files(paths: Iterable[Path]) -> list[Path]:
    """Return the turn files among `paths`, sorted.

    There can be thousands of unrelated .txt or .json files, so a sample of each is opened first.
    """
    paths_by_suffix = defaultdict(list)
    for path in paths:
        paths_by_suffix[path.suffix.lower()].append(path)
    turn_paths: list[Path] = []
    for suffix in TURN_SUFFIXES:
        candidates = paths_by_suffix[suffix]
        sample = candidates[:: 1 + len(candidates) // _MAX_SAMPLED_FILES]
        if any(map(detect_turn_format, sample)):
            turn_paths += filter(detect_turn_format, candidates)
    return sorted(turn_paths)


def match_turns_to_recordings(
    turn_paths: list[Path],
    turns_location: Path,
    recording_paths: list[Path],
    options: ReadOptions,
    notes: MessageLog,
) -> MatchedTurns:
    """Read `turn_paths`, found at `turns_location`, and choose each recording's turns."""
    index = RecordingNameIndex(recording_paths)
    candidates_by_path: dict[Path, list[_TurnCandidate]] = defaultdict(list)
    skipped = []
    untimed_counts = {}
    for turn_path in turn_paths:
        file_turns, untimed_count, format_rank = read_turns(turn_path)
        if untimed_count:
            untimed_counts[turn_path] = untimed_count
        if not file_turns:
            notes.warn(f"{turn_path.name} contains no turn with a start and an end.")
        turns_by_name = defaultdict(list)
        for turn in file_turns:
            turns_by_name[turn.recording_name].append(turn)
        for name, turns in turns_by_name.items():
            paths = _find_recordings_by_name(turn_path, name, len(turns_by_name) == 1, index)
            path = _choose_recording(turn_path, turns_location, paths, index)
            if path is None:
                reason = f"found no audio file called {name or turn_path.stem}"
                skipped.append(SkippedInput(str(turn_path), reason))
            elif is_from_other_recording(turn_path, path):
                reason = f"it was generated from another recording, not {path}"
                skipped.append(SkippedInput(str(turn_path), reason))
            else:
                rank = _rank_candidate(turn_path, path, turns, format_rank)
                candidates_by_path[path].append(_TurnCandidate(rank, turn_path, turns))
    if untimed_counts:
        file_names = dict.fromkeys(path.name for path in untimed_counts)
        notes.warn(
            f"Skipped {format_count(sum(untimed_counts.values()), 'turn')} with no times or no "
            f"length, in {format_values(file_names)}."
        )
    best_by_path = _choose_candidates(candidates_by_path, notes)
    _reject_merged_speakers(best_by_path.values())
    chosen_paths = [best.turn_path for best in best_by_path.values()]
    return MatchedTurns(
        _prepare_turns(best_by_path, options, notes),
        skipped,
        [path for path in chosen_paths if get_provenance_path(path).exists()],
    )


def _fold_name(name: str) -> str:
    return normalize_text(name).lower()


def _find_recordings_by_name(
    turn_path: Path, recording_name: str, is_only_recording: bool, index: RecordingNameIndex
) -> list[Path]:
    """Find recordings by the name that the turn file states, or else by its file name."""
    stated_paths = index.find_by_name(recording_name) or index.find_by_name(
        PureWindowsPath(recording_name).name
    )
    if len(stated_paths) > 1:  # A table can give the directories too.
        tail = PureWindowsPath(recording_name).as_posix()
        full_matches = [path for path in stated_paths if path.as_posix().endswith("/" + tail)]
        stated_paths = full_matches or stated_paths
    filename_paths = index.find_by_turn_file_name(turn_path.name) if is_only_recording else []
    if turn_path.suffix.lower() != ".rttm":
        # It names a media file, which may since have been converted or renamed.
        if recording_name and not stated_paths:
            stated_paths = index.find_by_name(Path(recording_name).stem)
        if stated_paths and filename_paths and set(stated_paths).isdisjoint(filename_paths):
            raise SourceError(
                f"{turn_path} is named after {filename_paths[0].name}, but says that it is about "
                f"{recording_name}. Correct that, or its name."
            )
    return stated_paths or filename_paths


def _choose_recording(
    turn_path: Path, turns_location: Path, paths: list[Path], index: RecordingNameIndex
) -> Path | None:
    """Return the one of `paths` whose directory best matches the turn file's."""
    paths = [
        path
        for path in paths
        if not _has_conflicting_directory(turn_path, turns_location, path, index.directory_names)
    ]
    paths = [path for path in paths if path.parent == turn_path.parent] or paths
    if not paths:
        return None
    max_count = max(_count_shared_directories(turn_path, path) for path in paths)
    paths = [path for path in paths if _count_shared_directories(turn_path, path) == max_count]
    if len(paths) > 1:
        raise SourceError(f"{turn_path} could describe {paths[0]} or {paths[1]}. Keep one.")
    return paths[0]


def _count_shared_directories(turn_path: Path, recording_path: Path) -> int:
    """Count the innermost directories with equal names, since one tree may mirror the other."""
    reversed_parts = [path.parent.parts[::-1] for path in (turn_path, recording_path)]
    count = 0
    for turn_part, recording_part in zip(*reversed_parts, strict=False):
        if turn_part != recording_part:
            break
        count += 1
    return count


def _has_conflicting_directory(
    turn_path: Path, turns_location: Path, recording_path: Path, recording_directory_names: set[str]
) -> bool:
    """Return whether their directories belong to different participants, visits or tasks."""
    turn_parts = set(turn_path.parent.parts)
    recording_parts = set(recording_path.parent.parts)
    if _mask_digits(turn_parts - recording_parts) & _mask_digits(recording_parts - turn_parts):
        return True  # Such as P01 and P02.
    if turn_path.parent.name in recording_parts or turns_location in (turn_path, turn_path.parent):
        return False
    turn_grandparent = turn_path.parent.parent
    recording_grandparent = recording_path.parent.parent
    is_mirrored_tree = (
        turn_grandparent not in (turns_location, recording_grandparent)
        and turn_grandparent.name == recording_grandparent.name
    )
    return is_mirrored_tree or turn_path.parent.name in recording_directory_names


def _mask_digits(names: set[str]) -> set[str]:
    return {re.sub(r"\d+", "#", name) for name in names}


def _rank_candidate(
    turn_path: Path, recording_path: Path, turns: list[SpeakerTurn], format_rank: int
) -> tuple[int, ...]:
    """Prefer a file that names speakers, then the better format, then the closer directory."""
    is_unnamed = not any(turn.speaker or turn.annotation for turn in turns)
    return is_unnamed, format_rank, -_count_shared_directories(turn_path, recording_path)


def _choose_candidates(
    candidates_by_path: dict[Path, list[_TurnCandidate]], notes: MessageLog
) -> dict[Path, _TurnCandidate]:
    best_by_path = {}
    ignored_descriptions = []
    for path, candidates in candidates_by_path.items():
        best, *rest = sorted(candidates, key=lambda candidate: candidate.rank)
        if rest and rest[0].rank == best.rank:
            raise SourceError(
                f"{best.turn_path} and {rest[0].turn_path} both contain turns of {path}. Keep one."
            )
        best_by_path[path] = best
        ignored_descriptions += [
            f"{candidate.turn_path.name} for {best.turn_path.name}" for candidate in rest
        ]
    if ignored_descriptions:
        notes.warn(
            "A recording takes its turns from one file. Ignored "
            f"{format_values(ignored_descriptions)}."
        )
    return best_by_path


def _reject_merged_speakers(candidates: Iterable[_TurnCandidate]) -> None:
    paths = [path for _, path, turns in candidates if has_merged_speakers(path, turns)]
    if paths:
        raise SourceError(
            f"The participant and the interviewer have the same name in {format_values(paths)}, "
            "as happens when each name is replaced with the other in turn. Discard that edit and "
            f"swap the roles with {format_command('review')}. If a recording has one speaker, "
            f"run {format_command('segment', speakers=1, force=True)} on it."
        )


def _prepare_turns(
    best_by_path: dict[Path, _TurnCandidate], options: ReadOptions, notes: MessageLog
) -> dict[Path, list[SpeakerTurn]]:
    """Return each recording's turns in seconds, with single words joined into utterances."""
    turns_by_path = {}
    file_names_by_note = defaultdict(list)
    for path, (_, turn_path, turns) in best_by_path.items():
        probe_audio = partial(probe_recording, Recording(str(path)), options.track)
        turns, inferred_unit = units.convert_to_seconds(
            turns, str(turn_path), options.times, probe_audio
        )
        if inferred_unit not in (None, "seconds"):
            note = f"Times are read as {inferred_unit}, which fits the recording's length"
            file_names_by_note[note].append(turn_path.name)
        if words.is_word_level(turns):
            turns = words.join_words(turns)
            file_names_by_note["Single words are joined into utterances"].append(turn_path.name)
        turns_by_path[path] = turns
    for note, file_names in file_names_by_note.items():
        notes.info(f"{note}, in {format_values(dict.fromkeys(file_names))}.")
    return turns_by_path
