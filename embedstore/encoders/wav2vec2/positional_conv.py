"""wav2vec2's positional convolution (typically 128 taps in 16 groups), computed by FFT."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.nn.packing import PackedLayout, gather_rows, gather_rows_or_zeros
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors, PretrainedModule
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture

_PREFIX = "encoder.pos_conv_embed.conv"


class PositionalConvEmbedding(PretrainedModule):
    """Overlap-save convolution. No FFT block contains two clips, so clips are independent."""

    def __init__(self, weights: CheckpointWeights, architecture: Wav2Vec2Architecture) -> None:
        super().__init__()
        dim = architecture.hidden_size
        self.kernel_size = architecture.num_conv_pos_embeddings
        self.group_count = architecture.num_conv_pos_embedding_groups
        self.fft_size = 2 * self.kernel_size
        # Weight normalization: the magnitude and the direction of each tap.
        self.weight_g = weights.pop_parameter(f"{_PREFIX}.weight_g", 1, 1, self.kernel_size)
        self.weight_v = weights.pop_parameter(
            f"{_PREFIX}.weight_v", dim, dim // self.group_count, self.kernel_size
        )
        self.bias = weights.pop_parameter(f"{_PREFIX}.bias", dim)
        self._frozen_spectrum: Tensor | None = None

    def export_weights(self) -> NamedTensors:
        yield f"{_PREFIX}.parametrizations.weight.original0", self.weight_g
        yield f"{_PREFIX}.parametrizations.weight.original1", self.weight_v
        yield f"{_PREFIX}.bias", self.bias

    def freeze_kernel_spectrum(self, device: torch.device, dtype: torch.dtype) -> None:
        """Precompute the kernel's spectrum for inference. The FFTs then use the complex `dtype`."""
        self._frozen_spectrum = self._compute_kernel_spectrum().detach().to(device, dtype)

    def _compute_kernel_spectrum(self) -> Tensor:
        """Return the kernel as complex (frequencies, groups, in channels, out channels)."""
        weight = self.weight_v * (self.weight_g / self.weight_v.square().sum((0, 1)).sqrt())
        # Conjugated, because conv1d computes a cross-correlation.
        spectrum = torch.fft.rfft(weight, self.fft_size).conj_physical()
        return spectrum.unflatten(0, (self.group_count, -1)).permute(3, 0, 2, 1).contiguous()

    def forward(self, x: Tensor, layout: PackedLayout) -> Tensor:
        """Map (frames, dim) to the same shape and dtype, computing in at least float32."""
        kernel_spectrum = self._frozen_spectrum
        if kernel_spectrum is None:
            kernel_spectrum = self._compute_kernel_spectrum()
        frames_per_block = self.fft_size - self.kernel_size + 1
        block_layout = PackedLayout(-(-layout.lengths // frames_per_block), torch.device("cpu"))
        block_count = len(block_layout.sequence_ids)

        # Gather the blocks as (FFT size, blocks, dim), with zeros beyond the ends of each clip.
        block_starts = block_layout.position_ids * frames_per_block - self.kernel_size // 2
        positions = np.arange(self.fft_size)[:, None] + block_starts
        is_inside_clip = (positions >= 0) & (positions < layout.lengths[block_layout.sequence_ids])
        row_indices = layout.offsets[block_layout.sequence_ids] + positions
        blocks = gather_rows_or_zeros(x.to(kernel_spectrum.real.dtype), row_indices, is_inside_clip)
        blocks = blocks.unflatten(0, row_indices.shape)

        spectrum = torch.fft.rfft(blocks, dim=0).unflatten(2, (self.group_count, -1))
        spectrum = spectrum.transpose(1, 2).contiguous() @ kernel_spectrum
        convolved = torch.fft.irfft(spectrum.transpose(1, 2).flatten(2), self.fft_size, dim=0)

        block_in_clip, position_in_block = np.divmod(layout.position_ids, frames_per_block)
        block_ids = block_layout.offsets[layout.sequence_ids] + block_in_clip
        output = gather_rows(convolved.flatten(0, 1), position_in_block * block_count + block_ids)
        return F.gelu(output.float() + self.bias).to(x.dtype)
