"""wav2vec2's convolutional feature encoder, channels-last, over all clips at once.

The clips are concatenated in slots of one hop (320 samples), and each clip starts a new slot. The
convolutions run over that one signal. A frame within a clip depends on that clip only, and the one
or two frames that span each boundary are dropped.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from embedstore.encoders.nn.kernel_backends import BackendModule
from embedstore.encoders.nn.layers import PretrainedLayerNorm
from embedstore.encoders.nn.onednn_kernels import (
    apply_gelu,
    can_use_onednn,
    from_channels_last,
    prepack_convolution,
    to_channels_last,
)
from embedstore.encoders.nn.packing import PackedLayout, copy_to_device, gather_rows, pack_waveforms
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors, PretrainedModule
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from embedstore.encoders.wav2vec2.winograd import WINOGRAD_TILE_SIZE, prepack_winograd_convolution

# Output frames that are computed together. On a CPU, their activations should fit in the cache. On
# a GPU, each kernel should take longer than its launch.
_MAX_TILE_FRAMES = {"cpu": 128, "cuda": 8192}
_NORMALIZATION_EPS = 1e-7  # as in transformers' Wav2Vec2FeatureExtractor


class Wav2Vec2ConvLayer(PretrainedModule, BackendModule):
    """A strided convolution, an optional normalization, and GELU."""

    def __init__(
        self, weights: CheckpointWeights, architecture: Wav2Vec2Architecture, index: int
    ) -> None:
        super().__init__()
        self._name = f"feature_extractor.conv_layers.{index}"
        self.kernel_size = architecture.conv_kernel[index]
        self.stride = architecture.conv_stride[index]
        in_channels = architecture.conv_dim[index - 1] if index else 1
        out_channels = architecture.conv_dim[index]
        weight = weights.pop_tensor(
            f"{self._name}.conv.weight", out_channels, in_channels, self.kernel_size
        )
        self.weight = nn.Parameter(weight.mT.contiguous())  # (out, kernel size, in)
        self.bias: nn.Parameter | None = None
        if architecture.conv_bias:
            self.bias = weights.pop_parameter(f"{self._name}.conv.bias", out_channels)
        self.norm: PretrainedLayerNorm | None = None
        if architecture.feat_extract_norm == "layer" or index == 0:
            self.norm = PretrainedLayerNorm(weights, f"{self._name}.layer_norm", out_channels)
        self._kernel: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, in channels) to (about rows / stride, out channels)."""
        if self._kernel:
            x = self._kernel(x)  # includes the GELU if there is no normalization
            return self.norm(x.float(), gelu=True) if self.norm else x
        if self.backend == "fused":
            from embedstore.encoders.nn.triton_kernels import convolve_rows

            x = convolve_rows(x, self.weight, self.bias, stride=self.stride, gelu=not self.norm)
            return self.norm(x, gelu=True) if self.norm else x
        x = self._convolve_unpacked(x)
        return self.norm(x, gelu=True) if self.norm else apply_gelu(x)

    def prepack_weights(self, dtype: torch.dtype, output_rows_per_slot: int) -> None:
        """Replace `weight` with a oneDNN kernel for inference."""
        fuse_gelu = not self.norm
        supports_winograd = (
            self.kernel_size == 3
            and self.stride == 2
            and dtype == torch.float32
            and output_rows_per_slot % WINOGRAD_TILE_SIZE == 0  # so that no tile spans two clips
        )
        if supports_winograd:
            self._kernel = prepack_winograd_convolution(self.weight, self.bias, fuse_gelu)
        else:
            self._kernel = prepack_convolution(
                self.weight, self.bias, dtype, stride=self.stride, gelu=fuse_gelu
            )
        del self.weight

    def export_weights(self) -> NamedTensors:
        yield f"{self._name}.conv.weight", self.weight.mT
        if self.bias is not None:
            yield f"{self._name}.conv.bias", self.bias

    def _convolve_unpacked(self, x: Tensor) -> Tensor:
        if can_use_onednn(x):
            weight = to_channels_last(self.weight)
            output = F.conv2d(to_channels_last(x), weight, self.bias, (1, self.stride))
            return from_channels_last(output)

        # Up to `stride` adjacent taps form one row of a strided view, and so need one matmul.
        output_row_count = (len(x) - self.kernel_size) // self.stride + 1

        def slice_taps(first_tap: int) -> tuple[Tensor, Tensor]:
            weight = self.weight[:, first_tap : first_tap + self.stride].flatten(1)
            windows = x[first_tap:].view(-1).unfold(0, weight.shape[1], self.stride * x.shape[1])
            return windows[:output_row_count], weight

        windows, weight = slice_taps(0)
        output = F.linear(windows, weight, self.bias)
        for first_tap in range(self.stride, self.kernel_size, self.stride):
            windows, weight = slice_taps(first_tap)
            output.addmm_(windows.to(output.dtype), weight.T.to(output.dtype))
        return output


class Wav2Vec2FeatureEncoder(BackendModule):
    """The stack of convolutions. The first runs as a batched matmul with per-clip filters."""

    def __init__(self, weights: CheckpointWeights, architecture: Wav2Vec2Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.output_dtype = torch.float32  # the weight of `first_conv` is always float32
        self.first_conv = Wav2Vec2ConvLayer(weights, architecture, 0)
        self.remaining_convs = nn.Sequential()
        for index in range(1, len(architecture.conv_dim)):
            self.remaining_convs.append(Wav2Vec2ConvLayer(weights, architecture, index))

    def prepack_weights(self, dtype: torch.dtype) -> None:
        rows_per_slot = self.architecture.hop_length // self.first_conv.stride
        for layer in self.remaining_convs:
            if isinstance(layer, Wav2Vec2ConvLayer):
                rows_per_slot //= layer.stride
                layer.prepack_weights(dtype, rows_per_slot)

    def forward(
        self, waveforms: Sequence[np.ndarray], recompute: bool = False
    ) -> tuple[Tensor, PackedLayout]:
        """Return (frames of all clips, channels) for 16 kHz `waveforms`, and the frame layout."""
        device = self.first_conv.weight.device
        hop_length = self.architecture.hop_length
        sample_counts = np.array([len(waveform) for waveform in waveforms])
        slot_layout = PackedLayout(-(-sample_counts // hop_length), device)
        frame_counts = (sample_counts - self.architecture.min_samples) // hop_length + 1
        frame_layout = PackedLayout(frame_counts, device)

        windows = self._extract_windows(waveforms, sample_counts, slot_layout)
        filters = self._compute_filters(windows, slot_layout)
        compute_dtype = torch.float32 if self.backend == "fused" else self.output_dtype
        if torch.is_autocast_enabled(device.type):
            compute_dtype = torch.get_autocast_dtype(device.type)
        windows, filters = _cast_with_error_compensation(windows, filters, compute_dtype)

        encode_tile = partial(self._encode_tile, windows, filters, slot_layout)
        if recompute:
            encode_tile = partial(checkpoint, encode_tile, use_reentrant=False)
        frame_slots = frame_layout.locate_rows(slot_layout.offsets)
        slot_count = int(frame_slots[-1]) + 1
        tile_count = -(-slot_count // _MAX_TILE_FRAMES[device.type])
        tile_bounds = [slot_count * index // tile_count for index in range(tile_count + 1)]
        features = torch.cat([encode_tile(start, stop) for start, stop in pairwise(tile_bounds)])
        return gather_rows(features, frame_slots).to(self.output_dtype), frame_layout

    def _encode_tile(
        self, windows: Tensor, filters: Tensor, slot_layout: PackedLayout, start: int, stop: int
    ) -> Tensor:
        """Return one output frame for each slot from `start` to `stop`."""
        # Read whole slots, so that a frame's rounding does not depend on where the tile ends.
        row_count = self.architecture.compute_input_length(stop - start, first_conv_index=1)
        input_slot_count = -(-row_count // windows.shape[1])
        slots = slice(start, start + input_slot_count)
        clip_ids = slot_layout.device_sequence_ids[slots]
        x = self._apply_first_conv(windows[slots], filters, clip_ids)
        return self.remaining_convs(x)[: stop - start]

    def _apply_first_conv(self, windows: Tensor, filters: Tensor, clip_ids: Tensor) -> Tensor:
        """Return (rows of all slots, channels), after the normalization and the GELU."""
        norm = self.first_conv.norm if self.architecture.feat_extract_norm == "layer" else None
        if self.backend == "fused":
            from embedstore.encoders.nn.triton_kernels import apply_clip_filters

            norm_parameters = (norm.weight, norm.bias, norm.eps) if norm else None
            return apply_clip_filters(
                windows, filters, clip_ids, norm_parameters, self.output_dtype
            )
        x = torch.bmm(windows, filters.index_select(0, clip_ids)).flatten(0, 1)
        return norm(x, gelu=True) if norm else apply_gelu(x)

    def _extract_windows(
        self, waveforms: Sequence[np.ndarray], sample_counts: np.ndarray, slot_layout: PackedLayout
    ) -> Tensor:
        """Return the first convolution's input, as float64 (slots, windows per slot, taps + 1).

        The last column is 1, for the bias. A window that extends beyond its clip is all zeros.
        """
        hop_length = self.architecture.hop_length
        kernel_size = self.first_conv.kernel_size
        stride = self.first_conv.stride
        device = self.first_conv.weight.device

        samples = pack_waveforms(waveforms, slot_layout.offsets * hop_length, device)
        samples = samples.view(-1, hop_length).double()
        # For each slot, the number of samples from its start to the end of its clip.
        slot_starts = slot_layout.position_ids * hop_length
        remaining_counts = copy_to_device(
            sample_counts[slot_layout.sequence_ids] - slot_starts, device
        )[:, None]
        sample_offsets = torch.arange(hop_length, device=device)
        if self.architecture.do_normalize:
            is_valid = sample_offsets < remaining_counts
            samples = _normalize_clips(samples, is_valid, sample_counts, slot_layout)

        signal = F.pad(samples.view(-1), (0, kernel_size - stride))
        windows = signal.unfold(0, kernel_size, stride).unflatten(0, (len(samples), -1))
        is_inside_clip = sample_offsets[::stride] + kernel_size <= remaining_counts
        return F.pad(windows, (0, 1), value=1.0).masked_fill_(~is_inside_clip[..., None], 0.0)

    def _compute_filters(self, windows: Tensor, slot_layout: PackedLayout) -> Tensor:
        """Return each clip's first convolution, as (clips, taps + 1, out channels).

        A GroupNorm is folded in. Each channel's mean and variance over time follow from the
        moments of `windows`, so the largest activation is never materialized in full.
        """
        weight = self.first_conv.weight[..., 0].T.double()
        norm = self.first_conv.norm
        if not norm or self.architecture.feat_extract_norm == "layer":
            bias = self.first_conv.bias
            bias_row = torch.zeros_like(weight[0]) if bias is None else bias
            return torch.cat([weight, bias_row[None]]).expand(len(slot_layout.lengths), -1, -1)

        slot_gram = windows.mT @ windows
        clip_gram = slot_layout.reduce_sequences(slot_gram.flatten(1), "sum")
        clip_gram = clip_gram.unflatten(1, slot_gram.shape[1:])
        moments = clip_gram / clip_gram[:, -1:, -1:]  # the column of ones counts the windows
        mean = moments[:, -1:, :-1]
        covariance = moments[:, :-1, :-1] - mean.mT @ mean
        variance = ((covariance @ weight) * weight).sum(1, keepdim=True)
        scaled_weight = weight * norm.weight * torch.rsqrt(variance + norm.eps)
        return torch.cat([scaled_weight, norm.bias - mean @ scaled_weight], dim=1)


def _normalize_clips(
    samples: Tensor, is_valid: Tensor, sample_counts: np.ndarray, slot_layout: PackedLayout
) -> Tensor:
    """Give each clip of `samples`, (slots, hop length), zero mean and unit variance."""
    device_sample_counts = copy_to_device(sample_counts, samples.device)[:, None]

    def compute_clip_means(values: Tensor) -> Tensor:
        sums = slot_layout.reduce_sequences(values.sum(1, keepdim=True), "sum")
        return (sums / device_sample_counts)[slot_layout.device_sequence_ids]

    samples = (samples - compute_clip_means(samples)) * is_valid
    return samples * torch.rsqrt(compute_clip_means(samples.square()) + _NORMALIZATION_EPS)


def _cast_with_error_compensation(
    windows: Tensor, filters: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return two tensors of `dtype` whose product approximates `windows @ filters`.

    In half precision, each factor is split into its rounded value and the rounding error. The
    normalization that follows would amplify rounding noise in the empty bands of phone speech.
    """
    rounded_windows = windows.to(dtype)
    rounded_filters = filters.to(dtype)
    if dtype == torch.float32:
        return rounded_windows, rounded_filters
    window_errors = (windows - rounded_windows).to(dtype)
    windows = torch.cat([rounded_windows, rounded_windows, window_errors], -1)
    filter_errors = (filters - rounded_filters).to(dtype)
    filters = torch.cat([rounded_filters, filter_errors, rounded_filters], 1)
    padding = -windows.shape[-1] % 8  # tensor cores need a multiple of 8
    return F.pad(windows, (0, padding)), F.pad(filters, (0, 0, 0, padding))
