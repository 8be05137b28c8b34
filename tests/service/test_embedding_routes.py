"""The routes that return vectors, neighbours and predictions."""

import io
from pathlib import Path

import numpy as np
import pytest

import embedstore
from helpers.audio import encode_wav, make_noise, make_voice, write_audio
from helpers.files import write_file
from helpers.models import compute_relative_error
from helpers.service import read_metric, serve_store


def test_uploaded_embeddings_equal_extracted_ones(client, extract, tmp_path):
    waveform = np.concatenate([make_noise(2.5), np.zeros(20_000, "f4")])
    path = write_file(tmp_path / "new/a.wav", waveform)
    for index, options in enumerate([{}, {"window": 1.2, "hop": 0.5}]):
        extract(path, store_path=tmp_path / str(index), context=1, **options)
        reference = embedstore.open(tmp_path / str(index))
        query = options | {"layers": "0,-1", "pooling": "mean+std"}
        result = client.post("/embed", params=query, files={"file": path.read_bytes()}).json()
        starts = [segment["start"] for segment in result["segments"]]
        assert starts == reference.segments["start"].tolist()
        expected = reference.features().pooled(2, "mean+std")
        assert compute_relative_error(np.array(result["embeddings"])[:, 1], expected) < 1e-5
    assert [segment["start"] for segment in result["skipped"]] == [2.5]
    response = client.post("/embed?window=1.2&hop=0.5&format=npy", content=path.read_bytes())
    assert "silent" in response.text


def test_stored_audio_is_not_encoded_again(client, corpus):
    client.post("/embed", content=encode_wav(make_noise(0.5))).raise_for_status()
    encoded_seconds = read_metric(client, "encoded_audio_seconds_total")
    assert encoded_seconds > 0
    response = client.post("/embed?format=npy", content=(corpus / "s0/low.wav").read_bytes())
    stored = client.get("/features", params={"id": "corpus/s0/low.wav"}).json()["embeddings"]
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), np.float32(stored))
    assert read_metric(client, "encoded_audio_seconds_total") == encoded_seconds
    assert read_metric(client, "reused_segments_total") == 1
    response = client.get("/frames", params={"id": "corpus/s0/low.wav", "layer": 1})
    assert np.load(io.BytesIO(response.content)).shape == (49, 32)


@pytest.mark.slow
def test_new_segments_and_runs_appear_without_a_restart(client, store, corpus, extract, tmp_path):
    assert client.get("/similar?speaker=s9").status_code == 404
    write_audio(corpus / "s9/low.wav", make_voice("low", 9))
    extract(corpus, pattern="{speaker}/{kind}.wav", context=1)
    assert client.get("/similar?speaker=s9").json() == embedstore.similar(store, speaker="s9")
    assert client.get("/segments", params={"where": "kind == low", "limit": 2}).json()["total"] == 7

    run = embedstore.train(store, target="kind", heads="ridge", folds=3)["run"]
    ((run_record,),) = client.get("/runs").json().values()
    clip = write_audio(tmp_path / "new.wav", make_voice("high", 30))
    response = client.post(
        "/predict", params={"run": run_record["name"]}, content=clip.read_bytes()
    )
    (expected,) = embedstore.predict(run, clip)["predictions"]
    assert response.json()["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)

    neighbours = client.post("/similar", content=clip.read_bytes()).json()["neighbours"]
    expected_neighbours = embedstore.similar(store, audio=clip)["neighbours"]
    assert neighbours[0]["speaker"] == expected_neighbours[0]["speaker"]
    for route in ("/store", "/runs", "/segments", "/map", "/frames?id=corpus/s9/low.wav&layer=1"):
        assert str(tmp_path) not in client.get(route).text


@pytest.mark.slow
def test_a_finetuned_run_predicts_only_if_it_is_named_at_startup(client, store, tmp_path):
    options = {"target": "kind", "schedule": "full:1", "folds": "1:1:1", "rate": 1e-3}
    run = embedstore.finetune(store, **options)["run"]
    clip = write_audio(tmp_path / "new.wav", make_voice("high", 30))
    request = {"params": {"run": Path(run).name}, "content": clip.read_bytes()}
    assert "embedstore serve --run" in client.post("/predict", **request).json()["error"]
    with serve_store(store, run=[run]) as run_client:
        result = run_client.post("/predict", **request).json()
    expected = embedstore.predict(run, clip)["predictions"][0]["probabilities"]
    assert result["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("route", "content", "status", "message"),
    [
        ("/embed", b"", 422, "empty"),
        ("/embed", b"#EXTM3U\nother.wav", 422, "not audio"),
        ("/embed", encode_wav(make_noise(1))[:9000], 422, "truncated"),
        ("/embed", encode_wav(make_noise(0.01)), 422, "too short"),
        ("/embed", encode_wav(make_noise(4)), 413, "longer than 3.0 s"),
        ("/embed", bytes(300_000), 413, "200 kB"),
        ("/embed", [bytes(150_000)] * 2, 413, "200 kB"),
        ("/embed?window=1&hop=0.02", encode_wav(make_noise(2)), 413, "longer hop"),
        ("/embed?window=nan", b"", 422, "in seconds"),
        ("/embed?layer=1", b"", 422, "Unknown parameter 'layer'"),
        ("/embed?layers=3", b"", 422, "0 to 2"),
        ("/embed?format=pickle", b"", 422, "format"),
        ("/predict?run=../../x", b"", 404, "no finished run"),
        ("/similar?k=0", encode_wav(make_noise(1)), 422, "must be from 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_gets_its_cause(service_store, route, content, status, message):
    with serve_store(service_store, max_seconds=3, max_upload_mb=0.2) as client:
        response = client.post(route, content=content)
        assert response.status_code == status
        assert message in response.json()["error"]
        assert read_metric(client, "accepted_audio_seconds") == 0


def test_openapi_operation_ids_are_stable(client):
    """Generated clients take their method names from these."""
    paths = client.get("/openapi.json").json()["paths"]
    operation_ids = {
        operation["operationId"]
        for operations in paths.values()
        for operation in operations.values()
    }
    assert operation_ids == {
        "add_segments_post",
        "audio_audio_get",
        "embed_embed_post",
        "errors_runs__name__errors_get",
        "features_features_get",
        "frames_frames_get",
        "guide_similar_guide_get",
        "health_health_get",
        "metrics_metrics_get",
        "predict_predict_post",
        "predictions_runs__name__predictions_get",
        "report_runs__name__report_get",
        "runs_runs_get",
        "segments_segments_get",
        "similar_similar_get",
        "similar_to_audio_similar_post",
        "speaker_map_map_get",
        "speakers_speakers_get",
        "store_store_get",
    }
