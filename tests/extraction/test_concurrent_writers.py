"""Several writers on one store: shards, concurrent commands and Dask workers."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, Future

import embedstore
from embedstore import EmbedstoreError, UsageError
from embedstore.extraction import distributed
from embedstore.extraction.catalog_writer import CatalogWriter
from embedstore.store.catalog import Catalog
from helpers.audio import make_noise, write_audio
from helpers.cli import CLI_COMMAND, run_cli
from helpers.files import write_file
from helpers.polling import wait_until
from helpers.results import has_note


@pytest.fixture
def manifest(corpus):
    """A manifest of 24 clips. The last has the same audio and speaker as the first."""
    lines = ["path,speaker,n"]
    for index in range(24):
        seed = index % 23
        seconds = 6 if index == 3 else 0.3 + seed / 20
        write_audio(corpus / f"{index}.wav", make_noise(seconds, seed))
        lines.append(f"{index}.wav,s{seed % 5},{index}")
    return write_file(corpus / "m.csv", "\n".join(lines))


@pytest.fixture
def dask_cluster(tmp_path):
    """The address and process of a local Dask scheduler, and the processes of its two workers."""
    dask_executable = Path(sys.executable).with_name("dask")
    scheduler_file = tmp_path / "scheduler.json"
    common_arguments = [
        *("--host", "127.0.0.1", "--scheduler-file", scheduler_file),
        *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    ]
    scheduler_command = [dask_executable, "scheduler", "--port", "0", *common_arguments]
    worker_command = [dask_executable, "worker", "--nthreads", "1", "--no-nanny", *common_arguments]
    commands = (scheduler_command, worker_command, worker_command)
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    try:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        with Client(address) as client:
            client.wait_for_workers(2)
            client.run(exec, "import torch")
        yield address, processes[0], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def write_partial_manifest(manifest, filename, row_slice):
    header, *rows = manifest.read_text().splitlines()
    return write_file(manifest.with_name(filename), "\n".join([header, *rows[row_slice]]))


def is_source_finished(store):
    return store.exists() and embedstore.info(store)["sources"][0]["finished"]


def assert_stores_equal(store, expected_store):
    actual = embedstore.open(store)
    expected = embedstore.open(expected_store)
    pd.testing.assert_frame_equal(actual.segments, expected.segments)
    np.testing.assert_allclose(
        actual.features().pooled(2), expected.features().pooled(2), atol=1e-4
    )
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("shard_numbers", [(2, 0, 1), (1, 2, 3)])
def test_shards_are_balanced_and_add_up_to_the_whole_source(
    manifest, extract, store, tmp_path, shard_numbers
):
    total_seconds = extract(manifest, store_path=tmp_path / "whole", window=1)["audio_seconds"]
    for number in shard_numbers:
        assert not is_source_finished(store)
        result = extract(manifest, window=1, shard=f"{number}/3")
        assert result["audio_seconds"] == pytest.approx(total_seconds / 3, abs=1)
    assert is_source_finished(store)
    assert_stores_equal(store, tmp_path / "whole")

    moved_manifest = manifest.parent.rename(tmp_path / "moved") / "m.csv"
    for number in shard_numbers:
        assert extract(moved_manifest, window=1, shard=f"{number}/3")["encoded"] == 0
    assert embedstore.open(store).segments["path"].str.contains("/moved/").all()
    with pytest.raises(UsageError, match="I/N"):
        extract(moved_manifest, shard="4/3")


def test_shards_may_outnumber_segments(corpus, extract):
    write_audio(corpus / "a.wav", make_noise(1))
    segment_counts = [extract(corpus, shard=f"{index}/3")["segments"] for index in range(3)]
    assert sorted(segment_counts) == [0, 0, 1]


@pytest.mark.slow
def test_overlapping_sources_are_extracted_concurrently_with_compaction(
    manifest, store, tiny_model
):
    header, *rows = manifest.read_text().splitlines()
    commands = []
    for index in range(4):
        source_rows = [f"{row},yes" for row in rows[4 * index : 4 * index + 12]]
        text = "\n".join([f"{header},from{index}", *source_rows])
        source = write_file(manifest.with_name(f"m{index}.csv"), text)
        commands.append([*CLI_COMMAND, "extract", source, store, "--model", tiny_model])
    processes = [subprocess.Popen(command) for command in commands]
    wait_until((store / "embedstore.json").exists)
    while any(process.poll() is None for process in processes):
        embedstore.compact(store)
        reader = embedstore.open(store)
        if len(reader.segments):
            assert np.isfinite(reader.features().pooled(1)).all()
        time.sleep(0.05)
    assert [process.returncode for process in processes] == [0] * 4
    segments = embedstore.open(store).segments
    assert sorted(segments["n"]) == list(range(24))
    assert [segments[f"from{index}"].count() for index in range(4)] == [12] * 4
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
def test_writers_may_start_together_on_a_new_store(corpus, store, tiny_model, read_column):
    for index in range(8):
        write_audio(corpus / f"{index}.wav", make_noise(0.3, index))
    commands = []
    for writer in range(3):
        rows = [f"{index}.wav,s{index},{writer}" for index in range(writer * 2, writer * 2 + 4)]
        path = write_file(corpus / f"{writer}.csv", "\n".join([f"path,speaker,by{writer}", *rows]))
        commands.append([*CLI_COMMAND, "extract", path, store, "--model", tiny_model])
    processes = [subprocess.Popen(command) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sorted(read_column("speaker")) == [f"s{index}" for index in range(8)]
    assert [read_column(f"by{writer}").count(writer) for writer in range(3)] == [4, 4, 4]
    assert embedstore.open(store).features().pooled(0).shape == (8, 32)


def test_recording_shared_with_an_unfinished_source_confirms_speaker_ids(manifest, extract):
    first_source = write_partial_manifest(manifest, "m0.csv", slice(11))
    second_source = write_partial_manifest(manifest, "m1.csv", slice(10, None))
    extract(first_source, shard="0/2")  # stops before the shared recording
    assert has_note(extract(second_source), "taken to mean the same people")


def test_row_is_committed_when_another_writer_encodes_it_first(
    manifest, extract, store, monkeypatch
):
    first_source = write_partial_manifest(manifest, "m1.csv", slice(1))
    second_source = write_partial_manifest(manifest, "m5.csv", slice(5))
    extract(first_source)
    original_write = CatalogWriter.write_ready_rows

    def write_then_extract_second_source(*arguments):
        monkeypatch.undo()
        original_write(*arguments)
        extract(second_source)

    monkeypatch.setattr(CatalogWriter, "write_ready_rows", write_then_extract_second_source)
    assert extract(manifest, name="all")["encoded"] == 18
    assert Catalog(store).get_rows()["source"].value_counts().tolist() == [24, 5, 1]


def test_speaker_id_conflict_with_a_concurrent_source_raises(corpus, extract, monkeypatch):
    write_audio(corpus / "a/01/a.wav", make_noise(1))
    write_audio(corpus / "b/01/b.wav", make_noise(1, 1))
    original_write = CatalogWriter.write_ready_rows

    def extract_other_source_then_write(*arguments):
        monkeypatch.undo()
        extract(corpus / "b", pattern="{speaker}/*")
        original_write(*arguments)

    monkeypatch.setattr(CatalogWriter, "write_ready_rows", extract_other_source_then_write)
    with pytest.raises(EmbedstoreError, match="speaker_prefix="):
        extract(corpus / "a", pattern="{speaker}/*")


@pytest.mark.slow
def test_dask_extraction_survives_a_killed_worker_and_reports_a_lost_scheduler(
    manifest, extract, store, tmp_path, monkeypatch, dask_cluster
):
    address, scheduler_process, worker_processes = dask_cluster
    extract(manifest, store_path=tmp_path / "whole", frames=1)
    task_results = []
    original_result = Future.result

    def kill_worker_on_fourth_result(future):
        task_results.append(original_result(future))
        if len(task_results) == 4:
            worker_processes[0].kill()
        return task_results[-1]

    monkeypatch.setitem(distributed._MAX_TASK_AUDIO_SECONDS, "cpu", 2)
    monkeypatch.setattr(Future, "result", kill_worker_on_fourth_result)
    assert extract(manifest, scheduler=address, frames=1)["encoded"] == 23
    assert len(task_results) > 10
    # The only arrays that workers return are the values of `conditions_by_key`.
    assert repr(task_results).count("array") == repr(task_results).count("': array")
    assert_stores_equal(store, tmp_path / "whole")

    def kill_scheduler(future):
        scheduler_process.kill()
        return original_result(future)

    monkeypatch.setattr(Future, "result", kill_scheduler)
    monkeypatch.setattr(distributed, "_CONNECT_TIMEOUT_SECONDS", 2)
    with pytest.raises(EmbedstoreError, match="scheduler was lost"):
        extract(manifest, store_path=tmp_path / "lost", scheduler=address)

    scheduler_process.wait()
    monkeypatch.setattr(distributed, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(EmbedstoreError, match="Cannot reach"):
        extract(manifest, store_path=tmp_path / "other", scheduler=address)


@pytest.mark.slow
def test_cuda_all_starts_a_worker_for_each_device(manifest, extract, store, tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "list_local_gpus", lambda: ["cpu", "cpu"])
    write_file(manifest.with_name("5.wav"), make_noise(1) * 0)
    assert len(extract(manifest, device="cuda:all")["skipped"]) == 1
    extract(manifest, store_path=tmp_path / "whole")
    assert_stores_equal(store, tmp_path / "whole")


@pytest.mark.slow
def test_dask_skip_reasons_name_options_as_the_caller_does(corpus, store, tiny_model, monkeypatch):
    monkeypatch.setattr(distributed, "list_local_gpus", lambda: ["cpu"])
    waveform = make_noise(1)
    write_file(corpus / "inverted.wav", np.stack([waveform, -waveform], axis=1))
    arguments = ["--model", tiny_model, "--device", "cuda:all", "--json"]
    (skipped,) = json.loads(run_cli("extract", corpus, store, *arguments).stdout)["skipped"]
    assert "--channel left" in skipped["reason"]
