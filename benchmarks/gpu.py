"""Parity and throughput on a GPU, against transformers: `python benchmarks/gpu.py [STEP ...]`.

Each step takes a few minutes. Nothing is downloaded: the weights are random and the audio is
synthetic. `--device cpu` runs the same steps on very little audio, to check the script.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent.parent))  # for a checkout that is not installed

import epochs
import numpy as np
import padded_peer
import peers
import torch
import whisper_peers
from timing import SAMPLE_RATE, measure_process, report_figure, time_interleaved

# Seconds of audio a second from files to store, on an H100 with 16 cores.
THROUGHPUT_TARGETS = {"base": 20_000, "xlsr-53": 10_000}
MAX_RELATIVE_ERROR = 1e-4
MIN_COSINE = 0.999
_BATCH_SIZE = 128
_GPU_AUDIO_SECONDS = 8000
_FILES_PER_DIRECTORY = 1000


def make_clips(total_seconds, min_seconds, max_seconds):
    """Return at least `total_seconds` of amplitude-modulated noise, in clips of random length."""
    rng = np.random.default_rng(0)
    clips = []
    while peers.sum_audio_seconds(clips) < total_seconds:
        sample_count = int(rng.uniform(min_seconds, max_seconds) * SAMPLE_RATE)
        envelope = 1.1 + np.sin(np.arange(sample_count, dtype="f4") * rng.uniform(1e-3, 3e-3))
        clips.append(rng.standard_normal(sample_count, "f4") * envelope)
    return clips


def check_parity(model, runner, reference_runner, device_name):
    """Report the error of float32 and of `runner`, and exit unless both are within tolerance."""
    clips = make_clips(1, 0.5, 1) if device_name == "cpu" else make_clips(60, 0.5, 12)
    expected = reference_runner(clips)
    float32_runner = peers.make_embedstore_runner(model, device_name, "float32")
    error = peers.compute_max_relative_error(float32_runner(clips), expected)
    cosine = peers.compute_min_cosine(runner(clips), expected)
    report_figure(
        "float32: maximum relative error", error, MAX_RELATIVE_ERROR, unit="", at_most=True
    )
    report_figure("default precision: minimum cosine similarity", cosine, MIN_COSINE, unit="")
    if not (error <= MAX_RELATIVE_ERROR and cosine >= MIN_COSINE):
        sys.exit("The parity check failed.")


def time_after_warmup(functions):
    time_interleaved(functions, rounds=1)  # the libraries select kernels for each new shape
    return time_interleaved(functions)


def measure_encoder(name, arguments):
    """Report the parity of the architecture `name`, and its throughput from arrays to vectors."""
    is_gpu = arguments.device != "cpu"
    model = peers.make_random_model(name).to(arguments.device)
    runners = {
        "embedstore": peers.make_embedstore_runner(model, arguments.device),
        "plain": peers.make_embedstore_runner(model, arguments.device, backend="flash"),
        "padded": peers.make_padded_runner(model, _BATCH_SIZE),
    }
    check_parity(model, runners["embedstore"], peers.make_unbatched_runner(model), arguments.device)

    model.to(torch.float16 if is_gpu else torch.float32)
    for min_seconds, max_seconds in [(1, 5), (12, 16)] if is_gpu else [(0.5, 1)]:
        clips = make_clips(_GPU_AUDIO_SECONDS if is_gpu else 1, min_seconds, max_seconds)
        seconds = time_after_warmup({key: partial(runners[key], clips) for key in runners})
        throughput = peers.sum_audio_seconds(clips) / seconds["embedstore"]
        report_figure(f"{min_seconds}-{max_seconds} s clips", throughput, unit="s/s")
        report_figure("  speedup from the fused kernels", seconds["plain"] / seconds["embedstore"])
        report_figure(
            f"  speedup over padded batches of {_BATCH_SIZE}",
            seconds["padded"] / seconds["embedstore"],
            2,
        )


def measure_whisper(arguments):
    """Report parity and throughput of Whisper base.

    The transformers baseline encodes 30 s inputs, and its time excludes the spectrogram.
    """
    device_name = arguments.device
    is_gpu = device_name != "cpu"
    model = whisper_peers.make_random_model().to(device_name)
    runner = peers.make_embedstore_runner(model, device_name)
    reference_runner = whisper_peers.make_unpadded_transformers_runner(model)
    check_parity(model, runner, reference_runner, device_name)

    network = whisper_peers.StackedHiddenStates(
        model.to(torch.float16 if is_gpu else torch.float32)
    )
    clips = make_clips(_GPU_AUDIO_SECONDS if is_gpu else 1, 1, 5)
    batch_size = _BATCH_SIZE if is_gpu else 1
    batch_shape = (batch_size, whisper_peers.MEL_BIN_COUNT, whisper_peers.PADDED_FRAME_COUNT)
    padded_batch = torch.zeros(batch_shape, device=device_name, dtype=model.dtype)

    @torch.inference_mode()
    def encode_padded_batch():
        return network(padded_batch).mean(2).cpu()

    seconds = time_after_warmup(
        {"embedstore": partial(runner, clips), "padded": encode_padded_batch}
    )
    report_figure("1-5 s clips", peers.sum_audio_seconds(clips) / seconds["embedstore"], unit="s/s")
    speedup = (seconds["padded"] / batch_size) / (seconds["embedstore"] / len(clips))
    report_figure(f"  speedup over padded batches of {_BATCH_SIZE}", speedup, 2)


def write_corpus(directory, total_seconds):
    """Write distinct 16 kHz WAV files of 2-8 s, and return their total duration in seconds."""
    rng = np.random.default_rng(0)
    signal = (np.concatenate(make_clips(600, 2, 8)) * 2000).astype("<i2")
    lengths = rng.integers(2 * SAMPLE_RATE, 8 * SAMPLE_RATE, max(int(total_seconds / 5), 1))
    starts = rng.integers(len(signal) - lengths)

    def write_clip(index):
        path = directory / str(index // _FILES_PER_DIRECTORY) / f"{index}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes(signal[starts[index] :][: lengths[index]])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_clip, range(len(lengths))))
    os.sync()  # so that writing the corpus back does not slow the first timed process
    return lengths.sum() / SAMPLE_RATE


def run_extract(audio_directory, model_directory, device_name):
    """Time the command in a new process and store, and return a Measurement of its result."""
    store = audio_directory.with_suffix(".store")
    options = ["--model", model_directory, "--device", device_name, "--json"]
    measurement = measure_process(
        sys.executable, "-m", "embedstore.cli", "extract", audio_directory, store, *options
    )
    shutil.rmtree(store)
    return measurement._replace(output=json.loads(measurement.output))


def measure_extract(name, arguments):
    """Report the throughput of the whole command, start-up included, beside `padded_peer`."""
    device_name = arguments.device
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        settings = peers.XLSR_CONFIG if name == "xlsr-53" else {}
        model_directory = peers.save_random_model(directory / "model", **settings)
        audio_directory = directory / "audio"
        total_seconds = 3600 * arguments.hours if device_name != "cpu" else 5
        audio_seconds = write_corpus(audio_directory, total_seconds)

        write_corpus(directory / "clip", 5)
        first_run = run_extract(directory / "clip", model_directory, device_name)
        report_figure("One clip, with the parity check", first_run.seconds, unit="s")
        run = run_extract(audio_directory, model_directory, device_name)
        throughput = run.output["encoded_seconds"] / run.output["encoding_seconds"]
        report_figure(
            f"{audio_seconds / 3600:.0f} hours of 2-8 s WAV files, from files to store",
            audio_seconds / run.seconds,
            THROUGHPUT_TARGETS[name],
            "s/s",
        )
        report_figure("  while encoding", throughput, unit="s/s")

        peer_arguments = [model_directory, audio_directory, directory / "pooled", device_name]
        for peer_name, flags in [("transformers", []), ("torch.compile", ["--compile"])]:
            if flags and not arguments.compile:
                continue
            peer_run = measure_process(
                sys.executable, padded_peer.__file__, *peer_arguments, *flags
            )
            peer_throughput = json.loads(peer_run.output)["throughput"]
            report_figure(f"  speedup over {peer_name}", peer_run.seconds / run.seconds, 2)
            report_figure("    while encoding", throughput / peer_throughput, 2)


def measure_finetuning(arguments):
    clips = make_clips(1, 0.5, 1) if arguments.device == "cpu" else make_clips(600, 1, 5)
    epochs.compare_epochs(peers.make_random_model("base"), clips, arguments.device)


STEPS = {
    "base": partial(measure_encoder, "base"),
    "xlsr": partial(measure_encoder, "xlsr-53"),
    "whisper": measure_whisper,
    "extract-base": partial(measure_extract, "base"),
    "extract-xlsr": partial(measure_extract, "xlsr-53"),
    "finetune": measure_finetuning,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--hours", type=float, default=100, help="of audio for the extract steps")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time the peer of the extract steps with torch.compile",
    )
    arguments = parser.parse_args()
    if unknown_steps := set(arguments.steps) - set(STEPS):
        parser.error(f"unknown steps: {', '.join(sorted(unknown_steps))}")
    if arguments.device != "cpu":
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no CUDA device. Pass --device cpu to check the script.")
        print(torch.cuda.get_device_name(arguments.device), "torch", torch.__version__)
        torch.backends.cudnn.allow_tf32 = False  # the reference must be in full float32
    for name in arguments.steps or STEPS:
        print(f"\n{name}", flush=True)
        STEPS[name](arguments)


if __name__ == "__main__":
    main()
