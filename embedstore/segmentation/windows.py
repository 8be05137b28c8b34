"""Split audio into fixed-length sliding windows."""

from collections.abc import Iterator

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import sum_lengths
from embedstore.audio.spans import Spans, slice_spans

DEFAULT_STREAM_WINDOW_SECONDS = 5.0


def iter_windows(
    spans: Spans, recording_length: int, window_length: int, hop_length: int
) -> Iterator[Spans]:
    """Yield the spans of each window over the concatenated `spans`. Lengths are in samples.

    Audio that fits in one window is yielded unchanged. The last window may be shorter than the
    others: see `has_tail_window`.
    """
    intervals = [(start, recording_length if end is None else end) for start, end in spans]
    length = sum_lengths(intervals)
    if length <= window_length:
        yield spans
        return
    last_start = (length - window_length) // hop_length * hop_length
    for start in range(0, last_start + 1, hop_length):
        yield slice_spans(intervals, start, start + window_length)
    if has_tail_window(length, window_length, hop_length):
        yield slice_spans(intervals, last_start + hop_length, length)


def count_dropped_tail(
    spans: Spans, recording_length: int, window_length: int, hop_length: int
) -> int:
    """Return the samples at the end of `spans` that `iter_windows` puts in no window."""
    length = sum((end or recording_length) - start for start, end in spans)
    if length <= window_length or has_tail_window(length, window_length, hop_length):
        return 0
    return max((length - window_length) % hop_length - max(hop_length - window_length, 0), 0)


def describe_dropped_tails(sample_count: int, audio_name: str) -> str:
    return (
        f"Left out {sample_count / SAMPLE_RATE:.2f} s of {audio_name} after the last windows. As "
        "in training, a remainder of under half a window is not scored."
    )


def has_tail_window(length: int, window_length: int, hop_length: int) -> bool:
    """Return whether a partial window after the last full one adds half a window of new audio."""
    if length <= window_length:
        return False
    remaining_length = (length - window_length) % hop_length
    skipped_length = max(hop_length - window_length, 0)
    return 2 * (remaining_length - skipped_length) >= window_length
