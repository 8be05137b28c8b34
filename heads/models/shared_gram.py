"""Gram matrices of overlapping training sets, assembled from the blocks of rows that they share.

The training sets of k-fold cross-validation are unions of the same k folds, so each row needs to
enter a matrix multiplication only once. Each block is centered on its own mean, so a row affects
no training set that excludes it, not even by rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from embedstore import parallel
from embedstore.heads.models.base import ModelArrays, compute_weighted_gram

_MIN_FEATURE_COUNT = 64  # below this, a Gram matrix costs less than finding the blocks
_MIN_MEAN_BLOCK_ROWS = 64  # adding a block's matrix takes as long as multiplying about 20 rows
_MAX_BLOCK_BYTES = 256 << 20  # of all blocks' matrices
_MIN_REUSE_FACTOR = 1.5  # the rows of all training sets over their distinct rows

# Maps the scaler of `standardize_features` to the weighted Gram matrix of its features.
type GramFunction = Callable[[ModelArrays], np.ndarray]


class WeightedRows(NamedTuple):
    """The sorted rows of a training set, and their sample weights."""

    rows: np.ndarray
    weights: np.ndarray


class _Blocks(NamedTuple):
    """The moments of each block, under row weights that sum to 1 within it."""

    means: np.ndarray  # (blocks, features)
    covariances: np.ndarray  # (blocks, features, features)


def iter_gram_functions(
    x: np.ndarray, training_sets: Sequence[WeightedRows], thread_count: int
) -> Iterator[GramFunction | None]:
    """Yield a function for each of `training_sets`, or None where sharing would not save time."""
    row_count, feature_count = x.shape
    is_tall = all(len(rows) >= feature_count for rows, _ in training_sets)
    if not is_tall or feature_count < _MIN_FEATURE_COUNT or np.isnan(x.sum()):
        yield from [None] * len(training_sets)  # NaN is imputed differently in each training set
        return
    max_block_count = min(
        row_count // _MIN_MEAN_BLOCK_ROWS, _MAX_BLOCK_BYTES // (x.itemsize * feature_count**2)
    )
    for group, block_indices, row_weights in _group_training_sets(
        training_sets, row_count, max_block_count
    ):
        used_row_count = np.count_nonzero(row_weights)
        if sum(len(rows) for rows, _ in group) < _MIN_REUSE_FACTOR * used_row_count:
            yield from [None] * len(group)
            continue
        blocks = _compute_blocks(x, block_indices, row_weights, thread_count)
        for rows, weights in group:
            block_weights = np.bincount(block_indices[rows], weights, len(blocks.means))
            yield partial(_assemble_gram, blocks, block_weights)


def _group_training_sets(
    training_sets: Sequence[WeightedRows], row_count: int, max_block_count: int
) -> Iterator[tuple[list[WeightedRows], np.ndarray, np.ndarray]]:
    """Yield consecutive training sets, with each row's block index and its weight in the block.

    Within a block, the weights of each training set are a multiple of those row weights, possibly
    zero. A row that no set of the group has gets the weight 0.
    """
    group: list[WeightedRows] = []
    block_indices = np.zeros(row_count, np.int64)
    row_weights = np.zeros(row_count)
    for training_set in training_sets:
        weights = np.zeros(row_count)
        weights[training_set.rows] = training_set.weights
        merged_weights = np.where(row_weights > 0, row_weights, weights)
        # Ratios that are equal in float32 count as equal. Their bits are a sortable key.
        ratios = np.divide(weights, merged_weights, where=weights > 0, out=np.zeros(row_count))
        ratio_bits = ratios.astype(np.float32).view(np.int32)
        keys, refined_indices = np.unique(block_indices << 32 | ratio_bits, return_inverse=True)
        if group and len(keys) > max_block_count:
            yield group, block_indices, row_weights
            group = []
            refined_indices = (weights > 0).astype(np.int64)
            merged_weights = weights
        group.append(training_set)
        block_indices = refined_indices
        row_weights = merged_weights
    if group:
        yield group, block_indices, row_weights


def _compute_blocks(
    x: np.ndarray, block_indices: np.ndarray, row_weights: np.ndarray, thread_count: int
) -> _Blocks:
    block_count = block_indices.max() + 1
    feature_count = x.shape[1]
    means = np.zeros((block_count, feature_count))
    covariances = np.zeros((block_count, feature_count, feature_count), np.float32)

    def fill_block(index: int) -> None:
        rows = np.flatnonzero((block_indices == index) & (row_weights > 0))
        fractions = (row_weights[rows] / row_weights[rows].sum()).astype(np.float32)
        features = x[rows]
        for _ in range(2):  # the second pass recovers the rounding error of a large mean
            mean = fractions @ features
            features -= mean
            means[index] += mean
        covariances[index] = compute_weighted_gram(features, fractions)

    list(parallel.map_with_prefetch(fill_block, range(block_count), thread_count))
    return _Blocks(means, covariances)


def _assemble_gram(blocks: _Blocks, block_weights: np.ndarray, scaler: ModelArrays) -> np.ndarray:
    """Add the scatter between the blocks to that within them, and standardize the sum."""
    offsets = (blocks.means - scaler["mean"]) * np.sqrt(block_weights)[:, None]
    gram = offsets.T @ offsets
    gram += np.tensordot(block_weights.astype(np.float32), blocks.covariances, 1)
    gram *= scaler["scale"]
    gram *= scaler["scale"][:, None]
    return gram
