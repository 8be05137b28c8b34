"""Create a store's directory, recognise one, and check its format version and permissions."""

import errno
import json
import os
import stat
from pathlib import Path

from embedstore.errors import StoreError
from embedstore.option_names import format_command
from embedstore.paths import STORE_MARKER_FILENAME, PathLike, resolve_local_path
from embedstore.store import storage

RUNS_DIRECTORY = "runs"
BASE_FORMAT_VERSION = 1
# The first release's `forget` would miss augmented copies, so it must not open a store with any.
AUGMENTED_FORMAT_VERSION = 2


def resolve_existing_store(store: PathLike) -> Path:
    """Return the absolute path of `store`. Raises StoreError unless this release can read it."""
    read_format_version(store)
    return resolve_local_path(store)


def resolve_writable_store(store: PathLike) -> Path:
    """Return the absolute path of `store`, which must be a store, empty or nonexistent."""
    path = resolve_local_path(store)
    is_occupied = path.is_file() or (path.is_dir() and bool(storage.list_names(path)))
    # Checked second, because a concurrent writer creates the marker before any other file.
    if (path / STORE_MARKER_FILENAME).exists():
        return resolve_existing_store(store)
    if is_occupied:
        raise StoreError(f"{store} is not a store, and is not empty. Choose a new directory.")
    return path


def create_store(store: PathLike) -> Path:
    """Create `store` unless it exists, and return its absolute path."""
    path = resolve_writable_store(store)
    if (path / STORE_MARKER_FILENAME).exists():
        return path
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        path.chmod(0o700)  # voices and diagnoses are private until the owner grants access
    except PermissionError:  # another user created the directory, and chose its permissions
        if path.stat().st_mode & stat.S_IXOTH:
            raise StoreError(
                f"{store} belongs to another user and is accessible to everyone on this machine, "
                "but a store contains voice data. Choose a new directory inside it, or ask its "
                "owner to run chmod o-rwx on it."
            ) from None
    write_version_marker(path, BASE_FORMAT_VERSION)
    return path


def read_format_version(store: PathLike) -> int:
    path = resolve_local_path(store)
    marker_path = path / STORE_MARKER_FILENAME
    try:
        version = json.loads(marker_path.read_bytes())["format"]
    except (FileNotFoundError, NotADirectoryError):
        problem = "is not a store" if path.exists() else "does not exist"
        raise StoreError(f"{store} {problem}. {format_command('extract')} creates one.") from None
    except (ValueError, KeyError, TypeError) as error:
        expected_text = format_version_marker(AUGMENTED_FORMAT_VERSION)
        raise StoreError(f"{marker_path} is corrupt. It should read {expected_text}") from error
    if version not in (BASE_FORMAT_VERSION, AUGMENTED_FORMAT_VERSION):
        raise StoreError(
            f"{store} has format version {version}, and this release reads up to version "
            f"{AUGMENTED_FORMAT_VERSION}. Upgrade embedstore."
        )
    return int(version)


def format_version_marker(version: int) -> str:
    return json.dumps({"format": version}) + "\n"


def has_version_marker(store: Path, version: int) -> bool:
    marker_path = store / STORE_MARKER_FILENAME
    expected_content = format_version_marker(version).encode()
    return marker_path.exists() and marker_path.read_bytes() == expected_content


def write_version_marker(store: Path, version: int) -> None:
    if has_version_marker(store, version):
        return  # uploads lock this file, so it is replaced only when necessary
    storage.write_bytes(store / STORE_MARKER_FILENAME, format_version_marker(version).encode())


def list_run_directories(store: Path) -> list[Path]:
    return sorted(store.glob(f"{RUNS_DIRECTORY}/[!.]*/"))


def list_parts_directories(store: Path) -> list[Path]:
    """Return every feature set's parts directory, even where its spec is missing."""
    return sorted(store.glob("features/[!.]*/parts"))


def is_read_only(directory: Path) -> bool:
    """Return whether this user cannot write to `directory`, or cannot create it."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    return not os.access(existing_path, os.W_OK | os.X_OK)


def validate_deletable(directory: Path) -> None:
    """Raise PermissionError unless this user can list and delete everything in `directory`."""

    def raise_permission_error(error: OSError) -> None:
        if isinstance(error, PermissionError):
            raise error

    for subdirectory, _, _ in os.walk(directory, onerror=raise_permission_error):
        if not os.access(subdirectory, os.W_OK | os.X_OK) and os.path.exists(subdirectory):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), subdirectory)
