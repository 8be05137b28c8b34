"""Thread settings, and other global state that the library must leave unchanged."""

import subprocess
import sys
import time

import pytest
import torch

import embedstore
from embedstore.encoders.runtime import threads
from embedstore.heads.models import networks

STATE_CHECK_SCRIPT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
import faiss, scipy.linalg, sklearn.ensemble, threadpoolctl, torch

def get_process_state():
    with ThreadPoolExecutor(1) as pool:
        new_thread_default = pool.submit(torch.get_num_threads).result()
    pool_sizes = {info["filepath"]: info["num_threads"] for info in threadpoolctl.threadpool_info()}
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")
    }
    return environment, torch.get_num_threads(), new_thread_default, pool_sizes

initial_state = get_process_state()
import embedstore
audio, store, model = sys.argv[1:]
embedstore.extract(audio, store, model=model, pattern="{speaker}/{kind}.wav", device="cpu")
run = embedstore.train(store, target="kind", heads="ridge,mlp", layers=1, folds=3, repeats=1)["run"]
embedstore.predict(run, audio)
embedstore.similar(store, duplicates=True)
embedstore.finetune(store, target="kind", schedule="head:1,full:1", folds="4:1:1")
assert get_process_state() == initial_state
"""


@pytest.mark.slow
def test_environment_and_thread_counts_are_unchanged(tone_study_directory, tiny_model, tmp_path):
    arguments = [tone_study_directory / "audio", tmp_path / "store", tiny_model]
    subprocess.run([sys.executable, "-c", STATE_CHECK_SCRIPT, *arguments], check=True)


def test_small_heads_train_on_one_thread(tone_study_directory, monkeypatch):
    thread_counts = set()
    original_forward = networks.forward

    def record_thread_count(*arguments):
        thread_counts.add(torch.get_num_threads())
        return original_forward(*arguments)

    monkeypatch.setattr(networks, "forward", record_thread_count)
    embedstore.sweep(
        tone_study_directory / "s", target="kind", heads="linear", layers=1, folds=3, device="cpu"
    )
    assert thread_counts == {1}


@pytest.mark.skipif(not threads._gomp_parallel, reason="needs GNU OpenMP")
@pytest.mark.parametrize(("preemption_count", "is_suppressed"), [(0, False), (50, True)])
def test_openmp_spin_wait_is_disabled_only_under_cpu_contention(
    monkeypatch, preemption_count, is_suppressed
):
    counts = iter([0, preemption_count])
    monkeypatch.setattr(threads, "_spin_wait_suppressor", threads._SpinWaitSuppressor())
    monkeypatch.setattr(threads, "_count_involuntary_context_switches", lambda: next(counts))
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    with threads.detect_cpu_contention():
        time.sleep(0.05)
    assert threads._spin_wait_suppressor.is_active == is_suppressed
