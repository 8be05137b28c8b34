"""Each feature through the command line, Python and HTTP, on a small input and a large one."""

import itertools
import shutil
import sys
from functools import partial
from pathlib import Path

import bare
import numpy as np
import pandas as pd
import plain
from encoder import read_waveform, write_wav
from service import TRANSFORMERS_SCRIPT, run_server
from store import SEGMENTS_PER_SPEAKER, make_narrow_store
from synthetic import add_conditions
from timing import (
    CLI_PATH,
    MODEL,
    SAMPLE_RATE,
    get_speech_directory,
    measure_command,
    measure_process,
    report_figure,
    run_steps,
    time_call,
    time_interleaved,
)

import embedstore

SEGMENT_COUNTS = (2000, 100_000)


def report_speedups(title, **interfaces):
    """Report a speedup for each interface, which is a pair of functions: (embedstore, baseline)."""
    durations = []
    speedups = []
    for interface, (run_embedstore, run_baseline) in interfaces.items():
        functions = {"embedstore": run_embedstore, "baseline": run_baseline}
        seconds = time_interleaved(functions)
        if max(seconds.values()) < 0.02:  # too short for a stable median of three rounds
            seconds = time_interleaved(functions, rounds=51)
        durations.append(f"{interface} {seconds['embedstore']:.2g} s")
        speedups.append(seconds["baseline"] / seconds["embedstore"])
    report_figure(f"{title}: {', '.join(durations)}", speedups)


def prepare_request(connect, route, body=None):
    """Open a connection, and return a function that sends the request and checks its status."""
    send_request = connect()

    def send_and_check():
        assert send_request(route, body).status == 200

    return send_and_check


def format_flags(options):
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]


def _compare_audio_features(directory, samples, store, run, connect, connect_baseline):
    seconds = len(samples) // SAMPLE_RATE
    path = write_wav(directory / f"{seconds}.wav", samples)
    body = path.read_bytes()
    new_stores = (directory / f"{seconds}-{index}" for index in itertools.count())

    def compare_feature(title, run_command, run_python, route):
        report_speedups(
            f"{title}, {seconds} s",
            command=(run_command, partial(measure_process, *TRANSFORMERS_SCRIPT, "embed", path)),
            Python=(run_python, partial(plain.embed_file, str(path))),
            HTTP=(
                prepare_request(connect, route, body),
                prepare_request(connect_baseline, "/embed", body),
            ),
        )

    report_speedups(
        f"embed, {seconds} s",
        Python=(
            partial(embedstore.embed, samples, model=MODEL),
            partial(plain.compute_pooled_layers, samples),
        ),
    )
    compare_feature(
        "extract",
        lambda: measure_command("extract", path, next(new_stores), "--model", MODEL),
        lambda: embedstore.extract(path, next(new_stores), model=MODEL),
        "/embed",
    )
    compare_feature(
        "predict",
        partial(measure_command, "predict", run, path),
        partial(embedstore.predict, run, path),
        f"/predict?run={Path(run).name}",
    )
    compare_feature(
        "similar --audio",
        partial(measure_command, "similar", store, "--audio", path),
        partial(embedstore.similar, store, audio=path),
        "/similar",
    )


def measure_audio_features(directory):
    """Compare with transformers: as a script, in a warm process, and behind a FastAPI handler."""
    speech_directory = get_speech_directory()
    store = directory / "store"
    pattern = "{speaker}/*-000{take}.flac"
    embedstore.extract(
        speech_directory / "librispeech", store, model=MODEL, pattern=pattern, window=3
    )
    result = embedstore.train(
        store, target="take", heads="ridge", layers=6, where="take < 2", folds=3
    )
    clip_paths = sorted(speech_directory.glob("speechocean/*/*.flac"))[:20]
    speech = np.concatenate(list(read_waveform(clip_paths)))
    with (
        run_server(CLI_PATH, "serve", store, "--port") as connect,
        run_server(*TRANSFORMERS_SCRIPT, "serve") as connect_baseline,
    ):
        for seconds in (3, 30):
            samples = speech[: seconds * SAMPLE_RATE]
            _compare_audio_features(
                directory, samples, store, result["run"], connect, connect_baseline
            )


def write_bare_files(store_path, bare_directory):
    store = embedstore.open(store_path)
    bare_directory.mkdir()
    store.segments.to_parquet(bare_directory / "table.parquet")
    for layer in range(2):
        vectors = store.features().pooled(layer, "mean+std+max")
        np.save(bare_directory / f"{layer}.npy", vectors.reshape(len(vectors), 3, -1))


def compare_store_feature(store, bare_directory, name, *arguments, bare_arguments=(), **options):
    """Report the speedups of the command `name`, and of its function, over `bare.py`."""

    def run_uncached(function, *arguments, **options):
        shutil.rmtree(store / "runs", ignore_errors=True)
        function(*arguments, **options)

    bare_command = [sys.executable, bare.__file__, name, bare_directory, *bare_arguments]
    report_speedups(
        f"{name}, {len(embedstore.open(store).segments):,} segments",
        command=(
            partial(run_uncached, measure_command, name, store, *arguments, *format_flags(options)),
            partial(measure_process, *bare_command),
        ),
        Python=(
            partial(run_uncached, getattr(embedstore, name), store, *arguments, **options),
            partial(bare.COMMANDS[name], bare_directory, *bare_arguments),
        ),
    )


def _compare_store_features(store, bare_directory, segment_count):
    compare_feature = partial(compare_store_feature, store, bare_directory)
    compare_feature("sweep", target="group", heads="ridge", layers=1)
    if segment_count > 10_000:  # in a small store, these take milliseconds
        embedstore.similar(store, speaker=1)  # builds the index
        compare_feature("similar", speaker=1, bare_arguments=["1"])
        compare_feature(
            "export", bare_directory / "embedstore.npz", layers=1, stats="mean", force=True
        )


def measure_store_features(directory):
    """Compare with `bare.py`, which has no checksums, history or crash safety."""
    for segment_count in SEGMENT_COUNTS:
        store, _ = make_narrow_store(directory, segment_count)
        bare_directory = directory / f"bare-{segment_count}"
        write_bare_files(store, bare_directory)
        _compare_store_features(store, bare_directory, segment_count)


def _report_training_times(store, segment_count):
    """Time `train` alone and with each control, and return the path of a run without controls."""
    base_options = {"target": "group == 1", "heads": "ridge", "layers": 1}
    controls = {"covariates": "age", "learning_curve": True, "sensitivity": 0.9, "folds": "site"}
    seeds = itertools.count()  # a new seed for each run, so that none is cached

    def train_model(**options):
        return embedstore.train(store, **base_options, seed=next(seeds), **options)["run"]

    run = train_model()
    functions = {name: partial(train_model, **{name: value}) for name, value in controls.items()}
    functions["Python"] = train_model
    functions["command"] = partial(
        measure_command, "train", store, *format_flags(base_options), "--seed=999"
    )
    seconds = time_interleaved(functions, rounds=1)
    label = f"train, {segment_count:,} segments: command, Python"
    report_figure(label, [seconds["command"], seconds["Python"]], unit="s")
    flags = ", ".join(f"`--{name.replace('_', '-')}`" for name in controls)
    ratios = [seconds[name] / seconds["Python"] for name in controls]
    report_figure(f"  relative time with {flags}", ratios)
    return run


def _report_export_times(store, run):
    command_seconds = time_call(measure_command, "export-model", run, f"{store}.command")
    python_seconds = time_call(embedstore.export_model, run, f"{store}.python")
    report_figure("  export-model: command, Python", [command_seconds, python_seconds], unit="s")


def _report_route_times(store, run):
    run_route = f"/runs/{Path(run).name}"
    browse_routes = (
        "/speakers?find=1",
        "/segments?speaker=1",
        f"{run_route}/errors",
        f"{run_route}/predictions?speaker=1",
    )
    with run_server(CLI_PATH, "serve", store, "--port") as connect:

        def time_routes(routes, rounds):
            requests = {route: prepare_request(connect, route) for route in routes}
            return list(time_interleaved(requests, rounds).values())

        milliseconds = [1000 * seconds for seconds in time_routes(browse_routes, rounds=5)]
        label = "  HTTP: finding speakers, their segments, a run's errors, its predictions"
        report_figure(label, milliseconds, unit="ms")
        label = "  HTTP, first request: the speaker map, the score distribution"
        report_figure(label, time_routes(("/map", "/similar/guide"), rounds=1), unit="s")


def measure_controls(directory):
    """Compare each control with the same work without it, because no other tool has them."""
    for segment_count in SEGMENT_COUNTS:
        store, _ = make_narrow_store(directory, segment_count)
        add_conditions(store)
        speakers = np.arange(segment_count // SEGMENTS_PER_SPEAKER)
        labels = pd.DataFrame(
            {"speaker": speakers, "age": 20 + speakers % 47, "site": speakers % 2}
        )
        embedstore.label(store, labels)
        run = _report_training_times(store, segment_count)
        _report_export_times(store, run)
        _report_route_times(store, run)


def measure_augmentation_cost(directory):
    """Use whisper-base: as the fastest encoder, it makes the cost of augmentation most visible."""
    model = "whisper-base"
    extract = partial(embedstore.extract, get_speech_directory() / "emodb/labels.csv", model=model)
    embedstore.embed(np.sin(np.arange(SAMPLE_RATE, dtype=float)), model=model)  # loads the model
    store = directory / "store"
    baseline_seconds = time_call(partial(extract, store, augment=0))
    augmented_seconds = time_call(partial(extract, directory / "augmented", augment=2))
    report_figure(
        f"EmoDB with `--augment 2` ({augmented_seconds:.0f} s): time relative to no augmentation",
        augmented_seconds / baseline_seconds,
    )
    sweep = partial(embedstore.sweep, store, target="emotion", heads="ridge", layers=3)
    seconds = [time_call(partial(sweep, robustness=True, seed=seed)) for seed in (0, 1)]
    report_figure("  a sweep with `--robustness`: the first, and the next", seconds, unit="s")


if __name__ == "__main__":
    run_steps(
        {
            "audio": measure_audio_features,
            "stored": measure_store_features,
            "controls": measure_controls,
            "copies": measure_augmentation_cost,
        }
    )
