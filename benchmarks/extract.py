"""The whole `extract` command: throughput, overhead, peak memory and start-up time."""

import json
import os
import statistics
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import peers
from encoder import concatenate_librispeech, list_emodb_files, read_waveform, write_wav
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
)
from transformers import AutoModel

import embedstore
from embedstore.encoders.inference import BatchEncoder, EncoderOutput
from embedstore.encoders.runtime.device import ComputeDevice

_LAYER_COUNT = 13
_PIPELINE_SCRIPT = Path(__file__).with_name("pipeline.py")
_PIPELINE_CLIP_COUNT = 4000
# Clips of 2-8 s. There are enough for `extract` to start worker processes for each model.
_CLIP_COUNTS_BY_MODEL = {"mfcc": 4000, "prosody": 300, "egemaps": 150}


class PrecisionResult(NamedTuple):
    """The result of extracting EmoDB in one precision."""

    throughput: float  # audio seconds a second, for the whole command
    pooled: np.ndarray  # (layers * statistics, clips, dim)
    uar: float
    speaker_accuracy: float


@contextmanager
def limit_core_count(core_count):
    """Run this process, and those that it starts, on `core_count` cores."""
    all_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(all_cores)[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, all_cores)


def write_speech_clips(directory, clip_count):
    """Write distinct 2-8 s excerpts of LibriSpeech as WAV files, and return `directory`."""
    rng = np.random.default_rng(0)
    speech = concatenate_librispeech(30)
    for index in range(clip_count):
        sample_count = rng.integers(2 * SAMPLE_RATE, 8 * SAMPLE_RATE)
        start = rng.integers(len(speech) - sample_count)
        write_wav(directory / f"{index}.wav", speech[start : start + sample_count])
    return directory


def measure_emodb(directory):
    manifest = get_speech_directory() / "emodb/labels.csv"
    store = directory / "store"
    extract_arguments = ["extract", manifest, store, "--model", MODEL]
    result, seconds, peak_gb = measure_command(*extract_arguments)
    report_figure("EmoDB, the whole command", result["audio_seconds"] / seconds, unit="s/s")
    report_figure(
        "  start-up and listing", seconds - result["encoding_seconds"], 4, "s", at_most=True
    )
    report_figure("  peak memory", peak_gb, 2, "GB", at_most=True)
    for arguments in (["--help"], ["info", store], extract_arguments):
        seconds = statistics.median(measure_process(CLI_PATH, *arguments).seconds for _ in range(5))
        report_figure(f"`{arguments[0]}`, nothing to encode", seconds, 1, "s", at_most=True)


def measure_pipeline_efficiency(directory):
    """Compare `extract` with the encoder alone.

    They alternate in short rounds, since a shared machine's speed drifts by more than they differ.
    """
    paths = list_emodb_files()[::8]
    manifest = directory / "manifest.csv"
    manifest.write_text("\n".join(["path", *map(str, paths)]))
    waveforms = list(read_waveform(paths))
    runner = peers.make_embedstore_runner(AutoModel.from_pretrained(MODEL))
    fractions = []
    for round_index in range(5):
        encoder_seconds = time_call(runner, waveforms)
        result = embedstore.extract(manifest, directory / str(round_index), model=MODEL)
        fractions.append(encoder_seconds / result["encoding_seconds"])
    report_figure(
        "Fraction of the encoder's throughput, after start-up",
        statistics.median(fractions),
        0.95,
        unit="",
    )


def measure_long_file(directory):
    waveform = np.resize(concatenate_librispeech(), 3 * 3600 * SAMPLE_RATE)
    path = write_wav(directory / "long.wav", waveform)
    peak_gb = measure_command("extract", path, directory / "store", "--model", MODEL).peak_gb
    report_figure("One 3-hour file: peak memory", peak_gb, 2, "GB", at_most=True)


def measure_io_throughput(directory):
    """Time `extract` on one core with a stub encoder: the rate at which a core can feed a GPU."""
    rng = np.random.default_rng(0)
    for index in range(1500):
        sample_count = rng.integers(2 * SAMPLE_RATE, 8 * SAMPLE_RATE)
        write_wav(directory / f"audio/{index}.wav", rng.normal(0, 0.1, sample_count))
    pooled = np.zeros((_LAYER_COUNT, 3, 768), "f4")
    output = EncoderOutput(frame_count=1, pooled=pooled, frames={}, conv_features=None, error=None)

    def encode_stub(_encoder, waveforms, **_options):
        return [output] * len(waveforms)

    store = directory / "store"
    with mock.patch.object(BatchEncoder, "encode_waveforms", encode_stub):
        embedstore.extract(directory / "audio/0.wav", store, model=MODEL)  # loads the model
        with limit_core_count(1):
            result = embedstore.extract(directory / "audio", store, model=MODEL)
    report_figure(
        "Hashing, decoding and writing 2-8 s WAV files, on one core",
        result["audio_seconds"] / result["seconds"],
        1000,
        "s/s",
    )


def report_scaling(label, throughputs, target=None):
    """Report `throughputs`, which are those on one core and on two."""
    report_figure(f"{label}, on one core and on two", throughputs, unit="s/s")
    report_figure("  speedup", throughputs[1] / throughputs[0], target)


def measure_worker_scaling(directory):
    """Run pipeline.py with one worker on one core, and with two on two.

    With both cores, a single worker would leave the other to the main process and the part writer.
    """
    source = write_speech_clips(directory / "audio", _PIPELINE_CLIP_COUNT)
    throughputs = []
    for count in (1, 2):
        with limit_core_count(count):
            measurement = measure_process(
                sys.executable, _PIPELINE_SCRIPT, source, "--workers", count
            )
        figures = json.loads(measurement.output)
        throughputs.append(figures["audio_seconds"] / figures["seconds"])
    report_scaling("Feeding a GPU with a worker for each core", throughputs, 1.7)


def measure_built_in_scaling(directory):
    for model, clip_count in _CLIP_COUNTS_BY_MODEL.items():
        source = write_speech_clips(directory / model, clip_count)
        throughputs = []
        for count in (1, 2):
            store = directory / f"{model}-{count}.store"
            with limit_core_count(count):
                result, seconds, _ = measure_command("extract", source, store, "--model", model)
            throughputs.append(result["audio_seconds"] / seconds)
        report_scaling(f"`{model}`, the whole command", throughputs)


def measure_baseline_throughputs(directory):
    """Return the throughputs of unbatched transformers and ONNX Runtime int8 on part of EmoDB."""
    waveforms = list(read_waveform(list_emodb_files()[::4]))
    model = AutoModel.from_pretrained(MODEL)
    int8_path = peers.quantize_onnx(peers.export_wav2vec2_onnx(model, directory))
    runners = (peers.make_unbatched_runner(model), peers.make_onnx_runner(int8_path))
    return [peers.sum_audio_seconds(waveforms) / time_call(runner, waveforms) for runner in runners]


def evaluate_precision(store, precision):
    manifest = get_speech_directory() / "emodb/labels.csv"
    result, seconds, _ = measure_command(
        "extract", manifest, store, "--model", MODEL, "--precision", precision
    )
    features = embedstore.open(store).features()
    pooled = [
        features.pooled(layer, statistic)
        for layer in range(_LAYER_COUNT)
        for statistic in ("mean", "std", "max")
    ]
    return PrecisionResult(
        throughput=result["audio_seconds"] / seconds,
        pooled=np.stack(pooled),
        uar=embedstore.sweep(store, target="emotion")["headline"]["segment"]["uar"],
        speaker_accuracy=embedstore.similar(store, evaluate=True)["top1"],
    )


def report_score_difference(metric, score, float32_score):
    report_figure(
        f"  {metric} ({score:.3f}): difference from float32 ({float32_score:.3f})",
        100 * abs(score - float32_score),
        1,
        "points",
        at_most=True,
    )


def measure_precisions(directory):
    """Report the whole command's speed in each low precision, and the effect on EmoDB's scores."""
    unbatched_throughput, onnx_throughput = measure_baseline_throughputs(directory)
    reference = evaluate_precision(directory / "float32", "float32")
    for precision in filter(ComputeDevice("cpu").supports_precision, ("int8", "bfloat16")):
        result = evaluate_precision(directory / precision, precision)
        report_figure(
            f"{precision}, the whole command ({result.throughput:.1f} s/s): "
            "speedup over unbatched transformers",
            result.throughput / unbatched_throughput,
            1.6,
        )
        report_figure("  speedup over ONNX Runtime int8", result.throughput / onnx_throughput, 1)
        cosine = peers.compute_min_cosine(result.pooled, reference.pooled)
        report_figure("  minimum cosine similarity to float32", cosine, 0.99, unit="")
        report_score_difference("sweep UAR", result.uar, reference.uar)
        report_score_difference(
            "speaker identification accuracy", result.speaker_accuracy, reference.speaker_accuracy
        )


if __name__ == "__main__":
    run_steps(
        {
            "emodb": measure_emodb,
            "share": measure_pipeline_efficiency,
            "precisions": measure_precisions,
            "feed": measure_io_throughput,
            "workers": measure_worker_scaling,
            "built_in": measure_built_in_scaling,
            "long_file": measure_long_file,
        }
    )
