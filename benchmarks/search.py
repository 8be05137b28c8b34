"""Similar speakers: quality on real speech, and speed at 1,000,000 synthetic segments."""

import statistics
import time
from collections import defaultdict
from functools import partial

import campplus_peer
import faiss
import numpy as np
import pandas as pd
from encoder import read_waveform
from store import SEGMENTS_PER_SPEAKER, make_narrow_store
from timing import (
    MODEL,
    SAMPLE_RATE,
    get_speech_directory,
    measure_command,
    report_figure,
    run_steps,
    time_interleaved,
)

import embedstore
from embedstore.search.neighbours import Neighbours

SEGMENT_COUNT = 1_000_000


def _extract_store(source, store, *options, model=MODEL):
    measure_command("extract", source, store, *options, "--model", model)
    return store


def measure_search_quality(model, max_eers, directory):
    """`max_eers` has the target equal error rate of some corpora."""
    for corpus, source, options in (
        ("speechocean", "speechocean/labels.csv", []),
        ("LibriSpeech", "librispeech", ["--pattern", "{speaker}/*"]),
        ("EmoDB", "emodb/labels.csv", []),
    ):
        source_path = get_speech_directory() / source
        store = _extract_store(source_path, directory / corpus, *options, model=model)
        result = embedstore.similar(store, evaluate=True)
        report_figure(f"{corpus}: nearest-clip accuracy", result["top1"], unit="")
        report_figure("  equal error rate", result["eer"], max_eers.get(corpus), "", at_most=True)


def measure_campplus(directory):
    """Compare CAM++ with the plain torch model on the same clips, and measure its search."""
    path = campplus_peer.fetch_test_checkpoint()
    audio_paths = sorted((get_speech_directory() / "speechocean").glob("*/*.flac"))[::6]
    waveforms = list(read_waveform(audio_paths))
    peer = campplus_peer.PlainCampplus(path)
    embedstore.embed(waveforms[0], model=path)
    seconds = time_interleaved(
        {
            "embedstore": lambda: embedstore.embed(waveforms, model=path),
            "plain": lambda: [peer.embed_waveform(waveform) for waveform in waveforms],
        }
    )
    audio_seconds = sum(map(len, waveforms)) / SAMPLE_RATE
    report_figure("`embed` with CAM++", audio_seconds / seconds["embedstore"], unit="s/s")
    report_figure("  speedup over plain torch", seconds["plain"] / seconds["embedstore"], 2)
    measure_search_quality(path, {"speechocean": 0.005, "EmoDB": 0.11}, directory)


def measure_duplicate_detection(directory):
    """Search one clip of each speechocean speaker, alone and with a second under another id."""
    store = _extract_store(get_speech_directory() / "speechocean/labels.csv", directory / "all")
    clips_by_speaker = embedstore.open(store).segments[["path", "speaker"]].groupby("speaker")
    first_clips = clips_by_speaker.nth(0)
    second_clips = clips_by_speaker.nth(1)
    renamed_clips = second_clips.assign(speaker=second_clips["speaker"] + "b")

    def find_duplicate_pairs(name, clips):
        manifest = directory / f"{name}.csv"
        clips.to_csv(manifest, index=False)
        result = embedstore.similar(_extract_store(manifest, directory / name), duplicates=True)
        return [pair["speakers"] for pair in result["duplicates"]]

    distinct_pairs = find_duplicate_pairs("distinct", first_clips)
    pairs = find_duplicate_pairs("duplicated", pd.concat([first_clips, renamed_clips]))
    true_count = sum(first.rstrip("b") == second.rstrip("b") for first, second in pairs)
    report_figure("64 speakers, each under two ids with one clip: true pairs", true_count, unit="")
    report_figure("  false pairs", len(pairs) - true_count, unit="")
    report_figure("64 speakers under one id each: false pairs", len(distinct_pairs), unit="")


def measure_search_speed(directory):
    store_path, _ = make_narrow_store(directory, SEGMENT_COUNT)
    for label, speaker in (
        ("Building the index, by command", 0),
        ("The command, once it is built", 1),
    ):
        seconds = measure_command("similar", store_path, "--speaker", speaker).seconds
        report_figure(label, seconds, unit="s")

    store = embedstore.open(store_path)
    search = Neighbours(store, store.features())
    exact_index = faiss.IndexFlatIP(search.index.transform.output_dim)
    exact_index.add(search.index.get_vectors(np.arange(SEGMENT_COUNT)))
    durations = defaultdict(list)

    def run_timed(name, function, *arguments, **options):
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        durations[name].append(time.perf_counter() - start_time)
        return result

    recalls = []
    for row in np.random.default_rng(0).integers(0, SEGMENT_COUNT, 100):
        speaker = row // SEGMENTS_PER_SPEAKER
        query = search.index.get_vectors(np.array([row]))
        _, (exact_rows,) = run_timed("exact", exact_index.search, query, SEGMENTS_PER_SPEAKER + 10)
        neighbours = run_timed(
            "segments", search.search_by_segment, f"synthetic/{row}", k=10, segments=True
        )
        run_timed("speakers", search.of_speaker, str(speaker), k=10)
        neighbour_rows = [int(neighbour["id"].partition("/")[2]) for neighbour in neighbours]
        expected_rows = exact_rows[exact_rows // SEGMENTS_PER_SPEAKER != speaker][:10]
        recalls.append(np.isin(neighbour_rows, expected_rows).mean())

    median_ms = {name: 1000 * statistics.median(seconds) for name, seconds in durations.items()}
    report_figure("A warm query for speakers", median_ms["speakers"], 10, "ms", at_most=True)
    report_figure(
        "A warm query for other speakers' segments", median_ms["segments"], 10, "ms", at_most=True
    )
    report_figure("  recall@10 against exact search", np.mean(recalls), 0.95, "")
    report_figure("  speedup over FAISS's exact index", median_ms["exact"] / median_ms["segments"])


if __name__ == "__main__":
    run_steps(
        {
            "quality": partial(measure_search_quality, MODEL, {"speechocean": 0.03}),
            "campplus": measure_campplus,
            "duplicates": measure_duplicate_detection,
            "million": measure_search_speed,
        }
    )
