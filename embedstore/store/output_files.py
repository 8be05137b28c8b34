"""Write a command's output outside any store, where `forget` would never find a leftover copy.

A file is anonymous until it is complete, so a killed process leaves nothing. Where the file system
has no anonymous files, the temporary name is `NAME.unfinished`: it is conspicuous, and repeating
the command removes it.
"""

import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from embedstore.errors import add_path_to_disk_errors
from embedstore.store import storage

_O_TMPFILE = getattr(os, "O_TMPFILE", 0)
_OWNER_ONLY_MODE = 0o600
_DEFAULT_MODE = 0o666


@contextmanager
def open_output_file(path: Path, mode: int = _OWNER_ONLY_MODE) -> Iterator[IO[bytes]]:
    """Yield a file with the permissions `mode`, which replaces `path` on success."""
    with _reserve_unfinished_path(path) as temp_path:
        with _open_unfinished_file(path.parent, temp_path, mode) as file:
            yield file
            _sync_file(file)
            if not temp_path.exists():
                _link_anonymous_file(file, temp_path)
        os.replace(temp_path, path)


def write_output_file(path: Path, content: bytes, mode: int = _DEFAULT_MODE) -> None:
    with open_output_file(path, mode) as file:
        file.write(content)


def write_output_directory(path: Path, contents: Mapping[str, bytes | Path]) -> None:
    """Create `path`, for its owner only. `contents` maps relative paths to bytes or to a file."""
    with _reserve_unfinished_path(path) as temp_directory, ExitStack() as stack:
        files = {}
        for name, content in contents.items():
            temp_path = temp_directory / name
            file = stack.enter_context(_open_unfinished_file(path.parent, temp_path, _DEFAULT_MODE))
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source:
                shutil.copyfileobj(source, file)
            _sync_file(file)
            files[temp_path] = file
        for temp_path, file in files.items():
            if not temp_path.exists():
                _make_private_directory(temp_path.parent)
                _link_anonymous_file(file, temp_path)
        os.replace(temp_directory, path)


@contextmanager
def _reserve_unfinished_path(path: Path) -> Iterator[Path]:
    temp_path = path.with_name(f"{path.name}.unfinished")
    with add_path_to_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.delete_path(temp_path)
        try:
            yield temp_path
            storage.sync_path(path.parent)
        finally:
            storage.delete_path(temp_path)


def _open_unfinished_file(directory: Path, fallback_path: Path, mode: int) -> IO[bytes]:
    """Open an anonymous file in `directory`, or else create `fallback_path`."""
    try:
        descriptor = os.open(directory, _O_TMPFILE | os.O_RDWR, mode)
    except OSError:  # macOS and network file systems have no O_TMPFILE
        _make_private_directory(fallback_path.parent)
        descriptor = os.open(fallback_path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
    return open(descriptor, "w+b")


def _make_private_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_private_directory(directory.parent)
        directory.mkdir(mode=0o700)


def _sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _link_anonymous_file(file: IO[bytes], path: Path) -> None:
    # With src_dir_fd, Python calls linkat, which follows the /proc symlink.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
