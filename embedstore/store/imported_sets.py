"""Publish an imported feature set, so that its name has either the old values or the new ones."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from embedstore.embedding.arrays import EncodedChunk
from embedstore.store import storage
from embedstore.store.feature_sets import (
    FeatureSetSpec,
    FeatureSetWriter,
    read_all_specs,
    read_specs,
)
from embedstore.store.parts import detect_latest_format


def publish_imported_set(store: Path, spec: FeatureSetSpec, chunks: Iterable[EncodedChunk]) -> None:
    """Write `spec` with its `chunks`, and delete the other imported sets of its name.

    Publishing the one part is the commit: from then on, `read_specs` hides the older generations.
    """
    delete_hidden_sets(store, spec.name)
    old_specs = [old for old in read_specs(store) if old.is_imported and old.name == spec.name]
    generation = max((old.generation for old in old_specs), default=0) + 1
    spec = replace(spec, extra=spec.extra | {"generation": generation})
    writer = FeatureSetWriter(store, spec, detect_latest_format(store))
    for chunk in chunks:
        writer.add_chunk(chunk)
    try:
        writer.flush()
    finally:
        delete_hidden_sets(store, spec.name)
    # A set that already existed keeps its generation, so it may not have hidden the others.
    for old_spec in old_specs:
        if old_spec.id != spec.id:
            storage.delete_published(old_spec.get_directory(store))


def delete_hidden_sets(store: Path, name: str) -> None:
    """Delete the imported sets called `name` that are replaced, or whose import never finished."""
    visible_ids = {spec.id for spec in read_specs(store)}
    for spec in read_all_specs(store):
        if spec.name == name and spec.id not in visible_ids:
            storage.delete_published(spec.get_directory(store))
