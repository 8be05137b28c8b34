"""Scores on test speakers who are matched on covariates."""

import numpy as np
import pandas as pd
import pytest

from embedstore.heads.analysis.matching import match_items, score_matched_speakers
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from helpers.datasets import make_dataset


def score_predictions(dataset, covariates, values):
    predictions = OutOfFoldPredictions(np.arange(len(dataset)), values)
    scorer = BootstrapScorer(dataset, predictions.rows, seed=0)
    return score_matched_speakers(dataset, pd.DataFrame(covariates), predictions, scorer, seed=0)


def test_three_groups_get_the_same_size_sexes_and_ages():
    rng = np.random.default_rng(0)
    groups = pd.Series(np.arange(600) % 3)
    items = pd.DataFrame({"age": rng.normal(40 + 8 * groups, 10)})
    items["sex"] = np.where(rng.random(600) < 0.3 + 0.2 * groups, "f", "m")
    items.loc[:9, "age"] = np.nan
    is_matched = match_items(items, groups, seed=0)
    sex_counts = pd.crosstab(groups[is_matched], items["sex"][is_matched])
    assert (sex_counts.nunique() == 1).all()
    assert is_matched.sum() > 150
    assert np.ptp(items["age"][is_matched].groupby(groups).mean()) < 1
    assert not is_matched[:10].any()


def test_speaker_with_both_classes_matches_themself():
    speakers = np.arange(20) // 2
    dataset = make_dataset(speakers, np.arange(20) % 2)
    matched = score_predictions(dataset, {"age": 20.0 + 7 * speakers}, np.eye(2)[dataset.y])
    assert matched["speakers"] == 10
    assert matched["balance"]["age"] == {"before": 0, "after": 0}


def test_numeric_target_is_compared_with_the_baseline_of_the_matched_speakers():
    rng = np.random.default_rng(0)
    ages = rng.normal(50, 12, 300)
    y = ages + rng.normal(0, 8, 300)
    matched = score_predictions(make_dataset(range(300), y), {"age": ages}, ages[:, None])
    assert matched["baseline"] < 0.75 * y.std()
    assert matched["score"] == pytest.approx(matched["baseline"], rel=0.25)
