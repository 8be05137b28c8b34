"""Summarise the contents of a store."""

import pandas as pd

from embedstore.paths import PathLike
from embedstore.store import layout, storage
from embedstore.store.feature_sets import FeatureSetSpec, list_training_augmentations
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.parts import get_part_format
from embedstore.store.reader import Store
from embedstore.store.results import (
    FeatureSetSummary,
    LabelSummary,
    SegmentsSummary,
    SourceSummary,
    StoreInfo,
)
from embedstore.store.segments import get_label_names

_MAX_LISTED_CLASSES = 12


def info(store: PathLike, *, missing: MissingCodesArgument = None) -> StoreInfo:
    """Count a store's segments, speakers and classes, and each feature set's coverage.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    missing : str, float or list of them, optional
        Codes that denote a missing label, for all labels (`-999`) or for one (`"phq9=99"`).
        `"none"` declares that suspected codes are real values.

    Returns
    -------
    StoreInfo
        The counts, and a summary of each label, source and feature set.

    Raises
    ------
    StoreError
        If the store does not exist, is corrupt or has a newer format.
    UsageError
        If `missing` is malformed or names an unknown label.
    """
    return summarize_store(Store(store, missing))


def summarize_store(store: Store) -> StoreInfo:
    segments = store.segments
    return {
        "store": str(store.path),
        "format": layout.read_format_version(store.path),
        "bytes": storage.compute_size(store.path),
        **summarize_segments(segments),
        "possible_missing_codes": {
            name: codes
            for name in get_label_names(segments)
            if (codes := store.suspected_codes.get_codes(name))
        },
        "sources": _summarize_sources(store),
        "feature_sets": [_summarize_feature_set(store, spec) for spec in store.specs],
    }


def summarize_segments(segments: pd.DataFrame) -> SegmentsSummary:
    return {
        "segments": len(segments),
        "speakers": int(segments["speaker"].nunique()),
        "audio_seconds": float(segments["duration"].sum()),
        "labels": {name: _summarize_label(segments, name) for name in get_label_names(segments)},
    }


def _summarize_sources(store: Store) -> list[SourceSummary]:
    segment_counts = store.segments["source"].value_counts()
    return [
        {
            "name": record["name"],
            "corpus": record["corpus"],
            "location": record["location"],
            "options": record["options"],
            "finished": record["finished"],
            "segments": int(segment_counts.get(record["name"], 0)),
        }
        for record in store.sources.values()
    ]


def _summarize_feature_set(store: Store, spec: FeatureSetSpec) -> FeatureSetSummary:
    features = store.features(spec.id)
    coverage = features.coverage
    return {
        "name": spec.name,
        "id": spec.qualified_name,
        "origin": spec.origin,
        "precision": spec.precision,
        "layers": spec.layers,
        "dim": spec.dim,
        "formats": sorted({get_part_format(part.path) for part in coverage.parts}),
        "parts": len(coverage.parts),
        "bytes": sum(part.nbytes for part in coverage.parts),
        "coverage": {name: int(features.covered(name).sum()) for name in coverage.array_names},
        "copies": len(list_training_augmentations(store.path, spec)),
        "outdated": spec.is_outdated,
        "faults": coverage.errors,
    }


def _summarize_label(segments: pd.DataFrame, name: str) -> LabelSummary:
    column = segments[name]
    summary = LabelSummary(missing=int(column.isna().sum()), distinct=int(column.nunique()))
    if summary["distinct"] <= _MAX_LISTED_CLASSES:
        speakers_by_class = segments.groupby(name, observed=True)["speaker"]
        summary["classes"] = {
            str(value): {"segments": len(speakers), "speakers": int(speakers.nunique())}
            for value, speakers in speakers_by_class
        }
    elif pd.api.types.is_numeric_dtype(column):
        summary["range"] = [float(column.min()), float(column.max())]
    return summary
