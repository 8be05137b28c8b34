"""Stratified random partitions of a dataset's rows that never divide a speaker."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.units import UNIT_LEVEL
from embedstore.store.segments import resolve_column_name

_QUANTILE_COUNT = 5  # the strata of a continuous column
_MAX_DISCRETE_VALUE_COUNT = 10  # a numeric `stratify` column with more values is continuous


class StratifiedSplitter:
    """Assigns blocks of rows to parts, and distributes each stratum as evenly as it can.

    A block is a speaker group or, for `split="segment"`, the rows with one segment key. Successive
    partitions draw from one random generator, so they depend on the order of the calls.
    """

    def __init__(
        self, dataset: LabeledDataset, split: str, seed: int, stratify: str | None
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._strata = _compute_strata(dataset, stratify)
        self._row_weights = np.ones(len(dataset))
        if split == "speaker":
            self._block_indices = dataset.group_indices
            # A speaker or visit with one label counts once, however many segments it has.
            if dataset.has_speaker_level_target:
                self._row_weights = _compute_inverse_counts(dataset.group_indices)
            elif dataset.units.level == UNIT_LEVEL:
                self._row_weights = _compute_inverse_counts(dataset.units.indices)
        else:
            self._block_indices = dataset.segments["key"].factorize()[0]

    def count_blocks(self, rows: np.ndarray) -> int:
        """Count the blocks of `rows`, which is the maximum number of parts."""
        return len(np.unique(self._block_indices[rows]))

    def split_into_folds(self, rows: np.ndarray, fold_count: int) -> dict[str, np.ndarray]:
        """Partition `rows` into equal folds, which are named from "1"."""
        folds = self.split_by_ratios(rows, [1] * fold_count)
        return {str(number): fold_rows for number, fold_rows in enumerate(folds, 1)}

    def split_by_ratios(self, rows: np.ndarray, ratios: Sequence[float]) -> list[np.ndarray]:
        """Partition `rows` greedily into parts whose sizes are proportional to `ratios`."""
        _, row_blocks = np.unique(self._block_indices[rows], return_inverse=True)
        block_sizes = np.zeros((row_blocks.max() + 1, self._strata.max() + 1))  # (blocks, strata)
        np.add.at(block_sizes, (row_blocks, self._strata[rows]), self._row_weights[rows])
        block_sizes = block_sizes.round(9)
        # Both are (parts, strata).
        capacities = np.array(ratios)[:, None] * np.maximum(block_sizes.sum(0), 1e-9)
        part_sizes = np.zeros_like(capacities)

        block_order = self._rng.permutation(len(block_sizes))
        # Large blocks go first, so that the small ones can correct the imbalance.
        size_classes = np.log2(block_sizes.sum(1)).round()
        block_order = block_order[np.argsort(-size_classes[block_order], kind="stable")]
        block_parts = np.empty(len(block_sizes), int)
        for assigned_count, block in enumerate(block_order):
            loads = ((part_sizes + block_sizes[block] / 2) / capacities) @ block_sizes[block]
            is_empty = ~part_sizes.any(axis=1)
            if is_empty.sum() >= len(block_order) - assigned_count:  # no part may stay empty
                loads[~is_empty] = np.inf
            # The lowest load in the block's strata wins, and the relative size breaks ties.
            part = np.lexsort((part_sizes.sum(1) / ratios, loads.round(12)))[0]
            block_parts[block] = part
            part_sizes[part] += block_sizes[block]
        return [rows[block_parts[row_blocks] == part] for part in range(len(ratios))]


def _compute_strata(dataset: LabeledDataset, stratify: str | None) -> np.ndarray:
    """Return each row's stratum: its value or quantile of the column `stratify`, or the target."""
    if stratify:
        values = dataset.segments[resolve_column_name(dataset.segments, stratify)]
        is_numeric = pd.api.types.is_numeric_dtype(values)
        is_continuous = is_numeric and values.nunique() > _MAX_DISCRETE_VALUE_COUNT
    else:
        values = pd.Series(dataset.y)
        is_continuous = not dataset.target.classes
    if is_continuous:
        values = pd.qcut(values.rank(), _QUANTILE_COUNT, labels=False, duplicates="drop")
    return values.factorize(sort=True, use_na_sentinel=False)[0]


def _compute_inverse_counts(indices: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(indices)[indices]
