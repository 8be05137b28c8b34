"""A real server on a free loopback port, in a thread of the test process."""

import json
import re
import threading
from contextlib import contextmanager

import httpx
from websockets.sync.client import connect

from embedstore.heads.serve import StoreRunRepository
from embedstore.service.launch import ServeOptions, open_service_app
from embedstore.service.server import create_server, open_listening_socket
from helpers.polling import wait_until

TOKEN = "a-long-test-token"
WAV_HEADER_BYTES = 44  # of the files from `encode_wav`; the rest is PCM


@contextmanager
def serve_store(store, **options):
    """Serve `store`, and yield an HTTP client with `engine`, `server` and `url` attributes.

    The server requires a token only if `options` has one.
    """
    serve_options = ServeOptions(device="cpu", no_token="token" not in options, **options)
    with (
        open_service_app(store, serve_options, StoreRunRepository) as app,
        open_listening_socket("127.0.0.1", 0) as listener,
    ):
        server = create_server(app)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
                client.engine = app.state.engine
                client.server = server
                client.url = url
                yield client
        finally:
            server.should_exit = True
            thread.join()


def open_stream(client, query=""):
    """Connect to the `/stream` WebSocket of the server of `client`."""
    url = f"ws{client.url.removeprefix('http')}/stream?{query}"
    return connect(url, proxy=None, max_queue=None)


def stream_audio(client, query, pcm_bytes, chunk_size=3333):
    """Send `pcm_bytes` to the `/stream` WebSocket, and return the decoded JSON messages."""
    with open_stream(client, query) as websocket:
        for offset in range(0, len(pcm_bytes), chunk_size):
            websocket.send(pcm_bytes[offset : offset + chunk_size])
        websocket.send("end")
        return [json.loads(message) for message in websocket]


class EncoderBlocker:
    """Blocks the server's encoder until `released` is set, and records each batch's size."""

    def __init__(self, client):
        encoder = client.engine.served_model.encoder
        original_encode = encoder.encode_waveforms
        self.released = threading.Event()
        self.batch_sizes = []
        self.queue = client.engine.batcher._queue
        self.worker_count = encoder.device.worker_count

        def wait_and_encode(waveforms, **options):
            self.batch_sizes.append(len(waveforms))
            assert self.released.wait(30)
            return original_encode(waveforms, **options)

        encoder.encode_waveforms = wait_and_encode

    def wait_for_chunks(self, count):
        """Wait until `count` chunks in total are queued or have reached the encoder."""
        wait_until(lambda: sum(self.batch_sizes) + len(self.queue) == count)


def read_metric(client, name):
    """Return the value of the Prometheus metric `embedstore_NAME`."""
    return float(re.search(rf"^embedstore_{name} (\S+)", client.get("/metrics").text, re.M)[1])
