"""The arrays that encoding produces: their names, sizes, layers and pooling statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from embedstore.encoders.architecture import Architecture
from embedstore.errors import UsageError

POOLING_STATISTICS = ("mean", "std", "max")  # in the order of the pooled array's second axis
_MAX_LAYER_TERM_LENGTH = 19  # characters; `int` raises ValueError on extremely long numbers

LayerSelection = str | int | Iterable[int] | None


@dataclass(frozen=True)
class EncodedChunk:
    """The encoder's output for one chunk of a segment. A chunk is at most one context long.

    `arrays` has any of "pooled" (layers, 3, dim), "frames/N" (frames, dim), "conv"
    (frames, channels) and "audio" (samples,).
    """

    segment_key: str
    chunk_index: int
    chunk_count: int
    sample_count: int
    frame_count: int
    arrays: Mapping[str, np.ndarray]


class EmbeddingReader(Protocol):
    """What heads and search read from: a stored feature set, or segments encoded in memory."""

    dim: int

    def pooled(self, layer: int, statistic: str, rows: np.ndarray) -> np.ndarray:
        """Return float32 (len(rows), statistics * dim) for the segments at the indices `rows`."""

    def frames(self, segment: int, layer: int) -> np.ndarray:
        """Return (frames, dim) for the segment at the index `segment`."""


def format_frames_array_name(layer: int) -> str:
    return f"frames/{layer}"


def parse_frame_layers(array_names: Iterable[str]) -> tuple[int, ...]:
    """Return the sorted N of each "frames/N" in `array_names`."""
    return tuple(sorted(int(name.partition("/")[2]) for name in array_names if "/" in name))


def list_array_names(
    architecture: Architecture, frame_layers: LayerSelection, model_name: str, keep_audio: bool
) -> list[str]:
    """Return the names of the arrays to store. A frameless model ignores `frame_layers`."""
    array_names = ["pooled"]
    if frame_layers is not None and architecture.has_frames:
        layers = parse_layers(frame_layers, architecture.layer_count, model_name)
        array_names += map(format_frames_array_name, layers)
    if keep_audio:
        array_names.append("audio")
    return array_names


def estimate_array_bytes(
    architecture: Architecture, array_name: str, sample_counts: np.ndarray, context_samples: int
) -> int:
    """Estimate the size of the array `array_name` for segments of `sample_counts` samples."""
    if array_name == "pooled":
        chunk_count = int((-(-sample_counts // context_samples)).sum())
        vector_count = chunk_count * architecture.layer_count * len(POOLING_STATISTICS)
        return vector_count * architecture.embedding_dim * np.dtype(np.float32).itemsize
    total_samples = int(sample_counts.sum())
    if array_name == "audio":
        return total_samples * np.dtype(np.float32).itemsize
    dim = architecture.conv_feature_dim if array_name == "conv" else architecture.embedding_dim
    return total_samples // architecture.hop_length * dim * np.dtype(np.float16).itemsize


def resolve_layer(layer: int, layer_count: int, model_name: str) -> int:
    """Return `layer` as a non-negative index. Raises UsageError if it is out of range."""
    if not hasattr(layer, "__index__") or not -layer_count <= layer < layer_count:
        raise UsageError(
            f"{model_name} has no layer {layer!r}. Its layers are 0 to {layer_count - 1}; -1 is "
            "the last."
        )
    return int(layer) % layer_count


def resolve_last_layer(
    architecture: Architecture, last_layer: int | None, model_name: str
) -> int | None:
    """Resolve the `last_layer` option, which does not apply to a model without blocks."""
    if last_layer is None or not architecture.block_count:
        return None
    return resolve_layer(last_layer, architecture.layer_count, model_name)


def parse_layers(
    selection: str | int | Iterable[int], layer_count: int, model_name: str
) -> list[int]:
    """Return the sorted, unique layer indices for "all", "6,8", "0-3,-1" or integers."""
    layers: Iterable[int]
    if isinstance(selection, int | np.integer):
        layers = [selection]
    elif isinstance(selection, str):
        layers = _parse_layer_text(selection, layer_count, model_name)
    else:
        layers = selection
    return sorted({resolve_layer(layer, layer_count, model_name) for layer in layers})


def resolve_layer_order(layers: LayerSelection, layer_count: int, model_name: str) -> list[int]:
    """As `parse_layers`, except that a list keeps its order and its duplicates."""
    if layers is None or isinstance(layers, str | int):
        return parse_layers("all" if layers is None else layers, layer_count, model_name)
    layer_indices = [resolve_layer(layer, layer_count, model_name) for layer in layers]
    if not layer_indices:
        raise UsageError("`layers` is empty. Name at least one layer.")
    return layer_indices


def _parse_layer_text(text: str, layer_count: int, model_name: str) -> list[int]:
    layers: list[int] = []
    for term in text.replace(" ", "").lower().split(","):
        first, _, last = term.partition("-")
        is_short = len(term) <= _MAX_LAYER_TERM_LENGTH
        if term == "all":
            layers += range(layer_count)
        elif is_short and first.isdecimal() and last.isdecimal() and int(first) <= int(last):
            layers += range(int(first), resolve_layer(int(last), layer_count, model_name) + 1)
        elif is_short and term.removeprefix("-").isdecimal():
            layers.append(int(term))
        else:
            raise UsageError(f"Cannot read {text!r} as layers. Examples: 6,8 or 0-3 or all.")
    return layers


def parse_statistics(text: str) -> list[str]:
    """Split `text`, such as "mean+std". Raises UsageError for an unknown statistic."""
    statistics = text.split("+")
    if not set(statistics) <= set(POOLING_STATISTICS):
        raise UsageError(f"Unknown statistic {text!r}. Use mean, std, max or mean+std.")
    return statistics


def merge_chunk_statistics(
    read_statistic: Callable[[str], np.ndarray],
    frame_counts: np.ndarray,
    segment_offsets: np.ndarray,
    statistic: str,
) -> np.ndarray:
    """Compute `statistic` over all frames of each segment, from the statistics of its chunks.

    `read_statistic(name)` returns (chunks, dim), `frame_counts` is (chunks,), and
    `segment_offsets` has the index of each segment's first chunk. Returns (segments, dim).
    """
    if statistic == "max":
        return np.maximum.reduceat(read_statistic("max"), segment_offsets)
    weights = frame_counts[:, None].astype(np.float64)

    def average_chunks(values: np.ndarray) -> np.ndarray:
        is_present = ~np.isnan(values)
        if is_present.all():
            sums = np.add.reduceat(values * weights, segment_offsets)
            return sums / np.add.reduceat(weights, segment_offsets)
        # A handcrafted feature may be missing from some chunks.
        total_weights = np.add.reduceat(weights * is_present, segment_offsets)
        sums = np.add.reduceat(np.nan_to_num(values) * weights, segment_offsets)
        return sums / np.where(total_weights > 0, total_weights, np.nan)

    means = read_statistic("mean").astype(np.float64)
    if statistic == "mean":
        return average_chunks(means)
    second_moments = average_chunks(read_statistic("std").astype(np.float64) ** 2 + means**2)
    return np.sqrt(np.maximum(second_moments - average_chunks(means) ** 2, 0))


def normalize_l2(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def fill_timing_columns(features: np.ndarray, timings: Sequence[str]) -> np.ndarray:
    """Overwrite the last columns of `features` in place, and return it.

    `timings` has each row's space-separated values, as measured on the timeline of its recording.
    A row whose string is empty is unchanged.
    """
    for row, text in zip(features, timings, strict=True):
        if values := text.split():
            row[-len(values) :] = np.array(values, np.float32)
    return features
