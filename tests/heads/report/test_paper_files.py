"""Every kind of figure renders, and the files in `paper/` keep their names."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.datasets import FAST_SWEEP_OPTIONS, make_signal_store

pytestmark = pytest.mark.real_figures


def list_valid_figures(result):
    """Return the names of the run's figures, after parsing each as XML."""
    paths = list(Path(result["run"], "paper").glob("*.svg"))
    for path in paths:
        ElementTree.parse(path)
    return {path.stem.removeprefix("figure-") for path in paths}


def list_tables(result):
    return sorted(path.name for path in Path(result["run"], "paper").glob("*.csv"))


def test_files_of_a_binary_sweep_with_analyses(synthetic_store):
    analyses = {"ablate": "task", "learning_curve": True, "sensitivity": 0.8, "covariates": "sex"}
    result = embedstore.sweep(
        synthetic_store, target="ill", repeats=1, **analyses, **FAST_SWEEP_OPTIONS
    )
    expected_figures = {"confusion", "calibration", "roc", "learning-curve", "ablation"}
    assert list_valid_figures(result) == expected_figures | {"layers", "heads"}
    assert list_tables(result) == [
        "table-1-scores.csv",
        "table-2-participants.csv",
        "table-3-at-a-threshold-for-80-sensitivity.csv",
        "table-4-what-the-audio-adds.csv",
        "table-5-among-people-of-like-sex.csv",
        "table-6-with-fewer-training-speakers.csv",
        "table-7-ablation.csv",
        "table-8-matched-on-age-and-sex.csv",
        "table-9-matched-on-sex.csv",
    ]


def test_files_of_a_numeric_finetune(extract_finetuning_corpus, run_finetune):
    extract_finetuning_corpus()
    result = run_finetune(target="score", schedule="head:2,full:1")
    assert list_valid_figures(result) == {"predictions", "training"}
    assert list_tables(result) == [
        "table-1-scores.csv",
        "table-2-participants.csv",
        "table-3-is-it-the-voice-or-the-recording.csv",
        "table-4-phases-on-validation-speakers.csv",
    ]


@pytest.mark.slow
def test_tables_of_named_features_hold_plain_numbers_until_forget(store):
    speakers = np.arange(40)
    table = pd.DataFrame({"speaker": speakers.astype(str), "ill": speakers % 2})
    table["age"] = np.where(speakers == 0, 999, 40 + speakers // 2)
    table["onset"] = np.where(table["ill"], "bulbar", "none")
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 20))).add_prefix("=f")
    features["=f0"] -= 1.5 * table["ill"]
    make_signal_store(store, table, table["ill"])
    embedstore.import_features(store, features.assign(speaker=table["speaker"]), name="voice")
    result = embedstore.sweep(
        store, target="ill", model="voice", heads="ridge", repeats=1, by="onset"
    )
    paper_directory = Path(result["run"], "paper")
    statistics_path = next(paper_directory.glob("*measures-of-voice*.csv"))
    statistics = pd.read_csv(statistics_path, index_col="Feature")
    top_effect = result["differences"][0]
    assert "effects" in list_valid_figures(result)
    assert len(statistics) == 20
    assert (statistics["Adjusted n"] == 39).all()  # 999 is a missing-value code
    assert statistics.loc["'=f0", "1: mean"] == pytest.approx(features["=f0"][1::2].mean(), 1e-5)
    assert statistics["Effect size: 95% CI upper"].min() == pytest.approx(
        top_effect["interval"][1], 1e-5
    )
    assert statistics.loc["'=f0", "Adjusted q"] == pytest.approx(top_effect["adjusted"]["q"], 1e-5)
    for path in paper_directory.glob("*.csv"):
        numbers = pd.read_csv(path, index_col=0).drop(columns=["Meaning", "Note"], errors="ignore")
        assert numbers.select_dtypes(exclude="number").columns.empty, path.name

    subgroups = pd.read_csv(next(paper_directory.glob("*by-onset.csv")), index_col=0)
    sensitivity = result["headline"]["speaker"]["sensitivity"]
    assert subgroups.loc["bulbar", "Sensitivity"] == pytest.approx(sensitivity)

    embedstore.forget(store, speaker="3", yes=True)
    assert "1: mean" not in pd.read_csv(statistics_path)
    matching = pd.read_csv(next(paper_directory.glob("*matched-on-age.csv")), index_col=0)
    assert matching.loc["Standardised difference in age"].isna().all()
