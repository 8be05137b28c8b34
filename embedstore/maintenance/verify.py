"""`verify`: check a store, and repair a corrupt part by encoding its corrupt rows again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.errors import EmbedstoreError, SourceError, StoreError, UsageError
from embedstore.extraction import backfill
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.maintenance import integrity
from embedstore.maintenance.results import VerifyResult
from embedstore.message_log import MessageLog
from embedstore.option_names import format_command, format_option
from embedstore.paths import STORE_MARKER_FILENAME, PathLike
from embedstore.store import conditions, layout, leases, segment_audio, storage
from embedstore.store.feature_sets import FeatureSetSpec, read_specs
from embedstore.store.part_writer import PartSelection, merge_parts
from embedstore.store.parts import (
    FeaturePart,
    find_corrupt_rows,
    get_part_format,
    parse_array_names,
)
from embedstore.store.reader import Store
from embedstore.text import is_in


def verify(
    store: PathLike,
    *,
    repair: bool = False,
    accept_losses: bool = False,
    device: str = defaults.DEVICE,
) -> VerifyResult:
    """Check every file of a store against its checksum, and find missing files.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    repair : bool
        Keep the intact rows of corrupt parts, and encode the corrupt and missing rows again.
        This needs their audio and their model.
    accept_losses : bool
        First remove the records of missing files, so that they are no longer reported.
    device : str
        The device that `repair` encodes on, such as `"cpu"`, `"cuda"` or `"auto"`.

    Returns
    -------
    VerifyResult
        Whether the store is intact, and its problems. Damage is reported here, not raised.

    Raises
    ------
    StoreError
        If `store` is not a store, or has a newer format.
    UsageError
        If both `repair` and `accept_losses` are set.
    """
    if repair and accept_losses:
        raise UsageError(
            f"Pass {format_option('repair', True)} first, and then "
            f"{format_option('accept_losses', True)} for what it cannot repair."
        )
    store_path = layout.resolve_existing_store(store)
    if accept_losses:
        integrity.accept_losses(store_path)
    initial_result = integrity.check_integrity(store_path)
    if not repair:
        return initial_result
    if initial_result["ok"]:
        return {**initial_result, "repaired": [], "encoded": 0}

    notes = MessageLog()
    problems = initial_result["problems"]
    problem_paths = [Path(problem["path"]) for problem in problems]
    with leases.hold_writer_lease(store_path, "verify"):
        encoded_count = _repair_files(store_path, problem_paths, device, notes)
    final_result = integrity.check_integrity(store_path)
    remaining_paths = {problem["path"] for problem in final_result["problems"]}
    repaired = [problem for problem in problems if problem["path"] not in remaining_paths]
    return {**final_result, "repaired": repaired, "encoded": encoded_count, "notes": list(notes)}


def _repair_files(store: Path, paths: Sequence[Path], device: str, notes: MessageLog) -> int:
    """Repair the version marker and parts among `paths`, and return the segments encoded."""
    if store / STORE_MARKER_FILENAME in paths:
        layout.write_version_marker(store, layout.read_format_version(store))
    part_paths = [path for path in paths if path.parent.name == "parts"]
    for path in part_paths:
        with suppress(FileNotFoundError):
            _quarantine_part(path)
    encoded_count = 0
    for directory in dict.fromkeys(path.parent for path in part_paths):
        try:
            encoded_count += _restore_lost_parts(store, directory, device, notes)
        except EmbedstoreError as error:  # other feature sets may still be repairable
            notes.warn(str(error))
    return encoded_count


def _quarantine_part(path: Path) -> None:
    """Copy a part's intact rows to a new part, and move it aside.

    Its commit marker remains, so it counts as lost until its other rows have been restored.
    """
    storage.make_directory(path.parent)
    storage.get_commit_marker_path(path).touch()
    if not path.exists():
        return
    with suppress(StoreError, EOFError, ValueError):
        part = FeaturePart.from_path(path)
        intact_mask = ~find_corrupt_rows(part)
        if intact_mask.any():
            merge_parts([PartSelection(part, intact_mask)], get_part_format(path))
    path.rename(storage.get_quarantine_path(path))


def _restore_lost_parts(store: Path, parts_directory: Path, device: str, notes: MessageLog) -> int:
    """Compute the rows of a feature set's lost parts, and return the segments encoded."""
    snapshot = Store(store)
    lost_paths = storage.list_published(parts_directory).lost
    specs = read_specs(store, parts_directory.parent.name)
    if not specs:
        raise StoreError(
            f"{parts_directory.parent} has no description. Repeat your extract commands."
        )
    spec = specs[0]
    if spec.is_text:
        notes.warn(
            f"The store has no transcripts from which to restore {spec.name}. Repeat your extract "
            "commands, which embed only the lost texts."
        )
        _delete_lost_parts(lost_paths)
        return 0
    array_names = sorted({name for path in lost_paths for name in parse_array_names(path)})
    lost_keys = _infer_lost_keys(snapshot, spec, array_names)
    available_keys = segment_audio.select_available_keys(snapshot, lost_keys)
    encoded_count = 0
    if "conditions" in spec.identity:  # of any version
        # The store's copy of a segment has neither the pauses nor the format of its recording, so
        # a segment without a source file stays unmeasured until `extract` finds that file.
        decoded_segments = segment_audio.iter_source_audio(snapshot, lost_keys)
        measurements = dict(conditions.measure_segment_conditions(decoded_segments))
        conditions.write_conditions(store, measurements, get_part_format(lost_paths[0]))
    elif len(available_keys):
        target = FeatureSetTarget.from_spec(store, spec, array_names)
        encoded_count = backfill.fill_missing_features(
            snapshot, available_keys, target, device, get_part_format(lost_paths[0])
        )

    unavailable_keys = lost_keys[~is_in(lost_keys, available_keys)]
    try:
        segment_audio.validate_audio_available(snapshot, unavailable_keys)
    except SourceError as error:
        command = format_command("verify", accept_losses=True)
        notes.warn(f"{error} To accept the loss instead, run {command}.")
        return encoded_count
    _delete_lost_parts(lost_paths)
    return encoded_count


def _delete_lost_parts(paths: list[Path]) -> None:
    for path in paths:
        storage.delete_published(storage.get_quarantine_path(path))
        storage.delete_published(path)


def _infer_lost_keys(snapshot: Store, spec: FeatureSetSpec, array_names: list[str]) -> pd.Series:
    """Return the keys that a lost part may have contained, since its key list is lost with it.

    They belong to a source that the feature set still partly covers, or have no features at all.
    If the feature set covers nothing, any key qualifies.
    """
    segments = snapshot.segments
    features = snapshot.get_features_by_spec(spec)
    covered_sources = segments["source"][features.covered()]
    in_covered_source = is_in(segments["source"], covered_sources).to_numpy()
    coverage_masks = [snapshot.features(other.id).covered() for other in snapshot.specs]
    has_no_features = ~np.any(coverage_masks, axis=0)
    candidate_mask = in_covered_source | has_no_features | covered_sources.empty
    complete_mask = np.all([features.covered(name) for name in array_names], axis=0)
    return segments["key"][candidate_mask & ~complete_mask]
