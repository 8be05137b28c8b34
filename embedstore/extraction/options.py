"""The options of `extract`: their validation, and the defaults that a store provides."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from embedstore import defaults
from embedstore.arguments import collect_options, get_non_default_options
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.augmentation import MAX_AUGMENTATION_COUNT
from embedstore.corpora.listing import ReadOptions
from embedstore.embedding.arrays import LayerSelection, list_array_names, resolve_last_layer
from embedstore.embedding.model import validate_encoder_settings
from embedstore.encoders.checkpoint import Checkpoint, find_checkpoint
from embedstore.encoders.registry import MODEL_ALIASES, resolve_hub_name
from embedstore.encoders.sentence_encoder import is_text_model
from embedstore.errors import UsageError, validate_text
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.extraction.named_features import list_unreplaced_origins
from embedstore.extraction.segment_table import Shard
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike
from embedstore.store.feature_sets import FeatureSetSpec, read_specs
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.parts import validate_format
from embedstore.tables import TableSource

_STDIN_OPTIONS = frozenset(
    {
        "channel",
        "context",
        "device",
        "format",
        "frames",
        "hop",
        "keep_audio",
        "last_layer",
        "model",
        "name",
        "pcm",
        "precision",
        "speaker",
        "speech",
        "window",
    }
)
_MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class ExtractOptions(ReadOptions):
    """The keyword arguments of `extract`, which documents them."""

    model: PathLike | Sequence[PathLike] | None = None
    frames: LayerSelection = None
    keep_audio: bool = False
    augment: int | None = None
    format: str | None = None
    corpus: str | None = None
    labels: TableSource | None = None
    on: str | None = None
    name: str | None = None
    same_speakers: bool = False
    speaker_prefix: str | None = None
    exact_labels: bool = False
    prune: bool = False
    missing: MissingCodesArgument = None
    context: float | None = None
    last_layer: int | None = None
    device: str = defaults.DEVICE
    precision: str | None = None
    dry_run: bool = False
    shard: str | None = None
    scheduler: str | None = None
    watch: bool = False
    pcm: str | None = None

    def __post_init__(self) -> None:
        if not self.all_model_names:
            raise UsageError(f"{format_option('model')} is empty. Name at least one model.")
        validate_format(self.format)
        if not 0 <= (self.augment or 0) <= MAX_AUGMENTATION_COUNT:
            raise UsageError(
                f"{format_option('augment')} takes from 0 to {MAX_AUGMENTATION_COUNT} copies, "
                f"not {self.augment}."
            )
        validate_encoder_settings(self.context, self.precision)
        if self.name is not None and not re.fullmatch(
            rf"[^/\\]{{1,{_MAX_NAME_LENGTH}}}", self.name
        ):
            raise UsageError(
                f"{format_option('name')} takes 1 to {_MAX_NAME_LENGTH} characters without "
                f"slashes, not {self.name!r}."
            )
        for name in ("name", "speaker", "speaker_prefix"):
            value = getattr(self, name)
            if isinstance(value, str | os.PathLike):
                validate_text(str(value), format_option(name))
        if self.on is not None and self.labels is None:
            raise UsageError(
                f"{format_option('on')} names the join columns of a label table, so it needs "
                f"{format_option('labels')}."
            )
        if self.parsed_shard and (self.watch or self.prune):
            raise UsageError(
                f"A shard reads only its own rows, so {format_option('shard')} cannot be combined "
                f"with {format_option('watch')} or {format_option('prune')}."
            )

    @property
    def all_model_names(self) -> list[str]:
        models = defaults.MODEL if self.model is None else self.model
        return [str(models)] if isinstance(models, str | os.PathLike) else list(map(str, models))

    @property
    def model_names(self) -> list[str]:
        """The models that encode audio."""
        return [name for name in self.all_model_names if not is_text_model(name)]

    @property
    def text_model_names(self) -> list[str]:
        return list(filter(is_text_model, self.all_model_names))

    @property
    def context_samples(self) -> int:
        return spans.to_samples(self.context or defaults.CONTEXT_SECONDS)

    @property
    def read_options(self) -> ReadOptions:
        return collect_options(ReadOptions, vars(self))

    @property
    def parsed_shard(self) -> Shard | None:
        """`shard` as numbers. N/N means 0/N, so that a job array may count from 0 or from 1."""
        if self.shard is None:
            return None
        match = re.fullmatch(r"(\d{1,6})/([1-9]\d{0,5})", self.shard.replace(" ", ""))
        if not match or int(match[1]) > int(match[2]):
            raise UsageError(
                f"{format_option('shard')} takes I/N, with I from 0 to N-1 or from 1 to N, "
                f"not {self.shard!r}."
            )
        shard_count = int(match[2])
        return Shard(int(match[1]) % shard_count, shard_count)

    def validate_for_source(self, is_stdin: bool) -> None:
        """Raise UsageError for an option that applies only to files, or only to standard input."""
        for name in get_non_default_options(self):
            is_supported = name in _STDIN_OPTIONS if is_stdin else name != "pcm"
            if not is_supported:
                source_kind = "standard input" if is_stdin else "files"
                raise UsageError(f"{format_option(name)} does not apply to {source_kind}.")
        if is_stdin and self.text_model_names:
            raise UsageError("A text model needs a transcript, and standard input has none.")
        if not self.model_names:
            for name in ("frames", "keep_audio", "augment"):
                if name in get_non_default_options(self):
                    raise UsageError(f"{format_option(name)} needs a model that encodes audio.")

    def resolve_store_defaults(self, store: Path, notes: MessageLog) -> Self:
        """Default `model` and `context` to those of the feature sets in `store`."""
        specs = [spec for spec in read_specs(store) if not spec.is_imported]
        # Every pass updates the store's text sets, so they are named only if it has no others.
        audio_specs = [spec for spec in specs if not spec.is_text]
        options = replace(self, model=self._resolve_models(audio_specs or specs, notes))
        if self.context is not None:
            return options
        return replace(
            options, context=_find_stored_context(options.model_names, audio_specs, notes)
        )

    def build_targets(self, store: Path, notes: MessageLog) -> list[FeatureSetTarget]:
        """Return a target for each distinct audio model. Only the first stores the audio."""
        specs = read_specs(store)
        targets: list[FeatureSetTarget] = []
        for model_name in self.model_names:
            checkpoint = _truncate_model(find_checkpoint(model_name), self.last_layer, specs, notes)
            keep_audio = self.keep_audio and not targets
            arrays = list_array_names(
                checkpoint.architecture, self.frames, checkpoint.name, keep_audio
            )
            target = FeatureSetTarget(
                store, checkpoint, arrays, self.context_samples, self.precision
            )
            if all(target.identity != other.identity for other in targets):
                targets.append(target)
        return targets

    def _resolve_models(self, specs: Sequence[FeatureSetSpec], notes: MessageLog) -> list[str]:
        origins = list(dict.fromkeys(spec.origin for spec in specs if not spec.is_finetuned))
        if self.model is None and origins:
            notes.info(f"Using the store's own model: {', '.join(origins)}.")
            return origins
        names = dict.fromkeys([*self.all_model_names, *list_unreplaced_origins(specs)])
        return [_resolve_model_name(name, specs) for name in names]


def _resolve_model_name(name: str, specs: Sequence[FeatureSetSpec]) -> str:
    """Return the origin of the feature set called `name`, unless `name` has another meaning."""
    origins = {spec.origin for spec in specs if spec.name == name}
    if len(origins) == 1 and name not in MODEL_ALIASES and not os.path.isdir(name):
        return origins.pop()
    return name


def _find_stored_context(
    model_names: Sequence[str], specs: Sequence[FeatureSetSpec], notes: MessageLog
) -> float | None:
    """Return the context in seconds that the store uses, or None if the default applies."""
    origins = {*map(resolve_hub_name, model_names), *map(os.path.realpath, model_names)}
    specs = [spec for spec in specs if not spec.columns]  # named features have no context
    matching_specs = [spec for spec in specs if spec.origin in origins]
    if not matching_specs:
        matching_specs = [spec for spec in specs if not spec.is_finetuned]
    contexts = sorted({spec.context / SAMPLE_RATE for spec in matching_specs})
    if not contexts or defaults.CONTEXT_SECONDS in contexts:
        return None
    if len(contexts) > 1:
        context_list = format_values(f"{seconds:g} s" for seconds in contexts)
        raise UsageError(
            f"The store has feature sets with contexts of {context_list}. Select the one to fill "
            f"with {format_option('context')}, or delete one with {format_command('remove')}."
        )
    notes.info(f"Using the store's own context: {contexts[0]:g} s.")
    return contexts[0]


def _truncate_model(
    checkpoint: Checkpoint,
    last_layer: int | None,
    specs: Sequence[FeatureSetSpec],
    notes: MessageLog,
) -> Checkpoint:
    """Stop `checkpoint` at `last_layer`, or by default where its stored feature set stops."""
    stored_layers = {spec.last_layer for spec in specs if spec.origin == checkpoint.origin}
    if last_layer is not None or not stored_layers or None in stored_layers:
        last_layer = resolve_last_layer(checkpoint.architecture, last_layer, checkpoint.name)
    elif len(stored_layers) == 1:
        last_layer = stored_layers.pop()
        notes.info(f"Stopping {checkpoint.name} at layer {last_layer}, as the store does.")
    else:
        raise UsageError(
            f"The store has feature sets of {checkpoint.name} that end at the layers "
            f"{format_values(sorted(map(str, stored_layers)))}. Select the one to fill with "
            f"{format_option('last_layer')}."
        )
    return checkpoint.with_last_layer(last_layer)
