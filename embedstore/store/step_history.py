"""The record of the steps that built a store, from which a run writes its study file."""

import functools
import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import NamedTuple, TypedDict

from embedstore.paths import resolve_local_path
from embedstore.store import storage
from embedstore.store.steps import DATAFRAME_PLACEHOLDER, Step, build_step

STEPS_DIRECTORY = "steps"
_START_STEM = "start"  # of the file which shows that the history began with an empty store

type StepRedactor = Callable[[Step], Step | None]  # returns None to delete the step


class StepRecord(TypedDict):
    """The keys are part of the store's format."""

    step: Step
    input: str  # the id of an extraction's source, or the checksum of a table
    changes_catalog: bool  # whether an extraction added segments or changed any of their cells
    diarization: list[Step]  # the `segment` steps that wrote an extraction's turn files


class StepHistory(NamedTuple):
    records: list[StepRecord]  # oldest first
    is_complete: bool  # False if an earlier release created the store, or a record is corrupt


def read_step_history(store: Path) -> StepHistory:
    contents, invalid_paths = storage.read_verified_json(store / STEPS_DIRECTORY)
    records = [content for path, content in contents.items() if _get_stem(path) != _START_STEM]
    return StepHistory(records, len(records) < len(contents) and not invalid_paths)


def start_step_history(store: Path) -> None:
    """Record that `store` has no segments yet, so that its history will be complete."""
    storage.publish_json(store / STEPS_DIRECTORY, _START_STEM, {})


def append_step_record(store: Path, record: StepRecord) -> None:
    """Publish `record`, unless it repeats the last one."""
    if read_step_history(store).records[-1:] == [record]:
        return
    stems = map(_get_stem, storage.list_published(store / STEPS_DIRECTORY).present)
    last_number = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
    storage.publish_json(store / STEPS_DIRECTORY, f"{last_number + 1:010}", record)


def build_table_record(step: Step) -> StepRecord:
    """Return the record of a `label` or `import` step, with its table's current checksum."""
    table = step["options"]["table"]
    is_readable = table != DATAFRAME_PLACEHOLDER and os.path.isfile(table)  # not a pipe
    checksum = storage.compute_checksum(Path(table)) if is_readable else ""
    return {"step": step, "input": checksum, "changes_catalog": False, "diarization": []}


def with_table_record[**P, R](command: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function of `store` and `table`, so that each successful call is recorded."""

    def decorator(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
            result = function(*arguments, **options)
            bound = signature(function).bind(*arguments, **options).arguments
            record = build_table_record(build_step(command, function, bound))
            append_step_record(resolve_local_path(bound["store"]), record)
            return result

        return wrapper

    return decorator


def redact_step_history(store: Path, redact_step: StepRedactor) -> None:
    """Apply `redact_step` to every record. A corrupt one could contain anything, and is deleted."""
    contents, invalid_paths = storage.read_verified_json(store / STEPS_DIRECTORY)
    for path, record in contents.items():
        if _get_stem(path) == _START_STEM:
            if invalid_paths:  # the history is no longer complete
                storage.delete_published(path)
            continue
        diarization = list(filter(None, map(redact_step, record["diarization"])))
        redacted = record | {"step": redact_step(record["step"]), "diarization": diarization}
        if redacted != record:
            if redacted["step"]:
                storage.publish_json(path.parent, _get_stem(path), redacted)
            storage.delete_published(path)
    for path in invalid_paths:
        storage.delete_published(path)


def _get_stem(path: Path) -> str:
    return path.name.partition("-")[0]
