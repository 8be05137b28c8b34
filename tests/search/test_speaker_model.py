"""Search prefers a speaker model's feature set, in every interface."""

import logging

import pytest

import embedstore
from helpers.audio import encode_wav, make_voice, write_audio
from helpers.service import serve_store

PATTERN = "{speaker}/*"
HINT = "A speaker model makes far fewer errors"


def list_scores(result):
    return [neighbour["score"] for neighbour in result["neighbours"]]


@pytest.fixture
def voices(corpus, extract):
    for speaker in range(3):
        for kind in ("low", "high"):
            write_audio(corpus / f"s{speaker}/{kind}.wav", make_voice(kind, speaker, 0.4))
    extract(corpus, pattern=PATTERN)
    return corpus


def test_store_without_a_speaker_model_says_how_to_add_one(voices, store, caplog):
    with caplog.at_level(logging.INFO, "embedstore"):
        embedstore.similar(store, speaker="s0")
    assert f"{HINT}: repeat" in caplog.text
    assert "campplus" in caplog.text


@pytest.mark.slow
def test_speaker_model_is_the_default_while_it_covers_the_store(
    voices, extract, store, campplus_checkpoint, tmp_path
):
    encoder_scores = list_scores(embedstore.similar(store, speaker="s0"))
    extract(voices, pattern=PATTERN, model=campplus_checkpoint)
    expected = list_scores(embedstore.similar(store, speaker="s0", model=campplus_checkpoint.stem))
    assert expected != pytest.approx(encoder_scores, abs=1e-3)
    assert list_scores(embedstore.similar(store, speaker="s0")) == expected

    query = make_voice("low", 7, 0.4)
    audio_result = embedstore.similar(store, audio=write_audio(tmp_path / "query.wav", query))
    with serve_store(store) as client:
        by_speaker = client.get("/similar?speaker=s0").json()
        by_audio = client.post("/similar", content=encode_wav(query)).json()
        by_layer = client.post("/similar?layer=2", content=encode_wav(query))
    assert list_scores(by_speaker) == pytest.approx(expected, abs=1e-4)
    assert list_scores(by_audio) == pytest.approx(list_scores(audio_result), abs=1e-2)
    assert by_layer.status_code == 200

    write_audio(voices / "s3/low.wav", query)
    extract(voices, pattern=PATTERN)
    assert len(embedstore.similar(store, speaker="s0")["neighbours"]) == 3
