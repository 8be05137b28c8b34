"""Cut a recording of one speaker, which has no turn file, like a model's training segments."""

from collections.abc import Iterable
from itertools import chain, islice, pairwise

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, merge_intervals, sum_lengths
from embedstore.audio.spans import Spans, to_samples
from embedstore.audio.waveform import Waveform
from embedstore.message_log import format_duration
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.silence import (
    FRAME_LENGTH,
    compute_frame_powers,
    find_speech,
    pad_speech,
    trim_silence,
)

_CUT_SMOOTHING_FRAMES = 15  # longer than a stop consonant's closure
_MAX_CUT_SEARCH_SAMPLES = 20 * SAMPLE_RATE  # to each side of the middle
_MIN_SPLIT_LIMIT_SAMPLES = SAMPLE_RATE // 2


def cut_recording(waveform: Waveform, recipe: SegmentationRecipe) -> list[Spans]:
    """Return the spans of each segment, before any windows. Only silence is left out.

    For a model trained on turns, the segments are like turns. For another, there is one, without
    any silence at its ends that training did not have.
    """
    intervals = [[(0, waveform.sample_count)]]
    if recipe.cuts_turns:
        intervals = _cut_turns(waveform, recipe) or intervals
    elif recipe.silence:
        intervals = [[trim_silence(waveform, recipe.silence)]]
    if intervals == [[(0, waveform.sample_count)]]:
        return [[(0, None)]]  # as in the key of a stored whole recording
    return list(intervals)


def count_removed_samples(segments: Iterable[Spans], sample_count: int) -> int:
    """Return how much of a recording of `sample_count` is outside the disjoint `segments`."""
    all_spans = chain.from_iterable(segments)
    return sample_count - sum((end or sample_count) - start for start, end in all_spans)


def describe_removed_silence(sample_count: int, audio_name: str) -> str:
    return (
        f"Left out {format_duration(sample_count / SAMPLE_RATE)} without speech in {audio_name}, "
        "since the model's training segments have less silence."
    )


def _cut_turns(waveform: Waveform, recipe: SegmentationRecipe) -> list[list[Interval]]:
    speech = find_speech(waveform) if recipe.silence else [(0, waveform.sample_count)]
    if not speech:
        return []
    max_pause = to_samples(recipe.max_pause_in_turn)
    groups = [[speech[0]]]
    for previous, interval in pairwise(speech):
        if interval[0] - previous[1] > max_pause and not recipe.joins_turns:
            groups.append([])
        groups[-1].append(interval)
    if not recipe.window:
        groups = [part for group in groups for part in _split_long_group(waveform, group, recipe)]
    segments = [merge_intervals(group, max_pause) for group in groups]
    if recipe.silence is None:
        return segments
    padded = iter(pad_speech(waveform, list(chain.from_iterable(segments)), recipe.silence))
    return [list(islice(padded, len(segment))) for segment in segments]


def _split_long_group(
    waveform: Waveform, group: list[Interval], recipe: SegmentationRecipe
) -> list[list[Interval]]:
    """Split `group` into parts of a typical length, if it is longer than any training segment."""
    max_pause = to_samples(recipe.max_pause_in_turn)
    max_length = max(to_samples(recipe.max_segment_seconds), _MIN_SPLIT_LIMIT_SAMPLES)
    max_part_length = min(max_length, max(to_samples(2 * recipe.seconds), _MIN_SPLIT_LIMIT_SAMPLES))
    parts = []
    pending = [group]
    while pending:
        part = pending.pop()
        limit = max_length if part is group else max_part_length
        if sum_lengths(merge_intervals(part, max_pause)) <= limit:
            parts.append(part)
        else:
            pending += reversed(_bisect_group(waveform, part, max_part_length // 4))
    return parts


def _bisect_group(
    waveform: Waveform, group: list[Interval], min_length: int
) -> tuple[list[Interval], list[Interval]]:
    """Cut at the longest pause that leaves `min_length` on each side, or else where it is quiet."""
    pauses_by_index = {
        index: start - previous_end
        for index, ((_, previous_end), (start, _)) in enumerate(pairwise(group), 1)
        if min(previous_end - group[0][0], group[-1][1] - start) >= min_length
    }
    if pauses_by_index:
        index = max(pauses_by_index, key=pauses_by_index.__getitem__)
        return group[:index], group[index:]
    index = int(np.argmax([end - start for start, end in group]))
    start, end = group[index]
    cut = _find_quietest_sample(waveform, group[index])
    return [*group[:index], (start, cut)], [(cut, end), *group[index + 1 :]]


def _find_quietest_sample(waveform: Waveform, interval: Interval) -> int:
    """Return the centre of the quietest stretch in the middle half of `interval`."""
    start, end = interval
    middle = (start + end) // 2
    radius = min((end - start) // 4, _MAX_CUT_SEARCH_SAMPLES)
    powers = compute_frame_powers(waveform, (middle - radius, middle + radius))
    if len(powers) < _CUT_SMOOTHING_FRAMES:
        return middle
    first_frame = int(np.convolve(powers, np.ones(_CUT_SMOOTHING_FRAMES), "valid").argmin())
    return middle - radius + (first_frame + _CUT_SMOOTHING_FRAMES // 2) * FRAME_LENGTH
