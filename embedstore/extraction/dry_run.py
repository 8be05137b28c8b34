"""Estimate a source's segments, labels and disk usage, without writing or loading a model."""

from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.listing import SourceListing
from embedstore.embedding.arrays import estimate_array_bytes, list_array_names, resolve_last_layer
from embedstore.encoders.checkpoint import find_architecture
from embedstore.extraction import cutting, segment_table, source_segments, speaker_identity
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import DryRunSummary
from embedstore.extraction.vad import SpeechDetector
from embedstore.message_log import MessageLog
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.store.catalog import Catalog
from embedstore.store.missing_codes import MissingCodes
from embedstore.store.results import SegmentsSummary
from embedstore.store.segments import infer_column_type
from embedstore.store.summary import summarize_segments
from embedstore.tables import ResolvedSource


def estimate_extraction(
    source: ResolvedSource, store: Path | None, options: ExtractOptions, notes: MessageLog
) -> DryRunSummary:
    """Cut `source` by the lengths in its headers. Only `speech` makes it decode audio.

    `store` is read only for the conflicts of age and sex that were confirmed before.
    """
    labeled_source = source_segments.read_labeled_source(source, options, notes)
    settings = source_segments.build_cut_settings(labeled_source, options)
    lengths = cutting.probe_recording_lengths(labeled_source.rows, options.track)
    detector = SpeechDetector(lengths, options.track)
    trimmed = cutting.trim_listing(labeled_source.rows, detector, settings, notes)
    windowed = segment_table.apply_windows(trimmed.rows, lengths)

    sample_counts = windowed.expected_sample_counts
    shard_mask = segment_table.compute_shard_mask(sample_counts, options.parsed_shard)
    sample_counts = sample_counts[shard_mask]
    rows = windowed.rows[shard_mask]
    label_cells = labeled_source.get_label_cells(rows.index)
    listed_rows = rows.reset_index(drop=True)
    rows = source_segments.overlay_label_cells(listed_rows, label_cells)
    if speaker_identity.list_demographic_columns(rows):
        store = store if store and (store / STORE_MARKER_FILENAME).exists() else None
        speaker_identity.validate_speaker_identity(
            Catalog(store).get_rows() if store else rows[:0],
            speaker_identity.append_replaced_values(rows, listed_rows),
            MissingCodes(store, labeled_source.missing_codes, rows),
            str(labeled_source.label_location),
            notes,
            same_speakers=options.same_speakers,
        )
    rows = MissingCodes(None, labeled_source.missing_codes, rows).mask_missing_values(rows)
    skipped = [*labeled_source.skipped, *trimmed.skipped, *windowed.skipped]
    return {
        "corpus": labeled_source.corpus,
        **_summarize_rows(rows, sample_counts, labeled_source.listing),
        "disk_bytes": _estimate_disk_bytes(sample_counts, options),
        "encoded": 0,
        "reused": 0,
        "skipped": source_segments.serialize_skipped(skipped),
    }


def _summarize_rows(
    rows: pd.DataFrame, sample_counts: np.ndarray, listing: SourceListing
) -> SegmentsSummary:
    columns = {
        "speaker": rows["speaker"].mask(rows["speaker"] == ""),
        "duration": sample_counts / SAMPLE_RATE,
    }
    for column in rows:
        if column.startswith(LABEL_PREFIX) and (rows[column] != "").any():
            label = column.removeprefix(LABEL_PREFIX)
            columns[label] = infer_column_type(rows[column], listing.ordinal_classes.get(label))
    return summarize_segments(pd.DataFrame(columns))


def _estimate_disk_bytes(sample_counts: np.ndarray, options: ExtractOptions) -> int:
    total_bytes = 0
    for model in options.model_names:
        architecture = find_architecture(model)
        last_layer = resolve_last_layer(architecture, options.last_layer, model)
        architecture = architecture.with_last_layer(last_layer)
        keep_audio = options.keep_audio and model == options.model_names[0]
        for array in list_array_names(architecture, options.frames, model, keep_audio):
            augmented_count = (options.augment or 0) if array == "pooled" else 0
            array_bytes = estimate_array_bytes(
                architecture, array, sample_counts, options.context_samples
            )
            total_bytes += array_bytes * (1 + augmented_count)
    return total_bytes
