"""What a killed command leaves behind, and how a full disk is reported."""

import errno
import multiprocessing
import os
import signal
import sys

import pytest

import embedstore
from embedstore.audio.spooling import create_spooled_file
from embedstore.errors import StoreError
from embedstore.store import output_files, storage
from helpers.datasets import make_store

needs_anonymous_files = pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def run_until_killed(function, patched_name="fsync"):
    """Call `function` in a child process, which is killed at its first `os.PATCHED_NAME`."""

    def call_function():
        setattr(os, patched_name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        function()

    process = multiprocessing.get_context("fork").Process(target=call_function)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def get_run(store):
    return next(store.glob("runs/*/"))


@needs_anonymous_files
def test_killed_file_output_leaves_nothing(corpus):
    run_until_killed(lambda: output_files.write_output_file(corpus / "check.html", b"voices"))
    assert list(corpus.iterdir()) == []


@needs_anonymous_files
def test_killed_export_model_leaves_nothing(trained_store, corpus):
    run_until_killed(lambda: embedstore.export_model(get_run(trained_store), corpus / "model"))
    assert list(corpus.iterdir()) == []


@pytest.mark.parametrize(
    "write_output",
    [
        lambda path: output_files.write_output_file(path, b"voices"),
        lambda path: output_files.write_output_directory(path, {"a/b": b"weights"}),
    ],
)
def test_leftover_without_anonymous_files_is_visible_and_removed_by_a_repeat(
    corpus, monkeypatch, write_output
):
    monkeypatch.setattr(output_files, "_O_TMPFILE", 0)
    run_until_killed(lambda: write_output(corpus / "out"))
    assert [path.name for path in corpus.iterdir()] == ["out.unfinished"]
    write_output(corpus / "out")
    assert [path.name for path in corpus.iterdir()] == ["out"]


def test_next_writer_deletes_the_temporary_file_of_a_killed_one(corpus):
    run_until_killed(lambda: storage.write_json(corpus / "a.json", "private"))
    assert len(list(corpus.iterdir())) == 1
    storage.write_json(corpus / "b.json", "")
    assert [path.name for path in corpus.iterdir()] == ["b.json"]


def test_temporary_file_of_a_live_writer_is_kept(corpus):
    with storage.reserve_temp_path(corpus) as temp_path:
        temp_path.touch()
        storage.delete_stale_temp_files(corpus)
        assert temp_path.exists()


def test_repeated_remove_deletes_the_hidden_copy_of_a_run(trained_store):
    name = get_run(trained_store).name
    run_until_killed(lambda: embedstore.remove(trained_store, run=name, yes=True), "rmdir")
    with pytest.raises(embedstore.UsageError, match="no run"):
        embedstore.remove(trained_store, run=name, yes=True)
    assert list((trained_store / "runs").iterdir()) == []


def test_full_disk_error_names_the_path(trained_store, corpus, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StoreError, match=f"{corpus}/vectors.npz: No space"):
        embedstore.export(trained_store, corpus / "vectors.npz")
    with pytest.raises(StoreError, match=f"{corpus}/model: No space"):
        embedstore.export_model(get_run(trained_store), corpus / "model")
    with pytest.raises(StoreError, match=f"{trained_store}/features/.*: No space"):
        embedstore.compact(trained_store, format="hdf5")
    assert list(corpus.iterdir()) == []


def test_full_disk_error_of_a_native_library_names_the_path(store, monkeypatch):
    def raise_library_error(*_):
        raise RuntimeError("Unable to close file (errno = 28, 'No space left on device')")

    make_store(store)
    monkeypatch.setattr("embedstore.store.hdf5_backend.allocate_arrays", raise_library_error)
    with pytest.raises(StoreError, match=f"{store}/features/.*: No space"):
        embedstore.compact(store, format="hdf5")


def test_full_scratch_directory_is_named(corpus, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: raise_disk_full())
    with create_spooled_file(corpus, 1) as file, pytest.raises(OSError, match=str(corpus)):
        file.write(b"audio")
