"""The `/stream` WebSocket."""

import json
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosedError

import embedstore
from helpers.audio import encode_wav, make_noise, make_voice
from helpers.files import write_file
from helpers.models import compute_relative_error
from helpers.polling import wait_until
from helpers.service import WAV_HEADER_BYTES, open_stream, serve_store, stream_audio


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2)])
def test_streamed_embeddings_equal_extracted_ones(corpus, extract, store, rate, channels):
    wav_bytes = encode_wav(make_noise(3.7 * channels * rate / 16_000).reshape(-1, channels), rate)
    extract(write_file(corpus / "a.wav", wav_bytes), window=1.5, hop=1.4, context=1)
    reference = embedstore.open(store)
    assert reference.segments["start"].tolist() == [0, 1.4, 2.8]
    query = f"window=1.5&hop=1.4&rate={rate}&channels={channels}"
    with serve_store(store) as client:
        for chunk_size in (333, 10**6):
            *messages, last = stream_audio(client, query, wav_bytes[WAV_HEADER_BYTES:], chunk_size)
            assert last == {"done": True}
            assert [message["start"] for message in messages] == [0, 1.4, 2.8]
            vectors = [message["embedding"][2] for message in messages]
            assert compute_relative_error(vectors, reference.features().pooled(2)) < 1e-5


def test_each_window_is_predicted_on_arrival_and_errors_are_sent(extract_tone_corpus, store):
    extract_tone_corpus(window=0.5)
    run_name = Path(embedstore.train(store, target="kind", heads="ridge", folds=3)["run"]).name
    with serve_store(store) as client:
        with open_stream(client, f"run={run_name}") as websocket:
            for waveform, key, expected in [
                (make_voice("low", 9, 0.5), "prediction", "low"),
                (make_noise(0.5) * 0, "skipped", "silent: all its samples are zero"),
                (make_voice("high", 9, 0.5), "prediction", "high"),
            ]:
                websocket.send(encode_wav(waveform)[WAV_HEADER_BYTES:])
                assert json.loads(websocket.recv(30))[key] == expected
        wait_until(lambda: not client.engine.used_slot_counts["streams"])
        for query, message in [
            (f"run={run_name}&window=2", "windows of 0.5 s"),
            ("encoding=mp3", "PCM is"),
            ("layers=9", "0 to 2"),
        ]:
            with open_stream(client, query) as websocket:
                assert message in json.loads(websocket.recv(30))["error"]
        with pytest.raises(ConnectionClosedError, match="within a sample"):
            stream_audio(client, "", b"\1\2\3")
