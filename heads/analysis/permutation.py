"""The permutation test, which repeats the whole procedure on labels permuted between speakers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import get_improvement_sign
from embedstore.heads.evaluation.units import UNIT_LEVEL
from embedstore.heads.results.analyses import PermutationTest

# A permutation that cannot be split into folds is redrawn, up to a limit that grows with successes.
_BASE_REDRAW_LIMIT = 100
_REDRAWS_PER_SUCCESS = 5


def run_permutation_test(
    dataset: LabeledDataset,
    observed_score: float,
    permutation_count: int,
    seed: int,
    score_dataset: Callable[[LabeledDataset], float],
) -> PermutationTest:
    """Compare `observed_score` with the primary scores of permuted copies of `dataset`.

    `score_dataset` raises UsageError for labels that cannot be split as the real ones were.
    """
    rng = np.random.default_rng(seed)
    scores: list[float] = []
    redraw_count = 0
    while len(scores) < permutation_count:
        try:
            scores.append(score_dataset(replace(dataset, y=permute_labels(dataset, rng))))
        except UsageError:
            redraw_count += 1
            if redraw_count > _BASE_REDRAW_LIMIT + _REDRAWS_PER_SUCCESS * len(scores):
                raise
    sign = get_improvement_sign(dataset.target)
    extreme_count = sum(sign * score >= sign * observed_score - 1e-12 for score in scores)
    return {
        "p": (1 + extreme_count) / (1 + permutation_count),
        "permutations": permutation_count,
        "mean": float(np.mean(scores)),
    }


def permute_labels(dataset: LabeledDataset, rng: np.random.Generator) -> np.ndarray:
    """Return a `y` in which each speaker has a random speaker's labels, in a random order.

    Segments that share a label by design, such as those of a visit or a recording, still share one.
    The permuted labels thus keep the dependence structure, and lose only their link to the audio.
    Ids that share audio count as one speaker, so a copy keeps the label of its original.
    """
    block_indices = _find_label_blocks(dataset)
    block_rows = np.unique(block_indices, return_index=True)[1]
    labels = dataset.y[block_rows]
    blocks_by_speaker = list(
        pd.Series(labels).groupby(dataset.group_indices[block_rows]).indices.values()
    )
    permuted_labels = np.empty_like(labels)
    donors = rng.permutation(len(blocks_by_speaker))
    for blocks, donor in zip(blocks_by_speaker, donors, strict=True):
        donor_labels = rng.permutation(labels[blocks_by_speaker[donor]])
        permuted_labels[blocks] = rng.permutation(np.resize(donor_labels, len(blocks)))
    return permuted_labels[block_indices]


def _find_label_blocks(dataset: LabeledDataset) -> np.ndarray:
    """Return each row's block, within which the permuted label must be constant.

    Without units, it is unknown which recordings form a visit. All of a speaker's segments with one
    label are then a block, since that never divides a visit.
    """
    if dataset.units.level == UNIT_LEVEL and not dataset.has_speaker_level_target:
        return dataset.units.indices
    return pd.Series(dataset.y).groupby([dataset.group_indices, dataset.y]).ngroup().to_numpy()
