"""The HTTP service on loopback, against offline encoding and a FastAPI and transformers handler."""

import http.client
import itertools
import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
from encoder import concatenate_librispeech, write_wav
from timing import (
    CLI_PATH,
    MODEL,
    SAMPLE_RATE,
    get_speech_directory,
    measure_command,
    report_figure,
    run_steps,
    time_call,
)
from transformers import AutoModel

from embedstore.encoders.runtime.device import ComputeDevice

TRANSFORMERS_SCRIPT = [sys.executable, Path(__file__).with_name("plain.py")]
_EMBED_PATH = "/embed?format=npy"
_CLIENT_COUNT = 16
# (shortest clip, longest clip and total audio in seconds, target speedup over the baseline)
_WORKLOADS = ((0.8, 1.2, 90, 1.5), (1, 5, 180, 1.2))
_OVERLOAD_SECONDS = 30


class Response(NamedTuple):
    body: bytes
    status: int
    seconds: float


@contextmanager
def run_server(*arguments):
    """Start the program `arguments`, with a free port appended, and yield a function to connect.

    That function returns `send_request(path, body=None)`, which uses one persistent connection.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    token = secrets.token_hex()
    headers = {"Content-Type": "audio/wav", "Authorization": f"Bearer {token}"}

    def open_connection():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)

        def send_request(path, body=None):
            start_time = time.perf_counter()
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            return Response(response.read(), response.status, time.perf_counter() - start_time)

        return send_request

    with subprocess.Popen(
        [*arguments, str(port)],
        env=os.environ | {"EMBEDSTORE_TOKEN": token},
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            wait_until_listening(process, open_connection)
            yield open_connection
        finally:
            process.terminate()


def wait_until_listening(process, connect):
    while process.poll() is None:
        try:
            connect()("/health")
        except ConnectionError:
            time.sleep(0.2)
        else:
            return
    sys.exit(f"The server {process.args} exited with status {process.returncode}.")


def make_clips(directory, min_seconds, max_seconds, total_seconds):
    """Split LibriSpeech into clips of random length. Return the waveforms and their WAV bytes."""
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(min_seconds * SAMPLE_RATE, max_seconds * SAMPLE_RATE, 1000))
    waveforms = np.split(concatenate_librispeech(), ends[ends < total_seconds * SAMPLE_RATE])[:-1]
    bodies = [write_wav(directory / "clip.wav", waveform).read_bytes() for waveform in waveforms]
    return waveforms, bodies


def time_concurrent_requests(connect, bodies):
    """Return the seconds that _CLIENT_COUNT clients take to embed all of `bodies` between them."""
    pending_bodies = iter(bodies)

    def run_client(_index):
        send_request = connect()
        for body in pending_bodies:
            assert send_request(_EMBED_PATH, body).status == 200

    start_time = time.perf_counter()
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(_CLIENT_COUNT)))
    return time.perf_counter() - start_time


def compare_with_offline(connect, bodies, offline_runner, waveforms):
    """Return the server's median seconds, and its median fraction of the offline throughput."""
    time_concurrent_requests(connect, bodies[:_CLIENT_COUNT])  # warm-up
    durations = []
    fractions = []
    for _ in range(3):
        offline_seconds = time_call(offline_runner, waveforms)
        durations.append(time_concurrent_requests(connect, bodies))
        fractions.append(offline_seconds / durations[-1])
    return statistics.median(durations), statistics.median(fractions)


def report_read_latency(connect, path, bodies):
    """Report the latency of GET `path`, first on an idle server, then while it embeds `bodies`."""

    def measure_median_ms():
        send_request = connect()
        return 1000 * statistics.median(send_request(path).seconds for _ in range(200))

    assert connect()(path).status == 200
    label = "Stored features, 13 layers as JSON: median latency"
    report_figure(label, measure_median_ms(), 5, "ms", at_most=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time_concurrent_requests, connect, bodies)
        time.sleep(0.5)
        label = "  while the encoder is saturated"
        report_figure(label, measure_median_ms(), 50, "ms", at_most=True)


def fetch_resident_memory_gb(connect):
    metrics = connect()("/metrics").body
    return float(re.search(rb"\nprocess_resident_memory_bytes (\S+)", metrics)[1]) / 1e9


def report_overload(connect, bodies, request_rate):
    """Send `request_rate` requests a second without waiting for responses (open-loop load)."""

    def fetch_status(body):
        return connect()(_EMBED_PATH, body).status

    request_bodies = itertools.islice(
        itertools.cycle(bodies), int(_OVERLOAD_SECONDS * request_rate)
    )
    futures = []
    memory_gb = []  # one sample a second
    start_time = time.perf_counter()
    with ThreadPoolExecutor(200) as pool:
        for index, body in enumerate(request_bodies):
            time.sleep(max(start_time + index / request_rate - time.perf_counter(), 0))
            futures.append(pool.submit(fetch_status, body))
            if index % int(request_rate) == 0:
                memory_gb.append(fetch_resident_memory_gb(connect))

    status_counts = Counter(future.result() for future in futures)
    served_count = status_counts[200]
    rejected_count = status_counts[429]
    report_figure(
        f"Ten times capacity ({served_count} served, {rejected_count} rejected): other statuses",
        len(futures) - served_count - rejected_count,
        0,
        unit="",
        at_most=True,
    )
    final_peak_gb = max(memory_gb[20:])
    report_figure(
        f"  memory in the last 10 s ({final_peak_gb:.2f} GB), relative to the previous 10 s",
        final_peak_gb / max(memory_gb[10:20]),
        1.1,
        at_most=True,
    )


def measure_under_load(directory):
    store = directory / "store"
    audio_directory = get_speech_directory() / "librispeech/1688"
    measure_command("extract", audio_directory, store, "--model", MODEL, "--name", "x")
    features_path = f"/features?id=x/{min(audio_directory.iterdir()).name}"
    offline_runner = peers.make_embedstore_runner(AutoModel.from_pretrained(MODEL))
    with (
        run_server(CLI_PATH, "serve", store, "--port") as connect,
        run_server(*TRANSFORMERS_SCRIPT, "serve") as connect_baseline,
    ):
        for min_seconds, max_seconds, total_seconds, target in _WORKLOADS:
            waveforms, bodies = make_clips(directory, min_seconds, max_seconds, total_seconds)
            seconds, fraction = compare_with_offline(connect, bodies, offline_runner, waveforms)
            report_figure(
                f"{_CLIENT_COUNT} clients, {min_seconds}-{max_seconds} s clips "
                f"({total_seconds / seconds:.1f} s/s): fraction of offline throughput",
                fraction,
                0.9,
                unit="",
            )
            baseline_seconds = time_concurrent_requests(connect_baseline, bodies)
            report_figure("  speedup over the baseline handler", baseline_seconds / seconds, target)

        # These use `bodies` and `seconds` of the last workload.
        report_read_latency(connect, features_path, bodies)
        report_overload(connect, bodies, request_rate=10 * len(bodies) / seconds)
        report_figure(
            "  throughput immediately afterwards, as a fraction of that before",
            seconds / time_concurrent_requests(connect, bodies),
            0.9,
            unit="",
        )


def measure_request_overhead(directory):
    store = directory / "store"
    audio_directory = get_speech_directory() / "librispeech/1688"
    measure_command("extract", audio_directory, store, "--model", MODEL, "--pattern", "*0000.flac")
    encoder = peers.make_batch_encoder(AutoModel.from_pretrained(MODEL), ComputeDevice("cpu"))
    waveforms, bodies = make_clips(directory, 1, 5, 180)
    overheads = []
    with run_server(CLI_PATH, "serve", store, "--port") as connect:
        send_request = connect()
        for waveform, body in zip(waveforms[:25], bodies, strict=False):
            # Each side is warmed up on the clip's shape. The sleeps let its spin-wait end.
            encoder.encode_waveforms([waveform])
            encoding_seconds = time_call(encoder.encode_waveforms, [waveform])
            time.sleep(0.05)
            send_request(_EMBED_PATH, body)
            overheads.append(send_request(_EMBED_PATH, body).seconds - encoding_seconds)
            time.sleep(0.05)
    report_figure(
        "A single request: latency in addition to encoding",
        1000 * statistics.median(overheads),
        20,
        "ms",
        at_most=True,
    )


if __name__ == "__main__":
    run_steps({"load": measure_under_load, "lone": measure_request_overhead})
