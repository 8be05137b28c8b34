"""From audio files to stored vectors: values, reuse, invalid input and interruption."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import embedstore
from embedstore import CoverageError, SourceError, StoreError, UsageError
from embedstore.audio import decoding, fingerprints
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.store.feature_sets import FeatureSetWriter
from helpers.audio import encode_wav, make_noise, write_audio
from helpers.files import get_modification_times, write_file
from helpers.media import encode_audio_file
from helpers.models import compute_reference_states, compute_relative_error
from helpers.results import has_note

KILL_ON_SIXTH_FLUSH_SCRIPT = """
import os, signal, sys
import embedstore
from embedstore.extraction import part_buffer
from embedstore.store.feature_sets import FeatureSetWriter

original_flush = FeatureSetWriter.flush
flush_count = 0

def flush_or_kill(writer):
    global flush_count
    if writer.buffered_bytes:
        flush_count += 1
    if flush_count == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    original_flush(writer)

part_buffer.FLUSH_INTERVAL_SECONDS = 0
FeatureSetWriter.flush = flush_or_kill
source, store, model = sys.argv[1:]
embedstore.extract(source, store, model=model, frames=1, device="cpu")
"""


def record_calls(monkeypatch, module, function_name):
    """Return a list that receives the positional arguments of each call to the function."""
    calls = []
    original_function = getattr(module, function_name)

    def record_and_call(*arguments, **options):
        calls.append(arguments)
        return original_function(*arguments, **options)

    monkeypatch.setattr(module, function_name, record_and_call)
    return calls


@pytest.fixture
def decode_calls(monkeypatch):
    return record_calls(monkeypatch, decoding, "decode_audio")


def assert_counts(result, *, segments, encoded, reused=0, skipped=0):
    assert result["segments"] == segments
    assert result["encoded"] == encoded
    assert result["reused"] == reused
    assert len(result["skipped"]) == skipped


def assert_pooled_statistics(features, row_index, layer, expected_states):
    for statistic in ("mean", "std", "max"):
        expected = getattr(expected_states, statistic)(0)
        assert compute_relative_error(features.pooled(layer, statistic)[row_index], expected) < 1e-4


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_stored_values_match_transformers(
    extract, corpus, store, clip_waveforms, tiny_model, format
):
    result = extract(corpus, pattern="{speaker}/*.wav", frames="0,-1", format=format)
    assert_counts(result, segments=3, encoded=3)
    assert result["audio_seconds"] == pytest.approx(4.9)
    reader = embedstore.open(store)
    segments = reader.segments
    features = reader.features()
    assert segments["id"].tolist() == ["corpus/a/1.wav", "corpus/a/2.wav", "corpus/b/1.wav"]
    assert segments["speaker"].tolist() == ["a", "a", "b"]
    assert segments["duration"].tolist() == [0.7, 3, 1.2]
    assert segments["end"].tolist() == [0.7, 3, 1.2]
    for row_index, waveform in enumerate(clip_waveforms):
        expected_states = compute_reference_states(tiny_model, waveform)
        for layer in range(3):
            assert_pooled_statistics(features, row_index, layer, expected_states[layer])
        frames = features.frames(segments["id"][row_index], 2)
        assert compute_relative_error(frames, expected_states[2]) < 1e-3
    assert embedstore.info(store)["feature_sets"][0]["formats"] == [format]
    assert store.stat().st_mode & 0o077 == 0


def test_segment_longer_than_context_is_pooled_over_equal_chunks(
    extract, corpus, store, tiny_model
):
    waveform = np.concatenate([make_noise(3, 1), np.zeros(48_000, "f4"), make_noise(1, 2, 0.4)])
    extract(write_file(corpus / "long.wav", waveform), context=2, frames=1)
    expected_states = np.concatenate(
        [compute_reference_states(tiny_model, chunk)[1] for chunk in np.split(waveform, 4)]
    )
    features = embedstore.open(store).features()
    assert_pooled_statistics(features, 0, 1, expected_states)
    assert compute_relative_error(features.frames(0, 1), expected_states) < 1e-3


def test_spans_and_channels_are_cut_from_one_decode(
    extract, corpus, store, tiny_model, decode_calls
):
    stereo = np.stack([make_noise(3, 1), make_noise(3, 2)], axis=1)
    path = write_file(corpus / "a.wav", stereo)
    rows = f"a.wav,0.5,1.5,0\n{path},1,,right\na.wav,,2,\na.wav,2,3.05,1\n"
    extract(write_file(corpus / "m.csv", "path,start,end,channel\n" + rows))
    reader = embedstore.open(store)
    waveforms = [
        stereo[8000:24000, 0],
        stereo[16000:, 1],
        stereo[:32000].mean(1),
        stereo[32000:, 1],
    ]
    for vector, waveform in zip(reader.features().pooled(2), waveforms, strict=True):
        expected = compute_reference_states(tiny_model, waveform)[2].mean(0)
        assert compute_relative_error(vector, expected) < 1e-4
    assert reader.segments[["start", "end"]].values.tolist() == [[0.5, 1.5], [1, 3], [0, 2], [2, 3]]
    assert len(decode_calls) == 1


def test_500_windows_and_two_models_share_one_decode(
    extract, corpus, store, tiny_model, tiny_xlsr_model, decode_calls
):
    waveform = make_noise(50.1)
    path = write_file(corpus / "a.wav", waveform)
    result = extract(path, window=0.2, hop=0.1, model=[tiny_model, tiny_xlsr_model, tiny_model])
    assert_counts(result, segments=500, encoded=500)
    assert len(decode_calls) == 1
    reader = embedstore.open(store)
    for model in (tiny_model, tiny_xlsr_model):
        expected = compute_reference_states(model, waveform[498 * 1600 : 500 * 1600])[2].mean(0)
        assert compute_relative_error(reader.features(model.name).pooled(2)[498], expected) < 1e-4
    with pytest.raises(UsageError, match="tiny, tiny-xlsr"):
        reader.features()


def test_second_run_decodes_and_writes_nothing(
    extract, corpus, store, clip_waveforms, decode_calls
):
    extract(corpus, window=1)
    modification_times = get_modification_times(store)
    decode_calls.clear()
    assert_counts(extract(corpus, window=1), segments=5, encoded=0, reused=5)
    assert get_modification_times(store) == modification_times
    assert decode_calls == []


def test_only_a_replaced_file_is_fingerprinted_again(
    extract, corpus, store, clip_waveforms, tiny_model, monkeypatch
):
    monkeypatch.setattr(fingerprints, "_TIMESTAMP_RESOLUTION_NS", 0)
    extract(corpus)
    probe_calls = record_calls(monkeypatch, decoding, "probe_audio")
    path = corpus / "a/1.wav"
    original_stat = path.stat()
    time.sleep(0.02)
    # The replacement has the same size, inode and modification time.
    write_audio(path, make_noise(0.7, 9))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert_counts(extract(corpus), segments=3, encoded=1, reused=2)
    assert len(probe_calls) == 1
    vectors = embedstore.open(store).features().pooled(1)
    assert len(vectors) == 3
    expected = compute_reference_states(tiny_model, make_noise(0.7, 9))[1].mean(0)
    assert compute_relative_error(vectors[0], expected) < 1e-4


def test_adding_frames_writes_only_the_frames(extract, corpus, store, clip_waveforms, tiny_model):
    extract(corpus, format="hdf5")
    with pytest.raises(CoverageError, match="frames=1"):
        embedstore.open(store).features().frames(0, 1)
    assert extract(corpus, frames="1")["encoded"] == 3
    features = embedstore.open(store).features()
    parts = features.coverage.parts
    assert sorted(sorted(part.array_names) for part in parts) == [["frames/1"], ["pooled"]]
    assert {part.path.suffix for part in parts} == {".h5"}
    expected_states = compute_reference_states(tiny_model, clip_waveforms[1])[1]
    assert compute_relative_error(features.frames(1, 1), expected_states) < 1e-3
    assert extract(corpus, frames=[1])["encoded"] == 0


def test_partial_coverage_error_suggests_selecting_covered_rows(
    extract, corpus, store, clip_waveforms, tiny_xlsr_model
):
    extract(corpus / "a")
    extract(corpus / "b", model=tiny_xlsr_model)
    features = embedstore.open(store).features("tiny")
    with pytest.raises(CoverageError, match=r"1 of 3 .*'b/1.wav'.*covered\('pooled'\)"):
        features.pooled(1)
    assert features.pooled(1, rows=features.covered()).shape == (2, 32)


def test_unusable_audio_is_skipped_with_its_path_and_reason(extract, corpus, store):
    waveform_with_nan = make_noise(1)
    waveform_with_nan[500] = np.nan
    encode_audio_file(corpus / "nan.wav", waveform_with_nan, 16_000)
    write_file(corpus / "zero.wav", np.zeros(8000, "f4"))
    write_audio(corpus / "399.wav", make_noise(399 / 16_000))
    write_audio(corpus / "400.wav", make_noise(400 / 16_000))
    write_file(corpus / "empty.wav", b"")
    write_file(corpus / "header.wav", encode_wav(make_noise(0)))
    write_file(corpus / "cut.wav", encode_wav(make_noise(2))[:30_000])
    write_file(corpus / "text.wav", "not audio at all")
    write_audio(corpus / "good.wav", make_noise(1))
    os.mkfifo(corpus / "pipe.wav")
    reasons_by_row = {
        "nan.wav,,,": "NaN",
        "zero.wav,,,": "silent",
        "399.wav,,,": "too short: 399 samples",
        "empty.wav,,,": "empty",
        "header.wav,,,": "too short",
        "cut.wav,,,": "truncated",
        "text.wav,,,": "not audio",
        "gone.wav,,,": "no such file",
        "pipe.wav,,,": "not a file",
        "good.wav,0.5,4,": "past the end",
        "good.wav,0.5,0.2,": "ends it before it starts",
        "good.wav,,,3": "no channel 3",
    }
    lines = ["path,start,end,channel", *reasons_by_row, "400.wav", "good.wav"]
    manifest = write_file(corpus / "m.csv", "\n".join(lines))
    for encoded_count in (2, 0):
        result = extract(manifest, frames=0)
        assert_counts(
            result,
            segments=2,
            encoded=encoded_count,
            reused=2 - encoded_count,
            skipped=len(reasons_by_row),
        )
        for row, expected_reason in reasons_by_row.items():
            path = str(corpus / row.split(",")[0])
            reasons = [item["reason"] for item in result["skipped"] if item["path"] == path]
            assert any(expected_reason in reason for reason in reasons), row
    features = embedstore.open(store).features()
    assert np.isfinite(features.pooled(2, "mean+std+max")).all()
    assert features.frames("corpus/400.wav", 0).shape == (1, 32)
    assert embedstore.info(store)["sources"][0]["finished"]


def test_file_that_changes_between_hashing_and_decoding_is_skipped(
    extract, corpus, clip_waveforms, monkeypatch
):
    original_select = FeatureSetTarget.select_feature_set

    def overwrite_and_select(target, keys):
        write_audio(corpus / "a/1.wav", make_noise(2, 7))
        return original_select(target, keys)

    monkeypatch.setattr(FeatureSetTarget, "select_feature_set", overwrite_and_select)
    result = extract(corpus)
    assert_counts(result, segments=2, encoded=2, skipped=1)
    assert "changed while" in result["skipped"][0]["reason"]


def test_identical_audio_is_encoded_once_listed_twice_and_reported(extract, corpus, store):
    for speaker in ("007", "7"):
        write_audio(corpus / speaker / "x.wav", make_noise(1))
    result = extract(corpus, pattern="{speaker}/*")
    assert_counts(result, segments=2, encoded=1, reused=1)
    assert any("Identical audio" in note and "'007', '7'" in note for note in result["notes"])
    first_vector, second_vector = embedstore.open(store).features().pooled(1)
    np.testing.assert_array_equal(first_vector, second_vector)


def test_insufficient_disk_space_raises_before_decoding(
    extract, corpus, clip_waveforms, monkeypatch, decode_calls
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20_000))
    with pytest.raises(StoreError, match=r"needs about .* 20 kB is free"):
        extract(corpus, frames="all")
    assert not decode_calls


def test_dry_run_estimates_match_the_store(extract, corpus, store, clip_waveforms, decode_calls):
    options = {"pattern": "{speaker}/{take}.wav", "frames": "all", "window": 1}
    estimate = extract(corpus, dry_run=True, **options)
    assert not store.exists()
    assert not decode_calls
    extract(corpus, **options)
    info = embedstore.info(store)
    for key in ("segments", "speakers", "audio_seconds", "labels"):
        assert estimate[key] == info[key]
    assert estimate["disk_bytes"] == pytest.approx(info["feature_sets"][0]["bytes"], rel=0.05)


def test_directory_that_is_not_a_store_is_not_modified(extract, corpus, clip_waveforms):
    modification_times = get_modification_times(corpus)
    with pytest.raises(StoreError, match="not a store"):
        extract(corpus, store_path=corpus)
    assert get_modification_times(corpus) == modification_times


@pytest.mark.parametrize(
    "options",
    [
        {"frames": "3"},
        {"frames": "x"},
        {"hop": 1},
        {"window": 0},
        {"window": float("nan")},
        {"join": 2},
        {"precision": "int4"},
        {"context": 0.1},
        {"pattern": "{speaker"},
        {"corpus": "timit"},
    ],
    ids=str,
)
def test_invalid_options_create_no_store(extract, corpus, store, clip_waveforms, options):
    with pytest.raises(UsageError):
        extract(corpus, **options)
    assert not store.exists()


def test_pattern_selects_files_and_parses_their_labels(extract, corpus, store):
    for seed, name in enumerate(["x/03a01F.WAV", "x/y/NAb02N.wav", "z.wav", "x/._03a01F.wav"]):
        write_audio(corpus / name, make_noise(0.5, seed))
    result = extract(corpus, pattern="x/**/{Speaker:2}{text:3}{emotion}.wav")
    assert has_note(result, "leaves out 1 file: 'z.wav'")
    labels = embedstore.open(store).segments[["speaker", "text", "emotion"]]
    assert labels.values.tolist() == [["03", "a01", "F"], ["NA", "b02", "N"]]
    with pytest.raises(SourceError, match="No audio file fits"):
        extract(corpus, pattern="{speaker}.mp3")


def test_speaker_is_not_inferred_from_directory_names(extract, corpus, store, clip_waveforms):
    extract(corpus)
    assert embedstore.open(store).segments["speaker"].isna().all()


def test_write_error_stops_the_run_and_the_next_run_completes_it(
    extract, corpus, store, clip_waveforms, monkeypatch
):
    def raise_disk_full(writer):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(FeatureSetWriter, "flush", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            extract(corpus)
    assert embedstore.open(store).segments.empty
    assert_counts(extract(corpus), segments=3, encoded=3)


@pytest.mark.slow
def test_killed_run_resumes_inside_a_long_segment(extract, corpus, store, tiny_model, tmp_path):
    write_audio(corpus / "a.wav", make_noise(5, 1))
    write_audio(corpus / "long.wav", make_noise(400))
    command = [sys.executable, "-c", KILL_ON_SIXTH_FLUSH_SCRIPT, corpus, store, tiny_model]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert embedstore.open(store).features().pooled(1).shape == (1, 32)
    assert not embedstore.info(store)["sources"][0]["finished"]

    result = extract(corpus, frames=1)
    assert_counts(result, segments=2, encoded=1, reused=1)
    assert result["encoded_seconds"] == pytest.approx(400 * 10 / 14, abs=0.01)
    extract(corpus, store_path=tmp_path / "uninterrupted", frames=1)
    resumed = embedstore.open(store).features()
    expected = embedstore.open(tmp_path / "uninterrupted").features()
    pooled_error = compute_relative_error(
        resumed.pooled(2, "mean+std"), expected.pooled(2, "mean+std")
    )
    assert pooled_error < 1e-5
    assert compute_relative_error(resumed.frames(1, 1), np.float32(expected.frames(1, 1))) < 1e-3
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
def test_peak_memory_for_an_hour_is_close_to_that_for_ten_minutes(corpus, tmp_path, tiny_model):
    peak_bytes = []
    for run_index, minutes in enumerate((10, 10, 60)):  # the first run includes the imports
        path = write_file(corpus / f"{minutes}.wav", np.tile(make_noise(60), minutes))
        tracemalloc.start()
        embedstore.extract(path, tmp_path / f"store{run_index}", model=tiny_model, device="cpu")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    _, ten_minute_peak, hour_peak = peak_bytes
    assert hour_peak < 1.3 * ten_minute_peak
    assert 1.3 * ten_minute_peak < 100e6  # the hour's samples alone are 230 MB
