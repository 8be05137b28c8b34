"""The source of a table or a corpus: a path, or a DataFrame."""

from pathlib import Path

import pandas as pd

from embedstore.errors import SourceError
from embedstore.paths import PathLike, resolve_local_path

type TableSource = PathLike | pd.DataFrame  # As a caller passes it.
type ResolvedSource = Path | pd.DataFrame  # The path is absolute, and exists.

_DATAFRAME_NAME = "DataFrame"  # Source records store it, so it is part of the format.


def resolve_source(source: TableSource) -> ResolvedSource:
    """Return a DataFrame unchanged, and a path as `resolve_source_path` does."""
    return source if isinstance(source, pd.DataFrame) else resolve_source_path(source)


def resolve_source_path(source: PathLike) -> Path:
    """Return the absolute path of `source`. Raises SourceError if it does not exist.

    A symbolic link to a file is not followed: relative paths in that file start from the link.
    """
    path = resolve_local_path(source)
    if not path.exists():
        raise SourceError(f"{source} does not exist.")
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def get_source_location(source: ResolvedSource) -> Path:
    """Return the path that identifies `source` in messages and source records.

    Relative paths in a table start from its parent. For a DataFrame, the parent is the working
    directory, and the location itself is not a file.
    """
    return Path.cwd() / _DATAFRAME_NAME if isinstance(source, pd.DataFrame) else source
