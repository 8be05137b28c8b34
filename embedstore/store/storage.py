"""Immutable files: written under a temporary name, then published under one with their checksum.

Each published file has an empty commit marker, which is created after the file and deleted before
it, so a marker without its file reveals a loss. A second marker in the store's audit directory
survives a copy that loses the file together with its neighbours.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from embedstore import processes
from embedstore.errors import add_path_to_disk_errors
from embedstore.paths import STORE_MARKER_FILENAME

AUDIT_DIRECTORY = "audit"  # sorts first, so that an interrupted copy includes it
TEMP_PREFIX = ".tmp-"
COMMIT_MARKER_SUFFIX = ".ok"
CORRUPT_SUFFIX = ".damaged"  # a quarantined part, kept until its rows have been encoded again
STALE_TEMP_SECONDS = 24 * 3600
HEARTBEAT_TIMEOUT_SECONDS = 120  # longer than NFS caches a file's attributes

_PUBLISHED_NAME = re.compile(r"[0-9a-z-]+-([0-9a-f]{16})\.(json|parquet|zarr|h5|index)")
_MAX_PATH_DEPTH = 4  # features/ID/parts/PART is the deepest published path in a store
_HEARTBEAT_INTERVAL_SECONDS = 15
_READ_BLOCK_BYTES = 1 << 20

_cleaned_directories: set[Path] = set()  # those whose stale temporary files this process deleted


class PublishedFiles(NamedTuple):
    """The published files of a directory, in name order."""

    present: list[Path]
    lost: list[Path]  # have a commit marker, but do not exist


class VerifiedJsonFiles(NamedTuple):
    """The published JSON files of a directory, in name order."""

    contents: dict[Path, Any]  # of the files that match their checksums
    invalid_paths: list[Path]  # the lost files, then the corrupt ones


def generate_token() -> str:
    return secrets.token_hex(6)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents, with group access where the parent has it."""
    if not directory.is_dir():
        make_directory(directory.parent)
        with suppress(FileExistsError):
            directory.mkdir()
            _grant_group_access(directory)


@contextmanager
def reserve_temp_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, and delete it afterwards unless it was renamed.

    A process's first call for a directory deletes what killed writers left there.
    """
    make_directory(directory)
    if directory not in _cleaned_directories:
        _cleaned_directories.add(directory)
        delete_stale_temp_files(directory)
    temp_path = directory / f"{TEMP_PREFIX}{processes.get_process_tag()}-{generate_token()}"
    try:
        with add_path_to_disk_errors(directory):
            yield temp_path
    finally:
        delete_path(temp_path)


def publish_file(temp_path: Path, stem: str, suffix: str) -> Path:
    """Sync a file or directory, rename it to `STEM-CHECKSUM.SUFFIX` and add its commit markers."""
    path = temp_path.with_name(f"{stem}-{compute_checksum(temp_path)}{suffix}")
    replace_durably(temp_path, path)
    for marker_path in _get_marker_paths(path):
        make_directory(marker_path.parent)
        with suppress(FileExistsError):
            marker_path.touch(exist_ok=False)
    if not path.exists():  # a concurrent `compact` has already merged it
        remove_commit_markers(path)
    return path


def publish_json(directory: Path, stem: str, value: object, *, indent: int | None = 1) -> Path:
    with reserve_temp_path(directory) as temp_path:
        temp_path.write_text(json.dumps(value, indent=indent))
        return publish_file(temp_path, stem, ".json")


def read_verified_json(directory: Path) -> VerifiedJsonFiles:
    """Parse each published file in `directory` that matches its checksum."""
    present, invalid_paths = list_published(directory)
    contents = {}
    for path in present:
        if is_intact(path):
            contents[path] = json.loads(path.read_bytes())
        else:
            invalid_paths.append(path)
    return VerifiedJsonFiles(contents, invalid_paths)


def write_atomically(path: Path, write_content: Callable[[Path], object]) -> None:
    """Call `write_content` with a temporary path, then move that file or directory to `path`."""
    with reserve_temp_path(path.parent) as temp_path:
        write_content(temp_path)
        replace_durably(temp_path, path)


def write_bytes(path: Path, content: bytes) -> None:
    write_atomically(path, lambda temp_path: temp_path.write_bytes(content))


def serialize_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, default=repr, allow_nan=False).encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, serialize_json(value))


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    def write_npz(temp_path: Path) -> None:
        with temp_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    write_atomically(path, write_npz)


def replace_durably(temp_path: Path, path: Path) -> None:
    """Sync `temp_path` and its contents, rename it to `path`, then sync the parent directory."""
    for member in (temp_path, *temp_path.rglob("*")):
        _grant_group_access(member)
        sync_path(member)
    os.replace(temp_path, path)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with add_path_to_disk_errors(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete_published(path: Path) -> None:
    """Delete a published file, or a directory of them, with the commit markers."""
    with stage_deletion(path):
        pass


@contextmanager
def stage_deletion(path: Path) -> Iterator[Path]:
    """Unpublish `path`, yield the temporary path that it was moved to, then delete it."""
    remove_commit_markers(path)
    with reserve_temp_path(path.parent) as staged_path:
        with suppress(FileNotFoundError):
            os.replace(path, staged_path)  # so that no reader lists a half-deleted directory
        yield staged_path


def delete_stale_temp_files(directory: Path, min_age_seconds: float = STALE_TEMP_SECONDS) -> None:
    """Delete the temporary files of killed writers. For another machine's, only age shows that.

    Another user's files are skipped, unless `min_age_seconds` is 0 and everything must be deleted.
    """
    for path in directory.glob(f"{TEMP_PREFIX}*"):
        try:
            is_expired = time.time() - path.stat().st_mtime >= min_age_seconds
            if is_expired or processes.has_writer_exited(path.name):
                delete_path(path)
        except FileNotFoundError:
            continue
        except PermissionError:
            if not min_age_seconds:
                raise


def delete_path(path: Path) -> None:
    """Delete an unpublished file or directory, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # another process may be deleting it too
        with suppress(FileNotFoundError):
            shutil.rmtree(path)  # raises for whatever the first pass could not delete
    else:
        path.unlink(missing_ok=True)


@contextmanager
def hold_heartbeat_file(path: Path) -> Iterator[float]:
    """Create `path` for the context, and yield the file system's time.

    A lock shows this machine that the holder is alive. Locks may not reach other machines, so a
    thread also updates the file's modification time.
    """
    is_released = threading.Event()

    def send_heartbeats() -> None:
        while not is_released.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                os.utime(path)

    with path.open("xb") as file:
        try:
            _grant_group_access(path)
            with suppress(OSError):  # some network file systems do not support flock
                fcntl.flock(file, fcntl.LOCK_EX)
            threading.Thread(target=send_heartbeats, daemon=True).start()
            yield path.stat().st_mtime
        finally:
            is_released.set()
            with suppress(OSError):
                path.unlink()


def list_live_heartbeat_files(directory: Path, prefix: str, now: float) -> list[Path]:
    """Return the heartbeat files whose holders are alive, and delete the abandoned ones."""
    live_paths = []
    for path in directory.glob(f"{prefix}*"):
        with suppress(FileNotFoundError):
            is_expired = now - path.stat().st_mtime > HEARTBEAT_TIMEOUT_SECONDS
            is_abandoned = is_expired or processes.has_writer_exited(path.name)
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_live = not (is_abandoned or processes.parse_local_process_id(path.name))
            except BlockingIOError:
                is_live = True
            except OSError:  # there are no locks, or the file is another user's
                is_live = not is_abandoned and path.exists()
            if is_live:
                live_paths.append(path)
            elif is_abandoned:
                with suppress(OSError):
                    path.unlink()
    return live_paths


def can_delete(path: Path) -> bool:
    directories = [path.parent, *(Path(directory) for directory, _, _ in os.walk(path))]
    return all(os.access(directory, os.W_OK) for directory in directories)


def get_commit_marker_path(path: Path) -> Path:
    return path.with_name(path.name + COMMIT_MARKER_SUFFIX)


def get_quarantine_path(path: Path) -> Path:
    return path.with_name(path.name + CORRUPT_SUFFIX)


def is_committed(path: Path) -> bool:
    """Return whether the writer of `path` has finished publishing it."""
    return get_commit_marker_path(path).exists()


def remove_commit_markers(path: Path) -> None:
    """Remove the markers of a published file, or of all published files under a directory."""
    for marker_path in reversed(_get_marker_paths(path)):
        marker_path.unlink(missing_ok=True)
    if not _PUBLISHED_NAME.fullmatch(path.name):
        for audited_path in list_audited_files(path):
            remove_commit_markers(audited_path)


def list_names(directory: Path) -> set[str]:
    """Return the names in `directory`, except temporary ones. A missing directory has none."""
    try:
        return {name for name in os.listdir(directory) if not name.startswith(TEMP_PREFIX)}
    except FileNotFoundError:
        return set()


def list_published(directory: Path) -> PublishedFiles:
    # During a merge, one listing can miss both the merged file and the files that it replaces.
    previous_names = None
    while (names := list_names(directory)) != previous_names:
        previous_names = names
    expected_names = sorted({name.removesuffix(COMMIT_MARKER_SUFFIX) for name in names})
    paths = [directory / name for name in expected_names if _PUBLISHED_NAME.fullmatch(name)]
    return PublishedFiles(
        present=[path for path in paths if path.name in names],
        lost=[path for path in paths if path.name not in names],
    )


def list_audited_files(directory: Path) -> list[Path]:
    """Return the files that the store's audit directory expects in or below `directory`."""
    store = _find_store_root(directory)
    if store is None:
        return []
    # An audit marker is named after the file's relative path, with "+" in place of "/".
    prefix = "".join(f"{component}+" for component in directory.relative_to(store).parts)
    paths = [
        store / name.removesuffix(COMMIT_MARKER_SUFFIX).replace("+", "/")
        for name in sorted(list_names(store / AUDIT_DIRECTORY))
        if name.startswith(prefix) and name[0] not in ".+" and "+" in name
    ]
    return [
        path for path in paths if _PUBLISHED_NAME.fullmatch(path.name) and ".." not in path.parts
    ]


def find_lost_files(directory: Path) -> list[Path]:
    """Return the missing audited files under `directory`, with or without commit markers."""
    # The audit marker is checked again, because a writer removes it just before deleting the file.
    return [
        path
        for path in list_audited_files(directory)
        if not path.exists() and _get_marker_paths(path)[-1].exists()
    ]


def is_intact(path: Path) -> bool:
    """Return whether a published file matches the checksum in its name."""
    return path.stem.endswith(compute_checksum(path))


def compute_checksum(path: Path) -> str:
    """Return the XXH3-64 of a file, or of a directory's sorted relative paths and contents."""
    digest = xxhash.xxh3_64()
    for member in _list_files(path):
        if member != path:
            digest.update(member.relative_to(path).as_posix().encode())
        with member.open("rb") as file:
            while block := file.read(_READ_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def compute_size(path: Path) -> int:
    """Return the size in bytes of a file, or of all files under a directory."""
    total_bytes = 0
    for member in _list_files(path):
        with suppress(FileNotFoundError):  # a writer may be merging
            total_bytes += member.stat().st_size
    return total_bytes


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [
        Path(directory, filename)
        for directory, _, filenames in os.walk(path)
        for filename in filenames
        if not filename.startswith(".")  # file browsers add hidden files to any directory
    ]
    return sorted(files, key=Path.as_posix)


def _find_store_root(path: Path) -> Path | None:
    for directory in (path, *path.parents[:_MAX_PATH_DEPTH]):
        if os.path.exists(directory / STORE_MARKER_FILENAME):
            return directory
    return None


def _get_marker_paths(path: Path) -> list[Path]:
    """Return the commit marker of `path` and, in a store but not its cache, the audit marker."""
    marker_paths = [get_commit_marker_path(path)]
    if store := _find_store_root(path.parent):
        components = path.relative_to(store).parts
        if components[0] != "cache":
            audit_path = store / AUDIT_DIRECTORY / "+".join(components)
            marker_paths.append(get_commit_marker_path(audit_path))
    return marker_paths


def _grant_group_access(path: Path) -> None:
    """Give the group the owner's permissions on `path`, if the parent is group-writable."""
    if path.parent.stat().st_mode & stat.S_IWGRP:
        mode = stat.S_IMODE(path.stat().st_mode)
        with suppress(PermissionError):  # some network file systems have no modes
            path.chmod(mode | (mode & stat.S_IRWXU) >> 3)
