"""An array stored as contiguous raw bytes in a file, which is how all part back ends store them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import xxhash

_HASH_BLOCK_BYTES = 1 << 18  # small enough to stay in the CPU's cache


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class PartAttributes(TypedDict):
    """The attributes of a part's root group."""

    arrays: list[str]
    frame_layers: list[int]  # the layer of each index on the first axis of `frames`


@dataclass(frozen=True)
class ArrayRegion:
    """The location of a little-endian, C-order array.

    Each read opens the file, so a region survives fork and pickle.
    """

    path: Path
    offset: int  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get_subarray(self, *indices: int) -> "ArrayRegion":
        """Return the region of `array[indices]`."""
        shape = self.shape[len(indices) :]
        flat_index = 0
        for index, size in zip(indices, self.shape, strict=False):
            flat_index = flat_index * size + int(index)
        offset = self.offset + flat_index * math.prod(shape) * self.dtype.itemsize
        return ArrayRegion(self.path, offset, shape, self.dtype)

    def read_rows(
        self, start: int = 0, stop: int | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Read `array[start:stop]`. A truncated file raises EOFError and never reads as zeros."""
        if out is None:
            row_count = (self.shape[0] if stop is None else stop) - start
            out = np.empty((row_count, *self.shape[1:]), self.dtype)
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return read_into(out, self.path, offset)

    def compute_checksum(self) -> str:
        """Return the XXH3-64 of the array's bytes."""
        digest = xxhash.xxh3_64()
        buffer = np.empty(_HASH_BLOCK_BYTES, np.uint8)
        for start in range(0, self.nbytes, _HASH_BLOCK_BYTES):
            block = read_into(buffer[: self.nbytes - start], self.path, self.offset + start)
            digest.update(block.data)
        return digest.hexdigest()


class PartLayout(NamedTuple):
    regions: Mapping[str, ArrayRegion]  # by array name
    attributes: PartAttributes
    checksums: Sequence[str]  # of each plane of each array; empty up to release 0.2.0


def read_into(out: np.ndarray, path: Path | str, offset: int) -> np.ndarray:
    """Fill `out` with the bytes at `offset` in the file, and return it."""
    # No memory map: it would kill the process if a network file system lost the file.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        bytes_read = os.preadv(descriptor, (out.data,), offset)
        while bytes_read < out.nbytes:  # one read can be short, as it is at 2 GiB
            remainder = out.data.cast("B")[bytes_read:]
            byte_count = os.preadv(descriptor, (remainder,), offset + bytes_read)
            if not byte_count:
                raise EOFError(f"{Path(path).name} is truncated")
            bytes_read += byte_count
    finally:
        os.close(descriptor)
    return out
