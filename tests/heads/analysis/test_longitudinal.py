"""Scores of within-speaker change."""

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.datasets import make_signal_store


@pytest.mark.parametrize("encodes_change", [True, False])
def test_within_speaker_change_is_separated_from_between_speaker_differences(store, encodes_change):
    rng = np.random.default_rng(0)
    speakers = np.arange(120) // 3
    speaker_levels = rng.normal(25, 5, 40)[speakers]
    table = pd.DataFrame({"speaker": speakers, "visit": np.arange(120) % 3})
    table["phq"] = (speaker_levels + rng.normal(0, 2, 120)).round()
    make_signal_store(store, table, table["phq"] if encodes_change else speaker_levels)
    result = embedstore.sweep(store, target="phq", unit="visit", heads="ridge", repeats=1)

    predictions = embedstore.predictions(result["run"])
    by_speaker = predictions.groupby("speaker")[["truth", "prediction"]]
    is_changing = by_speaker.transform("nunique")["truth"] > 1
    deviations = (predictions[["truth", "prediction"]] - by_speaker.transform("mean"))[is_changing]
    pairs = predictions.merge(predictions, on="speaker").query("truth_x > truth_y")
    concordances = (pairs["prediction_x"] > pairs["prediction_y"]).groupby(pairs["speaker"]).mean()
    change = result["change"]
    assert change["within"]["score"] == pytest.approx(deviations.corr().iloc[0, 1])
    assert change["between"]["score"] == pytest.approx(by_speaker.mean().corr().iloc[0, 1])
    assert change["direction"]["score"] == pytest.approx(concordances.mean())
    assert change["between"]["score"] > 0.9
    assert (change["direction"]["interval"][0] > 0.5) == encodes_change


def test_rounding_error_in_a_constant_label_does_not_count_as_change(store):
    table = pd.DataFrame({"speaker": np.arange(70) // 7, "visit": np.arange(70) % 7 < 3})
    table["score"] = table["speaker"] * 0.7 + 0.1 + (table["visit"] & (table["speaker"] < 4))
    make_signal_store(store, table, table["score"])
    result = embedstore.sweep(store, target="score", unit="visit", heads="ridge")
    assert result["change"]["speakers"] == 4
