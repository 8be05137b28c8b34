"""Measure the silence around speech, and trim new audio to the silence that training had."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import (
    Interval,
    find_true_runs,
    intersect_intervals,
    merge_intervals,
)
from embedstore.audio.spans import to_samples
from embedstore.audio.vad.detection import MIN_PAUSE_SAMPLES, detect_speech
from embedstore.audio.waveform import Waveform
from embedstore.segmentation.recipe import SilenceProfile

FRAME_LENGTH = SAMPLE_RATE // 100
# VAD starts up to a frame late, and stays active for a while after the speech.
_MAX_OUTWARD_SHIFT_SAMPLES = SAMPLE_RATE // 10
_MAX_INWARD_SHIFT_SAMPLES = 4 * SAMPLE_RATE // 10
_REFERENCE_SAMPLES = 3 * SAMPLE_RATE  # of speech beside a boundary, whose peak power is measured
_MIN_SOUND_POWER_RATIO = 10 ** (-35 / 10)  # to that peak
_LIMIT_QUANTILE = 0.9  # of a sample of the training audio, so that one outlier sets no limit
_LIMIT_MARGIN_SECONDS = 0.1
# Sound that VAD rejects is kept if it is loud, relative to both the speech and the background.
_MIN_LOUD_TO_SPEECH_RATIO = 0.01
_MIN_LOUD_TO_BACKGROUND_RATIO = 10
_MIN_LOUD_FRAMES = 8
_MAX_LOUD_GAP_SAMPLES = SAMPLE_RATE // 2  # from the speech
_BLOCK_LENGTH = 6000 * FRAME_LENGTH


def find_speech(waveform: Waveform) -> list[Interval]:
    """Return VAD's intervals, with the loud sound that adjoins them, which may be missed speech."""
    speech = detect_speech(waveform).intervals
    if not speech:
        return []
    powers = compute_frame_powers(waveform, (0, waveform.sample_count))
    is_speech = np.zeros(len(powers), bool)
    for start, end in speech:
        is_speech[start // FRAME_LENGTH : end // FRAME_LENGTH] = True
    background_powers = powers[~is_speech & (powers > 0)]
    if not len(background_powers):
        return speech
    threshold = max(
        _MIN_LOUD_TO_SPEECH_RATIO * np.quantile(powers[is_speech], 0.95),
        _MIN_LOUD_TO_BACKGROUND_RATIO * np.quantile(background_powers, 0.1),
    )
    loud = [
        (start * FRAME_LENGTH, end * FRAME_LENGTH)
        for start, end in find_true_runs(powers > threshold, _MIN_LOUD_FRAMES)
    ]
    stretches = [
        stretch
        for stretch in merge_intervals([*speech, *loud], _MAX_LOUD_GAP_SAMPLES)
        if intersect_intervals(stretch, speech)
    ]
    adjoining = [interval for interval in loud if intersect_intervals(interval, stretches)]
    return merge_intervals([*speech, *adjoining], MIN_PAUSE_SAMPLES - 1)


def measure_silence(waveforms: Iterable[Waveform]) -> SilenceProfile | None:
    """Return the profile of `waveforms`, or None if none of them contains speech."""
    rows = []
    for waveform in waveforms:
        if speech := find_speech(waveform):
            onset, offset = _refine_bounds(waveform, (speech[0][0], speech[-1][1]))
            pauses = (start - end for (_, end), (start, _) in pairwise(speech))
            rows.append((onset, waveform.sample_count - offset, max(pauses, default=0)))
    if not rows:
        return None
    seconds = np.array(rows) / SAMPLE_RATE
    leading, trailing, _ = np.median(seconds, 0).round(2).tolist()
    limits = np.quantile(seconds, _LIMIT_QUANTILE, axis=0) + _LIMIT_MARGIN_SECONDS
    return SilenceProfile(leading, trailing, *limits.round(2).tolist())


def trim_silence(waveform: Waveform, profile: SilenceProfile) -> Interval:
    """Return the part of `waveform` to score, which is all of it if it contains no speech."""
    speech = find_speech(waveform)
    if not speech:
        return 0, waveform.sample_count
    (interval,) = pad_speech(waveform, [(speech[0][0], speech[-1][1])], profile)
    return interval


def pad_speech(
    waveform: Waveform, speech: Sequence[Interval], profile: SilenceProfile
) -> list[Interval]:
    """Give each of the sorted VAD intervals `speech` the typical silence of `profile`.

    The results do not overlap. The waveform's own start and end are kept if the silence there is
    within the profile's maxima, so that audio like the training audio is not changed.
    """
    leading = to_samples(profile.leading)
    trailing = to_samples(profile.trailing)
    bounds = [_refine_bounds(waveform, interval) for interval in speech]
    midpoints = [(end + start) // 2 for (_, end), (start, _) in pairwise(speech)]
    limits = pairwise([0, *midpoints, waveform.sample_count])
    starts = []
    ends = []
    for index, (min_start, max_end) in enumerate(limits):
        onset, offset = bounds[index]
        # An interval that touches its neighbour was cut within speech, and keeps that boundary.
        is_start_cut = speech[index][0] == min_start
        is_end_cut = speech[index][1] == max_end
        starts.append(min_start if is_start_cut else max(onset - leading, min_start))
        ends.append(max_end if is_end_cut else min(offset + trailing, max_end))

    earliest_start = bounds[0][0] - to_samples(profile.max_leading)
    latest_end = bounds[-1][1] + to_samples(profile.max_trailing)
    # The frames at the bounds may be partly digital silence.
    first_sound = min(bounds[0][0] + FRAME_LENGTH, bounds[0][1])
    last_sound = max(bounds[-1][1] - FRAME_LENGTH, bounds[-1][0])
    if earliest_start <= 0:
        starts[0] = 0
    elif zero_count := _count_leading_zeros(waveform.read([(earliest_start, first_sound)])):
        starts[0] = earliest_start + zero_count
    if latest_end >= waveform.sample_count:
        ends[-1] = waveform.sample_count
    elif zero_count := _count_leading_zeros(waveform.read([(last_sound, latest_end)])[::-1]):
        ends[-1] = latest_end - zero_count
    return list(zip(starts, ends, strict=True))


def compute_frame_powers(waveform: Waveform, interval: Interval) -> np.ndarray:
    """Return the variance of each whole frame of FRAME_LENGTH in `interval`."""
    start, end = interval
    end -= (end - start) % FRAME_LENGTH
    powers = [np.empty(0)]
    for block_start in range(start, end, _BLOCK_LENGTH):
        samples = waveform.read([(block_start, min(block_start + _BLOCK_LENGTH, end))])
        frames = np.nan_to_num(samples, posinf=0, neginf=0).reshape(-1, FRAME_LENGTH)
        powers.append(frames.var(1, dtype=float))
    return np.concatenate(powers)


def _count_leading_zeros(samples: np.ndarray) -> int:
    """Count the digital silence that an editor added, which marks a clip's original boundary."""
    zero_count = len(samples) - len(np.trim_zeros(samples, "f"))
    return zero_count if zero_count >= FRAME_LENGTH else 0  # quiet audio has single zeros too


def _refine_bounds(waveform: Waveform, speech: Interval) -> Interval:
    """Move the VAD's boundaries to the first and last frame that has sound.

    The threshold depends only on the speech, so the amount of silence around it has no effect.
    """
    start, end = speech
    outer_start = max(start - _MAX_OUTWARD_SHIFT_SAMPLES, 0)
    outer_end = min(end + _MAX_OUTWARD_SHIFT_SAMPLES, waveform.sample_count)
    head_end = min(start + _REFERENCE_SAMPLES, end)
    tail_frame_count = (outer_end - max(end - _REFERENCE_SAMPLES, start)) // FRAME_LENGTH
    tail_start = outer_end - tail_frame_count * FRAME_LENGTH
    head_powers = compute_frame_powers(waveform, (outer_start, head_end))
    tail_powers = compute_frame_powers(waveform, (tail_start, outer_end))
    onset = outer_start + _count_silent_samples(head_powers)
    offset = outer_end - _count_silent_samples(tail_powers[::-1])
    onset = min(onset, start + _MAX_INWARD_SHIFT_SAMPLES)
    offset = max(offset, end - _MAX_INWARD_SHIFT_SAMPLES)
    return (onset, offset) if onset < offset else speech


def _count_silent_samples(frame_powers: np.ndarray) -> int:
    """Return the length of the frames before the first one with sound."""
    if not len(frame_powers):
        return 0
    has_sound = frame_powers > _MIN_SOUND_POWER_RATIO * frame_powers.max()
    return int(has_sound.argmax()) * FRAME_LENGTH
