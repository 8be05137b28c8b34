"""`compact`, `remove`, `forget` and `verify(repair=True)`, in both part formats."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import embedstore
from embedstore import StoreError, UsageError
from embedstore.extraction.catalog_writer import CatalogWriter
from embedstore.maintenance import compact
from embedstore.store import storage
from embedstore.store.parts import parse_array_names
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.datasets import PRIVATE_LABEL, WITHDRAWN_SPEAKER
from helpers.files import find_files_containing, get_modification_times, write_file
from helpers.results import has_note


class SegmentContent(NamedTuple):
    speaker: str
    label: int
    pooled: bytes
    frames: bytes
    audio: bytes


@pytest.fixture(params=["zarr", "hdf5"])
def extract_study(request, corpus, extract):
    """Extract 12 clips of six speakers in three passes, and return a function that repeats it."""
    lines = []
    for index, speaker in enumerate([WITHDRAWN_SPEAKER, *"abcde"] * 2):
        seconds = 1.5 if index == 6 else 0.2
        write_audio(corpus / speaker / f"{index}.wav", make_noise(seconds, index))
        note = PRIVATE_LABEL if speaker == WITHDRAWN_SPEAKER else ""
        lines.append(f"{speaker}/{index}.wav,{speaker},{index // 6},{note}")

    def extract_rows(row_count=12, **options):
        content = "\n".join(["path,speaker,y,note", *lines[:row_count]])
        manifest = write_file(corpus / "m.csv", content)
        return extract(manifest, **{"frames": 1, "keep_audio": True, "context": 1} | options)

    for row_count in (4, 8, 12):
        extract_rows(row_count, format=request.param)
    return extract_rows


def read_contents(store):
    """Return the `SegmentContent` of each segment, by id."""
    snapshot = embedstore.open(store)
    features = snapshot.features()
    return {
        row.id: SegmentContent(
            row.speaker,
            row.y,
            features.pooled(2, "mean+max", [position]).tobytes(),
            features.frames(position, 1).tobytes(),
            features.read_array(position, "audio").tobytes(),
        )
        for position, row in enumerate(snapshot.segments.itertuples())
    }


def read_vectors(store):
    return embedstore.open(store).features().pooled(2)


def list_parts(store):
    return storage.list_published(next(store.glob("features/[!s]*/parts"))).present


def delete_part(path):
    """Delete a part but not its commit markers, so that it counts as lost."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@pytest.mark.slow
def test_compact_merges_drops_and_converts_with_an_open_reader(extract_study, store, tmp_path):
    original_contents = read_contents(store)
    embedstore.label(store, write_file(tmp_path / "l.csv", "path,y\na/1.wav,7\na/7.wav,7"))
    extract_study(11)
    expected_contents = read_contents(store)
    open_features = embedstore.open(store).features()
    (dropped_id,) = original_contents.keys() - expected_contents.keys()
    dropped_audio = original_contents[dropped_id].audio
    assert find_files_containing(store, [dropped_audio])

    for format in ("hdf5", "zarr"):
        result = json.loads(run_cli("compact", store, "--format", format, "--json").stdout)
        assert result["after"]["parts"] == 3  # features, audio and recording conditions
        assert read_contents(store) == expected_contents
        assert embedstore.info(store)["feature_sets"][0]["formats"] == [format]
    assert open_features.frames(0, 1).tobytes() == next(iter(expected_contents.values())).frames
    assert not find_files_containing(store, [dropped_audio])
    assert len(list(store.glob("catalog/*.parquet"))) == 1

    modification_times = get_modification_times(store)
    embedstore.compact(store)
    assert get_modification_times(store) == modification_times
    assert extract_study(11)["encoded"] == 0
    assert read_contents(store) == expected_contents  # including the corrected labels


@pytest.mark.slow
def test_compact_keeps_a_row_that_is_listed_again_during_a_merge(extract_study, store, monkeypatch):
    segment_ids = read_contents(store).keys()
    extract_study(11)
    original_merge_parts = compact.merge_parts

    def extract_then_merge(*arguments):
        extract_study(12)
        return original_merge_parts(*arguments)

    monkeypatch.setattr(compact, "merge_parts", extract_then_merge)
    embedstore.compact(store)
    assert read_contents(store).keys() == segment_ids


@pytest.mark.slow
def test_extract_encodes_a_row_that_a_concurrent_compact_dropped(extract_study, store, monkeypatch):
    segment_ids = read_contents(store).keys()
    extract_study(11)
    original_write_ready_rows = CatalogWriter.write_ready_rows

    def compact_then_write(*arguments):
        embedstore.compact(store)
        return original_write_ready_rows(*arguments)

    monkeypatch.setattr(CatalogWriter, "write_ready_rows", compact_then_write)
    assert extract_study(12)["encoded"] == 1
    assert read_contents(store).keys() == segment_ids


@pytest.mark.slow
def test_compact_keeps_vectors_whose_rows_are_not_yet_written(extract_study, store):
    for path in sorted(store.glob("catalog/*"))[2:]:  # all but the first delta and its marker
        path.unlink()
    embedstore.compact(store)
    assert extract_study()["encoded"] == 0


def test_forget_deletes_every_trace_of_the_speaker(extract_study, store, corpus):
    # Replace one clip, so that the store also has unreferenced vectors of the speaker.
    write_audio(corpus / WITHDRAWN_SPEAKER / "0.wav", make_noise(0.3, 99))
    original_contents = read_contents(store)
    extract_study()
    runs = {
        head: embedstore.train(store, target="y", heads=head, folds=3, by="speaker")["run"]
        for head in ("knn", "svm", "ridge")
    }
    finetuned = embedstore.finetune(store, target="y", schedule="full:1", folds="4:1:1", seed=1)
    assert WITHDRAWN_SPEAKER in Path(finetuned["encoder"], "config.json").read_text()
    embedstore.similar(store, speaker="a")

    contents = read_contents(store)
    snapshot = embedstore.open(store)
    positions = np.flatnonzero(snapshot.segments["speaker"] == WITHDRAWN_SPEAKER)
    keys = [key.encode() for key in snapshot.segments["key"][positions]]
    vectors = [
        snapshot.features(spec.id).pooled(1, "mean", positions[:1]).tobytes()
        for spec in snapshot.specs
    ]
    traces = [WITHDRAWN_SPEAKER.encode(), PRIVATE_LABEL.encode(), *keys, *vectors]
    for content in [*original_contents.values(), *contents.values()]:
        if content.speaker == WITHDRAWN_SPEAKER:
            traces += [content.pooled[:64], content.frames[:64], content.audio[:64]]
    for trace in [WITHDRAWN_SPEAKER.encode(), PRIVATE_LABEL.encode(), keys[0], *vectors[-2:]]:
        assert find_files_containing(store, [trace])

    modification_times = get_modification_times(store)
    declined = run_cli("forget", store, "--speaker", WITHDRAWN_SPEAKER, input="n\n")
    assert declined.exit_code == 1
    assert get_modification_times(store) == modification_times
    for run in runs.values():
        assert run in declined.stderr

    confirmed = run_cli("forget", store, "--speaker", WITHDRAWN_SPEAKER, "--yes", "--json")
    result = json.loads(confirmed.stdout)
    assert set(result["deleted_models"]) == {runs["knn"], runs["svm"]}
    assert {runs["ridge"], finetuned["encoder"]} < set(result["trained_on"])
    assert not Path(runs["knn"], "model.npz").exists()
    assert not Path(runs["svm"], "model.npz").exists()
    assert Path(runs["ridge"], "model.npz").exists()
    remaining_contents = {
        segment_id: content
        for segment_id, content in contents.items()
        if content.speaker != WITHDRAWN_SPEAKER
    }
    assert find_files_containing(store, traces) == []
    assert read_contents(store) == remaining_contents
    assert embedstore.verify(store)["ok"]
    assert len(embedstore.similar(store, speaker="a", k=9)["neighbours"]) == 4

    # The tombstone excludes the speaker's id, and their audio under another id.
    assert has_note(extract_study(), "2 segments of forgotten speakers")
    manifest = write_file(corpus / "other.csv", f"path,speaker\n{WITHDRAWN_SPEAKER}/6.wav,someone")
    model = snapshot.features().spec.origin
    assert embedstore.extract(manifest, store, model=model, window=1)["segments"] == 0
    assert find_files_containing(store, traces) == []
    assert read_contents(store) == remaining_contents

    embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, undo=True)
    assert extract_study()["encoded"] == 2
    extract_study(model=finetuned["encoder"])
    with pytest.raises(UsageError, match="there are 1"):  # the encoder was still trained on them
        embedstore.sweep(store, target="y", model=finetuned["phases"][0]["feature_set"])
    assert run_cli("forget", store, "--speaker", "nobody", "--yes").exit_code == 2


@pytest.mark.slow
def test_forget_covers_an_interrupted_run_and_segments_without_a_speaker(
    extract_study, store, corpus, extract, monkeypatch
):
    extract(corpus, window=0.15, context=1, name="unnamed")
    monkeypatch.setattr("embedstore.heads.runs.run_directory.RunDirectory.write_predictions", None)
    with pytest.raises(TypeError):
        embedstore.sweep(store, target="y", heads="ridge", folds=3)
    assert find_files_containing(next(store.glob("runs/*")), [WITHDRAWN_SPEAKER.encode()])
    assert embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)["segments"] > 2
    assert not find_files_containing(store, [WITHDRAWN_SPEAKER.encode()])


@pytest.mark.slow
def test_remove_deletes_a_model_and_a_run_with_its_feature_sets(
    extract_study, store, tiny_xlsr_model
):
    extract_study(model=tiny_xlsr_model, keep_audio=False)
    result = embedstore.finetune(store, target="y", schedule="full:1", folds="4:1:1", model="tiny")
    run = result["run"]
    assert run_cli("remove", store, "--run", run).exit_code == 1
    assert run_cli("remove", store, "--run", "..", "--yes").exit_code == 2
    assert run_cli("remove", store, "--run", run, "--model", "tiny-xlsr", "--yes").exit_code == 0
    assert [spec.name for spec in embedstore.open(store).specs] == ["tiny"]
    assert embedstore.runs(store) == {"runs": []}
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
def test_verify_detects_damage_in_any_file_and_repairs_any_part(extract_study, store, tmp_path):
    embedstore.train(store, target="y", heads="ridge", folds=3)
    embedstore.forget(store, speaker="e", yes=True)
    segment_ids = read_contents(store).keys()
    rng = np.random.default_rng(0)
    part_path = list_parts(store)[0]
    other_format = "zarr" if part_path.suffix == ".h5" else "hdf5"
    other_parts = set(store.glob("features/*/parts/*")) - {part_path}
    store_copy = tmp_path / "copy"

    for path in sorted(store.rglob("*")):
        is_in_other_part = not other_parts.isdisjoint([path, *path.parents])
        if is_in_other_part or not path.is_file() or not path.stat().st_size:
            continue
        content = path.read_bytes()
        flipped_content = bytearray(content)
        flipped_content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        for corrupt_content in (flipped_content, content[: len(content) // 2], None):
            shutil.rmtree(store_copy, ignore_errors=True)
            corrupt_path = shutil.copytree(store, store_copy) / path.relative_to(store)
            if corrupt_content:
                corrupt_path.write_bytes(corrupt_content)
            else:
                corrupt_path.unlink()
            assert run_cli("verify", store_copy).exit_code == 1, path
            if "parts" in path.parts:
                with pytest.raises(StoreError, match="repair=True"):
                    embedstore.compact(store_copy, format=other_format)
                result = embedstore.verify(store_copy, repair=True)
                assert result["ok"], path
                assert result["encoded"] <= 4, path
                assert read_contents(store_copy).keys() == segment_ids


@pytest.mark.slow
def test_repair_encodes_only_the_corrupt_row_and_keeps_the_others_without_audio(
    extract_study, store, corpus, tmp_path
):
    expected_vectors = read_vectors(store)
    for path in list_parts(store):
        if parse_array_names(path) == {"audio"}:
            storage.delete_published(path)
    vector = expected_vectors[1].tobytes()
    (path,) = find_files_containing(store, [vector])
    path.write_bytes(path.read_bytes().replace(vector, bytes(len(vector))))

    moved_corpus = corpus.rename(tmp_path / "moved")
    result = embedstore.verify(store, repair=True)
    assert not result["ok"]
    assert has_note(result, "relink")
    assert embedstore.open(store).features().covered().sum() == 11

    moved_corpus.rename(corpus)
    assert "encoded 1 segment" in run_cli("verify", store, "--repair").stdout
    np.testing.assert_allclose(read_vectors(store), expected_vectors, atol=1e-4)


@pytest.mark.slow
def test_repair_uses_stored_audio_and_forget_tolerates_lost_parts(extract_study, store, corpus):
    expected_vectors = read_vectors(store)
    for directory in corpus.glob("*/"):
        shutil.rmtree(directory)
    audio_parts = []
    for path in list_parts(store):
        if parse_array_names(path) == {"audio"}:
            audio_parts.append(path)
        else:
            delete_part(path)
    assert embedstore.verify(store, repair=True)["encoded"] == 12
    np.testing.assert_allclose(read_vectors(store), expected_vectors, atol=1e-4)

    delete_part(audio_parts[0])
    assert has_note(embedstore.verify(store, repair=True), "accept the loss")
    embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)
    traces = [WITHDRAWN_SPEAKER.encode(), expected_vectors[0].tobytes()]
    assert not find_files_containing(store, traces)


def test_directory_that_is_not_a_store_is_never_modified(corpus):
    write_file(corpus / ".tmp-unrelated", "x")
    assert "not a store" in run_cli("compact", corpus).stderr
    assert "not a store" in run_cli("forget", corpus, "--speaker", "a", "--yes").stderr
    assert "not a store" in run_cli("verify", corpus, "--repair").stderr
    assert [path.name for path in corpus.iterdir()] == [".tmp-unrelated"]
