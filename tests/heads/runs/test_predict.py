"""`train` and `predict`, from audio."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embedstore
from embedstore import ModelError, UsageError
from embedstore.heads.runs.saved_model import load_model
from embedstore.segmentation.preparation import SegmentEmbeddings
from helpers.audio import make_voice, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.models import save_tiny_model
from helpers.service import serve_store

RIDGE_OPTIONS = {"target": "kind", "heads": "ridge", "folds": 3}


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ridge", "svm", "forest", "mlp", "weighted", "attention"])
def test_predictions_from_audio_equal_those_from_stored_vectors(
    extract_tone_corpus, corpus, store, tmp_path, head
):
    extract_tone_corpus(window=0.5, frames=1)
    train_result = embedstore.train(store, target="kind", heads=head, folds=3, repeats=1)
    assert train_result["model"]["head"] == head
    run = shutil.move(train_result["run"], tmp_path / "run")  # a run does not need its store
    stored_embeddings = SegmentEmbeddings(embedstore.open(store).features(), np.arange(2))
    expected_probabilities = load_model(run).predict_values([stored_embeddings])
    shutil.rmtree(store)
    training_clip = corpus / "s0/high.wav"
    new_clip = write_audio(tmp_path / "new.wav", make_voice("low", 20, 1.5))
    result = embedstore.predict(run, [training_clip, new_clip])
    recordings = result["predictions"]
    assert [recording["path"] for recording in recordings] == [str(training_clip), str(new_clip)]
    assert [recording["prediction"] for recording in recordings] == ["high", "low"]
    assert [recording["segments"] for recording in recordings] == [2, 3]
    probabilities = [list(segment["probabilities"].values()) for segment in result["segments"][:2]]
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=2e-3)
    assert [segment["start"] for segment in result["segments"]] == [0, 0.5, 0, 0.5, 1]


@pytest.mark.slow
def test_the_train_and_predict_commands(extract_tone_corpus, store, corpus):
    extract_tone_corpus()
    arguments = ["--target", "kind", "--heads", "ridge", "--folds", "3", "--json"]
    train_result = json.loads(run_cli("train", store, *arguments).stdout)
    run = train_result["run"]
    broken_clip = write_file(corpus / "s0/broken.wav", "x")
    invocation = run_cli("predict", run, corpus, "--pattern", "{speaker}/*.wav", "--json")
    result = json.loads(invocation.stdout)
    assert invocation.exit_code == 3
    assert len(result["predictions"]) == 12
    assert len(result["speakers"]) == 6
    for recording in result["predictions"]:
        assert sum(recording["probabilities"].values()) == pytest.approx(1)
    assert "not diagnoses" in run_cli("predict", run, corpus / "s1").stdout
    assert json.loads(run_cli("predict", run, broken_clip, "--json").stdout)["predictions"] == []
    sweep_result = embedstore.sweep(store, **RIDGE_OPTIONS)
    assert sweep_result["headline"] == train_result["headline"]
    assert "contains no model" in run_cli("predict", sweep_result["run"], corpus).stderr


@pytest.mark.slow
def test_sources_may_be_dataframes_but_not_runs(tone_table, extract, store):
    extract(tone_table)
    run = embedstore.train(store, target="group", heads="ridge", folds=3)["run"]
    expected = embedstore.predict(run, tone_table)["predictions"]
    assert [recording["speaker"] for recording in expected] == tone_table["speaker"].tolist()
    assert embedstore.predict(run, [tone_table[:4], tone_table[4:]])["predictions"] == expected
    with pytest.raises(UsageError, match="is a run"):
        embedstore.predict(run, [run, tone_table["path"][0]])
    with pytest.raises(UsageError, match="`sources` is empty"):
        embedstore.predict(run, [])


@pytest.mark.slow
def test_a_model_accepts_only_its_training_encoder(
    extract_tone_corpus, store, tiny_model, tmp_path, corpus
):
    extract_tone_corpus(model=shutil.copytree(tiny_model, tmp_path / "model"))
    run = embedstore.train(store, **RIDGE_OPTIONS)["run"]
    save_tiny_model(tmp_path / "model", "base", seed=1)
    with pytest.raises(ModelError, match="is not the encoder"):
        embedstore.predict(run, corpus)
    assert len(embedstore.predict(run, corpus, encoder=tiny_model)["predictions"]) == 12


@pytest.mark.slow
@pytest.mark.real_figures
def test_the_saved_threshold_determines_the_class(extract_tone_corpus, store, tmp_path):
    extract_tone_corpus()
    options = RIDGE_OPTIONS | {"layers": 1, "positive": "high", "sensitivity": 0.5}
    train_result = embedstore.train(store, **options)
    clips = []
    for index, fraction in enumerate(np.linspace(0, 1, 30)):
        mixture = make_voice("high", 3) * fraction + make_voice("low", 3) * (1 - fraction)
        clips.append(write_file(tmp_path / f"{index}.wav", mixture))
    result = embedstore.predict(train_result["run"], clips)
    threshold = result["threshold"]
    assert threshold == train_result["model"]["threshold"]
    probabilities = np.array([row["probabilities"]["high"] for row in result["predictions"]])
    assert ((probabilities > 0.5) & (probabilities < threshold)).any()
    is_high = [row["prediction"] == "high" for row in result["predictions"]]
    assert is_high == (probabilities >= threshold).tolist()


@pytest.mark.slow
def test_mfcc_can_be_extracted_swept_and_predicted_from(
    extract_tone_corpus, store, tiny_model, corpus
):
    try:
        import torchaudio
    except OSError:
        with pytest.raises(ModelError, match="torchaudio built for this torch"):
            extract_tone_corpus(model="mfcc")
        pytest.skip("torchaudio does not match this build of torch")
    import torch

    extract_tone_corpus(model=[tiny_model, "mfcc"], frames=0)
    features = embedstore.open(store).features("mfcc")
    waveform = np.round(make_voice("high", 0) * 32768) / 32768
    mel_options = {"n_fft": 400, "hop_length": 320, "n_mels": 40, "center": False}
    transform = torchaudio.transforms.MFCC(16_000, 20, melkwargs=mel_options)
    expected = transform(torch.tensor((waveform - waveform.mean()) / waveform.std()))
    np.testing.assert_allclose(features.pooled(0)[0, :20], expected.mean(1), atol=1e-2)
    assert features.frames(0, 0).shape == (49, 60)
    grid = embedstore.sweep(store, **RIDGE_OPTIONS)["grid"]
    assert {candidate["model"] for candidate in grid} == {"tiny", "mfcc"}
    assert embedstore.open(store).features().name == "tiny"
    assert len(embedstore.sweep(store, layers=2, **RIDGE_OPTIONS)["grid"]) == 1
    run = embedstore.train(store, target="kind", model="mfcc", folds=3, repeats=1)["run"]
    assert embedstore.predict(run, corpus / "s0/low.wav")["predictions"][0]["prediction"] == "low"


@pytest.mark.slow
def test_prevalence_adjusts_probabilities_and_keeps_the_predicted_classes(
    extract_tone_corpus, corpus, store
):
    extract_tone_corpus()
    options = {**RIDGE_OPTIONS, "positive": "high", "layers": 1, "repeats": 1}
    clip = corpus / "s0/high.wav"
    default_run = embedstore.train(store, **options)["run"]
    default_result = embedstore.predict(default_run, clip)
    assert "assume equally frequent classes" in run_cli("predict", default_run, clip).stdout
    probability = default_result["predictions"][0]["probabilities"]["high"]
    expected = 0.001 * probability / (0.001 * probability + 0.999 * (1 - probability))
    assert expected < 0.5

    run = embedstore.train(store, prevalence=0.001, **options)["run"]
    with serve_store(store) as client:
        parameters = {"run": Path(default_run).name, "prevalence": 0.001}
        response = client.post("/predict", params=parameters, content=clip.read_bytes()).json()
    for result in (
        embedstore.predict(run, clip),
        embedstore.predict(default_run, clip, prevalence=0.001),
        response,
    ):
        assert result["segments"][0]["probabilities"]["high"] == pytest.approx(expected, rel=1e-2)
        assert result["segments"][0]["prediction"] == "high"
        assert result["threshold"] == pytest.approx(0.001)
        assert "a prevalence of 0.1% for “high”" in result["assumption"]
    with pytest.raises(UsageError, match="fraction between 0 and 1"):
        embedstore.predict(run, clip, prevalence=16)
