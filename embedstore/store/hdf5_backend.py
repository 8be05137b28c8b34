"""The `PartBackend` that stores a part as an HDF5 file with contiguous datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embedstore.store.region import ArrayRegion, ArraySpec, PartAttributes, PartLayout

SUFFIX = ".h5"


def allocate_arrays(path: Path, specs: Mapping[str, ArraySpec], attributes: PartAttributes) -> None:
    import h5py

    # No locking: no other process knows this path, and cluster file systems often reject locks.
    with h5py.File(path, "w", locking=False) as file:
        # Fixed-length strings stay out of HDF5's heap, where corruption can hang a reader.
        file.attrs["arrays"] = np.array(attributes["arrays"], "S")
        file.attrs["frame_layers"] = np.array(attributes["frame_layers"], "<i8")
        for name, (shape, dtype) in specs.items():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(name, shape, dtype, dcpl=properties, fill_time="never")


def locate_arrays(path: Path) -> PartLayout:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        attributes = PartAttributes(
            arrays=file.attrs["arrays"].astype(str).tolist(),
            frame_layers=file.attrs["frame_layers"].tolist(),
        )
        regions = {}
        for name in attributes["arrays"]:
            dataset = file[name]
            regions[name] = ArrayRegion(path, dataset.id.get_offset(), dataset.shape, dataset.dtype)
        checksums = [checksum.decode() for checksum in file.attrs.get("checksums", ())]
    return PartLayout(regions, attributes, checksums)


def write_checksums(path: Path, checksums: Sequence[str]) -> None:
    import h5py

    with h5py.File(path, "r+", locking=False) as file:
        file.attrs["checksums"] = np.array(checksums, "S")


def read_keys(path: Path) -> np.ndarray:
    return locate_arrays(path).regions["keys"].read_rows()
