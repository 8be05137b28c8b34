"""Voice, text and both, on which of eight requests a caller made in HarperValleyBank's calls."""

import pandas as pd
from timing import get_speech_directory, measure_command, report_figure, run_steps

MODALITY_LABELS = {
    "voice": "the voice",
    "text": "the text",
    "both": "both",
    "both_minus_voice": "both minus the voice",
    "both_minus_text": "both minus the text",
}


def write_caller_manifest(path):
    """Write the callers' turns, which are on the left channel, with their human transcripts."""
    directory = get_speech_directory() / "calls"
    turns = pd.read_csv(directory / "turns.csv").query("role == 'participant'")
    turns.assign(path=f"{directory}/" + turns["path"], channel="left").to_csv(path, index=False)
    return path


def measure_calls(directory):
    manifest = write_caller_manifest(directory / "callers.csv")
    store = directory / "calls.store"
    measure_command("extract", manifest, store, "--model", "whisper-tiny", "--last-layer", 2)
    extraction = measure_command("extract", manifest, store, "--model", "text")
    counts = extraction.output["text"]
    report_figure(
        "Callers' turns with words, and without", [counts["segments"], counts["missing"]], unit=""
    )
    report_figure("Adding `--model text` to their store", extraction.seconds, unit="s")
    repeat = measure_command("extract", manifest, store, "--model", "text")
    report_figure("Repeating that command", repeat.seconds, unit="s")

    options = ("--target", "task", "--unit", "call", "--heads", "ridge", "--folds", 4)
    scores = measure_command("sweep", store, *options).output["modalities"]
    for name, label in MODALITY_LABELS.items():
        values = [scores[name]["score"], *scores[name]["interval"]]
        report_figure(f"UAR of 8 tasks from {label}, with its interval", values, unit="")


if __name__ == "__main__":
    run_steps({"calls": measure_calls})
