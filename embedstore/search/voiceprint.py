"""Voiceprints, the vectors that are searched: pooled layers, whitened for speaker identity."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg

from embedstore.embedding.arrays import EmbeddingReader, normalize_l2
from embedstore.errors import UsageError
from embedstore.parallel import limit_blas_threads
from embedstore.search.sampling import MAX_CLIPS_PER_SPEAKER, rank_within_speaker
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.features import Features
from embedstore.store.reader import Store

MAX_FIT_ROWS = 2400
REDUCED_DIM = 192  # of the voiceprints of a large store
_MAX_UNREDUCED_ELEMENTS = 20_000_000  # rows times columns; a larger store is reduced
_MAX_COMPONENT_COUNT = 400
_MAX_EFFECTIVE_SPEAKERS = 64
_BLOCK_ROWS = 4096


class _Attenuation(NamedTuple):
    """A principal component is attenuated from this multiple of a typical one's variance."""

    within_speaker: float
    between_speaker: float


_ENCODER_ATTENUATION = _Attenuation(0.05, 1.0)
# A speaker model has already suppressed most within-speaker variation, so more would add noise.
_SPEAKER_MODEL_ATTENUATION = _Attenuation(3.0, 10.0)


@dataclass(frozen=True)
class VoiceprintTransform:
    """An affine map of the concatenated mean-pooled `layers`. The fields are transform.npz's keys.

    With `z = (pooled - mean) * scale`, the output is `z - z @ left @ right`, a low-rank update of
    the identity. If `is_narrow`, it is the dimensionality reduction `z @ left`.
    """

    layers: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    left: np.ndarray
    right: np.ndarray
    is_narrow: np.ndarray

    @property
    def output_dim(self) -> int:
        return self.left.shape[1] if self.is_narrow else len(self.mean)

    def compute_voiceprints(self, reader: EmbeddingReader, rows: np.ndarray) -> np.ndarray:
        """Return unit-length float32 voiceprints of shape (rows, output_dim)."""
        voiceprints = np.empty((len(rows), self.output_dim), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            vectors = _read_layer_means(reader, rows[block], self.layers)
            vectors -= self.mean
            vectors *= self.scale
            projected = vectors @ self.left
            transformed = projected if self.is_narrow else vectors - projected @ self.right
            voiceprints[block] = normalize_l2(transformed)
        return voiceprints


def find_speaker_features(store: Store) -> Features | None:
    """Return the first feature set of a speaker model that covers all of `store`, if any."""
    for spec in store.specs:
        if spec.is_speaker_model and (features := store.features(spec.id)).covered().all():
            return features
    return None


def select_voiceprint_layers(spec: FeatureSetSpec, layer: int | None) -> list[int]:
    """Return `layer`, or by default the first quarter of the layers, where speakers differ most."""
    if spec.columns:
        raise UsageError(
            f"The features of {spec.name} do not identify speakers. Use an encoder's feature set."
        )
    if layer is not None:
        return [spec.resolve_layer(layer)]
    min_last_layer = 1 if spec.last_layer is None else 3
    last_layer = min(max(spec.layers // 4, min_last_layer), spec.layers - 1)
    return list(range(min(1, last_layer), last_layer + 1))


def fit_voiceprint_transform(
    features: Features,
    rows: np.ndarray,
    speakers: np.ndarray,
    layer: int | None,
    searched_row_count: int,
    between_speaker_threshold: float | None = None,
) -> VoiceprintTransform:
    """Fit a transform on `rows`, whose `speakers` are indices, or -1 if unknown.

    `searched_row_count` decides whether the dimension is reduced. With `layer`, the transform is
    the identity on that layer. `between_speaker_threshold` replaces that of `_Attenuation`.
    """
    layers = np.array(select_voiceprint_layers(features.spec, layer))
    if layer is not None:
        return _make_identity_transform(layers, features.dim)
    sample = _sample_fit_rows(speakers)
    speakers = speakers[sample]
    vectors = _read_layer_means(features, rows[sample], layers)
    mean, scale = _fit_standardization(vectors, len(layers))
    vectors = (vectors - mean) * scale
    is_speaker_model = features.spec.is_speaker_model
    attenuation = _SPEAKER_MODEL_ATTENUATION if is_speaker_model else _ENCODER_ATTENUATION
    between_speaker_threshold = between_speaker_threshold or attenuation.between_speaker
    within_left, within_right = _fit_within_speaker_whitening(
        vectors, speakers, attenuation.within_speaker
    )
    vectors = vectors - vectors @ within_left @ within_right

    # Attenuate the few components, such as pitch, that would dominate the speaker differences.
    dim = vectors.shape[1]
    is_reduced = searched_row_count * dim > _MAX_UNREDUCED_ELEMENTS and dim > REDUCED_DIM
    energies, components = _compute_principal_components(
        vectors, REDUCED_DIM if is_reduced else _MAX_COMPONENT_COUNT
    )
    speaker_count = min(len(np.unique(speakers)), _MAX_EFFECTIVE_SPEAKERS)
    gains = _compute_gains(energies, between_speaker_threshold * energies.sum() / speaker_count)

    # Compose the two stages.
    projection = components - within_left @ (within_right @ components)
    if is_reduced:
        # A random rotation balances the variance of the columns for product quantization.
        gaussian = np.random.default_rng(0).normal(size=(REDUCED_DIM, REDUCED_DIM))
        rotation, _ = np.linalg.qr(gaussian)
        left = (projection * gains) @ rotation[: len(gains)].astype(np.float32)
        right = within_right[:0]
    else:
        left = np.hstack([within_left, projection * (1 - gains)])
        right = np.vstack([within_right, components.T])
    return VoiceprintTransform(layers, mean, scale, left, right, np.array(is_reduced))


def fit_on_other_speakers(
    features: Features,
    rows: np.ndarray,
    speakers: np.ndarray,
    fit_mask: np.ndarray,
    layer: int | None,
) -> VoiceprintTransform:
    """Fit on `rows[fit_mask]`, or on all `rows` without speaker ids if that has under two."""
    if len(np.unique(speakers[fit_mask])) < 2:
        return fit_voiceprint_transform(features, rows, np.full(len(rows), -1), layer, len(rows))
    return fit_voiceprint_transform(features, rows[fit_mask], speakers[fit_mask], layer, len(rows))


def _make_identity_transform(layers: np.ndarray, dim: int) -> VoiceprintTransform:
    no_components = np.empty((dim, 0), np.float32)
    return VoiceprintTransform(
        layers=layers,
        mean=np.zeros(dim, np.float32),
        scale=np.ones(dim, np.float32),
        left=no_components,
        right=no_components.T,
        is_narrow=np.array(False),
    )


def _read_layer_means(reader: EmbeddingReader, rows: np.ndarray, layers: np.ndarray) -> np.ndarray:
    return np.hstack([reader.pooled(layer, "mean", rows) for layer in layers])


def _sample_fit_rows(speakers: np.ndarray) -> np.ndarray:
    """Return the indices of up to MAX_FIT_ROWS rows, with a few each from many speakers."""
    if len(speakers) <= MAX_FIT_ROWS:
        return np.arange(len(speakers))
    rng = np.random.default_rng(0)
    order = rng.permutation(len(speakers))
    rounds = rank_within_speaker(speakers[order]) // MAX_CLIPS_PER_SPEAKER
    speaker_priorities = rng.permutation(speakers.max() + 2)[speakers[order]]  # -1 is the last
    return np.sort(order[np.lexsort((speaker_priorities, rounds))[:MAX_FIT_ROWS]])


def _fit_standardization(vectors: np.ndarray, layer_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and scale of each column. A single row is not centered: it would vanish."""
    mean = vectors.mean(0) if len(vectors) > 1 else np.zeros_like(vectors[0])
    variances = vectors.var(0)
    # With few rows a column can be nearly constant by chance, so add part of its layer's variance.
    layer_variances = variances.reshape(layer_count, -1).mean(1)
    prior_variances = np.repeat(layer_variances, len(variances) // layer_count)
    return mean, (variances + prior_variances * (2 / len(vectors)) + 1e-12) ** -0.5


def _fit_within_speaker_whitening(
    vectors: np.ndarray, speakers: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (left, right) such that `x - x @ left @ right` attenuates within-speaker variation."""
    residuals = vectors - pd.DataFrame(vectors).groupby(speakers).transform("mean").to_numpy()
    energies, components = _compute_principal_components(
        residuals[speakers >= 0], _MAX_COMPONENT_COUNT
    )
    threshold_energy = threshold * energies.sum() / max(len(energies), 1)
    return components * (1 - _compute_gains(energies, threshold_energy)), components.T


def _compute_gains(energies: np.ndarray, threshold_energy: float) -> np.ndarray:
    """Return regularized whitening gains, which are near 1 well below `threshold_energy`."""
    return (1 + energies / threshold_energy) ** -0.5


def _compute_principal_components(
    vectors: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of squares along the leading components, and the components as columns."""
    row_count, dim = vectors.shape
    if not row_count or np.abs(vectors).max() < 1e-3:
        return np.empty(0, np.float32), np.empty((dim, 0), np.float32)
    is_wide = row_count < dim
    gram = vectors @ vectors.T if is_wide else vectors.T @ vectors
    with limit_blas_threads(1):  # BLAS threads spin-wait when another job shares the cores
        eigenvalues, eigenvectors = scipy.linalg.eigh(gram, driver="evd", check_finite=False)
    leading = np.flatnonzero(eigenvalues > 1e-5 * eigenvalues[-1])[-max_count:]
    energies = eigenvalues[leading]
    if is_wide:
        return energies, vectors.T @ (eigenvectors[:, leading] / np.sqrt(energies))
    return energies, eigenvectors[:, leading]
