"""Resolve the audio paths in a table, whichever operating system they were written on."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from embedstore.errors import SourceError
from embedstore.tables import TextTable
from embedstore.text import is_in, normalize_text

type PathResolver = Callable[[str], str]

_MAX_PATH_LENGTH = 4096
_MAX_RECIPE_DEPTH = 3  # How far a recipe's data directory may be below its working directory.


def resolve_paths(paths: pd.Series, base_directory: Path) -> pd.Series:
    """Return absolute, normalized `paths` with forward slashes."""
    paths = paths.str.replace("\\", "/", regex=False)
    non_ascii_mask = ~paths.str.isascii()
    home_mask = paths.str.startswith("~/")
    if home_mask.any():
        paths = paths.mask(home_mask, Path.home().as_posix() + paths.str.slice(1))
    absolute_mask = paths.str.match(r"/|[A-Za-z]:/")
    paths = paths.where(absolute_mask, _format_prefix(base_directory) + paths)
    unnormalized_mask = paths.str.contains(r"/\.{0,2}/")
    if unnormalized_mask.any():
        paths[unnormalized_mask] = list(map(_normalize_path, paths[unnormalized_mask]))
    if non_ascii_mask.any():
        paths[non_ascii_mask] = list(map(_make_unicode_path_resolver(), paths[non_ascii_mask]))
    return paths


def get_relative_names(paths: pd.Series, base_directory: Path) -> pd.Series:
    return paths.str.removeprefix(_format_prefix(base_directory)).str.lstrip("/")


def make_recipe_path_resolver(data_directory: Path) -> PathResolver:
    """Return a resolver for the paths in a Kaldi or Lhotse recipe's `data_directory`.

    They are relative to where the recipe ran, which is usually at or above that directory.
    """
    resolve_unicode = _make_unicode_path_resolver()
    base_directories = (data_directory, *data_directory.parents[:_MAX_RECIPE_DEPTH], Path.cwd())

    @cache
    def resolve_path(path: str) -> str:
        path = path.replace("\\", "/")
        for base_directory in base_directories:
            candidate = resolve_unicode(os.path.join(base_directory, path))
            if os.path.exists(candidate):
                return _normalize_path(candidate)
        return _normalize_path(os.path.join(data_directory, path))

    return resolve_path


def match_recording_paths(table: TextTable, column: str, recording_paths: pd.Series) -> pd.Series:
    """Return the recording that each path in `column` names, or that path resolved if none.

    A path that is not in `recording_paths` matches the recording whose path ends with it, with or
    without the suffix. Raises SourceError if several do.
    """
    resolved_paths = resolve_paths(table[column], table.base_directory)
    unmatched_mask = ~is_in(resolved_paths, recording_paths)
    if not unmatched_mask.any():
        return resolved_paths
    unique_paths = recording_paths.unique().tolist()

    @cache
    def index_tails(depth: int) -> dict[str, list[str]]:
        """Return the recordings by their last `depth` components, with and without the suffix."""
        paths_by_tail = defaultdict(list)
        for path in unique_paths:
            tail = "/".join(normalize_text(path).rsplit("/", depth)[1:])
            for variant in {tail, os.path.splitext(tail)[0]}:
                paths_by_tail[variant].append(path)
        return paths_by_tail

    matched_paths = []
    for (row_number, text), resolved_path in zip(
        table[column][unmatched_mask].items(), resolved_paths[unmatched_mask], strict=True
    ):
        tail = normalize_text(text).replace("\\", "/").removeprefix("./")
        matches = index_tails(tail.count("/") + 1).get(tail, [])
        if len(matches) > 1:
            raise SourceError(
                f"{table.source_path}, row {row_number}: {text!r} could be {matches[0]} or "
                f"{matches[1]}. Specify a longer path."
            )
        matched_paths.append(matches[0] if matches else resolved_path)
    resolved_paths[unmatched_mask] = matched_paths
    return resolved_paths


def _make_unicode_path_resolver() -> PathResolver:
    """Return a function that gives a path its Unicode form on disk: macOS stores é decomposed."""

    @cache
    def list_entries(directory: str) -> dict[str, list[str]]:
        entries_by_normalized_name = defaultdict(list)
        if os.path.isdir(directory) and os.access(directory, os.R_OK):
            for name in os.listdir(directory):
                entries_by_normalized_name[normalize_text(name)].append(name)
        return entries_by_normalized_name

    @cache
    def resolve_path(path: str) -> str:
        directory, name = os.path.split(path)
        if path.isascii() or not name or len(path) > _MAX_PATH_LENGTH or os.path.lexists(path):
            return path
        directory = resolve_path(directory)
        entries = list_entries(directory).get(normalize_text(name), [])
        return os.path.join(directory, entries[0] if len(entries) == 1 else name).replace("\\", "/")

    return resolve_path


def _normalize_path(path: str) -> str:
    return os.path.normpath(path).replace("\\", "/")


def _format_prefix(directory: Path) -> str:
    return directory.as_posix().rstrip("/") + "/"
