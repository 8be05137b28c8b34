"""Worker processes and their shared memory."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from embedstore import parallel, shared_memory, workers
from embedstore.errors import EmbedstoreError
from embedstore.option_names import format_option, use_process_interface
from embedstore.shared_memory import SlotAllocator
from helpers.polling import wait_until
from helpers.worker_tasks import iter_filled_arrays, list_worker_processes

pytestmark = pytest.mark.slow

# Has no `__main__` guard.
ENDLESS_SCRIPT = """
import signal, time
from embedstore import workers

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
for _ in workers.map_items(time.sleep, [0, 0, 100, 100], 2):
    print("started", flush=True)
"""


def has_exited(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def measure_allocated_bytes(descriptor):
    return os.fstat(descriptor).st_blocks * 512


@pytest.mark.parametrize(
    ("cpu_count", "cpu_seconds", "expected"),
    [(16, 1, 0), (16, 2.1, 5), (16, 100, 16), (1, 100, 0), (256, 100, 32)],
)
def test_worker_count_follows_the_job_and_the_cores(cpu_count, cpu_seconds, expected, monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: cpu_count)
    assert workers.count_workers(cpu_seconds) == expected


def test_results_are_ordered_and_stay_valid_after_the_workers_stop():
    tasks = [range(start, start + 15) for start in range(0, 150, 15)]
    arrays = list(workers.stream_results(iter_filled_arrays, tasks, 2))
    assert [(array.min(), array.max()) for array in arrays] == [(n, n) for n in range(150)]
    assert not list_worker_processes()


def test_kept_workers_are_reused_and_follow_the_interface():
    with workers.keep_workers():
        assert list(workers.map_items(format_option, ["hop"], 1)) == ["`hop`"]
        processes = list_worker_processes()
        with use_process_interface("cli"):
            assert list(workers.map_items(format_option, ["hop"], 1)) == ["--hop"]
        assert list_worker_processes() == processes
    assert not list_worker_processes()


def test_exception_is_raised_in_the_parent():
    with pytest.raises(FileNotFoundError) as raised:
        list(workers.map_items(os.stat, ["/", "/no/such/file"], 1))
    assert raised.value.filename == "/no/such/file"
    assert not list_worker_processes()


def test_tasks_of_a_dead_worker_resume_after_its_last_result():
    results = workers.stream_results(iter_filled_arrays, [range(40), range(40, 50)], 1)
    arrays = [next(results)]
    list_worker_processes()[0].kill()
    arrays += results
    assert [(array.min(), array.max()) for array in arrays] == [(n, n) for n in range(50)]


def test_task_that_kills_every_worker_raises():
    with pytest.raises(EmbedstoreError, match=r"died twice .* exit status 7"):
        list(workers.map_items(os._exit, [7], 1))
    assert not list_worker_processes()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_end_with_their_parent(stop_signal, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(ENDLESS_SCRIPT)
    command = [sys.executable, script_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.stdout.readline()
        processes = list_worker_processes(psutil.Process(parent.pid))
        parent.send_signal(stop_signal)
        _, error_output = parent.communicate(timeout=60)
    assert len(processes) == 2
    assert b"serve_tasks" not in error_output
    wait_until(lambda: all(map(has_exited, processes)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
def test_endless_task_has_backpressure_and_reuses_its_slots():
    with workers.reserve_worker() as worker:
        worker.submit_task(iter_filled_arrays, range(10**9))
        with closing(worker.iter_results()) as arrays:
            for _ in range(1000):
                array = next(arrays)
        assert measure_allocated_bytes(worker._memory.descriptor) < 20 * array.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_memory_has_no_name(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(SlotAllocator()) as memory:
        assert os.fstat(memory.descriptor).st_nlink == 0
        assert not os.get_inheritable(memory.descriptor)


def test_full_shared_memory_falls_back_to_the_socket(monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", fail_write)
    array = np.arange(10_000.0)
    with closing(SlotAllocator()) as memory:
        packed = memory.pack_object([array], memory.acquire_slot)
        np.testing.assert_array_equal(memory.unpack_object(packed)[0], array)


def test_workers_need_no_shared_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(shared_memory, "_SHARED_DIRECTORY", "/no/such/directory")
    arrays = [np.full(100_000, number) for number in range(20)]
    np.testing.assert_array_equal(list(workers.map_items(np.copy, arrays, 1)), arrays)


def test_object_larger_than_a_slot_spans_several():
    arrays = [np.full(1_000_001, number, np.float32) for number in range(5)]
    with closing(SlotAllocator()) as memory:
        packed = memory.pack_object(arrays, memory.acquire_slot)
        np.testing.assert_array_equal(memory.unpack_object(packed), arrays)


@pytest.mark.slow
def test_loading_and_writing_workers_import_no_heavy_library():
    program = (
        "import sys, embedstore.audio.decoding, embedstore.segmentation.chunk_loading, "
        "embedstore.store.feature_sets; print(*{'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
