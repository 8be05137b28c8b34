"""The third stage of extraction: compute the vectors and conditions that are not yet stored."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import sum_lengths
from embedstore.audio.segment_loading import decode_segments
from embedstore.audio.spans import parse_spans
from embedstore.extraction import disk_space, named_features
from embedstore.extraction.catalog_writer import CatalogWriter
from embedstore.extraction.feature_set_target import (
    FeatureSetTarget,
    TargetCoverage,
    compute_missing_mask,
)
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.part_buffer import CommitCallback, PipelineSink
from embedstore.extraction.pipeline import PipelineResult, run_pipeline
from embedstore.extraction.segment_table import SegmentTable
from embedstore.extraction.source_segments import SourceSegments
from embedstore.message_log import MessageLog
from embedstore.option_names import format_option
from embedstore.progress import track_progress
from embedstore.segmentation.chunk_loading import (
    ChunkSettings,
    SegmentFiles,
    SegmentHeader,
    load_chunks,
)
from embedstore.segmentation.speech_regions import SpeechFractionEstimator
from embedstore.store import conditions, layout
from embedstore.store.feature_sets import list_training_augmentations, read_specs
from embedstore.store.parts import detect_latest_format
from embedstore.text import is_in

# `speech` is suggested below this fraction of speech, if the sample is longer than the minimum.
_MIN_SPEECH_FRACTION = 0.6
_MIN_ANALYZED_SAMPLES = 20 * SAMPLE_RATE


def encode_missing(
    store: Path,
    listed: SourceSegments,
    targets: Sequence[FeatureSetTarget],
    catalog_writer: CatalogWriter,
    options: ExtractOptions,
    notes: MessageLog,
    result: PipelineResult,
) -> PipelineResult:
    """Encode the segments that any target is missing, and commit the catalog rows of all.

    Returns `result`, which has the work done on the source so far, with this work added.
    """
    if not targets:
        _commit_valid_rows(store, listed, catalog_writer, result)
        return result
    shard_keys = listed.segments.rows["key"][listed.shard_mask]
    named_features.report_remeasurement(store, shard_keys, targets, notes)
    coverages = _commit_stored_rows(listed.segments.rows["key"], targets, catalog_writer)
    encode_mask = compute_missing_mask(coverages) & listed.shard_mask
    encoded_count = result.encoded_count + encode_mask.sum()
    if encode_mask.any():
        on_commit = catalog_writer.commit_encoded_rows
        result.merge_result(
            _encode_rows(store, listed.segments, encode_mask, coverages, options, on_commit)
        )
    if not options.speech:
        _warn_low_speech_fraction(result.speech_sample, notes)
    if 2 * encoded_count > listed.shard_mask.sum():  # the sample represents the source
        catalog_writer.set_speech_fraction(result.speech_sample.speech_fraction)
    catalog_writer.finalize_source()
    named_features.report_missing_values(store, shard_keys, targets, notes)
    return result


def encode_missing_augmentations(
    store: Path,
    segments: SegmentTable,
    mask: np.ndarray,
    targets: Sequence[FeatureSetTarget],
    options: ExtractOptions,
    notes: MessageLog,
) -> int:
    """Encode the missing augmented copies of the segments in `mask`, and return their count."""
    copy_count = options.augment
    has_copies = layout.read_format_version(store) != layout.BASE_FORMAT_VERSION
    if not targets or (copy_count is None and not has_copies):
        return 0
    keys = segments.rows["key"]
    _select_feature_sets(targets, keys)  # the copies take the precision of the selected sets
    if copy_count is None:
        # As many as any set has, so that a comparison of encoders is not confounded by the count.
        specs = read_specs(store)
        stored_counts = [len(list_training_augmentations(store, spec)) for spec in specs]
        copy_count = max(stored_counts, default=0)
    encoded_count = 0
    for copy_number in range(1, copy_count + 1):
        copy_targets = [target.with_augmentation(str(copy_number)) for target in targets]
        coverages = _select_feature_sets(copy_targets, keys)
        encode_mask = compute_missing_mask(coverages) & mask
        if encode_mask.any():
            result = _encode_rows(store, segments, encode_mask, coverages, options)
            encoded_count += result.encoded_count
            for reason in set(result.errors_by_key.values()):
                notes.warn(f"Some augmented copies could not be encoded: {reason}.")
    return encoded_count


def store_missing_conditions(
    store: Path,
    segments: SegmentTable,
    mask: np.ndarray,
    measured_conditions: Mapping[str, np.ndarray],
    format: str | None,
) -> None:
    """Store the recording conditions of the segments in `mask` that have none.

    A segment whose key is not in `measured_conditions` was encoded earlier, and is decoded again.
    """
    keys = segments.rows["key"]
    missing_mask = mask & conditions.find_unmeasured_segments(store, keys)
    missing_keys = keys[missing_mask].tolist()
    conditions_by_key = {
        key: measured_conditions[key] for key in missing_keys if key in measured_conditions
    }
    is_measured = is_in(keys, pd.Series(list(conditions_by_key), dtype="str"))
    locations = segments.get_segment_locations(missing_mask & ~is_measured)
    if locations:
        title = "Measuring the recording conditions"
        with track_progress(title, len(locations), "segments") as advance:
            decoded_segments = decode_segments(locations, store)
            for key, values in conditions.measure_segment_conditions(decoded_segments):
                conditions_by_key[key] = values
                advance(1)
    if conditions_by_key:
        conditions.write_conditions(store, conditions_by_key, format or detect_latest_format(store))


def _select_feature_sets(
    targets: Sequence[FeatureSetTarget], keys: pd.Series
) -> list[TargetCoverage]:
    return [target.select_feature_set(keys) for target in targets]


def _commit_stored_rows(
    keys: pd.Series, targets: Sequence[FeatureSetTarget], catalog_writer: CatalogWriter
) -> list[TargetCoverage]:
    """Commit the rows that need no encoding, and return each target's coverage after that."""
    coverages = _select_feature_sets(targets, keys)
    is_stored = ~compute_missing_mask(coverages)
    reuses_vectors = (catalog_writer.pending_mask & is_stored).any()
    catalog_writer.write_ready_rows(is_stored, coverages[0].stored_sample_counts)
    if not reuses_vectors:
        return coverages

    # `compact` may have dropped those vectors just before the new rows referred to them.
    coverages = _select_feature_sets(targets, keys)
    stored_by_other_writer = catalog_writer.pending_mask & ~compute_missing_mask(coverages)
    if stored_by_other_writer.any():
        sample_counts = coverages[0].stored_sample_counts[stored_by_other_writer]
        catalog_writer.commit_encoded_rows(
            dict(zip(keys[stored_by_other_writer], sample_counts, strict=True))
        )
    return coverages


def _commit_valid_rows(
    store: Path, listed: SourceSegments, catalog_writer: CatalogWriter, result: PipelineResult
) -> None:
    """Without an audio model, decode only the new rows, to exclude what an encoder would skip."""
    segments = listed.segments
    locations = segments.get_segment_locations(catalog_writer.pending_mask & listed.shard_mask)
    catalog_writer.write_ready_rows(~catalog_writer.pending_mask, segments.expected_sample_counts)
    locations_by_key = {location.key: location for location in locations}
    sample_counts = {}
    with track_progress("Checking the audio", len(locations), "segments") as advance:
        for header in load_chunks(SegmentFiles(locations, store), ChunkSettings([]), 0):
            assert isinstance(header, SegmentHeader)  # there are no chunks without a request
            if header.error:
                result.errors_by_key[header.key] = header.error
            elif header.conditions is not None:
                result.conditions_by_key[header.key] = header.conditions
                spans = parse_spans(locations_by_key[header.key].spans)
                intervals = ((start, min(end or header.end, header.end)) for start, end in spans)
                sample_counts[header.key] = sum_lengths(intervals)
            advance(1)
    if sample_counts:
        catalog_writer.commit_encoded_rows(sample_counts)
    catalog_writer.finalize_source()


def _encode_rows(
    store: Path,
    segments: SegmentTable,
    mask: np.ndarray,
    coverages: Sequence[TargetCoverage],
    options: ExtractOptions,
    on_commit: CommitCallback | None = None,
) -> PipelineResult:
    """Encode the segments in `mask`, in this process or on Dask workers."""
    locations = segments.get_segment_locations(mask)
    row_indices = np.array([location.row_index for location in locations], int)
    scratch_bytes = disk_space.estimate_scratch_bytes(segments.fingerprints[row_indices])
    disk_space.check_disk_space(
        store, segments.expected_sample_counts, row_indices, coverages, scratch_bytes
    )
    sink = PipelineSink(store, options.format or detect_latest_format(store), on_commit)
    if options.scheduler or options.device == "cuda:all":
        from embedstore.extraction.distributed import encode_distributed

        return encode_distributed(locations, coverages, options.scheduler, options.device, sink)
    total_seconds = sum(location.sample_count for location in locations) / SAMPLE_RATE
    files = SegmentFiles(locations, store)
    return run_pipeline(files, total_seconds, coverages, options.device, sink)


def _warn_low_speech_fraction(speech_sample: SpeechFractionEstimator, notes: MessageLog) -> None:
    fraction = speech_sample.speech_fraction or 0
    if speech_sample.analyzed_samples > _MIN_ANALYZED_SAMPLES and fraction < _MIN_SPEECH_FRACTION:
        notes.warn(
            f"In a sample of this audio, about {1 - fraction:.0%} is silence or other sound, "
            f"which is encoded too. To keep only the speech, pass {format_option('speech', True)}."
        )
