import numpy as np
import pytest
from sklearn.metrics import roc_curve

import embedstore
from embedstore import UsageError
from embedstore.search.evaluation import compute_equal_error_rate
from helpers.audio import make_noise
from helpers.cli import extract_from_stdin


def test_equal_error_rate_matches_scikit_learn():
    is_genuine = np.arange(6000) < 1000
    scores = np.random.default_rng(0).normal(size=6000) + np.where(is_genuine, 2, 0)
    false_positive_rates, true_positive_rates, _ = roc_curve(is_genuine, scores)
    expected = false_positive_rates[np.abs(1 - true_positive_rates - false_positive_rates).argmin()]
    equal_error_rate = compute_equal_error_rate(scores[is_genuine], scores[~is_genuine])
    assert equal_error_rate == pytest.approx(expected, abs=0.003)


def test_overlapping_stream_windows_are_not_compared(store, tiny_model):
    for speaker in range(4):
        options = ("--speaker", speaker, "--window", 1, "--hop", 0.25, "--model", tiny_model)
        assert extract_from_stdin(store, make_noise(1.5, seed=speaker), *options).exit_code == 0
    with pytest.raises(UsageError, match="do not overlap"):
        embedstore.similar(store, evaluate=True)
