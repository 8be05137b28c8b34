"""Listing a full-size mock DAIC-WOZ, and a manifest of a million rows. Both are synthetic."""

import sys
import zipfile

from timing import measure_command, measure_process, report_figure, run_steps

MANIFEST_ROW_COUNT = 1_000_000
PARSE_SCRIPT = """
import pathlib, sys
from embedstore.corpora import ReadOptions, label_spelling, list_source
from embedstore.message_log import MessageLog
source = list_source(pathlib.Path(sys.argv[1]), None, ReadOptions(), MessageLog())
label_spelling.validate_spelling(source.listing.segments, "", numbered=True)
assert len(source.listing.segments) == int(sys.argv[2])
"""
PANDAS_SCRIPT = "import sys, pandas; pandas.read_csv(sys.argv[1], dtype=str)"


def write_mock_daic_woz(directory):
    """Write one zip for each participant, and a label table. Return the number of zips."""
    lines = ["start_time\tstop_time\tspeaker\tvalue"]
    for index in range(346):
        start = index * 2.7
        speaker = "Participant" if index % 2 else "Ellie"
        lines.append(f"{start:.3f}\t{start + 2:.3f}\t{speaker}\tsome words")
    transcript = "\r\n".join(lines)

    participants = sorted(set(range(300, 493)) - {342, 394, 398, 460})
    for participant in participants:
        with (directory / f"{participant}_P.zip").open("wb") as file:
            # A sparse region stands in for the video features that make up most of each zip.
            file.seek(450_000_000)
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr(f"{participant}_AUDIO.wav", "not audio, so decoding it would fail")
                archive.writestr(f"{participant}_TRANSCRIPT.csv", transcript)
    label_lines = [f"{participant},{participant % 25}" for participant in participants]
    label_path = directory / "train_split_Depression_AVEC2017.csv"
    label_path.write_text("\n".join(["Participant_ID,PHQ8_Score", *label_lines]))
    return len(participants)


def measure_daic_woz_listing(directory):
    zip_count = write_mock_daic_woz(directory)
    dry_run = measure_command("extract", directory, "--dry-run")
    label = f"Listing {zip_count} zips, {dry_run.output['segments']:,} segments"
    report_figure(label, dry_run.seconds, 5, "s", at_most=True)


def measure_manifest_parsing(directory):
    path = directory / "million.csv"
    with path.open("w") as file:
        file.write("path,speaker,start,end,group,score\n")
        for row in range(MANIFEST_ROW_COUNT):
            speaker = f"{row // 100:05}"
            start = row % 97 + 0.25
            file.write(
                f"{speaker}/{row:07}.wav,{speaker},{start},{start + 3},g{row % 3},{row % 25}\n"
            )
    parsing = measure_process(sys.executable, "-c", PARSE_SCRIPT, path, MANIFEST_ROW_COUNT)
    report_figure("Parsing a million rows", parsing.seconds, 10, "s", at_most=True)
    report_figure("  peak memory", parsing.peak_gb, 1, "GB", at_most=True)
    baseline = measure_process(sys.executable, "-c", PANDAS_SCRIPT, path)
    report_figure("  pandas.read_csv alone, with no validation", baseline.seconds, unit="s")


if __name__ == "__main__":
    run_steps({"daic_woz": measure_daic_woz_listing, "manifest": measure_manifest_parsing})
