"""The permutation test."""

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore.heads.analysis.permutation import permute_labels
from helpers.datasets import make_dataset


@pytest.mark.real_figures
def test_p_value_separates_a_real_effect_from_random_labels(synthetic_store):
    options = {"permutations": 19, "heads": "ridge", "layers": 1}
    effect_test = embedstore.sweep(synthetic_store, target="mood", **options)["permutation"]
    null_test = embedstore.sweep(synthetic_store, target="coin", **options)["permutation"]
    assert effect_test["p"] == 0.05
    assert null_test["p"] > 0.05
    assert null_test["mean"] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("class_count", [2, 20])
def test_visits_keep_one_label_without_a_unit(class_count):
    visits = np.arange(240) // 4
    labels = np.random.default_rng(0).integers(0, class_count, 60)[visits]
    paths = [f"{row}.wav" for row in range(240)]
    dataset = make_dataset(visits // 3, labels, columns={"path": paths}, unit="segment")
    permuted_labels = pd.Series(permute_labels(dataset, np.random.default_rng(0)))
    assert (permuted_labels.groupby(visits).nunique() == 1).all()
    assert (permuted_labels != dataset.y).mean() > 0.25


def test_ids_that_share_audio_keep_one_label():
    keys = np.arange(60) // 2
    dataset = make_dataset(np.arange(60), keys % 2, keys)
    permuted_labels = pd.Series(permute_labels(dataset, np.random.default_rng(0)))
    assert (permuted_labels.groupby(keys).nunique() == 1).all()
    assert (permuted_labels != dataset.y).mean() > 0.25
