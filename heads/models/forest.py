"""scikit-learn's random forest, stored as plain arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embedstore.heads.models.base import (
    ClassicalHead,
    HeadTrainingData,
    ModelArrays,
    QueryBatch,
    convert_votes_to_scores,
)

FOREST_HYPERPARAMETERS = {"n_estimators": 100, "max_features": "sqrt", "min_samples_leaf": 3}
MAX_SAMPLES_PER_TREE = 2000  # with more, forests would take half of a sweep's time


def fit_forest(data: HeadTrainingData) -> ModelArrays:
    """Fit a forest, and return the nodes of all its trees in concatenated arrays."""
    from sklearn import config_context
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest_class = RandomForestClassifier if data.class_count else RandomForestRegressor
    max_samples = MAX_SAMPLES_PER_TREE if len(data.features) > MAX_SAMPLES_PER_TREE else None
    forest = forest_class(**FOREST_HYPERPARAMETERS, max_samples=max_samples, random_state=data.seed)
    # A split reads one column of many rows, so column-major order has fewer cache misses.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        forest.fit(np.asfortranarray(data.features), data.y, sample_weight=data.sample_weights)
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    children = [
        np.stack([tree.children_left, tree.children_right], 1) + root
        for tree, root in zip(trees, roots, strict=True)
    ]
    return {
        "roots": roots,
        "children": np.concatenate(children),
        "feature": np.concatenate([tree.feature for tree in trees]),  # negative for a leaf
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "value": np.concatenate([tree.value[:, 0] for tree in trees]),
    }


def predict_forest_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    """Descend all trees for all rows together, one level per iteration."""
    features = query.features
    split_features = model["feature"]
    tree_count = len(model["roots"])
    nodes = np.tile(model["roots"], len(features))  # the current node of each (row, tree)
    active = np.flatnonzero(split_features[nodes] >= 0)
    while len(active):
        parents = nodes[active]
        split_values = features[active // tree_count, split_features[parents]]
        goes_right = split_values > model["threshold"][parents]
        nodes[active] = model["children"][parents, goes_right.astype(np.intp)]
        active = active[split_features[nodes[active]] >= 0]
    leaf_values = model["value"][nodes.reshape(len(features), -1)]
    return convert_votes_to_scores(leaf_values.mean(1)[None])


FOREST = ClassicalHead(
    ["100 trees"],
    fit_forest,
    predict_forest_scores,
    approximation=f"{MAX_SAMPLES_PER_TREE} sampled rows a tree",
    max_exact_rows=MAX_SAMPLES_PER_TREE,
)
