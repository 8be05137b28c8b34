"""A run that a later release wrote is neither listed as corrupt nor rewritten."""

import json
from pathlib import Path

import pytest

import embedstore
from embedstore import StoreError
from embedstore.heads.results.run import RUN_FORMAT_VERSION
from helpers.datasets import FAST_SWEEP_OPTIONS, make_store


@pytest.fixture
def newer_result_path(store):
    result = embedstore.sweep(make_store(store), target="ill", repeats=1, **FAST_SWEEP_OPTIONS)
    path = Path(result["run"], "result.json")
    path.write_text(json.dumps(result | {"format": RUN_FORMAT_VERSION + 1}))
    return path


@pytest.mark.usefixtures("newer_result_path")
def test_listing_omits_the_run_with_a_warning(store, caplog):
    assert embedstore.runs(store)["runs"] == []
    assert "Upgrade embedstore" in caplog.text


def test_forget_fails_before_it_changes_anything(store, newer_result_path):
    original_text = newer_result_path.read_text()
    with pytest.raises(StoreError, match="Upgrade embedstore"):
        embedstore.forget(store, speaker="3", yes=True)
    assert newer_result_path.read_text() == original_text
    assert "3" in set(embedstore.open(store).segments["speaker"])
