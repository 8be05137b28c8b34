"""Fused Triton kernels for inference on a GPU. They are not differentiable.

Import this module only where the kernels are selected: Triton is missing on some platforms.

All kernels accumulate in float32. Tile sizes depend only on the widths, and no argument that
varies with the batch is specialized, so each kernel compiles once for a model and a row's result
does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts


@triton.jit
def _apply_gelu(x):
    """The exact GELU, and not the tanh approximation that cuBLAS can fuse."""
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _normalize_rows(x, weight, bias, eps, columns, WIDTH: tl.constexpr):
    """LayerNorm of a (rows, columns) tile that holds whole rows, with zeros beyond WIDTH."""
    is_valid = columns < WIDTH
    x = tl.where(is_valid, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    scale = tl.load(weight + columns, is_valid, 0.0).to(tl.float32)
    return x * scale + tl.load(bias + columns, is_valid, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def matmul_kernel(
    x,
    weight,
    bias,
    output,
    row_count,
    ROW_STRIDE: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    # Consecutive programs share their rows, which then stay in the L2 cache.
    column_tile_count = (OUT_WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    row_tile = (tl.program_id(0) // column_tile_count).to(tl.int64)
    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.program_id(0) % column_tile_count * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    depths = tl.arange(0, TILE_DEPTH)

    # A tile that crosses an edge reads valid rows again, which is cheaper than a mask in the loop.
    x_pointers = x + tl.minimum(rows, row_count - 1) * ROW_STRIDE + depths[None, :]
    weight_rows = columns if OUT_WIDTH % TILE_COLUMNS == 0 else columns % OUT_WIDTH
    weight_pointers = weight + weight_rows[None, :] * IN_WIDTH + depths[:, None]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, IN_WIDTH, TILE_DEPTH):
        if IN_WIDTH % TILE_DEPTH == 0:
            x_tile = tl.load(x_pointers)
            weight_tile = tl.load(weight_pointers)
        else:
            x_tile = tl.load(x_pointers, depths[None, :] < IN_WIDTH - start, 0.0)
            weight_tile = tl.load(weight_pointers, depths[:, None] < IN_WIDTH - start, 0.0)
        total = tl.dot(x_tile, weight_tile, total)
        x_pointers += TILE_DEPTH
        weight_pointers += TILE_DEPTH

    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GELU:
        total = _apply_gelu(total)
    is_valid = (rows < row_count) & (columns[None, :] < OUT_WIDTH)
    tl.store(output + rows * OUT_WIDTH + columns[None, :], total, is_valid)


def convolve_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, stride: int = 1, gelu: bool = False
) -> Tensor:
    """Convolve (rows, in channels) with `weight`, (out channels, taps, in channels), unpadded.

    The taps of one output row are contiguous in `x`, so this is one matmul on overlapping rows.
    With one tap it is a linear layer.
    """
    out_width, tap_count, in_width = weight.shape
    row_count = (len(x) - tap_count) // stride + 1
    output = x.new_empty(row_count, out_width)
    tile_size = 128
    grid = (triton.cdiv(row_count, tile_size) * triton.cdiv(out_width, tile_size),)
    with torch.cuda.device_of(x):
        matmul_kernel[grid](
            x.contiguous(),
            weight.contiguous(),
            bias,
            output,
            row_count,
            ROW_STRIDE=stride * in_width,
            IN_WIDTH=tap_count * in_width,
            OUT_WIDTH=out_width,
            GELU=gelu,
            TILE_ROWS=tile_size,
            TILE_COLUMNS=tile_size,
            TILE_DEPTH=64,
            num_warps=8,
            num_stages=3,
        )
    return output


@triton.jit
def layer_norm_kernel(
    x,
    residual,
    weight,
    bias,
    output,
    eps,
    WIDTH: tl.constexpr,
    STORE_SUM: tl.constexpr,
    GELU: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    is_valid = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, is_valid, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offsets, is_valid, 0.0).to(tl.float32)
    if STORE_SUM:
        tl.store(x + offsets, row, is_valid)
    row = _normalize_rows(row, weight, bias, eps, columns, WIDTH)
    if GELU:
        row = _apply_gelu(row)
    tl.store(output + offsets, row, is_valid)


def apply_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    store_sum: bool = False,
    gelu: bool = False,
) -> Tensor:
    """Return the LayerNorm of `x + residual`, (rows, width), with an optional GELU.

    With `store_sum`, the sum replaces the values of `x`, which must then be contiguous.
    """
    x = x.contiguous()
    output = torch.empty_like(x)
    tile_columns = triton.next_power_of_2(x.shape[1])
    with torch.cuda.device_of(x):
        layer_norm_kernel[(len(x),)](
            x,
            None if residual is None else residual.contiguous(),
            weight,
            bias,
            output,
            eps,
            WIDTH=x.shape[1],
            STORE_SUM=store_sum,
            GELU=gelu,
            TILE_COLUMNS=tile_columns,
            num_warps=max(tile_columns // 512, 1),
        )
    return output


@triton.jit
def pooling_kernel(
    x, cu_seqlens, output, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
):
    sequence = tl.program_id(0)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    start = tl.load(cu_seqlens + sequence)
    length = tl.load(cu_seqlens + sequence + 1) - start
    rows = tl.arange(0, TILE_ROWS)[:, None]
    pointers = x + start.to(tl.int64) * WIDTH + rows * WIDTH + columns[None, :]

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    maximum = tl.full((TILE_ROWS, TILE_COLUMNS), float("-inf"), tl.float32)
    for first_row in range(0, length, TILE_ROWS):
        is_valid = (first_row + rows < length) & (columns[None, :] < WIDTH)
        tile = tl.load(pointers + first_row * WIDTH, is_valid, 0.0).to(tl.float32)
        total += tile
        maximum = tl.where(is_valid, tl.maximum(maximum, tile), maximum)
    mean = tl.sum(total, 0) / length

    # A second pass, because the mean of squares loses the variance of a channel with a large mean.
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first_row in range(0, length, TILE_ROWS):
        is_valid = (first_row + rows < length) & (columns[None, :] < WIDTH)
        tile = tl.load(pointers + first_row * WIDTH, is_valid, 0.0).to(tl.float32) - mean[None, :]
        total += tl.where(is_valid, tile * tile, 0.0)

    statistics = output + sequence * 3 * WIDTH + columns
    tl.store(statistics, mean, columns < WIDTH)
    tl.store(statistics + WIDTH, tl.sqrt(tl.sum(total, 0) / length), columns < WIDTH)
    tl.store(statistics + 2 * WIDTH, tl.max(maximum, 0), columns < WIDTH)


def pool_statistics(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Reduce packed (rows, dim) to float32 (sequences, 3, dim): mean, population std and max."""
    width = x.shape[1]
    output = x.new_empty(len(cu_seqlens) - 1, 3, width, dtype=torch.float32)
    tile_columns = 64
    with torch.cuda.device_of(x):
        pooling_kernel[(len(output), triton.cdiv(width, tile_columns))](
            x.contiguous(), cu_seqlens, output, WIDTH=width, TILE_ROWS=32, TILE_COLUMNS=tile_columns
        )
    return output


@triton.jit(do_not_specialize_on_alignment=["windows", "clip_ids"])
def clip_filter_kernel(
    windows,
    filters,
    clip_ids,
    norm_weight,
    norm_bias,
    output,
    eps,
    SLOT_ROWS: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    tiles_per_slot = (SLOT_ROWS + TILE_ROWS - 1) // TILE_ROWS
    slot = (tl.program_id(0) // tiles_per_slot).to(tl.int64)
    slot_rows = tl.program_id(0) % tiles_per_slot * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    rows = slot * SLOT_ROWS + slot_rows
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    taps = tl.arange(0, TILE_DEPTH)

    is_window_valid = (slot_rows < SLOT_ROWS) & (taps[None, :] < TAP_COUNT)
    window_tile = tl.load(windows + rows * TAP_COUNT + taps[None, :], is_window_valid, 0.0)
    filter_rows = tl.load(clip_ids + slot) * TAP_COUNT + taps[:, None]
    is_filter_valid = (taps[:, None] < TAP_COUNT) & (columns < WIDTH)
    filter_tile = tl.load(filters + filter_rows * WIDTH + columns, is_filter_valid, 0.0)
    # Plain TF32 would put rounding noise in the empty bands of phone speech.
    tile = tl.dot(window_tile, filter_tile, input_precision="tf32x3")
    if norm_weight is not None:
        tile = _normalize_rows(tile, norm_weight, norm_bias, eps, columns, WIDTH)
    is_valid = (slot_rows < SLOT_ROWS) & (columns < WIDTH)
    tl.store(output + rows * WIDTH + columns, _apply_gelu(tile), is_valid)


def apply_clip_filters(
    windows: Tensor,
    filters: Tensor,
    clip_ids: Tensor,
    norm_parameters: tuple[Tensor, Tensor, float] | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return GELU(optional LayerNorm(windows[slot] @ filters[clip_ids[slot]])) for all slots.

    `windows` is float32 (slots, rows per slot, taps), and `filters` is float32 (clips, taps,
    channels). `norm_parameters` is (weight, bias, eps). The result is (slots * rows per slot,
    channels) in `dtype`.
    """
    slot_count, slot_rows, tap_count = windows.shape
    width = filters.shape[2]
    output = windows.new_empty(slot_count * slot_rows, width, dtype=dtype)
    norm_weight, norm_bias, eps = norm_parameters or (None, None, 0.0)
    if norm_weight is None:
        tile_rows = 64
        tile_columns = 128
    else:  # a tile holds whole rows
        tile_rows = _MIN_DOT_SIZE
        tile_columns = max(triton.next_power_of_2(width), _MIN_DOT_SIZE)
    grid = (slot_count * triton.cdiv(slot_rows, tile_rows), triton.cdiv(width, tile_columns))
    with torch.cuda.device_of(windows):
        clip_filter_kernel[grid](
            windows.contiguous(),
            filters.contiguous(),
            clip_ids,
            norm_weight,
            norm_bias,
            output,
            eps,
            SLOT_ROWS=slot_rows,
            TAP_COUNT=tap_count,
            WIDTH=width,
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=tile_columns,
            TILE_DEPTH=max(triton.next_power_of_2(tap_count), _MIN_DOT_SIZE),
        )
    return output
