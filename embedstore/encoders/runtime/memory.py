"""Control when glibc's allocator returns memory to the system. Elsewhere this does nothing."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embedstore import parallel

# Parameter numbers of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_DEFAULT_MMAP_THRESHOLD = 128 << 10

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_libc, "malloc_trim", None)


def release_free_memory() -> None:
    """Return free heap pages to the system.

    glibc retains freed activations that lie between live results: about 600 MB in a long run.
    """
    if _malloc_trim:
        _malloc_trim(0)


def raise_mmap_threshold() -> None:
    """Make glibc reuse the pages of large activations, instead of faulting them in each time.

    glibc raises its mmap and trim thresholds to the largest block that was freed, up to 32 MB. A
    large model's weights do that while they load, but a small model's do not.
    """
    np.empty(31 << 20, np.uint8)


@parallel.make_reference_counted
@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Override MALLOC_TRIM_THRESHOLD_, which Dask sets, and which page-faults every activation."""
    trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not (_libc and _malloc_trim and trim_threshold.isdecimal()):
        yield
        return
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    try:
        yield
    finally:
        mmap_threshold = os.environ.get("MALLOC_MMAP_THRESHOLD_", _DEFAULT_MMAP_THRESHOLD)
        _libc.mallopt(_M_MMAP_THRESHOLD, int(mmap_threshold))
        _libc.mallopt(_M_TRIM_THRESHOLD, int(trim_threshold))
