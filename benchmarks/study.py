"""The time from audio files to scores for all 13 layers, against a baseline script and Nkululeko.

Nkululeko runs in the environment `.venv-peers`, which `make bench` creates.
"""

import contextlib
import time
from pathlib import Path

import pandas as pd
from service import TRANSFORMERS_SCRIPT
from timing import (
    MODEL,
    get_speech_directory,
    measure_command,
    measure_process,
    report_figure,
    run_steps,
)

_NKULULEKO_PYTHON = Path(__file__).resolve().parent.parent / ".venv-peers/bin/python"
_NKULULEKO_CONFIG = """
[EXP]
root = {directory}
name = layer{layer}
[DATA]
databases = ['emodb']
emodb = {directory}/nkululeko.csv
emodb.type = csv
emodb.absolute_path = True
emodb.split_strategy = speaker_split
target = emotion
[FEATS]
type = ['wav2vec2-base-960h']
wav2vec2.layer = {layer}
scale = standard
[MODEL]
type = svm
"""


def time_extract_and_sweep(manifest, store, *sweep_options):
    extract = measure_command("extract", manifest, store, "--model", MODEL)
    sweep = measure_command("sweep", store, "--target", "emotion", *sweep_options)
    return extract.seconds + sweep.seconds


def compute_sweep_uar(store, *options):
    result = measure_command("sweep", store, "--target", "emotion", *options).output
    return result["headline"]["segment"]["uar"]


def compare_with_script(directory):
    manifest = get_speech_directory() / "emodb/labels.csv"
    baseline_seconds = measure_process(*TRANSFORMERS_SCRIPT, "study", manifest).seconds

    seconds = time_extract_and_sweep(manifest, directory / "logistic", "--heads", "logistic")
    report_figure(
        f"EmoDB, logistic regression on each layer ({seconds:.0f} s): "
        "speedup over the baseline script",
        baseline_seconds / seconds,
        2,
    )

    seconds = time_extract_and_sweep(manifest, directory / "default")
    default_uar = measure_command("runs", directory / "default").output["runs"][0]["score"]
    report_figure(
        f"  with the default sweep's nine heads instead ({seconds:.0f} s)",
        baseline_seconds / seconds,
    )

    store = directory / "fastest"
    start_time = time.perf_counter()
    measure_command("extract", manifest, store, "--model", "whisper-base", "--last-layer", 3)
    uar = compute_sweep_uar(store, "--heads", "ridge")
    seconds = time.perf_counter() - start_time
    report_figure(
        f"  with the fastest documented settings ({seconds:.1f} s)", baseline_seconds / seconds, 8
    )
    report_figure(
        f"  UAR with those settings ({uar:.3f}): points below the default",
        100 * (default_uar - uar),
        2,
        unit="",
        at_most=True,
    )


def measure_whisper_uar(directory):
    manifest = get_speech_directory() / "emodb/labels.csv"
    for model in ("whisper-base", "whisper-base:padded"):
        store = directory / model
        measure_command("extract", manifest, store, "--model", model)
        uar = compute_sweep_uar(store)
        report_figure(f"EmoDB, the default sweep of `{model}`: UAR", uar, 0.93, unit="")


def compare_with_nkululeko(directory):
    """Use a quarter of EmoDB, since Nkululeko extracts features again for each layer."""
    corpus_directory = get_speech_directory() / "emodb"
    table = pd.read_csv(corpus_directory / "labels.csv", dtype=str)[::4]
    table["path"] = f"{corpus_directory}/" + table["path"]
    manifest = directory / "embedstore.csv"
    table.to_csv(manifest, index=False)
    table.rename(columns={"path": "file"}).to_csv(directory / "nkululeko.csv", index=False)

    config_path = directory / "run.ini"
    baseline_seconds = 0
    with contextlib.chdir(directory):
        for layer in range(13):
            config_path.write_text(_NKULULEKO_CONFIG.format(directory=directory, layer=layer))
            baseline_seconds += measure_process(
                _NKULULEKO_PYTHON, "-m", "nkululeko.nkululeko", "--config", config_path
            ).seconds

    seconds = time_extract_and_sweep(manifest, directory / "store")
    report_figure(
        f"A quarter of EmoDB, the default sweep ({seconds:.0f} s): speedup over Nkululeko",
        baseline_seconds / seconds,
        10,
    )


if __name__ == "__main__":
    run_steps(
        {
            "script": compare_with_script,
            "whisper": measure_whisper_uar,
            "nkululeko": compare_with_nkululeko,
        }
    )
