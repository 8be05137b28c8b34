"""Adjust torch's OpenMP threads temporarily, so that they coexist with other processes."""

import ctypes
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from embedstore import parallel

# A section ran under contention if its thread was off the CPU for more than both of these limits,
# and was preempted more than `_PREEMPTION_THRESHOLD` times.
_STALL_FRACTION_THRESHOLD = 0.3
_STALL_SECONDS_THRESHOLD = 0.02
_PREEMPTION_THRESHOLD = 3
# Spin-waiting is then suppressed, with exponential backoff while the contention recurs.
_MIN_SUPPRESSION_SECONDS = 2.0
_MAX_SUPPRESSION_SECONDS = 60.0
_BACKOFF_FACTOR = 4

# Symbol lookup in torch's extension module also searches the libraries that it links, so this
# finds the OpenMP runtime that torch uses.
_torch_library = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" else None
_gomp_parallel = getattr(_torch_library, "GOMP_parallel", None)


class _ThreadState(threading.local):
    is_single_threaded = False


_thread_state = _ThreadState()


@parallel.make_reference_counted
def _save_thread_count() -> AbstractContextManager[int]:
    """Yield torch's thread count from before the first of any overlapping callers entered."""
    return nullcontext(torch.get_num_threads())


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread, for many small operations that would each end in a barrier.

    The limit applies to the calling thread, and to any thread that first uses torch meanwhile.
    """
    if _thread_state.is_single_threaded:
        yield
        return
    with _save_thread_count() as previous_count:
        torch.get_num_threads()  # the first query initializes this thread's count
        torch.set_num_threads(1)
        _thread_state.is_single_threaded = True
        try:
            yield
        finally:
            _thread_state.is_single_threaded = False
            torch.set_num_threads(previous_count)


@contextmanager
def detect_cpu_contention() -> Iterator[None]:
    """Time a multithreaded section, and suppress spin-waiting if other processes preempted it.

    Spin-waiting at a barrier is fastest on an idle machine. On a busy one, the spinning thread
    takes the core from the thread that it waits for, and the work takes over ten times as long.
    """
    if not _gomp_parallel or torch.get_num_threads() == 1 or _spin_wait_suppressor.is_active:
        yield
        return
    start_time = time.perf_counter()
    start_cpu_time = time.thread_time()
    start_preemptions = _count_involuntary_context_switches()
    yield
    elapsed_seconds = time.perf_counter() - start_time
    stall_seconds = elapsed_seconds - (time.thread_time() - start_cpu_time)
    stall_limit = max(_STALL_FRACTION_THRESHOLD * elapsed_seconds, _STALL_SECONDS_THRESHOLD)
    if stall_seconds <= stall_limit:
        return
    if _count_involuntary_context_switches() - start_preemptions > _PREEMPTION_THRESHOLD:
        _spin_wait_suppressor.suppress_spin_wait()


class _SpinWaitSuppressor:
    """Disables spin-waiting in GNU OpenMP for a limited time, by keeping an idle thread pool.

    GNU OpenMP stops spinning while it manages more threads than cores. Its supported settings,
    OMP_WAIT_POLICY and GOMP_SPINCOUNT, cannot replace this: they are read when torch is imported,
    which a Python caller may already have done, and they affect the whole process permanently.
    """

    def __init__(self) -> None:
        self._duration_seconds = _MIN_SUPPRESSION_SECONDS
        self._end_time = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._end_time

    def suppress_spin_wait(self) -> None:
        now = time.monotonic()
        has_recurred = now < self._end_time + self._duration_seconds
        if has_recurred:
            backoff_seconds = _BACKOFF_FACTOR * self._duration_seconds
            self._duration_seconds = min(backoff_seconds, _MAX_SUPPRESSION_SECONDS)
        else:
            self._duration_seconds = _MIN_SUPPRESSION_SECONDS
        self._end_time = now + self._duration_seconds
        threading.Thread(target=self._keep_idle_pool, name="idle-openmp-pool", daemon=True).start()

    def _keep_idle_pool(self) -> None:
        """Run an empty parallel region. Its threads then sleep until the calling thread exits."""
        if _gomp_parallel and _torch_library:
            # GOMP_parallel(function, argument, thread_count, flags), with free(NULL) as the no-op.
            _gomp_parallel(_torch_library.free, None, parallel.get_cpu_count() + 1, 0)
        time.sleep(self._duration_seconds)


_spin_wait_suppressor = _SpinWaitSuppressor()


def _count_involuntary_context_switches() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nivcsw
