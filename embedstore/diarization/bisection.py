"""Split a recording's windows into two groups, and measure the distance between two groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from embedstore.diarization.speaker_embedding import compute_centroid
from embedstore.embedding.arrays import normalize_l2

_MIN_GROUP_WINDOWS = 5
_NEIGHBOUR_FRACTIONS = (0.2, 0.04)  # the sparser graph finds a speaker who says little
_TWO_MEANS_ITERATIONS = 3


class Split(NamedTuple):
    groups: tuple[np.ndarray, np.ndarray]  # window indices
    distance: float


class WindowSimilarities:
    """The cosine similarities of all pairs of `windows`, given as (start, end) with `embeddings`.

    Distances are in units of `speaker_distance`.
    """

    def __init__(
        self, windows: np.ndarray, embeddings: np.ndarray, speaker_distance: float
    ) -> None:
        self._speaker_distance = speaker_distance
        starts, ends = windows.T
        self._embeddings = embeddings
        self._cosines = embeddings @ embeddings.T
        # Overlapping windows are similar regardless of the speaker, so they are never compared.
        self._is_disjoint = (starts[:, None] >= ends) | (ends[:, None] <= starts)

    def compute_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the cosine distance between the means of two groups of window indices.

        The mean cosine between the groups is divided by those within them, which removes the bias
        of a small or noisy group. The result is 0 if a group has too few windows to estimate that.
        """
        means = []
        for rows, columns in ((first, second), (first, first), (second, second)):
            block = np.ix_(rows, columns)
            cosines = self._cosines[block][self._is_disjoint[block]]
            if not len(cosines):
                return 0.0
            means.append(cosines.mean())
        between, within_first, within_second = means
        if min(within_first, within_second) <= 0:
            return 0.0
        return float(1 - between / np.sqrt(within_first * within_second)) / self._speaker_distance

    def split_windows(
        self, indices: np.ndarray, min_group_fraction: float, seed: np.ndarray | None = None
    ) -> Split | None:
        """Return the best split of `indices`, or None if each leaves a group too small.

        The best split has balanced, distant groups that also differ in their similarity to `seed`,
        an embedding, if there is one.
        """
        min_group_size = max(_MIN_GROUP_WINDOWS, min_group_fraction * len(indices))
        if len(indices) < 2 * min_group_size:
            return None
        best_split = None
        best_score = 0.0
        for mask in self._iter_candidate_masks(indices, seed):
            groups = (indices[mask], indices[~mask])
            if min(map(len, groups)) < min_group_size:
                continue
            distance = self.compute_distance(*groups)
            score = mask.std() * distance
            if seed is not None:
                score *= np.ptp(
                    [compute_centroid(self._embeddings[group]) @ seed for group in groups]
                )
            if score > best_score:
                best_split = Split(groups, distance)
                best_score = score
        return best_split

    def _iter_candidate_masks(
        self, indices: np.ndarray, seed: np.ndarray | None
    ) -> Iterator[np.ndarray]:
        """Yield splits by spectral clustering, and by two-means from `seed` or the main axis."""
        embeddings = self._embeddings[indices]
        centered = normalize_l2(embeddings - embeddings.mean(0))
        is_disjoint = self._is_disjoint[np.ix_(indices, indices)]
        affinities = np.where(is_disjoint, centered @ centered.T, -2)
        for neighbour_fraction in _NEIGHBOUR_FRACTIONS:
            neighbour_count = max(3, int(neighbour_fraction * len(indices)))
            edge_weights = _build_knn_graph(affinities, neighbour_count)
            yield _apply_otsu_threshold(_compute_fiedler_vector(edge_weights))
        direction = _compute_principal_axis(centered) if seed is None else seed
        mask = _apply_otsu_threshold(embeddings @ direction)
        for _ in range(_TWO_MEANS_ITERATIONS):
            if mask.all() or not mask.any():
                return
            first, second = (compute_centroid(embeddings[side]) for side in (mask, ~mask))
            mask = embeddings @ (first - second) > 0
        yield mask


def _compute_principal_axis(rows: np.ndarray) -> np.ndarray:
    _, eigenvectors = eigh(rows.T @ rows, subset_by_index=[rows.shape[1] - 1] * 2)
    return eigenvectors[:, 0]


def _build_knn_graph(affinities: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return symmetric edge weights, with a small constant that keeps the graph connected."""
    is_neighbour = affinities >= np.sort(affinities)[:, -neighbour_count, None]
    return is_neighbour + is_neighbour.T.astype(np.float32) + 0.1 / len(affinities)


def _compute_fiedler_vector(edge_weights: np.ndarray) -> np.ndarray:
    scale = edge_weights.sum(1) ** -0.5
    normalized_weights = edge_weights * scale * scale[:, None]
    _, eigenvectors = eigh(normalized_weights, subset_by_index=[len(edge_weights) - 2] * 2)
    return eigenvectors[:, 0] * scale


def _apply_otsu_threshold(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` above the threshold with the most between-class variance."""
    sorted_values = np.sort(values)
    lower_counts = np.arange(1, len(values))
    lower_sums = np.cumsum(sorted_values - sorted_values.mean())[:-1]
    between_variances = lower_sums**2 / (lower_counts * (len(values) - lower_counts))
    return values > sorted_values[between_variances.argmax()]
