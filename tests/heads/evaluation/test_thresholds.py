"""Selecting a decision threshold for a target sensitivity."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import embedstore
from embedstore.heads.evaluation.screening import select_threshold
from helpers.datasets import make_dataset


def test_expected_sensitivity_on_new_speakers_equals_the_target():
    """The probabilities are uniform, so a threshold's true sensitivity is 1 - threshold."""
    rows = np.arange(38)
    dataset = make_dataset(rows, rows % 2)
    rng = np.random.default_rng(0)
    thresholds = [select_threshold(dataset, rows, rng.random((38, 2)), 0.8) for _ in range(400)]
    assert 1 - np.mean(thresholds) == pytest.approx(0.8, abs=0.015)


@pytest.mark.real_figures
def test_threshold_is_selected_without_the_test_speakers(weak_signal_store, tmp_path):
    options = {"target": "ill", "sensitivity": 0.95, "test_where": "coin > 0.5", "heads": "ridge"}
    result = embedstore.train(weak_signal_store, **options)
    scores = result["threshold"]
    predictions = embedstore.predictions(result["run"])
    is_detected = predictions["p:1"][predictions["truth"] == 1] >= scores["folds"][0]
    assert scores["enough_cases"]
    assert scores["folds"] == [result["model"]["threshold"]]
    assert scores["sensitivity"] == pytest.approx(is_detected.mean())
    assert scores["sensitivity"] > result["headline"]["speaker"]["sensitivity"]

    strict_result = embedstore.sweep(weak_signal_store, **options | {"sensitivity": 0.999})
    assert "too few cases" in Path(strict_result["report"]).read_text()

    flipped_store = shutil.copytree(weak_signal_store, tmp_path / "store")
    embedstore.label(flipped_store, predictions[["speaker"]].assign(ill=1 - predictions["truth"]))
    assert embedstore.train(flipped_store, **options)["threshold"]["folds"] == scores["folds"]
