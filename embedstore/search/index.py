"""The search index of a feature set's voiceprints, and its cache in the store."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash
from scipy.sparse import csr_array

from embedstore.embedding.arrays import normalize_l2
from embedstore.errors import StoreError
from embedstore.progress import track_progress
from embedstore.search import voiceprint
from embedstore.search.knn import KnnIndex, KnnResult, merge_knn_results, write_pq_codes
from embedstore.search.voiceprint import VoiceprintTransform
from embedstore.store import leases, storage
from embedstore.store.features import Features

# A larger index is reused after additions, while they are at most this fraction of its rows.
_MAX_ALWAYS_REBUILT_ROWS = 3000
_MAX_ADDED_FRACTION = 0.1
_BLOCK_ROWS = 32_768

_TRANSFORM_FILENAME = "transform.npz"
_ROW_HASHES_FILENAME = "marks.npy"
_VECTORS_FILENAME = "vectors"
_CODES_FILENAME = "codes.npy"


@dataclass(frozen=True)
class _Shard:
    """The voiceprints of some of the snapshot's rows."""

    transform: VoiceprintTransform
    knn_index: KnnIndex
    rows: np.ndarray  # the snapshot's row for each vector


class VoiceprintIndex:
    """The voiceprints of a snapshot's segments and speakers. It contains no labels.

    It searches `base`, which is usually cached, together with the rows added since it was built.
    """

    def __init__(self, features: Features, segments: pd.DataFrame, base: _Shard) -> None:
        self.transform = base.transform
        self.speaker_indices, speaker_names = segments["speaker"].factorize()  # -1 if unknown
        self.speaker_names = pd.Index(speaker_names)

        added_rows = np.flatnonzero(np.bincount(base.rows, minlength=len(segments)) == 0)
        self._base = base
        self._added = _build_shard_in_memory(features, base.transform, added_rows)
        # A slot is a position in the concatenation of the two shards.
        self._rows_by_slot = np.concatenate([base.rows, added_rows])
        self._slots_by_row = np.argsort(self._rows_by_slot, kind="stable")
        self._are_slots_rows = np.array_equal(self._rows_by_slot, np.arange(len(segments)))

        self._rows_in_speaker_order = np.argsort(self.speaker_indices, kind="stable")
        self._speaker_offsets = np.searchsorted(
            self.speaker_indices[self._rows_in_speaker_order], np.arange(len(speaker_names) + 1)
        )
        self.speaker_centroids = KnnIndex(self._compute_speaker_centroids())

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the voiceprints of the snapshot's `rows`."""
        slots = self._slots_by_row[rows]
        base_count = len(self._base.rows)
        is_in_base = slots < base_count
        vectors = np.empty((len(rows), self.transform.output_dim), np.float32)
        vectors[is_in_base] = self._base.knn_index.vectors[slots[is_in_base]]
        vectors[~is_in_base] = self._added.knn_index.vectors[slots[~is_in_base] - base_count]
        return vectors

    def get_speaker_rows(self, speaker_index: int) -> np.ndarray:
        start, end = self._speaker_offsets[speaker_index : speaker_index + 2]
        return self._rows_in_speaker_order[start:end]

    def find_nearest_segments(
        self, query: np.ndarray, k: int, allowed_mask: np.ndarray
    ) -> KnnResult:
        """Return the `k` rows of the snapshot within `allowed_mask` that are nearest to `query`."""
        slot_mask = allowed_mask if self._are_slots_rows else allowed_mask[self._rows_by_slot]
        shard_masks = np.split(slot_mask, [len(self._base.rows)])
        results = []
        for shard, mask in zip((self._base, self._added), shard_masks, strict=True):
            if len(shard.rows):
                indices, scores = shard.knn_index.find_nearest(query, k, mask)
                results.append(KnnResult(shard.rows[indices], scores))
        return merge_knn_results(results, k)

    def _compute_speaker_centroids(self) -> np.ndarray:
        # Row 0 accumulates the segments without a speaker.
        sums = np.zeros((len(self.speaker_names) + 1, self.transform.output_dim), np.float32)
        for shard in (self._base, self._added):
            count = len(shard.rows)
            coordinates = (self.speaker_indices[shard.rows] + 1, np.arange(count))
            membership = csr_array((np.ones(count, np.float32), coordinates), (len(sums), count))
            sums += membership @ shard.knn_index.vectors
        return normalize_l2(sums[1:])


def load_or_build_index(
    store_path: Path, features: Features, segments: pd.DataFrame, layer: int | None
) -> VoiceprintIndex:
    """Return the index of `segments`, rebuilding its cache in the store if that is stale."""
    if segments.empty:
        raise StoreError("The store has no segments.")
    features.require_array("pooled")
    cache_name = f"{features.spec.id}-{'voice' if layer is None else layer}"
    cache_directory = store_path / "cache/search" / cache_name
    row_hashes = _hash_rows(segments)
    base = _load_cached_shard(cache_directory, row_hashes)
    if base is None:
        rows = np.arange(len(segments))
        speakers, _ = segments["speaker"].factorize()
        transform = voiceprint.fit_voiceprint_transform(features, rows, speakers, layer, len(rows))
        try:
            with leases.hold_writer_lease(store_path, "similar"):
                base = _publish_shard(cache_directory, features, transform, row_hashes)
        except OSError:  # the store is not writable
            base = _build_shard_in_memory(features, transform, rows)
    return VoiceprintIndex(features, segments, base)


def _hash_rows(segments: pd.DataFrame) -> np.ndarray:
    """Return a uint64 for each row, from all that its voiceprint or the transform depends on."""
    texts = (segments["id"] + segments["key"] + segments["speaker"].fillna("")).tolist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))


def _build_shard_in_memory(
    features: Features, transform: VoiceprintTransform, rows: np.ndarray
) -> _Shard:
    return _Shard(transform, KnnIndex(transform.compute_voiceprints(features, rows)), rows)


def _load_cached_shard(cache_directory: Path, row_hashes: np.ndarray) -> _Shard | None:
    try:
        published_paths = storage.list_published(cache_directory).present
    except PermissionError:  # the cache belongs to another user
        return None
    for path in published_paths:
        with suppress(OSError):  # another process may be replacing it
            if not storage.is_intact(path):
                continue
            rows = _match_cached_rows(np.load(path / _ROW_HASHES_FILENAME), row_hashes)
            if rows is not None:
                return _load_shard(path, rows)
    return None


def _match_cached_rows(cached_hashes: np.ndarray, row_hashes: np.ndarray) -> np.ndarray | None:
    """Return the snapshot's row for each of `cached_hashes`, or None if the cache is stale."""
    cached_count = len(cached_hashes)
    if np.array_equal(cached_hashes, row_hashes):
        return np.arange(cached_count)
    has_many_additions = len(row_hashes) > cached_count * (1 + _MAX_ADDED_FRACTION)
    if cached_count <= _MAX_ALWAYS_REBUILT_ROWS or has_many_additions:
        return None
    rows = pd.Index(row_hashes).get_indexer(cached_hashes)
    return None if (rows < 0).any() else rows


def _load_shard(directory: Path, rows: np.ndarray) -> _Shard:
    with np.load(directory / _TRANSFORM_FILENAME) as arrays:
        transform = VoiceprintTransform(**arrays)
    vectors = _map_vectors(directory, transform.output_dim)
    return _Shard(transform, KnnIndex(vectors, directory / _CODES_FILENAME), rows)


def _publish_shard(
    cache_directory: Path,
    features: Features,
    transform: VoiceprintTransform,
    row_hashes: np.ndarray,
) -> _Shard:
    """Index all rows, and replace the contents of `cache_directory` with the result."""
    rows = np.arange(len(row_hashes))
    with storage.reserve_temp_path(cache_directory) as temp_directory:
        temp_directory.mkdir()
        np.savez(temp_directory / _TRANSFORM_FILENAME, **asdict(transform))
        np.save(temp_directory / _ROW_HASHES_FILENAME, row_hashes)
        with (
            (temp_directory / _VECTORS_FILENAME).open("wb") as file,
            track_progress("Indexing", len(rows), "segments") as advance,
        ):
            for start in range(0, len(rows), _BLOCK_ROWS):
                block = rows[start : start + _BLOCK_ROWS]
                file.write(transform.compute_voiceprints(features, block).data)
                advance(len(block))
        vectors = _map_vectors(temp_directory, transform.output_dim)
        write_pq_codes(vectors, temp_directory / _CODES_FILENAME)
        # Load before publishing, after which another process may delete it.
        shard = _load_shard(temp_directory, rows)
        stale_files = storage.list_published(cache_directory)
        storage.publish_file(temp_directory, storage.generate_token(), ".index")
    for path in (*stale_files.present, *stale_files.lost):
        storage.delete_published(path)
    return shard


def _map_vectors(directory: Path, dim: int) -> np.ndarray:
    return np.asarray(np.memmap(directory / _VECTORS_FILENAME, np.float32, "r")).reshape(-1, dim)
