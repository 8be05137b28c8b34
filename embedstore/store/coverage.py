"""Index which part contains each array of each segment key."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from embedstore.errors import StoreError
from embedstore.option_names import format_command
from embedstore.store import storage
from embedstore.store.parts import (
    CHUNK_COUNT_COLUMN,
    CHUNK_INDEX_COLUMN,
    FRAME_COUNT_COLUMN,
    SAMPLE_COUNT_COLUMN,
    FeaturePart,
    try_read_keys,
)

_MAX_PREFILTER_KEYS = 2000  # with more keys, every part is opened
_HEX_KEY_LENGTH = 32


@dataclass(frozen=True)
class ArrayLookup:
    """The entries of a `CoverageIndex` that contain one array, for a list of keys."""

    entries: np.ndarray  # grouped by key, in chunk order
    entry_offsets: np.ndarray  # (keys,): where each key's group starts in `entries`
    chunk_counts: np.ndarray  # (keys,): the size of each key's group
    complete_mask: np.ndarray  # (keys,): whether every chunk of the key is stored

    def get_entries(self, key_index: int) -> np.ndarray:
        start = self.entry_offsets[key_index]
        return self.entries[start : start + self.chunk_counts[key_index]]


class CoverageIndex:
    """The rows of all parts of a feature set, concatenated into one table of entries.

    A corrupt part covers nothing, so reads that need it fail and `extract` fills the gap. With
    `keys`, parts that contain none of those keys may be omitted.
    """

    def __init__(self, parts_directory: Path, keys: pd.Series | None = None) -> None:
        self.parts, self.errors = _open_parts(parts_directory, keys)
        index = np.concatenate([np.empty((0, 5), np.int64), *(part.index for part in self.parts)])
        row_counts = np.array([len(part.keys) for part in self.parts], np.int64)

        # These arrays have one element for each entry.
        self.chunk_indices = index[:, CHUNK_INDEX_COLUMN]
        self.chunk_counts = index[:, CHUNK_COUNT_COLUMN]
        self.sample_counts = index[:, SAMPLE_COUNT_COLUMN]
        self.frame_counts = index[:, FRAME_COUNT_COLUMN]
        self.part_indices = np.repeat(np.arange(len(self.parts)), row_counts)
        first_entries = compute_offsets(row_counts)[self.part_indices]
        frame_offsets = compute_offsets(self.frame_counts)
        sample_offsets = compute_offsets(self.sample_counts)
        # These are relative to the start of the entry's part.
        self.row_indices = np.arange(len(index)) - first_entries
        self.frame_offsets = frame_offsets - frame_offsets[first_entries]
        self.sample_offsets = sample_offsets - sample_offsets[first_entries]

        hex_digits = b"".join(part.keys.tobytes() for part in self.parts).hex().encode()
        string_offsets = np.arange(len(index) + 1) * _HEX_KEY_LENGTH
        self._keys = pa.LargeStringArray.from_buffers(
            len(index), pa.py_buffer(string_offsets), pa.py_buffer(hex_digits)
        )

    @property
    def array_names(self) -> list[str]:
        names = {name for part in self.parts for name in part.array_names}
        return sorted(names, key=lambda name: (name != "pooled", len(name), name))

    def find_entries(self, keys: pd.Series, array_names: list[str]) -> dict[str, ArrayLookup]:
        """Look up `keys` in each of `array_names`."""
        query_keys = pa.array(keys, pa.large_string())
        if isinstance(query_keys, pa.ChunkedArray):
            query_keys = query_keys.combine_chunks()
        encoded_keys = pa.concat_arrays([query_keys, self._keys]).dictionary_encode()
        codes = encoded_keys.indices.to_numpy().astype(np.int64)
        query_codes, entry_codes = np.split(codes, [len(keys)])

        lookups = {}
        lookups_by_parts: dict[bytes, ArrayLookup] = {}  # most arrays are in the same parts
        for array_name in array_names:
            part_mask = np.array([array_name in part.array_names for part in self.parts], bool)
            cache_key = part_mask.tobytes()
            if cache_key not in lookups_by_parts:
                lookups_by_parts[cache_key] = self._build_lookup(
                    part_mask, query_codes, entry_codes, len(encoded_keys.dictionary)
                )
            lookups[array_name] = lookups_by_parts[cache_key]
        return lookups

    def count_samples(self, lookup: ArrayLookup) -> np.ndarray:
        """Return the number of audio samples in each key's stored chunks."""
        cumulative = np.concatenate([[0], np.cumsum(self.sample_counts[lookup.entries])])
        starts = lookup.entry_offsets
        return cumulative[starts + lookup.chunk_counts] - cumulative[starts]

    def _build_lookup(
        self,
        part_mask: np.ndarray,
        query_codes: np.ndarray,
        entry_codes: np.ndarray,
        code_count: int,
    ) -> ArrayLookup:
        """Group the entries of the masked parts by key. A code is an integer id of a key."""
        entries = np.flatnonzero(part_mask[self.part_indices])
        # Concurrent writers may store the same chunk, of which one copy is used.
        chunk_ids = entry_codes[entries] << 24 | self.chunk_indices[entries]
        entries = entries[np.unique(chunk_ids, return_index=True)[1]]
        stored_counts = np.bincount(entry_codes[entries], minlength=code_count)
        expected_counts = np.full(code_count, -1)
        expected_counts[entry_codes[entries]] = self.chunk_counts[entries]
        return ArrayLookup(
            entries=entries,
            entry_offsets=compute_offsets(stored_counts)[query_codes],
            chunk_counts=stored_counts[query_codes],
            complete_mask=(stored_counts == expected_counts)[query_codes],
        )


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the start of each item when items of these `lengths` are concatenated."""
    return np.cumsum(lengths) - lengths


def _open_parts(directory: Path, keys: pd.Series | None) -> tuple[list[FeaturePart], list[str]]:
    """Return the readable parts, and an error message for each corrupt or lost one."""
    published = storage.list_published(directory)
    while True:
        listed_paths = published.present
        paths = listed_paths
        if paths and keys is not None and len(keys) <= _MAX_PREFILTER_KEYS:
            paths = _filter_parts_by_keys(paths, keys)
        parts = []
        errors = []
        for path in paths:
            try:
                part = FeaturePart.from_path(path)
                part.verify_metadata()
                parts.append(part)
            except StoreError as error:
                errors.append(str(error))
        if errors:  # a merge may have replaced a part since the listing
            published = storage.list_published(directory)
        if published.present == listed_paths:
            break
    for path in published.lost:
        errors.append(f"The part {path} is missing. Run {format_command('verify', repair=True)}.")
    return parts, errors


def _filter_parts_by_keys(paths: list[Path], keys: pd.Series) -> list[Path]:
    """Return the parts that may contain any of `keys`, comparing their first eight bytes."""
    key_bytes = bytes.fromhex("".join(keys.tolist()))
    query_prefixes = pd.Index(np.frombuffer(key_bytes, "<i8")[::2]).unique()
    keys_by_part = [try_read_keys(path) for path in paths]
    prefixes_by_part = [
        np.empty(0, "<i8") if part_keys is None else part_keys.view("<i8")[:, 0]
        for part_keys in keys_by_part
    ]
    match_mask = query_prefixes.get_indexer(np.concatenate(prefixes_by_part)) >= 0
    boundaries = np.cumsum([len(prefixes) for prefixes in prefixes_by_part])[:-1]
    masks = np.split(match_mask, boundaries)
    return [
        path
        for path, part_keys, mask in zip(paths, keys_by_part, masks, strict=True)
        if part_keys is None or mask.any()
    ]
