"""With the real fsync: data is synced before it is published, and published before it is used."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import embedstore
from embedstore.store import storage
from helpers.audio import make_noise, write_audio
from helpers.datasets import make_store
from helpers.files import write_file

pytestmark = [pytest.mark.slow, pytest.mark.real_fsync]


class Rename(NamedTuple):
    destination: Path
    unsynced_paths: list[Path]  # at the time of the rename, in the renamed file or directory
    unsynced_directories: set[Path]  # those with an earlier rename that was not yet synced
    was_committed: bool


def get_inode_version(status):
    """Identify a file and its content, so that a write after an fsync gives another value."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class DiskRecorder:
    """Wraps `os.fsync` and `os.replace`, and records each rename to a non-temporary name."""

    def __init__(self):
        self.renames = []
        self.unsynced_directories = set()
        self._synced_versions = set()
        self._original_fsync = os.fsync
        self._original_replace = os.replace

    def record_fsync(self, descriptor):
        self._original_fsync(descriptor)
        status = os.fstat(descriptor)
        self._synced_versions.add(get_inode_version(status))
        self.unsynced_directories = {
            directory
            for directory in self.unsynced_directories
            if not os.path.samestat(directory.stat(), status)
        }

    def record_replace(self, source, destination):
        source = Path(source)
        destination = Path(destination)
        if not any(name.startswith(storage.TEMP_PREFIX) for name in destination.parts):
            unsynced_paths = [
                path
                for path in (source, *source.rglob("*"))
                if get_inode_version(path.stat()) not in self._synced_versions
            ]
            self.renames.append(
                Rename(
                    destination,
                    unsynced_paths,
                    set(self.unsynced_directories),
                    storage.is_committed(destination),
                )
            )
            self.unsynced_directories.add(destination.parent)
        self._original_replace(source, destination)

    def assert_renames_are_durable(self):
        assert self.renames
        for rename in self.renames:
            assert rename.unsynced_paths == [], rename.destination
            assert rename.unsynced_directories == set(), rename.destination
        assert self.unsynced_directories == set()


@pytest.fixture
def recorder(monkeypatch):
    disk_recorder = DiskRecorder()
    monkeypatch.setattr(os, "fsync", disk_recorder.record_fsync)
    monkeypatch.setattr(os, "replace", disk_recorder.record_replace)
    return disk_recorder


@pytest.mark.parametrize("members", [[""], ["zarr.json", "keys/c.0.0"]], ids=["file", "directory"])
def test_data_is_synced_before_it_is_published(recorder, tmp_path, members):
    with storage.reserve_temp_path(tmp_path) as temp_path:
        for member in members:
            write_file(temp_path / member, "content")
        path = storage.publish_file(temp_path, "part", ".zarr")
    recorder.assert_renames_are_durable()
    (rename,) = recorder.renames
    assert rename.destination == path
    assert not rename.was_committed
    assert storage.is_committed(path)
    assert storage.is_intact(path)


def test_recorder_detects_a_missing_fsync(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "sync_path", lambda path: None)
    storage.publish_json(tmp_path, "set", {})
    assert recorder.renames[0].unsynced_paths
    assert recorder.unsynced_directories == {tmp_path}


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_commands_sync_every_file_that_they_publish(recorder, corpus, extract, store, format):
    for index, speaker in enumerate("abc"):
        write_audio(corpus / f"{speaker}/1.wav", make_noise(0.1, index))
    extract(corpus, pattern="{speaker}/1.wav", frames=1, keep_audio=True, format=format)
    directory_names = [rename.destination.parent.name for rename in recorder.renames]
    assert directory_names.index("parts") < directory_names.index("catalog")
    vectors = embedstore.open(store).features().pooled(2)

    embedstore.label(store, write_file(corpus / "l.csv", "speaker,y\nb,1\nc,-999"), missing=-999)
    embedstore.forget(store, speaker="a", yes=True)
    embedstore.compact(store, format="hdf5" if format == "zarr" else "zarr")
    recorder.assert_renames_are_durable()
    assert embedstore.verify(store)["ok"]
    np.testing.assert_array_equal(embedstore.open(store).features().pooled(2), vectors[1:])


@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet", "csv"])
def test_export_is_synced_before_it_appears(recorder, store, tmp_path, suffix):
    output_path = tmp_path / f"out/x.{suffix}"
    embedstore.export(make_store(store), output_path, layers=1)
    assert recorder.renames[-1].destination == output_path
    recorder.assert_renames_are_durable()
