"""Convert the times of turns to seconds. A table may state no unit, and then its length tells."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from embedstore.audio import SAMPLE_RATE
from embedstore.corpora.time_columns import SECONDS_PER_UNIT, TIMES_AS_LABELS
from embedstore.corpora.turns.turn import SpeakerTurn
from embedstore.errors import AudioError, SourceError
from embedstore.option_names import format_option

if TYPE_CHECKING:  # it imports PyAV
    from embedstore.audio.decoding import AudioInfo

# The last turn's end, as a fraction of the recording. The units differ by a factor of at least 8,
# so at most one is in this range.
_MIN_END_FRACTION = 0.14
_MAX_END_FRACTION = 1.1
# Up to this, the times are seconds, and the recording may have been shortened.
_MAX_SECONDS_END_FRACTION = 2


def convert_to_seconds(
    turns: list[SpeakerTurn],
    file_name: str,
    times: str | None,
    probe_audio: Callable[[], "AudioInfo | AudioError"],
) -> tuple[list[SpeakerTurn], str | None]:
    """Return one recording's `turns` in seconds, and their unit if it had to be inferred.

    `times` is the option of that name, and `probe_audio` describes the recording.
    Raises SourceError if no unit fits the length of the recording.
    """
    unit = turns[0].unit or (times if times != TIMES_AS_LABELS else None)
    scale_by_unit = dict(SECONDS_PER_UNIT)
    inferred_unit = None
    if unit not in scale_by_unit:
        info = probe_audio()
        if isinstance(info, AudioError) or not info.sample_count:
            return turns, None  # The recording is reported when it is read.
        scale_by_unit["samples"] = 1 / info.sample_rate
        if not unit:
            last_end = max(turn.end for turn in turns)
            duration = info.sample_count / SAMPLE_RATE
            inferred_unit = _infer_unit(last_end, duration, scale_by_unit, file_name)
    scale = scale_by_unit[unit or inferred_unit or "seconds"]
    converted_turns = [
        turn._replace(start=turn.start * scale, end=turn.end * scale, unit="seconds")
        for turn in turns
    ]
    return converted_turns, inferred_unit


def _infer_unit(
    last_end: float, duration: float, scale_by_unit: dict[str, float], file_name: str
) -> str:
    if last_end <= _MAX_SECONDS_END_FRACTION * duration:
        return "seconds"
    for unit in ("ms", "samples"):
        if _MIN_END_FRACTION <= last_end * scale_by_unit[unit] / duration <= _MAX_END_FRACTION:
            return unit
    raise SourceError(
        f"{file_name} states no unit, and its last turn ends at {last_end:,.10g} in a recording of "
        f"{duration:.1f} s. Pass {format_option('times', 'ms')}, "
        f"{format_option('times', 'samples')} or {format_option('times', 'seconds')}."
    )
