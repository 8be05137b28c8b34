"""The transformer that all native families share: packed, unpadded and differentiable.

Saved training states identify parameters by index, so the order in which modules register their
parameters and submodules is part of that file format.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.nn.attention import compute_attention
from embedstore.encoders.nn.kernel_backends import BackendModule
from embedstore.encoders.nn.layers import FusedLinear, PretrainedLayerNorm
from embedstore.encoders.nn.packing import PackedLayout
from embedstore.encoders.nn.quantization import quantize_linear_layers
from embedstore.encoders.nn.regularization import NO_REGULARIZATION, RegularizationConfig
from embedstore.encoders.nn.weights import CheckpointWeights, PretrainedModule

LOW_PRECISIONS = ("int8", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class TransformerBlockConfig:
    """A block's dimensions, and the names of its submodules in the family's checkpoints."""

    hidden_size: int
    intermediate_size: int
    head_count: int
    pre_norm: bool
    eps: float
    attention_name: str
    attention_norm_name: str
    up_proj_name: str
    down_proj_name: str
    has_key_bias: bool = True


class TransformerBlock(BackendModule):
    def __init__(
        self, weights: CheckpointWeights, config: TransformerBlockConfig, index: int, is_last: bool
    ) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.pre_norm = config.pre_norm
        self.is_last = is_last
        # If a family sets it, it maps the attention's input to an `AttentionBias`.
        self.position_bias_gate: nn.Module | None = None

        dim = config.hidden_size
        prefix = f"encoder.layers.{index}"
        attention_prefix = f"{prefix}.{config.attention_name}"
        key_name = f"{attention_prefix}.k_proj"
        self.qkv_proj = FusedLinear(
            weights,
            dim,
            dim,
            f"{attention_prefix}.q_proj",
            key_name,
            f"{attention_prefix}.v_proj",
            name_without_bias=None if config.has_key_bias else key_name,
        )
        self.out_proj = FusedLinear(weights, dim, dim, f"{attention_prefix}.out_proj")
        self.up_proj = FusedLinear(
            weights, dim, config.intermediate_size, f"{prefix}.{config.up_proj_name}"
        )
        self.down_proj = FusedLinear(
            weights, config.intermediate_size, dim, f"{prefix}.{config.down_proj_name}"
        )
        self.attention_norm = PretrainedLayerNorm(
            weights, f"{prefix}.{config.attention_norm_name}", dim, config.eps
        )
        self.feed_forward_norm = PretrainedLayerNorm(
            weights, f"{prefix}.final_layer_norm", dim, config.eps
        )

    def forward(self, x: Tensor, layout: PackedLayout, dropout: float = 0.0) -> Tensor:
        """Map (frames of all clips, dim) to the same shape."""

        def add_projection(residual: Tensor, projection: FusedLinear, branch: Tensor) -> Tensor:
            if dropout:
                return residual + F.dropout(projection(branch), dropout)
            return projection(branch, residual=residual)

        def add_and_normalize(
            residual: Tensor, projection: FusedLinear, branch: Tensor, norm: PretrainedLayerNorm
        ) -> tuple[Tensor, Tensor]:
            """Return the next residual, and the next branch's normalized input."""
            if self.backend == "fused":
                from embedstore.encoders.nn.triton_kernels import apply_layer_norm

                total = projection(branch)
                normalized = apply_layer_norm(
                    total,
                    norm.weight,
                    norm.bias,
                    norm.eps,
                    residual=residual,
                    store_sum=self.pre_norm,
                )
            else:
                total = add_projection(residual, projection, branch)
                normalized = norm(total)
            return total if self.pre_norm else normalized, normalized

        if self.pre_norm:
            attended = self._apply_attention(self.attention_norm(x), layout)
            x, normalized = add_and_normalize(x, self.out_proj, attended, self.feed_forward_norm)
            return add_projection(x, self.down_proj, self.up_proj(normalized, gelu=True))
        attended = self._apply_attention(x, layout)
        x, _ = add_and_normalize(x, self.out_proj, attended, self.attention_norm)
        activations = self.up_proj(x, gelu=True)
        x, _ = add_and_normalize(x, self.down_proj, activations, self.feed_forward_norm)
        return x

    def _apply_attention(self, x: Tensor, layout: PackedLayout) -> Tensor:
        # The last block's attention scores can be huge. Mixed-precision training computes them in
        # float32, so that it rounds no more than inference does.
        needs_float32 = self.is_last and torch.is_autocast_enabled(x.device.type)
        with torch.autocast(x.device.type, enabled=False) if needs_float32 else nullcontext():
            if needs_float32:
                x = x.float()
            qkv = self.qkv_proj(x).unflatten(1, (3, self.head_count, -1))
            bias = self.position_bias_gate(x) if self.position_bias_gate else None
            return compute_attention(qkv, layout, bias, self.backend != "grouped").flatten(1)


class EncoderNetwork(PretrainedModule):
    """The base class of the families that are implemented natively, and can be fine-tuned.

    A subclass sets `feature_encoder`, which maps (waveforms, recompute) to packed convolutional
    features and their layout, and implements `embed_features`.
    """

    allows_nan: ClassVar[bool] = False
    feature_encoder: nn.Module

    def __init__(
        self, weights: CheckpointWeights, config: TransformerBlockConfig, block_count: int
    ) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self._untruncated_block_count = block_count
        # Applied after the last block with pre-norm, and before the first block with post-norm.
        self.norm = PretrainedLayerNorm(
            weights, "encoder.layer_norm", config.hidden_size, config.eps
        )
        self.blocks = nn.ModuleList(
            TransformerBlock(weights, config, index, is_last=index == block_count - 1)
            for index in range(block_count)
        )

    @abstractmethod
    def embed_features(
        self, features: Tensor, layout: PackedLayout, regularization: RegularizationConfig
    ) -> Tensor:
        """Map the convolutional features to the transformer's input, with positions added."""

    def prepack_feature_encoder(self, dtype: torch.dtype) -> None:
        """Prepack for oneDNN the layers of `feature_encoder` that are not a `FusedLinear`."""

    def list_blocks(self) -> list[TransformerBlock]:
        """Return `blocks` with their static type."""
        return [block for block in self.blocks if isinstance(block, TransformerBlock)]

    def truncate_blocks(self, block_count: int) -> Self:
        """Keep the first `block_count` blocks. The remaining hidden states do not change."""
        del self.blocks[block_count:]
        return self

    def freeze_for_inference(self, device: torch.device, precision: str) -> Self:
        """Move to `device` and precompute all that depends only on the weights. Irreversible."""
        self.requires_grad_(False).to(device)
        if device.type == "cpu" and precision != "float16" and onednn_kernels.has_onednn():
            self._prepack_weights(precision)
        else:
            self.to(getattr(torch, precision))
        for parameter in self.parameters():  # memory-mapped tensors would change with the file
            parameter.data = parameter.data.clone()
        return self

    def _prepack_weights(self, precision: str) -> None:
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.prepack_feature_encoder(dtype)
        layers = [module for module in self.modules() if isinstance(module, FusedLinear)]
        reducible_layers = self._list_reduced_precision_layers(precision)
        if precision == "int8":  # first, because calibration runs the other layers unpacked
            quantize_linear_layers(reducible_layers, lambda waveform: self([waveform])[0])
        for layer in layers:
            if layer not in reducible_layers:
                kernel = onednn_kernels.prepack_linear(layer.weight, layer.bias, torch.float32)
                layer.set_kernel(kernel)
            elif precision != "int8":
                layer.set_kernel(onednn_kernels.prepack_linear(layer.weight, layer.bias, dtype))

    def _list_reduced_precision_layers(self, precision: str) -> list[FusedLinear]:
        """Return the linear layers that compute in `precision`. The others stay in float32."""
        # Later blocks would amplify the int8 errors of the first blocks a hundredfold.
        first_index = self._untruncated_block_count // 3 if precision == "int8" else 0
        layers = []
        for block in self.list_blocks()[first_index:]:
            if not block.is_last:  # the last block's attention scores can be huge
                layers.append(block.qkv_proj)
            layers += [block.out_proj, block.up_proj, block.down_proj]
        return layers

    def export_state_dict(self) -> dict[str, Tensor]:
        """Return CPU copies of the weights, named and shaped as in transformers' base model."""
        modules = [module for module in self.modules() if isinstance(module, PretrainedModule)]
        return {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for module in modules
            for name, tensor in module.export_weights()
        }

    def forward(self, waveforms: Sequence[np.ndarray]) -> tuple[Iterator[Tensor], PackedLayout]:
        features, layout = self.extract_features(waveforms)
        return self.iter_hidden_states(features, layout), layout

    def extract_features(
        self, waveforms: Sequence[np.ndarray], recompute: bool = False
    ) -> tuple[Tensor, PackedLayout]:
        """Return the convolutional features, (frames of all clips, channels), and their layout."""
        return self.feature_encoder(waveforms, recompute)

    def iter_hidden_states(
        self,
        features: Tensor,
        layout: PackedLayout,
        regularization: RegularizationConfig = NO_REGULARIZATION,
    ) -> Iterator[Tensor]:
        """Lazily yield the hidden states from layer 0, given the convolutional `features`."""
        x = self.embed_features(features, layout, regularization)
        if not self.pre_norm:
            x = self.norm(x)
        return self.iter_hidden_states_from(0, x, layout, regularization)

    def iter_hidden_states_from(
        self,
        layer: int,
        x: Tensor,
        layout: PackedLayout,
        regularization: RegularizationConfig = NO_REGULARIZATION,
    ) -> Iterator[Tensor]:
        """Yield `x`, the hidden state of `layer`, and then those of the later layers.

        A block that layerdrop skips repeats its input.
        """
        for block in islice(self.blocks, layer, None):
            yield x
            if regularization.layerdrop and torch.rand(()) < regularization.layerdrop:
                continue
            if regularization.recompute:
                x = checkpoint(block, x, layout, regularization.dropout, use_reentrant=False)
            else:
                x = block(x, layout, regularization.dropout)
        is_truncated = len(self.blocks) < self._untruncated_block_count
        yield self.norm(x) if self.pre_norm and not is_truncated else x
