"""`import_features`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import SourceError, UsageError
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note, read_feature_table


def test_imported_features_are_used_only_by_name(extract_vowel_corpus, store, corpus, tmp_path):
    extract_vowel_corpus()
    lines = ["Speaker;e0;e1"]
    for speaker in range(12):
        second_feature = "" if speaker == 3 else speaker % 5
        lines.append(f"s{speaker};{speaker % 2},{speaker};{second_feature}")  # a decimal comma
    table = write_file(tmp_path / "t.csv", "\n".join(lines))
    assert run_cli("import", store, table, "--name", "text").exit_code == 0
    values = read_feature_table(store, "text").filter(like="s3/", axis=0).iloc[0]
    assert values.tolist() == pytest.approx([1.3, np.nan], nan_ok=True)

    options = {"target": "kind", "heads": "ridge", "folds": 3, "repeats": 1}
    assert "differences" not in embedstore.sweep(store, **options)
    result = embedstore.train(store, model="text", **options)
    assert result["headline"]["segment"]["uar"] == 1
    with pytest.raises(UsageError, match="imported"):
        embedstore.predict(result["run"], corpus / "low/s2/0.wav")

    shutil.rmtree(corpus / "low/s0")
    assert embedstore.extract(corpus, store, pattern="{kind}/{speaker}/*.wav")["encoded"] == 0
    embedstore.forget(store, speaker="s4", yes=True)
    embedstore.compact(store)
    assert len(read_feature_table(store, "text")) == 22
    assert run_cli("verify", store).exit_code == 0

    partial_table = pd.DataFrame({"speaker": ["s1"], "e0": [5.0]})
    with pytest.raises(UsageError, match="force=True"):
        embedstore.import_features(store, partial_table, name="text")
    result = embedstore.import_features(store, partial_table, name="text", force=True)
    assert has_note(result, "no features for 20 segments")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("speaker,e0\ns1,high", "not a number"),
        ("speaker,kind\ns1,1", "leak the target"),
        ("speaker,e0\ns1,-999\ns2,1\ns3,2\ns4,3", "missing="),
    ],
)
def test_invalid_feature_table_is_rejected(extract_vowel_corpus, store, tmp_path, content, message):
    extract_vowel_corpus(model="mfcc")
    with pytest.raises((SourceError, UsageError), match=message):
        embedstore.import_features(store, write_file(tmp_path / "t.csv", content), name="text")


@pytest.mark.slow
def test_column_that_is_the_target_stops_a_sweep(extract_vowel_corpus, store):
    extract_vowel_corpus(model="mfcc")
    table = pd.DataFrame(
        {"speaker": [f"s{index}" for index in range(12)], "dx": [2, 1] * 6, "e0": range(12)}
    )
    options = {"target": "kind", "model": "text", "heads": "ridge", "folds": 3, "repeats": 1}
    embedstore.import_features(store, table, name="text")
    with pytest.raises(UsageError, match="'dx' is the label under other codes"):
        embedstore.sweep(store, **options)
    embedstore.import_features(store, table, name="text", allow="dx", force=True)
    assert has_note(embedstore.sweep(store, **options), "reproduces kind")
