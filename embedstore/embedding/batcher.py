"""Dynamic batching of chunks that arrive one at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from embedstore.embedding.encoding import AudioChunk, EncodeResult, encode_batch
from embedstore.encoders.runtime.device import ComputeDevice

# Called after each batch with each chunk's seconds in the queue, the batch's sample count, and the
# seconds of computation.
BatchObserver = Callable[[list[float], int, float], None]


@dataclass(frozen=True)
class _QueueItem:
    chunk: AudioChunk
    cost: int  # see `AudioChunk.compute_batch_cost`
    future: Future[EncodeResult] = field(default_factory=Future)
    enqueue_time: float = field(default_factory=time.perf_counter)


class DynamicBatcher:
    """A queue of chunks. An idle worker takes a batch immediately, so no chunk waits for a timer.

    A chunk whose future is cancelled before its batch starts is never encoded.
    """

    def __init__(self, device: ComputeDevice, observer: BatchObserver | None = None) -> None:
        self._device = device
        self._observer = observer
        self._condition = threading.Condition()  # guards the next three attributes
        self._queue: deque[_QueueItem] = deque()
        self._idle_workers = set(range(device.worker_count))
        self._is_closed = False
        self._worker_state = threading.local()
        self._pool = device.create_worker_pool(self._count_busy_workers)
        for worker_index in range(device.worker_count):
            self._pool.submit(self._run_worker, worker_index)

    def submit_chunk(self, chunk: AudioChunk) -> Future[EncodeResult]:
        item = _QueueItem(chunk, chunk.compute_batch_cost(self._device))
        with self._condition:
            self._queue.append(item)
            self._condition.notify_all()
        return item.future

    def close(self) -> None:
        """Encode the queued chunks, and stop the workers."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._device.shutdown_worker_pool(self._pool)

    def _count_busy_workers(self) -> int:
        """Return the number of workers with which the calling worker must share the cores."""
        # Only worker 0 takes over idle cores, because OpenMP is slower with several thread pools.
        if self._worker_state.index != 0:
            return self._device.worker_count
        busy_count = self._device.worker_count - len(self._idle_workers)
        return busy_count + 1 if self._queue else busy_count

    def _run_worker(self, worker_index: int) -> None:
        self._worker_state.index = worker_index
        while batch := self._wait_for_batch(worker_index):
            self._process_batch(batch)
            with self._condition:
                self._idle_workers.add(worker_index)
            self._device.trim_heap()

    def _process_batch(self, batch: list[_QueueItem]) -> None:
        start_time = time.perf_counter()
        try:
            results = encode_batch([item.chunk for item in batch])
        except Exception as error:  # the callers handle it, and the worker continues
            for item in batch:
                item.future.set_exception(error)
            return
        if self._observer:
            queue_seconds = [start_time - item.enqueue_time for item in batch]
            sample_count = sum(len(item.chunk.waveform) for item in batch)
            self._observer(queue_seconds, sample_count, time.perf_counter() - start_time)
        for item, result in zip(batch, results, strict=True):
            item.future.set_result(result)

    def _wait_for_batch(self, worker_index: int) -> list[_QueueItem]:
        """Return this worker's next batch, or an empty list once the closed queue is drained."""

        def can_proceed() -> bool:
            # The lowest idle index has priority, so that under a light load the same worker runs
            # every chunk, with warm threads and caches.
            return self._is_closed or (
                bool(self._queue) and worker_index == min(self._idle_workers)
            )

        batch: list[_QueueItem] = []
        with self._condition:
            while not batch and (self._queue or not self._is_closed):
                self._condition.wait_for(can_proceed)
                batch = self._pop_batch()
            self._idle_workers.remove(worker_index)
            self._condition.notify_all()
        return batch

    def _pop_batch(self) -> list[_QueueItem]:
        """Dequeue chunks with the same requests, up to one idle worker's fraction of the queue."""
        cost_per_worker = sum(item.cost for item in self._queue) / len(self._idle_workers)
        budget = min(self._device.max_batch_samples, cost_per_worker)
        batch: list[_QueueItem] = []
        while self._queue:
            item = self._queue[0]
            if batch and (item.chunk.requests != batch[0].chunk.requests or item.cost > budget):
                break
            self._queue.popleft()
            if item.future.set_running_or_notify_cancel():
                batch.append(item)
                budget -= item.cost
        return batch
