"""Encode batches of waveforms to pooled statistics and frames."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.nn.kernel_backends import (
    DEFAULT_BACKEND,
    KernelBackend,
    set_kernel_backend,
)
from embedstore.encoders.nn.packing import PackedLayout
from embedstore.encoders.nn.transformer import LOW_PRECISIONS, EncoderNetwork
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.runtime.threads import detect_cpu_contention
from embedstore.errors import ModelError
from embedstore.option_names import format_option

# Appended to a shorter batch in a low precision. Very small batches use other kernels, and coarse
# rounding would amplify the differences in their last bits.
_PADDING_CLIP = np.zeros(8000, np.float32)
_FLOAT16_SAFE_MAGNITUDE = 60_000


class HiddenStateExtractor(Protocol):
    """What `BatchEncoder` requires of an encoder family."""

    allows_nan: ClassVar[bool]  # whether NaN marks a missing value, and is not an error

    def extract_features(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        """Return the packed input of `iter_hidden_states` for 16 kHz waveforms, and its layout."""

    def iter_hidden_states(self, features: Tensor, layout: PackedLayout) -> Iterator[Tensor]:
        """Lazily yield the hidden state of each layer, as (frames of all clips, dim)."""


@dataclass(frozen=True)
class EncoderOutput:
    """The result for one waveform. Its arrays are views of its batch's, pinned if from a GPU."""

    frame_count: int
    pooled: np.ndarray  # float32 (layers computed, 3, dim): mean, standard deviation, maximum
    frames: dict[int, np.ndarray]  # layer -> float16 (frames, dim)
    conv_features: np.ndarray | None  # float16 (frames, channels)
    error: str | None  # if set, the values are invalid and must not be stored


class _PackedOutput(NamedTuple):
    """The arrays of `EncoderOutput` for a whole batch, in host memory."""

    layout: PackedLayout
    pooled: np.ndarray
    has_nonfinite: np.ndarray  # bool (clips,), for `pooled`
    frames: dict[int, np.ndarray]
    conv_features: np.ndarray | None


class BatchEncoder:
    """A frozen network on a device. `encode_waveforms` is thread-safe."""

    def __init__(
        self, network: HiddenStateExtractor, device: ComputeDevice, precision: str
    ) -> None:
        self.network = network
        self.device = device
        self.precision = precision
        self.backend = DEFAULT_BACKEND

    def set_backend(self, backend: KernelBackend) -> None:
        self.backend = backend
        if isinstance(self.network, EncoderNetwork):
            set_kernel_backend(self.network, backend)

    def encode_waveforms(
        self,
        waveforms: Sequence[np.ndarray],
        *,
        frame_layers: Collection[int] = (),
        max_layer: int | None = None,
        return_conv_features: bool = False,
    ) -> list[EncoderOutput]:
        """Encode 16 kHz `waveforms` up to `max_layer`, keeping the frames of `frame_layers`.

        If the GPU runs out of memory, this batch is split in two, and the device's
        `max_batch_samples` is reduced for later batches.
        """
        sample_count = sum(map(len, waveforms))
        needs_padding = self.precision in LOW_PRECISIONS and sample_count < len(_PADDING_CLIP)
        batch = [*waveforms, _PADDING_CLIP] if needs_padding else waveforms
        try:
            with self.device.use_full_precision(), torch.inference_mode():
                packed = self._run_network(batch, frame_layers, max_layer, return_conv_features)
                return self._unpack_outputs(packed)[: len(waveforms)]
        except torch.OutOfMemoryError:
            pass  # retry outside the handler, whose traceback references the batch's tensors
        if len(waveforms) == 1:
            raise ModelError(
                f"The GPU has too little free memory for one {sample_count / SAMPLE_RATE:.1f} s "
                f"clip. Stop other programs that use it, or pass {format_option('device', 'cpu')}."
            )
        self.device.max_batch_samples = min(self.device.max_batch_samples, sample_count // 2)
        middle = len(waveforms) // 2
        outputs = []
        for half in (waveforms[:middle], waveforms[middle:]):
            outputs += self.encode_waveforms(
                half,
                frame_layers=frame_layers,
                max_layer=max_layer,
                return_conv_features=return_conv_features,
            )
        return outputs

    def _run_network(
        self,
        waveforms: Sequence[np.ndarray],
        frame_layers: Collection[int],
        max_layer: int | None,
        return_conv_features: bool,
    ) -> _PackedOutput:
        self.device.balance_threads()
        with detect_cpu_contention():
            features, layout = self.network.extract_features(waveforms)
        conv_features = _start_copy_to_host(features.half()) if return_conv_features else None

        hidden_states = self.network.iter_hidden_states(features, layout)
        statistics = []
        frames = {}
        for layer in count() if max_layer is None else range(max_layer + 1):
            with detect_cpu_contention():
                hidden_state = next(hidden_states, None)
                if hidden_state is None:
                    break
                statistics.append(layout.pool_statistics(hidden_state, self.backend))
            if layer in frame_layers:
                frames[layer] = _start_copy_to_host(hidden_state.half())
            self.device.balance_threads()
        pooled = torch.stack(statistics, dim=1)
        has_nonfinite = _start_copy_to_host(~pooled.isfinite().flatten(1).all(1))
        pooled = _start_copy_to_host(pooled)

        if self.device.is_gpu:
            torch.cuda.current_stream(self.device.torch_device).synchronize()
        return _PackedOutput(
            layout,
            pooled.numpy(),
            has_nonfinite.numpy(),
            {layer: tensor.numpy() for layer, tensor in frames.items()},
            None if conv_features is None else conv_features.numpy(),
        )

    def _unpack_outputs(self, packed: _PackedOutput) -> list[EncoderOutput]:
        row_ranges = pairwise(packed.layout.offsets.tolist())
        outputs = []
        for pooled, has_nonfinite, (start, stop) in zip(
            packed.pooled, packed.has_nonfinite.tolist(), row_ranges, strict=True
        ):
            frames = {layer: rows[start:stop] for layer, rows in packed.frames.items()}
            conv_features = None
            if packed.conv_features is not None:
                conv_features = packed.conv_features[start:stop]
            error = self._find_output_error(pooled, has_nonfinite, frames, conv_features)
            outputs.append(EncoderOutput(stop - start, pooled, frames, conv_features, error))
        return outputs

    def _find_output_error(
        self,
        pooled: np.ndarray,
        has_nonfinite: bool,
        frames: dict[int, np.ndarray],
        conv_features: np.ndarray | None,
    ) -> str | None:
        if has_nonfinite and not self.network.allows_nan:
            message = f"the encoder's output is not finite in {self.precision}"
            if self.precision != "float32":
                message += f"; try {format_option('precision', 'float32')}"
            return message
        for layer, values in frames.items():
            # No value is further from the mean than std * sqrt(n), so the scan is rarely needed.
            magnitude_bound = np.abs(pooled[layer, 0]) + pooled[layer, 1] * len(values) ** 0.5
            if magnitude_bound.max() > _FLOAT16_SAFE_MAGNITUDE and not np.isfinite(values).all():
                return (
                    f"layer {layer}'s frames overflow float16; omit that layer from "
                    f"{format_option('frames')}"
                )
        if conv_features is not None and not np.isfinite(conv_features).all():
            return "the convolutional features overflow float16"
        return None


def _start_copy_to_host(tensor: Tensor) -> Tensor:
    """From a GPU, the result is in pinned memory, and is valid once the stream is synchronized."""
    return tensor.to("cpu", non_blocking=True)
