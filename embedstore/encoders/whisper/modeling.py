"""Whisper's encoder. Clips are not padded by default: each uses a prefix of the position table."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from embedstore.encoders.mel import HOP_LENGTH, WINDOW_LENGTH, build_mel_filterbank
from embedstore.encoders.nn.layers import FusedLinear
from embedstore.encoders.nn.packing import (
    PackedLayout,
    copy_to_device,
    gather_rows,
    gather_rows_or_zeros,
    pack_waveforms,
)
from embedstore.encoders.nn.regularization import (
    NO_REGULARIZATION,
    RegularizationConfig,
    sample_time_mask,
)
from embedstore.encoders.nn.transformer import EncoderNetwork, TransformerBlockConfig
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors
from embedstore.encoders.whisper.config import WhisperArchitecture

_POSITION_EMBEDDING_NAME = "encoder.embed_positions.weight"
_KERNEL_SIZE = 3
_LOG10_DYNAMIC_RANGE = 8  # below the maximum of each clip's spectrogram
_PADDING_HOPS = 4  # after each clip, for its reflected edges


def compute_log_mel_spectrogram(
    waveforms: Sequence[np.ndarray], filterbank: Tensor
) -> tuple[Tensor, PackedLayout]:
    """Return float32 (10 ms frames of all clips, bands) on `filterbank`'s device, and its layout.

    It is computed in float64, because the last bit of an FFT depends on the batch.
    """
    device = filterbank.device
    layout = PackedLayout(np.array([len(waveform) // HOP_LENGTH for waveform in waveforms]), device)
    hop_offsets = layout.offsets + np.arange(len(waveforms) + 1) * _PADDING_HOPS
    padded_waveforms = [np.pad(waveform, WINDOW_LENGTH // 2, "reflect") for waveform in waveforms]
    signal = pack_waveforms(padded_waveforms, hop_offsets * HOP_LENGTH, device)

    windows = signal.unfold(0, WINDOW_LENGTH, HOP_LENGTH)
    windows = gather_rows(windows, layout.locate_rows(hop_offsets))
    hann_window = torch.hann_window(WINDOW_LENGTH, dtype=torch.double, device=device)
    spectrum = torch.fft.rfft(windows * hann_window)
    power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
    log_mel = (power @ filterbank).clamp_(min=1e-10).log10_().float()
    floors = layout.reduce_sequences(log_mel.amax(1, keepdim=True), "max") - _LOG10_DYNAMIC_RANGE
    log_mel = torch.maximum(log_mel, floors.index_select(0, layout.device_sequence_ids))
    return (log_mel + 4) / 4, layout


class WhisperConvLayer(FusedLinear):
    """A three-tap convolution and GELU, as one matmul on each row and its neighbours."""

    def __init__(
        self, weights: CheckpointWeights, in_channels: int, out_channels: int, name: str
    ) -> None:
        weight = weights.pop_tensor(f"{name}.weight", out_channels, in_channels, _KERNEL_SIZE)
        bias = weights.pop_tensor(f"{name}.bias", out_channels)
        linear_weights = CheckpointWeights(
            {f"{name}.weight": weight.mT.flatten(1), f"{name}.bias": bias}
        )
        super().__init__(linear_weights, _KERNEL_SIZE * in_channels, out_channels, name)

    def convolve_packed(
        self, x: Tensor, input_layout: PackedLayout, output_layout: PackedLayout, stride: int
    ) -> Tensor:
        """Convolve each clip of `x`, (rows, in channels), with zero padding at both ends."""
        clip_ids = output_layout.sequence_ids[:, None]
        positions = output_layout.position_ids[:, None] * stride + np.arange(-1, 2)
        is_inside_clip = (positions >= 0) & (positions < input_layout.lengths[clip_ids])
        taps = gather_rows_or_zeros(x, input_layout.offsets[clip_ids] + positions, is_inside_clip)
        return self(taps.view(len(positions), -1), gelu=True)

    def export_weights(self) -> NamedTensors:
        for name, tensor in super().export_weights():
            yield name, tensor.unflatten(1, (_KERNEL_SIZE, -1)).mT if tensor.ndim == 2 else tensor


class WhisperFeatureEncoder(nn.Module):
    def __init__(self, weights: CheckpointWeights, architecture: WhisperArchitecture) -> None:
        super().__init__()
        dim = architecture.embedding_dim
        self.architecture = architecture
        self._filterbank = build_mel_filterbank(architecture.num_mel_bins)
        self.conv1 = WhisperConvLayer(weights, architecture.num_mel_bins, dim, "encoder.conv1")
        self.conv2 = WhisperConvLayer(weights, dim, dim, "encoder.conv2")

    def forward(
        self, waveforms: Sequence[np.ndarray], recompute: bool = False
    ) -> tuple[Tensor, PackedLayout]:
        """Return (frames of all clips, dim) and the frame layout. `recompute` has no effect.

        For a padded architecture, the features cover 30 s per clip, but the layout counts only the
        frames of the original waveforms.
        """
        if not self.architecture.padded:
            return self._encode_waveforms(waveforms)
        padded_length = int(self.architecture.max_samples)
        features, _ = self._encode_waveforms(
            [np.pad(waveform, (0, padded_length - len(waveform))) for waveform in waveforms]
        )
        sample_counts = np.array([len(waveform) for waveform in waveforms])
        frame_counts = -(-sample_counts // self.architecture.hop_length)
        return features, PackedLayout(frame_counts, features.device)

    def _encode_waveforms(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        device = self.conv1.bias.device  # not `weight`, which prepacking deletes
        dtype = self.conv1.bias.dtype
        filterbank = copy_to_device(self._filterbank, device)
        x, mel_layout = compute_log_mel_spectrogram(waveforms, filterbank)
        frame_layout = PackedLayout((mel_layout.lengths + 1) // 2, device)
        x = self.conv1.convolve_packed(x.to(dtype), mel_layout, mel_layout, stride=1)
        x = self.conv2.convolve_packed(x, mel_layout, frame_layout, stride=2)
        return x, frame_layout


class WhisperNetwork(EncoderNetwork):
    feature_encoder: WhisperFeatureEncoder
    position_embeddings: Tensor

    def __init__(self, architecture: WhisperArchitecture, weights: CheckpointWeights) -> None:
        block_config = TransformerBlockConfig(
            hidden_size=architecture.embedding_dim,
            intermediate_size=architecture.encoder_ffn_dim,
            head_count=architecture.encoder_attention_heads,
            pre_norm=True,
            eps=1e-5,
            attention_name="self_attn",
            attention_norm_name="self_attn_layer_norm",
            up_proj_name="fc1",
            down_proj_name="fc2",
            has_key_bias=False,
        )
        super().__init__(weights, block_config, architecture.block_count)
        self.feature_encoder = WhisperFeatureEncoder(weights, architecture)
        self._is_padded = architecture.padded
        position_embeddings = weights.pop_tensor(
            _POSITION_EMBEDDING_NAME, architecture.max_source_positions, architecture.embedding_dim
        )
        self.register_buffer("position_embeddings", position_embeddings.clone())

    def export_weights(self) -> NamedTensors:
        yield _POSITION_EMBEDDING_NAME, self.position_embeddings

    def embed_features(
        self, features: Tensor, layout: PackedLayout, regularization: RegularizationConfig
    ) -> Tensor:
        if regularization.time_mask:
            mask = sample_time_mask(layout, regularization.time_mask, features.device)
            features = features.masked_fill(mask, 0)
        return features + gather_rows(self.position_embeddings, layout.position_ids)

    def iter_hidden_states(
        self,
        features: Tensor,
        layout: PackedLayout,
        regularization: RegularizationConfig = NO_REGULARIZATION,
    ) -> Iterator[Tensor]:
        if not self._is_padded:
            return super().iter_hidden_states(features, layout, regularization)
        padded_lengths = np.full(len(layout.lengths), len(self.position_embeddings))
        padded_layout = PackedLayout(padded_lengths, features.device)
        unpadded_rows = copy_to_device(layout.locate_rows(padded_layout.offsets), features.device)
        padded_states = super().iter_hidden_states(features, padded_layout, regularization)
        return (hidden_state.index_select(0, unpadded_rows) for hidden_state in padded_states)
