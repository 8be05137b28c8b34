"""A run's checksum manifest, `seal-*.json`, which covers files whose names have no checksum."""

from collections.abc import Collection, Mapping
from pathlib import Path

from embedstore.store import storage

RESULT_FILENAME = "result.json"  # a run without it is unfinished
WORK_DIRECTORY = "work"  # an unfinished run's resume state; deleted after the manifest is written
_MANIFEST_STEM = "seal"


def update_manifest(run_directory: Path) -> None:
    """Add the files that the manifest does not list. Existing entries are never recomputed."""
    checksums = read_checksums(run_directory)
    new_checksums = {
        path: storage.compute_checksum(path)
        for path in sorted(run_directory.iterdir())
        if path not in checksums
        and path.name != WORK_DIRECTORY
        and not path.name.startswith((".", f"{_MANIFEST_STEM}-"))
    }
    if new_checksums:
        _replace_manifest(run_directory, checksums | new_checksums)


def remove_entries(run_directory: Path, paths: Collection[Path]) -> None:
    """Remove `paths` from the manifest. Call this before modifying or deleting them."""
    if checksums := read_checksums(run_directory):
        remaining = {path: checksum for path, checksum in checksums.items() if path not in paths}
        _replace_manifest(run_directory, remaining)


def reset_manifest(run_directory: Path) -> None:
    """Mark a run as unfinished and delete its manifest. Call this before repeating the run."""
    storage.make_directory(run_directory / WORK_DIRECTORY)
    _delete_manifests(run_directory)


def read_checksums(run_directory: Path) -> dict[Path, str]:
    """Return each file's checksum according to the intact manifests."""
    manifests = storage.read_verified_json(run_directory).contents.values()
    return {
        run_directory / filename: checksum
        for manifest in manifests
        for filename, checksum in manifest.items()
    }


def find_mismatched_files(run_directory: Path) -> list[Path]:
    """Return the files in the manifest that are missing or modified."""
    return [
        path
        for path, checksum in read_checksums(run_directory).items()
        if not path.exists() or storage.compute_checksum(path) != checksum
    ]


def is_manifest_missing(run_directory: Path) -> bool:
    """Return whether the run is finished but has no manifest."""
    return (
        (run_directory / RESULT_FILENAME).exists()
        and not (run_directory / WORK_DIRECTORY).exists()
        and not storage.list_published(run_directory).present
    )


def _replace_manifest(run_directory: Path, checksums: Mapping[Path, str]) -> None:
    manifest = {path.name: checksums[path] for path in sorted(checksums)}
    manifest_path = storage.publish_json(run_directory, _MANIFEST_STEM, manifest)
    _delete_manifests(run_directory, keep=manifest_path)


def _delete_manifests(run_directory: Path, keep: Path | None = None) -> None:
    present, lost = storage.list_published(run_directory)
    for path in {*present, *lost, *storage.list_audited_files(run_directory)}:
        if path != keep:
            storage.delete_published(path)
