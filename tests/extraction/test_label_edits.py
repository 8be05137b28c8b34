"""Corrections from `label` for rows that leave a manifest and return."""

import pandas as pd
import pytest

import embedstore
from embedstore.store.catalog import Catalog
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.results import has_note

ALL_ROWS = ("a.wav,ann,1", "b.wav,ann2,2", "c.wav,cat,3")
REMAINING_ROWS = (ALL_ROWS[0], ALL_ROWS[2])


@pytest.fixture
def extract_rows(corpus, extract, store):
    """Correct the speaker and labels of b.wav, remove it, and return a function that extracts."""

    def extract_rows(*rows):
        manifest = write_file(corpus / "m.csv", "\n".join(["path,speaker,phq", *rows]))
        return extract(manifest, model="mfcc")

    for seed, name in enumerate("abc"):
        write_audio(corpus / f"{name}.wav", make_noise(0.3, seed))
    extract_rows(*ALL_ROWS)
    correction = {"path": ["b.wav"], "speaker": ["ann"], "phq": [20], "remark": ["hoarse"]}
    embedstore.label(store, pd.DataFrame(correction))
    extract_rows(*REMAINING_ROWS)
    return extract_rows


def test_corrections_return_with_their_row(extract_rows, store, read_column):
    assert has_note(extract_rows(*ALL_ROWS), "Restoring the 'speaker', 'phq', 'remark'")
    extract_rows(*REMAINING_ROWS)
    embedstore.compact(store)
    assert read_column("phq") == [1, 3]
    extract_rows(*ALL_ROWS)
    assert read_column("speaker") == ["ann", "ann", "cat"]
    assert read_column("phq") == [1, 20, 3]


def test_corrections_follow_a_renamed_file(extract_rows, corpus, read_column):
    (corpus / "b.wav").rename(corpus / "d.wav")
    extract_rows(*REMAINING_ROWS, "d.wav,ann2,2")
    assert read_column("phq") == [1, 3, 20]


@pytest.mark.parametrize(
    ("row", "speaker", "phq", "remark"),
    [("b.wav,ann2,5", "ann", 5, "hoarse"), ("b.wav,bob,2", "bob", 2, None)],
)
def test_changed_source_replaces_a_correction(extract_rows, store, row, speaker, phq, remark):
    assert has_note(extract_rows(*REMAINING_ROWS, row), "The source has changed")
    segment = embedstore.open(store).segments.iloc[-1]
    assert segment["speaker"] == speaker
    assert segment["phq"] == phq
    assert segment.get("remark") == remark


def test_forgetting_another_speaker_keeps_corrections(extract_rows, store, read_column):
    embedstore.forget(store, speaker="cat", yes=True)
    assert read_column("phq") == [1]
    extract_rows(*ALL_ROWS)
    assert read_column("phq") == [1, 20]


def test_forget_deletes_corrections_of_removed_rows(extract_rows, store, read_column):
    embedstore.forget(store, speaker="ann", yes=True)
    log = pd.concat(map(pd.read_parquet, Catalog(store).delta_paths))
    assert set(log["id"]) == {"c.wav"}
    extract_rows(*ALL_ROWS)
    assert read_column("speaker") == ["cat"]
