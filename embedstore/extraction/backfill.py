"""Encode segments that a store already lists, from its copy of their audio or from their files."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.extraction.disk_space import check_disk_space
from embedstore.extraction.feature_set_target import FeatureSetTarget, compute_missing_mask
from embedstore.extraction.part_buffer import PipelineSink
from embedstore.extraction.pipeline import run_pipeline
from embedstore.store import segment_audio
from embedstore.store.parts import detect_latest_format
from embedstore.store.reader import Store


def fill_missing_features(
    store: Store,
    keys: Sequence[str] | pd.Series,
    target: FeatureSetTarget,
    device: str,
    format: str | None = None,
) -> int:
    """Encode the `keys` that are missing an array of `target`, and return their count.

    Raises SourceError if the audio of one no longer exists or has changed.
    """
    unique_keys = pd.Series(keys, dtype="str").drop_duplicates()
    coverages = [target.select_feature_set(unique_keys)]
    missing_indices = np.flatnonzero(compute_missing_mask(coverages))
    if not len(missing_indices):
        return 0
    durations = store.segments.drop_duplicates("key").set_index("key")["duration"]
    sample_counts = np.zeros(len(unique_keys), np.int64)
    sample_counts[missing_indices] = durations[unique_keys.iloc[missing_indices]] * SAMPLE_RATE
    check_disk_space(store.path, sample_counts, missing_indices, coverages)

    decoded_segments = segment_audio.iter_segment_audio(store, unique_keys, missing_indices)
    total_seconds = sample_counts.sum() / SAMPLE_RATE
    sink = PipelineSink(store.path, format or detect_latest_format(store.path))
    result = run_pipeline(decoded_segments, total_seconds, coverages, device, sink)
    store.refresh_features()
    if result.errors_by_key:
        key, reason = next(iter(result.errors_by_key.items()))
        raise segment_audio.make_unusable_audio_error(store, key, reason)
    return result.encoded_count
