"""Gram matrices that are assembled from shared blocks, against those of each training set alone."""

import numpy as np
import pytest

from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.heads.models import shared_gram
from embedstore.heads.models.base import compute_weighted_gram, standardize_features
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.selection.fitting import Candidate, HeadFitter
from embedstore.message_log import SilentMessageLog
from helpers.datasets import make_dataset

ROW_COUNT = 1500


def make_study(split="speaker", repeats=1):
    """Return a dataset with unequal speakers and classes, its vectors, and its scored fits."""
    rng = np.random.default_rng(0)
    speakers = rng.integers(0, 40, ROW_COUNT)
    dataset = make_dataset(speakers, (speakers % 3 == 0).astype(int))
    x = rng.normal(size=(ROW_COUNT, 64)) + rng.normal(size=(40, 64))[speakers]
    x = np.float32(x * rng.uniform(0.1, 10, 64) + 500)
    x[:, 0] = 3.7
    plan = build_cv_plan(dataset, split, 5, 0, SilentMessageLog(), repeats=repeats)
    return dataset, x, [fit for fit in plan.fits if len(fit.scored_rows)]


def list_gram_functions(dataset, x, fits):
    training_sets = [
        shared_gram.WeightedRows(fit.train_rows, dataset.compute_sample_weights(fit.train_rows))
        for fit in fits
    ]
    return training_sets, list(shared_gram.iter_gram_functions(x, training_sets, 1))


@pytest.mark.parametrize(
    ("split", "repeats", "min_shared_count"),
    [("speaker", 1, 15), ("speaker", 3, 40), ("segment", 1, 0)],
)
def test_assembled_gram_matrix_equals_the_direct_one(split, repeats, min_shared_count):
    dataset, x, fits = make_study(split, repeats)
    training_sets, functions = list_gram_functions(dataset, x, fits)
    assert sum(map(bool, functions)) >= min_shared_count
    for (rows, weights), compute_gram in zip(training_sets, functions, strict=True):
        if compute_gram:
            features, scaler = standardize_features(x, rows, weights)
            expected = compute_weighted_gram(features, weights)
            np.testing.assert_allclose(compute_gram(scaler), expected, atol=1e-4 * len(rows))


def test_rows_outside_a_training_set_do_not_affect_its_gram_matrix():
    dataset, x, fits = make_study()
    ((rows, weights), *_), (compute_gram, *_) = list_gram_functions(dataset, x, fits)
    _, scaler = standardize_features(x, rows, weights)
    x[fits[0].scored_rows] *= 1e4
    _, (compute_changed_gram, *_) = list_gram_functions(dataset, x, fits)
    np.testing.assert_array_equal(compute_changed_gram(scaler), compute_gram(scaler))


@pytest.mark.parametrize("has_missing_values", [False, True])
@pytest.mark.parametrize("head", ["ridge", "lda", "logistic"])
def test_scores_do_not_depend_on_the_other_fits(head, has_missing_values):
    dataset, x, fits = make_study()
    if has_missing_values:
        x[::7, 5] = np.nan
    fitter = HeadFitter(dataset, lambda _: x, seed=0)
    candidate = Candidate(HeadInput("", (0,)), head)
    shared_scores = fitter.fit_and_score({candidate: fits[:5]})[candidate][0]
    (expected,) = fitter.fit_and_score({candidate: fits[:1]})[candidate]
    np.testing.assert_allclose(shared_scores, expected, atol=5e-3, rtol=2e-3)
