"""Prevent the caller's reduced-precision settings in torch from affecting stored vectors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from embedstore import parallel


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device` in this thread, and reduced-precision float32 in the process."""
    with torch.autocast(device.type, enabled=False), _use_ieee_float32():
        yield


@parallel.make_reference_counted
@contextmanager
def _use_ieee_float32() -> Iterator[None]:
    """Stop matrix multiplications and convolutions from using TF32 or bfloat16 for float32."""
    backends: Any = torch.backends  # torch does not declare types for these settings
    operators = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul]
    if torch.cuda.is_initialized():
        operators.append(backends.cudnn.conv)
    with ExitStack() as stack:
        if any(operator.fp32_precision not in ("ieee", "none") for operator in operators):
            for operator in operators:
                stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            # torch also has a legacy setting, and raises on reading it if the two disagree.
            with suppress(RuntimeError):
                legacy_precision = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, legacy_precision)
                torch.set_float32_matmul_precision("highest")
            for operator in operators:
                operator.fp32_precision = "ieee"
        yield
