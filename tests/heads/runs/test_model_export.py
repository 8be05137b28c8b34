"""`export_model`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from embedstore.heads.runs.model_evaluation import load_evaluated_model
from helpers.audio import make_voice, write_audio
from helpers.cli import run_cli
from helpers.datasets import MARKUP_LABEL, make_signal_store, make_store
from helpers.files import find_files_containing
from helpers.service import serve_store

pytestmark = pytest.mark.real_figures


@pytest.mark.parametrize("is_finetuned", [False, True])
def test_an_exported_model_predicts_identically_and_contains_no_identifier(
    extract_tone_corpus, store, tmp_path, is_finetuned
):
    extract_tone_corpus(speaker_prefix="patient-")
    if is_finetuned:
        run = embedstore.finetune(store, target="kind", schedule="full:1", depth=1)["run"]
    else:
        run = embedstore.train(store, target="kind", heads="ridge", layers=1, folds=3)["run"]
    clip = write_audio(tmp_path / "new.wav", make_voice("low", 9))
    run_result = embedstore.predict(run, clip)
    expected = run_result["predictions"]
    exported = tmp_path / "shared"
    assert run_cli("export-model", run, exported).exit_code == 0
    segment_keys = embedstore.open(store).segments["key"]
    identifiers = [text.encode() for text in ("patient-", store.name, *segment_keys)]
    assert find_files_containing(Path(run), identifiers)
    assert find_files_containing(exported, identifiers) == []
    assert json.loads((exported / "model.json").read_text())["version"] == 4
    with serve_store(store, run=[exported]) as client:
        result = client.post("/predict?run=shared", content=clip.read_bytes()).json()
    assert result["probabilities"] == pytest.approx(expected[0]["probabilities"], abs=1e-4)
    assert result["evaluation"] == run_result["evaluation"]
    assert result["evaluation"]["summary"] in (exported / "README.md").read_text()
    shutil.rmtree(store)
    assert embedstore.predict(exported, clip)["predictions"] == expected
    with pytest.raises(UsageError, match="exists"):
        embedstore.export_model(exported, exported)


@pytest.mark.parametrize("head", ["knn", "svm", "forest"])
def test_heads_that_contain_participant_data_are_not_exported(store, tmp_path, head):
    make_store(store)
    run = embedstore.train(store, target="ill", heads=head, layers=2, folds="1:1:1")["run"]
    with pytest.raises(UsageError, match=f"head is {head}, which contains"):
        embedstore.export_model(run, tmp_path / "shared")
    assert not (tmp_path / "shared").exists()


@pytest.mark.slow
def test_model_card_reports_a_confound_and_describes_no_individual(store, tmp_path):
    numbers = np.arange(41)
    table = pd.DataFrame({"speaker": [f"person{number}" for number in numbers]})
    table["group"] = np.where(numbers % 2, MARKUP_LABEL, "control")
    table["age"] = 40 + 20 * (numbers % 2) + numbers % 5
    table["sex"] = np.where(numbers == 7, "rare-value", np.where(numbers % 4 < 2, "f", "m"))
    make_signal_store(store, table, numbers % 2)
    options = {"where": "speaker != person40", "heads": "ridge", "repeats": 1}
    run = embedstore.train(store, target="group", **options)["run"]
    embedstore.export_model(run, tmp_path / "shared")
    card = (tmp_path / "shared/README.md").read_text()
    assert "40 held-out speakers, this model had an unweighted average recall of 100% (95%" in card
    assert "**Warning:** In its evaluation, this result is confounded with age and sex" in card
    assert re.search(r"\| Age and sex \|.*\| Explains the model's score \|", card)
    assert "| control | 20 | mean 42, SD 1 | - |" in card
    assert "a filter on speaker" in card
    assert not re.search(r"(?<!\\)<script", card)
    assert find_files_containing(tmp_path / "shared", [b"person4", b"rare-value"]) == []

    embedstore.export_model(tmp_path / "shared", tmp_path / "copy")
    assert (tmp_path / "copy/README.md").read_text() == card


@pytest.mark.slow
def test_predict_warns_of_a_model_that_is_no_better_than_chance(
    extract_tone_corpus, corpus, store, tmp_path
):
    extract_tone_corpus()
    speakers = [f"s{index}" for index in range(6)]
    embedstore.label(store, pd.DataFrame({"speaker": speakers, "coin": [0, 1] * 3}))
    options = {"heads": "ridge", "layers": 1, "folds": 3, "repeats": 1}
    clip = corpus / "s0/low.wav"
    result = embedstore.train(store, target="coin", **options)
    embedstore.export_model(result["run"], tmp_path / "shared")
    output = run_cli("predict", tmp_path / "shared", clip).stdout
    assert f"recall of {result['headline']['speaker']['uar']:.0%}" in output
    assert "Warning: This model was not clearly better than chance" in output


@pytest.mark.slow
def test_a_good_model_without_a_confound_has_no_warning(synthetic_store):
    run = embedstore.train(synthetic_store, target="mood", heads="ridge", layers=1, repeats=1)[
        "run"
    ]
    evaluation = load_evaluated_model(Path(run)).evaluation
    assert evaluation["beats_baseline"]
    assert evaluation["warning"] is None
