"""A split by segment leaks speaker identity, and a split by speaker does not."""

import shutil
from functools import partial

import numpy as np
import pytest

import embedstore
from helpers.cli import run_cli
from helpers.files import write_file


@pytest.fixture
def whisper_store(speechocean_store, store):
    return shutil.copytree(speechocean_store, store)


@pytest.fixture
def wav2vec2_store(real_data_directory, real_model, store):
    manifest = real_data_directory / "speech/speechocean/labels.csv"
    embedstore.extract(manifest, store, model=real_model, last_layer=4)
    return store


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store_fixture", "layers"), [("whisper_store", "0-2"), ("wav2vec2_store", "0,2,4")]
)
@pytest.mark.timeout(900)  # encoding the corpus takes minutes on one slow core
def test_random_speaker_labels_are_learned_only_under_a_segment_split(
    request, tmp_path, store_fixture, layers
):
    store = request.getfixturevalue(store_fixture)
    labels = embedstore.open(store).segments[["speaker"]].drop_duplicates()
    for seed in range(6):
        labels[f"coin{seed}"] = np.random.default_rng(seed).integers(0, 2, 64)
    embedstore.label(store, write_file(tmp_path / "labels.csv", labels.to_csv(index=False)))
    run_sweep = partial(embedstore.sweep, store, heads="ridge,lda", layers=layers, repeats=1)

    results = [run_sweep(target=f"coin{seed}", seed=seed) for seed in range(5)]
    results.append(embedstore.sweep(store, target="coin5", repeats=1))  # with the default grid
    scores = [result["headline"]["segment"]["uar"] for result in results]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.05)
    leaky_result = run_sweep(target="coin0", split="segment")
    assert leaky_result["headline"]["segment"]["uar"] > 0.7


@pytest.mark.real_figures
def test_segment_split_warns_and_reports_the_speaker_disjoint_score(synthetic_store):
    options = ("--target", "coin", "--split", "segment", "--heads", "knn")
    output = run_cli("sweep", synthetic_store, *options).stdout
    assert "SPEAKERS OVERLAP: 30 of 30" in output
    assert "On held-out speakers it is" in output
    result = embedstore.sweep(synthetic_store, target="coin", split="segment", heads="knn")
    assert result["headline"]["segment"]["uar"] > 0.95
    assert result["speaker_disjoint"]["segment"]["uar"] < 0.7
