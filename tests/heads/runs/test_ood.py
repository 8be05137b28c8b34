"""Warnings about audio outside the training distribution."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.audio import make_noise, make_voice, write_audio
from helpers.files import write_file
from helpers.media import encode_audio_file
from helpers.results import has_note
from helpers.service import serve_store

TRAIN_OPTIONS = {"target": "y", "heads": "ridge", "folds": 3, "repeats": 1}


def test_a_clip_without_pauses_is_not_flagged_for_background_noise(corpus, extract, store):
    lines = ["path,speaker,y,start,end"]
    for index in range(6):
        waveform = np.concatenate([make_noise(3, index, 0.001), make_voice("low", index)])
        write_file(corpus / f"{index}.wav", waveform)
        lines.append(f"{index}.wav,{index},{index % 2},3,4")
    extract(write_file(corpus / "m.csv", "\n".join(lines)))
    run = embedstore.train(store, layers=0, **TRAIN_OPTIONS)["run"]
    clip = write_audio(corpus / "clip.wav", make_voice("low", 2))
    (prediction,) = embedstore.predict(run, clip, single_speaker=True)["predictions"]
    assert "background noise" not in prediction["unfamiliar"]


def test_audio_unlike_the_training_audio_is_flagged(extract_tone_corpus, store, tmp_path):
    extract_tone_corpus()
    speakers = [f"s{index}" for index in range(6)]
    embedstore.label(store, pd.DataFrame({"speaker": speakers, "y": [0, 1] * 3}))
    run = embedstore.train(store, where="kind == low", layers=1, **TRAIN_OPTIONS)["run"]
    similar_clip = write_file(tmp_path / "similar.wav", make_voice("low", 2) * 0.98)
    noisy_clip = write_file(
        tmp_path / "noisy.wav", make_voice("low", 7) / 2 + make_noise(1, 3, 0.15)
    )
    other_voice = np.concatenate([make_voice("high", 1, 0.25), make_noise(1, 1, 0.001)])
    other_clip = write_file(tmp_path / "other.wav", other_voice)
    result = embedstore.predict(run, [similar_clip, noisy_clip, other_clip])
    similar, noisy, other = result["predictions"]
    assert similar["unfamiliar"] == []
    assert "background noise" in noisy["unfamiliar"]
    assert "vectors" in other["unfamiliar"]
    assert has_note(result, "'noisy.wav' is far outside")
    with serve_store(store) as client:
        response = client.post(f"/predict?run={Path(run).name}", content=noisy_clip.read_bytes())
    assert response.json()["unfamiliar"] == noisy["unfamiliar"]
    assert "far outside" in response.json()["warning"]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "sample_rate"), [("ogg", 16_000), ("wav", 8_000)])
def test_served_audio_of_training_turns_is_not_flagged(corpus, extract, store, suffix, sample_rate):
    lines = ["path,speaker,y,start,end"]
    for index in range(6):
        turn = make_voice("low", index) / 8
        waveform = np.concatenate([make_noise(0.5, index, 0.0003), turn])
        encode_audio_file(corpus / f"{index}.{suffix}", waveform, sample_rate)
        seconds = len(waveform) / sample_rate
        lines.append(f"{index}.{suffix},{index},{index % 2},{seconds / 3},{seconds}")
    extract(write_file(corpus / "m.csv", "\n".join(lines)))
    run = embedstore.train(store, layers=0, **TRAIN_OPTIONS)["run"]
    parameters = {"run": Path(run).name, "single_speaker": True}
    with serve_store(store, audio=True) as client:
        for segment_id in embedstore.open(store).segments["id"]:
            content = client.get("/audio", params={"id": segment_id}).content
            response = client.post("/predict", params=parameters, content=content)
            assert response.json()["unfamiliar"] == []
