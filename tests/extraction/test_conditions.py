"""Recording conditions of live segments."""

import channels

from embedstore.audio.conditions import LEVEL_COLUMN
from helpers.audio import encode_wav, make_noise
from helpers.cli import extract_from_stdin
from helpers.conditions import read_stored_conditions
from helpers.service import serve_store


def test_conditions_are_stored_for_uploads_and_streams(extract_tone_corpus, store):
    extract_tone_corpus()
    with serve_store(store, writable=True) as client:
        client.post("/segments?speaker=up", content=encode_wav(make_noise(1, 7))).raise_for_status()
    extract_from_stdin(store, make_noise(2, 8), "--window", 1)
    assert read_stored_conditions(store)[LEVEL_COLUMN].notna().tolist() == [True] * 15


def test_conditions_are_null_for_a_speech_only_stream(store, tiny_model, real_data_directory):
    waveform = channels.read_waveform(next((real_data_directory / "speech/emodb/audio").iterdir()))
    assert extract_from_stdin(store, waveform, "--speech", "--model", tiny_model).exit_code == 0
    conditions = read_stored_conditions(store)
    assert len(conditions) > 0
    assert conditions.isna().all(axis=None)
