"""The routes for browsing a store, and the examples at /docs."""

import html
import io
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import channels
import numpy as np
import pytest

import embedstore
from helpers.audio import make_voice, write_audio
from helpers.service import TOKEN, serve_store


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_every_route_has_an_example_that_runs(extract_tone_corpus, store, tmp_path):
    extract_tone_corpus(frames=1)
    run = embedstore.train(store, target="kind", heads="ridge", layers=1, folds=3, repeats=1)["run"]
    write_audio(tmp_path / "clip.wav", make_voice("low", 9, 2))
    with serve_store(store, writable=True, audio=True, token=TOKEN) as client:
        page = client.get("/docs").text
        paths = client.get("/openapi.json").json()["paths"]
        operations = [operation for methods in paths.values() for operation in methods.values()]
        *commands, script = map(html.unescape, re.findall(r"<pre[^>]*>(.*?)</pre>", page, re.S))
        # test_interview_prediction.py runs the example that needs real voices.
        commands = [command for command in commands if "@interviewer.wav" not in command]
        assert len(commands) == len(operations)
        for operation in operations:
            assert all(parameter["description"] for parameter in operation.get("parameters", ()))
        assert "<td></td>" not in page
        assert "<td></table>" not in page
        environment = os.environ | {
            "URL": client.url,
            "TOKEN": TOKEN,
            "SPEAKER": "s1",
            "ID": embedstore.open(store).segments["id"][0],
            "RUN": Path(run).name,
            "no_proxy": "*",
        }
        run_example = partial(
            subprocess.run, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for command in commands:
            process = run_example(f"{command} --fail-with-body", shell=True)
            assert process.returncode == 0, (command, process.stdout)
        lines = run_example([sys.executable, "-c", script]).stdout.splitlines()
    assert ['"start"' in line for line in lines] == [True, True, False]


def test_audio_is_served_only_if_enabled_by_id_and_to_authorised_clients(
    extract_tone_corpus, store, corpus
):
    extract_tone_corpus()
    stored_id = embedstore.open(store).segments["id"][0]
    with serve_store(store) as client:
        response = client.get("/audio", params={"id": stored_id})
        assert response.status_code == 403
        assert "`embedstore serve --audio`" in response.json()["error"]
    with serve_store(store, audio=True, token=TOKEN) as client:

        def get_audio(segment_id=stored_id, headers=None):
            return client.get("/audio", params={"id": segment_id}, headers=headers)

        assert get_audio().status_code == 401
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        waveform = channels.read_waveform(io.BytesIO(get_audio().content))
        assert np.corrcoef(waveform, embedstore.open(store).audio(stored_id))[0, 1] > 0.9999
        assert get_audio(headers={"Origin": "http://other.example"}).status_code == 403
        assert get_audio(headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert get_audio(str(corpus / "s0/low.wav")).status_code == 404
        shutil.rmtree(corpus)
        assert get_audio().status_code == 409
        assert str(corpus) not in get_audio().text


def test_speakers_and_segments_are_filtered(client):
    result = client.get("/speakers", params={"find": "S3", "where": "kind == low"}).json()
    assert result == {"total": 1, "speakers": [{"speaker": "s3", "segments": 1}]}
    assert client.get("/speakers", params={"find": ".*"}).json()["total"] == 0
    assert client.get("/segments", params={"speaker": "s3"}).json()["total"] == 2


def test_the_score_distribution_has_every_percentile(client):
    for percentiles in client.get("/similar/guide").json()["clip"].values():
        assert len(percentiles) == 101
        assert percentiles == sorted(percentiles)


def test_no_response_contains_a_server_path(service_store, tmp_path):
    result = embedstore.sweep(service_store, target="kind", heads="ridge", folds=3, by="path")
    report_path = Path(result["report"])
    # The first release wrote this sentence.
    report_path.write_text(report_path.read_text() + f"<p>Resuming {result['run']}.</p>")
    with serve_store(service_store) as client:
        report = client.get(f"/runs/{report_path.parent.name}/report").text
        assert "s0/low.wav" in report
        assert str(tmp_path) not in report
        for route in ("/segments?", "/similar?speaker=s0&"):
            assert str(tmp_path) not in client.get(f"{route}where=path==x").text
