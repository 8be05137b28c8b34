"""Sweeps and saved models that combine several encoders."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from embedstore.heads.selection.nested_cv import NestedSearch
from helpers.audio import make_voice, write_audio
from helpers.datasets import make_signal_store
from helpers.results import has_note
from helpers.service import serve_store, stream_audio

WAV_HEADER_BYTES = 44


@pytest.fixture
def two_encoder_store(store):
    """`store`, with a 5-layer and a 3-layer feature set whose errors on `phq` are independent."""
    speakers = np.arange(300) // 2
    table = pd.DataFrame({"speaker": speakers, "phq": speakers % 17 / 4})
    for seed, (name, layer_count) in enumerate([("deep", 5), ("shallow", 3)]):
        speaker_errors = np.random.default_rng(seed + 5).normal(0, 1, 150).repeat(2)
        make_signal_store(store, table, table["phq"] + speaker_errors, name, layer_count, seed)
    return store


def test_encoder_ensemble_is_selected_and_beats_each_encoder(two_encoder_store):
    result = embedstore.sweep(two_encoder_store, target="phq", repeats=1, folds=3)
    rmse = {row["model"]: row["score"] for row in result["feature_sets"]}
    assert {row["model"] for row in result["chosen"]} == {"deep + shallow"}
    assert rmse["deep + shallow"] < 0.95 * min(rmse["deep"], rmse["shallow"])
    assert result["headline"]["speaker"]["rmse"] == pytest.approx(rmse["deep + shallow"])


def test_layers_are_resolved_for_each_encoder(two_encoder_store):
    sweep = partial(embedstore.sweep, two_encoder_store, target="phq", heads="ridge", repeats=1)
    cells = {(row["model"], *row["layers"]) for row in sweep(layers="2-3,-1")["grid"]}
    assert cells == {("deep", 2), ("deep", 3), ("deep", 4), ("shallow", 2)}
    assert has_note(sweep(layers=4), "Leaving out shallow")
    with pytest.raises(UsageError, match="no layer 5"):
        sweep(layers=5)


def test_saved_ensemble_gives_the_same_probabilities_through_every_interface(
    extract_tone_corpus, store, tiny_model, tiny_xlsr_model, tmp_path, monkeypatch
):
    select_model = NestedSearch.select_model

    def select_ensemble(search, fold, candidates, default_candidates=()):
        if len(default_candidates) > 1:
            return search.build_ensemble(fold, candidates, default_candidates)
        return select_model(search, fold, candidates, default_candidates)

    monkeypatch.setattr(NestedSearch, "select_model", select_ensemble)
    extract_tone_corpus(model=[tiny_model, tiny_xlsr_model])
    result = embedstore.train(store, target="kind", folds=3, repeats=1)
    assert [member["model"] for member in result["model"]["members"]] == ["tiny", "tiny-xlsr"]

    audio_path = write_audio(tmp_path / "new.wav", make_voice("high", 9))
    predicted = embedstore.predict(result["run"], audio_path, encoder=[tiny_xlsr_model])
    (prediction,) = predicted["predictions"]
    assert prediction["prediction"] == "high"

    run_name = Path(result["run"]).name
    wav_bytes = audio_path.read_bytes()
    expected = pytest.approx(prediction["probabilities"], abs=1e-4)
    for options in ({"model": "tiny"}, {"run": [run_name]}):
        with serve_store(store, **options) as client:
            uploaded = client.post(f"/predict?run={run_name}", content=wav_bytes).json()
            streamed, _ = stream_audio(
                client, f"run={run_name}", wav_bytes[WAV_HEADER_BYTES:], 10**6
            )
        assert uploaded["probabilities"] == expected
        assert streamed["probabilities"] == expected
