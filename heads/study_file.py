"""Parse a study file, and validate its steps against the signatures of their functions."""

import difflib
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, NamedTuple

from embedstore import corpora
from embedstore.arguments import coerce_argument
from embedstore.errors import EmbedstoreError, SourceError, UsageError, validate_seed
from embedstore.extraction.extract import extract
from embedstore.extraction.interview_diarization import segment
from embedstore.extraction.options import ExtractOptions
from embedstore.heads.finetune import finetune
from embedstore.heads.finetuning.options import FinetuneOptions
from embedstore.heads.models.inputs import parse_poolings
from embedstore.heads.runs.study_export import COMMAND_KEY, STEP_KEY
from embedstore.heads.selection.grid import resolve_heads
from embedstore.heads.selection.options import SweepOptions
from embedstore.heads.sweep import sweep, train
from embedstore.maintenance.feature_import import import_features
from embedstore.maintenance.label import label
from embedstore.option_names import format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store.steps import (
    OUTPUT_OPTION,
    Step,
    iter_input_paths,
    resolve_option_paths,
    resolve_step_path,
)
from embedstore.tables import resolve_source_path

STEP_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "segment": segment,
    "extract": extract,
    "label": label,
    "import": import_features,
    "sweep": sweep,
    "train": train,
    "finetune": finetune,
}
_STORE_KEY = "store"
_COMMAND_LINE_ALIASES = {"heads": "head"}  # for a function that has only the second
# With these, a step would never end, or would not write what the next one reads.
_UNSUPPORTED_OPTIONS = ("dry_run", "watch", "shard", "pcm")


class StudyPlan(NamedTuple):
    """A validated study file."""

    path: Path
    store: Path | None  # None only if no step needs one
    steps: list[Step]


def load_study(study: PathLike, store: PathLike | None) -> StudyPlan:
    """Parse and validate the file `study`. `store` overrides the one that it names."""
    path = resolve_source_path(study)
    document = _parse_document(path)
    store_path = None if store is None else resolve_local_path(store)
    if store is None and _STORE_KEY in document:
        store_path = resolve_step_path(document[_STORE_KEY], path.parent)

    steps: list[Step] = []
    created_paths = [store_path] if store_path else []
    for number, table in enumerate(document[STEP_KEY], 1):
        with add_step_to_errors(path, number, table.get(COMMAND_KEY)):
            step = _parse_step(table, path.parent)
            _validate_inputs_exist(step, created_paths)
            _validate_values(step)
        steps.append(step)
        if output := step["options"].get(OUTPUT_OPTION):
            created_paths.append(Path(output))
    if store_path is None and any(step["command"] != "segment" for step in steps):
        raise UsageError(
            f'{path} names no store. Pass {format_option("store")}, or write store = "NAME.store" '
            "above its first step."
        )
    return StudyPlan(path, store_path, steps)


@contextmanager
def add_step_to_errors(path: Path, number: int, command: object) -> Iterator[None]:
    """Prefix the message of any EmbedstoreError with the file and its step `number`, from 1."""
    try:
        yield
    except EmbedstoreError as error:
        name = f" ({command})" if command in list(STEP_FUNCTIONS) else ""
        error.args = (f"{path.name}, step {number}{name}: {error}",)
        raise


def _parse_document(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, IsADirectoryError) as error:
        raise UsageError(f"{path} is not a TOML file: {error}.") from error
    layout_hint = (
        f'A study file has {_STORE_KEY} = "NAME.store", and then for each step a [[{STEP_KEY}]] '
        f'table with a line such as {COMMAND_KEY} = "extract".'
    )
    for key in document.keys() - {_STORE_KEY, STEP_KEY}:
        raise UsageError(f"{path} has the unknown top-level key {key!r}. {layout_hint}")
    tables = document.get(STEP_KEY)
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise UsageError(f"{path} has no [[{STEP_KEY}]] tables. {layout_hint}")
    if not isinstance(document.get(_STORE_KEY, ""), str):
        raise UsageError(f"{path}: {_STORE_KEY} takes a path, not {document[_STORE_KEY]!r}.")
    return document


def _parse_step(table: Mapping[str, Any], directory: Path) -> Step:
    command = _resolve_command(table.get(COMMAND_KEY))
    parameters = dict(signature(STEP_FUNCTIONS[command]).parameters)
    parameters.pop(_STORE_KEY, None)
    options: dict[str, Any] = {}
    for key, value in table.items():
        if key == COMMAND_KEY:
            continue
        name, is_negated = _resolve_key(key, parameters)
        if name in options:
            raise UsageError(f"The key {key!r} repeats the option {name!r}.")
        value = coerce_argument(name, value, parameters[name].annotation)
        options[name] = not value if is_negated else value
        if name in _UNSUPPORTED_OPTIONS and options[name]:
            raise UsageError(f"The key {key!r} does not apply to a study. Run that command alone.")
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in options:
            raise UsageError(f"The key {name!r} is required.")
    return {"command": command, "options": resolve_option_paths(options, parameters, directory)}


def _resolve_command(name: object) -> str:
    for command, function in STEP_FUNCTIONS.items():
        if name in (command, function.__name__):
            return command
    problem = "is required" if name is None else f"cannot be {name!r}"
    raise UsageError(f"The key {COMMAND_KEY!r} {problem}.{_format_choices(name, STEP_FUNCTIONS)}")


def _resolve_key(key: str, parameters: Mapping[str, Parameter]) -> tuple[str, bool]:
    """Return the parameter that `key` spells, and whether it negates it, as `no-balance` does."""
    name = key.removeprefix("--").replace("-", "_")
    for spelling in (name, _COMMAND_LINE_ALIASES.get(name, name)):
        if spelling in parameters:
            return spelling, False
    flag = name.removeprefix("no_")
    if flag in parameters and parameters[flag].annotation is bool:
        return flag, True
    if name == _STORE_KEY:
        raise UsageError(f"All steps share one {_STORE_KEY}. Move that key above the first step.")
    raise UsageError(f"Unknown key {key!r}.{_format_choices(name, parameters)}")


def _format_choices(name: object, choices: Iterable[str]) -> str:
    if close_names := difflib.get_close_matches(str(name), list(choices), n=1):
        return f" Did you mean {close_names[0]!r}?"
    return f" Use one of: {', '.join(choices)}."


def _validate_inputs_exist(step: Step, created_paths: list[Path]) -> None:
    """`created_paths` are the directories that earlier steps will write."""
    for name, path in iter_input_paths(step):
        if not (os.path.exists(path) or any(map(path.is_relative_to, created_paths))):
            raise SourceError(f"The key {name!r} names {path}, which does not exist.")


def _validate_values(step: Step) -> None:
    """Apply the checks of the step's command that need neither a store nor a model."""
    options = dict(step["options"])
    match step["command"]:
        case "extract":
            del options["source"]
            corpora.validate_read_options(ExtractOptions(**options).read_options)
        case "segment" | "label":
            names = options.keys() & {"times", "dates", "track", "pattern"}
            corpora.validate_read_options(corpora.ReadOptions(**{n: options[n] for n in names}))
        case "sweep" | "train":
            sweep_options = SweepOptions(**options)
            if step["command"] == "train":
                sweep_options.validate_for_training()
            validate_seed(sweep_options.seed)
            parse_poolings(sweep_options.pooling)
            resolve_heads(sweep_options.heads, is_regression=False)
        case "finetune":
            finetune_options = FinetuneOptions(**options)
            validate_seed(finetune_options.seed)
            parse_poolings(finetune_options.pooling)
            _ = finetune_options.phases  # parsing validates the schedule
