"""Record the encoders, segmentation and software versions that a methods section must state."""

import platform
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from embedstore.encoders.citations import find_citation
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.results.models import EncoderProvenance, SegmentationProvenance
from embedstore.heads.results.run import RunProvenance
from embedstore.store.conditions import read_conditions
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.features import Features
from embedstore.store.reader import Store
from embedstore.store.segments import has_only_whole_segments

_REPORTED_PACKAGES = ("embedstore", "numpy", "scipy", "scikit-learn", "torch")
_get_package_version = cache(version)


def collect_provenance(
    store: Store, dataset: LabeledDataset, feature_sets: Sequence[Features]
) -> RunProvenance:
    """Describe `feature_sets` and the sources of `dataset`, without any local path."""
    package_versions = {name: _get_package_version(name) for name in _REPORTED_PACKAGES}
    return {
        "encoders": [_describe_encoder(features.spec) for features in feature_sets],
        "cuts": _describe_segmentations(store, dataset),
        "sample_rates": _list_sample_rates(store, dataset),
        "versions": {"Python": platform.python_version(), **package_versions},
    }


def _describe_encoder(spec: FeatureSetSpec) -> EncoderProvenance:
    provenance: EncoderProvenance = {
        "name": spec.public_name,
        "revision": spec.revision,
        "weights": spec.weights_hash,
        "precision": spec.precision,
        "layers": spec.layers,
        "imported": spec.is_imported,
        "citation": None if spec.is_imported else find_citation(spec.origin),
    }
    if spec.is_text:
        provenance["text"] = True
    return provenance


def _list_sample_rates(store: Store, dataset: LabeledDataset) -> list[int | None]:
    rates = read_conditions(store, dataset.store_indices)["rate"]
    known_rates = sorted(int(rate) for rate in rates.dropna().unique())
    return [*known_rates, None] if rates.hasnans else [*known_rates]


def _describe_segmentations(store: Store, dataset: LabeledDataset) -> list[SegmentationProvenance]:
    segments_by_source = dict(list(dataset.segments.groupby("source", observed=True)))
    segmentations: list[SegmentationProvenance] = []
    for source in store.sources.values():
        if source["name"] not in segments_by_source:
            continue
        options = source["options"]
        is_windowed = not has_only_whole_segments(segments_by_source[source["name"]], options)
        segmentations.append(
            {
                "speech": options.get("speech"),
                "window": options.get("window") if is_windowed else None,
                "hop": options.get("hop") if is_windowed else None,
                "turns": source["turns"],
                "diarized": source.get("diarized", False),
            }
        )
    return segmentations
