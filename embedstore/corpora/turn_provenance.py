"""Record how `segment` made a turn file: from which recording, and with which result.

The sidecar's first line is the recording's byte count and sample count, since recordings can share
a name. Released versions wrote no more. The second line is a JSON `DiarizationSettings`, and the
third a JSON `DiarizationBaseline`.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.fingerprints import compute_fingerprint
from embedstore.audio.intervals import Interval, intersect_intervals, merge_intervals, sum_lengths
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import to_samples
from embedstore.corpora.turns import SpeakerTurn
from embedstore.errors import AudioError
from embedstore.segmentation.recipe import DiarizationSettings

_LENGTH_TOLERANCE_SAMPLES = SAMPLE_RATE // 4
_SIDECAR_SUFFIX = ".origin"


class DiarizationBaseline(TypedDict):
    """The result of `segment`, from which the user's changes to the turn file are detected."""

    recording_path: str
    track: int | None
    sample_count: int
    confidence: float
    # The participant's, then any interviewer's, in samples. The roles are not named, so that
    # replacing a word in all of a directory's files does not change them.
    turns: list[list[Interval]]


def get_provenance_path(turn_path: Path) -> Path:
    """Return the path of a hidden sidecar file: some RTTM parsers reject a comment line."""
    return turn_path.with_name(f".{turn_path.name}{_SIDECAR_SUFFIX}")


def list_diarized_turn_paths(directory: Path) -> list[Path]:
    """Return the turn files that `segment` wrote under `directory`, including deleted ones."""
    return sorted(
        path.with_name(path.stem.removeprefix("."))
        for path in directory.rglob(f".*{_SIDECAR_SUFFIX}")
        if not path.name.startswith("._.")  # macOS's metadata for a sidecar
    )


def serialize_provenance(
    recording_path: Path,
    sample_count: int,
    settings: DiarizationSettings | None = None,
    baseline: DiarizationBaseline | None = None,
) -> bytes:
    sizes = f"{recording_path.stat().st_size} {sample_count}"
    return f"{sizes}\n{json.dumps(settings)}\n{json.dumps(baseline)}\n".encode()


def read_diarization_settings(turn_path: Path) -> DiarizationSettings | None:
    """Return the settings in the sidecar of `turn_path`, or None if it has none."""
    return _read_json_line(turn_path, 1)


def find_common_settings(turn_paths: Iterable[Path]) -> DiarizationSettings | None:
    """Return the most frequent settings of `turn_paths`, or None if no sidecar has any."""
    all_settings = filter(None, map(read_diarization_settings, turn_paths))
    counts = Counter(map(json.dumps, all_settings))
    return json.loads(counts.most_common(1)[0][0]) if counts else None


def read_diarization_baseline(turn_path: Path) -> DiarizationBaseline | None:
    """Return the baseline in the sidecar of `turn_path`, or None if it has none."""
    return _read_json_line(turn_path, 2)


def _read_json_line(turn_path: Path, line_index: int) -> Any:
    with suppress(OSError, ValueError, IndexError):
        return json.loads(get_provenance_path(turn_path).read_bytes().splitlines()[line_index])
    return None


def is_from_other_recording(turn_path: Path, recording_path: Path) -> bool:
    """Return whether the sidecar of `turn_path` describes another recording.

    A converted copy has another file size but about the same length, so both must differ.
    """
    with suppress(OSError, ValueError, AudioError):
        fields = get_provenance_path(turn_path).read_bytes().split(maxsplit=2)
        byte_count, sample_count = map(int, fields[:2])
        if byte_count != recording_path.stat().st_size:
            fingerprint = compute_fingerprint(Recording(str(recording_path)), None, track=None)
            return abs(fingerprint.sample_count - sample_count) > _LENGTH_TOLERANCE_SAMPLES
    return False


def has_merged_speakers(turn_path: Path, turns: Sequence[SpeakerTurn]) -> bool:
    """Return whether `turns` give one name to both speakers that `segment` found.

    Replacing one role's name with the other's, and then the reverse, has that result.
    """
    if len({turn.speaker.lower() for turn in turns}) != 1:
        return False
    baseline = read_diarization_baseline(turn_path)
    if baseline is None or len(baseline["turns"]) < 2:
        return False
    intervals = [(to_samples(turn.start), to_samples(turn.end)) for turn in turns]
    return all(
        2 * measure_overlap(speaker_turns, intervals) > sum_lengths(speaker_turns)
        for speaker_turns in baseline["turns"]
    )


def measure_overlap(intervals: Iterable[Interval], others: Iterable[Interval]) -> int:
    """Return the total length of the parts of `intervals` that are inside `others`."""
    merged = merge_intervals(others)
    return sum(sum_lengths(intersect_intervals(interval, merged)) for interval in intervals)
