"""Matrix multiplications and convolutions through oneDNN, where it is available.

torch dispatches float32 matmuls to MKL, which has under half of oneDNN's throughput on AMD CPUs.
oneDNN also accepts prepacked weights, and fuses the GELU or the residual addition into the matmul.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_onednn_ops = torch.ops.mkldnn
# The (operation, scalars, algorithm) arguments that select a fused activation.
_NO_POST_OP: tuple[str, list[float], str] = ("none", [], "")
_GELU_POST_OP: tuple[str, list[float], str] = ("gelu", [], "none")
_RELU_POST_OP: tuple[str, list[float], str] = ("relu", [], "")
_TYPICAL_ROW_COUNT = 512  # the input size for which oneDNN chooses the weight layout


class LinearKernel(Protocol):
    """A linear layer with frozen weights, followed by either a GELU or a residual addition."""

    def __call__(self, x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor: ...


def probe_kernel(kernel: Callable[[Tensor, Tensor], Tensor], tolerance: float = 1e-4) -> bool:
    """Return whether `kernel(x, weight)` computes `x @ weight.T`.

    The kernels use private operators, which any torch release may change.
    """
    x, weight = torch.arange(1024.0, device="cpu").sin().view(2, 16, 32)
    try:
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return torch.allclose(kernel(x, weight), x @ weight.T, rtol=0, atol=16 * tolerance)
    except Exception:
        return False


@cache
def has_onednn() -> bool:
    def run_all_kernels(x: Tensor, weight: Tensor) -> Tensor:
        """Add and subtract the results of all kernels, so that `x @ weight.T` remains."""
        convolution = prepack_convolution(weight[:, None], None, x.dtype)
        linear = prepack_linear(weight, weight.new_zeros(len(weight)), x.dtype)
        bias = weight.new_zeros(len(weight))
        conv2d = prepack_conv2d(weight[..., None, None], bias, (1, 1), (0, 0), (1, 1), relu=True)
        image = to_channels_last(x)
        rectified = conv2d(image, None)
        # Both terms equal relu(x @ weight.T).
        zero = from_channels_last(conv2d(image, rectified) / 2 - rectified)
        return linear(x, residual=convolution(x)) - matmul(x, weight.T) + zero

    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx2 and probe_kernel(run_all_kernels)


@cache
def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. oneDNN's emulation of them is slow."""
    return has_onednn() and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def can_use_onednn(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and is_float32 and has_onednn()


def _run_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False
) -> Tensor:
    post_op = _GELU_POST_OP if gelu else _NO_POST_OP
    return _onednn_ops._linear_pointwise.default(x, weight, bias, *post_op)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A differentiable `F.linear` for a two-dimensional `x`, through oneDNN if possible."""
    if can_use_onednn(x):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` through oneDNN. This is not differentiable."""
    return _run_onednn_linear(left, right.T, None)


def apply_gelu(x: Tensor) -> Tensor:
    """Apply GELU, in place unless `x` requires a gradient."""
    return F.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)


def apply_epilogue(output: Tensor, gelu: bool, residual: Tensor | None) -> Tensor:
    """Add `residual` to `output`, or else apply GELU if `gelu`. This may overwrite `output`."""
    if residual is None:
        return apply_gelu(output) if gelu else output
    # Out of place if the dtypes differ, so that a float32 residual is not rounded to half.
    return output.add_(residual) if output.dtype == residual.dtype else residual + output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = ctx.needs_input_grad
        gradient = gradient.contiguous()
        return (
            matmul(gradient, weight) if needs_input_gradient else None,
            matmul(gradient.T, x.contiguous()) if needs_weight_gradient else None,
            gradient.sum(0) if needs_bias_gradient else None,
        )


def prepack_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> LinearKernel:
    """Return an inference kernel that computes in `dtype`. `weight` is (out, in)."""
    weight = _onednn_ops._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROW_COUNT)
    bias = None if bias is None else bias.to(dtype)

    def run_linear(x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
        if residual is not None and residual.dtype == dtype:
            return _onednn_ops._linear_pointwise.binary(x.to(dtype), residual, weight, bias, "add")
        output = _run_onednn_linear(x.to(dtype), weight, bias, gelu)
        return apply_epilogue(output, gelu=False, residual=residual)

    return run_linear


def to_channels_last(x: Tensor) -> Tensor:
    """View (..., rows, channels) as a channels-last (batch, channels, 1, rows)."""
    return x.view(-1, 1, *x.shape[-2:]).permute(0, 3, 1, 2)


def from_channels_last(x: Tensor) -> Tensor:
    """Reshape (batch, channels, 1, rows) to (batch * rows, channels)."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def prepack_convolution(
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    stride: int = 1,
    gelu: bool = False,
    group_count: int = 1,
) -> Callable[[Tensor], Tensor]:
    """Return an unpadded 1-D convolution of (rows, channels) that computes in `dtype`.

    `weight` is (out channels, kernel size, in channels per group).
    """
    geometry = ([0, 0], [1, stride], [1, 1], group_count)  # padding, stride, dilation, groups
    input_shape = [1, weight.shape[2] * group_count, 1, _TYPICAL_ROW_COUNT]
    weight = _onednn_ops._reorder_convolution_weight(
        to_channels_last(weight.to(dtype)), *geometry, input_shape
    )
    bias = None if bias is None else bias.to(dtype)
    post_op = _GELU_POST_OP if gelu else _NO_POST_OP

    def run_convolution(x: Tensor) -> Tensor:
        x = to_channels_last(x.to(dtype))
        output = _onednn_ops._convolution_pointwise(x, weight, bias, *geometry, *post_op)
        return from_channels_last(output)

    return run_convolution


def prepack_conv2d(
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    relu: bool,
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Return `F.conv2d` of a float32 channels-last image, plus an optional residual, then ReLU."""
    geometry = (padding, stride, dilation, 1)
    input_shape = [1, weight.shape[1], weight.shape[2], _TYPICAL_ROW_COUNT]
    weight = _onednn_ops._reorder_convolution_weight(weight, *geometry, input_shape)
    post_op = _RELU_POST_OP if relu else _NO_POST_OP

    def run_conv2d(image: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None:
            return _onednn_ops._convolution_pointwise(image, weight, bias, *geometry, *post_op)
        # None is the default scale of the residual.
        return _onednn_ops._convolution_pointwise.binary(
            image, residual, weight, bias, *geometry, "add", None, *post_op
        )

    return run_conv2d
