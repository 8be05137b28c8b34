"""CAM++: a 2-D residual network, a densely connected TDNN, and statistics pooling.

All clips of a batch form one sequence, with rows of zeros between them. Those rows are zeroed again
before each convolution over time, so every clip sees the zero padding that it would see alone.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.campplus.config import EMBEDDING_WEIGHT_NAME
from embedstore.encoders.campplus.filterbank import BAND_COUNT, KaldiFilterbank
from embedstore.encoders.campplus.layers import (
    FoldedConv,
    PreactivatedLinear,
    convert_parameter,
    fold_batch_norm,
    read_batch_norm,
)
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.nn.packing import PackedLayout, copy_to_device
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.runtime.memory import raise_mmap_threshold

_RESNET_WIDTH = 32
_BOTTLENECK_WIDTH = 128  # also the width of the first dense block's input
_GROWTH_WIDTH = 32
_DENSE_BLOCKS = ((12, 1), (24, 2), (16, 2))  # (layer count, dilation)
_TDNN_STRIDE = 2  # filterbank frames per row of the dense blocks
_GAP_ROWS = 2  # the largest dilation
_CONTEXT_ROWS = 100  # the length of the segments whose means drive the context-aware masks
_ROW_COUNT_MULTIPLE = 8  # oneDNN compiles a kernel for each distinct shape


class GappedLayout:
    """The rows of each clip and of each context segment in the dense blocks' one sequence."""

    def __init__(self, frame_layout: PackedLayout, device: torch.device) -> None:
        self.clips = PackedLayout(-(-frame_layout.lengths // _TDNN_STRIDE), device)
        clip_starts = self.clips.offsets + np.arange(len(self.clips.offsets)) * _GAP_ROWS
        self.row_count = int(-(-clip_starts[-1] // _ROW_COUNT_MULTIPLE) * _ROW_COUNT_MULTIPLE)
        clip_rows = self.clips.locate_rows(clip_starts)
        clip_frames = frame_layout.locate_rows(clip_starts * _TDNN_STRIDE)
        self.clip_rows = copy_to_device(clip_rows, device)
        self.clip_frames = copy_to_device(clip_frames, device)
        self.gap_rows = copy_to_device(np.delete(np.arange(self.row_count), clip_rows), device)
        all_frames = np.arange(self.row_count * _TDNN_STRIDE)
        self.gap_frames = copy_to_device(np.delete(all_frames, clip_frames), device)

        is_segment_start = self.clips.position_ids % _CONTEXT_ROWS == 0
        segment_starts = np.flatnonzero(is_segment_start)
        self._segment_starts = copy_to_device(segment_starts, device)
        self._clip_starts = copy_to_device(self.clips.offsets[:-1], device)
        self._segment_clip_ids = copy_to_device(self.clips.sequence_ids[segment_starts], device)
        segment_ids = np.zeros(self.row_count, int)  # arbitrary in the gaps
        segment_ids[clip_rows] = np.cumsum(is_segment_start) - 1
        self.segment_ids = copy_to_device(segment_ids, device)

    def compute_contexts(self, x: Tensor) -> Tensor:
        """Return for each segment the mean of its rows of `x`, plus the mean of its clip's."""
        segment_means = F.embedding_bag(self.clip_rows, x, self._segment_starts, mode="mean")
        clip_means = F.embedding_bag(self.clip_rows, x, self._clip_starts, mode="mean")
        return segment_means.add_(clip_means.index_select(0, self._segment_clip_ids))


class FrequencyResNet:
    """Convolutions over time and frequency, which reduce the bands by a factor of eight."""

    def __init__(self, weights: CheckpointWeights, device: torch.device) -> None:
        def read_conv(
            name: str, norm_name: str, stride: int = 1, in_width: int = _RESNET_WIDTH, size: int = 3
        ) -> FoldedConv:
            weight = weights.pop_tensor(f"head.{name}.weight", _RESNET_WIDTH, in_width, size, size)
            norm = read_batch_norm(weights, f"head.{norm_name}", _RESNET_WIDTH)
            is_shortcut = size == 1
            return FoldedConv(weight, device, norm=norm, relu=not is_shortcut, stride=(stride, 1))

        self._first_conv = read_conv("conv1", "bn1", in_width=1)
        self._blocks = []
        for name, stride in [("layer1.0", 2), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)]:
            shortcut = None
            if stride > 1:
                shortcut = read_conv(f"{name}.shortcut.0", f"{name}.shortcut.1", stride, size=1)
            first_conv = read_conv(f"{name}.conv1", f"{name}.bn1", stride)
            self._blocks.append((first_conv, read_conv(f"{name}.conv2", f"{name}.bn2"), shortcut))
        self._last_conv = read_conv("conv2", "bn2", stride=2)

    def __call__(self, x: Tensor, gap_frames: Tensor) -> Tensor:
        """Map (bands, frames, 1) to (bands / 8, frames, channels)."""
        x = self._first_conv(x).index_fill_(1, gap_frames, 0)
        for first_conv, second_conv, shortcut in self._blocks:
            residual = shortcut(x) if shortcut else x
            x = first_conv(x).index_fill_(1, gap_frames, 0)
            x = second_conv(x, residual).index_fill_(1, gap_frames, 0)
        return self._last_conv(x).index_fill_(1, gap_frames, 0)


class DenseLayer:
    """A bottleneck and a dilated convolution, gated by a mask that depends on the context."""

    def __init__(
        self,
        weights: CheckpointWeights,
        name: str,
        in_width: int,
        dilation: int,
        device: torch.device,
    ) -> None:
        def read_linear(layer_name: str, in_width: int, out_width: int) -> tuple[Tensor, Tensor]:
            prefix = f"{name}.cam_layer.{layer_name}"
            weight = weights.pop_tensor(f"{prefix}.weight", out_width, in_width, 1)[..., 0]
            bias = weights.pop_tensor(f"{prefix}.bias", out_width)
            return convert_parameter(weight, device), convert_parameter(bias, device)

        width = _BOTTLENECK_WIDTH
        self._in_width = in_width
        self._bottleneck = PreactivatedLinear(
            read_batch_norm(weights, f"{name}.nonlinear1.batchnorm", in_width),
            weights.pop_tensor(f"{name}.linear1.weight", width, in_width, 1)[..., 0],
            device,
            read_batch_norm(weights, f"{name}.nonlinear2.batchnorm", width),
        )
        weight = weights.pop_tensor(
            f"{name}.cam_layer.linear_local.weight", _GROWTH_WIDTH, width, 3
        )
        self._conv = FoldedConv(weight[:, :, None], device, relu=False, dilation=dilation)
        self._mask_hidden = read_linear("linear1", width, width // 2)
        self._mask_output = read_linear("linear2", width // 2, _GROWTH_WIDTH)

    def append_channels(self, x: Tensor, layout: GappedLayout) -> None:
        """Read the first channels of `x`, (rows, block width), and write the next ones."""
        hidden = self._bottleneck(x[:, : self._in_width]).index_fill_(0, layout.gap_rows, 0)
        masks = F.linear(layout.compute_contexts(hidden), *self._mask_hidden).relu_()
        masks = F.linear(masks, *self._mask_output).sigmoid_()
        torch.mul(
            self._conv(hidden[None])[0],
            masks.index_select(0, layout.segment_ids),
            out=x[:, self._in_width : self._in_width + _GROWTH_WIDTH],
        )


class DenseBlock:
    """Densely connected layers, and a transition that halves the width."""

    def __init__(
        self, weights: CheckpointWeights, index: int, in_width: int, device: torch.device
    ) -> None:
        layer_count, dilation = _DENSE_BLOCKS[index]
        self._layers = []
        width = in_width
        for layer_index in range(layer_count):
            name = f"xvector.block{index + 1}.tdnnd{layer_index + 1}"
            self._layers.append(DenseLayer(weights, name, width, dilation, device))
            width += _GROWTH_WIDTH
        self.out_width = width // 2
        name = f"xvector.transit{index + 1}"
        output_norm = None
        if index == len(_DENSE_BLOCKS) - 1:
            output_norm = read_batch_norm(weights, "xvector.out_nonlinear.batchnorm", width // 2)
        self._transition = PreactivatedLinear(
            read_batch_norm(weights, f"{name}.nonlinear.batchnorm", width),
            weights.pop_tensor(f"{name}.linear.weight", width // 2, width, 1)[..., 0],
            device,
            output_norm,
        )

    def __call__(self, x: Tensor, layout: GappedLayout) -> Tensor:
        x = F.pad(x, (0, len(self._layers) * _GROWTH_WIDTH))
        for layer in self._layers:
            layer.append_channels(x, layout)
        return self._transition(x)


class CampplusExtractor:
    """A `HiddenStateExtractor` with one layer, in which each clip has one row: its embedding."""

    allows_nan: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        weights = CheckpointWeights.from_files(checkpoint.weights)
        raise_mmap_threshold()
        self._device = device
        self._filterbank = KaldiFilterbank().to(device)
        self._resnet = FrequencyResNet(weights, device)

        width = _BOTTLENECK_WIDTH
        in_width = _RESNET_WIDTH * BAND_COUNT // 8
        weight = weights.pop_tensor("xvector.tdnn.linear.weight", width, in_width, 5)
        norm = read_batch_norm(weights, "xvector.tdnn.nonlinear.batchnorm", width)
        self._tdnn = FoldedConv(weight[:, :, None], device, norm=norm, stride=(1, _TDNN_STRIDE))
        self._blocks = []
        for index in range(len(_DENSE_BLOCKS)):
            self._blocks.append(DenseBlock(weights, index, width, device))
            width = self._blocks[-1].out_width

        dim = checkpoint.architecture.embedding_dim
        weight = weights.pop_tensor(EMBEDDING_WEIGHT_NAME, dim, 2 * width, 1)[..., 0]
        norm = read_batch_norm(weights, "xvector.dense.nonlinear.batchnorm", dim)
        self._projection = fold_batch_norm(weight, norm, device)

    def extract_features(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        features, frame_layout = self._filterbank(waveforms)
        layout = GappedLayout(frame_layout, self._device)
        x = features.new_zeros(layout.row_count * _TDNN_STRIDE, BAND_COUNT)
        x = x.index_copy_(0, layout.clip_frames, features)
        x = self._resnet(x.T.contiguous()[..., None], layout.gap_frames)
        x = self._tdnn(x.permute(1, 2, 0).flatten(1)[None])[0]
        for block in self._blocks:
            x = block(x, layout)

        mean, std, _ = layout.clips.pool_statistics(x.index_select(0, layout.clip_rows)).unbind(1)
        row_counts = layout.clips.lengths[:, None].astype(np.float32)
        sample_std = std * copy_to_device(np.sqrt(row_counts / (row_counts - 1)), self._device)
        statistics = torch.cat([mean, sample_std], 1)
        embeddings = F.linear(statistics, *self._projection)
        return embeddings, PackedLayout(np.ones(len(waveforms), int), self._device)

    def iter_hidden_states(self, features: Tensor, layout: PackedLayout) -> Iterator[Tensor]:
        yield features
