"""Check every byte of a store against its checksums, and find its missing files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embedstore.errors import StoreError
from embedstore.maintenance.results import IntegrityProblem, VerifyResult
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.store import checksum_manifest, layout, missing_codes, storage, tombstones
from embedstore.store.catalog import Catalog
from embedstore.store.parts import FeaturePart, find_corrupt_rows
from embedstore.store.reader import Store
from embedstore.store.step_history import STEPS_DIRECTORY


@dataclass
class _FileScan:
    """The outcome of verifying the checksums of a store's files."""

    file_count: int = 0
    lost_paths: list[Path] = field(default_factory=list)
    corrupt_paths: list[Path] = field(default_factory=list)

    def has_lost_file_in(self, directory: Path) -> bool:
        return any(path.parent == directory for path in self.lost_paths)


def check_integrity(store: Path) -> VerifyResult:
    problems = []
    if not layout.has_version_marker(store, layout.read_format_version(store)):
        problems.append(_make_problem(store / STORE_MARKER_FILENAME, "it was changed"))
    scan = _scan_files(store)
    for run_directory in layout.list_run_directories(store):
        if checksum_manifest.is_manifest_missing(run_directory) and not scan.has_lost_file_in(
            run_directory
        ):
            reason = "its checksum manifest is missing, so other files may be missing too"
            problems.append(_make_problem(run_directory, reason))
    problems += [_make_problem(path, "it is missing") for path in scan.lost_paths]

    try:
        snapshot = Store(store)
    except StoreError:
        if not problems and not scan.corrupt_paths:
            raise
        snapshot = None
    problems += [_describe_corrupt_file(path, snapshot) for path in scan.corrupt_paths]
    if snapshot:
        for path in snapshot.find_lost_deltas():
            if path not in scan.lost_paths:
                problems.append(_make_problem(path, "it is missing"))
        if not problems:
            problems += _check_catalog_matches_parts(snapshot)
    return {"ok": not problems, "files": scan.file_count, "problems": problems}


def accept_losses(store: Path) -> None:
    """Remove every record of the store's missing files, so that they are no longer reported."""
    for path in _find_lost_files(store):
        storage.delete_published(storage.get_quarantine_path(path))
        storage.remove_commit_markers(path)
    for run_directory in layout.list_run_directories(store):
        if checksum_manifest.is_manifest_missing(run_directory):
            checksum_manifest.update_manifest(run_directory)
        checksums = checksum_manifest.read_checksums(run_directory)
        if lost_paths := [path for path in checksums if not path.exists()]:
            checksum_manifest.remove_entries(run_directory, lost_paths)
    catalog = Catalog(store)
    if catalog.find_lost_deltas():
        catalog.fill_sequence_gaps()


def _scan_files(store: Path) -> _FileScan:
    scan = _FileScan(lost_paths=_find_lost_files(store))
    for run_directory in layout.list_run_directories(store):
        scan.file_count += len(checksum_manifest.read_checksums(run_directory))
        for path in checksum_manifest.find_mismatched_files(run_directory):
            if path.exists():
                scan.corrupt_paths.append(path)
            else:
                scan.lost_paths.append(path)
    for directory in store.glob("features/[!.]*/"):
        expects_spec = scan.has_lost_file_in(directory) or storage.list_published(directory).present
        if storage.list_names(directory / "parts") and not expects_spec:
            scan.lost_paths.append(directory / "set-*.json")
    for directory in _list_publishing_directories(store):
        for path in storage.list_published(directory).present:
            scan.file_count += 1
            with suppress(FileNotFoundError):  # a concurrent merge may delete the file
                if not storage.is_intact(path) and path.exists():
                    scan.corrupt_paths.append(path)
    return scan


def _list_publishing_directories(store: Path) -> list[Path]:
    """Return every directory that can contain published files, except the cache."""
    return [
        store / "catalog",
        store / tombstones.TOMBSTONE_DIRECTORY,
        store / missing_codes.MISSING_CODES_DIRECTORY,
        store / STEPS_DIRECTORY,
        *store.glob("features/[!.]*/"),
        *layout.list_parts_directories(store),
        *layout.list_run_directories(store),
    ]


def _find_lost_files(store: Path) -> list[Path]:
    """Return the missing files that have a commit marker or an audit marker."""
    lost_paths: set[Path] = set()
    for directory in _list_publishing_directories(store):
        lost_paths.update(storage.list_published(directory).lost)
    return sorted(lost_paths.union(storage.find_lost_files(store)))


def _describe_corrupt_file(path: Path, snapshot: Store | None) -> IntegrityProblem:
    problem = _make_problem(path, "it does not match its checksum")
    if snapshot and path.parent.name == "parts":
        with suppress(StoreError, EOFError, ValueError):
            part = FeaturePart.from_path(path)
            corrupt_mask = snapshot.segments["key"].isin(part.hex_keys[find_corrupt_rows(part)])
            problem["segments"] = snapshot.segments["id"][corrupt_mask].tolist()
    return problem


def _check_catalog_matches_parts(snapshot: Store) -> Iterator[IntegrityProblem]:
    """Report segments without vectors, and vectors without a catalog."""
    feature_sets = [snapshot.features(spec.id) for spec in snapshot.specs]
    covered_mask = np.zeros(len(snapshot.segments), bool)
    for features in feature_sets:
        covered_mask |= features.covered()
    if feature_sets and all(features.spec.is_text for features in feature_sets):
        covered_mask |= (snapshot.text_keys == "").to_numpy()  # no words, so no vector is expected
    if segment_ids := snapshot.segments["id"][~covered_mask].tolist():
        reason = (
            f"{len(segment_ids)} segments have no features at all; repeat their extract command"
        )
        yield {"path": str(snapshot.path), "reason": reason, "segments": segment_ids}
    if not snapshot.delta_names and any(features.coverage.parts for features in feature_sets):
        yield _make_problem(snapshot.path / "catalog", "it is missing")


def _make_problem(path: Path, reason: str) -> IntegrityProblem:
    return {"path": str(path), "reason": reason}
