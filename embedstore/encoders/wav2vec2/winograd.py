"""A convolution with kernel size 3 and stride 2, in three quarters of the multiplications.

The middle tap is one matmul on the odd rows. The outer taps form a two-tap filter on the even rows,
for which Winograd's F(4, 2) computes four outputs from five matmuls.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.nn.onednn_kernels import apply_gelu, prepack_linear

WINOGRAD_TILE_SIZE = 4  # outputs that are computed together, and so must belong to one clip
_POINT_COUNT = 5
# The fifth interpolation point is infinity. Even spacing on the projective line minimizes the
# rounding error.
_FINITE_POINTS = np.tan(np.pi / 10 * np.array([-3, -1, 1, 3]))

_RowTransform = Callable[[Tensor], Tensor]


def _build_vandermonde_matrix(column_count: int) -> np.ndarray:
    finite_rows = np.vander(_FINITE_POINTS, column_count, increasing=True)
    return np.vstack([finite_rows, np.eye(column_count)[-1]])


_FILTER_TRANSFORM = _build_vandermonde_matrix(2)
_INPUT_TRANSFORM = np.linalg.inv(_build_vandermonde_matrix(_POINT_COUNT)).T
_OUTPUT_TRANSFORM = _build_vandermonde_matrix(WINOGRAD_TILE_SIZE).T


def prepack_winograd_convolution(
    weight: Tensor, bias: Tensor | None, gelu: bool
) -> Callable[[Tensor], Tensor]:
    """Return a convolution of (rows, in channels). `weight` is float32 (out, 3, in)."""
    first_tap = weight[:, 0].double()
    last_tap = weight[:, 2].double()
    point_kernels = [
        prepack_linear(first_factor * first_tap + last_factor * last_tap, None, weight.dtype)
        for first_factor, last_factor in _FILTER_TRANSFORM
    ]
    middle_kernel = prepack_linear(weight[:, 1].contiguous(), bias, weight.dtype)

    def run_convolution(x: Tensor) -> Tensor:
        transform_input, transform_output = _build_row_transforms(len(x))
        point_inputs = transform_input(x).chunk(_POINT_COUNT)
        point_outputs = torch.cat(
            [kernel(rows) for kernel, rows in zip(point_kernels, point_inputs, strict=True)]
        )
        output = middle_kernel(x[1:-1:2].contiguous(), residual=transform_output(point_outputs))
        return apply_gelu(output) if gelu else output

    return run_convolution


@lru_cache(256)
def _build_row_transforms(input_row_count: int) -> tuple[_RowTransform, _RowTransform]:
    """Return the maps from the even input rows to (point, tile) order, and from that to outputs."""
    output_row_count = (input_row_count - 1) // 2
    tile_count = -(-output_row_count // WINOGRAD_TILE_SIZE)
    tiles = np.arange(tile_count)[:, None]
    points = np.arange(_POINT_COUNT)
    # Clamped, because the last tile may be incomplete.
    even_rows = np.minimum(2 * (WINOGRAD_TILE_SIZE * tiles + points), input_row_count - 1)
    transform_input = _build_weighted_sum(
        np.tile(even_rows, (_POINT_COUNT, 1)), _INPUT_TRANSFORM.repeat(tile_count, 0)
    )
    point_rows = tiles + tile_count * points
    transform_output = _build_weighted_sum(
        point_rows.repeat(WINOGRAD_TILE_SIZE, 0)[:output_row_count],
        np.tile(_OUTPUT_TRANSFORM, (tile_count, 1))[:output_row_count],
    )
    return transform_input, transform_output


def _build_weighted_sum(row_indices: np.ndarray, weights: np.ndarray) -> _RowTransform:
    """Return the map from `x` to `y[i] = sum(weights[i, j] * x[row_indices[i, j]] for each j)`.

    Zero-weight terms are omitted: a tile's fifth input may belong to the next clip, and be NaN.
    """
    is_nonzero = np.abs(weights) > 1e-9
    term_counts = is_nonzero.sum(1)
    return partial(
        F.embedding_bag,
        torch.from_numpy(row_indices[is_nonzero]),
        offsets=torch.from_numpy(term_counts.cumsum() - term_counts),
        mode="sum",
        per_sample_weights=torch.from_numpy(weights[is_nonzero]).float(),
    )
