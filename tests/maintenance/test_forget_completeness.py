"""`forget` succeeds only if nothing of the speaker remains, or can be written back."""

import errno
import os
import threading
import time
from pathlib import Path

import pandas as pd
import pytest

import embedstore
from embedstore.errors import StoreError
from embedstore.heads.runs.run_directory import RunDirectory
from embedstore.store import leases, storage
from embedstore.store.feature_sets import FeatureSetWriter
from helpers.datasets import FAST_SWEEP_OPTIONS, PRIVATE_LABEL, make_store
from helpers.files import find_files_containing, write_file
from helpers.polling import wait_until


def forget_speaker(store, speaker="3"):
    return embedstore.forget(store, speaker=speaker, yes=True)


def collect_forget_refusals(monkeypatch, owner, method_name, store, command):
    """Patch a method to try `forget` first, and return the list of the refusals."""
    original_method = getattr(owner, method_name)
    refusals = []

    def try_forget_and_call(*arguments):
        with pytest.raises(StoreError, match=rf"Nothing was deleted.*{command} \(process") as error:
            forget_speaker(store)
        refusals.append(error)
        return original_method(*arguments)

    monkeypatch.setattr(owner, method_name, try_forget_and_call)
    return refusals


@pytest.mark.parametrize("command", ["sweep", "train"])
def test_forget_is_refused_during_a_run(store, monkeypatch, command):
    make_store(store)
    refusals = collect_forget_refusals(
        monkeypatch, RunDirectory, "write_predictions", store, command
    )
    getattr(embedstore, command)(store, target="ill", repeats=1, **FAST_SWEEP_OPTIONS)
    assert refusals
    assert forget_speaker(store)["runs"]


@pytest.mark.slow
def test_forget_is_refused_during_finetuning(
    extract_finetuning_corpus, run_finetune, store, monkeypatch
):
    extract_finetuning_corpus()
    refusals = collect_forget_refusals(
        monkeypatch, RunDirectory, "write_predictions", store, "finetune"
    )
    run_finetune()
    assert refusals


def test_forget_is_refused_during_the_first_extraction(extract_tone_corpus, store, monkeypatch):
    refusals = collect_forget_refusals(monkeypatch, FeatureSetWriter, "flush", store, "extract")
    extract_tone_corpus()
    assert refusals


def test_writer_waits_for_forget(store, caplog):
    make_store(store)
    thread = threading.Thread(target=embedstore.compact, args=(store,))
    with caplog.at_level("INFO", "embedstore"), leases.hold_forget_lease(store):
        thread.start()
        wait_until(lambda: "Waiting for forget" in caplog.text)
        assert thread.is_alive()
    thread.join()


def test_lease_of_another_machine_counts_until_its_heartbeat_stops(store):
    make_store(store)
    lease_path = write_file(store / f".lease-sweep-{'0' * 12}p1-0", "")
    with pytest.raises(StoreError, match="another machine"):
        forget_speaker(store)
    os.utime(lease_path, (0, time.time() - 2 * storage.HEARTBEAT_TIMEOUT_SECONDS))
    assert forget_speaker(store)["done"]
    assert not list(store.glob(".lease-*"))


def test_heartbeat_updates_the_modification_time(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_HEARTBEAT_INTERVAL_SECONDS", 0.01)
    with storage.hold_heartbeat_file(tmp_path / "a"):
        os.utime(tmp_path / "a", (0, 0))
        wait_until(lambda: (tmp_path / "a").stat().st_mtime)


def test_forest_is_deleted(store):
    make_store(store)
    run = embedstore.train(store, target="age", heads="forest", layers=1, folds="3:1:1")["run"]
    assert forget_speaker(store)["deleted_models"] == [run]
    assert not list(Path(run).glob("model.*"))


def test_missing_value_word_of_only_that_speaker_is_deleted(store):
    make_store(store)
    scores = [str(index) for index in range(30)]
    scores[3:6] = [PRIVATE_LABEL.upper(), "declined", "-999"]
    labels = pd.DataFrame({"speaker": range(30), "score": scores, "other": 1})
    embedstore.label(store, labels, missing=[PRIVATE_LABEL, "declined"])
    embedstore.label(store, labels, missing=-999)
    options = {"missing": f"score={PRIVATE_LABEL},-1", "repeats": 1, **FAST_SWEEP_OPTIONS}
    embedstore.sweep(store, target="ill", **options)
    forget_speaker(store)
    assert find_files_containing(store, [PRIVATE_LABEL.encode(), b"PRIVATE"]) == []
    assert embedstore.open(store).segments["score"].isna().sum() == 16
    assert embedstore.verify(store)["ok"]


def test_full_disk_error_names_the_path_and_asks_for_a_repeat(store, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    make_store(store)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StoreError, match=f"not yet.*{store}/forgotten: No space.*repeat forget"):
        forget_speaker(store)
