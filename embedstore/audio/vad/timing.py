"""Measure a speaker's pauses and response delays on the recording's timeline."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import (
    Interval,
    intersect_intervals,
    merge_intervals,
    subtract_intervals,
    sum_lengths,
)
from embedstore.audio.vad.detection import MIN_PAUSE_SAMPLES

TIMING_COLUMNS = ("pause_share", "pause_seconds", "pauses_per_minute", "response_delay")
# At least this much speech outside the speaker's turns is attributed to someone else.
_MIN_UNATTRIBUTED_SAMPLES = SAMPLE_RATE // 2


class _Silence(NamedTuple):
    """A pause or a delay, which belongs to the segment that contains `anchor_sample`."""

    anchor_sample: int
    length: int


class SpeakerTimeline:
    """One speaker's pauses and response delays in one recording.

    `speech` is all detected speech, `turns` are the speaker's turns, and `other_turns` are those
    of the other speakers.
    """

    def __init__(
        self,
        speech: Sequence[Interval],
        turns: Sequence[Interval],
        other_turns: Sequence[Interval] = (),
    ) -> None:
        turns = merge_intervals(turns)
        other_turns = merge_intervals(other_turns)
        self._speaker_speech = [
            part for interval in speech for part in intersect_intervals(interval, turns)
        ]
        unattributed_speech = [
            (start, end)
            for interval in speech
            for start, end in subtract_intervals(interval, turns)
            if end - start >= _MIN_UNATTRIBUTED_SAMPLES
        ]
        interruptions = merge_intervals([*other_turns, *unattributed_speech])
        self._pauses = _find_pauses(self._speaker_speech, interruptions)
        self._delays = _find_response_delays(speech, self._speaker_speech, turns, other_turns)

    def measure_timing(self, spans: Sequence[Interval]) -> list[float]:
        """Return TIMING_COLUMNS for the segment at `spans`, with NaN for an undefined value."""
        pauses = _select_durations(self._pauses, spans)
        delays = _select_durations(self._delays, spans)
        speech_samples = sum(
            sum_lengths(intersect_intervals(span, self._speaker_speech)) for span in spans
        )
        total_seconds = (sum(pauses) + speech_samples / SAMPLE_RATE) or np.nan
        return [
            sum(pauses) / total_seconds,
            _compute_mean(pauses),
            60 * len(pauses) / total_seconds,
            _compute_mean(delays),
        ]


def _find_pauses(
    speaker_speech: Sequence[Interval], interruptions: Sequence[Interval]
) -> list[_Silence]:
    """Return the uninterrupted gaps, each anchored at the last speech sample before it."""
    return [
        _Silence(start - 1, end - start)
        for (_, start), (end, _) in pairwise(speaker_speech)
        if end - start >= MIN_PAUSE_SAMPLES and not intersect_intervals((start, end), interruptions)
    ]


def _find_response_delays(
    speech: Sequence[Interval],
    speaker_speech: Sequence[Interval],
    turns: Sequence[Interval],
    other_turns: Sequence[Interval],
) -> list[_Silence]:
    """Return the gaps after other speakers' turns, each anchored at the reply's first speech."""
    delays = []
    for (_, previous_end), (start, end) in pairwise([(0, 0), *turns]):
        prompts = intersect_intervals((previous_end, start), other_turns)
        reply = intersect_intervals((start, end), speaker_speech)
        if not (prompts and reply):
            continue
        prompt_end = prompts[-1][1]
        # Unattributed speech just before the turn may be its real start.
        unattributed_samples = sum_lengths(intersect_intervals((prompt_end, start), speech))
        if unattributed_samples < _MIN_UNATTRIBUTED_SAMPLES:
            delays.append(_Silence(reply[0][0], start - prompt_end))
    return delays


def _select_durations(silences: list[_Silence], spans: Sequence[Interval]) -> list[float]:
    """Return the seconds of each of the sorted `silences` that is anchored within `spans`."""
    durations = []
    for start, end in spans:
        selected = silences[bisect_left(silences, (start,)) : bisect_left(silences, (end,))]
        durations += [silence.length / SAMPLE_RATE for silence in selected]
    return durations


def _compute_mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else np.nan
