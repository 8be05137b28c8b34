"""The thread that buffers encoded audio and flushes it to the store, for files and for streams."""

import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from embedstore.parallel import put_unless_consumer_failed

_POLL_INTERVAL_SECONDS = 0.5  # a flush can become due while the queue is empty


class WriteBuffer[T](Protocol):
    """Collects items and writes them in batches. Only the writer thread calls these methods."""

    def add_item(self, item: T) -> None: ...

    def is_flush_due(self, seconds_since_flush: float) -> bool: ...

    def flush(self) -> None: ...


@contextmanager
def run_writer_thread[T](buffer: WriteBuffer[T], queue_size: int) -> Iterator[Callable[[T], None]]:
    """Yield a function that queues an item for `buffer`, and blocks while the queue is full.

    That function raises any error of the thread. The queued items are flushed on exit, even after
    Ctrl-C or an exception, so that finished work is kept.
    """
    items: queue.Queue[T | None] = queue.Queue(queue_size)
    with ThreadPoolExecutor(1, "writer") as pool:
        writer = pool.submit(_consume_items, items, buffer)
        try:
            yield partial(put_unless_consumer_failed, items, writer)
        finally:
            put_unless_consumer_failed(items, writer, None)


def _consume_items[T](items: queue.Queue[T | None], buffer: WriteBuffer[T]) -> None:
    last_flush_time = time.monotonic()
    while True:
        try:
            item = items.get(timeout=_POLL_INTERVAL_SECONDS)
        except queue.Empty:
            pass
        else:
            if item is None:
                break
            buffer.add_item(item)
        if buffer.is_flush_due(time.monotonic() - last_flush_time):
            buffer.flush()
            last_flush_time = time.monotonic()
    buffer.flush()
