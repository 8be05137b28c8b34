"""The wav2vec2 and HuBERT network."""

from typing import Self

import torch
from torch import Tensor, nn

from embedstore.encoders.nn.layers import FusedLinear, PretrainedLayerNorm
from embedstore.encoders.nn.packing import PackedLayout
from embedstore.encoders.nn.regularization import RegularizationConfig, sample_time_mask
from embedstore.encoders.nn.transformer import (
    LOW_PRECISIONS,
    EncoderNetwork,
    TransformerBlockConfig,
)
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from embedstore.encoders.wav2vec2.feature_encoder import Wav2Vec2FeatureEncoder
from embedstore.encoders.wav2vec2.positional_conv import PositionalConvEmbedding

_MASK_EMBEDDING_NAME = "masked_spec_embed"


class Wav2Vec2Network(EncoderNetwork):
    """Either GroupNorm with post-norm blocks (base), or LayerNorm with pre-norm blocks (XLSR)."""

    feature_encoder: Wav2Vec2FeatureEncoder

    def __init__(self, architecture: Wav2Vec2Architecture, weights: CheckpointWeights) -> None:
        dim = architecture.embedding_dim
        conv_dim = architecture.conv_feature_dim
        block_config = TransformerBlockConfig(
            hidden_size=dim,
            intermediate_size=architecture.intermediate_size,
            head_count=architecture.num_attention_heads,
            pre_norm=architecture.do_stable_layer_norm,
            eps=architecture.layer_norm_eps,
            attention_name="attention",
            attention_norm_name="layer_norm",
            up_proj_name="feed_forward.intermediate_dense",
            down_proj_name="feed_forward.output_dense",
        )
        super().__init__(weights, block_config, architecture.block_count)
        self.feature_encoder = Wav2Vec2FeatureEncoder(weights, architecture)
        self.conv_norm: nn.Module = nn.Identity()
        if architecture.feat_proj_layer_norm:
            self.conv_norm = PretrainedLayerNorm(
                weights, "feature_projection.layer_norm", conv_dim, architecture.layer_norm_eps
            )
        self.feature_projection = FusedLinear(
            weights, conv_dim, dim, "feature_projection.projection"
        )
        if _MASK_EMBEDDING_NAME in weights:
            self.mask_embedding = weights.pop_parameter(_MASK_EMBEDDING_NAME, dim)
        else:  # checkpoints that were fine-tuned for transcription often omit it
            self.mask_embedding = nn.Parameter(torch.zeros(dim))
        self.positional_conv = PositionalConvEmbedding(weights, architecture)

    def export_weights(self) -> NamedTensors:
        yield _MASK_EMBEDDING_NAME, self.mask_embedding

    def freeze_for_inference(self, device: torch.device, precision: str) -> Self:
        # The last bit of an FFT depends on the batch, and a low precision would amplify it.
        spectrum_dtype = torch.complex128 if precision in LOW_PRECISIONS else torch.complex64
        self.positional_conv.freeze_kernel_spectrum(device, spectrum_dtype)
        first_conv = self.feature_encoder.first_conv
        float32_weight = first_conv.weight.detach().to(device, copy=True)
        super().freeze_for_inference(device, precision)
        first_conv.weight = nn.Parameter(float32_weight, requires_grad=False)
        self.feature_encoder.output_dtype = self.mask_embedding.dtype
        return self

    def prepack_feature_encoder(self, dtype: torch.dtype) -> None:
        self.feature_encoder.prepack_weights(dtype)

    def embed_features(
        self, features: Tensor, layout: PackedLayout, regularization: RegularizationConfig
    ) -> Tensor:
        x = self.feature_projection(self.conv_norm(features)).to(self.mask_embedding.dtype)
        if regularization.time_mask:
            mask = sample_time_mask(layout, regularization.time_mask, x.device)
            x = torch.where(mask, self.mask_embedding, x)
        return x + self.positional_conv(x, layout)
