"""Starting and stopping `serve`."""

import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest

import embedstore
from embedstore.service import launch
from helpers.audio import encode_wav, make_noise
from helpers.cli import CLI_COMMAND
from helpers.service import TOKEN

EXIT_TIMEOUT_SECONDS = 120
FAILING_SERVE_SCRIPT = """
import sys
import embedstore
from embedstore.service import launch

launch.create_server = None
embedstore.serve(sys.argv[1], port=0, device="cpu")
"""


@pytest.fixture(autouse=True)
def _remove_token_variable(monkeypatch):
    monkeypatch.delenv("EMBEDSTORE_TOKEN", raising=False)


@contextmanager
def start_process(*command):
    """Yield a subprocess with piped output, and kill it on exit if it is still running."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_command_logs_no_label_and_stops_cleanly(service_store):
    arguments = ["serve", service_store, "--port", "0", "--writable", "--json"]
    with start_process(*CLI_COMMAND, *arguments) as process:
        first_line = process.stderr.readline()
        assert "Serving" in first_line
        url = re.search(r"http://127.0.0.1:\d+", first_line)[0]
        token = re.search(r"/\?token=(\w{32,}) ", first_line)[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
            assert client.get("/speakers").status_code == 401
            client.headers["Authorization"] = f"Bearer {token}"
            clip = encode_wav(make_noise(1))
            response = client.post("/segments?speaker=secret&label=a=secret", content=clip)
            assert response.status_code == 201
            assert "secret" not in client.get("/metrics").text
        process.send_signal(signal.SIGTERM)
        stdout, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert process.returncode == 0
    assert json.loads(stdout) == {"url": url}
    assert stderr == ""


@pytest.mark.parametrize("configured_token", [None, TOKEN])
def test_only_a_generated_token_is_printed_and_none_is_logged(
    service_store, monkeypatch, capsys, caplog, configured_token
):
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    with caplog.at_level("DEBUG", "embedstore"):
        embedstore.serve(service_store, port=0, device="cpu", token=configured_token)
    assert ("token=" in capsys.readouterr().err) == (configured_token is None)
    assert "token=" not in caplog.text


def test_the_process_exits_if_startup_fails_after_the_encoder_threads_start(service_store):
    with start_process(sys.executable, "-c", FAILING_SERVE_SCRIPT, service_store) as process:
        _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    assert process.returncode == 1
    assert "'NoneType' object is not callable" in stderr


@pytest.mark.parametrize("failing_step", ["ServiceEngine", "create_app", "create_server"])
def test_a_failure_in_any_startup_step_stops_the_encoder_threads(
    service_store, monkeypatch, request, failing_step
):
    batcher_class = launch.DynamicBatcher
    encoder_threads = set()

    def create_batcher(*arguments):
        earlier_threads = set(threading.enumerate())
        batcher = batcher_class(*arguments)
        encoder_threads.update(set(threading.enumerate()) - earlier_threads)
        request.addfinalizer(batcher.close)  # so that a leak fails this test, and does not hang
        return batcher

    def raise_error(*_arguments, **_options):
        raise RuntimeError("injected")

    monkeypatch.setattr(launch, "DynamicBatcher", create_batcher)
    monkeypatch.setattr(launch, failing_step, raise_error)
    with pytest.raises(RuntimeError, match="injected"):
        embedstore.serve(service_store, port=0, device="cpu")
    assert encoder_threads
    assert [thread for thread in encoder_threads if thread.is_alive()] == []


@pytest.mark.parametrize("name", ["max_seconds", "max_upload_mb", "queue_seconds"])
def test_an_invalid_limit_is_named(service_store, name):
    with pytest.raises(embedstore.UsageError, match=f"`{name}` must be above 0"):
        embedstore.serve(service_store, port=0, device="cpu", **{name: 0})
