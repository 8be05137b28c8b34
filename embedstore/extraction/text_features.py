"""Embed a source's transcripts. A vector is addressed by its text's hash; no text is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import pandas as pd

from embedstore.embedding.model import compute_weights_digest
from embedstore.encoders.sentence_encoder import (
    TEXT_MODEL_PREFIX,
    SentenceEncoder,
    TextCheckpoint,
    find_text_checkpoint,
)
from embedstore.errors import ModelError
from embedstore.extraction.results import TextSummary
from embedstore.message_log import MessageLog, format_count
from embedstore.progress import track_progress
from embedstore.store.coverage import CoverageIndex
from embedstore.store.feature_sets import (
    FeatureSetSpec,
    FeatureSetWriter,
    make_vector_chunk,
    read_specs,
)
from embedstore.store.parts import detect_latest_format

_TEXT_VERSION = 1  # of the chunking and averaging of long texts
_PART_ROWS = 1024  # also the most work that an interruption loses


@dataclass(frozen=True)
class TextTarget:
    """A text feature set to fill."""

    spec: FeatureSetSpec
    device: str
    encoder: SentenceEncoder | None = None  # None: loaded only if some text has no vector
    is_required: bool = True  # otherwise an unavailable model is only a warning


def build_text_targets(store: Path, models: Sequence[str], device: str) -> list[TextTarget]:
    """Return a target for each of `models`, followed by the other text sets of `store`."""
    stored_specs = [spec for spec in read_specs(store) if spec.is_text]
    targets = {}
    for model in models:
        spec = next((spec for spec in stored_specs if model in (spec.name, spec.origin)), None)
        if spec and not Path(spec.origin.removeprefix(TEXT_MODEL_PREFIX)).is_absolute():
            target = TextTarget(spec, device)  # a hub revision cannot have changed
        else:
            target = _build_target(spec.origin if spec else model, stored_specs, device)
        targets[target.spec.id] = target
    for spec in stored_specs:
        targets.setdefault(spec.id, TextTarget(spec, device, is_required=False))
    return list(targets.values())


def find_spec_text_checkpoint(spec: FeatureSetSpec, location: str | None = None) -> TextCheckpoint:
    """Find the model that produced `spec`, at `location` if it has moved. Raises ModelError."""
    checkpoint = find_text_checkpoint(location or spec.origin, None if location else spec.revision)
    if _compute_identity(checkpoint) != spec.identity:
        raise ModelError(
            f"{checkpoint.location} does not have the weights that produced {spec.qualified_name}."
        )
    return checkpoint


def encode_missing_texts(
    store: Path,
    rows: pd.DataFrame,
    targets: Sequence[TextTarget],
    format: str | None,
    notes: MessageLog,
) -> TextSummary:
    """Embed the `text` of the segments `rows` wherever a target has no vector for it."""
    has_words = rows["text_key"] != ""
    distinct_rows = rows.loc[has_words, ["text_key", "text"]].drop_duplicates("text_key")
    keys = distinct_rows["text_key"]
    encoded_keys: set[str] = set()
    for target in targets:
        coverage = CoverageIndex(target.spec.get_parts_directory(store), keys)
        missing_rows = distinct_rows[
            ~coverage.find_entries(keys, ["pooled"])["pooled"].complete_mask
        ]
        if missing_rows.empty:
            continue
        try:
            _write_vectors(store, target, missing_rows, format, notes)
        except ModelError as error:
            if target.is_required:
                raise
            notes.warn(f"The feature set {target.spec.name} is left incomplete. {error}")
        else:
            encoded_keys.update(missing_rows["text_key"])
    if wordless_count := int((~has_words).sum()):
        notes.warn(
            f"There are no words, and so no text vector, in {wordless_count:,} of "
            f"{format_count(len(rows), 'segment')}."
        )
    return {
        "segments": int(has_words.sum()),
        "encoded": len(encoded_keys),
        "missing": wordless_count,
    }


def _build_target(model: str, stored_specs: Sequence[FeatureSetSpec], device: str) -> TextTarget:
    checkpoint = find_text_checkpoint(model)
    identity = _compute_identity(checkpoint)
    origin = TEXT_MODEL_PREFIX + checkpoint.location
    stored_spec = next((spec for spec in stored_specs if spec.identity == identity), None)
    if stored_spec and stored_spec.origin == origin:
        return TextTarget(stored_spec, device)
    encoder = SentenceEncoder(checkpoint, device)
    spec = stored_spec or FeatureSetSpec(
        identity, checkpoint.name, origin, checkpoint.revision, 1, encoder.dim, {"frameless": True}
    )
    return TextTarget(spec, device, encoder)


def _compute_identity(checkpoint: TextCheckpoint) -> dict[str, object]:
    digest = compute_weights_digest(checkpoint.weights, {})
    return {"text": _TEXT_VERSION, "weights": digest, "precision": "float32"}


def _write_vectors(
    store: Path, target: TextTarget, rows: pd.DataFrame, format: str | None, notes: MessageLog
) -> None:
    encoder = target.encoder
    if encoder is None:
        encoder = SentenceEncoder(find_spec_text_checkpoint(target.spec), target.device)
    writer = FeatureSetWriter(store, target.spec, format or detect_latest_format(store))
    split_count = 0
    with track_progress("Embedding transcripts", len(rows), "texts") as advance:
        for block in batched(zip(rows["text_key"], rows["text"], strict=True), _PART_ROWS):
            keys, texts = zip(*block, strict=True)
            embeddings = encoder.encode_texts(texts)
            for chunk in map(make_vector_chunk, keys, embeddings.vectors):
                writer.add_chunk(chunk)
            writer.flush()
            split_count += embeddings.split_count
            advance(len(block))
    writer.merge_small_parts()
    if split_count:
        notes.info(
            f"Split {format_count(split_count, 'transcript')} longer than the input of "
            f"{target.spec.name} into chunks, and averaged their vectors."
        )
