"""wav2vec2 and HuBERT: convolutions over the waveform, then a transformer."""

import math
from dataclasses import dataclass
from types import MappingProxyType

from embedstore.encoders.architecture import Architecture


@dataclass(frozen=True)
class Wav2Vec2Architecture(Architecture):
    """Names and defaults are those of transformers' model and preprocessor configurations."""

    FIXED_SETTINGS = MappingProxyType(
        {
            "hidden_act": "gelu",
            "feat_extract_activation": "gelu",
            "adapter_attn_dim": None,
            "add_adapter": False,
            "conv_pos_batch_norm": False,
        }
    )
    # Part of the store format: adding a field here would change existing feature-set ids.
    REQUIRED_IDENTITY_FIELDS = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "conv_dim",
        "conv_kernel",
        "conv_stride",
        "conv_bias",
        "feat_extract_norm",
        "feat_proj_layer_norm",
        "num_conv_pos_embeddings",
        "num_conv_pos_embedding_groups",
        "do_stable_layer_norm",
        "layer_norm_eps",
        "do_normalize",
    )

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    conv_dim: tuple[int, ...] = (512,) * 7
    conv_kernel: tuple[int, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[int, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: str = "group"
    feat_proj_layer_norm: bool = True
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16
    do_stable_layer_norm: bool = False
    layer_norm_eps: float = 1e-5
    do_normalize: bool = True

    @property
    def block_count(self) -> int:
        return self.num_hidden_layers

    @property
    def embedding_dim(self) -> int:
        return self.hidden_size

    @property
    def conv_feature_dim(self) -> int:
        return self.conv_dim[-1]

    @property
    def hop_length(self) -> int:
        return math.prod(self.conv_stride)

    @property
    def min_samples(self) -> int:
        return self.compute_input_length(1)

    def estimate_macs(self, sample_count: int, frames_per_clip: int = 0) -> float:
        row_count = float(sample_count)
        conv_macs = 0.0
        conv_shapes = zip(
            (1, *self.conv_dim), self.conv_dim, self.conv_kernel, self.conv_stride, strict=False
        )
        for in_channels, out_channels, kernel_size, stride in conv_shapes:
            row_count /= stride
            conv_macs += row_count * kernel_size * in_channels * out_channels

        # The remaining terms are per frame and per hidden channel.
        dim = self.hidden_size
        projection_macs = self.conv_dim[-1]
        positional_macs = dim // self.num_conv_pos_embedding_groups * self.num_conv_pos_embeddings
        block_macs = 4 * dim + 2 * self.intermediate_size + 2 * frames_per_clip
        macs_per_channel = projection_macs + positional_macs + self.num_hidden_layers * block_macs
        return conv_macs + row_count * dim * macs_per_channel

    def compute_input_length(self, frame_count: int, first_conv_index: int = 0) -> int:
        """Return the input length of convolution `first_conv_index` that yields `frame_count`."""
        length = frame_count
        for index in reversed(range(first_conv_index, len(self.conv_kernel))):
            length = (length - 1) * self.conv_stride[index] + self.conv_kernel[index]
        return length
