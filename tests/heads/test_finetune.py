"""`finetune` with tiny random-weight encoders on synthetic voices."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import embedstore
from embedstore import ModelError, SourceError, UsageError
from embedstore.embedding import encoding
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.training import EncoderTrainer
from embedstore.heads.finetuning import full_phase
from helpers.audio import make_noise, make_voice, write_audio
from helpers.cli import CLI_COMMAND, run_cli
from helpers.models import compute_reference_states, compute_relative_error
from helpers.results import has_note, read_predictions


def load_weights(checkpoint_directory):
    return load_file(Path(checkpoint_directory, "model.safetensors"))


def assert_same_weights(actual_directory, expected_directory):
    actual = load_weights(actual_directory)
    torch.testing.assert_close(actual, load_weights(expected_directory), rtol=0, atol=0)


def read_target_variance(result):
    """Return the ratio of a phase's validation loss to that of its training curve."""
    with np.load(Path(result["run"], "model.npz")) as model:
        return model["0/y_scale"][1] ** 2 if "0/y_scale" in model else 1


@pytest.mark.real_figures
def test_default_schedule_end_to_end(extract_finetuning_corpus, store, corpus, tmp_path):
    extract_finetuning_corpus()
    command = ["finetune", store, "--target", "kind", "--rate", "1e-3"]
    result = json.loads(run_cli(*command, "--json").stdout)
    assert [phase["kind"] for phase in result["phases"]] == ["head", "full", "head"]
    (chosen_phase,) = [phase for phase in result["phases"] if phase["chosen"]]
    assert chosen_phase["validation"] >= result["phases"][0]["validation"]
    assert result["split"] == "speaker"
    assert result["headline"]["segment"]["count"] == 4
    assert "Training, epoch by epoch" in Path(result["report"]).read_text()
    assert "finished already" in run_cli(*command).stderr

    reader = embedstore.open(store)
    pretrained = reader.features()
    tuned = reader.features(result["phases"][2]["feature_set"])
    assert pretrained.name == "tiny"
    folds = pd.read_parquet(Path(result["run"], "folds.parquet"))
    assert set(tuned.spec.extra["speakers"]) == set(folds["speaker"][folds["fold"] != "test"])
    quantized_waveform = np.round(make_voice("low", 3, 0.6) * 32768) / 32768
    expected_vector = compute_reference_states(result["encoder"], quantized_waveform)[2].mean(0)
    assert compute_relative_error(tuned.pooled(2)[6], expected_vector) < 1e-4
    assert compute_relative_error(tuned.pooled(2), pretrained.pooled(2)) > 1e-2

    copied_run = shutil.copytree(result["run"], tmp_path / "run")
    test_row = read_predictions(result).iloc[0]
    audio_path = corpus / test_row["id"].partition("/")[2]
    (prediction,) = embedstore.predict(copied_run, audio_path)["predictions"]
    assert prediction["probabilities"]["low"] == pytest.approx(test_row["p:low"], abs=1e-3)
    extract_finetuning_corpus(store_path=tmp_path / "other", model=copied_run / "encoder-2")
    with pytest.raises(UsageError, match="there are 2"):  # only two speakers are still unseen
        embedstore.sweep(tmp_path / "other", target="kind")


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["tiny_model", "tiny_xlsr_model"])
@pytest.mark.parametrize("depth", ["all", "transformer", 1])
def test_full_phase_updates_exactly_the_trainable_weights(
    extract_finetuning_corpus, run_finetune, request, model_fixture, depth
):
    model_path = request.getfixturevalue(model_fixture)
    extract_finetuning_corpus(model=model_path)
    pretrained = load_weights(model_path)
    tuned = load_weights(run_finetune(depth=depth, time_mask=0.5)["encoder"])
    assert pretrained.keys() == tuned.keys()
    top_prefixes = ("encoder.layers.1.",)
    if model_fixture == "tiny_xlsr_model":  # pre-norm, so a layer norm follows the last block
        top_prefixes += ("encoder.layer_norm.",)
    trainable_names = {
        "all": set(pretrained),
        "transformer": {name for name in pretrained if not name.startswith("feature_extractor")},
        1: {name for name in pretrained if name.startswith(top_prefixes)},
    }[depth]
    changed_names = {name for name in pretrained if not torch.equal(pretrained[name], tuned[name])}
    assert changed_names <= trainable_names
    # Softmax is invariant to the key bias, so its gradient is zero.
    assert all(name.endswith("k_proj.bias") for name in trainable_names - changed_names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"depth": 1},
        {"head": "attention", "target": "score"},
        {"head": "zhou", "layers": "0+2", "pooling": "max+std", "depth": "all"},
    ],
)
def test_validation_loss_in_training_matches_that_from_stored_features(
    extract_finetuning_corpus, run_finetune, options
):
    extract_finetuning_corpus()
    result = run_finetune(schedule="head:1,full:1", **options)
    stored_features_loss = result["phases"][1]["validation_loss"] / read_target_variance(result)
    assert result["curves"]["test"][1]["validation"] == pytest.approx(
        stored_features_loss, rel=0.02
    )


@pytest.mark.slow
def test_frozen_activations_are_computed_once_and_folds_are_independent(
    extract_finetuning_corpus, run_finetune, monkeypatch
):
    extract_finetuning_corpus()
    requested_arrays = []
    encode_batch = encoding.encode_batch

    def record_and_encode(batch):
        for chunk in batch:
            requested_arrays.extend(request.array_names for request in chunk.requests)
        return encode_batch(batch)

    monkeypatch.setattr(encoding, "encode_batch", record_and_encode)
    result = run_finetune(folds=3)
    run_finetune(seed=1)
    assert requested_arrays.count({"conv"}) == 22  # 20 segments, one of them in three chunks
    predictions = read_predictions(result)
    assert len(predictions) == 20
    for phase in result["phases"]:
        seen_speakers = find_checkpoint(phase["encoder"]).seen_in_training["speakers"]
        test_speakers = set(predictions["speaker"][predictions["fold"] == phase["fold"]])
        assert test_speakers.isdisjoint(seen_speakers)
        assert len(seen_speakers) + len(test_speakers) == 10

    continued = run_finetune(model=phase["feature_set"], folds="1:1:1", schedule="head:1")
    assert has_note(continued, "never scored")
    assert set(read_predictions(continued)["speaker"]) <= test_speakers


@pytest.mark.slow
def test_finetuning_uses_kept_or_relinked_audio_and_rejects_missing_or_changed_audio(
    extract_finetuning_corpus, run_finetune, corpus, tmp_path
):
    extract_finetuning_corpus()
    extract_finetuning_corpus(store_path=tmp_path / "kept", keep_audio=True)
    moved_corpus = corpus.rename(tmp_path / "moved")
    with pytest.raises(SourceError, match=r"relink.*name='corpus'"):
        run_finetune()
    kept_audio_result = run_finetune(tmp_path / "kept", depth="all")
    assert extract_finetuning_corpus(moved_corpus / "m.csv", name="corpus")["encoded"] == 0
    assert_same_weights(run_finetune(depth="all")["encoder"], kept_audio_result["encoder"])
    write_audio(moved_corpus / "s4/low.wav", make_noise(0.6))
    with pytest.raises(SourceError, match="content has changed"):
        run_finetune(seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("interrupted_step", [1, 4, 5, 8])  # an epoch has three steps
def test_interrupted_run_resumes_to_the_same_weights(
    extract_finetuning_corpus, run_finetune, tmp_path, monkeypatch, interrupted_step
):
    options = {"schedule": "head:2,full:2,full:1", "batch": 2, "dropout": 0.1, "layerdrop": 0.2}
    extract_finetuning_corpus()
    extract_finetuning_corpus(store_path=tmp_path / "uninterrupted")
    uninterrupted = run_finetune(tmp_path / "uninterrupted", **options)
    run_step = EncoderTrainer.run_step
    step_count = 0

    def run_step_or_interrupt(*arguments):
        nonlocal step_count
        step_count += 1
        if step_count == interrupted_step:
            raise KeyboardInterrupt
        return run_step(*arguments)

    monkeypatch.setattr(full_phase, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(EncoderTrainer, "run_step", run_step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_finetune(**options)
    resumed = run_finetune(**options)
    assert step_count == 9 + 1  # only the interrupted step is repeated
    assert resumed["curves"] == uninterrupted["curves"]
    assert resumed["headline"] == uninterrupted["headline"]
    assert_same_weights(resumed["phases"][2]["encoder"], uninterrupted["phases"][2]["encoder"])


@pytest.mark.slow
def test_killed_process_resumes_to_the_same_curves(extract_finetuning_corpus, store, tmp_path):
    extract_finetuning_corpus()
    extract_finetuning_corpus(store_path=tmp_path / "uninterrupted")
    options = ["--target", "kind", "--schedule", "full:12", "--patience", "12", "--json"]
    with subprocess.Popen([*CLI_COMMAND, "finetune", store, *options]) as process:
        while process.poll() is None and not list(store.glob("runs/*/work/1/last")):
            time.sleep(0.005)
        process.kill()
    resumed = json.loads(run_cli("finetune", store, *options).stdout)
    uninterrupted = json.loads(run_cli("finetune", tmp_path / "uninterrupted", *options).stdout)
    assert has_note(resumed, "Resuming")
    assert resumed["curves"] == uninterrupted["curves"]


def test_early_stopping_keeps_the_best_epoch(extract_finetuning_corpus, run_finetune):
    extract_finetuning_corpus()
    result = run_finetune(
        schedule="full:30", patience=2, rate=0.05, target="score", where="speaker != s1"
    )
    (phase,) = result["phases"]
    assert phase["epochs"] < 30
    assert phase["epochs"] == phase["kept_epoch"] + 2
    best_loss = min(epoch["validation"] for epoch in result["curves"]["test"])
    final_loss = phase["validation_loss"] / read_target_variance(result)
    assert final_loss == pytest.approx(best_loss, rel=0.02)


def test_non_finite_loss_raises_a_model_error(extract_finetuning_corpus, run_finetune):
    extract_finetuning_corpus()
    with pytest.raises(ModelError, match=r"must be finite. Lower `rate`"):
        run_finetune(schedule="full:3", rate=1e30)


@pytest.mark.slow
def test_time_masking_is_deterministic_without_a_pretrained_mask_embedding(
    extract_finetuning_corpus, run_finetune, tiny_model, tmp_path
):
    model_path = shutil.copytree(tiny_model, tmp_path / "model")
    weights = {name: x for name, x in load_weights(tiny_model).items() if "masked" not in name}
    save_file(weights, model_path / "model.safetensors")
    curves = []
    for store_path in (tmp_path / "first", tmp_path / "second"):
        extract_finetuning_corpus(store_path=store_path, model=model_path)
        curves.append(run_finetune(store_path, time_mask=0.5)["curves"])
    assert curves[0] == curves[1]
    assert curves[0] != run_finetune(tmp_path / "first", time_mask=0)["curves"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "head:0"}, "Cannot parse `schedule='head:0'`"),
        ({"depth": 3}, "top 1 to 2 blocks"),
        ({"head": "svm"}, "Only a torch head"),
        ({"head": "linear", "layers": 1, "depth": 1}, "reads no layer"),
        ({"rate": float("nan")}, "`rate` must be above 0"),
        ({"pooling": "mean,max"}, "Give one `pooling`"),
        ({"head": "attention", "layers": "1,2"}, "frames of one layer"),
    ],
)
def test_invalid_option_raises_a_usage_error(
    extract_finetuning_corpus, run_finetune, options, message
):
    extract_finetuning_corpus()
    with pytest.raises(UsageError, match=message):
        run_finetune(**options)
