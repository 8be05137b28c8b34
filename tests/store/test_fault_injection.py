"""Fail or kill a command at its Nth disk operation, for every N."""

import asyncio
import errno
import os
import re
import shutil
import sys
import threading
from contextlib import contextmanager, suppress

import h5py
import pyarrow.parquet as pq
import pytest
from zarr.core.sync import sync

import embedstore
from helpers.audio import make_noise, write_audio
from helpers.files import write_file

FORGOTTEN_SPEAKER = "gone"

# An audit hook cannot be removed, so it is installed once and calls the listener in this list.
active_listeners = []
listener_lock = threading.RLock()


def notify_listener(path):
    with listener_lock:
        if not active_listeners:
            return
        listener = active_listeners.pop()  # so that its file operations do not call it again
        try:
            listener(str(path))
        finally:
            active_listeners.append(listener)


def handle_audit_event(event, arguments):
    if not active_listeners:
        return
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_for_writing or event in ("os.rename", "os.remove"):
        notify_listener(arguments[0])


sys.addaudithook(handle_audit_event)


async def wait_for_other_tasks():
    """When one of Zarr's writes fails, its concurrent writes continue briefly."""
    other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    await asyncio.gather(*other_tasks, return_exceptions=True)


@contextmanager
def intercept_disk_operations(store, callback):
    """Call `callback` before each write, fsync, rename and unlink within `store`."""
    original_write_table = pq.write_table
    original_hdf5_file = h5py.File

    # Arrow and HDF5 open their files in native code, which raises no audit event.
    def write_table(table, path, **options):
        notify_listener(path)
        return original_write_table(table, path, **options)

    def open_hdf5_file(path, mode, **options):
        if mode == "w":
            notify_listener(path)
        return original_hdf5_file(path, mode, **options)

    def handle_operation(path):
        if path.startswith(str(store)):
            callback()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: notify_listener(store))
        patch.setattr(pq, "write_table", write_table)
        patch.setattr(h5py, "File", open_hdf5_file)
        active_listeners.append(handle_operation)
        try:
            yield
        finally:
            sync(wait_for_other_tasks())
            with listener_lock:
                active_listeners.clear()


class FaultInjector:
    """Fails the call at `fault_index`: once for EIO, and from then on for ENOSPC."""

    def __init__(self, fault_index, error_code):
        self.fault_index = fault_index
        self.error_code = error_code
        self.call_count = 0

    def __call__(self):
        call_index = self.call_count
        self.call_count += 1
        is_disk_full = self.error_code == errno.ENOSPC and call_index > self.fault_index
        if call_index == self.fault_index or is_disk_full:
            raise OSError(self.error_code, os.strerror(self.error_code))


def read_state(store):
    snapshot = embedstore.open(store)
    vectors = snapshot.features().pooled(2).round(3).tolist()
    return snapshot.segments[["id", "speaker", "y"]].values.tolist(), vectors


def list_normalized_paths(store):
    """Return the store's relative paths, without their random tokens and checksums."""
    paths = [path.relative_to(store).as_posix() for path in store.rglob("*")]
    return tuple(sorted(re.sub("[0-9a-f]{12,}", "", path) for path in paths))


def restore_store(store, backup):
    shutil.rmtree(store)
    shutil.copytree(backup, store)


@pytest.fixture
def run_command(corpus, extract, store, command, format):
    """Prepare `store` for `command`, and return a function that runs the command."""
    lines = ["path,speaker,y"]
    for index, speaker in enumerate([FORGOTTEN_SPEAKER, "b", "c"]):
        path = write_audio(corpus / f"{index}.wav", make_noise(0.1, index))
        lines.append(f"{path},{speaker},{index}")
    extract(write_file(corpus / "m.csv", "\n".join(lines[:-1])), format=format)
    manifest = write_file(corpus / "m.csv", "\n".join(lines))
    label_table = write_file(corpus / "l.csv", "speaker,y\nb,8\nc,9")
    if command != "extract":
        extract(manifest)
    return {
        "extract": lambda: extract(manifest),
        "label": lambda: embedstore.label(store, label_table),
        "compact": lambda: embedstore.compact(store),
        "forget": lambda: embedstore.forget(store, speaker=FORGOTTEN_SPEAKER, yes=True),
    }[command]


@pytest.mark.slow
@pytest.mark.timeout(900)  # it repeats the command for every file operation
@pytest.mark.parametrize("format", ["zarr", "hdf5"])
@pytest.mark.parametrize("command", ["extract", "label", "compact", "forget"])
def test_any_failure_leaves_the_old_or_the_new_state(run_command, store, tmp_path, command, format):
    old_state = read_state(store)
    initial_store = shutil.copytree(store, tmp_path / "initial")
    forgotten_vector = embedstore.open(store).features().pooled(2)[0].tobytes()

    # A kill runs no handler, so a copy taken before an operation is what a kill there would leave.
    killed_stores = []

    def copy_store():
        killed_stores.append(shutil.copytree(store, tmp_path / f"killed-{len(killed_stores)}"))

    with intercept_disk_operations(store, copy_store):
        run_command()
    new_state = read_state(store)
    assert len(killed_stores) >= 5
    assert (new_state != old_state) == (command != "compact")

    checked_layouts = set()

    def assert_recoverable():
        # Many failures leave the same files, apart from the random parts of their names.
        layout = list_normalized_paths(store)
        if layout in checked_layouts:
            return
        checked_layouts.add(layout)
        assert read_state(store) in (old_state, new_state)
        assert embedstore.verify(store)["ok"]
        run_command()
        assert read_state(store) == new_state
        if command == "compact":
            assert embedstore.info(store)["feature_sets"][0]["parts"] == 1
        if command == "forget":
            for path in store.rglob("*"):
                if path.is_file():
                    content = path.read_bytes()
                    assert forgotten_vector not in content
                    assert FORGOTTEN_SPEAKER.encode() not in content

    for fault_index, killed_store in enumerate(killed_stores):
        restore_store(store, killed_store)
        assert_recoverable()
        for error_code in (errno.EIO, errno.ENOSPC):
            restore_store(store, initial_store)
            injector = FaultInjector(fault_index, error_code)
            with intercept_disk_operations(store, injector), suppress(OSError):
                run_command()
                assert read_state(store) == new_state  # it may succeed only if it did the work
            assert injector.call_count > fault_index
            assert_recoverable()
