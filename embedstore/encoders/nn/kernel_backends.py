"""The sets of kernels that a network can run on a GPU. The parity check selects one."""

from importlib.util import find_spec
from typing import Literal

import torch
from torch import nn

# "fused" is Triton's kernels and flash attention, "flash" is torch's kernels and flash attention,
# and "grouped" is torch's kernels and padded attention.
KernelBackend = Literal["fused", "flash", "grouped"]
DEFAULT_BACKEND: KernelBackend = "flash"
_MIN_TRITON_CAPABILITY = (8, 0)  # Triton uses no tensor cores on older GPUs


def list_kernel_backends(device: torch.device, precision: str) -> list[KernelBackend]:
    """Return the backends to try on `device` in `precision`, fastest first."""
    backends: list[KernelBackend] = ["flash", "grouped"]
    if (
        device.type == "cuda"
        and precision == "float16"
        and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY
        and find_spec("triton")
    ):
        backends.insert(0, "fused")
    return backends


class BackendModule(nn.Module):
    """A module whose `forward` depends on the backend. The fused kernels have no gradients."""

    backend: KernelBackend = DEFAULT_BACKEND


def set_kernel_backend(network: nn.Module, backend: KernelBackend) -> None:
    for module in network.modules():
        if isinstance(module, BackendModule):
            module.backend = backend
