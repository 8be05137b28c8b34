"""Find pairs of similar 256-bit codes by sorting them (Charikar, STOC 2002).

Each pass sorts the codes by a random subset of their bits, and compares each with its next few.
Unlike hash buckets, that takes O(n log n) time even if most of the codes are equal.
"""

from typing import NamedTuple

import numpy as np

_PASS_COUNT = 48
# A small input is compared with more neighbours, up to this many comparisons in each pass.
_COMPARISONS_PER_PASS = 200_000
_MIN_NEIGHBOUR_COUNT = 2
_MAX_NEIGHBOUR_COUNT = 32
_BLOCK_ROWS = 1 << 16


class CodePairs(NamedTuple):
    """Distinct pairs of row indices, with `first < second`."""

    first: np.ndarray
    second: np.ndarray
    distances: np.ndarray


def find_similar_codes(
    codes: np.ndarray, groups: np.ndarray, query_mask: np.ndarray, max_distance: int
) -> CodePairs:
    """Return pairs of the uint8 (rows, 32) `codes` within the Hamming distance `max_distance`.

    The rows of a pair have different `groups`, and at least one is in `query_mask`. The search is
    approximate: the nearer a pair, the likelier it is to be found.
    """
    row_count = len(codes)
    words = np.ascontiguousarray(codes).view(np.uint64)
    neighbour_count = _COMPARISONS_PER_PASS // max(row_count, 1)
    neighbour_count = min(max(neighbour_count, _MIN_NEIGHBOUR_COUNT), _MAX_NEIGHBOUR_COUNT)
    pass_count = _PASS_COUNT if row_count > neighbour_count + 1 else 1
    rng = np.random.default_rng(0)
    pair_ids = np.empty(0, np.int64)
    for _ in range(pass_count):
        order = _sort_by_random_bytes(codes, rng)
        new_pair_ids = []
        for start in range(0, row_count, _BLOCK_ROWS):
            rows = order[start : start + _BLOCK_ROWS + neighbour_count]
            first, second = _compare_neighbours(words, rows, neighbour_count, max_distance)
            mask = (groups[first] != groups[second]) & (query_mask[first] | query_mask[second])
            new_pair_ids.append((first * row_count + second)[mask])
        pair_ids = np.sort(np.concatenate([pair_ids, *new_pair_ids]))
        pair_ids = pair_ids[np.diff(pair_ids, prepend=-1) > 0]
    first, second = np.divmod(pair_ids, max(row_count, 1))
    return CodePairs(first, second, np.bitwise_count(words[first] ^ words[second]).sum(1, int))


def _sort_by_random_bytes(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the row order by 32 random bits of `codes`. Ties keep the order of the rows."""
    keys = np.empty((len(codes), 2), "<u4")  # sorting packed integers is faster than `argsort`
    keys[:, 0] = np.arange(len(codes))
    keys.view(np.uint8)[:, 4:] = codes.take(rng.choice(codes.shape[1], 4, replace=False), axis=1)
    keys.view("<u8").sort(axis=0)
    return keys[:, 0]


def _compare_neighbours(
    words: np.ndarray, rows: np.ndarray, neighbour_count: int, max_distance: int
) -> np.ndarray:
    """Return (2, pairs): the similar `rows` that are at most `neighbour_count` positions apart."""
    columns = np.ascontiguousarray(words.take(rows, axis=0).T)
    pairs = []
    for offset in range(1, neighbour_count + 1):
        distances = np.bitwise_count(columns[:, offset:] ^ columns[:, :-offset]).sum(0, np.uint16)
        positions = np.flatnonzero(distances <= max_distance)
        pairs.append([rows[positions], rows[positions + offset]])
    return np.sort(np.concatenate(pairs, axis=1), axis=0).astype(np.int64)
