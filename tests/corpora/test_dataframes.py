from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.models import compute_relative_error


def test_extract_label_and_predict_accept_dataframes(
    tone_table, extract, store, read_column, corpus, monkeypatch
):
    monkeypatch.chdir(corpus)
    extract(tone_table[:6])
    extract(tone_table[6:].assign(path=lambda rows: rows["path"].map(lambda path: path.name)))
    opened_store = embedstore.open(store)
    label_table = pd.DataFrame(
        {"phq": pd.array([3, None], "Int64")}, pd.Index(["00", "01"], name="speaker")
    )
    embedstore.label(opened_store, label_table)
    assert sorted(read_column("speaker")) == tone_table["speaker"].tolist()
    assert sorted(zip(read_column("speaker"), read_column("phq"), strict=True))[1:3] == [
        ("00", 3),
        ("01", "-"),
    ]
    opened_store.refresh()

    run = embedstore.train(
        opened_store, target="group", heads="ridge", layers=np.int64(1), folds=3
    )["run"]
    predictions = embedstore.predictions(run)
    assert set(predictions["path"].map(Path)) == set(tone_table["path"])
    assert predictions["group"].tolist() == predictions["truth"].tolist()
    assert predictions["end"].tolist() == [0.4] * 12
    result = embedstore.predict(run, tone_table[:2])
    assert len(result["predictions"]) == 2
    assert result["skipped"] == []

    speaker_means = opened_store.features().speaker_means(1)
    speaker_vectors = opened_store.features().pooled(
        1, rows=opened_store.segments["speaker"] == "01"
    )
    assert speaker_means.index.tolist() == tone_table["speaker"].unique().tolist()
    assert compute_relative_error(speaker_means.loc["01"], speaker_vectors.mean(0)) < 1e-6


def test_labels_and_speaker_options_accept_dataframes(corpus, extract, read_column):
    write_audio(corpus / "p1.wav", make_noise(2))
    write_file(corpus / "p1.rttm", "SPEAKER p1 1 0 1 <NA> <NA> A\nSPEAKER p1 1 1 1 <NA> <NA> B")
    speaker_table = pd.DataFrame({"path": ["p1.wav"], "role": ["B"], "speaker": [7]})
    extract(
        corpus,
        speaker=speaker_table,
        labels=pd.DataFrame({"speaker": [7], "bmi": np.float32([21.3])}),
    )
    assert read_column("start") == [1]
    assert read_column("speaker") == ["7"]
    assert read_column("bmi") == [21.3]


def test_opened_store_passes_its_missing_codes_to_info(tone_table, extract, store):
    extract(tone_table.assign(age=[-999, *range(20, 31)]))
    assert embedstore.info(embedstore.open(store, missing=-999))["labels"]["age"]["missing"] == 1


@pytest.mark.parametrize(
    ("function_name", "arguments", "options"),
    [
        ("extract", [3, "s"], {}),
        ("extract", ["a", "s"], {"window": "5"}),
        ("extract", ["a", "s"], {"windows": 5}),
        ("label", ["s", {"speaker": "a"}], {}),
        ("sweep", ["s"], {}),
        ("sweep", ["s"], {"target": ["a", "b"]}),
        ("open", [None], {}),
        ("similar", [pd.DataFrame()], {}),
        ("forget", ["s"], {"speaker": "a", "yes": "no"}),
    ],
)
def test_invalid_argument_raises_usage_error(function_name, arguments, options):
    with pytest.raises(UsageError, match=r"takes"):
        getattr(embedstore, function_name)(*arguments, **options)
