"""Linear and normalization layers that are constructed from a checkpoint's weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embedstore.encoders.nn.kernel_backends import BackendModule
from embedstore.encoders.nn.onednn_kernels import LinearKernel, apply_epilogue, apply_linear
from embedstore.encoders.nn.weights import CheckpointWeights, NamedTensors, PretrainedModule


class FusedLinear(PretrainedModule, BackendModule):
    """The linear layers `names`, which share an input, as one matrix multiplication.

    Each layer has `out_features` outputs. The layer `name_without_bias` gets a bias of zeros.
    """

    def __init__(
        self,
        weights: CheckpointWeights,
        in_features: int,
        out_features: int,
        *names: str,
        name_without_bias: str | None = None,
    ) -> None:
        super().__init__()
        matrices = [
            weights.pop_tensor(f"{name}.weight", out_features, in_features) for name in names
        ]
        biases = [
            torch.zeros(out_features)
            if name == name_without_bias
            else weights.pop_tensor(f"{name}.bias", out_features)
            for name in names
        ]
        self.weight = nn.Parameter(torch.cat(matrices) if len(names) > 1 else matrices[0])
        self.bias = nn.Parameter(torch.cat(biases))
        self._names = names
        self._name_without_bias = name_without_bias
        self._kernel: LinearKernel | None = None

    def forward(self, x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
        if self._kernel:
            return self._kernel(x, gelu, residual)
        if gelu and self.backend == "fused":  # cuBLAS is faster for a matmul alone
            from embedstore.encoders.nn.triton_kernels import convolve_rows

            return convolve_rows(x, self.weight[:, None], self.bias, gelu=True)
        return apply_epilogue(apply_linear(x, self.weight, self.bias), gelu, residual)

    def set_kernel(self, kernel: LinearKernel) -> None:
        """Replace `weight` with an inference kernel that has its own packed copy."""
        self._kernel = kernel
        del self.weight

    def export_weights(self) -> NamedTensors:
        for name, weight in zip(self._names, self.weight.chunk(len(self._names)), strict=True):
            yield f"{name}.weight", weight
        for name, bias in zip(self._names, self.bias.chunk(len(self._names)), strict=True):
            if name != self._name_without_bias:
                yield f"{name}.bias", bias


class PretrainedLayerNorm(PretrainedModule, BackendModule):
    def __init__(self, weights: CheckpointWeights, name: str, dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = weights.pop_parameter(f"{name}.weight", dim)
        self.bias = weights.pop_parameter(f"{name}.bias", dim)
        self.eps = eps
        self._name = name

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        if self.backend == "fused":
            from embedstore.encoders.nn.triton_kernels import apply_layer_norm

            return apply_layer_norm(x, self.weight, self.bias, self.eps, gelu=gelu)
        output = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return apply_epilogue(output, gelu, residual=None)

    def export_weights(self) -> NamedTensors:
        yield f"{self._name}.weight", self.weight
        yield f"{self._name}.bias", self.bias
