"""Adding uploads to the store with `POST /segments`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import embedstore
from helpers.audio import encode_wav, make_noise, make_stereo_interview, write_audio
from helpers.cli import extract_from_stdin
from helpers.files import write_file
from helpers.models import compute_reference_states, compute_relative_error
from helpers.service import EncoderBlocker, serve_store


def test_a_writable_server_adds_labelled_audio(client, store):
    clip = encode_wav(make_noise(1.5))
    query = {"speaker": "007", "label": ["Kind=low", "note=<b>=1"]}
    response = client.post("/segments", params=query, content=clip)
    assert response.status_code == 403
    assert "`embedstore serve --writable`" in response.json()["error"]
    with serve_store(store, writable=True) as writer:
        first = writer.post("/segments", params=query, content=clip)
        second = writer.post("/segments", params=query, content=clip)
        assert first.status_code == 201
        assert first.json()["new_speaker"] is True
        assert second.json()["new_speaker"] is False
        reader = embedstore.open(store)
        assert len(reader.segments) == 13
        segment = reader.segments.iloc[-1]
        assert segment["speaker"] == "007"
        assert segment["kind"] == "low"
        assert segment["note"] == "<b>=1"
        assert reader.features().frames(first.json()["ids"][0], 1).shape == (74, 32)
        assert "differ only in case" in writer.post("/segments?speaker=S0", content=clip).text
        assert "another speaker" in writer.post("/segments?speaker=s0", content=clip).text
        assert "NAME=VALUE" in writer.post("/segments?speaker=a&label=x", content=clip).text
        assert "twice" in writer.post("/segments?speaker=a&label=x=1&label=x=2", content=clip).text
        assert embedstore.verify(store)["ok"]
        embedstore.forget(store, speaker="007", yes=True)
        assert "forgotten" in writer.post("/segments?speaker=x", content=clip).text


def test_concurrent_uploads_of_one_clip_under_two_speakers_add_it_once(service_store, read_column):
    clip = encode_wav(make_noise(0.5, 70))
    with serve_store(service_store, writable=True) as client, ThreadPoolExecutor(2) as pool:
        blocker = EncoderBlocker(client)
        futures = {
            speaker: pool.submit(client.post, f"/segments?speaker={speaker}", content=clip)
            for speaker in ("a", "b")
        }
        blocker.wait_for_chunks(2)
        blocker.released.set()
        speakers_by_status = {
            future.result().status_code: speaker for speaker, future in futures.items()
        }
        assert client.post("/segments?speaker=c&window=0.2", content=clip).status_code == 422
    assert speakers_by_status.keys() == {201, 422}
    assert read_column("speaker")[12:] == [speakers_by_status[201]]


def test_uploads_and_pipes_fill_every_feature_set(service_store, corpus, extract, tiny_xlsr_model):
    extract(corpus, model=tiny_xlsr_model)
    waveform = make_noise(0.5, 70)
    with serve_store(service_store, writable=True, model="tiny") as client:
        assert client.post("/segments?speaker=a", content=encode_wav(waveform)).status_code == 201
        piped = extract_from_stdin(service_store, make_noise(0.5, 71), "--speaker", "b")
        assert piped.exit_code == 0
        vectors = embedstore.open(service_store).features("tiny-xlsr").pooled(2)
    assert len(vectors) == 14
    expected = compute_reference_states(tiny_xlsr_model, waveform)[2].mean(0)
    assert compute_relative_error(vectors[12], expected) < 1e-4


def test_an_upload_is_rejected_if_a_feature_set_was_added_after_startup(
    service_store, corpus, extract, tiny_xlsr_model
):
    with serve_store(service_store, writable=True) as client:
        extract(corpus, model=tiny_xlsr_model)
        response = client.post("/segments?speaker=a", content=encode_wav(make_noise(0.5)))
    assert response.status_code == 409
    assert embedstore.open(service_store).features("tiny-xlsr").covered().all()


def test_searches_and_uploads_default_to_the_stores_channel(
    stereo_manifest, corpus, extract, store, read_column
):
    extract(stereo_manifest)
    stored_path = corpus / "audio/2.wav"
    (expected,) = embedstore.similar(store, audio=stored_path, segments=True, k=1)["neighbours"]
    assert expected["score"] == pytest.approx(1, abs=1e-4)
    with serve_store(store, writable=True) as client:
        response = client.post("/similar?segments=1&k=1", content=stored_path.read_bytes())
        (neighbour,) = response.json()["neighbours"]
        assert neighbour["id"] == expected["id"]
        clip = encode_wav(make_stereo_interview("low", 30))
        assert client.post("/segments?speaker=new", content=clip).status_code == 201
        assert client.post("/segments?speaker=doc&channel=left", content=clip).status_code == 201
        assert "`channel`" in client.post("/similar", content=clip).json()["error"]
    assert read_column("channel")[-2:] == [1, 0]


def test_missing_value_codes_are_not_filtered_on_and_numeric_labels_stay_numeric(
    corpus, extract, store, read_column
):
    for index in range(3):
        write_audio(corpus / f"{index}.wav", make_noise(0.2, index))
    extract(write_file(corpus / "m.csv", "path,speaker,phq\n0.wav,a,3\n1.wav,b,12\n2.wav,c,-999"))
    clip = encode_wav(make_noise(0.2, 9))
    with serve_store(store, writable=True) as client:
        assert "--missing" in client.get("/segments?where=phq<5").json()["error"]
        for value, expected_status in (("severe", 422), ("12,5", 422), ("NA", 201)):
            query = {"speaker": "d", "label": f"phq={value}"}
            response = client.post("/segments", params=query, content=clip)
            assert response.status_code == expected_status
    assert read_column("phq") == [3, 12, -999, "-"]
    with serve_store(store, missing=-999) as client:
        assert client.get("/segments?where=phq<5").json()["total"] == 1
