"""Fine-tuning: the time of an epoch, XLSR-53's peak memory, and three schedules on EmoDB."""

import epochs
import numpy as np
import peers
from encoder import list_emodb_files, read_waveform, write_wav
from timing import (
    MODEL,
    SAMPLE_RATE,
    get_speech_directory,
    measure_command,
    report_figure,
    run_steps,
)
from transformers import AutoModel


def measure_epoch_speed(_directory):
    paths = np.random.default_rng(0).permutation(list_emodb_files())[:16]
    epochs.compare_epochs(AutoModel.from_pretrained(MODEL), list(read_waveform(paths)), "cpu")


def measure_peak_memory(directory):
    """Train all of XLSR-53's architecture, with random weights, on 10 s clips of noise."""
    model_directory = peers.save_random_model(directory / "model", **peers.XLSR_CONFIG)
    lines = ["path,speaker,y,part"]
    for index, split in enumerate(["train"] * 8 + ["dev", "dev", "test", "test"]):
        noise = np.random.default_rng(index).normal(0, 0.1, 10 * SAMPLE_RATE)
        write_wav(directory / f"{index}.wav", noise)
        lines.append(f"{index}.wav,{index},{index % 2},{split}")
    manifest = directory / "manifest.csv"
    manifest.write_text("\n".join(lines))

    store = directory / "store"
    measure_command("extract", manifest, store, "--model", model_directory)
    options = ["--target=y", "--folds=part", "--schedule=full:1", "--accumulate=1", "--depth=all"]
    peak_gb = measure_command("finetune", store, *options).peak_gb
    report_figure("XLSR-53 on 10 s clips: peak memory", peak_gb, 12, "GB", at_most=True)


def measure_schedules(store):
    measure_command("extract", get_speech_directory() / "emodb/labels.csv", store, "--model", MODEL)
    for schedule in ("head:20", "full:2", "head:20,full:2,head:20"):
        result, seconds, _ = measure_command(
            "finetune", store, "--target", "emotion", "--schedule", schedule
        )
        validation_scores = ", ".join(
            f"{phase['validation']:.3f}{'*' if phase['chosen'] else ''}"
            for phase in result["phases"]
        )
        report_figure(
            f"{schedule} ({seconds:.0f} s; validation {validation_scores}): test UAR",
            result["headline"]["segment"]["uar"],
            unit="",
        )


if __name__ == "__main__":
    run_steps(
        {"speed": measure_epoch_speed, "memory": measure_peak_memory, "emodb": measure_schedules}
    )
