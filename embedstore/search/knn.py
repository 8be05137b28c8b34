"""k-nearest-neighbour search by inner product: exact on small matrices, approximate on large."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

# On macOS, faiss and torch each bundle an OpenMP runtime, and the second to initialize aborts.
_HAS_FAISS = sys.platform != "darwin"
if _HAS_FAISS:
    import faiss

MAX_EXACT_SEARCH_ELEMENTS = 20_000_000  # about 5 ms to scan
_MIN_CANDIDATE_COUNT = 1500  # retrieved by their codes, and then reranked exactly
_MAX_POSTFILTERED_ROWS = 1000  # with more rows excluded, they are filtered before the search
_TRAINING_ROWS = 20_000
_BLOCK_ROWS = 65_536


class KnnResult(NamedTuple):
    """Rows and their inner products with a query, highest first."""

    rows: np.ndarray
    scores: np.ndarray


def merge_knn_results(results: Sequence[KnnResult], k: int) -> KnnResult:
    """Return the `k` highest-scoring rows of all `results`."""
    rows = np.concatenate([result.rows for result in results])
    scores = np.concatenate([result.scores for result in results])
    best = np.argsort(-scores, kind="stable")[:k]
    return KnnResult(rows[best], scores[best])


def write_pq_codes(vectors: np.ndarray, path: Path) -> None:
    """Write product quantization codes of two bits per column, if `vectors` is large enough.

    All codes are scanned. An inverted file would miss distant neighbours, and the clips of other
    speakers, which searches ask for, are distant.
    """
    dim = vectors.shape[1]
    if vectors.size <= MAX_EXACT_SEARCH_ELEMENTS or dim % 2 or not _HAS_FAISS:
        return
    pq_index = faiss.IndexPQFastScan(dim, dim // 2, 4, faiss.METRIC_L2)
    pq_index.pq.cp.min_points_per_centroid = 1
    training_rows = np.random.default_rng(0).permutation(len(vectors))[:_TRAINING_ROWS]
    previous_thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # training has thousands of small steps, each with a barrier
    try:
        pq_index.train(vectors[np.sort(training_rows)])
    finally:
        faiss.omp_set_num_threads(previous_thread_count)
    for start in range(0, len(vectors), _BLOCK_ROWS):
        pq_index.add(vectors[start : start + _BLOCK_ROWS])
    np.save(path, faiss.serialize_index(pq_index))


class KnnIndex:
    """Searches unit-length `vectors`, with the codes at `codes_path` if that file exists."""

    def __init__(self, vectors: np.ndarray, codes_path: Path | None = None) -> None:
        self.vectors = vectors
        self._pq_index = None
        if _HAS_FAISS and codes_path and codes_path.exists():
            self._pq_index = faiss.deserialize_index(np.load(codes_path))

    def find_nearest(self, query: np.ndarray, k: int, allowed_mask: np.ndarray) -> KnnResult:
        """Return the `k` rows within `allowed_mask` that are nearest to the vector `query`."""
        query = np.ascontiguousarray(query[None], np.float32)
        allowed_count = int(np.count_nonzero(allowed_mask))
        candidate_rows = self._retrieve_candidates(query, k, allowed_mask, allowed_count)
        if candidate_rows is not None:
            return self._search_rows(query, k, candidate_rows)
        excluded_count = len(allowed_mask) - allowed_count
        if excluded_count > _MAX_POSTFILTERED_ROWS:
            return self._search_rows(query, k, np.flatnonzero(allowed_mask))
        rows, scores = _search_exactly(query, self.vectors, min(k, allowed_count) + excluded_count)
        is_allowed = allowed_mask[rows]
        return KnnResult(rows[is_allowed][:k], scores[is_allowed][:k])

    def _retrieve_candidates(
        self, query: np.ndarray, k: int, allowed_mask: np.ndarray, allowed_count: int
    ) -> np.ndarray | None:
        """Return sorted candidate rows from the codes, or None if an exact search is cheaper."""
        if self._pq_index is None or allowed_count * query.size <= MAX_EXACT_SEARCH_ELEMENTS / 8:
            return None
        row_count = len(allowed_mask)
        target_count = max(_MIN_CANDIDATE_COUNT, 4 * k)
        requested_count = target_count
        while True:
            # Request extra rows in proportion to those that the mask will remove.
            requested_count = requested_count * row_count // allowed_count + 32
            if requested_count >= row_count // 4:
                return None
            _, (rows,) = self._pq_index.search(query, requested_count)
            rows = np.sort(rows[(rows >= 0) & allowed_mask[rows]])
            if len(rows) >= target_count // 2:
                return rows
            requested_count *= 4

    def _search_rows(self, query: np.ndarray, k: int, rows: np.ndarray) -> KnnResult:
        """Search only `rows`, copying one bounded block of their vectors at a time."""
        results = []
        for block in np.array_split(rows, 1 + len(rows) * query.size // MAX_EXACT_SEARCH_ELEMENTS):
            indices, scores = _search_exactly(query, self.vectors[block], min(k, len(block)))
            results.append(KnnResult(block[indices], scores))
        return merge_knn_results(results, k)


def _search_exactly(query: np.ndarray, vectors: np.ndarray, k: int) -> KnnResult:
    """`query` has shape (1, dim), and `k` is at most the number of `vectors`."""
    if not k:
        return KnnResult(np.empty(0, np.int64), np.empty(0, np.float32))
    if not _HAS_FAISS:
        scores = vectors @ query[0]
        rows = np.argpartition(-scores, k - 1)[:k]
        return merge_knn_results([KnnResult(rows, scores[rows])], k)
    scores, rows = faiss.knn(query, vectors, k, faiss.METRIC_INNER_PRODUCT)
    return KnnResult(rows[0], scores[0])
