"""The format of a saved model, and the migration of its earlier versions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embedstore
from embedstore import StoreError, UsageError
from embedstore.heads.runs.saved_model import load_model, save_model
from helpers.audio import make_stereo_interview, make_voice, write_audio
from helpers.files import REPOSITORY_ROOT, write_file


@pytest.fixture
def run(stereo_manifest, extract, store):
    """The directory of a ridge model that was trained on the right channel."""
    extract(stereo_manifest)
    return Path(embedstore.train(store, target="kind", heads="ridge", folds=3)["run"])


def convert_to_version_2(run):
    document = json.loads((run / "model.json").read_text())
    (member,) = document.pop("members")
    document |= {"version": 2, "sharpness": member.pop("weight"), **member}
    del document["threshold"]
    (run / "model.json").write_text(json.dumps(document))
    with np.load(run / "model.npz") as file:
        arrays = {name.removeprefix("0/"): file[name] for name in file if name.startswith("0/")}
    np.savez(run / "model.npz", **arrays)


def convert_to_version_1(run):
    document = json.loads((run / "model.json").read_text())
    for name in ("channels", "track", "is_whole", "shortest", "longest"):
        del document["recipe"][name]
    (run / "model.json").write_text(json.dumps(document | {"version": 1}))


def test_model_json_keeps_its_keys_and_survives_a_round_trip(run, tmp_path):
    text = (run / "model.json").read_text()
    document = json.loads(text)
    top_level_keys = "version target members per_speaker recipe encoder threshold priors"
    assert document.keys() == set(top_level_keys.split())
    assert document["members"][0].keys() == {"spec", "input", "head", "setting", "weight"}
    save_model(tmp_path, load_model(run))
    assert (tmp_path / "model.json").read_text() == text


def test_versions_1_and_2_are_migrated(run, tmp_path):
    clip = write_file(tmp_path / "new.wav", make_stereo_interview("low", 20))
    expected = embedstore.predict(run, clip)["predictions"]
    convert_to_version_2(run)
    assert embedstore.predict(run, clip)["predictions"] == expected
    convert_to_version_1(run)
    # The channel is recovered from the enclosing store, and is unknown outside it.
    assert embedstore.predict(run, clip)["predictions"] == expected
    with pytest.raises(UsageError, match="`channel`"):
        embedstore.predict(shutil.move(run, tmp_path / "moved"), clip)


def test_a_model_saved_in_version_1_gives_the_same_prediction(tmp_path):
    """Never regenerate this fixture: it represents the models that users have saved."""
    run = REPOSITORY_ROOT / "tests/stores/v1-model"
    clip = write_audio(tmp_path / "a.wav", make_voice("low", 20, 1.5))
    (prediction,) = embedstore.predict(run, clip, encoder=run / "encoder")["predictions"]
    assert prediction["segments"] == 3
    assert prediction["probabilities"]["low"] == pytest.approx(0.9856, abs=1e-3)


def test_a_saved_model_is_never_unpickled(run, corpus):
    np.savez(run / "model.npz", weight=np.array([{}], object))
    with pytest.raises(StoreError, match="corrupt"):
        embedstore.predict(run, corpus)
