"""The files in `STORE/cache/copies`, which may be deleted at any time."""

import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from embedstore.store import storage
from embedstore.store.tombstones import TOMBSTONE_DIRECTORY

_CACHE_VERSION = 2  # increment it when a fingerprint, a threshold or an array changes


class CopyCache:
    """One file of named arrays. Create it before reading the data that they are derived from."""

    def __init__(self, store_path: Path, name: str) -> None:
        self._path = store_path / "cache/copies" / f"{name}-{_CACHE_VERSION}.npz"
        self._tombstone_directory = store_path / TOMBSTONE_DIRECTORY
        self._tombstone_names = storage.list_names(self._tombstone_directory)

    def read_arrays(self, names: Iterable[str]) -> dict[str, np.ndarray] | None:
        """Return the arrays `names`, or None if the file is missing or corrupt."""
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: arrays[name] for name in names}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace the file, unless the store is read-only or `forget` has run in the meantime."""
        if storage.list_names(self._tombstone_directory) == self._tombstone_names:
            with suppress(OSError):
                storage.write_arrays(self._path, arrays)
