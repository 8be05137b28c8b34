"""Find the GPUs that the installed torch can use."""

import re
import warnings
from functools import cache
from typing import NamedTuple

import torch

from embedstore.errors import UsageError
from embedstore.message_log import logger
from embedstore.option_names import format_option

_INSTALL_URL = "pytorch.org/get-started/locally"


class GpuDetection(NamedTuple):
    gpu_count: int
    driver_error: str | None  # why an installed driver is unusable


def resolve_device(name: str) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N". Raises UsageError if that device is unusable.

    "auto" falls back to the CPU, with a warning if a GPU is present but unusable.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise UsageError(f"Unknown device {name!r}. Pass auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    gpu_count, error = detect_gpus()
    index_text = name.partition(":")[2]
    # Always with an index: plain "cuda" means another GPU in another thread or after `set_device`.
    index = int(index_text) if index_text else _get_current_gpu_index()
    if index < gpu_count:
        error = find_gpu_error(index)
        if not error:
            return torch.device("cuda", index)
    if name != "auto":
        cause = error or f"PyTorch {torch.__version__} detects {gpu_count} GPUs"
        raise UsageError(
            f"Cannot use the device {name}: {cause}. To run without a GPU, pass "
            f"{format_option('device', 'cpu')}."
        )
    if error:
        _warn_once(f"Using the CPU, which is far slower, because {error}.")
    return torch.device("cpu")


@cache
def detect_gpus() -> GpuDetection:
    with warnings.catch_warnings(record=True) as driver_warnings:
        warnings.simplefilter("always")
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if driver_warnings and not gpu_count:
        return GpuDetection(0, _format_driver_error(driver_warnings[0].message))
    return GpuDetection(gpu_count, None)


@cache
def find_gpu_error(index: int) -> str | None:
    """Return why the GPU at `index` is unusable, or None if it runs a test kernel."""
    try:
        with warnings.catch_warnings(action="ignore"):
            capability = torch.cuda.get_device_capability(index)
            name = torch.cuda.get_device_name(index)
            is_supported = torch.version.hip or any(
                _is_arch_compatible(arch, capability) for arch in torch.cuda.get_arch_list()
            )
            if not is_supported:
                return (
                    f"this PyTorch build ({torch.__version__}) has no code for the {name}, whose "
                    f"compute capability is {capability[0]}.{capability[1]}. Install a build that "
                    f"supports it from {_INSTALL_URL}; an older GPU needs one for an older CUDA"
                )
            torch.ones(1, device=torch.device("cuda", index)).add_(1).cpu()
    except Exception as error:  # CUDA initialization raises several exception types
        return _format_driver_error(error)
    return None


def _get_current_gpu_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _is_arch_compatible(arch: str, capability: tuple[int, int]) -> bool:
    """Return whether code compiled for `arch` runs on a GPU with this compute `capability`.

    Machine code ("sm_80") runs on later GPUs of the same major version, and PTX ("compute_80") on
    all later GPUs.
    """
    kind, major, minor = re.findall(r"(sm|compute)_(\d+)(\d)", arch)[0]
    if (int(major), int(minor)) > capability:
        return False
    return kind == "compute" or int(major) == capability[0]


def _format_driver_error(error: Exception | str) -> str:
    first_sentence = re.split(r"\n|\. ", str(error).strip())[0].rstrip(".")
    return (
        f"CUDA failed to initialize ({first_sentence}). Check with nvidia-smi that the GPU is free "
        f"and its driver works; update the driver, or install a matching PyTorch build from "
        f"{_INSTALL_URL}"
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
