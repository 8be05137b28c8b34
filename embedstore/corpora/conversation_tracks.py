"""Find the recordings that are the tracks of one conversation, with a file for each person."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import permutations
from pathlib import Path

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.fingerprints import probe_recording
from embedstore.audio.intervals import Interval, intersect_intervals, merge_intervals, sum_lengths
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import to_samples
from embedstore.corpora import tiers
from embedstore.corpora.turns import SpeakerTurn
from embedstore.corpora.turns.turn import ROLE_NAME_PATTERN
from embedstore.errors import AudioError

_WORD_PATTERN = re.compile(r"[^\W_]+")
# Other words with digits identify a participant or a visit.
_TRACK_WORD_PATTERN = re.compile(r"(?i)\D+|(ch|channel|track|mic|spk|speaker)\d{1,2}")
_MAX_TRACK_COUNT = 8
_MAX_LENGTH_DIFFERENCE = SAMPLE_RATE
_MAX_OVERLAP_FRACTION = 0.4  # of the track with less speech


def find_other_track_turns(
    turns_by_path: Mapping[Path, list[SpeakerTurn]], track: int | None
) -> dict[Path, list[Interval]]:
    """Return, for each track of a conversation, the turns of its other tracks.

    Two recordings are such tracks if their paths differ in one word, their turns alternate, and
    either both words are roles or the recordings have the same length.
    """

    @cache
    def get_turns(path: Path) -> list[Interval]:
        turns = tiers.resolve_tier_speakers(
            turns_by_path[path], lambda name: False, has_selection=True
        )
        return merge_intervals((to_samples(turn.start), to_samples(turn.end)) for turn in turns)

    @cache
    def probe_length(path: Path) -> float:
        info = probe_recording(Recording(str(path)), track)
        return float("nan") if isinstance(info, AudioError) else info.sample_count

    other_turns: dict[Path, list[Interval]] = defaultdict(list)
    for words_by_path in _group_by_template(turns_by_path):
        for path, other_path in permutations(words_by_path, 2):
            if not _has_little_overlap(get_turns(path), get_turns(other_path)):
                continue
            if (_is_role(words_by_path[path]) and _is_role(words_by_path[other_path])) or (
                abs(probe_length(path) - probe_length(other_path)) <= _MAX_LENGTH_DIFFERENCE
            ):
                other_turns[path] += get_turns(other_path)
    return dict(other_turns)


def _group_by_template(paths: Mapping[Path, object]) -> Iterator[dict[Path, str]]:
    """Yield each group of `paths` that differ in one word, with each path's word."""
    groups: dict[tuple[str, str], dict[Path, str]] = defaultdict(dict)
    for path in paths:
        text = str(path.with_suffix(""))
        parent_offset = len(str(path.parent.parent))
        for match in _WORD_PATTERN.finditer(text, parent_offset):
            if _TRACK_WORD_PATTERN.fullmatch(match[0]):
                groups[text[: match.start()], text[match.end() :]][path] = match[0]
    return (group for group in groups.values() if 1 < len(group) <= _MAX_TRACK_COUNT)


def _is_role(word: str) -> bool:
    return len(word) > 1 and bool(ROLE_NAME_PATTERN.fullmatch(word))  # "A" may be a task


def _has_little_overlap(turns: list[Interval], other_turns: list[Interval]) -> bool:
    overlap = sum(sum_lengths(intersect_intervals(turn, other_turns)) for turn in turns)
    return overlap < _MAX_OVERLAP_FRACTION * min(sum_lengths(turns), sum_lengths(other_turns))
