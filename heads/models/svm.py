"""An RBF support vector machine: scikit-learn's solver on a kernel precomputed with BLAS."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from embedstore.heads.models.base import (
    MAX_REFERENCE_ROWS,
    ClassicalHead,
    HeadTrainingData,
    ModelArrays,
    QueryBatch,
    compute_squared_distances,
    compute_weighted_gram,
)
from embedstore.heads.models.linear import fit_linear_lbfgs

C_GRID = (1.0, 10.0)
LANDMARK_COUNT = 1500
_NYSTROM_BLOCK_ROWS = 2000


class _Subproblem(NamedTuple):
    """One pair of classes, with `y` true for the second; or all rows, for regression."""

    rows: np.ndarray
    y: np.ndarray


def compute_rbf_kernel(squared_distances: np.ndarray, feature_count: int) -> np.ndarray:
    """Use gamma = 1 / `feature_count`, which is scikit-learn's "scale" on standardized features."""
    exponents = squared_distances * np.float32(-1 / feature_count)
    return np.exp(exponents, out=exponents)


def fit_svm(data: HeadTrainingData) -> ModelArrays:
    """Fit a decision function for each value of C and each pair of classes (one-vs-one)."""
    if len(data.features) <= MAX_REFERENCE_ROWS:
        return _fit_exact_svm(data)
    return _fit_nystrom_svm(data)


def _list_subproblems(data: HeadTrainingData) -> list[_Subproblem]:
    if not data.class_count:
        return [_Subproblem(np.arange(len(data.y)), data.y)]
    subproblems = []
    for first_class, second_class in combinations(range(data.class_count), 2):
        rows = np.flatnonzero((data.y == first_class) | (data.y == second_class))
        subproblems.append(_Subproblem(rows, data.y[rows] == second_class))
    return subproblems


def _allocate_model(reference: np.ndarray, class_count: int, subproblem_count: int) -> ModelArrays:
    return {
        "reference": reference,
        "dual": np.zeros((len(C_GRID), len(reference), subproblem_count), np.float32),
        "bias": np.zeros((len(C_GRID), subproblem_count), np.float32),
        "classes": np.array(class_count),
    }


def _compute_kernel_matrix(features: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return compute_rbf_kernel(compute_squared_distances(features, reference), features.shape[1])


def _fit_exact_svm(data: HeadTrainingData) -> ModelArrays:
    from sklearn import config_context
    from sklearn.svm import SVC, SVR

    solver_class = SVC if data.class_count else SVR
    kernel = _compute_kernel_matrix(data.features, data.features)
    subproblems = _list_subproblems(data)
    model = _allocate_model(data.features, data.class_count, len(subproblems))
    for problem_index, (rows, y) in enumerate(subproblems):
        subkernel = (kernel if len(rows) == len(kernel) else kernel[rows][:, rows]).astype(float)
        for setting_index, c in enumerate(C_GRID):
            solver = solver_class(C=c, kernel="precomputed")
            with config_context(assume_finite=True):
                solver.fit(subkernel, y, sample_weight=data.sample_weights[rows])
            support_rows = rows[solver.support_]
            model["dual"][setting_index, support_rows, problem_index] = solver.dual_coef_[0]
            model["bias"][setting_index, problem_index] = solver.intercept_[0]
    return model


def _fit_nystrom_svm(data: HeadTrainingData) -> ModelArrays:
    """Fit linear models on Nystrom features, in time that is linear in the row count."""
    rng = np.random.default_rng(data.seed)
    landmarks = data.features[rng.choice(len(data.features), LANDMARK_COUNT, replace=False)]
    embedded, whitening = _compute_nystrom_features(data.features, landmarks)
    mean = embedded.mean(0)
    embedded -= mean
    subproblems = _list_subproblems(data)
    model = _allocate_model(landmarks, data.class_count, len(subproblems))
    for problem_index, (rows, y) in enumerate(subproblems):
        features = embedded if len(rows) == len(embedded) else embedded[rows]
        sample_weights = data.sample_weights[rows]
        gram_matrix = compute_weighted_gram(features, sample_weights)
        if data.class_count:
            compute_loss = partial(_compute_squared_hinge_loss, (2.0 * y - 1)[:, None])
        else:
            compute_loss = partial(_compute_squared_loss, y[:, None])
        for setting_index, c in enumerate(C_GRID):
            weight, bias = fit_linear_lbfgs(
                features,
                sample_weights,
                gram_matrix,
                compute_loss,
                output_count=1,
                penalty=1 / c,
                curvature=1.0,
            )
            model["dual"][setting_index, :, problem_index] = whitening @ weight[:, 0]
            model["bias"][setting_index, problem_index] = bias[0] - mean @ weight[:, 0]
    return model


def _compute_nystrom_features(
    features: np.ndarray, landmarks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, rank) Nystrom features, and the (landmarks, rank) whitening matrix."""
    eigenvalues, eigenvectors = scipy.linalg.eigh(_compute_kernel_matrix(landmarks, landmarks))
    is_nonzero = eigenvalues > 1e-6 * eigenvalues[-1]
    whitening = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    embedded = np.empty((len(features), whitening.shape[1]), np.float32)
    for rows in np.array_split(np.arange(len(features)), len(features) // _NYSTROM_BLOCK_ROWS):
        embedded[rows] = _compute_kernel_matrix(features[rows], landmarks) @ whitening
    return embedded, whitening


def _compute_squared_hinge_loss(
    signs: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    violates_margin = scores * signs < 1
    residuals = (scores - signs) * violates_margin
    return residuals[:, 0] ** 2, 2 * residuals


def _compute_squared_loss(targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    residuals = scores - targets
    return residuals[:, 0] ** 2, 2 * residuals


def predict_svm_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    """Score each class by its smallest pairwise margin, so a class that wins every pair is top."""
    distances = query.get_squared_distances(model["reference"])
    kernel = compute_rbf_kernel(distances, query.features.shape[1])
    margins = kernel @ model["dual"] + model["bias"][:, None]
    class_count = int(model["classes"])
    if not class_count:
        return margins
    scores = np.full((*margins.shape[:2], class_count), np.inf, np.float32)
    for pair_index, (first, second) in enumerate(combinations(range(class_count), 2)):
        scores[..., first] = np.minimum(scores[..., first], -margins[..., pair_index])
        scores[..., second] = np.minimum(scores[..., second], margins[..., pair_index])
    return scores


SVM = ClassicalHead(
    [f"C={c:g}" for c in C_GRID],
    fit_svm,
    predict_svm_scores,
    approximation=f"Nystrom approximation, {LANDMARK_COUNT} landmarks",
)
