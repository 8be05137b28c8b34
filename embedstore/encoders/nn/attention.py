"""Self-attention within each clip of a packed batch.

The kernel that a clip gets never depends on the other clips, so neither does its rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.nn.onednn_kernels import can_use_onednn, matmul
from embedstore.encoders.nn.packing import LengthBucket, PackedLayout

# From this length, two oneDNN matmuls per head are faster than torch's fused attention.
_MIN_ONEDNN_FRAME_COUNT = 260
_MAX_SCORE_COUNT = 1 << 28  # elements of the bias that are materialized at once


class AttentionBias(NamedTuple):
    """Adds `gate[query, head] * get_table(length)[head, query, key]` to the attention scores.

    The table's key axis is reversed, which lets it be a strided view of one row per head.
    """

    gate: Tensor
    get_table: Callable[[int], Tensor]


def compute_attention(
    qkv: Tensor, layout: PackedLayout, bias: AttentionBias | None = None, allow_flash: bool = True
) -> Tensor:
    """Map `qkv`, (frames, 3, heads, head dim), to (frames, heads, head dim)."""
    if allow_flash and not bias and supports_flash_attention(qkv):
        return _compute_flash_attention(qkv, layout)
    if not qkv.is_cpu:
        return compute_grouped_attention(qkv, layout, bias)
    lengths = layout.lengths.tolist()
    if bias:
        clip_biases = [bias._replace(gate=gate) for gate in bias.gate.split(lengths)]
        return torch.cat(list(map(_compute_clip_attention, qkv.split(lengths), clip_biases)))
    return torch.cat([_compute_clip_attention(clip_qkv, None) for clip_qkv in qkv.split(lengths)])


def supports_flash_attention(qkv: Tensor) -> bool:
    return (
        _supports_tensor_cores(qkv)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(qkv.device) >= (8, 0)
    )


def _supports_tensor_cores(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float32 and x.shape[-1] % 8 == 0


def _compute_flash_attention(qkv: Tensor, layout: PackedLayout) -> Tensor:
    query, key, value = qkv.unbind(1)
    offsets = layout.cu_seqlens
    max_length = int(layout.lengths.max())
    # Not `varlen_attn`, which on an H100 selects cuDNN if any clip has over 128 frames.
    # The last arguments are dropout_p, is_causal and return_debug_mask.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, offsets, offsets, max_length, max_length, 0.0, False, False
    )[0]


def compute_grouped_attention(
    qkv: Tensor, layout: PackedLayout, bias: AttentionBias | None
) -> Tensor:
    """As `compute_attention`, with one padded and masked batch for each length bucket."""
    buckets, unpadding_indices = layout.length_buckets
    head_count = qkv.shape[2]
    outputs = []
    for row_indices, is_valid in buckets:
        batch_size, length = row_indices.shape
        if bias:
            batch_size = max(_MAX_SCORE_COUNT // (head_count * length * length), 1)
        for batch in map(LengthBucket, row_indices.split(batch_size), is_valid.split(batch_size)):
            outputs.append(_compute_bucket_attention(qkv, batch, bias))
    return torch.cat(outputs).index_select(0, unpadding_indices)


def _compute_bucket_attention(
    qkv: Tensor, bucket: LengthBucket, bias: AttentionBias | None
) -> Tensor:
    """Return (clips * padded length, heads, head dim) for the clips of `bucket`."""
    row_indices, is_valid = bucket
    length = row_indices.shape[1]
    head_count = qkv.shape[2]

    def gather_padded(x: Tensor) -> Tensor:
        return x.index_select(0, row_indices.flatten()).unflatten(0, row_indices.shape)

    query, key, value = gather_padded(qkv).permute(2, 0, 3, 1, 4).unbind()
    mask = query.new_zeros(is_valid.shape).masked_fill_(~is_valid, -torch.inf)[:, None, None]
    if bias:
        gate = gather_padded(bias.gate)
        mask = torch.addcmul(mask.flip(-1), gate.mT[..., None], bias.get_table(length))
        key = key.flip(2)
        value = value.flip(2)
    mask = mask.to(query.dtype).expand(-1, head_count, length, -1)
    return _compute_masked_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1)


def _compute_masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if not _supports_tensor_cores(query):
        return F.scaled_dot_product_attention(query, key, value, mask)
    if mask.stride(2):  # not broadcast over the queries
        mask = mask.contiguous()
    # Called directly: in half precision torch may select cuDNN, which plans each new shape.
    # The last argument is compute_log_sumexp.
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]


def _compute_clip_attention(qkv: Tensor, bias: AttentionBias | None) -> Tensor:
    """As `compute_attention`, for one clip on the CPU."""
    frame_count, _, head_count, head_dim = qkv.shape
    scale = head_dim**-0.5
    query, key, value = qkv.permute(1, 2, 0, 3)  # each is (heads, frames, head dim)
    if bias:
        key = key.flip(1)
        value = value.flip(1)
        gates = bias.gate.T[..., None].to(qkv.dtype)
        tables = bias.get_table(frame_count).to(qkv.dtype)

    if qkv.dtype == torch.bfloat16:  # torch already uses oneDNN for matmuls of this dtype
        scores = (query * scale).contiguous() @ key.contiguous().mT
        if bias:
            scores = torch.addcmul(scores, gates, tables)
        return (scores.float().softmax(-1).to(qkv.dtype) @ value.contiguous()).transpose(0, 1)

    if frame_count < _MIN_ONEDNN_FRAME_COUNT or qkv.requires_grad or not can_use_onednn(qkv):
        mask = (gates * tables)[None] if bias else None
        output = F.scaled_dot_product_attention(query[None], key[None], value[None], mask)
        return output[0].transpose(0, 1)

    query = (query * scale).contiguous()
    key = key.contiguous()
    value = value.contiguous()
    head_outputs = []
    for head in range(head_count):
        scores = matmul(query[head], key[head].T)
        if bias:
            scores.addcmul_(gates[head], tables[head])
        head_outputs.append(matmul(scores.softmax(-1), value[head]))
    return torch.stack(head_outputs, 1)
