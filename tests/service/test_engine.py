"""Batching, admission control and cancellation of concurrent requests."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from helpers.audio import encode_wav, make_noise
from helpers.models import compute_reference_states, compute_relative_error
from helpers.polling import wait_until
from helpers.service import EncoderBlocker, serve_store


def test_a_full_queue_rejects_requests_and_is_drained_in_batches_at_shutdown(service_store):
    clips = [encode_wav(make_noise(0.5, seed)) for seed in range(12)]
    with serve_store(service_store, queue_seconds=12) as client, ThreadPoolExecutor(12) as pool:
        expected = [client.post("/embed", content=clip).json()["embeddings"] for clip in clips]
        blocker = EncoderBlocker(client)
        futures = []
        for clip in clips:
            futures.append(pool.submit(client.post, "/embed", content=clip))
            blocker.wait_for_chunks(len(futures))
        response = client.post("/embed", content=clips[0])
        assert response.status_code == 429
        assert response.headers["Retry-After"] == "1"
        assert client.get("/features?id=corpus/s0/low.wav").status_code == 200
        client.server.should_exit = True
        wait_until(lambda: not client.server.servers[0].is_serving())
        blocker.released.set()
        embeddings = [future.result().json()["embeddings"] for future in futures]
    assert compute_relative_error(embeddings, np.array(expected)) < 1e-5
    assert len(blocker.batch_sizes) <= 2 * blocker.worker_count + 1


def test_the_request_of_a_disconnected_client_is_not_encoded(client):
    blocker = EncoderBlocker(client)
    clip = encode_wav(make_noise(0.5))
    header = b"POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(clip)
    with ThreadPoolExecutor(blocker.worker_count) as pool:
        for busy_count in range(1, blocker.worker_count + 1):
            pool.submit(client.post, "/embed", content=clip)
            wait_until(lambda count=busy_count: len(blocker.batch_sizes) == count)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(header + clip)
            wait_until(lambda: blocker.queue)
        wait_until(lambda: blocker.queue[0].future.cancelled())
        blocker.released.set()
    assert client.post("/embed", content=clip).status_code == 200
    assert sum(blocker.batch_sizes) == blocker.worker_count + 1


def test_the_encoder_stops_at_the_deepest_requested_layer(client, tiny_model):
    waveform = make_noise(0.5, 77)
    clip = encode_wav(waveform)
    reference_states = compute_reference_states(tiny_model, waveform)
    blocker = EncoderBlocker(client)
    last_block_calls = []
    last_block = client.engine.served_model.encoder.network.blocks[1]
    hook = last_block.register_forward_hook(lambda *_: last_block_calls.append(1))

    def embed_layer(layer):
        return client.post("/embed", params={"layers": layer}, content=clip).json()

    layers = [0, 2, 1] * (2 * blocker.worker_count)
    with hook, ThreadPoolExecutor(len(layers)) as pool:
        results = pool.map(embed_layer, layers)
        blocker.wait_for_chunks(len(layers))
        blocker.released.set()
        for layer, result in zip(layers, results, strict=True):
            expected = reference_states[layer].mean(0)
            assert compute_relative_error(result["embeddings"][0][0], expected) < 1e-4
        assert last_block_calls
        last_block_calls.clear()
        assert embed_layer(1)["layers"] == [1]
        assert client.post("/similar", content=clip).json()["neighbours"]
        assert not last_block_calls
