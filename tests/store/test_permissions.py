"""Stores that are shared with a group, or are read-only."""

import ctypes
import json
import os
import stat
import subprocess
from pathlib import Path

import pytest

import embedstore
from helpers.audio import make_noise, write_audio
from helpers.cli import CLI_COMMAND
from helpers.files import get_modification_times, write_file

PR_CAPBSET_DROP = 24
PERMISSION_CAPABILITIES = (1, 2, 3)  # CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH and CAP_FOWNER
GROUP_READ_WRITE = stat.S_IRGRP | stat.S_IWGRP


def drop_capabilities():
    for capability in PERMISSION_CAPABILITIES:
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0


def run_unprivileged(*arguments, cwd=None):
    """Run a command that is subject to file permissions, even if the tests run as root."""
    return subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        preexec_fn=drop_capabilities if os.getuid() == 0 else None,
    )


@pytest.fixture
def make_read_only():
    """A function that makes directories read-only until the end of the test."""
    read_only_directories = []

    def remove_write_permission(*directories):
        for directory in directories:
            directory.chmod(0o555)
            read_only_directories.append(directory)

    yield remove_write_permission
    for directory in read_only_directories:
        directory.chmod(0o755)


def test_read_only_store_supports_sweep_and_search(trained_store, make_read_only, tmp_path):
    make_read_only(trained_store, *trained_store.rglob("*/"))
    modification_times = get_modification_times(trained_store)
    options = ("--target", "ill", "--heads", "ridge", "--layers", "2", "--json")
    sweep_process = run_unprivileged("sweep", trained_store, *options, cwd=tmp_path)
    run_directory = Path(json.loads(sweep_process.stdout)["run"])
    assert run_directory.parent == tmp_path / "embedstore-runs"
    assert stat.S_IMODE(run_directory.stat().st_mode) == 0o700
    assert run_unprivileged("similar", trained_store, "--speaker", "1").returncode == 0

    table = write_file(tmp_path / "l.csv", "speaker,age\n0,43")
    assert "chmod -R g+rwX" in run_unprivileged("label", trained_store, table).stderr
    assert get_modification_times(trained_store) == modification_times
    stored_run_name = next(trained_store.glob("runs/*")).name
    comparison = embedstore.runs(trained_store, [run_directory, stored_run_name])
    assert comparison["runs"][1]["difference"]


def test_forget_deletes_nothing_unless_it_can_delete_everything(trained_store, make_read_only):
    make_read_only(next(trained_store.glob("features/[!s]*/parts/*.zarr/*/")))
    modification_times = get_modification_times(trained_store)
    process = run_unprivileged("forget", trained_store, "--speaker", "1", "--yes")
    assert process.returncode == 1
    assert "Ask its owner" in process.stderr
    assert get_modification_times(trained_store) == modification_times


def test_new_files_in_a_group_writable_store_get_group_access(
    clip_waveforms, corpus, extract, store
):
    extract(corpus)
    subprocess.run(["chmod", "-R", "g+rwX", store], check=True)
    write_audio(corpus / "c/1.wav", make_noise(0.3, 7))
    extract(corpus, frames=1)
    embedstore.similar(store, segment="corpus/c/1.wav", segments=True)
    for path in store.rglob("*"):
        if path.stat().st_size:
            assert path.stat().st_mode & GROUP_READ_WRITE == GROUP_READ_WRITE, path
