"""Convert between an embedding model and the spec of the feature set that it produces."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from embedstore.audio.fingerprints import Fingerprint, compute_weights_fingerprint
from embedstore.audio.recordings import Recording
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders.checkpoint import Checkpoint, find_checkpoint, iter_weight_formats
from embedstore.encoders.registry import restore_architecture
from embedstore.errors import AudioError, ModelError, UsageError
from embedstore.option_names import format_option
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.fingerprint_cache import FingerprintCache


class WeightFingerprints(NamedTuple):
    """The fingerprints of a checkpoint's weight files, and the cache that has yet to save them."""

    by_file: dict[Recording, Fingerprint | AudioError]
    cache: FingerprintCache


def find_spec_model(
    spec: FeatureSetSpec, encoder: str | None = None, *, store: Path | None = None
) -> EmbeddingModel:
    """Return the model that produced `spec`, without loading its encoder.

    `encoder` is the checkpoint's current location, if it has moved. `store` only caches the hashes
    of the weights. Raises ModelError if the checkpoint does not match `spec`.
    """
    checkpoint, weights = select_weight_format(find_spec_checkpoint(spec, encoder), [spec], store)
    model = EmbeddingModel(checkpoint, spec.context, spec.precision, weights.by_file)
    validate_spec_model(model, spec)
    if store is not None:
        try_save_cache(weights.cache, store)
    return model


def build_spec(
    model: EmbeddingModel, precision: str, augmentation_name: str | None = None
) -> FeatureSetSpec:
    """Describe the feature set that `model` produces in `precision`."""
    checkpoint = model.checkpoint
    architecture = model.architecture
    spec = FeatureSetSpec(
        model.identity | {"precision": precision},
        checkpoint.name,
        checkpoint.origin,
        checkpoint.revision,
        architecture.layer_count,
        architecture.embedding_dim,
        _describe_features(checkpoint),
    )
    return spec.with_augmentation(augmentation_name) if augmentation_name else spec


def _describe_features(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `extra` field of a spec."""
    architecture = checkpoint.architecture
    if architecture.COLUMNS:
        return {"columns": list(architecture.COLUMNS), "timed": architecture.HAS_TIMING_COLUMNS}
    flags = {
        "frameless": not architecture.has_frames,
        "speaker_model": architecture.IS_SPEAKER_MODEL,
    }
    return checkpoint.seen_in_training | {name: True for name, is_set in flags.items() if is_set}


def find_spec_checkpoint(spec: FeatureSetSpec, encoder: str | None) -> Checkpoint:
    """Find the checkpoint at `encoder`, or else at the origin and revision that `spec` records."""
    if spec.is_text:
        raise UsageError(
            f"{spec.name} embeds transcripts, so it cannot be computed from audio. Use a feature "
            "set of the voice."
        )
    spec.validate_version()
    if spec.is_imported:
        raise UsageError(
            f"{spec.name} was imported from a table, so it cannot be computed from audio. "
            "Use another feature set."
        )
    if encoder:
        checkpoint = find_checkpoint(str(encoder))
    else:
        checkpoint = find_checkpoint(spec.origin, spec.revision)
    architecture = restore_architecture(checkpoint.architecture, spec.identity["architecture"])
    return replace(checkpoint, architecture=architecture)


def select_weight_format(
    checkpoint: Checkpoint, specs: Sequence[FeatureSetSpec], store: Path | None
) -> tuple[Checkpoint, WeightFingerprints]:
    """Return `checkpoint` with the weight files that produced one of `specs`, else unchanged.

    Files are downloaded only for a spec of the same hub revision. `store` caches their hashes.
    """
    default_weights = fingerprint_weights(checkpoint, store)
    digests = {spec.identity.get("weights") for spec in specs}
    if not specs or _compute_digest(checkpoint, default_weights) in digests:
        return checkpoint, default_weights
    has_same_revision = any(spec.revision == checkpoint.revision for spec in specs)
    for candidate in iter_weight_formats(checkpoint, download=has_same_revision):
        weights = fingerprint_weights(candidate, store)
        if _compute_digest(candidate, weights) in digests:
            if store is not None:
                try_save_cache(default_weights.cache, store)
            return candidate, weights
    return checkpoint, default_weights


def _compute_digest(checkpoint: Checkpoint, weights: WeightFingerprints) -> str:
    context_samples = checkpoint.architecture.min_samples  # the digest does not depend on it
    return EmbeddingModel(checkpoint, context_samples, None, weights.by_file).identity["weights"]


def validate_spec_model(model: EmbeddingModel, spec: FeatureSetSpec) -> None:
    """Raise ModelError unless `model` has the weights and configuration that produced `spec`."""
    if build_spec(model, model.precision or "float32", spec.augmentation).id != spec.id:
        raise ModelError(
            f"{model.checkpoint.origin} is not the encoder that produced {spec.name} "
            f"({spec.origin} at the time of extraction). Pass that checkpoint with "
            f"{format_option('encoder')}."
        )


def fingerprint_weights(checkpoint: Checkpoint, store: Path | None) -> WeightFingerprints:
    """Hash the weight files of `checkpoint`, except those whose hashes `store` has cached."""
    cache = FingerprintCache(store, f"model {checkpoint.weights}")
    files = [Recording(str(path)) for path in checkpoint.weights]
    return WeightFingerprints(cache.get_or_compute(files, compute_weights_fingerprint), cache)


def try_save_cache(cache: FingerprintCache, store: Path) -> None:
    """Save `cache` if `store` exists and is writable. A store that is only read need not be."""
    if (store / STORE_MARKER_FILENAME).exists():
        with suppress(OSError):
            cache.save_entries()
