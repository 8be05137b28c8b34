"""The same audio under another id: recall and false pairs on real speech, and the scaling."""

import os
import shutil
import time
from itertools import combinations

import av
import numpy as np
import pandas as pd
from timing import SAMPLE_RATE, get_speech_directory, report_figure, run_steps

import embedstore
from embedstore.audio.decoding import decode_audio
from embedstore.search.copies.hamming import find_similar_codes
from embedstore.search.copies.shared_audio import find_shared_audio

# The file suffix, codec, sample rate and bit rate of each kind of copy.
FORMATS = {
    "WAV": (".wav", "pcm_s16le", 16_000, None),
    "MP3 at 32 kbit/s": (".mp3", "libmp3lame", 22_050, 32_000),
    "AAC at 32 kbit/s": (".m4a", "aac", 16_000, 32_000),
    "Opus at 24 kbit/s": (".opus", "libopus", 48_000, 24_000),
    "Opus at 12 kbit/s": (".opus", "libopus", 48_000, 12_000),
    "mu-law at 8 kHz": (".wav", "pcm_mulaw", 8000, None),
}
CORPUS_PATTERNS = {
    "als": "als/*/*.flac",
    "emodb": "emodb/audio/*",
    "speechocean": "speechocean/*/*",
    "calls": "calls/audio/*",
}
_COPIES_PER_FORMAT = 24
_ANCHORS_PER_SEGMENT = 16


def read_waveform(path):
    with path.open("rb") as file:
        (waveform,) = decode_audio(file).values()
    return waveform.read([(0, waveform.sample_count)])


def write_copy(path, samples, format_name):
    """Encode the 16 kHz `samples` as `FORMATS[format_name]`, and return the file's path."""
    suffix, codec, sample_rate, bit_rate = FORMATS[format_name]
    path = path.with_suffix(suffix)
    with av.open(path, "w") as container:
        options = {"b": str(bit_rate)} if bit_rate else {}
        stream = container.add_stream(codec, sample_rate, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def _write_copies(paths, directory, is_trimmed):
    """Return a table of copies of a sample of `paths`, in each format."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    rows = []
    for format_name in FORMATS:
        for original in rng.permutation(len(paths))[: min(_COPIES_PER_FORMAT, len(paths) // 4)]:
            samples = read_waveform(paths[original])
            if is_trimmed:
                start, end = (rng.uniform([0.05, 0.8], [0.2, 0.95]) * len(samples)).astype(int)
                samples = samples[start:end] * rng.uniform(0.1, 0.9)
            path = write_copy(directory / str(len(rows)), samples, format_name)
            rows.append({"path": path, "original": original, "format": format_name})
    return pd.DataFrame(rows)


def get_cpu_seconds():
    """Return the CPU time of this process, and of its workers that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _find_pairs(store_path):
    """Return the pairs of row numbers that share audio, and the CPU seconds that this took."""
    store = embedstore.open(store_path)
    start_time = get_cpu_seconds()
    shared_audio = find_shared_audio(store, np.ones(len(store.segments), bool))
    pairs = {tuple(sorted(map(int, ids))) for ids in shared_audio.reasons}
    return pairs, get_cpu_seconds() - start_time


def _report_accuracy(label, pairs, clips):
    copies = clips[clips["format"].notna()]
    copy_pairs = zip(copies["original"], copies.index, strict=True)
    is_found = pd.Series([pair in pairs for pair in copy_pairs])
    recalls = is_found.groupby(copies["format"].to_numpy(), sort=False).mean()
    expected_pairs = {
        pair for _, group in clips.groupby("original") for pair in combinations(group.index, 2)
    }
    report_figure(f"{label}: recall", recalls.tolist(), unit="")
    report_figure("  false pairs", len(pairs - expected_pairs), 0, "", at_most=True)


def _extract_clips(paths, directory, is_trimmed, model):
    """Extract `paths` and their copies, each under its own id, so that any other pair is false."""
    originals = pd.DataFrame({"path": paths, "original": range(len(paths))})
    copies = _write_copies(paths, directory, is_trimmed)
    clips = pd.concat([originals, copies], ignore_index=True)
    manifest = clips[["path"]].assign(speaker=clips.index.astype(str))
    embedstore.extract(manifest, directory.with_suffix(".store"), model=model)
    return clips


def measure_accuracy(directory):
    """Search trimmed and rescaled copies in each format."""
    print("Recall is listed for:", ", ".join(FORMATS))
    for corpus, pattern in CORPUS_PATTERNS.items():
        paths = sorted(get_speech_directory().glob(pattern))
        clips = _extract_clips(paths, directory / corpus, is_trimmed=True, model="mfcc")
        store_path = directory / f"{corpus}.store"
        pairs, seconds = _find_pairs(store_path)
        _report_accuracy(f"{corpus}, trimmed copies in six formats", pairs, clips)
        audio_seconds = embedstore.open(store_path).segments["duration"].sum()
        report_figure(
            "  first search, audio for each CPU second", audio_seconds / seconds, unit="s"
        )
        report_figure("  later searches", 1000 * _find_pairs(store_path)[1], unit="ms")


def measure_accuracy_without_audio(directory):
    """Search untrimmed copies whose files have been deleted."""
    for corpus, model in (("als", "whisper-tiny"), ("emodb", "mfcc")):
        paths = sorted(get_speech_directory().glob(CORPUS_PATTERNS[corpus]))
        clips = _extract_clips(paths, directory / corpus, is_trimmed=False, model=model)
        shutil.rmtree(directory / corpus)
        pairs, _ = _find_pairs(directory / f"{corpus}.store")
        _report_accuracy(f"{corpus}, {model}, deleted copies in six formats", pairs, clips)


def measure_scaling(_directory):
    """Time the search, the only step that is not linear, on synthetic fingerprints.

    Each of 1,000 segments has a copy in which 15% of the bits differ, as in MP3 copies of vowels.
    """
    rng = np.random.default_rng(0)
    for segment_count in (10_000, 100_000, 1_000_000):
        codes = rng.integers(0, 256, (segment_count * _ANCHORS_PER_SEGMENT, 32), np.uint8)
        copied_count = 1000 * _ANCHORS_PER_SEGMENT
        bit_errors = np.packbits(rng.random((copied_count, 256)) < 0.15, axis=1)
        codes[-copied_count:] = codes[:copied_count] ^ bit_errors
        segments = np.arange(len(codes), dtype=np.int32) // _ANCHORS_PER_SEGMENT
        start_time = time.process_time()
        first, second, _ = find_similar_codes(codes, segments, np.ones(len(codes), bool), 90)
        microseconds = 1e6 * (time.process_time() - start_time) / segment_count
        found_segments = segments[first[second - first == len(codes) - copied_count]]
        report_figure(f"{segment_count:,} synthetic segments, for each", microseconds, unit="us")
        report_figure("  recall", len(np.unique(found_segments)) / 1000, unit="")


if __name__ == "__main__":
    run_steps(
        {
            "accuracy": measure_accuracy,
            "vectors": measure_accuracy_without_audio,
            "scaling": measure_scaling,
        }
    )
