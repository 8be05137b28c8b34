"""Ridge, LDA and logistic regression, as scikit-learn defines them, from one Gram matrix.

Penalties are scaled by the feature count, so the same grid suits one layer or many.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import log_softmax

from embedstore.heads.models.base import (
    ClassicalHead,
    HeadTrainingData,
    ModelArrays,
    QueryBatch,
    compute_regularized_cholesky,
    solve_regularized_system,
)

RIDGE_ALPHA_GRID = (1.0, 0.1, 10.0, 100.0)
LDA_SHRINKAGE_GRID = (0.5, 0.1, 0.9)
LOGISTIC_C_GRID = (10.0, 0.3)
_LBFGS_OPTIONS = {"maxiter": 300, "ftol": 1e-7, "gtol": 1e-4}

# Maps (rows, outputs) scores to each row's loss and its gradient with respect to the scores.
LossFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class LinearParameters(NamedTuple):
    weight: np.ndarray  # (features, outputs)
    bias: np.ndarray  # (outputs,)


def fit_ridge(data: HeadTrainingData) -> ModelArrays:
    targets = 2 * data.target_matrix - 1 if data.class_count else data.target_matrix
    bias = np.average(targets, 0, data.sample_weights)
    rhs = data.reduced_features.T @ ((targets - bias) * data.sample_weights[:, None])
    solutions = []
    for alpha in RIDGE_ALPHA_GRID:
        weight = solve_regularized_system(data.gram_matrix, alpha * data.feature_count, rhs)
        solutions.append(LinearParameters(weight, bias))
    return _pack_solutions(data, solutions)


def fit_lda(data: HeadTrainingData) -> ModelArrays:
    membership = data.target_matrix * data.sample_weights[:, None]
    class_weights = membership.sum(0, dtype=float)
    total_weight = class_weights.sum()
    class_means = (data.reduced_features.T @ membership) / class_weights
    between_scatter = (class_means * class_weights) @ class_means.T
    within_covariance = (data.gram_matrix - between_scatter) / total_weight
    mean_variance = max(np.trace(within_covariance) / data.feature_count, 1e-4)
    solutions = []
    for shrinkage in LDA_SHRINKAGE_GRID:
        ridge = mean_variance * shrinkage / (1 - shrinkage)
        weight = solve_regularized_system(within_covariance, ridge, class_means) / (1 - shrinkage)
        bias = np.log(class_weights / total_weight) - (class_means * weight).sum(0) / 2
        solutions.append(LinearParameters(weight, bias))
    return _pack_solutions(data, solutions)


def fit_logistic(data: HeadTrainingData) -> ModelArrays:
    is_binary = data.class_count == 2
    compute_loss = _compute_binary_log_loss if is_binary else _compute_multinomial_log_loss
    solutions = []
    for c in LOGISTIC_C_GRID:
        weight, bias = fit_linear_lbfgs(
            data.reduced_features,
            data.sample_weights,
            data.gram_matrix,
            partial(compute_loss, data),
            output_count=1 if is_binary else data.class_count,
            penalty=data.feature_count / c,
            curvature=0.1,
        )
        if is_binary:  # split the single logit into one per class
            halves = np.array([-0.5, 0.5])
            weight = weight * halves
            bias = bias * halves
        solutions.append(LinearParameters(weight, bias))
    return _pack_solutions(data, solutions)


def _compute_binary_log_loss(
    data: HeadTrainingData, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    margins = logits[:, 0] * (2 * data.y - 1)
    probabilities = (1 + np.tanh(logits / 2)) / 2
    return np.logaddexp(0, -margins), probabilities - data.target_matrix[:, 1:]


def _compute_multinomial_log_loss(
    data: HeadTrainingData, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    log_probabilities = log_softmax(logits, axis=1)
    losses = -log_probabilities[np.arange(len(logits)), data.y]
    return losses, np.exp(log_probabilities) - data.target_matrix


def fit_linear_lbfgs(
    features: np.ndarray,
    sample_weights: np.ndarray,
    gram_matrix: np.ndarray,
    compute_loss: LossFunction,
    *,
    output_count: int,
    penalty: float,
    curvature: float,
) -> LinearParameters:
    """Minimize the weighted loss plus `penalty / 2` times the squared coefficients, by L-BFGS.

    `curvature` is the loss's typical second derivative. The problem is preconditioned with the
    Hessian that it implies, so the search takes few iterations.
    """
    factor = compute_regularized_cholesky(gram_matrix * curvature, penalty).astype(np.float32)
    bias_scale = (curvature * len(features)) ** -0.5

    def unpack_parameters(point: np.ndarray) -> LinearParameters:
        point = point.reshape(-1, output_count).astype(np.float32)
        weight = solve_triangular(factor, point[1:], trans="T", lower=True, check_finite=False)
        return LinearParameters(weight, point[0] * bias_scale)

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weight, bias = unpack_parameters(point)
        losses, score_gradient = compute_loss((features @ weight + bias).astype(float))
        score_gradient = (score_gradient * sample_weights[:, None]).astype(np.float32)
        weight_gradient = (score_gradient.T @ features).T + np.float32(penalty) * weight
        weight_gradient = solve_triangular(factor, weight_gradient, lower=True, check_finite=False)
        bias_gradient = score_gradient.sum(0) * bias_scale
        objective = losses @ sample_weights + penalty / 2 * np.square(weight, dtype=float).sum()
        return objective, np.vstack([bias_gradient, weight_gradient]).ravel().astype(float)

    initial_point = np.zeros((features.shape[1] + 1) * output_count)
    optimum = minimize(
        compute_objective, initial_point, jac=True, method="L-BFGS-B", options=_LBFGS_OPTIONS
    )
    return unpack_parameters(optimum.x)


def _pack_solutions(data: HeadTrainingData, solutions: Sequence[LinearParameters]) -> ModelArrays:
    """Concatenate the settings' weights, so that one matmul scores all of them."""
    return {
        "weight": data.expand_coefficients(np.hstack([solution.weight for solution in solutions])),
        "bias": np.array([solution.bias for solution in solutions], np.float32),
    }


def predict_linear_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    bias = model["bias"]  # (settings, outputs)
    flat_scores = query.features @ model["weight"]
    return (flat_scores.reshape(len(flat_scores), *bias.shape) + bias).transpose(1, 0, 2)


RIDGE = ClassicalHead(
    [f"alpha={alpha:g}d" for alpha in RIDGE_ALPHA_GRID],
    fit_ridge,
    predict_linear_scores,
    uses_gram_matrix=True,
)
LDA = ClassicalHead(
    [f"shrinkage={shrinkage}" for shrinkage in LDA_SHRINKAGE_GRID],
    fit_lda,
    predict_linear_scores,
    supports_regression=False,
    uses_gram_matrix=True,
)
LOGISTIC = ClassicalHead(
    [f"C={c:g}/d" for c in LOGISTIC_C_GRID],
    fit_logistic,
    predict_linear_scores,
    supports_regression=False,
    uses_gram_matrix=True,
)
