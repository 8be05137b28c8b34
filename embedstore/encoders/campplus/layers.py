"""CAM++'s layers for inference, with every BatchNorm folded into a neighbouring convolution.

Activations are channels-last: (frequency bands, rows, channels), where a row is a time step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.nn.weights import CheckpointWeights

_BATCH_NORM_EPS = 1e-5
# Weight decay leaves parameters so small that their products are denormal, which is slow on a CPU.
_NEGLIGIBLE_MAGNITUDE = 1e-12


class ChannelAffine(NamedTuple):
    """A BatchNorm at inference: `x * scale + shift`, in float64."""

    scale: Tensor
    shift: Tensor


def read_batch_norm(weights: CheckpointWeights, name: str, width: int) -> ChannelAffine:
    mean = weights.pop_tensor(f"{name}.running_mean", width).double()
    variance = weights.pop_tensor(f"{name}.running_var", width).double()
    scale = torch.rsqrt(variance + _BATCH_NORM_EPS)
    if f"{name}.weight" not in weights:  # the norm of the embedding has no parameters
        return ChannelAffine(scale, -mean * scale)
    scale *= weights.pop_tensor(f"{name}.weight", width)
    return ChannelAffine(scale, weights.pop_tensor(f"{name}.bias", width) - mean * scale)


def convert_parameter(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a float32 copy on `device`, with negligible values replaced by zero."""
    return tensor.where(tensor.abs() > _NEGLIGIBLE_MAGNITUDE, 0).to(device, torch.float32)


def fold_batch_norm(
    weight: Tensor, norm: ChannelAffine | None, device: torch.device, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the weight, (out channels, ...), and bias of a layer that includes the next `norm`."""
    if bias is None:
        bias = torch.zeros(len(weight))
    if norm:
        weight = (weight.movedim(0, -1) * norm.scale).movedim(-1, 0)
        bias = bias * norm.scale + norm.shift
    return convert_parameter(weight, device).contiguous(), convert_parameter(bias, device)


def _can_use_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and onednn_kernels.has_onednn()


class FoldedConv:
    """A zero-padded convolution, a BatchNorm, an optional residual and an optional ReLU.

    `weight` is (out channels, in channels, frequency taps, time taps), and `stride` is (frequency,
    time). `dilation` applies to time.
    """

    def __init__(
        self,
        weight: Tensor,
        device: torch.device,
        *,
        norm: ChannelAffine | None = None,
        relu: bool = True,
        stride: tuple[int, int] = (1, 1),
        dilation: int = 1,
    ) -> None:
        weight, bias = fold_batch_norm(weight, norm, device)
        weight = weight.contiguous(memory_format=torch.channels_last)
        padding = (weight.shape[2] // 2, weight.shape[3] // 2 * dilation)

        def run_conv2d(image: Tensor, residual: Tensor | None) -> Tensor:
            output = F.conv2d(image, weight, bias, stride, padding, (1, dilation))
            if residual is not None:
                output += residual
            return output.relu_() if relu else output

        self._kernel: Callable[[Tensor, Tensor | None], Tensor] = run_conv2d
        if _can_use_onednn(device):
            self._kernel = onednn_kernels.prepack_conv2d(
                weight, bias, stride, padding, (1, dilation), relu
            )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual_image = None if residual is None else _view_as_image(residual)
        return self._kernel(_view_as_image(x), residual_image)[0].permute(1, 2, 0)


def _view_as_image(x: Tensor) -> Tensor:
    return x[None].permute(0, 3, 1, 2)


class PreactivatedLinear:
    """BatchNorm, ReLU and a linear layer, with one elementwise pass instead of three.

    `relu(scale * x + shift)` equals `scale * clamp(x) + shift`, where x is clamped on one side of
    its root. The scale and the shift then fold into the linear layer. `output_norm` adds another
    BatchNorm and ReLU after it.
    """

    def __init__(
        self,
        input_norm: ChannelAffine,
        weight: Tensor,
        device: torch.device,
        output_norm: ChannelAffine | None = None,
    ) -> None:
        scale, shift = input_norm
        is_constant = scale.abs() <= _NEGLIGIBLE_MAGNITUDE
        root = (-shift / scale).masked_fill(is_constant, 0)
        self._lower_bound = root.where(scale > 0, -torch.inf).to(device, torch.float32)
        self._upper_bound = root.where(scale < 0, torch.inf).to(device, torch.float32)
        bias = weight.double() @ shift.relu().where(is_constant, shift)
        weight = weight * scale.masked_fill(is_constant, 0)
        weight, bias = fold_batch_norm(weight, output_norm, device, bias)
        self._has_output_relu = output_norm is not None
        self._linear: Callable[[Tensor], Tensor] = partial(F.linear, weight=weight, bias=bias)
        if _can_use_onednn(device):
            self._linear = onednn_kernels.prepack_linear(weight, bias, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """Map (rows, in channels) to (rows, out channels)."""
        x = self._linear(x.clamp(self._lower_bound, self._upper_bound))
        return x.relu_() if self._has_output_relu else x
