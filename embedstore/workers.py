"""Worker processes, for work that threads cannot share because it holds the interpreter lock.

The executors of `multiprocessing` and loky do not fit: a task must stream its results with
backpressure, a Dask worker is a daemon and may not use them, their locks need /dev/shm, and their
workers outlive a killed parent. These workers are plain subprocesses, so they do not import the
caller's `__main__`. Each has a private socket, and exits when that closes.
"""

import os
import queue
import socket
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import batched, islice
from multiprocessing.connection import Connection
from typing import Any

from embedstore import parallel
from embedstore.errors import EmbedstoreError
from embedstore.option_names import get_interface, use_process_interface
from embedstore.shared_memory import PackedObject, SharedFile, SlotAllocator

MAX_WORKER_COUNT = 32
_STARTUP_CPU_SECONDS = 0.4  # to import NumPy and PyAV
_MIN_WORK_TO_STARTUP_RATIO = 5
_PREFETCHED_TASKS_PER_WORKER = 3
_RESULT_SLOTS_PER_WORKER = 8  # how many results a worker may be ahead of their consumer
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # By default, glibc returns each clip's arrays to the system, and faults their pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

type _TaskMessage = tuple[PackedObject, int]  # a call, and the number of its results to skip


def count_workers(cpu_seconds: float, startup_cpu_seconds: float = _STARTUP_CPU_SECONDS) -> int:
    """Return how many processes to start for about `cpu_seconds` of work. 0 means use threads."""
    cpu_count = parallel.get_cpu_count()
    if cpu_count < 2 or cpu_seconds < _MIN_WORK_TO_STARTUP_RATIO * startup_cpu_seconds:
        return 0
    return min(cpu_count, MAX_WORKER_COUNT, int(cpu_seconds / startup_cpu_seconds))


def map_items[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, items_per_task: int = 1
) -> Generator[R, None, None]:
    """Yield `function(item)` for `items` in order: from processes, or from threads if none."""
    if not worker_count:
        yield from parallel.map_with_prefetch(function, items, parallel.get_reader_thread_count())
        return
    tasks = batched(items, items_per_task)
    with closing(stream_results(partial(map_task, function), tasks, worker_count)) as blocks:
        for block in blocks:
            yield from block


def stream_results[T, R](
    function: Callable[[T], Iterable[R]], tasks: Iterable[T], worker_count: int
) -> Generator[R, None, None]:
    """Yield all results of `function(task)` for `tasks` in order, from `worker_count` processes.

    `function` must be importable and deterministic: if a worker dies, another repeats its tasks.
    An exception in it is raised here. The results' arrays are views of shared memory.
    """
    tasks = iter(tasks)
    task_owners = deque[Worker]()  # in the order of the tasks

    def submit_task(worker: Worker, task: T) -> None:
        worker.submit_task(function, task)
        task_owners.append(worker)

    with ExitStack() as stack:
        for task in islice(tasks, worker_count):
            submit_task(stack.enter_context(reserve_worker()), task)
        for worker, task in zip(task_owners * _PREFETCHED_TASKS_PER_WORKER, tasks, strict=False):
            submit_task(worker, task)
        while task_owners:
            worker = task_owners.popleft()
            yield from worker.iter_results()
            for task in islice(tasks, 1):
                submit_task(worker, task)


@parallel.make_reference_counted
@contextmanager
def keep_workers() -> Iterator[list["Worker"]]:
    """Reuse the workers between the calls in this context, and stop them when it exits."""
    idle_workers: list[Worker] = []
    try:
        yield idle_workers
    finally:
        _stop_workers(idle_workers)


@contextmanager
def reserve_worker() -> Iterator["Worker"]:
    """Yield an idle worker, or a new one. It is stopped on exit if it has unfinished tasks."""
    with keep_workers() as idle_workers:
        try:
            worker = idle_workers.pop()
        except IndexError:
            worker = Worker()
        try:
            yield worker
        finally:
            if worker.is_idle:
                idle_workers.append(worker)
            else:
                _stop_workers([worker])


def map_task[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[list[R]]:
    """The task whose one result has `function(item)` for each of `items`."""
    yield list(map(function, items))


def import_modules(names: Iterable[str]) -> Iterable[None]:
    """The task that imports modules ahead of their use. It has no results."""
    for name in names:
        import_module(name)
    return ()


def _stop_workers(workers: list["Worker"]) -> None:
    for worker in workers:
        worker.kill_process()
    for worker in workers:
        worker.close()


@dataclass
class _Task:
    call: PackedObject
    result_count: int = 0  # received so far
    is_retried: bool = False


class Worker:
    """The parent's handle on one process, which runs its tasks in order.

    The parent sends tasks and free slots. For each task the process sends its results, each with
    the slot that it uses up, and then None or an exception.
    """

    def __init__(self) -> None:
        self._tasks = deque[_Task]()
        self._memory = SlotAllocator()
        self._start_process()

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def submit_task[T](self, function: Callable[[T], Iterable[Any]], argument: T) -> None:
        """Queue `function(argument)`, which must not modify or keep the arrays of `argument`."""
        call = (function, argument, get_interface())
        self._tasks.append(_Task(self._memory.pack_object(call, self._memory.acquire_slot)))
        self._send_message((self._tasks[-1].call, 0))

    def iter_results(self) -> Iterator[Any]:
        """Yield the results of the oldest task, and raise its exception."""
        task = self._tasks[0]
        while (message := self._receive_message()) is not None:
            if isinstance(message, Exception):
                raise message
            packed, slot = message
            task.result_count += 1
            self._send_message(self._memory.acquire_slot() if packed.byte_ranges else slot)
            yield self._memory.unpack_object(packed, self._memory.release_result_slot)
        self._memory.release_slots(self._tasks.popleft().call.byte_ranges)

    def finish_tasks(self, should_wait: bool) -> bool:
        """Discard the tasks that have ended, or wait for all. Return whether none remains."""
        while self._tasks and (should_wait or self._connection.poll()):
            for _ in self.iter_results():
                pass
        return self.is_idle

    def kill_process(self) -> None:
        self._process.kill()  # it has no state to save
        self._connection.close()

    def close(self) -> None:
        """Wait for the killed process, and free the shared memory."""
        self._memory.close()
        self._process.wait()

    def _start_process(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        self._connection = Connection(parent_socket.detach())
        descriptors = (child_socket.fileno(), self._memory.descriptor)
        program = f"from {__name__} import serve_tasks; serve_tasks{descriptors}"
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C then reaches only the parent, which stops its workers
            )
        for _ in range(_RESULT_SLOTS_PER_WORKER):
            self._send_message(self._memory.acquire_slot())

    def _send_message(self, message: _TaskMessage | int | None) -> None:
        with suppress(OSError):  # `_receive_message` detects a dead process
            self._connection.send(message)

    def _receive_message(self) -> tuple[PackedObject, int | None] | Exception | None:
        while True:
            with suppress(EOFError, OSError):
                return self._connection.recv()
            self._restart_process()

    def _restart_process(self) -> None:
        self.kill_process()
        exit_status = self._process.wait()
        if self._tasks[0].is_retried:
            raise EmbedstoreError(
                f"Worker processes died twice on the same audio, with exit status {exit_status}, "
                "possibly out of memory. Whatever was stored is kept: repeat the command to "
                "resume it."
            )
        self._tasks[0].is_retried = True
        self._start_process()
        for task in self._tasks:
            self._send_message((task.call, task.result_count))


# The functions below run in the worker process.


def serve_tasks(socket_descriptor: int, memory_descriptor: int) -> None:
    """Run the parent's tasks until it closes the socket or dies."""
    connection = Connection(socket_descriptor)
    memory = SharedFile(memory_descriptor)
    tasks = queue.Queue[_TaskMessage]()
    free_slots = queue.LifoQueue[int | None]()  # the most recent slot's pages are resident
    threading.Thread(
        target=_receive_messages, args=(connection, tasks, free_slots), daemon=True
    ).start()
    with suppress(ConnectionError):
        while True:
            call, skip_count = tasks.get()
            try:
                function, argument, interface = memory.unpack_object(call)
                with use_process_interface(interface):
                    for result in islice(function(argument), skip_count, None):
                        slot = free_slots.get()
                        acquire_slot = partial(next, iter([slot]), None)
                        connection.send((memory.pack_object(result, acquire_slot), slot))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                connection.send(error)
            else:
                connection.send(None)


def _receive_messages(
    connection: Connection, tasks: queue.Queue[_TaskMessage], free_slots: queue.Queue[int | None]
) -> None:
    """Read the socket at all times, so that the parent never blocks on it, and notice its end."""
    try:
        while True:
            message = connection.recv()
            if isinstance(message, tuple):
                tasks.put(message)
            else:
                free_slots.put(message)
    finally:
        os._exit(0)
