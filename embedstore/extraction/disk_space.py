"""Check the free disk space before encoding starts."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from embedstore import parallel
from embedstore.audio.fingerprints import Fingerprint
from embedstore.embedding.arrays import estimate_array_bytes
from embedstore.errors import StoreError
from embedstore.extraction.feature_set_target import TargetCoverage
from embedstore.message_log import format_bytes
from embedstore.option_names import format_option

_BYTES_PER_SAMPLE = 4  # float32
_MAX_MERGE_BYTES = 2 << 30  # a merged part exists beside its inputs until it is published


def estimate_scratch_bytes(fingerprints: Iterable[Fingerprint]) -> int:
    """Return the maximum size of the decoded recordings that are prefetched to disk at once."""
    lengths = {fingerprint.digest: fingerprint.sample_count for fingerprint in fingerprints}
    prefetch_count = 2 * parallel.get_reader_thread_count() + 1
    return _BYTES_PER_SAMPLE * sum(sorted(lengths.values())[-prefetch_count:])


def check_disk_space(
    store: Path,
    sample_counts: np.ndarray,
    row_indices: np.ndarray,
    coverages: Sequence[TargetCoverage],
    scratch_bytes: int = 0,
) -> None:
    """Raise StoreError unless the missing arrays of the rows `row_indices` fit on the disk."""
    array_bytes = 0
    for coverage in coverages:
        target = coverage.target
        for array, missing_mask in coverage.missing_masks.items():
            missing_counts = sample_counts[row_indices[missing_mask[row_indices]]]
            array_bytes += estimate_array_bytes(
                target.architecture, array, missing_counts, target.context_samples
            )
    required_bytes = array_bytes + min(array_bytes, _MAX_MERGE_BYTES) + scratch_bytes
    free_bytes = shutil.disk_usage(store).free
    if required_bytes > free_bytes:
        raise StoreError(
            f"This needs about {format_bytes(required_bytes)} in {store}, and "
            f"{format_bytes(free_bytes)} is free. Free some disk space, or keep fewer layers with "
            f"{format_option('frames')}."
        )
