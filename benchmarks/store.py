"""The store at 10,000 to 1,000,000 synthetic segments, with Dask, and after SIGKILL."""

import itertools
import os
import shutil
import signal
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pandas as pd
import peers
from encoder import write_wav
from synthetic import write_store
from timing import (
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
from embedstore.extraction.options import ExtractOptions
from embedstore.message_log import SilentMessageLog
from embedstore.store.parts import BACKENDS, FeaturePart

FORMATS = ("zarr", "hdf5")
SEGMENTS_PER_SPEAKER = 100
KILLS_PER_COMMAND = 25
OPEN_SCRIPT = """
import sys, time, embedstore.store.reader as reader
start_time = time.perf_counter()
reader.open(sys.argv[1]).features()
print(time.perf_counter() - start_time)
"""


def make_narrow_store(directory, segment_count):
    """Return the paths of a synthetic store with two layers of width 256, and of its model."""
    dim = 256
    model = peers.save_random_model(
        directory / "model",
        hidden_size=dim,
        num_hidden_layers=1,
        num_attention_heads=4,
        conv_dim=(32,) * 7,
    )

    def iter_vectors():
        rng = np.random.default_rng(0)
        column_scales = np.arange(1, dim + 1, dtype="f4") ** -0.5
        for _ in range(segment_count // SEGMENTS_PER_SPEAKER):
            speaker_mean = rng.standard_normal(dim, "f4") * column_scales
            noise = rng.standard_normal((SEGMENTS_PER_SPEAKER, 1, 1, dim), "f4") * 0.1
            yield from np.broadcast_to(speaker_mean + noise, (SEGMENTS_PER_SPEAKER, 2, 3, dim))

    store = directory / f"zarr-{segment_count}"
    speakers = np.arange(segment_count) // SEGMENTS_PER_SPEAKER
    table = pd.DataFrame({"speaker": speakers, "group": speakers % 3})
    (target,) = ExtractOptions(model=model).build_targets(store, SilentMessageLog())
    return write_store(store, table, iter_vectors(), spec=target.resolved_spec), model


def _time_appends(directory, store, model):
    """Return the median seconds to add ten new clips to `store`, by interface."""
    durations = {"command": [], "Python": []}
    pattern = "{speaker}/*"
    for batch in range(7):
        source = directory / f"new/{batch}"
        for clip in range(10):
            samples = np.random.default_rng([batch, clip]).normal(0, 0.1, SAMPLE_RATE)
            write_wav(source / f"n{batch}/{clip}.wav", samples)
        if batch < 3:
            command = measure_command(
                "extract", source, store, "--model", model, "--pattern", pattern
            )
            durations["command"].append(command.seconds)
        else:
            result = embedstore.extract(source, store, model=model, pattern=pattern)
            durations["Python"].append(result["seconds"])
    return {interface: statistics.median(seconds) for interface, seconds in durations.items()}


def measure_scaling(directory):
    smallest_store_seconds = {}
    for segment_count, max_open_seconds in ((10_000, None), (100_000, 1), (1_000_000, 3)):
        store, model = make_narrow_store(directory, segment_count)
        openings = [measure_process(sys.executable, "-c", OPEN_SCRIPT, store) for _ in range(3)]
        open_seconds = statistics.median(float(opening.output) for opening in openings)
        label = f"{segment_count:,} segments: opening ({openings[0].peak_gb:.2f} GB)"
        report_figure(label, open_seconds, max_open_seconds, "s", at_most=True)
        if segment_count == 100_000:
            file_count = sum(path.is_file() for path in store.rglob("*"))
            report_figure("  files", file_count, 2000, "", at_most=True)
        for interface, seconds in _time_appends(directory, store, model).items():
            report_figure(
                f"  adding 10, by {interface} ({seconds:.2f} s): relative to the smallest store",
                seconds / smallest_store_seconds.setdefault(interface, seconds),
                1.5,
                at_most=True,
            )
        shutil.rmtree(store)


def _make_memory_map(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def _make_lhotse_readers(path_prefix, arrays, read_order):
    """Write `arrays` to Lhotse's storage types, and return a function that reads each, by name."""
    from lhotse import NumpyFilesWriter, NumpyHdf5Writer
    from lhotse.features.io import get_reader

    def read_arrays(reader, keys):
        return [reader.read(keys[index]).shape for index in read_order]

    readers = {}
    for writer_class in (NumpyFilesWriter, NumpyHdf5Writer):  # the compressed types are slower
        with writer_class(f"{path_prefix}-{writer_class.name}") as writer:
            keys = [writer.write(f"{index:06}", array) for index, array in enumerate(arrays)]
        reader = get_reader(writer_class.name)(writer.storage_path)
        readers[writer_class.name] = partial(read_arrays, reader, keys)
    return readers


def _report_read_speed(title, readers, lhotse_names):
    """Time `readers`, whose keys are FORMATS, "mmap" and `lhotse_names`."""

    def read_repeatedly(read):
        # The first read after another reader's has a cold allocator.
        for _ in range(3):
            read()

    seconds = time_interleaved(
        {name: partial(read_repeatedly, read) for name, read in readers.items()}, rounds=5
    )
    lhotse_seconds = min(seconds[name] for name in lhotse_names)
    for format in FORMATS:
        fraction = seconds["mmap"] / seconds[format]
        report_figure(f"{title}, {format}: fraction of a memory map's speed", fraction, 0.7, "")
        speedup = lhotse_seconds / seconds[format]
        report_figure(
            "  speedup over Lhotse's fastest storage", speedup, 2 if fraction < 1 else None
        )


def _measure_pooled_reads(directory, segment_count=100_000):
    table = pd.DataFrame({"speaker": range(segment_count)})
    pooled = [np.ones((1, 3, 768), "f4")] * segment_count
    readers = {}
    for format in FORMATS:
        store = write_store(directory / f"pooled-{format}", table, pooled, format=format)
        readers[format] = partial(embedstore.open(store).features().pooled, 0)
    layer = readers["zarr"]()
    # Lhotse is fastest with the whole layer as one array.
    lhotse_readers = _make_lhotse_readers(directory / "pooled", [layer], read_order=[0])
    readers |= lhotse_readers
    readers["mmap"] = partial(np.array, _make_memory_map(directory / "pooled.npy", layer))
    _report_read_speed(f"One layer of {segment_count:,}", readers, lhotse_readers)


def _measure_frame_reads(directory, segment_count=800):
    frames = np.random.default_rng(0).standard_normal((segment_count, 250, 768), "f4").astype("f2")
    read_order = np.random.default_rng(1).permutation(segment_count).tolist()
    table = pd.DataFrame({"speaker": range(segment_count)})
    pooled = np.zeros((segment_count, 1, 3, 768), "f4")

    def read_frames(features):
        return [features.frames(index, 0).shape for index in read_order]

    memory_map = _make_memory_map(directory / "frames.npy", frames)
    readers = {"mmap": lambda: [np.array(memory_map[index]).shape for index in read_order]}
    for format in FORMATS:
        store = write_store(directory / format, table, pooled, frames={0: frames}, format=format)
        readers[format] = partial(read_frames, embedstore.open(store).features())
    lhotse_readers = _make_lhotse_readers(directory / "frames", frames, read_order)
    _report_read_speed("Random reads of 250 frames", readers | lhotse_readers, lhotse_readers)


def measure_reads(directory):
    _measure_pooled_reads(directory)
    _measure_frame_reads(directory)


def measure_dask_efficiency(directory):
    from distributed import LocalCluster

    def time_encoding(source, store_name, *options):
        arguments = [get_speech_directory() / source, directory / store_name, "--model", MODEL]
        return measure_command("extract", *arguments, *options).output["encoding_seconds"]

    # This runs first, because starting a cluster sets OMP_NUM_THREADS=1 in this process too.
    local_seconds = time_encoding("emodb/labels.csv", "local")
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        scheduler_option = ["--scheduler", cluster.scheduler_address]
        time_encoding("librispeech/1688", "dask", *scheduler_option)  # loads the model
        dask_seconds = time_encoding("emodb/labels.csv", "dask", *scheduler_option)
    label = "Two one-thread workers: fraction of one two-thread process's speed"
    report_figure(label, local_seconds / dask_seconds, 0.9, "")


def _run_forked(function, kill_after_seconds=None):
    """Call `function` in a child process, and return whether it completed."""
    pid = os.fork()
    if pid == 0:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    if kill_after_seconds is not None:
        time.sleep(kill_after_seconds)
        os.kill(pid, signal.SIGKILL)
    _, wait_status = os.waitpid(pid, 0)
    return wait_status == 0


def _read_verified_state(store_path):
    """Verify the store, and return a dict from each segment's catalog row to its vector."""
    if not (store_path / "embedstore.json").exists():
        return {}
    store = embedstore.open(store_path)
    if store.segments.empty:
        return {}
    assert embedstore.verify(store_path)["ok"]
    rows = store.segments.astype("str").fillna("").values.tolist()
    return dict(zip(map(tuple, rows), store.features().pooled(1), strict=True))


def _matches_state(state, expected, allow_subset=False):
    if len(state) != len(expected) and not allow_subset:
        return False
    return all(
        row in expected and np.allclose(vector, expected[row], atol=1e-4)
        for row, vector in state.items()
    )


def _count_recovery_failures(command, store, backup, rng, is_incremental):
    """Kill `command` KILLS_PER_COMMAND times, and return how many trials failed.

    A trial passes if it leaves the old or the new state (or a subset, if `is_incremental`), and if
    rerunning `command` then gives the new state.
    """
    shutil.copytree(store, backup)
    old_state = _read_verified_state(store)
    usual_seconds = time_call(_run_forked, command)
    new_state = _read_verified_state(store)
    kill_count = 0
    failure_count = 0
    while kill_count < KILLS_PER_COMMAND:
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(backup, store)
        if not _run_forked(command, kill_after_seconds=rng.uniform(0, usual_seconds)):
            kill_count += 1
        state = _read_verified_state(store)
        is_consistent = any(
            _matches_state(state, expected, allow_subset=is_incremental)
            for expected in (old_state, new_state)
        )
        is_recovered = _run_forked(command) and _matches_state(
            _read_verified_state(store), new_state
        )
        if not (is_consistent and is_recovered):
            failure_count += 1
    return failure_count


def measure_crash_recovery(directory):
    """Kill each command that writes to a store at random times within its usual duration."""
    from embedstore.extraction import part_buffer

    part_buffer.FLUSH_INTERVAL_SECONDS = 0  # a part and a delta per batch, so that merges run too
    rng = np.random.default_rng(0)
    store = directory / "store"
    model = directory / "model"
    audio_directory = directory / "audio"
    label_path = directory / "labels.csv"

    # In a child, so that this process starts no torch threads before it forks.
    _run_forked(
        lambda: peers.save_random_model(
            model,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            conv_dim=(8,) * 7,
        )
    )
    for clip in range(36):
        write_wav(audio_directory / f"s{clip % 4}/{clip}.wav", rng.normal(0, 0.1, 8 * SAMPLE_RATE))
    label_path.write_text("speaker,y\ns0,0\ns1,1\ns2,2\ns3,3")
    for name in ("zarr", "h5py", "embedstore.extraction.extract", "embedstore.maintenance.forget"):
        import_module(name)  # otherwise most kills would interrupt an import

    kill_count = 0
    failure_count = 0
    for format, other_format in (("zarr", "hdf5"), ("hdf5", "zarr")):
        shutil.rmtree(store, ignore_errors=True)
        store.mkdir()
        extract_options = {"model": model, "pattern": "{speaker}/*", "format": format}
        commands = {
            "extract": partial(embedstore.extract, audio_directory, store, **extract_options),
            "label": partial(embedstore.label, store, label_path),
            "compact": partial(embedstore.compact, store, format=other_format),
            "forget": partial(embedstore.forget, store, speaker="s0", yes=True),
        }
        for name, command in commands.items():
            backup = directory / f"{format}-before-{name}"
            failure_count += _count_recovery_failures(
                command, store, backup, rng, is_incremental=name == "extract"
            )
            kill_count += KILLS_PER_COMMAND
    label = f"Recovery failures after {kill_count} kills of extract, label, compact and forget"
    report_figure(label, failure_count, 0, "", at_most=True)


def measure_verification(directory):
    """Time the checksums within an export and a small sweep, in current and in 0.2.0's parts."""
    row_count = 2000
    rng = np.random.default_rng(0)
    speakers = np.arange(row_count) // 20
    table = pd.DataFrame({"speaker": speakers, "ill": speakers % 2})
    pooled = rng.standard_normal((row_count, 13, 3, 768), np.float32)
    commands = {
        "export": partial(embedstore.export, out=directory / "out.npz", force=True),
        "one ridge": partial(embedstore.sweep, target="ill", heads="ridge", layers=6, repeats=1),
    }
    for format, is_current in itertools.product(FORMATS, (True, False)):
        with nullcontext() if is_current else patch.object(BACKENDS[format], "write_checksums"):
            store = write_store(directory / "store", table, pooled, format=format)
        for name, command in commands.items():
            label = f"Verification in {name}, {format}{'' if is_current else ' of release 0.2.0'}"
            percentage = _measure_verification_percentage(partial(command, store))
            report_figure(label, percentage, 10, "% of the CPU time", at_most=True)
        shutil.rmtree(store)


def _measure_verification_percentage(run_command):
    verify_plane = FeaturePart.verify_plane
    durations = []

    def time_verification(*arguments):
        start_time = time.thread_time()
        verify_plane(*arguments)
        durations.append(time.thread_time() - start_time)

    start_time = time.process_time()
    with patch.object(FeaturePart, "verify_plane", time_verification):
        run_command()
    return 100 * sum(durations) / (time.process_time() - start_time)


if __name__ == "__main__":
    run_steps(
        {
            "kills": measure_crash_recovery,
            "scale": measure_scaling,
            "reads": measure_reads,
            "verification": measure_verification,
            "dask": measure_dask_efficiency,
        }
    )
