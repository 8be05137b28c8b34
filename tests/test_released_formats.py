"""What release 0.2.0 (commit 1ccb08c) stored opens, whole, in this release.

Never regenerate tests/released/0.2.0.tar.xz: it stands for what users have stored. It holds
synthetic audio, a random-weight encoder, a format 2 store, and that release's results in
`expected.json`. The store has a `train` run with a version 3 model, a finished sweep, an
interrupted sweep, and a fine-tuning run that was interrupted within its second phase.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.conditions import read_stored_conditions

ARCHIVE = Path(__file__).parent / "released/0.2.0.tar.xz"
STORE = "study.store"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return that release's results."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same_run(result, expected_run):
    assert Path(result["run"]).name == expected_run["name"]
    actual_scores = result["headline"]["segment"]
    expected_scores = expected_run["headline"]["segment"]
    assert actual_scores.keys() >= expected_scores.keys()
    for metric in expected_scores.keys() & {"uar", "auc", "brier", "rmse", "r"}:
        assert actual_scores[metric] == pytest.approx(expected_scores[metric], rel=1e-3)


def test_store_is_readable_before_and_after_compaction(expected):
    for _ in range(2):
        assert embedstore.info(STORE)["format"] == 2
        assert embedstore.verify(STORE)["ok"]
        pooled = embedstore.open(STORE).features().pooled(2, "mean+std+max")
        np.testing.assert_array_equal(pooled, np.load("pooled.npy"))
        embedstore.compact(STORE)


def test_recording_conditions_are_read_without_reverberation(expected):
    conditions = read_stored_conditions(STORE)
    assert (conditions["rate"] == 16_000).all()
    assert conditions["decay seconds"].isna().all()


def test_extract_reuses_all_stored_vectors(expected):
    result = embedstore.extract("audio/manifest.csv", STORE, model="encoder", device="cpu")
    assert result["reused"] == 20
    assert result["encoded"] == 0
    assert len(embedstore.open(STORE).segments) == 20


@pytest.mark.parametrize("is_exported", [False, True])
def test_saved_model_predicts_the_same_probabilities(expected, is_exported):
    run = "exported-model" if is_exported else f"{STORE}/runs/{expected['runs']['train']['name']}"
    result = embedstore.predict(run, "new.wav", encoder="encoder", device="cpu")
    probabilities = result["predictions"][0]["probabilities"]
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
    assert (result["evaluation"] is None) == is_exported


def test_unversioned_run_is_exported_with_a_model_card(expected):
    train_run = expected["runs"]["train"]
    run = Path(STORE, "runs", train_run["name"])
    document = json.loads((run / "model.json").read_text())
    document["members"][0]["spec"]["origin"] = str(Path("encoder").absolute())  # it has moved
    (run / "model.json").write_text(json.dumps(document))
    embedstore.export_model(run, "shared")
    score = train_run["headline"]["segment"]["uar"]
    assert f"recall of {score:.0%}" in Path("shared/README.md").read_text()


def test_unversioned_runs_are_listed(expected):
    runs = {run["name"]: run for run in embedstore.runs(STORE)["runs"]}
    assert runs.keys() == {run["name"] for run in expected["runs"].values()}
    train_run = expected["runs"]["train"]
    assert runs[train_run["name"]]["score"] == train_run["headline"]["segment"]["uar"]
    assert len(embedstore.predictions(f"{STORE}/runs/{train_run['name']}")) == 20


def test_forget_redacts_unversioned_runs(expected):
    embedstore.forget(STORE, speaker="s3", yes=True)
    for command in ("train", "sweep"):
        run_directory = Path(STORE, "runs", expected["runs"][command]["name"])
        speakers = set(pd.read_parquet(run_directory / "predictions.parquet")["speaker"])
        assert speakers == {f"s{index}" for index in range(10)} - {"s3"}
    assert embedstore.verify(STORE)["ok"]


def test_same_options_give_the_same_run_name_and_scores(expected):
    expected_run = expected["runs"]["sweep"]
    result = embedstore.sweep(STORE, device="cpu", **expected_run["options"])
    assert_same_run(result, expected_run)


def test_finished_run_of_an_older_selection_procedure_is_kept_beside_the_new_run(expected):
    expected_run = expected["runs"]["train"]  # `heads="ridge"`, then without the all-layers input
    old_directory = Path(STORE, "runs", expected_run["name"])
    old_files = {path: path.read_bytes() for path in old_directory.glob("*.*")}
    result = embedstore.train(STORE, device="cpu", **expected_run["options"])
    assert Path(result["run"]).name != expected_run["name"]
    assert {path: path.read_bytes() for path in old_directory.glob("*.*")} == old_files
    assert embedstore.train(STORE, device="cpu", **expected_run["options"])["run"] == result["run"]


def test_naming_all_layers_gives_the_scores_of_the_older_selection_procedure(expected):
    expected_run = expected["runs"]["train"]
    result = embedstore.train(STORE, device="cpu", layers="all", **expected_run["options"])
    assert_same_run(result, expected_run | {"name": Path(result["run"]).name})


def test_interrupted_sweep_reuses_its_cached_fits(expected, monkeypatch):
    expected_run = expected["runs"]["interrupted_sweep"]
    cached_files = set(Path(STORE, "runs", expected_run["name"], "work").absolute().glob("*.npz"))
    loaded_files = set()
    load_arrays = np.load

    def record_load(file, *arguments, **options):
        loaded_files.add(file)
        return load_arrays(file, *arguments, **options)

    monkeypatch.setattr(np, "load", record_load)
    result = embedstore.sweep(STORE, device="cpu", **expected_run["options"])
    assert_same_run(result, expected_run)
    assert cached_files
    assert cached_files <= loaded_files


def test_interrupted_finetuning_resumes_from_its_checkpoint(expected, monkeypatch):
    from embedstore.encoders.training import EncoderTrainer

    expected_run = expected["runs"]["finetune"]
    steps = []
    run_step = EncoderTrainer.run_step

    def record_step(*arguments):
        steps.append(arguments)
        return run_step(*arguments)

    monkeypatch.setattr(EncoderTrainer, "run_step", record_step)
    result = embedstore.finetune(STORE, device="cpu", **expected_run["options"])
    assert len(steps) == 2  # of the six steps, four ran before the interruption
    assert_same_run(result, expected_run)
    losses = [epoch["validation"] for epoch in result["curves"]["test"]]
    expected_losses = [epoch["validation"] for epoch in expected_run["curves"]["test"]]
    assert losses == pytest.approx(expected_losses, rel=1e-3)
