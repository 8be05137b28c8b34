"""Match segments whose audio has gone, by their stored vectors.

Nothing can confirm such a match, so the test is strict: equal durations, and vectors that are far
closer than a segment's nearest other one usually is. It misses trimmed and band-limited copies.
"""

import hashlib

import numpy as np
import pandas as pd

from embedstore.audio.acoustic_fingerprints import CODE_BYTES
from embedstore.search.copies.cache import CopyCache
from embedstore.search.copies.hamming import find_similar_codes
from embedstore.store.features import Features
from embedstore.store.reader import Store

_MAX_DURATION_DIFFERENCE = 0.2  # in seconds; a codec pads the audio
_MAX_DISTANCE_RATIO = 0.3  # of a copy's distance to the typical nearest-neighbour distance
_EXPECTED_FALSE_PAIRS = 0.01
_MIN_CONTINUOUS_COLUMNS = 3  # with fewer, rows of a table can be equal by chance
_MAX_CODE_DISTANCE = 32
_MAX_SAMPLE_ROWS = 1000
_NEIGHBOUR_RANK = 4  # not the nearest, which is a copy if a whole corpus was added twice
_BLOCK_ROWS = 8192


def match_vectors(store: Store, segment_mask: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    """Return (pairs, 2): positions in `segment_mask`, at least one of them in `query_mask`."""
    # Two people can say the same words, so text vectors are no evidence.
    specs = [spec for spec in store.specs if not (spec.is_text or spec.is_outdated)]
    if not (specs and query_mask.any()):
        return np.empty((0, 2), np.int64)
    segments = store.segments
    features = max(
        map(store.get_features_by_spec, specs),
        key=lambda features: (features.covered()[segment_mask].sum(), features.dim),
    )
    rows = np.flatnonzero(segment_mask & features.covered() & segments["speaker"].notna())
    inputs = segments[["key", "speaker"]].assign(is_query=query_mask).iloc[rows]
    row_hashes = pd.util.hash_pandas_object(inputs).to_numpy()
    digest = hashlib.sha256(features.spec.id.encode() + row_hashes.tobytes()).hexdigest()
    cache = CopyCache(store.path, "vectors")
    cached = cache.read_arrays(["digest", "pairs"])
    if cached and cached["digest"] == digest:
        return cached["pairs"]
    pairs = rows[_find_close_rows(features, segments.iloc[rows], query_mask[rows])]
    cache.write_arrays({"digest": np.array(digest), "pairs": pairs})
    return pairs


def _find_close_rows(
    features: Features, segments: pd.DataFrame, query_mask: np.ndarray
) -> np.ndarray:
    """Return (pairs, 2): indices into `segments`, whose index has their positions in the store."""
    no_pairs = np.empty((0, 2), np.int64)
    rows = segments.index.to_numpy()
    speakers, _ = segments["speaker"].factorize()
    rng = np.random.default_rng(0)
    layer = features.layers // 2  # codecs change the first layers most
    distinct_rows = segments.index[~segments["key"].duplicated()].to_numpy()
    sample = features.pooled(layer, "mean", rng.permutation(distinct_rows)[:_MAX_SAMPLE_ROWS])
    sample_table = pd.DataFrame(sample, dtype=float)
    mean = sample_table.mean().to_numpy()
    scale = sample_table.std().where(lambda deviations: deviations > 0).to_numpy()

    def read_vectors(positions: np.ndarray) -> np.ndarray:
        vectors = (features.pooled(layer, "mean", positions) - mean) / scale
        return np.nan_to_num(vectors.astype(np.float32), False, 0, 0, 0)

    is_continuous = sample_table.nunique() > sample_table.drop_duplicates().shape[0] / 2
    if len(sample) <= _NEIGHBOUR_RANK or is_continuous.sum() < _MIN_CONTINUOUS_COLUMNS:
        return no_pairs
    max_distance = _estimate_max_distance(np.nan_to_num((sample - mean) / scale), len(rows))

    hyperplanes = rng.standard_normal((features.dim, 8 * CODE_BYTES), np.float32)
    codes = np.empty((len(rows), CODE_BYTES), np.uint8)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        codes[block] = np.packbits(read_vectors(rows[block]) @ hyperplanes > 0, axis=1)
    first, second, _ = find_similar_codes(codes, speakers, query_mask, _MAX_CODE_DISTANCE)
    durations = segments["duration"].to_numpy()
    is_equally_long = np.abs(durations[first] - durations[second]) <= _MAX_DURATION_DIFFERENCE
    candidates = np.column_stack([first, second])[is_equally_long]
    close_pairs = [no_pairs]
    for start in range(0, len(candidates), _BLOCK_ROWS):
        pairs = candidates[start : start + _BLOCK_ROWS]
        vectors = read_vectors(rows[pairs.ravel()])
        distances = np.linalg.norm(vectors[::2] - vectors[1::2], axis=1)
        close_pairs.append(pairs[(distances <= max_distance) & vectors[::2].any(1)])
    return np.concatenate(close_pairs)


def _estimate_max_distance(sample: np.ndarray, row_count: int) -> float:
    """Return the distance within which `row_count` vectors like `sample` have no pair by chance.

    The number of pairs within a distance r grows as r ** dimension, where the intrinsic dimension
    is estimated from the distances to two ranks of neighbour.
    """
    squared_norms = np.square(sample).sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * sample @ sample.T
    distances = np.sqrt(np.sort(squared_distances.clip(1e-12), axis=1))
    near_distances = distances[:, _NEIGHBOUR_RANK]
    far_rank = min(4 * _NEIGHBOUR_RANK, len(sample) - 1)
    growth = np.median(np.log(distances[:, far_rank] / near_distances))
    inverse_dimension = growth / max(np.log(far_rank / _NEIGHBOUR_RANK), 1e-9)
    near_pair_count = _NEIGHBOUR_RANK * row_count**2 / (2 * len(sample))
    # The density is far from uniform, which the exponent's factor of 2 allows for.
    ratio = (_EXPECTED_FALSE_PAIRS / near_pair_count) ** (2 * inverse_dimension)
    return float(np.median(near_distances) * min(ratio, _MAX_DISTANCE_RATIO))
