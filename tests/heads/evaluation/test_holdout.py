"""Test sets that the user chooses, with `test_where` or with a column of sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic import write_store

import embedstore
from embedstore import UsageError
from helpers.datasets import FAST_SWEEP_OPTIONS
from helpers.results import has_note


def test_test_where_scores_the_matching_speakers_once(multi_site_store):
    result = embedstore.sweep(
        multi_site_store, target="ill", test_where="site == B", **FAST_SWEEP_OPTIONS
    )
    predictions = embedstore.predictions(result["run"])
    assert set(predictions["site"]) == {"B"}
    assert len(predictions) == 80
    assert result["repeats"] == 1
    assert result["overlapping_speakers"] == 0
    assert has_note(result, "Leaving out 8 segments")
    assert result["segments"] == 232
    assert result["speakers"] == 29
    assert result["participants"][0]["speakers"] == 29
    assert result["exclusions"][0]["speakers"] == 1
    assert "tested on the 10 with “site == B”" in Path(result["report"]).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_where": "task == talk"}, "both training and test"),
        ({"test_where": "age > 0"}, "no labelled segment to train on"),
        ({"test_where": "age > 900"}, "no labelled segment to test"),
        ({"test_where": "site == B", "folds": 3}, "one split"),
        ({"test_where": "site =="}, "Cannot read `test_where`"),
    ],
    ids=str,
)
def test_invalid_test_where_is_rejected(multi_site_store, options, message):
    with pytest.raises(UsageError, match=message):
        embedstore.sweep(multi_site_store, target="ill", **FAST_SWEEP_OPTIONS, **options)


def test_each_held_out_site_is_scored_separately(multi_site_store):
    result = embedstore.sweep(multi_site_store, target="ill", folds="site", **FAST_SWEEP_OPTIONS)
    counts = {site: scores["speaker"]["count"] for site, scores in result["by"]["site"].items()}
    assert counts == {"A": 10, "B": 10, "C": 9}
    assert "Each site, held out" in Path(result["report"]).read_text()


def test_encoder_that_was_tuned_on_the_test_site_is_rejected(store):
    speakers = np.arange(24)
    table = pd.DataFrame({"speaker": speakers, "y": speakers % 2, "site": list("AABBCC") * 4})
    vectors = np.random.default_rng(0).standard_normal((24, 1, 3, 4), "f4")
    write_store(store, table, vectors, "tuned", extra={"speakers": ["2"]})
    options = {"target": "y", "model": "tuned", "heads": "ridge"}
    with pytest.raises(UsageError, match="not held out"):
        embedstore.sweep(store, test_where="site == B", **options)
    assert embedstore.sweep(store, test_where="site == A", **options)["tested_speakers"] == 8
    report = Path(embedstore.sweep(store, folds="site", **options)["report"]).read_text()
    assert "Each site, held out" not in report
