"""Stores that have lost files, as after an interrupted copy."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import embedstore
from embedstore import StoreError
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS
from helpers.files import write_file
from helpers.results import has_note


def delete_matching_paths(store, pattern):
    paths = sorted(store.glob(pattern))
    assert paths
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync_with_rclone(source, destination):
    command = ["rclone", "--config", os.devnull, "sync", source, destination]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("has_audit_directory", [True, False], ids=["current", "first release"])
@pytest.mark.parametrize(
    "pattern",
    [
        "features",
        "features/*/set-*",
        "features/*/parts",
        "catalog",
        "catalog/*02-*",
        "runs/*/model.*",
        "runs/*/[ms][oe][da]*",  # the model and the checksum manifest
    ],
)
def test_verify_detects_an_incomplete_copy_and_compact_drops_nothing(
    trained_store, pattern, has_audit_directory
):
    delete_matching_paths(trained_store, pattern)
    if not has_audit_directory:
        delete_matching_paths(trained_store, "audit")
    assert not embedstore.verify(trained_store)["ok"]
    part_paths = sorted(trained_store.glob("features/*/parts/*"))
    run_cli("compact", trained_store)
    assert sorted(trained_store.glob("features/*/parts/*")) == part_paths
    assert not embedstore.verify(trained_store)["ok"]


def test_lost_last_delta_blocks_commands_until_the_loss_is_accepted(trained_store):
    delete_matching_paths(trained_store, "catalog/*03-*")
    assert "finish copying" in run_cli("sweep", trained_store, "--target", "age").stderr
    assert "finish copying" in run_cli("forget", trained_store, "--speaker", "1", "--yes").stderr
    assert has_note(embedstore.compact(trained_store), "nothing was dropped")
    assert embedstore.verify(trained_store, accept_losses=True)["ok"]
    assert embedstore.sweep(trained_store, target="age", **FAST_SWEEP_OPTIONS)["speakers"] == 30


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("rclone"), reason="needs rclone")
def test_store_copied_with_rclone_is_complete(trained_store, tmp_path):
    store_copy = tmp_path / "copy"
    store_copy.mkdir(0o700)
    sync_with_rclone(trained_store, store_copy)
    assert embedstore.verify(store_copy)["ok"]
    expected_vectors = embedstore.open(trained_store).features().pooled(2)
    np.testing.assert_array_equal(
        embedstore.open(store_copy).features().pooled(2), expected_vectors
    )

    embedstore.forget(trained_store, speaker="3", yes=True)
    sync_with_rclone(trained_store, store_copy)
    assert embedstore.verify(store_copy)["ok"]
    assert "3" not in embedstore.open(store_copy).segments["speaker"].tolist()


def test_corrupt_missing_code_declaration_is_detected(trained_store, tmp_path):
    table = write_file(tmp_path / "l.csv", "speaker,age\n0,-999")
    embedstore.label(trained_store, table, missing=-999)
    write_file(next(trained_store.glob("missing/*.json")), "{}")
    with pytest.raises(StoreError, match="could count as a score"):
        embedstore.open(trained_store)
    assert not embedstore.verify(trained_store)["ok"]
