"""The CPU encoder's throughput and accuracy, against transformers, ONNX Runtime and OpenVINO."""

import warnings
import wave
from functools import partial

import numpy as np
import peers
import torch
import whisper_peers
from timing import (
    MODEL,
    SAMPLE_RATE,
    get_speech_directory,
    report_figure,
    run_steps,
    time_call,
    time_interleaved,
)
from transformers import AutoModel

from embedstore.audio.decoding import decode_audio
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.registry import parse_architecture
from embedstore.encoders.runtime.device import ComputeDevice

# Runner names, which also appear in row labels. embedstore's runners are named by precision.
UNBATCHED = "unbatched transformers"
PADDED_BATCHES = "padded batches"
ONNX = "ONNX Runtime"
ONNX_INT8 = "ONNX Runtime int8"
OPENVINO = "OpenVINO"
OPENVINO_BFLOAT16 = "OpenVINO bfloat16"
PADDED_TRANSFORMERS = "padded transformers"
PADDED_OPENVINO = "padded OpenVINO"
PADDED_CTRANSLATE2 = "padded CTranslate2"
PADDED_EMBEDSTORE = "embedstore's `:padded`"

# A clip that is padded to 30 s costs the same at any length, so a few clips are enough.
_PADDED_CLIP_COUNT = 4


def read_waveform(paths):
    """Yield the 16 kHz mono waveform of each file in `paths`."""
    for path in paths:
        with path.open("rb") as file:
            waveform = decode_audio(file)[MIX_CHANNEL]
        yield waveform.read([(0, waveform.sample_count)])


def write_wav(path, samples):
    """Write `samples` in [-1, 1] as 16 kHz, 16-bit mono, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def list_emodb_files():
    return sorted(get_speech_directory().glob("emodb/audio/*.flac"))


def concatenate_librispeech(file_count=None):
    """Return the first `file_count` LibriSpeech files, or all of them, as one waveform."""
    paths = sorted(get_speech_directory().glob("librispeech/*/*.flac"))[:file_count]
    return np.concatenate(list(read_waveform(paths)))


def iter_workloads(total_seconds):
    """Yield (name, clips) for short, EmoDB and long clips, with about `total_seconds` of each."""
    rng = np.random.default_rng(1)
    emodb_clips = list(read_waveform(rng.permutation(list_emodb_files())))
    speech = concatenate_librispeech(30)

    def split_speech(min_seconds, max_seconds):
        lengths = rng.integers(min_seconds * SAMPLE_RATE, max_seconds * SAMPLE_RATE, 300)
        return np.split(speech, np.cumsum(lengths))

    workloads = {
        "0.5-1.2 s": split_speech(0.5, 1.2),
        "EmoDB": emodb_clips,
        "12-16 s": split_speech(12, 16),
    }
    for name, clips in workloads.items():
        ends = np.cumsum([len(clip) for clip in clips])
        yield name, clips[: np.searchsorted(ends, total_seconds * SAMPLE_RATE) + 1]


def measure_peak_mac_rate():
    """Return the peak float32 matmul throughput of all cores, in multiply-accumulates a second."""
    inputs = torch.randn(1200, 768)
    weight = torch.randn(3072, 768)
    kernels = [lambda x: x @ weight.T]
    if onednn_kernels.has_onednn():
        kernels.append(onednn_kernels.prepack_linear(weight, weight[:, 0].clone(), inputs.dtype))
    device = ComputeDevice("cpu")
    core_count = torch.get_num_threads()
    repeat_count = 8

    def repeat_kernel(kernel):
        device.balance_threads()
        for _ in range(repeat_count):
            kernel(inputs)

    def run_on_all_cores(kernel):
        list(device.map_batches(repeat_kernel, [kernel] * core_count))

    min_seconds = min(time_call(run_on_all_cores, kernel) for kernel in kernels * 3)
    return repeat_count * core_count * len(inputs) * weight.numel() / min_seconds


def measure_throughputs(runners, clips, padded_names=()):
    """Return each runner's throughput in audio seconds a second, and each runner's output.

    The runners in `padded_names` encode only the first _PADDED_CLIP_COUNT clips. Their throughput
    is extrapolated to all of `clips`.
    """
    inputs = {
        name: clips[:_PADDED_CLIP_COUNT] if name in padded_names else clips for name in runners
    }
    outputs = {}

    def record_output(name):
        outputs[name] = runners[name](inputs[name])

    for runner in runners.values():
        runner(clips[:1])  # warm-up
    seconds = time_interleaved({name: partial(record_output, name) for name in runners})
    mean_clip_seconds = peers.sum_audio_seconds(clips) / len(clips)
    throughputs = {name: mean_clip_seconds * len(inputs[name]) / seconds[name] for name in runners}
    return throughputs, outputs


def make_wav2vec2_runners(model, directory, low_precisions):
    with warnings.catch_warnings(action="ignore"):
        onnx_path = peers.export_wav2vec2_onnx(model, directory)
        runners = {
            precision: peers.make_embedstore_runner(model, "cpu", precision)
            for precision in ("float32", *low_precisions)
        }
        runners[UNBATCHED] = peers.make_unbatched_runner(model)
        runners[PADDED_BATCHES] = peers.make_padded_runner(model)
        runners[ONNX] = peers.make_onnx_runner(onnx_path)
        runners[OPENVINO] = peers.make_openvino_runner(onnx_path)
        if low_precisions:
            runners[ONNX_INT8] = peers.make_onnx_runner(peers.quantize_onnx(onnx_path))
        if "bfloat16" in low_precisions:
            runners[OPENVINO_BFLOAT16] = peers.make_openvino_runner(onnx_path, "bf16")
    return runners


def report_low_precision(precision, throughputs, outputs):
    throughput = throughputs[precision]
    report_figure(
        f"  {precision} ({throughput:.1f} s/s): speedup over {UNBATCHED}",
        throughput / throughputs[UNBATCHED],
        2,
    )
    report_figure(
        f"  {precision}: speedup over {ONNX_INT8}", throughput / throughputs[ONNX_INT8], 1.3
    )
    if precision == "bfloat16":
        cosine = peers.compute_min_cosine(outputs[OPENVINO_BFLOAT16], outputs[UNBATCHED])
        report_figure(
            f"  speedup over {OPENVINO_BFLOAT16} (its minimum cosine similarity: {cosine:.3f})",
            throughput / throughputs[OPENVINO_BFLOAT16],
            1.15,
        )
    report_figure(
        f"  {precision}: minimum cosine similarity to float32",
        peers.compute_min_cosine(outputs[precision], outputs[UNBATCHED]),
        0.995 if precision == "bfloat16" else 0.99,
        unit="",
    )


def compare_wav2vec2_runners(model, directory, total_seconds, targets, low_precisions):
    """Report each workload. `targets` maps a workload's name to its speedup over UNBATCHED."""
    runners = make_wav2vec2_runners(model, directory, low_precisions)
    architecture = parse_architecture(model.config.to_dict())
    for workload, clips in iter_workloads(total_seconds):
        throughputs, outputs = measure_throughputs(runners, clips)
        for name in runners:
            error = peers.compute_max_relative_error(outputs[name], outputs[UNBATCHED])
            print(f"  {name:24} {throughputs[name]:6.2f} s/s   relative error {error:.0e}")

        throughput = throughputs["float32"]
        report_figure(
            f"{workload}, float32 ({throughput:.1f} s/s): speedup over {UNBATCHED}",
            throughput / throughputs[UNBATCHED],
            targets.get(workload),
        )
        report_figure(
            f"  speedup over {PADDED_BATCHES}", throughput / throughputs[PADDED_BATCHES], 1
        )
        runtime = max((ONNX, OPENVINO), key=throughputs.get)
        report_figure(
            f"  speedup over the faster runtime, {runtime}", throughput / throughputs[runtime], 1.15
        )
        mac_count = sum(
            architecture.estimate_macs(len(clip), len(clip) // architecture.hop_length)
            for clip in clips
        )
        mac_rate = mac_count * throughput / peers.sum_audio_seconds(clips)
        report_figure(
            "  fraction of peak matrix-multiplication throughput",
            mac_rate / measure_peak_mac_rate(),
            0.9,
            unit="",
        )
        for precision in low_precisions:
            report_low_precision(precision, throughputs, outputs)


def measure_base(directory):
    compare_wav2vec2_runners(
        AutoModel.from_pretrained(MODEL),
        directory,
        total_seconds=56,
        targets={"0.5-1.2 s": 1.7, "EmoDB": 1.35},
        low_precisions=list(filter(ComputeDevice("cpu").supports_precision, ("int8", "bfloat16"))),
    )


def measure_xlsr(directory):
    model = peers.make_random_model("xlsr-53")
    compare_wav2vec2_runners(model, directory, total_seconds=16, targets={}, low_precisions=[])


def measure_wavlm(_directory):
    model = peers.make_random_model("wavlm")
    runners = {
        "float32": peers.make_embedstore_runner(model),
        UNBATCHED: peers.make_unbatched_runner(model),
    }
    for workload, clips in iter_workloads(30):
        throughputs, outputs = measure_throughputs(runners, clips)
        throughput = throughputs["float32"]
        report_figure(
            f"{workload}, float32 ({throughput:.1f} s/s): speedup over {UNBATCHED}",
            throughput / throughputs[UNBATCHED],
            2,
        )
        error = peers.compute_max_relative_error(outputs["float32"], outputs[UNBATCHED])
        report_figure("  maximum relative error", error, 1e-4, unit="", at_most=True)


def measure_whisper(directory):
    model = AutoModel.from_pretrained(whisper_peers.MODEL)
    with warnings.catch_warnings(action="ignore"):
        padded_runners = {
            PADDED_TRANSFORMERS: whisper_peers.make_padded_transformers_runner(model),
            PADDED_OPENVINO: whisper_peers.make_openvino_runner(model, directory, padded=True),
            PADDED_CTRANSLATE2: whisper_peers.make_ctranslate2_runner(directory),
            PADDED_EMBEDSTORE: whisper_peers.make_padded_embedstore_runner(model),
        }
        runners = {
            "float32": peers.make_embedstore_runner(model),
            OPENVINO: whisper_peers.make_openvino_runner(model, directory, padded=False),
            **padded_runners,
        }
    for workload, clips in iter_workloads(120):
        throughputs, outputs = measure_throughputs(runners, clips, padded_runners)
        throughput = throughputs["float32"]
        speedups = {name: throughput / throughputs[name] for name in runners}
        has_targets = workload == "EmoDB"
        report_figure(
            f"{workload}, float32 ({throughput:.0f} s/s): speedup over {PADDED_TRANSFORMERS}",
            speedups[PADDED_TRANSFORMERS],
            20 if has_targets else None,
        )
        runtime = max((PADDED_OPENVINO, PADDED_CTRANSLATE2), key=throughputs.get)
        report_figure(
            f"  speedup over the faster runtime, {runtime}",
            speedups[runtime],
            5 if has_targets else None,
        )
        report_figure("  speedup over unpadded OpenVINO", speedups[OPENVINO], 1)
        report_figure(
            "  maximum relative error against unpadded OpenVINO",
            peers.compute_max_relative_error(outputs["float32"], outputs[OPENVINO]),
            1e-4,
            unit="",
            at_most=True,
        )
        report_figure(f"  speedup over {PADDED_EMBEDSTORE}", speedups[PADDED_EMBEDSTORE])


if __name__ == "__main__":
    run_steps(
        {
            "base": measure_base,
            "xlsr": measure_xlsr,
            "wavlm": measure_wavlm,
            "whisper": measure_whisper,
        }
    )
