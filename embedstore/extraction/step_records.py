"""Record the steps of `segment`, beside its turn files, and those of `extract`, in the store."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import TypedDict

from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.diarization.results import DiarizationResult
from embedstore.extraction.catalog_diff import CatalogDiff
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.source_segments import SourceSegments
from embedstore.store import step_history
from embedstore.store.output_files import write_output_file
from embedstore.store.steps import (
    DATAFRAME_PLACEHOLDER,
    OUTPUT_OPTION,
    Step,
    build_step,
    iter_input_paths,
)

_SIDECAR_PREFIX = ".segment-"

type _FileStatuses = dict[Path, tuple[int, int]]  # the size and the modification time


class _SegmentSidecar(TypedDict):
    """A hidden file in the output directory of `segment`. There is one for each source."""

    step: Step
    signature: str  # of the audio files that the step read
    result: DiarizationResult


def with_segment_record[**P](
    function: Callable[P, DiarizationResult],
) -> Callable[P, DiarizationResult]:
    """Decorate `segment`, so that each successful call writes its sidecar."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> DiarizationResult:
        bound = signature(function).bind(*arguments, **options).arguments
        step = build_step("segment", function, bound)
        # Read first, so that a recording which arrives during the call does not count as done.
        input_statuses = _read_input_statuses(step)
        result = function(*arguments, **options)
        sidecar = _SegmentSidecar(
            step=step, signature=_compute_audio_signature(input_statuses, result), result=result
        )
        write_output_file(_get_sidecar_path(step), json.dumps(sidecar).encode())
        return result

    return wrapper


def read_finished_diarization(step: Step) -> DiarizationResult | None:
    """Return the result of the `segment` step if it ran on the current audio, and else None."""
    sidecar = _read_sidecar(_get_sidecar_path(step))
    if sidecar is None or sidecar["step"] != step:
        return None
    result = sidecar["result"]
    has_turn_files = all(os.path.exists(recording["turns"]) for recording in result["recordings"])
    is_current = sidecar["signature"] == _compute_audio_signature(
        _read_input_statuses(step), result
    )
    return result if has_turn_files and is_current else None


def record_extraction(
    store: Path,
    listed: SourceSegments,
    options: ExtractOptions,
    model_origins: Sequence[str],
    diff: CatalogDiff,
) -> None:
    """Record an extraction before it writes the catalog, so that an interrupted one counts too."""
    location = listed.source.location
    step = build_step("extract", ExtractOptions, vars(options) | {"model": model_origins})
    source = str(location) if location.exists() else DATAFRAME_PLACEHOLDER
    step["options"] = {"source": source, **step["options"]}
    changes_catalog = any(
        updates.drop(columns=["source", "id"]).notna().any(axis=None)
        for updates in (diff.listing_updates, diff.label_updates)
    )
    diarization = []
    if listed.source.listing.is_diarized:
        diarization = _find_segment_steps(Path(step["options"].get("turns", location)))
    record = step_history.StepRecord(
        step=step,
        input=listed.identity.source_id,
        changes_catalog=changes_catalog,
        diarization=diarization,
    )
    if not listed.catalog.delta_paths:
        step_history.start_step_history(store)
    records = step_history.read_step_history(store).records
    if changes_catalog or all(old | {"changes_catalog": False} != record for old in records):
        step_history.append_step_record(store, record)


def _find_segment_steps(turns: Path) -> list[Step]:
    """Return the steps whose output directory is, contains or is inside the location `turns`."""
    pattern = f"{_SIDECAR_PREFIX}*.json"
    paths = sorted(turns.rglob(pattern))
    for directory in turns.parents:
        paths = paths or sorted(directory.glob(pattern))
    steps = []
    for path in paths:
        if sidecar := _read_sidecar(path):
            sidecar["step"]["options"][OUTPUT_OPTION] = str(path.parent)  # it may have moved
            steps.append(sidecar["step"])
    return steps


def _read_sidecar(path: Path) -> _SegmentSidecar | None:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _get_sidecar_path(step: Step) -> Path:
    digest = hashlib.sha256(os.fsencode(step["options"]["source"])).hexdigest()[:12]
    return Path(step["options"][OUTPUT_OPTION], f"{_SIDECAR_PREFIX}{digest}.json")


def _read_input_statuses(step: Step) -> _FileStatuses:
    """Return the status of each file that `step` names, and of the audio in each directory."""
    paths: list[Path] = []
    for _, path in iter_input_paths(step):
        paths += filter(has_audio_suffix, walk_files(path)) if os.path.isdir(path) else [path]
    return _read_file_statuses(paths)


def _read_file_statuses(paths: Iterable[Path]) -> _FileStatuses:
    statuses = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            statuses[path] = status.st_size, status.st_mtime_ns
    return statuses


def _compute_audio_signature(input_statuses: _FileStatuses, result: DiarizationResult) -> str:
    """Hash `input_statuses`, and the status of the other files that `result` names."""
    paths = (Path(entry["path"]) for entry in (*result["recordings"], *result["skipped"]))
    digest = hashlib.sha256()
    for path, status in sorted((_read_file_statuses(paths) | input_statuses).items()):
        digest.update(repr((str(path), *status)).encode())
    return digest.hexdigest()
