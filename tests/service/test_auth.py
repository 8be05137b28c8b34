"""The checks of a request's host, origin and token."""

import json
import socket
from functools import partial

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from helpers.audio import encode_wav, make_noise
from helpers.cli import run_cli
from helpers.service import TOKEN, open_stream, serve_store


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_cross_site_requests_are_rejected(client, headers):
    assert client.get("/store", headers=headers).status_code == 403
    response = client.post("/embed", headers=headers, content=encode_wav(make_noise(1)))
    assert response.status_code == 403
    host = headers.get("Host", client.url.removeprefix("http://"))
    other_headers = {name: value for name, value in headers.items() if name != "Host"}
    with (
        socket.create_connection(("127.0.0.1", client.base_url.port)) as connection,
        pytest.raises(InvalidStatus, match="403"),
        connect(f"ws://{host}/stream", sock=connection, additional_headers=other_headers),
    ):
        pass
    assert client.get("/store", headers={"Origin": client.url}).status_code == 200


def test_a_missing_or_short_token_is_rejected_at_startup(service_store, monkeypatch):
    monkeypatch.delenv("EMBEDSTORE_TOKEN", raising=False)
    serve_without_token = partial(run_cli, "serve", service_store, "--no-token")
    assert "needs a token" in serve_without_token("--host", "0.0.0.0").stderr
    assert "needs a token" in serve_without_token("--allow-host", "lab.example").stderr
    assert "either" in serve_without_token("--token", TOKEN).stderr
    assert "at least 16" in run_cli("serve", service_store, "--token", "short").stderr


def test_every_route_with_store_data_requires_the_token(service_store):
    with serve_store(service_store, token=TOKEN, allow_host=["lab.example"]) as client:
        paths = client.get("/openapi.json").json()["paths"]
        assert "POST /embed" in client.get("/docs").text
        for path, operations in paths.items():
            for method in operations:
                response = client.request(method, path, headers={"Authorization": "Bearer wrong"})
                assert response.status_code == (200 if path == "/health" else 401), path
        with pytest.raises(InvalidStatus), open_stream(client):
            pass
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert client.get("/store", headers={"Host": "lab.example"}).status_code == 200
        assert client.get("/store", headers={"Host": "x.example"}).status_code == 403


def test_the_token_can_be_a_query_parameter(service_store):
    with serve_store(service_store, token=TOKEN) as client:
        assert client.get("/store?token=wr%F6ng").status_code == 401
        response = client.get("/segments", params={"token": TOKEN, "where": "kind != 'é +'"})
        assert "é +" in response.json()["error"]  # the other parameters arrive unchanged
        with open_stream(client, f"token={TOKEN}") as websocket:
            websocket.send("end")
            assert json.loads(websocket.recv()) == {"done": True}
