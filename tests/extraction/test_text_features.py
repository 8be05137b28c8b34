"""Extracting, editing, compacting and forgetting the vectors of transcripts."""

import shutil

import numpy as np
import pytest

import embedstore
from embedstore.errors import CoverageError, ModelError, SourceError, UsageError
from helpers.files import find_files_containing
from helpers.results import has_note
from helpers.transcripts import SENSITIVE_WORD, replace_in_file, write_transcribed_study

pytestmark = pytest.mark.slow


@pytest.fixture
def manifest(corpus):
    return write_transcribed_study(corpus)


def read_text_vectors(store):
    features = embedstore.open(store).features("text")
    return features.pooled(0, rows=features.covered())


def count_stored_texts(store):
    return len(embedstore.open(store).features("text").coverage.chunk_indices)


def test_segments_without_words_are_missing_and_no_text_is_stored(manifest, store):
    result = embedstore.extract(manifest, store, model=["text", "mfcc"])
    snapshot = embedstore.open(store)
    assert result["text"] == {"segments": 4, "encoded": 4, "missing": 1}
    assert has_note(result, "in 1 of 5 segments")
    assert find_files_containing(store, [SENSITIVE_WORD]) == []
    assert snapshot.features().name == "mfcc"
    with pytest.raises(CoverageError, match="no words"):
        snapshot.features("text").pooled(0)


def test_an_edit_embeds_only_that_text_again(manifest, store):
    embedstore.extract(manifest, store, model=["mfcc", "text"])
    old_vectors = read_text_vectors(store)
    replace_in_file(manifest, "exhausted, said zebrafish 1", "cheerful")
    result = embedstore.extract(manifest, store)
    is_changed = (read_text_vectors(store) != old_vectors).any(axis=1)
    assert result["encoded"] == 0
    assert result["text"]["encoded"] == 1
    assert is_changed.tolist() == [False, False, True, False]
    embedstore.compact(store)
    assert count_stored_texts(store) == 4


def test_forget_deletes_the_speakers_vectors_and_their_old_versions(manifest, store):
    embedstore.extract(manifest, store, model="mfcc")  # which stores the text as a label
    embedstore.extract(manifest, store, model="text")
    expected_vectors = read_text_vectors(store)[:2]
    replace_in_file(manifest, "exhausted, said zebrafish 1", "cheerful")
    embedstore.extract(manifest, store)
    embedstore.forget(store, speaker="s1", yes=True)
    assert embedstore.extract(manifest, store)["text"]["encoded"] == 0
    assert count_stored_texts(store) == 2
    assert find_files_containing(store, [SENSITIVE_WORD]) == []
    np.testing.assert_array_equal(read_text_vectors(store), expected_vectors)


def test_a_store_of_text_alone_skips_unusable_audio(manifest, store):
    (manifest.parent / "1.wav").write_bytes(b"not audio")
    result = embedstore.extract(manifest, store, model="text")
    assert len(result["skipped"]) == 1
    assert embedstore.open(store).segments["duration"].tolist() == [0.2] * 4
    assert embedstore.verify(store)["problems"] == []
    assert embedstore.extract(manifest, store)["text"]["encoded"] == 0
    assert [spec.name for spec in embedstore.open(store).specs] == ["text"]


def test_shards_divide_the_words_of_windows_as_one_pass_does(manifest, store, tmp_path):
    options = {"model": ["mfcc", "text"], "window": 0.1}
    embedstore.extract(manifest, tmp_path / "whole", **options)
    for shard in ("0/3", "1/3", "2/3"):
        embedstore.extract(manifest, store, shard=shard, **options)
    expected_keys = embedstore.open(tmp_path / "whole").text_keys
    assert embedstore.open(store).text_keys.tolist() == expected_keys.tolist()
    assert expected_keys[0] != expected_keys[1]


def test_a_lost_part_is_restored_by_extract(manifest, store):
    embedstore.extract(manifest, store, model=["mfcc", "text"])
    (part,) = embedstore.open(store).features("text").coverage.parts
    shutil.rmtree(part.path)
    assert has_note(embedstore.verify(store, repair=True), "Repeat your extract")
    assert embedstore.extract(manifest, store)["text"]["encoded"] == 4
    assert embedstore.verify(store)["problems"] == []


def test_a_source_without_transcripts_is_refused_before_any_write(manifest, store):
    with pytest.raises(SourceError, match="has no transcript"):
        embedstore.extract(manifest.parent, store, model="text")
    assert not store.exists()


def test_audio_options_need_an_audio_model(manifest, store):
    with pytest.raises(UsageError, match="encodes audio"):
        embedstore.extract(manifest, store, model="text", augment=1)


def test_a_text_model_is_refused_where_audio_is_encoded(manifest):
    with pytest.raises(ModelError, match="embeds transcripts"):
        embedstore.embed(manifest.with_name("0.wav"), model="text")
