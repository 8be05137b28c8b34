"""Parts: immutable batches of encoded chunks, with the same arrays in every back end."""

import math
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from embedstore import defaults
from embedstore.embedding.arrays import EncodedChunk, format_frames_array_name
from embedstore.errors import StoreError, UsageError
from embedstore.option_names import format_command
from embedstore.store import hdf5_backend, storage, zarr_backend
from embedstore.store.region import ArrayRegion, ArraySpec, PartAttributes, PartLayout


class PartBackend(Protocol):
    """A file format for parts. It handles metadata only: array data is accessed as raw bytes."""

    SUFFIX: str

    def allocate_arrays(
        self, path: Path, specs: Mapping[str, ArraySpec], attributes: PartAttributes
    ) -> None:
        """Create a part at `path` with uninitialised, contiguous arrays."""

    def locate_arrays(self, path: Path) -> PartLayout:
        """Read a part's attributes, and the file and offset of each array."""

    def write_checksums(self, path: Path, checksums: Sequence[str]) -> None:
        """Add the checksum of each plane to the attributes of an unpublished part."""

    def read_keys(self, path: Path) -> np.ndarray:
        """Read only a part's segment keys, as uint8 (rows, 16)."""


BACKENDS: dict[str, PartBackend] = {"zarr": zarr_backend, "hdf5": hdf5_backend}

# The columns of a part's `index` array.
CHUNK_INDEX_COLUMN = 0
CHUNK_COUNT_COLUMN = 1
SAMPLE_COUNT_COLUMN = 2
FRAME_COUNT_COLUMN = 3
CHECKSUM_COLUMN = 4

ARRAY_DTYPES = {
    "keys": "u1",
    "index": "<i8",
    "pooled": "<f4",
    "frames": "<f2",
    "conv": "<f2",
    "audio": "<f4",
}
# For each variable-length array, the index column that has each chunk's length in it.
LENGTH_COLUMNS = {
    "frames": FRAME_COUNT_COLUMN,
    "conv": FRAME_COUNT_COLUMN,
    "audio": SAMPLE_COUNT_COLUMN,
}
# A part's name has a bit mask: one bit for each of these, then one for each layer of frames.
_FLAGGED_ARRAYS = ("pooled", "conv", "audio")


@dataclass(frozen=True)
class FeaturePart:
    """A part's metadata. Each row is one chunk of a segment.

    A plane indexes all but the last two axes of an array, and is the unit that reads verify.
    """

    path: Path
    regions: Mapping[str, ArrayRegion]
    frame_layers: tuple[int, ...]
    keys: np.ndarray  # uint8 (rows, 16)
    index: np.ndarray  # int64 (rows, 5)
    checksums: Mapping[str, np.ndarray]  # by array name, indexed by plane; empty up to 0.2.0
    _verified_planes: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)

    @classmethod
    def from_path(cls, path: Path) -> "FeaturePart":
        """Raises StoreError if any of the part's files is missing, truncated or unreadable."""
        try:
            regions, attributes, checksums = BACKENDS[get_part_format(path)].locate_arrays(path)
            for region in regions.values():
                if region.path.stat().st_size < region.offset + region.nbytes:
                    raise EOFError(f"{region.path.name} is truncated")
            keys = regions["keys"].read_rows()
            index = regions["index"].read_rows()
            frame_layers = tuple(attributes["frame_layers"])
            part = cls(
                path, regions, frame_layers, keys, index, _group_checksums(regions, checksums)
            )
            if part.array_names != parse_array_names(path):
                raise ValueError("its arrays do not match its name")
            return part
        except Exception as error:  # corrupt metadata can raise any exception
            raise make_corrupt_part_error(path, error) from error

    @property
    def array_names(self) -> frozenset[str]:
        names = self.regions.keys() - {"keys", "index", "frames"}
        return frozenset(names | {format_frames_array_name(layer) for layer in self.frame_layers})

    @property
    def hex_keys(self) -> np.ndarray:
        return np.frombuffer(self.keys.tobytes().hex().encode(), "S32").astype(str)

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self.regions.values())

    def get_region(self, array_name: str) -> ArrayRegion:
        """Return the region of an array such as "pooled" or "frames/6"."""
        name, plane = self.locate_plane(array_name)
        return self.regions[name].get_subarray(*plane) if plane else self.regions[name]

    def locate_plane(self, array_name: str) -> tuple[str, tuple[int, ...]]:
        """Return the stored array's name, and for an array such as "frames/6" its plane."""
        name, _, layer = array_name.partition("/")
        return name, (self.frame_layers.index(int(layer)),) if layer else ()

    def verify_metadata(self) -> None:
        """Raise StoreError if `keys` or `index` is corrupt. This reads no file."""
        if self.checksums:
            self.verify_plane("keys", (), self.keys)
            self.verify_plane("index", (), self.index)
        elif not (self.keys.any(axis=1).all() and self.index[:, CHUNK_COUNT_COLUMN].all()):
            raise make_corrupt_part_error(self.path, "some of its rows are zeroed")

    def verify_plane(
        self, name: str, plane: tuple[int, ...], data: np.ndarray | None = None
    ) -> None:
        """Raise StoreError unless a plane matches its checksum. Each plane is hashed once.

        `data` is the whole plane, if the caller has read it.
        """
        # Without `checksums`, there is only that of the whole part, which then stands for all.
        plane_id = (name, plane) if self.checksums else ("", ())
        if plane_id in self._verified_planes:
            return
        if not self.checksums:
            is_intact = storage.is_intact(self.path)
        elif data is None:
            region = self.regions[name].get_subarray(*plane)
            is_intact = region.compute_checksum() == self.checksums[name][plane]
        else:
            is_intact = xxhash.xxh3_64_hexdigest(data.data) == self.checksums[name][plane]
        if not is_intact:
            raise make_corrupt_part_error(self.path, "it does not match its checksum")
        self._verified_planes.add(plane_id)


def _group_checksums(
    regions: Mapping[str, ArrayRegion], checksums: Sequence[str]
) -> dict[str, np.ndarray]:
    """Divide the flat list `checksums` among `regions`, in the shape of each one's planes."""
    grouped_checksums = {}
    start = 0
    for name, region in regions.items() if checksums else ():
        stop = start + math.prod(region.shape[:-2])
        grouped_checksums[name] = np.array(checksums[start:stop]).reshape(region.shape[:-2])
        start = stop
    return grouped_checksums


def make_part_stem(array_names: Collection[str], frame_layers: Iterable[int]) -> str:
    """Return a unique stem for a part's name, from which `parse_array_names` reads its arrays."""
    bit_mask = sum(1 << bit for bit, name in enumerate(_FLAGGED_ARRAYS) if name in array_names)
    bit_mask += sum(1 << (len(_FLAGGED_ARRAYS) + layer) for layer in frame_layers)
    return f"{storage.generate_token()}-{bit_mask:x}"


def parse_array_names(path: Path) -> frozenset[str]:
    """Return a part's arrays from its name alone, which also works for a lost part."""
    bit_mask = int(path.name.split("-")[1], 16)
    names = [*_FLAGGED_ARRAYS, *map(format_frames_array_name, range(bit_mask.bit_length()))]
    return frozenset(name for bit, name in enumerate(names) if bit_mask >> bit & 1)


def try_read_keys(path: Path) -> np.ndarray | None:
    """Read a part's keys, which is faster than opening it. Return None on any error."""
    try:
        return BACKENDS[get_part_format(path)].read_keys(path)
    except Exception:  # `FeaturePart.from_path` reports the error
        return None


def validate_format(format: str | None) -> None:
    if format not in (None, *BACKENDS):
        raise UsageError(f"Unknown format {format!r}. Use {' or '.join(BACKENDS)}.")


def get_part_format(path: Path) -> str:
    return next(name for name, backend in BACKENDS.items() if path.suffix == backend.SUFFIX)


def detect_latest_format(store: Path) -> str:
    """Return the format of the newest part, so that a store keeps the format last requested."""
    modification_times = {}
    for directory in store.glob("features/*/parts"):
        for path in storage.list_published(directory).present:
            with suppress(FileNotFoundError):
                modification_times[path] = path.stat().st_mtime_ns
    if not modification_times:
        return defaults.FORMAT
    return get_part_format(max(modification_times, key=modification_times.__getitem__))


def make_corrupt_part_error(path: Path, error: Exception | str) -> StoreError:
    return StoreError(
        f"The part {path} is corrupt ({error}). "
        f"Run {format_command('verify', repair=True)} to encode its segments again."
    )


def get_index_fields(chunk: EncodedChunk) -> tuple[int, int, int, int]:
    """Return the chunk's row of the `index` array, without the checksum."""
    return chunk.chunk_index, chunk.chunk_count, chunk.sample_count, chunk.frame_count


def compute_row_checksum(chunk: EncodedChunk) -> int:
    """Return the checksum that distinguishes the intact rows of a corrupt part."""
    digest = xxhash.xxh3_64(bytes.fromhex(chunk.segment_key))
    digest.update(struct.pack("<4q", *get_index_fields(chunk)))
    for name in sorted(chunk.arrays):
        dtype = ARRAY_DTYPES[name.partition("/")[0]]
        digest.update(np.ascontiguousarray(chunk.arrays[name], dtype).data)
    return int.from_bytes(digest.digest(), signed=True)


def find_corrupt_rows(part: FeaturePart) -> np.ndarray:
    """Return a mask of the rows whose data does not match their checksum."""
    corrupt_mask = np.zeros(len(part.keys), bool)
    offsets = dict.fromkeys(LENGTH_COLUMNS.values(), 0)  # of the current row, by length column
    for row, (key, fields) in enumerate(zip(part.keys, part.index.tolist(), strict=True)):
        arrays = {}
        for name in part.array_names:
            region = part.get_region(name)
            if name == "pooled":
                arrays[name] = _read_pooled_row(region, row)
            else:
                column = LENGTH_COLUMNS[name.partition("/")[0]]
                bounds = [offsets[column], offsets[column] + fields[column]]
                start, stop = np.clip(bounds, 0, region.shape[0])  # the index may be corrupt too
                arrays[name] = region.read_rows(start, max(start, stop))
        chunk = EncodedChunk(
            key.tobytes().hex(),
            fields[CHUNK_INDEX_COLUMN],
            fields[CHUNK_COUNT_COLUMN],
            fields[SAMPLE_COUNT_COLUMN],
            fields[FRAME_COUNT_COLUMN],
            arrays,
        )
        corrupt_mask[row] = compute_row_checksum(chunk) != fields[CHECKSUM_COLUMN]
        offsets = {column: offset + fields[column] for column, offset in offsets.items()}
    return corrupt_mask


def _read_pooled_row(region: ArrayRegion, row: int) -> np.ndarray:
    planes = np.ndindex(region.shape[:2])  # (layer, statistic)
    return np.stack([region.get_subarray(*plane).read_rows(row, row + 1) for plane in planes])
