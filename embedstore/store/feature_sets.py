"""Feature sets: all outputs of one encoder under one configuration."""

import hashlib
import json
from collections import defaultdict
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from embedstore.audio import augmentation
from embedstore.embedding.arrays import EncodedChunk, resolve_layer
from embedstore.encoders.registry import BUILT_IN_MODELS
from embedstore.encoders.sentence_encoder import TEXT_MODEL_PREFIX
from embedstore.errors import StoreError
from embedstore.option_names import format_command
from embedstore.store import layout, storage
from embedstore.store.part_writer import PartSelection, merge_parts, write_part
from embedstore.store.parts import FeaturePart, try_read_keys

# Prefixes the ids of recording conditions and augmented copies. Other ids are hexadecimal.
AUXILIARY_PREFIX = "side-"

# A part is small if it is below both limits. Merging keeps 100,000 segments under 2,000 files.
_SMALL_PART_ROWS = 768
_SMALL_PART_BYTES = 512 << 20
_MIN_PARTS_TO_MERGE = 10


@dataclass(frozen=True)
class FeatureSetSpec:
    """The content of `set-*.json`, so the field names are part of the format.

    `identity` has everything that determines the stored values. The other fields describe them.
    """

    identity: dict[str, Any]
    name: str
    origin: str  # the checkpoint's hub id or path
    revision: str | None
    layers: int  # a count
    dim: int
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        digest = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()
        is_auxiliary = self.augmentation or "conditions" in self.identity
        prefix = AUXILIARY_PREFIX if is_auxiliary else ""
        return prefix + digest[:16]

    @property
    def qualified_name(self) -> str:
        return f"{self.name}@{self.id[:6]}"

    @property
    def public_name(self) -> str:
        """The checkpoint's hub id, or the feature set's name in place of a local path."""
        location = self.origin.removeprefix(TEXT_MODEL_PREFIX)
        return self.name if Path(location).is_absolute() else location

    @property
    def weights_hash(self) -> str:
        """The first 12 digits of the weights' SHA-256. Empty for single-layer audio features."""
        return self.identity.get("weights", "")[:12] if self.layers > 1 or self.is_text else ""

    @property
    def augmentation(self) -> str | None:
        """The name of the augmentation, if this is an augmented copy of a feature set."""
        return self.identity.get("copy", [None])[0]

    @property
    def precision(self) -> str:
        return self.identity["precision"]

    @property
    def context(self) -> int:
        """The maximum length of a chunk, in samples."""
        return self.identity["context"]

    @property
    def last_layer(self) -> int | None:
        """The last computed layer, if the encoder was truncated."""
        return self.identity.get("architecture", {}).get("last_layer")

    @property
    def columns(self) -> list[str]:
        """The name of each dimension. Empty for a neural encoder."""
        return self.extra.get("columns", [])

    @property
    def has_frames(self) -> bool:
        """False if each chunk has one row of features, which is stored as its mean."""
        return not (self.columns or self.extra.get("frameless"))

    @property
    def is_speaker_model(self) -> bool:
        return bool(self.extra.get("speaker_model"))

    @property
    def is_imported(self) -> bool:
        return "table" in self.identity

    @property
    def is_text(self) -> bool:
        """Whether the vectors embed transcripts, and are addressed by the catalog's `text_key`."""
        return "text" in self.identity

    @property
    def generation(self) -> int:
        """How many imports have written this set's name. 0 if it is not recorded."""
        return self.extra.get("generation", 0)

    @property
    def is_finetuned(self) -> bool:
        return bool(self.extra.get("speakers"))

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier version of a built-in model stored values that can be wrong."""
        stored = self.identity.get("architecture", {})
        current = BUILT_IN_MODELS.get(stored.get("family", ""))
        return current is not None and stored.get("version", 1) < current.identity.get("version", 1)

    @property
    def is_used_by_default(self) -> bool:
        """Whether commands read and extend the feature set when no model is specified."""
        return not (self.is_finetuned or self.is_imported or self.is_outdated or self.is_text)

    def validate_version(self) -> None:
        """Raise StoreError if the feature set is outdated."""
        if self.is_outdated:
            raise StoreError(
                f"An earlier release measured {self.qualified_name}, and its values can be wrong. "
                f"Repeat the {format_command('extract')} command, which measures them again, and "
                "then repeat the training of any model that used them."
            )

    def with_augmentation(self, name: str) -> "FeatureSetSpec":
        """Return the spec of an augmented copy. `name` is a copy number or a fixed transform."""
        identity = self.identity | {"copy": [name, augmentation.AUGMENTATION_VERSION]}
        kept_keys = ("columns", "timed", "frameless")
        extra = {key: value for key, value in self.extra.items() if key in kept_keys}
        return replace(self, identity=identity, extra=extra)

    def get_directory(self, store: Path) -> Path:
        return store / "features" / self.id

    def get_parts_directory(self, store: Path) -> Path:
        return self.get_directory(store) / "parts"

    def resolve_layer(self, layer: int) -> int:
        """Convert a negative layer to an index. Raises UsageError if `layer` is out of range."""
        return resolve_layer(layer, self.layers, self.name)


def read_specs(store: Path, id_pattern: str = "[0-9a-f]*") -> list[FeatureSetSpec]:
    """Read the specs whose ids match the glob `id_pattern`: by default, all but auxiliary ones.

    An imported set is left out until it has a part, and once a later generation has one.
    """
    specs = [
        spec
        for spec in read_all_specs(store, id_pattern)
        if not spec.generation or _has_parts(store, spec)
    ]
    imported_specs = sorted(specs, key=lambda spec: spec.generation)
    latest_ids = {spec.name: spec.id for spec in imported_specs if spec.generation}
    return [
        spec
        for spec in specs
        if not spec.is_imported or latest_ids.get(spec.name, spec.id) == spec.id
    ]


def read_all_specs(store: Path, id_pattern: str = "[0-9a-f]*") -> list[FeatureSetSpec]:
    """As `read_specs`, but with what an interrupted import has left."""
    specs = []
    for directory in sorted(store.glob(f"features/{id_pattern}")):
        contents, invalid_paths = storage.read_verified_json(directory)
        if invalid_paths:
            raise StoreError(
                f"The description of the feature set {directory} is corrupt. Delete its set-* "
                "files and repeat the same extract command, which encodes nothing again."
            )
        if contents:  # concurrent writers may each have published the spec
            specs.append(FeatureSetSpec(**next(iter(contents.values()))))
    return sorted(specs, key=lambda spec: (spec.name, spec.id))


def list_training_augmentations(store: Path, spec: FeatureSetSpec) -> list[FeatureSetSpec]:
    """Return the numbered augmented copies of `spec` that `extract` has started to write."""
    numbered_specs = (spec.with_augmentation(str(number)) for number in count(1))
    return list(takewhile(lambda copy: copy.get_directory(store).is_dir(), numbered_specs))


def list_augmented_specs(store: Path, spec: FeatureSetSpec) -> list[FeatureSetSpec]:
    """Return all stored augmented copies of `spec`, including those with a fixed transform."""
    return [
        candidate
        for candidate in read_specs(store, f"{AUXILIARY_PREFIX}*")
        if candidate.augmentation and spec.identity.items() <= candidate.identity.items()
    ]


def write_spec(store: Path, spec: FeatureSetSpec, *, overwrite: bool = False) -> None:
    directory = spec.get_directory(store)
    old_paths = set(storage.list_published(directory).present)
    if old_paths and not overwrite:
        return
    if spec.augmentation:
        layout.write_version_marker(store, layout.AUGMENTED_FORMAT_VERSION)
    # Parts without a catalog directory would look like an incomplete copy of a store.
    storage.make_directory(store / "catalog")
    storage.make_directory(spec.get_parts_directory(store))
    storage.sync_path(directory.parent)
    new_path = storage.publish_json(directory, "set", asdict(spec))
    old_paths |= {
        path for path in storage.list_audited_files(directory) if path.parent == directory
    }
    for path in old_paths - {new_path}:
        storage.delete_published(path)


def make_vector_chunk(segment_key: str, vector: np.ndarray, sample_count: int = 0) -> EncodedChunk:
    """Wrap a segment's one vector as a single-frame chunk: its mean and max, with zero std."""
    pooled = np.array([[vector, vector * 0, vector]])
    return EncodedChunk(segment_key, 0, 1, sample_count, 1, {"pooled": pooled})


class FeatureSetWriter:
    """Buffers chunks and publishes them as parts. Many may write to one feature set at once."""

    def __init__(self, store: Path, spec: FeatureSetSpec, format: str) -> None:
        self._store = store
        self._spec = spec
        self._format = format
        self._parts_directory = spec.get_parts_directory(store)
        self._chunks_by_array_names: dict[frozenset[str], list[EncodedChunk]] = defaultdict(list)
        self._unmergeable_paths: set[Path] = set()
        self.buffered_bytes = 0
        storage.delete_stale_temp_files(self._parts_directory)

    def ensure_spec(self) -> None:
        write_spec(self._store, self._spec)

    def add_chunk(self, chunk: EncodedChunk) -> None:
        # Audio goes in separate parts, so that it survives damage to the arrays derived from it.
        part_chunks = [chunk]
        if "audio" in chunk.arrays:
            arrays = dict(chunk.arrays)
            audio = {"audio": arrays.pop("audio")}
            part_chunks = [replace(chunk, arrays=arrays), replace(chunk, arrays=audio)]
        for part_chunk in part_chunks:
            if part_chunk.arrays:
                self._chunks_by_array_names[frozenset(part_chunk.arrays)].append(part_chunk)
        self.buffered_bytes += sum(array.nbytes for array in chunk.arrays.values())

    def detach_buffer(self) -> "FeatureSetWriter":
        """Move the buffered chunks to a new writer, which another process can flush."""
        detached = copy(self)
        detached._unmergeable_paths = set()  # large in a large store, and `flush` does not use it
        self._chunks_by_array_names = defaultdict(list)
        self.buffered_bytes = 0
        return detached

    def flush(self) -> None:
        if not self._chunks_by_array_names:
            return
        self.ensure_spec()
        while self._chunks_by_array_names:
            _, chunks = self._chunks_by_array_names.popitem()
            write_part(self._parts_directory, self._format, chunks)
        self.buffered_bytes = 0

    def merge_small_parts(self) -> None:
        """Safe with concurrent readers and merges: inputs are deleted after the output appears."""
        paths = [
            path
            for path in storage.list_published(self._parts_directory).present
            if path not in self._unmergeable_paths and storage.is_committed(path)
        ]
        if len(paths) < _MIN_PARTS_TO_MERGE:
            return
        parts_by_array_names: dict[frozenset[str], list[FeaturePart]] = defaultdict(list)
        for path in paths:
            try:
                part = _open_if_mergeable(path)
            except StoreError:
                continue
            if part:
                parts_by_array_names[part.array_names].append(part)
            else:
                self._unmergeable_paths.add(path)
        for parts in parts_by_array_names.values():
            if len(parts) >= _MIN_PARTS_TO_MERGE:
                self._merge_parts(parts)

    def _merge_parts(self, parts: list[FeaturePart]) -> None:
        try:
            # Merging would give a corrupt part's data a valid checksum.
            corrupt_paths = {part.path for part in parts if not storage.is_intact(part.path)}
            self._unmergeable_paths |= corrupt_paths
            parts = [part for part in parts if part.path not in corrupt_paths]
            if len(parts) < 2:
                return
            selections = [PartSelection(part, np.ones(len(part.keys), bool)) for part in parts]
            merge_parts(selections, self._format)
        except FileNotFoundError:
            return  # another writer merged them first
        for part in parts:
            storage.delete_published(part.path)


def _has_parts(store: Path, spec: FeatureSetSpec) -> bool:
    """A lost part counts, so that its loss is reported and no older generation replaces it."""
    directory = spec.get_parts_directory(store)
    return bool(storage.list_names(directory) or storage.list_audited_files(directory))


def _open_if_mergeable(path: Path) -> FeaturePart | None:
    """Open a part if it is small and this user can delete it."""
    keys = try_read_keys(path)
    if keys is not None and len(keys) >= _SMALL_PART_ROWS:
        return None
    part = FeaturePart.from_path(path)
    return part if part.nbytes < _SMALL_PART_BYTES and storage.can_delete(path) else None
