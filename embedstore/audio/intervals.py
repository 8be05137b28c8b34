"""Arithmetic on half-open (start, end) intervals, usually of samples."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np

from embedstore.audio.spans import format_spans

Interval = tuple[int, int]


def merge_intervals(intervals: Iterable[Interval], max_gap: int = 0) -> list[Interval]:
    """Sort `intervals`, and merge those that overlap or are at most `max_gap` apart."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1] + max_gap:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def subtract_intervals(interval: Interval, excluded: Sequence[Interval]) -> list[Interval]:
    """Return the parts of `interval` outside `excluded`, which must be sorted and disjoint."""
    start, end = interval
    parts = []
    first_index = bisect_right(excluded, start, key=lambda other: other[1])
    for index in range(first_index, len(excluded)):
        excluded_start, excluded_end = excluded[index]
        if excluded_start >= end:
            break
        if start < excluded_start:
            parts.append((start, excluded_start))
        start = excluded_end
    if start < end:
        parts.append((start, end))
    return parts


def intersect_intervals(interval: Interval, others: Sequence[Interval]) -> list[Interval]:
    """Return the parts of `interval` inside `others`, which must be sorted and disjoint."""
    return subtract_intervals(interval, subtract_intervals(interval, others))


def join_turns(
    turns: Iterable[Interval], group_size: int, excluded: Sequence[Interval] = ()
) -> Iterator[str]:
    """Yield the formatted spans of every `group_size` consecutive `turns`, without `excluded`.

    The last group may be smaller. Turns that overlap within a group are merged.
    """
    remaining_turns = filter(None, (subtract_intervals(turn, excluded) for turn in turns))
    for group in batched(remaining_turns, group_size):
        yield format_spans(merge_intervals(span for turn in group for span in turn))


def find_true_runs(mask: np.ndarray, min_length: int = 1) -> list[Interval]:
    """Return the index intervals of at least `min_length` in which `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(start, end) for start, end in edges.tolist() if end - start >= min_length]


def sum_lengths(intervals: Iterable[Interval]) -> int:
    return sum(end - start for start, end in intervals)
