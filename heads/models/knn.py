"""k-nearest neighbors, with each vote weighted by the neighbor's sample weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embedstore.heads.models.base import (
    MAX_REFERENCE_ROWS,
    ClassicalHead,
    HeadTrainingData,
    ModelArrays,
    QueryBatch,
    convert_votes_to_scores,
)

K_GRID = (15, 5, 45)
_PARTITION_BLOCK_ROWS = 256  # bounds the index array that argpartition allocates


def fit_knn(data: HeadTrainingData) -> ModelArrays:
    rows = data.reference_indices
    return {
        "reference": data.reference_features,
        "targets": data.target_matrix[rows],
        "weights": data.sample_weights[rows],
    }


def predict_knn_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    distances = query.get_squared_distances(model["reference"])
    neighbors = _find_nearest_neighbors(distances, min(max(K_GRID), distances.shape[1]))
    weights = model["weights"][neighbors][..., None]
    votes = model["targets"][neighbors] * weights
    mean_votes = np.stack([votes[:, :k].sum(1) / weights[:, :k].sum(1) for k in K_GRID])
    return convert_votes_to_scores(mean_votes)


def _find_nearest_neighbors(distances: np.ndarray, k: int) -> np.ndarray:
    """Return the (rows, k) column indices of the smallest distances, nearest first."""
    blocks = np.array_split(distances, 1 + len(distances) // _PARTITION_BLOCK_ROWS)
    neighbors = np.concatenate([np.argpartition(block, k - 1)[:, :k].copy() for block in blocks])
    order = np.take_along_axis(distances, neighbors, 1).argsort()
    return np.take_along_axis(neighbors, order, 1)


KNN = ClassicalHead(
    [f"k={k}" for k in K_GRID],
    fit_knn,
    predict_knn_scores,
    approximation=f"{MAX_REFERENCE_ROWS} sampled rows",
)
