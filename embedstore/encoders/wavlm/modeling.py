"""The WavLM network."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from embedstore.encoders.nn.attention import AttentionBias
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors, PretrainedModule
from embedstore.encoders.wav2vec2.modeling import Wav2Vec2Network
from embedstore.encoders.wavlm.config import WavLMArchitecture

_BIAS_EMBEDDING_NAME = "encoder.layers.0.attention.rel_attn_embed.weight"


class WavLMNetwork(Wav2Vec2Network):
    def __init__(self, architecture: WavLMArchitecture, weights: CheckpointWeights) -> None:
        super().__init__(architecture, weights)
        self.position_bias = RelativePositionBias(weights, architecture)
        for index, block in enumerate(self.list_blocks()):
            block.position_bias_gate = PositionBiasGate(
                weights, architecture, index, self.position_bias.compute_bias_table
            )


class RelativePositionBias(PretrainedModule):
    """An attention bias for each head and each bucket of relative positions, for all blocks."""

    bucket_ids: Tensor  # for each relative position from -_max_distance to _max_distance

    def __init__(self, weights: CheckpointWeights, architecture: WavLMArchitecture) -> None:
        super().__init__()
        self.weight = weights.pop_parameter(
            _BIAS_EMBEDDING_NAME, architecture.num_buckets, architecture.num_attention_heads
        )
        self._max_distance = architecture.max_bucket_distance + 1
        relative_positions = torch.arange(-self._max_distance, self._max_distance + 1)
        self.register_buffer("bucket_ids", _compute_bucket_ids(relative_positions, architecture))

    def export_weights(self) -> NamedTensors:
        yield _BIAS_EMBEDDING_NAME, self.weight

    def compute_bias_table(self, length: int) -> Tensor:
        """Return the bias as a (heads, queries, reversed keys) view, for `length` frames."""
        relative_positions = torch.arange(length - 1, -length, -1, device=self.weight.device)
        clamped_positions = relative_positions.clamp(-self._max_distance, self._max_distance)
        bucket_ids = self.bucket_ids.index_select(0, clamped_positions + self._max_distance)
        return self.weight.index_select(0, bucket_ids).T.contiguous().unfold(1, length, 1)


def _compute_bucket_ids(relative_positions: Tensor, architecture: WavLMArchitecture) -> Tensor:
    """Per direction, short distances have one bucket each, and long ones share log-spaced ones."""
    buckets_per_direction = architecture.num_buckets // 2
    exact_count = buckets_per_direction // 2
    distances = relative_positions.abs()
    log_ratios = torch.log(distances.clamp(min=1) / exact_count)  # float32, as in WavLM's training
    max_log_ratio = math.log(architecture.max_bucket_distance / exact_count)
    log_buckets = exact_count + log_ratios / max_log_ratio * (buckets_per_direction - exact_count)
    log_buckets = log_buckets.long().clamp(max=buckets_per_direction - 1)
    bucket_ids = torch.where(distances < exact_count, distances, log_buckets)
    return bucket_ids + buckets_per_direction * (relative_positions > 0)


class PositionBiasGate(PretrainedModule):
    """Scales the position bias of one block, for each query frame and head."""

    def __init__(
        self,
        weights: CheckpointWeights,
        architecture: WavLMArchitecture,
        block_index: int,
        get_bias_table: Callable[[int], Tensor],
    ) -> None:
        super().__init__()
        self._prefix = f"encoder.layers.{block_index}.attention.gru_rel_pos"
        self._get_bias_table = get_bias_table
        head_count = architecture.num_attention_heads
        head_dim = architecture.embedding_dim // head_count
        self.weight = weights.pop_parameter(f"{self._prefix}_linear.weight", 8, head_dim)
        self.bias = weights.pop_parameter(f"{self._prefix}_linear.bias", 8)
        self.scale = weights.pop_parameter(f"{self._prefix}_const", 1, head_count, 1, 1)

    def export_weights(self) -> NamedTensors:
        yield f"{self._prefix}_linear.weight", self.weight
        yield f"{self._prefix}_linear.bias", self.bias
        yield f"{self._prefix}_const", self.scale

    def forward(self, x: Tensor) -> AttentionBias:
        # Each of the two gates sums four outputs of the linear layer.
        weight = self.weight.unflatten(0, (2, 4)).sum(1)
        bias = self.bias.unflatten(0, (2, 4)).sum(1)
        head_count = self.scale.numel()
        # Not a matmul, whose last bit would depend on the batch.
        logits = (x.view(len(x), head_count, 1, -1) * weight).sum(-1) + bias
        outer_gate, inner_gate = logits.double().sigmoid().unbind(-1)
        gate = outer_gate * (inner_gate * self.scale.flatten() - 1) + 2
        return AttentionBias(gate.to(x.dtype), self._get_bias_table)
