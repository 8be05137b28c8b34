"""Resolve a model name to its configuration and weight files, in a directory or on the hub."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from embedstore.encoders import hub
from embedstore.encoders.architecture import Architecture
from embedstore.encoders.campplus import weights_file as campplus
from embedstore.encoders.campplus.config import CampplusArchitecture
from embedstore.encoders.registry import (
    BUILT_IN_MODELS,
    MODEL_ALIASES,
    PRETRAINED_MODELS,
    parse_architecture,
    split_variant,
)
from embedstore.errors import ModelError

TUNING_METADATA_KEY = "embedstore"  # in a fine-tuned encoder's config.json
_WEIGHT_FILENAMES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ALIASES_BY_HUB_NAME = {hub_name: alias for alias, hub_name in MODEL_ALIASES.items()}
_MODEL_NAME_HINT = (
    f"Pass one of {', '.join(MODEL_ALIASES)}, {campplus.MODEL_NAME}, the hub name of a speech "
    "encoder (such as facebook/wav2vec2-base-960h), a directory with config.json, "
    "preprocessor_config.json and the weights, or the file of a CAM++ checkpoint."
)

# Maps a file name to its local path, or to None if the model has no such file.
FileFetcher = Callable[[str], Path | None]


@dataclass(frozen=True)
class Checkpoint:
    """A model's configuration, and the paths of its weight files. Built-in models have none."""

    name: str  # the short name that labels a feature set
    origin: str  # a hub name or an absolute path
    revision: str | None  # the commit hash on the Hugging Face hub
    architecture: Architecture
    weights: tuple[Path, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    preprocessor: Mapping[str, Any] = field(default_factory=dict)

    def with_last_layer(self, layer: int | None) -> Self:
        return replace(self, architecture=self.architecture.with_last_layer(layer))

    @property
    def seen_in_training(self) -> dict[str, Any]:
        """The speakers and audio that the encoder was fine-tuned on, from its config.json."""
        metadata = self.config.get(TUNING_METADATA_KEY, {})
        return {key: value for key, value in metadata.items() if key != "name"}


class _ModelFiles(NamedTuple):
    weights: tuple[Path, ...]
    config: dict[str, Any]
    preprocessor: dict[str, Any]


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Resolve `model`: an alias, a path or a hub name. A cached model needs no network.

    Raises ModelError if the model is unavailable or its architecture is unsupported.
    """
    if model in BUILT_IN_MODELS:
        return Checkpoint(model, model, None, BUILT_IN_MODELS[model])
    if model.partition(":")[0] == "text" and not Path(model).exists():
        raise ModelError(f"{model} embeds transcripts and not audio, so only `extract` takes it.")
    if model == campplus.MODEL_NAME:
        weights = (campplus.download_weights(),)
        return Checkpoint(model, model, None, CampplusArchitecture(), weights)
    if path := _find_checkpoint_file(model):
        return Checkpoint(path.stem, str(path), None, campplus.read_architecture(path), (path,))
    model, variant = split_variant(model)
    origin, files = _read_from_origin(model, revision, partial(_fetch_model_files, variant=variant))
    if Path(origin).is_absolute():
        default_name = Path(origin).name
    else:
        default_name = _ALIASES_BY_HUB_NAME.get(origin, origin.split("/")[-1])
    name = files.config.get(TUNING_METADATA_KEY, {}).get("name", default_name)
    return Checkpoint(
        name=name + variant,
        origin=origin + variant,
        revision=_get_commit_hash(origin, files.weights),
        architecture=parse_architecture(files.preprocessor | files.config, variant),
        weights=files.weights,
        config=files.config,
        preprocessor=files.preprocessor,
    )


def find_weight_files(
    model: str, revision: str | None, hint: str
) -> tuple[str, str | None, tuple[Path, ...]]:
    """Return the origin, hub revision and weights of any kind of model. `hint` ends an error."""
    origin, weights = _read_from_origin(model, revision, _fetch_weight_files, hint)
    return origin, _get_commit_hash(origin, weights), weights


def _get_commit_hash(origin: str, weights: Sequence[Path]) -> str | None:
    """Return None for a local `origin`. The hub's cache has one directory per commit."""
    return None if Path(origin).is_absolute() else weights[0].parent.name


def iter_weight_formats(checkpoint: Checkpoint, *, download: bool) -> Iterator[Checkpoint]:
    """Yield `checkpoint` with each other format of its weights, those on this machine first.

    A hub revision often has both safetensors and PyTorch files, whose hashes differ.
    """
    if not checkpoint.weights:
        return
    fetchers: list[FileFetcher] = [partial(_find_local_file, checkpoint.weights[0].parent)]
    if download and checkpoint.revision:
        repository, _ = split_variant(checkpoint.origin)
        fetchers.append(partial(hub.download_file, repository, checkpoint.revision))
    seen_weights = {checkpoint.weights}
    for fetcher in fetchers:
        for filename in _WEIGHT_FILENAMES:
            with suppress(ModelError):
                weights = _fetch_weight_files(fetcher, [filename])
                if weights not in seen_weights:
                    seen_weights.add(weights)
                    yield replace(checkpoint, weights=weights)


def find_architecture(model: str) -> Architecture:
    """Return enough of the architecture of `model` to estimate the size of a store.

    This fetches no weights, and for an alias it fetches nothing.
    """
    model, _ = split_variant(model)
    if model in BUILT_IN_MODELS:
        return BUILT_IN_MODELS[model]
    if model in PRETRAINED_MODELS:
        return PRETRAINED_MODELS[model].architecture
    if model == campplus.MODEL_NAME:
        return CampplusArchitecture()
    if path := _find_checkpoint_file(model):
        return campplus.read_architecture(path)
    _, architecture = _read_from_origin(model, None, _fetch_architecture)
    return architecture


def _find_checkpoint_file(model: str) -> Path | None:
    path = Path(model).expanduser()
    return path.absolute() if model not in MODEL_ALIASES and path.is_file() else None


def _read_from_origin[T](
    model: str,
    revision: str | None,
    read_files: Callable[[FileFetcher], T],
    hint: str = _MODEL_NAME_HINT,
) -> tuple[str, T]:
    """Call `read_files` on a directory, or else on the hub's cache and then on the hub.

    Returns the absolute directory or the hub name, and the result of `read_files`.
    """
    directory = Path(model).expanduser()
    try:
        if model not in MODEL_ALIASES and directory.is_dir():
            directory = directory.resolve()
            return str(directory), read_files(partial(_find_local_file, directory))
        if directory.is_absolute() or model.startswith("."):
            raise ModelError("there is no such directory or file")
        repository = MODEL_ALIASES.get(model, model)
        try:
            return repository, read_files(partial(hub.find_cached_file, repository, revision))
        except ModelError:
            return repository, read_files(partial(hub.download_file, repository, revision))
    except hub.HubUnavailableError as error:
        raise ModelError(f"Cannot download the model {model!r}: {error}.") from error
    except ModelError as error:
        raise ModelError(f"Cannot use the model {model!r}: {error}. {hint}") from error


def _fetch_architecture(fetcher: FileFetcher) -> Architecture:
    return parse_architecture(_read_json(_require_file(fetcher, "config.json")))


def _fetch_model_files(fetcher: FileFetcher, variant: str) -> _ModelFiles:
    config = _read_json(_require_file(fetcher, "config.json"))
    preprocessor = _fetch_preprocessor_config(fetcher)
    parse_architecture(preprocessor | config, variant)  # fail before downloading the weights
    return _ModelFiles(_fetch_weight_files(fetcher), config, preprocessor)


def _fetch_preprocessor_config(fetcher: FileFetcher) -> dict[str, Any]:
    # Required, because checkpoints differ in whether they normalize the waveform.
    path = _require_file(fetcher, "preprocessor_config.json", "processor_config.json")
    preprocessor = _read_json(path)
    preprocessor = preprocessor.get("feature_extractor", preprocessor)
    audio_settings = {"sampling_rate", "feature_size", "do_normalize"} & preprocessor.keys()
    if not audio_settings or "image_mean" in preprocessor:
        raise ModelError("it is not an audio model")
    return preprocessor


def _fetch_weight_files(
    fetcher: FileFetcher, filenames: Sequence[str] = _WEIGHT_FILENAMES
) -> tuple[Path, ...]:
    path = _require_file(fetcher, *filenames)
    if path.suffix != ".json":
        return (path,)
    shard_names = sorted(set(_read_json(path)["weight_map"].values()))
    return tuple(_require_file(fetcher, name) for name in shard_names)


def _require_file(fetcher: FileFetcher, *filenames: str) -> Path:
    """Return the path of the first of `filenames` that exists, or raise ModelError."""
    for filename in filenames:
        if path := fetcher(filename):
            return path
    raise ModelError(f"it has no {filenames[0]}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be read ({error})") from error


def _find_local_file(directory: Path, filename: str) -> Path | None:
    path = directory / filename
    return path if path.is_file() else None
