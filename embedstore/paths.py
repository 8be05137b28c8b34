"""Resolve paths on the local file system."""

import importlib.util
import os
import re
from pathlib import Path

from embedstore.errors import ModelError, UsageError

STORE_MARKER_FILENAME = "embedstore.json"  # Every store directory contains this file.

PathLike = str | os.PathLike[str]

# One slash, because Path has already collapsed the two of `s3://`.
_URL_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:/")


def resolve_local_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, with `~` expanded.

    Raises UsageError for a URL, which would otherwise become a directory named `s3:`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path, got {type(path).__name__}.")
    text = os.fspath(path)
    if _URL_PATTERN.match(text):
        raise UsageError(
            f"{text} is a URL, and embedstore works only on the local file system. Use a local "
            "directory, and copy it to or from the remote location with a tool such as rclone."
        )
    if "\0" in text:
        raise UsageError(f"The path {text!r} contains a NUL character.")
    return Path(os.path.expanduser(path)).absolute()


def find_package_file(package: str, relative_path: str, hint: str) -> Path:
    """Return the path of a data file in an installed `package`, without importing the package.

    Raises ModelError, ending with `hint`, if the package or the file is missing.
    """
    spec = importlib.util.find_spec(package)
    if spec and spec.origin:
        path = Path(spec.origin).parent / relative_path
        if path.is_file():
            return path
    raise ModelError(f"This needs {relative_path} of the package {package}. {hint}")
