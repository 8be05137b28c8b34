"""Read segments' arrays from the parts that contain them, verified against their checksums."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np

from embedstore.embedding.arrays import POOLING_STATISTICS, merge_chunk_statistics
from embedstore.errors import StoreError
from embedstore.store.coverage import ArrayLookup, CoverageIndex, compute_offsets
from embedstore.store.parts import FeaturePart, make_corrupt_part_error
from embedstore.store.region import read_into


class PartMerged(Exception):
    """A part was merged into another after the coverage index was read."""


class SegmentArrayReader:
    """Reads one variable-length array. Offsets are precomputed, so a read takes microseconds."""

    def __init__(self, coverage: CoverageIndex, lookup: ArrayLookup, array_name: str) -> None:
        self._parts = coverage.parts
        self._array_name = array_name
        self._verified_part_indices: set[int] = set()
        regions = [
            part.get_region(array_name) if array_name in part.array_names else None
            for part in self._parts
        ]
        self._file_paths = [str(region.path) if region else "" for region in regions]
        region_offsets = np.array([region.offset if region else 0 for region in regions])
        first_region = next(filter(None, regions))
        self._row_shape = first_region.shape[1:]
        self._dtype = first_region.dtype
        row_bytes = first_region.nbytes // first_region.shape[0]

        is_audio = array_name == "audio"
        row_offsets = coverage.sample_offsets if is_audio else coverage.frame_offsets
        row_counts = coverage.sample_counts if is_audio else coverage.frame_counts
        entries = lookup.entries
        part_indices = coverage.part_indices[entries]
        # Indexing a memoryview returns a Python number several times faster than an array does.
        self.complete_mask = lookup.complete_mask.data
        self._entry_offsets = lookup.entry_offsets.data
        self._chunk_counts = lookup.chunk_counts.data
        self._part_indices = part_indices.data
        self._byte_offsets = (region_offsets[part_indices] + row_offsets[entries] * row_bytes).data
        self._row_counts = row_counts[entries].data

    def read_segment(self, position: int, chunk_index: int | None) -> np.ndarray:
        """Read one chunk of the segment at `position`, or with None all chunks concatenated."""
        chunk_count = self._chunk_counts[position]
        if chunk_index is None and chunk_count > 1:
            chunks = [self.read_segment(position, index) for index in range(chunk_count)]
            return np.concatenate(chunks)
        if chunk_index and not 0 < chunk_index < chunk_count:
            raise IndexError(
                f"The segment has {chunk_count} chunks, so none has index {chunk_index}."
            )
        entry = self._entry_offsets[position] + (chunk_index or 0)
        part_index = self._part_indices[entry]
        if part_index not in self._verified_part_indices:
            self._verify_part(part_index)
        array = np.empty((self._row_counts[entry], *self._row_shape), self._dtype)
        try:
            return read_into(array, self._file_paths[part_index], self._byte_offsets[entry])
        except (OSError, EOFError) as error:
            raise _make_read_error(self._parts[part_index], error) from error

    def verify_segments(self, positions: np.ndarray) -> None:
        """Verify now what reading the first chunk of each segment at `positions` would verify."""
        entries = np.asarray(self._entry_offsets)[positions]
        for part_index in np.unique(np.asarray(self._part_indices)[entries]).tolist():
            self._verify_part(part_index)

    def _verify_part(self, part_index: int) -> None:
        part = self._parts[part_index]
        with _translate_read_errors(part):
            part.verify_plane(*part.locate_plane(self._array_name))
        self._verified_part_indices.add(part_index)


def read_pooled(
    coverage: CoverageIndex,
    lookup: ArrayLookup,
    positions: np.ndarray,
    layer: int,
    statistic: str,
    dim: int,
) -> np.ndarray:
    """Return float32 (positions, dim): one statistic of each segment, merged over its chunks."""
    gather_vectors = partial(_gather_vectors, coverage, layer, dim)
    entry_offsets = lookup.entry_offsets[positions]
    chunk_counts = lookup.chunk_counts[positions]
    vectors = gather_vectors(lookup.entries[entry_offsets], statistic)

    multi_chunk_rows = np.flatnonzero(chunk_counts > 1)
    if len(multi_chunk_rows):
        chunk_counts = chunk_counts[multi_chunk_rows]
        group_starts = compute_offsets(chunk_counts)
        shifts = np.repeat(entry_offsets[multi_chunk_rows] - group_starts, chunk_counts)
        entries = lookup.entries[shifts + np.arange(chunk_counts.sum())]
        vectors[multi_chunk_rows] = merge_chunk_statistics(
            partial(gather_vectors, entries),
            coverage.frame_counts[entries],
            group_starts,
            statistic,
        )
    return vectors


def _gather_vectors(
    coverage: CoverageIndex, layer: int, dim: int, entries: np.ndarray, statistic: str
) -> np.ndarray:
    """Return float32 (entries, dim), with one read for each part."""
    vectors = np.empty((len(entries), dim), np.float32)
    order = np.argsort(entries, kind="stable")
    part_indices = coverage.part_indices[entries[order]]
    row_indices = coverage.row_indices[entries[order]]
    part_bounds = [0, *(np.flatnonzero(np.diff(part_indices)) + 1).tolist(), len(order)]
    # Within a run, consecutive rows of a part go to consecutive rows of the output.
    is_run_start = (np.diff(row_indices) != 1) | (np.diff(order) != 1)
    run_ids = np.concatenate([[0], np.cumsum(is_run_start)])
    statistic_index = POOLING_STATISTICS.index(statistic)

    for start, stop in pairwise(part_bounds):
        part = coverage.parts[part_indices[start]]
        rows = row_indices[start:stop]
        region = part.regions["pooled"].get_subarray(layer, statistic_index)
        with _translate_read_errors(part):
            if run_ids[start] == run_ids[stop - 1]:
                block = vectors[order[start] : order[start] + len(rows)]
                region.read_rows(rows[0], out=block)
            else:
                block = region.read_rows(rows[0], rows[-1] + 1)
                vectors[order[start:stop]] = block[rows - rows[0]]
            whole_plane = block if len(block) == region.shape[0] else None
            part.verify_plane("pooled", (layer, statistic_index), whole_plane)
    return vectors


@contextmanager
def _translate_read_errors(part: FeaturePart) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, StoreError) as error:
        raise _make_read_error(part, error) from None


def _make_read_error(part: FeaturePart, error: Exception) -> Exception:
    if not part.path.exists():
        return PartMerged()
    return error if isinstance(error, StoreError) else make_corrupt_part_error(part.path, error)
