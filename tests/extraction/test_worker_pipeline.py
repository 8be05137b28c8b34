"""Extraction with worker processes gives what it gives with threads, and fails as safely."""

import errno
import time
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedstore
from embedstore import workers
from embedstore.audio.conversion import encode_wav
from embedstore.audio.recordings import Recording
from embedstore.embedding import encoding
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.errors import StoreError
from embedstore.extraction import early_start, part_buffer
from embedstore.heads.runs import segment_scoring
from embedstore.segmentation import chunk_loading
from embedstore.store import fingerprint_cache
from embedstore.store.conditions import read_conditions
from embedstore.store.feature_sets import FeatureSetWriter, list_augmented_specs
from helpers.audio import make_noise, make_vowel, write_audio
from helpers.files import write_file
from helpers.polling import wait_until
from helpers.worker_tasks import list_worker_processes, raise_os_error

pytestmark = pytest.mark.slow


@pytest.fixture
def mixed_corpus(corpus):
    """Short clips, a recording longer than a slot, a duplicate, and two unusable files."""
    for index in range(8):
        write_audio(corpus / f"s{index % 3}/{index}.wav", make_noise(1 + index / 3, index))
    write_audio(corpus / "s0/long.wav", make_noise(140))
    write_audio(corpus / "s0/same.wav", make_noise(1, 0))
    write_audio(corpus / "s1/silent.wav", np.zeros(16_000))
    write_file(corpus / "s2/broken.wav", b"not audio")
    return corpus


@pytest.fixture
def use_workers(monkeypatch):
    """A function after which every stage uses a process, and every batch becomes a part."""

    def patch_thresholds():
        monkeypatch.setattr(workers, "count_workers", lambda *_: 1)
        monkeypatch.setattr(chunk_loading, "count_loading_workers", lambda *_: 1)
        monkeypatch.setattr(fingerprint_cache, "_plan_workers", lambda files: (len(files) > 1, 1))
        monkeypatch.setattr(part_buffer, "MAX_BUFFERED_BYTES", 0)

    return patch_thresholds


def read_contents(store_path):
    """Return the catalog, and the conditions and vectors of every feature set and copy."""
    store = embedstore.open(store_path)
    specs = [*store.specs]
    for spec in store.specs:
        specs += list_augmented_specs(store_path, spec)
    vectors = [store.get_features_by_spec(spec).pooled(-1) for spec in specs]
    conditions = read_conditions(store, np.arange(len(store.segments)))
    return store.segments, np.hstack([conditions, *vectors])


def assert_same_extraction(actual, expected, tolerance=0):
    for key in ("segments", "encoded", "reused", "copies", "encoded_seconds", "skipped", "notes"):
        assert actual[key] == expected[key]
    actual_segments, actual_values = read_contents(embedstore.open(actual["store"]).path)
    expected_segments, expected_values = read_contents(embedstore.open(expected["store"]).path)
    pd.testing.assert_frame_equal(actual_segments, expected_segments)
    np.testing.assert_allclose(actual_values, expected_values, rtol=0, atol=tolerance)


def test_workers_store_the_same_values(extract, mixed_corpus, tmp_path, use_workers):
    options = {"pattern": "{speaker}/*.wav", "frames": 1, "keep_audio": True, "context": 4}
    expected = extract(mixed_corpus, tmp_path / "threads", **options)
    use_workers()
    actual = extract(mixed_corpus, **options)
    assert_same_extraction(actual, expected, tolerance=1e-5)  # thread counts vary between layers
    assert embedstore.verify(actual["store"])["ok"]
    assert not list_worker_processes()


def test_workers_read_audio_embedded_in_parquet(extract, tmp_path, use_workers, monkeypatch):
    contents = [encode_wav(make_noise(0.5, seed)) for seed in range(7)] + [b"not audio"]
    audio = [{"bytes": content, "path": f"{index}.wav"} for index, content in enumerate(contents)]
    source = tmp_path / "train.parquet"
    pq.write_table(
        pa.table({"audio": audio, "speaker": list("aabbccdd")}), source, row_group_size=3
    )
    expected = extract(source, tmp_path / "threads")
    use_workers()
    monkeypatch.setattr(chunk_loading, "count_loading_workers", lambda *_: 2)
    monkeypatch.setattr(chunk_loading, "_MAX_TASK_RECORDINGS", 2)  # tasks split the row groups
    assert_same_extraction(extract(source), expected, tolerance=1e-5)
    assert expected["encoded"] == 7


def test_rows_of_one_large_file_are_hashed_in_few_tasks(tmp_path):
    path = tmp_path / "train.parquet"
    with path.open("wb") as file:
        file.truncate(500 << 20)
    recordings = [Recording(str(path), str(index)) for index in range(5000)]
    _, files_per_task = fingerprint_cache._plan_workers(recordings)
    assert files_per_task > 100


def test_workers_find_speech_augment_and_compute_features(extract, corpus, tmp_path, use_workers):
    for index in range(3):
        write_audio(corpus / f"{index}.wav", make_vowel(1.5, 110 + 30 * index))
    options = {"model": "prosody", "speech": True, "augment": 1}
    expected = extract(corpus, tmp_path / "threads", **options)
    use_workers()
    assert_same_extraction(extract(corpus, **options), expected)
    assert expected["copies"] == 3


def test_workers_give_the_same_predictions(
    extract_tone_corpus, corpus, store, use_workers, monkeypatch
):
    extract_tone_corpus(window=0.5)
    run = embedstore.train(store, target="kind", heads="ridge", folds=3, repeats=1)["run"]
    write_audio(corpus / "silent.wav", np.zeros(16_000))
    expected = embedstore.predict(run, corpus)
    use_workers()
    monkeypatch.setattr(segment_scoring, "count_loading_workers", lambda *_: 2)
    actual = embedstore.predict(run, corpus)
    assert actual["skipped"] == expected["skipped"]
    pd.testing.assert_frame_equal(
        *(pd.json_normalize(item["segments"]) for item in (actual, expected))
    )


def test_small_job_starts_no_process(extract, mixed_corpus, monkeypatch):
    monkeypatch.setattr(workers, "Worker", None)
    assert extract(mixed_corpus)["encoded"] == 9


def test_interrupted_run_keeps_its_work(extract, mixed_corpus, store, use_workers, monkeypatch):
    use_workers()
    original_encode = encoding.encode_batch

    def encode_or_interrupt(batch):
        if any(chunk.chunk_index == 3 for chunk in batch):
            raise KeyboardInterrupt
        return original_encode(batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoding, "encode_batch", encode_or_interrupt)
        extract(mixed_corpus)
    assert not list_worker_processes()
    assert len(embedstore.open(store).features().pooled(1)) == 4
    assert extract(mixed_corpus)["encoded"] == 6


def test_full_disk_in_a_worker_commits_no_row_without_vectors(
    extract, mixed_corpus, store, use_workers, monkeypatch
):
    use_workers()
    original_detach = FeatureSetWriter.detach_buffer
    buffers = []

    def detach_onto_full_disk(writer):
        buffers.append(original_detach(writer))
        if len(buffers) == 2:
            buffers[-1].ensure_spec = partial(raise_os_error, errno.ENOSPC)
        return buffers[-1]

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
        patch.setattr(FeatureSetWriter, "detach_buffer", detach_onto_full_disk)
        extract(mixed_corpus)
    assert not list_worker_processes()
    assert embedstore.open(store).features().covered().all()
    assert extract(mixed_corpus)["segments"] == 10


def test_encoding_starts_before_every_file_is_hashed(
    extract, mixed_corpus, store, tmp_path, use_workers, monkeypatch
):
    options = {"pattern": "{speaker}/*.wav", "window": 2}
    expected = extract(mixed_corpus, tmp_path / "threads", **options)
    use_workers()
    monkeypatch.setattr(chunk_loading, "count_loading_workers", lambda *_: 0)
    monkeypatch.setattr(early_start, "MIN_REMAINING_SECONDS", 0)
    monkeypatch.setattr(early_start, "PASS_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(
        early_start.EarlyStart, "_load_models", lambda _: Mock(ComputeDevice, is_gpu=True)
    )
    original_add = fingerprint_cache.HashingJob.add_result

    def add_after_earlier_files_are_stored(job, recording, result):
        if earlier_name := {"3.wav": "s0/0.wav", "1.wav": "s0/same.wav"}.get(recording.path[-5:]):
            wait_until(lambda: is_stored(earlier_name))
            assert not embedstore.info(store)["sources"][0]["finished"]
        original_add(job, recording, result)

    def is_stored(name):
        return any(path.endswith(name) for path in embedstore.open(store).segments["path"])

    monkeypatch.setattr(
        fingerprint_cache.HashingJob, "add_result", add_after_earlier_files_are_stored
    )
    assert_same_extraction(extract(mixed_corpus, **options), expected, tolerance=1e-4)
    assert embedstore.info(store)["sources"][0]["finished"]


@pytest.mark.parametrize(("loading_seconds", "encoding_seconds"), [(0.05, 0), (0, 0.05)])
def test_wait_counts_only_the_time_without_a_batch(loading_seconds, encoding_seconds, monkeypatch):
    def iter_chunks():
        for _ in range(6):
            time.sleep(loading_seconds)
            yield encoding.AudioChunk("", 0, 1, 0, np.empty(128_000), ())

    monkeypatch.setattr(encoding, "encode_batch", lambda _: time.sleep(encoding_seconds))
    timer = encoding.InputWaitTimer()
    list(encoding.encode_chunks(timer.time_input(iter_chunks()), ComputeDevice("cpu"), timer))
    assert (timer.wait_seconds > 0.15) == bool(loading_seconds)
