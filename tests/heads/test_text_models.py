"""Sweeps that compare the voice with the text, and predictions from transcripts."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import embedstore
from embedstore.errors import SourceError
from helpers.files import find_files_containing
from helpers.results import has_note
from helpers.service import serve_store
from helpers.transcripts import SENSITIVE_WORD, TEXTS_BY_MOOD, write_transcribed_study

pytestmark = pytest.mark.slow

OPTIONS = {"target": "mood", "heads": "ridge", "folds": 3, "repeats": 1}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_transcribed_study(tmp_path_factory.mktemp("transcribed"), speaker_count=9)


@pytest.fixture(scope="module")
def text_store(manifest):
    store = manifest.with_name("store")
    embedstore.extract(manifest, store, model=["mfcc", "text"])
    return store


@pytest.fixture(scope="module")
def result(text_store):
    return embedstore.train(text_store, **OPTIONS)


@pytest.fixture(scope="module")
def ensemble_run(text_store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedstore.heads.selection.modalities.is_clearly_worse", lambda *_: False)
        return embedstore.train(text_store, **OPTIONS, seed=1)["run"]


def test_a_sweep_compares_voice_text_and_both(result):
    scores = {name: estimate["score"] for name, estimate in result["modalities"].items()}
    assert scores["text"] == 1
    assert scores["voice"] < 0.8
    assert scores["both_minus_voice"] == pytest.approx(scores["both"] - scores["voice"])
    assert result["modalities"]["voice_minus_text"]["interval"][1] < 0
    assert has_note(result, "Leaving out 1 segment with no words")
    assert "Adding the text to the voice is clearly better" in Path(result["report"]).read_text()


def test_a_sweep_of_the_voice_keeps_the_segments_without_words(text_store):
    result = embedstore.sweep(text_store, **OPTIONS, model="mfcc")
    assert result["segments"] == 19
    assert "modalities" not in result


def test_no_run_or_export_contains_a_transcript(result, text_store, tmp_path):
    embedstore.export_model(result["run"], tmp_path / "model")
    assert find_files_containing(text_store, [SENSITIVE_WORD]) == []
    assert find_files_containing(tmp_path, [SENSITIVE_WORD]) == []
    assert "needs a transcript" in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize("labels", [{}, {"site": "north"}])
def test_label_stores_no_transcript(text_store, store, labels):
    shutil.copytree(text_store, store)
    table = embedstore.open(store).segments[["path"]]
    result = embedstore.label(store, table.assign(transcript="i feel fine", **labels))
    assert list(result["changed"]) == list(labels)
    assert has_note(result, "Ignoring transcripts")
    assert "transcript" not in embedstore.open(store).segments


@pytest.fixture
def extract_edited(manifest, text_store, store):
    """Copy `text_store` to `store`, and return a function that lists its audio with other words."""
    shutil.copytree(text_store, store)

    def extract(pattern, replacement):
        original = manifest.read_text()
        manifest.write_text(re.sub(pattern, replacement, original))
        try:
            embedstore.extract(manifest, store)
        finally:
            manifest.write_text(original)

    return extract


def test_an_edited_transcript_gives_a_new_run(result, extract_edited, store):
    extract_edited("zebrafish 1", "nobody")
    assert Path(embedstore.train(store, **OPTIONS)["run"]).name != Path(result["run"]).name


def test_text_is_not_a_default_if_many_speakers_have_no_words(extract_edited, store):
    extract_edited('"[^"]* [0-2]"', "")
    result = embedstore.sweep(store, **OPTIONS)
    assert result["segments"] == 19
    assert has_note(result, "Leaving out the feature set text")


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_predict_reads_the_transcript(text_store, manifest, ensemble_run, is_ensemble, tmp_path):
    run = (
        ensemble_run
        if is_ensemble
        else embedstore.train(text_store, **OPTIONS, model="text")["run"]
    )
    paths = [shutil.copy(manifest.with_name("0.wav"), tmp_path / f"{n}.wav") for n in range(3)]
    table = pd.DataFrame({"path": paths, "text": [*TEXTS_BY_MOOD.values(), ""]})
    result = embedstore.predict(run, table)
    assert [row["prediction"] for row in result["predictions"]] == list(TEXTS_BY_MOOD)
    assert "no words" in result["skipped"][0]["reason"]
    with pytest.raises(SourceError, match="has no transcript"):
        embedstore.predict(run, paths[0])


def test_http_predict_takes_the_transcript_as_a_form_field(text_store, manifest, ensemble_run):
    path = manifest.with_name("0.wav")
    text = TEXTS_BY_MOOD["fine"]
    expected = embedstore.predict(ensemble_run, pd.DataFrame({"path": [path], "text": [text]}))
    url = f"/predict?run={Path(ensemble_run).name}"
    with serve_store(text_store) as client:
        response = client.post(url, files={"file": path.read_bytes()}, data={"transcript": text})
        refusal = client.post(url, content=path.read_bytes())
    probabilities = expected["predictions"][0]["probabilities"]
    assert response.json()["probabilities"] == pytest.approx(probabilities, abs=1e-4)
    assert "the field `transcript`" in refusal.text
