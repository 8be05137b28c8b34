"""Walk a source's directory tree, and recognize audio files by their suffix."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from embedstore.errors import SourceError
from embedstore.paths import STORE_MARKER_FILENAME

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd"),
    *(".sph", ".nist", ".flac", ".wv", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ac3", ".eac3"),
    *(".ogg", ".oga", ".opus", ".spx", ".wma", ".amr", ".dss", ".mka"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf"),
    *(".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob", ".mxf", ".flv", ".ogv", ".dv"),
)
_IGNORED_PREFIXES = (".", "~$")  # Hidden files, and Microsoft Office's lock files.
_IGNORED_NAMES = ("__MACOSX", "lost+found")


def has_audio_suffix(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def walk_files(
    directory: Path, max_depth: int = 64, ancestors: frozenset[str] = frozenset()
) -> Iterator[Path]:
    """Yield the files under `directory` in name order, except hidden files and stores.

    Symbolic links are followed. `ancestors` has the real paths above, to break cycles.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors or max_depth < 1:
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise SourceError(f"Cannot list {directory}: {error.strerror}.") from error
    if any(entry.name == STORE_MARKER_FILENAME for entry in entries):
        return
    for entry in entries:
        if entry.name.startswith(_IGNORED_PREFIXES) or entry.name in _IGNORED_NAMES:
            continue
        if entry.is_dir():
            yield from walk_files(Path(entry.path), max_depth - 1, ancestors | {real_path})
        else:
            yield Path(entry.path)


def has_matching_file(source: Path, pattern: re.Pattern[str], max_depth: int) -> bool:
    """Return whether `source` is, or contains, a file whose path matches `pattern`."""
    paths = walk_files(source, max_depth) if source.is_dir() else [source]
    return any(pattern.search(path.as_posix()) for path in paths)
