"""The interface of a classical head, and the computations that heads share on a training set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

ModelArrays = dict[str, Any]  # a fitted model as plain arrays, so that it is saved without pickle

MAX_REFERENCE_ROWS = 6000  # above this, kernel methods and k-NN use a sample of the rows
_BLOCK_ROWS = 4096
_RANK_TOLERANCE = 1e-5  # of the largest squared row norm; above the rounding error of float32
_MAX_FLOAT32_CONDITION_NUMBER = 1e5
_VOTE_SMOOTHING = 0.02  # keeps the logarithm finite for a class without votes


class QueryBatch:
    """Standardized rows to score. Heads with the same reference rows share one distance matrix."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features
        self._distance_cache: dict[int, np.ndarray] = {}

    def get_squared_distances(self, reference: np.ndarray) -> np.ndarray:
        """Return the (rows, reference rows) squared Euclidean distances to `reference`."""
        key = id(reference)
        if key not in self._distance_cache:
            self._distance_cache[key] = compute_squared_distances(self.features, reference)
        return self._distance_cache[key]


class _RowSpace(NamedTuple):
    """An orthonormal basis of a feature matrix's rows, from a pivoted Cholesky factorization."""

    coordinates: np.ndarray  # (rows, rank)
    pivots: np.ndarray  # (rank,) independent rows, whose coordinates are a lower triangular matrix


class HeadTrainingData:
    """One standardized training set, which caches the intermediate results that heads share.

    `y` indexes the classes that occur in it. For regression, `class_count` is 0 and `y` is
    standardized too. `sample_weights` has mean 1. `compute_gram`, if given, is a faster way to
    get `gram_matrix`, for a training set with at least as many rows as features.
    """

    def __init__(
        self,
        features: np.ndarray,
        y: np.ndarray,
        sample_weights: np.ndarray,
        class_count: int,
        seed: int,
        compute_gram: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self.features = features
        self.feature_count = features.shape[1]
        self.y = y
        self.sample_weights = sample_weights.astype(np.float32)
        self.class_count = class_count
        self.seed = seed
        self._compute_gram = compute_gram

    @cached_property
    def target_matrix(self) -> np.ndarray:
        """One-hot (rows, classes), or (rows, 1) for regression."""
        if self.class_count:
            return np.eye(self.class_count, dtype=np.float32)[self.y]
        return self.y[:, None].astype(np.float32)

    @cached_property
    def _row_space(self) -> _RowSpace | None:
        """With fewer rows than features, every regularized linear solution is in the row space."""
        if len(self.features) >= self.feature_count:
            return None
        kernel = self.features @ self.features.T
        tolerance = _RANK_TOLERANCE * kernel.diagonal().max()
        factor, order, rank, _ = scipy.linalg.lapack.spstrf(kernel.T, tolerance, lower=True)
        if not rank:
            return None
        order -= 1  # LAPACK counts from 1
        return _RowSpace(np.tril(factor[:, :rank])[np.argsort(order)], order[:rank])

    @cached_property
    def reduced_features(self) -> np.ndarray:
        """`features` in a basis of their row space, if that has fewer dimensions."""
        if self._row_space is None:
            return self.features
        return self._row_space.coordinates

    def expand_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert coefficients of `reduced_features` to coefficients of `features`."""
        coefficients = coefficients.astype(np.float32)
        if self._row_space is None:
            return coefficients
        coordinates, pivots = self._row_space
        row_weights = np.zeros((len(self.features), coefficients.shape[1]), np.float32)
        row_weights[pivots] = scipy.linalg.solve_triangular(
            coordinates[pivots], coefficients, trans="T", lower=True, check_finite=False
        )
        return (row_weights.T @ self.features).T

    @cached_property
    def gram_matrix(self) -> np.ndarray:
        """The weighted Gram matrix of `reduced_features`."""
        if self._compute_gram:
            return self._compute_gram()
        return compute_weighted_gram(self.reduced_features, self.sample_weights)

    @cached_property
    def reference_indices(self) -> np.ndarray:
        """All rows, or a sample of about `MAX_REFERENCE_ROWS` that includes every class."""
        row_count = len(self.features)
        if row_count <= MAX_REFERENCE_ROWS:
            return np.arange(row_count)
        rng = np.random.default_rng(self.seed)
        sampled_rows = rng.choice(row_count, MAX_REFERENCE_ROWS, replace=False)
        if not self.class_count:
            return sampled_rows
        _, first_row_of_each_class = np.unique(self.y, return_index=True)
        return np.union1d(sampled_rows, first_row_of_each_class)

    @cached_property
    def reference_features(self) -> np.ndarray:
        # The same object where possible, because QueryBatch caches distances by identity.
        if len(self.reference_indices) == len(self.features):
            return self.features
        return self.features[self.reference_indices]


@dataclass(frozen=True)
class ClassicalHead:
    """A head that is fitted without torch, for all of its hyperparameter settings at once.

    `predict_scores` returns (settings, rows, outputs). In classification the highest score is the
    prediction, and the softmax of the scores should approximate the class probabilities.
    """

    setting_names: Sequence[str]
    fit: Callable[[HeadTrainingData], ModelArrays]
    predict_scores: Callable[[Mapping[str, Any], QueryBatch], np.ndarray]
    supports_regression: bool = True
    uses_gram_matrix: bool = False  # then overlapping training sets share its computation
    approximation: str | None = None  # describes the method used above `max_exact_rows`
    max_exact_rows: int = MAX_REFERENCE_ROWS


def standardize_features(
    x: np.ndarray, rows: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, ModelArrays]:
    """Return `x[rows]` with weighted mean 0 and variance 1, and the scaler's arrays.

    NaN is imputed with the mean, and a constant feature becomes 0.
    """
    features = x[rows]
    fractions = (sample_weights / sample_weights.sum()).astype(np.float32)
    mean = fractions @ features
    if np.isnan(mean).any():
        is_observed = ~np.isnan(features)
        mean = fractions @ np.nan_to_num(features) / np.maximum(fractions @ is_observed, 1e-12)
        features = np.where(is_observed, features, mean)
    features -= mean
    # A second pass recovers the rounding error of a large mean in float32.
    residual_mean = fractions @ features
    mean += residual_mean
    features -= residual_mean
    std = np.sqrt(np.einsum("i,ij,ij->j", fractions, features, features))
    scale = 1 / np.where(std > 1e-6 * (1 + abs(mean)), std, np.inf)
    features *= scale
    return features, {"mean": mean, "scale": scale}


def iter_query_batches(
    x: np.ndarray, rows: np.ndarray, scaler: Mapping[str, Any]
) -> Iterator[QueryBatch]:
    """Yield `x[rows]` in batches, standardized with `scaler` and with NaN imputed."""
    for batch_rows in np.array_split(rows, 1 + len(rows) // _BLOCK_ROWS):
        features = x[batch_rows]
        features -= scaler["mean"]
        features *= scaler["scale"]
        yield QueryBatch(np.nan_to_num(features) if np.isnan(features.sum()) else features)


def convert_votes_to_scores(mean_votes: np.ndarray) -> np.ndarray:
    """Convert (..., classes) vote fractions to logits. Regression outputs are returned as is."""
    return np.log(mean_votes + _VOTE_SMOOTHING) if mean_votes.shape[-1] > 1 else mean_votes


def compute_weighted_gram(features: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Return `features.T @ diag(sample_weights) @ features`, accumulated in float64."""
    gram = np.zeros((features.shape[1], features.shape[1]))
    for start in range(0, len(features), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = features[rows] * np.sqrt(sample_weights[rows, None])
        gram += block.T @ block
    return gram


def compute_regularized_cholesky(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """Return the lower Cholesky factor of `matrix + ridge * I`, for a semidefinite `matrix`.

    The factor is float32, which halves the time, if a bound on the condition number allows it.
    """
    is_well_conditioned = np.trace(matrix) < _MAX_FLOAT32_CONDITION_NUMBER * ridge
    regularized = matrix.astype(np.float32 if is_well_conditioned else float, order="C")
    regularized.flat[:: len(matrix) + 1] += ridge
    return scipy.linalg.cholesky(regularized.T, lower=True, overwrite_a=True, check_finite=False)


def solve_regularized_system(matrix: np.ndarray, ridge: float, rhs: np.ndarray) -> np.ndarray:
    """Solve `(matrix + ridge * I) @ x = rhs` for `x`."""
    factor = compute_regularized_cholesky(matrix, ridge)
    return scipy.linalg.cho_solve((factor, True), rhs.astype(factor.dtype), check_finite=False)


def compute_squared_distances(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (queries, reference) matrix of squared Euclidean distances between rows."""
    distances = queries @ reference.T
    distances *= -2
    distances += np.einsum("ij,ij->i", queries, queries)[:, None]
    distances += np.einsum("ij,ij->i", reference, reference)
    return distances
