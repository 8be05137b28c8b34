"""Dynamic int8 quantization of the transformer's linear layers, on a CPU.

Each frame has its own activation scale, so no clip depends on the rest of its batch. A few input
channels are far larger than the others. A fixed per-channel smoothing factor moves part of that
magnitude into the weights, and a fixed Hadamard rotation spreads the rest over adjacent channels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from embedstore.encoders.nn.layers import FusedLinear
from embedstore.encoders.nn.onednn_kernels import (
    LinearKernel,
    apply_epilogue,
    has_onednn,
    prepack_convolution,
    probe_kernel,
)
from embedstore.encoders.synthetic_speech import make_test_signal

_MAX_ROTATION_SIZE = 32  # channels that are mixed with each other
_INT8_MAX = 127
_ZERO_POINT = 128  # of the uint8 activations


@cache
def has_int8() -> bool:
    def run_int8_linear(x: Tensor, weight: Tensor) -> Tensor:
        return _build_int8_kernel(weight.clone(), torch.zeros(len(weight)), x.std(0))(x)

    return has_onednn() and probe_kernel(run_int8_linear, tolerance=0.05)


def quantize_linear_layers(
    layers: Sequence[FusedLinear], iter_hidden_states: Callable[[np.ndarray], Iterator[Tensor]]
) -> None:
    """Give `layers` int8 kernels, calibrated by running `iter_hidden_states` on the test signal."""
    input_rms: dict[FusedLinear, Tensor] = {}

    def record_input_rms(layer: FusedLinear, inputs: tuple[Tensor, ...]) -> None:
        input_rms[layer] = inputs[0].square().mean(0).sqrt()

    hooks = [layer.register_forward_pre_hook(record_input_rms) for layer in layers]
    for _ in iter_hidden_states(make_test_signal()):
        pass
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        layer.set_kernel(_build_int8_kernel(layer.weight, layer.bias, input_rms[layer]))


def _build_int8_kernel(weight: Tensor, bias: Tensor, input_rms: Tensor) -> LinearKernel:
    """`weight` is (out, in), and `input_rms` is the typical magnitude of each input channel."""
    channel_count = len(input_rms)
    smoothing = ((input_rms + input_rms.mean() / 5 + 1e-9) / (weight.norm(dim=0) + 1e-9)).sqrt()
    rotation_size = math.gcd(channel_count, _MAX_ROTATION_SIZE)
    rotation = _build_hadamard_matrix(rotation_size)
    # The input is smoothed and rotated by one grouped 1x1 convolution, which the weight inverts.
    input_mixing = (rotation / smoothing.view(-1, 1, rotation_size)).view(-1, 1, rotation_size)
    transform_input = prepack_convolution(
        input_mixing, None, torch.float32, group_count=channel_count // rotation_size
    )
    weight = ((weight * smoothing).view(-1, rotation_size) @ rotation).view(weight.shape)

    # Without VNNI, two adjacent products are summed in 16 bits, which must not overflow.
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    weight_ranges = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1))
    weight_scales = weight_ranges.clamp(min=1e-12) / _INT8_MAX
    quantized_weight = weight.div_(weight_scales[:, None]).round_().to(torch.int8)
    packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
    weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
    # The input scale, bias and activation are applied outside the operator.
    input_arguments = (1.0, _ZERO_POINT)
    weight_arguments = (packed_weight, weight_scales, weight_zero_points, None)
    output_arguments: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")

    def run_linear(x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
        x = transform_input(x)
        row_ranges = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
        row_scales = row_ranges.clamp_(min=1e-12) / _INT8_MAX
        # Adding 0.5 makes the truncating cast round to the nearest integer.
        quantized = x.mul_(1 / row_scales).add_(_ZERO_POINT + 0.5).to(torch.int32).to(torch.uint8)
        output = torch.ops.onednn.qlinear_pointwise(
            quantized, *input_arguments, *weight_arguments, *output_arguments
        )
        return apply_epilogue(torch.addcmul(bias, output, row_scales, out=output), gelu, residual)

    return run_linear


def _build_hadamard_matrix(size: int) -> Tensor:
    """Return an orthonormal Hadamard matrix, which is its own inverse. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
    return matrix
