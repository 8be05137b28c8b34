"""Thread pools, bounded queues, and process-wide settings that threads share."""

import os
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

_MAX_READER_THREADS = 16


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process, which a scheduler may restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_reader_thread_count() -> int:
    """Return the number of threads to use for hashing and decoding files."""
    return min(get_cpu_count(), _MAX_READER_THREADS)


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, prefetching up to two results per thread."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def make_reference_counted[**P, T](
    create_context: Callable[P, AbstractContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """Share a context manager for a process-wide setting between threads.

    The first thread to enter calls `create_context` with its arguments, and the last thread to
    exit closes that context.
    """
    lock = threading.Lock()
    stack = ExitStack()
    references: list[T] = []  # the context's value, once for each active caller

    @contextmanager
    def acquire_reference(*arguments: P.args, **options: P.kwargs) -> Iterator[T]:
        with lock:
            if references:
                value = references[0]
            else:
                value = stack.enter_context(create_context(*arguments, **options))
            references.append(value)
        try:
            yield value
        finally:
            with lock:
                references.pop()
                if not references:
                    stack.close()

    return acquire_reference


@lru_cache(1)
def _get_threadpool_controller(imported_module_count: int) -> Any:
    """Cached by `imported_module_count`: a scan takes milliseconds, and only imports add pools."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@make_reference_counted
def limit_blas_threads(thread_count: int) -> AbstractContextManager[object]:
    """Return a context in which BLAS uses at most `thread_count` threads."""
    controller = _get_threadpool_controller(len(sys.modules))
    return controller.limit(limits=thread_count, user_api="blas")


def put_unless_consumer_failed[T](items: "queue.Queue[T]", consumer: Future[None], item: T) -> None:
    """Put `item` in `items`, or raise the error of `consumer` instead of blocking on a full queue.

    None is the end-of-queue sentinel: after putting it, wait for `consumer` to finish.
    """
    while not consumer.done():
        with suppress(queue.Full):
            items.put(item, timeout=0.1)
            if item is not None:
                return
            break
    consumer.result()


@contextmanager
def suppress_stop_signals() -> Iterator[None]:
    """Treat SIGINT and SIGTERM as a normal exit from a block that runs until it is stopped."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        with suppress(KeyboardInterrupt):
            yield
