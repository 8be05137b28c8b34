"""The `PartBackend` that stores a part as a Zarr format 3 group.

Each array is one uncompressed shard with an inner chunk for each layer. It is therefore one file
with contiguous data, and the Zarr library can read one layer without touching the others.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedstore.store.region import ArrayRegion, ArraySpec, PartAttributes, PartLayout

SUFFIX = ".zarr"


def allocate_arrays(path: Path, specs: Mapping[str, ArraySpec], attributes: PartAttributes) -> None:
    import zarr
    from zarr.codecs import BytesCodec, ShardingCodec

    group_attributes: dict[str, Any] = dict(attributes)
    group = zarr.create_group(path, zarr_format=3, attributes=group_attributes)
    codecs = (BytesCodec(endian="little"),)
    for name, (shape, dtype) in specs.items():
        chunk_shape = (1,) * len(shape[:-2]) + shape[-2:]
        group.create_array(
            name,
            shape=shape,
            dtype=dtype,
            chunks=shape,
            serializer=ShardingCodec(chunk_shape=chunk_shape, codecs=codecs, index_codecs=codecs),
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": "."},
        )
        _write_shard_index(_locate_shard(path / name))


def locate_arrays(path: Path) -> PartLayout:
    attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]
    regions = {name: _locate_shard(path / name) for name in attributes["arrays"]}
    return PartLayout(regions, attributes, attributes.get("checksums", ()))


def write_checksums(path: Path, checksums: Sequence[str]) -> None:
    metadata = json.loads((path / "zarr.json").read_bytes())
    metadata["attributes"]["checksums"] = list(checksums)
    (path / "zarr.json").write_text(json.dumps(metadata))


def read_keys(path: Path) -> np.ndarray:
    # Skips the metadata. The shard index at the end of the file is as long as one key.
    return np.fromfile(f"{path}/keys/c.0.0", np.uint8).reshape(-1, 16)[:-1]


def _locate_shard(array_directory: Path) -> ArrayRegion:
    metadata = json.loads((array_directory / "zarr.json").read_bytes())
    shape = tuple(metadata["shape"])
    shard_path = array_directory / ("c" + ".0" * len(shape))
    return ArrayRegion(shard_path, 0, shape, np.dtype(metadata["data_type"]))


def _write_shard_index(region: ArrayRegion) -> None:
    """Create the shard's file: space for the data, then each inner chunk's offset and size."""
    chunk_count = math.prod(region.shape[:-2])
    chunk_bytes = region.nbytes // chunk_count
    shard_index = [(index * chunk_bytes, chunk_bytes) for index in range(chunk_count)]
    with region.path.open("wb") as file:
        file.seek(region.nbytes)
        file.write(np.array(shard_index, "<u8").tobytes())
