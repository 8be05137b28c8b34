"""What the audio adds to covariates."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from embedstore.heads.evaluation.metrics import BootstrapScorer
from helpers.cli import run_cli
from helpers.datasets import make_signal_store, make_store
from helpers.files import write_file


@pytest.mark.parametrize(
    ("encoded_column", "expected_stratum_score", "audio_adds"),
    [("sex", 0.5, False), ("ill", 1, True)],
)
def test_audio_adds_only_if_it_encodes_more_than_the_covariate(
    store, encoded_column, expected_stratum_score, audio_adds
):
    speakers = np.arange(120)
    table = pd.DataFrame({"speaker": speakers, "sex": speakers % 2})
    table["ill"] = table["sex"] ^ (speakers // 2 % 4 == 0)
    make_signal_store(store, table, table[encoded_column])
    result = embedstore.sweep(store, target="ill", heads="ridge", covariates="sex")
    comparison = result["covariates"]
    stratum_scores = [scores["speaker"]["uar"] for scores in comparison["strata"]["sex"].values()]
    assert result["headline"]["speaker"]["uar"] > 0.7
    assert np.mean(stratum_scores) == pytest.approx(expected_stratum_score, abs=0.07)
    assert (comparison["added"]["interval"][0] > 0) == audio_adds
    assert ("audio clearly adds" in Path(result["report"]).read_text()) == audio_adds


def test_audio_adds_only_if_the_combined_model_beats_the_baseline(store, monkeypatch):
    speakers = np.arange(40)
    table = pd.DataFrame(
        {"speaker": speakers, "ill": speakers % 2, "sex": speakers // 20, "age": speakers // 2}
    )
    make_signal_store(store, table, table["ill"])
    options = ("--target", "ill", "--heads", "ridge", "--repeats", 1, "--folds", 3)
    command = ("sweep", store, *options, "--covariates", "sex", "--covariates", "age")
    output = run_cli(*command).stdout
    assert "sex and age alone" in output
    assert "audio clearly adds" in output
    monkeypatch.setattr(BootstrapScorer, "is_better_than_baseline", lambda *_: False)
    assert "audio does not clearly add" in run_cli(*command).stdout


def test_numeric_covariate_with_a_text_value_is_rejected(store, tmp_path):
    make_store(store)
    embedstore.label(store, write_file(tmp_path / "labels.csv", "speaker,age\n0,unknown"))
    with pytest.raises(UsageError, match="age holds numbers, but also 'unknown'"):
        embedstore.sweep(store, target="ill", covariates="age")


def test_continuous_covariate_is_matched_and_named_as_a_confound(store):
    speakers = np.arange(120)
    table = pd.DataFrame({"speaker": speakers, "ill": speakers % 2})
    table["bmi"] = np.random.default_rng(0).normal(24 + 6 * table["ill"], 4)
    make_signal_store(store, table, table["bmi"] / 4)
    result = embedstore.sweep(store, target="ill", heads="ridge", covariates="bmi", repeats=1)
    assert result["confounds"] == ["bmi"]
    assert result["covariates"]["strata"] == {}
    assert result["covariates"]["matched"]["score"] == pytest.approx(0.5, abs=0.08)
    assert "test speakers who match on bmi" in Path(result["report"]).read_text()
