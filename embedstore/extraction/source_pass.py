"""One pass over a source: list its segments, plan the catalog changes, encode what is missing."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.extraction import missing_features, planning, segment_table, source_segments
from embedstore.extraction.catalog_writer import CatalogWriter
from embedstore.extraction.early_start import EarlyStart
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import ExtractSummary
from embedstore.extraction.step_records import record_extraction
from embedstore.extraction.text_features import TextTarget, build_text_targets, encode_missing_texts
from embedstore.message_log import MessageLog
from embedstore.store import layout, leases, missing_codes
from embedstore.store.feature_sets import read_specs
from embedstore.tables import ResolvedSource


def extract_source(
    source: ResolvedSource,
    store: Path,
    options: ExtractOptions,
    notes: MessageLog,
    *,
    targets: Sequence[FeatureSetTarget] | None = None,
    stable_signatures: Mapping[str, str] | None = None,
) -> ExtractSummary:
    """Bring `store` up to date with `source`.

    A caller that makes several passes provides `targets`, so that the encoders load once. With
    `stable_signatures`, only the files at those paths and with those stat signatures are read.
    """
    reads_text = any(spec.is_text for spec in read_specs(store))
    labeled_source = source_segments.read_labeled_source(
        source, options, notes, reads_text=reads_text
    )
    targets = targets or options.build_targets(store, notes)
    text_targets = build_text_targets(store, options.text_model_names, options.device)
    layout.create_store(store)
    for target in targets:
        target.save_weight_fingerprints()
    with leases.hold_writer_lease(store, "extract"):
        return _update_store(
            labeled_source, store, options, notes, targets, text_targets, stable_signatures
        )


def _update_store(
    labeled_source: source_segments.LabeledSource,
    store: Path,
    options: ExtractOptions,
    notes: MessageLog,
    targets: Sequence[FeatureSetTarget],
    text_targets: Sequence[TextTarget],
    stable_signatures: Mapping[str, str] | None,
) -> ExtractSummary:
    measures_timing = _needs_timing(store, targets)
    early_start = EarlyStart(labeled_source, store, targets, options, measures_timing)
    listed = source_segments.list_segments(
        labeled_source,
        store,
        options,
        notes,
        measures_timing=measures_timing,
        stable_signatures=stable_signatures,
        while_hashing=early_start.run_while_hashing,
    )
    plan = planning.plan_catalog_changes(listed, options, notes)
    missing_codes.save_missing_codes(store, labeled_source.missing_codes, plan.labeled_rows, notes)
    origins = [target.checkpoint.origin for target in targets]
    origins += [target.spec.origin for target in text_targets]
    record_extraction(store, listed, options, origins, plan.diff)
    catalog_writer = CatalogWriter(store, listed, plan)
    encoded = missing_features.encode_missing(
        store, listed, targets, catalog_writer, options, notes, early_start.result
    )
    if not options.same_speakers:
        planning.validate_concurrent_sources(store, listed, plan, catalog_writer.delta_paths)

    segments = listed.segments
    failure_reasons = segments.rows["key"].map(encoded.errors_by_key).where(listed.shard_mask)
    stored_mask = listed.shard_mask & failure_reasons.isna().to_numpy()
    missing_features.store_missing_conditions(
        store, segments, stored_mask, encoded.conditions_by_key, options.format
    )
    copy_count = missing_features.encode_missing_augmentations(
        store, segments, stored_mask, targets, options, notes
    )

    stale_indices = set(np.flatnonzero(catalog_writer.pending_mask & ~plan.diff.is_new).tolist())
    failures = segment_table.summarize_failures(segments.rows, failure_reasons, stale_indices)
    segment_count = int(stored_mask.sum())
    summary: ExtractSummary = {
        "corpus": labeled_source.corpus,
        "source": plan.record["name"],
        "store": str(store),
        "encoded": encoded.encoded_count,
        "encoded_seconds": encoded.sample_count / SAMPLE_RATE,
        "encoding_seconds": encoded.elapsed_seconds,
        "waiting_seconds": encoded.wait_seconds,
        "copies": copy_count,
        "segments": segment_count,
        "reused": segment_count - encoded.encoded_count,
        "audio_seconds": float(segments.expected_sample_counts[stored_mask].sum() / SAMPLE_RATE),
        "skipped": source_segments.serialize_skipped([*listed.skipped, *failures]),
    }
    if text_targets:
        text_rows = segments.rows[stored_mask]
        summary["text"] = encode_missing_texts(
            store, text_rows, text_targets, options.format, notes
        )
    return summary


def _needs_timing(store: Path, targets: Sequence[FeatureSetTarget]) -> bool:
    """Return whether a target, or a feature set in `store`, reads the `timing` column."""
    has_timed_target = any(target.architecture.HAS_TIMING_COLUMNS for target in targets)
    return has_timed_target or any(spec.extra.get("timed") for spec in read_specs(store))
