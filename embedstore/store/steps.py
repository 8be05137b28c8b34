"""A step: one call of a command, with its options as the plain values of a study file."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from embedstore.arguments import accepts_path, is_default_value
from embedstore.corpora.speaker_selection import is_speaker_table
from embedstore.encoders.registry import BUILT_IN_MODELS, MODEL_ALIASES, split_variant
from embedstore.encoders.sentence_encoder import TEXT_MODEL_PREFIX, is_text_model
from embedstore.paths import resolve_local_path

DATAFRAME_PLACEHOLDER = "<DataFrame>"
OUTPUT_OPTION = "out"  # the only path option that a command writes instead of reading

# These options change how or where a command runs, and not what a new store would contain.
_UNRECORDED_OPTIONS = frozenset({"store", "force", "scheduler", "shard", "watch"})


class Step(TypedDict):
    """The keys are part of the store's format."""

    command: str
    options: dict[str, Any]  # by parameter name, with absolute paths and without the store


def build_step(command: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Step:
    """Describe a call of `function`, which may be a dataclass, by its non-default `arguments`."""
    parameters = signature(function).parameters
    options = {
        name: to_plain_value(arguments[name])
        for name, parameter in parameters.items()
        if name in arguments.keys() - _UNRECORDED_OPTIONS
        and not is_default_value(arguments[name], parameter.default)
    }
    return {"command": command, "options": resolve_option_paths(options, parameters, Path())}


def to_plain_value(value: Any) -> Any:
    """Convert an argument to the types of JSON and TOML. Another object becomes a placeholder."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {
            str(key): "" if item is None else to_plain_value(item) for key, item in value.items()
        }
    if isinstance(value, Sequence):
        return [to_plain_value(item) for item in value]
    return DATAFRAME_PLACEHOLDER if isinstance(value, pd.DataFrame) else f"<{type(value).__name__}>"


def resolve_option_paths(
    options: Mapping[str, Any], parameters: Mapping[str, Parameter], directory: Path
) -> dict[str, Any]:
    """Return the plain `options` with absolute paths. Relative ones start from `directory`."""

    def resolve_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_value(name, item) for item in value]
        if not isinstance(value, str) or value == DATAFRAME_PLACEHOLDER:
            return value
        if name.endswith(("model", "encoder")):
            return _resolve_model_path(value, directory)
        is_path = is_speaker_table(value) if name == "speaker" else True
        return str(resolve_step_path(value, directory)) if is_path else value

    return {
        name: resolve_value(name, value) if is_path_option(parameters[name]) else value
        for name, value in options.items()
    }


def is_path_option(parameter: Parameter) -> bool:
    return accepts_path(parameter.annotation) or parameter.name == "encoder"


def resolve_step_path(path: str, directory: Path) -> Path:
    """Return the absolute `path`, from `directory`. A link to a file is not followed."""
    resolve_local_path(path)  # for its validation
    joined = resolve_local_path(directory / os.path.expanduser(path))
    is_directory = os.path.isdir(joined)
    return joined.resolve() if is_directory else joined.parent.resolve() / joined.name


def iter_input_paths(step: Step) -> Iterator[tuple[str, Path]]:
    """Yield the option name and the path of each file or directory that `step` reads."""
    for name, value in step["options"].items():
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str) or name in (OUTPUT_OPTION, "pattern"):
                continue
            path = split_variant(item.removeprefix(TEXT_MODEL_PREFIX))[0]
            if os.path.isabs(path) or path == DATAFRAME_PLACEHOLDER:
                yield name, Path(path)


def _resolve_model_path(model: str, directory: Path) -> str:
    """Return `model` with an absolute path if it is a local checkpoint, and otherwise unchanged."""
    prefix = TEXT_MODEL_PREFIX if model.startswith(TEXT_MODEL_PREFIX) else ""
    name, variant = split_variant(model.removeprefix(prefix))
    if not name or name in (*BUILT_IN_MODELS, *MODEL_ALIASES) or is_text_model(name):
        return model
    if name.startswith((".", "~")) or os.path.exists(directory / name):
        return f"{prefix}{resolve_step_path(name, directory)}{variant}"
    return model
