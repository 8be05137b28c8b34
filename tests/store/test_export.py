"""The atomicity of `export`."""

import os
import signal
import subprocess
import sys

import pytest

from helpers.datasets import make_store

KILLED_EXPORT_PROGRAM = """
import os, signal, sys, embedstore
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
embedstore.export(*sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet", "csv"])
def test_killed_export_leaves_no_file(store, tmp_path, suffix):
    make_store(store)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    output_path = output_directory / f"x.{suffix}"
    process = subprocess.run([sys.executable, "-c", KILLED_EXPORT_PROGRAM, store, output_path])
    assert process.returncode == -signal.SIGKILL
    assert os.listdir(output_directory) == []
