"""A CPU or GPU, and the worker threads that run batches on it concurrently."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import chain, islice

import torch

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.nn.quantization import has_int8
from embedstore.encoders.runtime import gpu_discovery
from embedstore.encoders.runtime.memory import release_free_memory
from embedstore.encoders.runtime.precision import use_full_precision
from embedstore.errors import ModelError
from embedstore.option_names import format_option

_BATCH_SECONDS = {"cpu": 8, "cuda": 640}
_GPU_WORKER_COUNT = 2
_MAX_CPU_WORKER_COUNT = 4  # bounds memory, because each worker holds a batch's activations
# Released pages must be faulted in again, which slows the next batch by 4%.
_HEAP_TRIM_INTERVAL_SECONDS = 10


class _WorkerState(threading.local):
    index = 0
    thread_count: int | None = None  # torch's intra-op threads; None outside a CPU worker


class ComputeDevice:
    """A CPU or GPU with a few worker threads, each of which encodes one batch at a time.

    CPU workers divide the cores among them, because threads that share one matrix multiplication
    wait for each other at its end. GPU workers have one CUDA stream each, so that one worker's
    transfers overlap with the other's kernels.
    """

    def __init__(self, name: str = defaults.DEVICE) -> None:
        self.torch_device = gpu_discovery.resolve_device(name)
        self.is_gpu = self.torch_device.type == "cuda"
        self.default_precision = "float16" if self.is_gpu else "float32"
        self.max_batch_samples = _BATCH_SECONDS[self.torch_device.type] * SAMPLE_RATE
        self._core_count = torch.get_num_threads()
        self.worker_count = (
            _GPU_WORKER_COUNT if self.is_gpu else min(self._core_count, _MAX_CPU_WORKER_COUNT)
        )
        self._worker = _WorkerState()
        self._last_trim_time = time.monotonic()
        self._count_busy_workers: Callable[[], int] = lambda: self.worker_count

    @property
    def display_name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device) if self.is_gpu else "CPU"

    def supports_precision(self, precision: str) -> bool:
        if self.is_gpu:
            return precision in ("float32", "float16")
        if precision == "bfloat16":
            return onednn_kernels.has_bfloat16()
        if precision == "int8":
            return has_int8()
        return precision == "float32"

    def use_full_precision(self) -> AbstractContextManager[None]:
        """Disable the caller's autocast and TF32 settings on this device."""
        return use_full_precision(self.torch_device)

    @contextmanager
    def translate_oom_errors(self, purpose: str, hint: str = "") -> Iterator[None]:
        """Convert an out-of-memory error to a ModelError.

        `purpose` completes "too little free memory", as in "to load xlsr-53". `hint` is an
        imperative clause with further advice, as in "train fewer blocks".
        """
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = ["Stop other programs that use it"]
            if hint:
                advice.append(hint)
            raise ModelError(
                f"The {self.display_name} has too little free memory {purpose}. "
                f"{', '.join(advice)}, or pass {format_option('device', 'cpu')}."
            ) from error.with_traceback(None)  # the traceback references the tensors

    def iter_batches[T](
        self, items: Iterable[T], count_samples: Callable[[T], int], max_items: int | None = None
    ) -> Iterator[list[T]]:
        """Group `items`, in order, into batches within `max_batch_samples` and `max_items`.

        An item that exceeds `max_batch_samples` forms a batch by itself.
        """
        batch: list[T] = []
        batch_samples = 0
        for item in items:
            item_samples = count_samples(item)
            exceeds_budget = batch_samples + item_samples > self.max_batch_samples
            if batch and (exceeds_budget or len(batch) == max_items):
                yield batch
                batch = []
                batch_samples = 0
            batch.append(item)
            batch_samples += item_samples
        if batch:
            yield batch

    def map_batches[T, R](
        self, function: Callable[[T], R], batches: Iterable[T]
    ) -> Generator[R, None, None]:
        """Yield `function(batch)` in order, running on the workers a few batches ahead."""

        def process_batch(batch: T) -> R:
            result = function(batch)
            self.trim_heap()
            return result

        batches = iter(batches)
        first_batches = list(islice(batches, max(self.worker_count, 2)))
        if len(first_batches) < 2:  # unlike a new thread, this one has a warm OpenMP pool and cache
            yield from map(process_batch, first_batches)
            return

        futures = deque[Future[R]]()
        is_draining = len(first_batches) < self.worker_count

        def count_busy_workers() -> int:
            if not is_draining:
                return self.worker_count
            return sum(not future.done() for future in list(futures))  # a copy, for thread safety

        pool = self.create_worker_pool(count_busy_workers)
        try:
            for batch in chain(first_batches, batches):
                futures.append(pool.submit(process_batch, batch))
                if len(futures) > self.worker_count + 1:
                    yield futures.popleft().result()
            is_draining = True
            while futures:
                yield futures[0].result()  # not popped yet, so that it counts as busy
                futures.popleft()
        finally:
            self.shutdown_worker_pool(pool)

    def create_worker_pool(self, count_busy_workers: Callable[[], int]) -> ThreadPoolExecutor:
        """Return a pool of `worker_count` threads. `balance_threads` uses `count_busy_workers`."""
        self._count_busy_workers = count_busy_workers
        return ThreadPoolExecutor(self.worker_count, "encoder", self._initialize_worker)

    def shutdown_worker_pool(self, pool: ThreadPoolExecutor) -> None:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._core_count)  # also the default for threads that start later

    def balance_threads(self) -> None:
        """Give the calling CPU worker its part of the idle workers' cores. Call between layers."""
        if self.is_gpu or self._worker.thread_count is None:
            return
        busy_count = min(max(self._count_busy_workers(), 1), self.worker_count)
        thread_count = (self._core_count + self._worker.index % busy_count) // busy_count
        if thread_count != self._worker.thread_count:
            self._worker.thread_count = thread_count
            torch.set_num_threads(thread_count)

    def trim_heap(self) -> None:
        """Release freed CPU activations, unless that was done recently. Call after a batch."""
        now = time.monotonic()
        if not self.is_gpu and now - self._last_trim_time > _HEAP_TRIM_INTERVAL_SECONDS:
            self._last_trim_time = now
            release_free_memory()

    def _initialize_worker(self) -> None:
        # ThreadPoolExecutor names its threads PREFIX_INDEX.
        self._worker.index = int(threading.current_thread().name.rpartition("_")[2])
        if self.is_gpu:
            torch.cuda.set_stream(_get_worker_stream(self.torch_device, self._worker.index))
        else:
            # torch initializes a thread's count on the first query, which would undo an earlier
            # `set_num_threads`.
            self._worker.thread_count = torch.get_num_threads()


@cache
def _get_worker_stream(device: torch.device, worker_index: int) -> torch.cuda.Stream:
    """Cached per worker: the CUDA caching allocator keeps a separate pool for each stream."""
    return torch.cuda.Stream(device)
