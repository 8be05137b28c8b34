"""Write a new part, from encoded chunks or from the rows of existing parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from embedstore.embedding.arrays import EncodedChunk, format_frames_array_name, parse_frame_layers
from embedstore.store import storage
from embedstore.store.parts import (
    ARRAY_DTYPES,
    BACKENDS,
    CHUNK_INDEX_COLUMN,
    FRAME_COUNT_COLUMN,
    LENGTH_COLUMNS,
    SAMPLE_COUNT_COLUMN,
    FeaturePart,
    compute_row_checksum,
    get_index_fields,
    make_part_stem,
)
from embedstore.store.region import ArraySpec

# Yields the consecutive row blocks of `array[plane]`. A plane indexes all but the last two axes.
type _BlockReader = Callable[[str, tuple[int, ...]], Iterable[np.ndarray]]

_COPY_BLOCK_BYTES = 8 << 20


class PartSelection(NamedTuple):
    """The rows of a part that a merge keeps."""

    part: FeaturePart
    keep_mask: np.ndarray


def write_part(directory: Path, format: str, chunks: Sequence[EncodedChunk]) -> Path:
    """Publish `chunks`, which must all have the same arrays, as one part in `directory`."""
    first_arrays = chunks[0].arrays
    frame_layers = parse_frame_layers(first_arrays)
    key_bytes = bytes.fromhex("".join(chunk.segment_key for chunk in chunks))
    keys = np.frombuffer(key_bytes, np.uint8).reshape(-1, 16)
    index = np.array([(*get_index_fields(chunk), compute_row_checksum(chunk)) for chunk in chunks])
    frame_count = int(index[:, FRAME_COUNT_COLUMN].sum())

    shapes = {"keys": keys.shape, "index": index.shape}
    if "pooled" in first_arrays:
        layer_count, statistic_count, dim = first_arrays["pooled"].shape
        shapes["pooled"] = (layer_count, statistic_count, len(chunks), dim)
    if frame_layers:
        dim = first_arrays[format_frames_array_name(frame_layers[0])].shape[1]
        shapes["frames"] = (len(frame_layers), frame_count, dim)
    if "conv" in first_arrays:
        shapes["conv"] = (frame_count, first_arrays["conv"].shape[1])
    if "audio" in first_arrays:
        shapes["audio"] = (int(index[:, SAMPLE_COUNT_COLUMN].sum()),)

    def read_blocks(name: str, plane: tuple[int, ...]) -> Iterable[np.ndarray]:
        if name == "keys":
            return [keys]
        if name == "index":
            return [index]
        if name == "pooled":
            return [np.concatenate([chunk.arrays[name][plane] for chunk in chunks])]
        if name == "frames":
            name = format_frames_array_name(frame_layers[plane[0]])
        return (chunk.arrays[name] for chunk in chunks)

    return _publish_part(directory, format, shapes, frame_layers, read_blocks)


def merge_parts(selections: Sequence[PartSelection], format: str) -> Path:
    """Publish the selected rows as one part, each chunk once. All parts have the same arrays."""
    selections = _drop_duplicate_chunks(selections)
    first_part = selections[0].part
    shapes = {}
    for name, region in first_part.regions.items():
        row_axis = len(region.shape[:-2])
        length = sum(int(np.diff(_find_ranges(selection, name)).sum()) for selection in selections)
        shapes[name] = (*region.shape[:row_axis], length, *region.shape[row_axis + 1 :])

    def read_blocks(name: str, plane: tuple[int, ...]) -> Iterator[np.ndarray]:
        for selection in selections:
            region = selection.part.regions[name].get_subarray(*plane)
            rows_per_block = max(1, _COPY_BLOCK_BYTES * region.shape[0] // region.nbytes)
            for start, stop in _find_ranges(selection, name).tolist():
                for block_start in range(start, stop, rows_per_block):
                    yield region.read_rows(block_start, min(block_start + rows_per_block, stop))

    directory = first_part.path.parent
    return _publish_part(directory, format, shapes, first_part.frame_layers, read_blocks)


def _drop_duplicate_chunks(selections: Sequence[PartSelection]) -> list[PartSelection]:
    """Deselect all but the first selected row of each (segment key, chunk index)."""
    import pandas as pd  # worker processes write parts, and do not need it

    parts = [selection.part for selection in selections]
    chunk_ids = np.vstack(
        [np.hstack([part.keys.view("<i8"), part.index[:, [CHUNK_INDEX_COLUMN]]]) for part in parts]
    )
    keep_mask = np.concatenate([selection.keep_mask for selection in selections])
    keep_mask[keep_mask] = ~pd.DataFrame(chunk_ids[keep_mask]).duplicated().to_numpy()
    masks = np.split(keep_mask, np.cumsum([len(part.keys) for part in parts])[:-1])
    return [PartSelection(part, mask) for part, mask in zip(parts, masks, strict=True)]


def _find_ranges(selection: PartSelection, array_name: str) -> np.ndarray:
    """Return (ranges, 2): the start and stop, in the array, of each run of selected rows."""
    part, keep_mask = selection
    if array_name in LENGTH_COLUMNS:
        lengths = part.index[:, LENGTH_COLUMNS[array_name]]
    else:
        lengths = np.ones(len(keep_mask), int)
    edges = np.flatnonzero(np.diff(keep_mask, prepend=False, append=False))
    return np.concatenate([[0], np.cumsum(lengths)])[edges].reshape(-1, 2)


def _publish_part(
    directory: Path,
    format: str,
    shapes: Mapping[str, tuple[int, ...]],
    frame_layers: Sequence[int],
    read_blocks: _BlockReader,
) -> Path:
    """Have the back end allocate the arrays, write their bytes in place, and publish the part."""
    backend = BACKENDS[format]
    specs = {name: ArraySpec(shape, np.dtype(ARRAY_DTYPES[name])) for name, shape in shapes.items()}
    with storage.reserve_temp_path(directory) as temp_path:
        backend.allocate_arrays(
            temp_path, specs, {"arrays": list(shapes), "frame_layers": list(frame_layers)}
        )
        checksums = []
        for name, region in backend.locate_arrays(temp_path).regions.items():
            with region.path.open("r+b") as file:
                file.seek(region.offset)
                for plane in np.ndindex(region.shape[:-2]):
                    digest = xxhash.xxh3_64()
                    for block in read_blocks(name, plane):
                        data = np.ascontiguousarray(block, region.dtype).data
                        file.write(data)
                        digest.update(data)
                    checksums.append(digest.hexdigest())
                if file.tell() != region.offset + region.nbytes:
                    raise ValueError(f"The chunks' {name} arrays do not match their lengths.")
        backend.write_checksums(temp_path, checksums)
        stem = make_part_stem(shapes, frame_layers)
        return storage.publish_file(temp_path, stem, backend.SUFFIX)
