"""A rough estimate of an encoder's speed on a device, without loading its weights."""

import time

import torch

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.checkpoint import find_architecture
from embedstore.encoders.nn.onednn_kernels import apply_linear
from embedstore.encoders.runtime.device import ComputeDevice

_MATMUL_EFFICIENCY = 2 / 3  # the fraction of peak matmul throughput that an encoder reaches
_TRIAL_COUNT = 5


def estimate_real_time_factor(model: str, device_name: str) -> float:
    """Estimate the seconds to encode one second of audio, by timing a matrix multiplication."""
    device = ComputeDevice(device_name)
    size = 4096 if device.is_gpu else 1024
    dtype = getattr(torch, device.default_precision)
    matrix = torch.ones(size, size, device=device.torch_device, dtype=dtype)
    durations = []
    for _ in range(_TRIAL_COUNT):
        start_time = time.perf_counter()
        apply_linear(matrix, matrix)[0, 0].item()  # item() waits for a GPU
        durations.append(time.perf_counter() - start_time)
    macs_per_second = _MATMUL_EFFICIENCY * size**3 / min(durations)
    return find_architecture(model).estimate_macs(SAMPLE_RATE) / macs_per_second
