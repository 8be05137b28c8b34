"""A head's input: layers of a feature set, pooled over time or as frames."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from embedstore.embedding.arrays import (
    POOLING_STATISTICS,
    EmbeddingReader,
    format_frames_array_name,
    parse_layers,
)
from embedstore.errors import UsageError
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.option_names import format_option
from embedstore.store.features import Features

ATTENTION_FRAME_COUNT = 64  # the attention head reads this many evenly spaced frames per segment
_MAX_INPUT_BYTES = 8 << 30
_MAX_FLOAT16 = 65_504

# joined:   the layers concatenated, (rows, layers * width)
# averaged: the normalized layers summed, (rows, width)
# stacked:  (rows, layers, width)
# frames:   one layer without pooling, (rows, ATTENTION_FRAME_COUNT, dim)
InputForm = Literal["joined", "averaged", "stacked", "frames"]

# `Any` turns off the conversion of arguments: run names hash the value as the caller passed it.
type LayersArgument = int | str | Sequence[int | str | Sequence[int]] | Any


@dataclass(frozen=True)
class HeadInput:
    """The field names are keys of `model.json`."""

    model: str  # a feature-set id
    layers: tuple[int, ...]
    pooling: str = "mean"
    form: InputForm = "joined"

    @property
    def required_arrays(self) -> list[str]:
        """The arrays that the feature set must contain."""
        if self.form == "frames":
            return ["pooled", *map(format_frames_array_name, self.layers)]
        return ["pooled"]

    @property
    def layers_description(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        if len(self.layers) > 2 and self.layers == tuple(range(first, last + 1)):
            return f"{first}:{last}"
        return "+".join(map(str, self.layers))

    @property
    def description(self) -> str:
        if self.form == "frames":
            return f"frames of layer {self.layers_description}"
        if len(self.layers) == 1:
            return f"{self.pooling} of layer {self.layers_description}"
        return f"{self.pooling} of layers {self.layers_description} {self.form}"


def parse_poolings(pooling: str | Sequence[str] | None) -> list[str]:
    """Parse the `pooling` option into a list such as `["mean", "mean+std"]`."""
    poolings = parse_list_option(pooling) or ["mean"]
    for name in poolings:
        if not set(name.split("+")) <= set(POOLING_STATISTICS):
            raise UsageError(
                f"Unknown {format_option('pooling', name)}. Use mean, max, std or mean+std."
            )
    return poolings


def parse_layer_groups(
    features: Features, layers: LayersArgument, deepest_features: Features | None = None
) -> list[tuple[int, ...]]:
    """Parse the `layers` option into groups of layer indices of `features`.

    `6,8`, `0-3` and `all` give one group per layer; `2+6` and `0:10` give a single group. Indices
    are validated against `deepest_features`, and those beyond `features` are dropped.
    """
    deepest_features = deepest_features or features
    groups: list[tuple[int, ...]] = []
    for item in ["all"] if layers is None else parse_list_option(layers):
        is_scalar = isinstance(item, str | int | np.integer)
        text = str(item) if is_scalar else "+".join(map(str, item))
        layer_list = text.replace("+", ",").replace(":", "-")
        indices = parse_layers(layer_list, deepest_features.layers, deepest_features.name)
        if re.search(r"(^|,) *-", layer_list):  # a negative index is relative to `features`
            indices = parse_layers(layer_list, features.layers, features.name)
        indices = [index for index in indices if index < features.layers]
        if "+" in text or ":" in text:
            groups.append(tuple(indices))
        else:
            groups += [(index,) for index in indices]
    return [group for group in dict.fromkeys(groups) if group]


def merge_layer_groups(groups: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the sorted union of `groups`."""
    return tuple(sorted({layer for group in groups for layer in group}))


def sample_frame_indices(frame_count: int) -> np.ndarray:
    """Return evenly spaced indices. They repeat in a short segment, so no mask is needed."""
    return (2 * np.arange(ATTENTION_FRAME_COUNT) + 1) * frame_count // (2 * ATTENTION_FRAME_COUNT)


def add_depth_axis(x: np.ndarray) -> np.ndarray:
    """View a loaded input as (rows, depth, width), the shape that neural heads take."""
    return x[:, None] if x.ndim == 2 else x


def load_head_input(
    head_input: HeadInput,
    features: EmbeddingReader,
    positions: np.ndarray,
    speakers: np.ndarray | None = None,
) -> np.ndarray:
    """Load the segments at `positions` of `features`, in the shape of `head_input.form`.

    With `speakers`, which has one entry per position, each speaker's rows are standardized.
    """
    if head_input.form == "frames":
        x = _allocate_input(head_input, (len(positions), ATTENTION_FRAME_COUNT, features.dim))
        for row, position in enumerate(positions):
            frames = features.frames(position, head_input.layers[0])
            x[row] = frames[sample_frame_indices(len(frames))]
        _standardize_per_speaker(x, speakers)
        return x

    def load_layer(layer: int) -> np.ndarray:
        vectors = features.pooled(layer, head_input.pooling, positions)
        _standardize_per_speaker(vectors, speakers)
        return vectors

    width = features.dim * len(head_input.pooling.split("+"))
    if head_input.form == "averaged":
        x = np.zeros((len(positions), width), np.float32)
        for vectors in map(load_layer, head_input.layers):
            # Normalize by each row's RMS: no layer dominates, and nothing leaks between rows.
            vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors) / width + 1e-12)[:, None]
            x += vectors
        return x

    x = _allocate_input(head_input, (len(positions), len(head_input.layers), width))
    for index, vectors in enumerate(map(load_layer, head_input.layers)):
        x[:, index] = (
            vectors if x.dtype == np.float32 else vectors.clip(-_MAX_FLOAT16, _MAX_FLOAT16)
        )
    return x.reshape(len(x), -1) if head_input.form == "joined" else x


def _allocate_input(head_input: HeadInput, shape: tuple[int, int, int]) -> np.ndarray:
    # Three-dimensional inputs use float16, like stored frames, to halve their memory.
    dtype = np.dtype(np.float32 if head_input.form == "joined" else np.float16)
    if np.prod(shape) * dtype.itemsize > _MAX_INPUT_BYTES:
        raise UsageError(
            f"The {head_input.description} for {shape[0]:,} segments takes over "
            f"{_MAX_INPUT_BYTES >> 30} GiB. Use fewer layers, or select fewer segments with "
            f"{format_option('where')}."
        )
    return np.empty(shape, dtype)


def _standardize_per_speaker(x: np.ndarray, speakers: np.ndarray | None) -> None:
    """Standardize the features of each speaker's rows of `x` in place."""
    if speakers is None:
        return
    axes = tuple(range(x.ndim - 1))
    for rows in pd.Series(speakers).groupby(speakers).indices.values():
        values = x[rows].astype(np.float32)
        x[rows] = (values - values.mean(axes)) / (values.std(axes) + 1e-6)
