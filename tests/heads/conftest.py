"""Stores of synthetic vectors that the tests of several `heads` packages share."""

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.datasets import make_signal_store, make_store


@pytest.fixture(scope="module")
def synthetic_store(tmp_path_factory):
    """The store that `make_store` writes by default."""
    return make_store(tmp_path_factory.mktemp("sweep") / "store")


@pytest.fixture(scope="module")
def weak_signal_store(tmp_path_factory):
    """A store of 300 speakers, a third with `ill` = 1, whose vectors encode it weakly."""
    rng = np.random.default_rng(0)
    speakers = np.arange(300)
    table = pd.DataFrame({"speaker": speakers, "ill": (speakers % 3 == 0).astype(int)})
    table["three"] = speakers % 3
    table["phq"] = 10 * table["ill"] + rng.normal(5, 3, 300)
    table["coin"] = rng.normal(size=300)
    signal = table["ill"] + rng.normal(0, 0.8, 300)
    return make_signal_store(tmp_path_factory.mktemp("noisy") / "store", table, signal)


@pytest.fixture(scope="module")
def multi_site_store(tmp_path_factory):
    """A store with `site`, `score` and `dx` labels. Speaker 29 has no site, and 28 no score."""
    store = make_store(tmp_path_factory.mktemp("sites") / "store")
    labels = embedstore.open(store).segments.groupby("speaker")[["ill", "phq"]].first()
    speakers = labels.index.astype(int)
    labels["site"] = np.where(speakers == 29, "", np.array(["A", "B", "C"])[speakers // 10])
    labels["score"] = labels["phq"].astype(str).mask(speakers == 28, "")
    diagnoses = np.array([["HC", "MDD"], ["control", "depressed"]])
    labels["dx"] = diagnoses[speakers % 2, labels["ill"]]
    embedstore.label(store, labels[["site", "score", "dx"]])
    return store
