"""Clients that send or read too slowly, or not at all."""

import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest

from helpers.polling import wait_until
from helpers.service import open_stream

REQUEST_HEADER = b"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"


@contextmanager
def start_slow_upload(client):
    """Yield a connection on which a thread sends an upload at 50 bytes a second."""
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(REQUEST_HEADER)

        def send_until_closed():
            with suppress(OSError):
                while True:
                    connection.sendall(b"\0")
                    time.sleep(0.02)

        threading.Thread(target=send_until_closed, daemon=True).start()
        wait_until(lambda: client.engine.used_slot_counts["uploads"])
        yield connection


def test_a_slow_upload_times_out(client):
    client.engine.limits = replace(client.engine.limits, upload_timeout_seconds=0.5)
    with start_slow_upload(client) as connection:
        connection.settimeout(30)
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_slow_upload_does_not_block_shutdown(client):
    client.engine.limits = replace(
        client.engine.limits, shutdown_grace_seconds=0.2, upload_timeout_seconds=600
    )
    with start_slow_upload(client):
        client.server.should_exit = True
        wait_until(lambda: not client.engine.used_slot_counts["uploads"])


def set_limits(client, **limits):
    client.engine.limits = replace(client.engine.limits, **limits)


def open_connection(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)


def count_connections(client):
    return len(client.server.server_state.connections)


@pytest.mark.parametrize(
    "prefix",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: ",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /",
        REQUEST_HEADER.replace(b"localhost", b"rejected.example"),
    ],
    ids=["silent", "headers", "second request", "body of a rejected request"],
)
def test_a_connection_without_a_complete_request_times_out(client, prefix):
    set_limits(client, header_timeout_seconds=0.2)
    with open_connection(client) as connection:
        connection.sendall(prefix)
        wait_until(lambda: count_connections(client))

        def is_closed_despite_sending():
            with suppress(OSError):
                connection.sendall(b"a" if prefix else b"")
            return not count_connections(client)

        wait_until(is_closed_despite_sending, timeout=4)  # less than the keep-alive timeout


def test_a_client_that_reads_no_response_times_out(client):
    set_limits(client, response_timeout_seconds=0.2, header_timeout_seconds=600)
    with open_connection(client) as connection:
        connection.sendall(b"GET /page.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2000)
        wait_until(lambda: count_connections(client))
        wait_until(lambda: not count_connections(client))


def test_idle_connections_displace_each_other_and_no_request(client):
    set_limits(client, max_connections=8, header_timeout_seconds=600)
    with ExitStack() as stack:
        stack.enter_context(start_slow_upload(client))
        for _ in range(40):
            stack.enter_context(open_connection(client))
        assert client.get("/health").status_code == 200
        wait_until(lambda: count_connections(client) <= 8)
        assert client.engine.used_slot_counts["uploads"] == 1


def test_a_silent_stream_releases_its_slot(client):
    set_limits(client, stream_idle_timeout_seconds=0.2)
    with open_stream(client) as websocket:
        assert "sent no audio" in json.loads(websocket.recv(30))["error"]
        assert not client.engine.used_slot_counts["streams"]


@pytest.mark.slow
def test_a_stream_that_keeps_sending_outlasts_the_idle_timeout(client):
    set_limits(client, stream_idle_timeout_seconds=1)
    with open_stream(client) as websocket:
        for _ in range(15):
            websocket.send(bytes(2))
            time.sleep(0.1)
        websocket.send("end")
        assert json.loads(list(websocket)[-1]) == {"done": True}
