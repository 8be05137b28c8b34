"""A fake GPU: tensors have shapes, dtypes and devices but no values, and calls are recorded."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from embedstore.encoders.runtime import device, gpu_discovery

COMPUTE_CAPABILITIES = {"H100": (9, 0), "A100": (8, 0), "T4": (7, 5), "V100": (7, 0)}
COMPILED_ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"]


def _clear_device_caches():
    for cached_function in (
        gpu_discovery.detect_gpus,
        gpu_discovery.find_gpu_error,
        gpu_discovery._warn_once,
        device._get_worker_stream,
    ):
        cached_function.cache_clear()


@contextmanager
def patch_torch_cuda(gpu_name, **overrides):
    """Make `torch.cuda` report one GPU. `overrides` replace its attributes by name."""
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": COMPILED_ARCHITECTURES,
        "current_device": 0,
        "get_device_capability": COMPUTE_CAPABILITIES[gpu_name],
        "get_device_name": gpu_name,
        "empty_cache": None,
        "synchronize": None,
        "set_stream": None,
        "is_bf16_supported": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        for function_name, value in return_values.items():
            patch.setattr(torch.cuda, function_name, lambda *_, value=value, **__: value)
        for function_name, replacement in overrides.items():
            patch.setattr(torch.cuda, function_name, replacement)
        try:
            _clear_device_caches()
            yield
        finally:
            _clear_device_caches()


class CallRecorder(TorchDispatchMode):
    """Counts kernel launches, synchronizations and host-to-device copies.

    The keys of `kernels` are (operator name, dtype of the first input).
    """

    def __init__(self):
        super().__init__()
        self.kernels = Counter()
        self.sync_count = 0
        self.upload_count = 0

    def find_kernels(self, substring):
        """Return the launch counts of the operators whose name contains `substring`."""
        return {kernel: count for kernel, count in self.kernels.items() if substring in kernel[0]}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "prim":
            return operator(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_gpu = any(tensor.is_cuda for tensor in tensors)
        operator_name = operator.overloadpacket.__name__
        if is_on_gpu and operator_name in ("_local_scalar_dense", "item"):
            self.sync_count += 1
            return 1.0
        result = operator(*args, **kwargs)
        if operator_name in ("_to_copy", "to") and result.device != args[0].device:
            if result.is_cuda:
                self.upload_count += 1
            if not (kwargs.get("non_blocking") or any(argument is True for argument in args)):
                self.sync_count += 1
        elif is_on_gpu and not operator.is_view:
            self.kernels[operator_name, tensors[0].dtype] += 1
        return result


def _apply_out_of_place(module, convert, recurse=True):
    """Replaces `Module._apply`, which cannot swap real parameters for fake ones in place."""
    for submodule in module.modules():
        for name, parameter in submodule._parameters.items():
            if parameter is not None:
                submodule._parameters[name] = torch.nn.Parameter(
                    convert(parameter.detach()), parameter.requires_grad
                )
        for name, buffer in submodule._buffers.items():
            submodule._buffers[name] = convert(buffer.detach())
    return module


def _make_zero_array(tensor):
    return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))


@contextmanager
def simulate_gpu(gpu_name):
    """Run with fake CUDA tensors, and yield a function that returns a new `CallRecorder`."""
    recorders = []

    def count_sync():
        recorders[-1].sync_count += 1

    def make_recorder():
        recorders.append(CallRecorder())
        return recorders[-1]

    with pytest.MonkeyPatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True):
        patch.setattr(fake_tensor, "CONSTANT_NUMEL_LIMIT", -1)  # disables constant propagation
        patch.setattr(fake_tensor, "init_gpu_context", lambda _: None, raising=False)
        patch.setattr(torch.nn.Module, "_apply", _apply_out_of_place)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr(FakeTensor, "numpy", _make_zero_array)
        stream = SimpleNamespace(synchronize=count_sync)
        with patch_torch_cuda(gpu_name, current_stream=lambda _: stream):
            yield make_recorder
