"""Find the speech in a recording: Silero VAD, with crosstalk removed and sustained vowels added."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embedstore import parallel
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, find_true_runs, merge_intervals, sum_lengths
from embedstore.audio.vad.silero import VAD_FRAME_LENGTH, SileroVad
from embedstore.audio.vad.vowels import is_sustained_vowel
from embedstore.audio.waveform import Waveform

MIN_PAUSE_SAMPLES = SAMPLE_RATE // 5  # a shorter silence is part of a word
_MIN_SPEECH_SAMPLES = 4 * VAD_FRAME_LENGTH
_BLOCK_LENGTH = 2048 * VAD_FRAME_LENGTH
# Hysteresis thresholds on the speech probability. They are low to keep quiet and breathy speech.
_ONSET_THRESHOLD = 0.4
_OFFSET_THRESHOLD = 0.1
_TARGET_RMS = 0.1  # the loudest speech is normalized to this level
_CROSSTALK_POWER_RATIO = 1.5  # above this, speech belongs to the other channel
_CROSSTALK_SMOOTHING_FRAMES = 7
_MIN_VOWEL_FRAMES = 16
_MIN_VOWEL_TAIL_FRAMES = 6  # directly after speech, which may be the vowel's first second
_VOWEL_WINDOW_FRAMES = 64  # a longer sound is classified in parts


class SpeechActivity(NamedTuple):
    """The speech on one channel, in samples."""

    intervals: list[Interval]  # separated by pauses
    loud_nonspeech_samples: int  # as loud as the speech, but not classified as speech
    other_channel_intervals: Sequence[Interval] = ()  # speech that is louder on another channel


def detect_speech(waveform: Waveform, other_channels: Sequence[Waveform] = ()) -> SpeechActivity:
    """Find the speech in `waveform`, without crosstalk from the speakers of `other_channels`."""
    frame_powers = _compute_frame_powers(waveform)
    if not frame_powers.any():
        return SpeechActivity([], 0)
    is_speech = _classify_frames(waveform, frame_powers)
    is_dominant, is_other_speech = _compare_channels(frame_powers, other_channels)
    reference_power = _compute_reference_power(frame_powers)

    is_vowel_candidate = ~is_speech & is_dominant & (frame_powers > reference_power / 300)
    for start, end in _find_sustained_vowels(waveform, is_vowel_candidate, is_speech.copy()):
        is_speech[start:end] = True

    is_loud_nonspeech = ~is_speech & is_dominant & (frame_powers > reference_power / 10)
    loud_nonspeech_runs = find_true_runs(is_loud_nonspeech, SAMPLE_RATE // VAD_FRAME_LENGTH)
    return SpeechActivity(
        intervals=_to_intervals(is_speech & is_dominant, waveform.sample_count),
        loud_nonspeech_samples=sum_lengths(loud_nonspeech_runs) * VAD_FRAME_LENGTH,
        other_channel_intervals=_to_intervals(is_other_speech, waveform.sample_count),
    )


def has_speech(waveform: Waveform) -> bool:
    """Return whether `waveform` contains speech, stopping at the first half minute that does."""
    chunk_length = _BLOCK_LENGTH // 2
    for start in range(0, waveform.sample_count, chunk_length):
        end = min(start + chunk_length, waveform.sample_count)
        chunk = Waveform.from_samples(waveform.read([(start, end)]))
        min_speech_samples = min(SAMPLE_RATE // 4, chunk.sample_count // 2)
        if sum_lengths(detect_speech(chunk).intervals) >= min_speech_samples:
            return True
    return False


def _classify_frames(waveform: Waveform, frame_powers: np.ndarray) -> np.ndarray:
    """Return a mask of the frames that Silero VAD classifies as speech."""
    detector = SileroVad()
    gain = np.float32(_TARGET_RMS / _compute_reference_power(frame_powers) ** 0.5)
    with parallel.limit_blas_threads(1):
        probabilities = np.concatenate(
            [detector.process_block(block * gain) for block in _iter_blocks(waveform)]
        )
    is_speech = np.zeros(len(frame_powers), bool)
    for start, end in find_true_runs(probabilities > _OFFSET_THRESHOLD):
        # The onset of a hum is a false positive, but unlike speech its power is constant. The
        # run's first frame and the recording's last may be partial, so they are excluded.
        run_powers = frame_powers[start + 1 : min(end + 8, len(frame_powers) - 1)]
        is_modulated = len(run_powers) > 0 and run_powers.max() > 2 * run_powers.min()
        is_speech[start:end] = is_modulated and probabilities[start:end].max() > _ONSET_THRESHOLD
    return is_speech


def _compare_channels(
    frame_powers: np.ndarray, other_channels: Sequence[Waveform]
) -> tuple[np.ndarray, np.ndarray]:
    """Return frame masks of where this channel dominates, and of louder speech on another."""
    is_dominant = np.ones(len(frame_powers), bool)
    is_other_speech = np.zeros(len(frame_powers), bool)
    for other_channel in other_channels:
        other_frame_powers = _compute_frame_powers(other_channel)
        powers = _smooth_powers(frame_powers)
        other_powers = _smooth_powers(other_frame_powers)
        is_dominant &= other_powers <= _CROSSTALK_POWER_RATIO * powers
        is_other_louder = other_powers > _CROSSTALK_POWER_RATIO * powers
        is_other_speech |= is_other_louder & _classify_frames(other_channel, other_frame_powers)
        # The detector stays active after the other speaker's words, so exclude the adjoining
        # frames until this channel has four times the other's power.
        for start, end in find_true_runs(powers < 4 * other_powers):
            if is_other_speech[start:end].any():
                is_dominant[start:end] = False
    return is_dominant, is_other_speech


def _find_sustained_vowels(
    waveform: Waveform, is_candidate: np.ndarray, is_speech: np.ndarray
) -> Iterator[Interval]:
    """Yield the frame intervals within the mask `is_candidate` that are sustained vowels."""
    for run_start, run_end in find_true_runs(is_candidate, _MIN_VOWEL_TAIL_FRAMES):
        follows_speech = run_start > 0 and is_speech[run_start - 1]
        if run_end - run_start < _MIN_VOWEL_FRAMES and not follows_speech:
            continue
        window_count = max((run_end - run_start) // _VOWEL_WINDOW_FRAMES, 1)
        bounds = np.linspace(run_start, run_end, window_count + 1).astype(int).tolist()
        for frame_interval in pairwise(bounds):
            samples = waveform.read([_to_sample_interval(frame_interval, waveform.sample_count)])
            if np.isfinite(samples).all() and is_sustained_vowel(samples):
                yield frame_interval


def _to_intervals(frame_mask: np.ndarray, sample_count: int) -> list[Interval]:
    """Convert `frame_mask` to sample intervals, bridging short gaps and dropping short bursts."""
    intervals = [_to_sample_interval(run, sample_count) for run in find_true_runs(frame_mask)]
    merged = merge_intervals(intervals, MIN_PAUSE_SAMPLES - 1)
    return [(start, end) for start, end in merged if end - start >= _MIN_SPEECH_SAMPLES]


def _to_sample_interval(frame_interval: Interval, sample_count: int) -> Interval:
    start, end = frame_interval
    return start * VAD_FRAME_LENGTH, min(end * VAD_FRAME_LENGTH, sample_count)


def _iter_blocks(waveform: Waveform) -> Iterator[np.ndarray]:
    """Yield blocks of finite samples, the last one padded to a whole number of frames."""
    for start in range(0, waveform.sample_count, _BLOCK_LENGTH):
        end = min(start + _BLOCK_LENGTH, waveform.sample_count)
        samples = np.nan_to_num(waveform.read([(start, end)]), posinf=0, neginf=0)
        yield np.pad(samples.clip(-1e9, 1e9), (0, -len(samples) % VAD_FRAME_LENGTH))


def _compute_frame_powers(waveform: Waveform) -> np.ndarray:
    """Return the variance of each frame, as float64."""
    powers = [block.reshape(-1, VAD_FRAME_LENGTH).var(1) for block in _iter_blocks(waveform)]
    return np.concatenate([np.empty(0, np.float64), *powers])


def _compute_reference_power(frame_powers: np.ndarray) -> float:
    """Return the positive power of the loudest speech, ignoring the top 5% or 100 frames."""
    outlier_count = min(len(frame_powers) // 20, 100)
    return np.sort(frame_powers)[-1 - outlier_count] or frame_powers.max() or 1


def _smooth_powers(frame_powers: np.ndarray) -> np.ndarray:
    from scipy.ndimage import uniform_filter1d

    return uniform_filter1d(frame_powers, _CROSSTALK_SMOOTHING_FRAMES)
