"""Metrics against scikit-learn and against their definitions."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

import embedstore
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.report.plots import compute_calibration_curve
from helpers.datasets import make_dataset

SWEEP_OPTIONS = {"heads": "ridge", "repeats": 1}


def compute_scores(speakers, y, values):
    rows = np.arange(len(y))
    scorer = BootstrapScorer(make_dataset(speakers, y), rows, 0)
    return scorer.compute_metrics(OutOfFoldPredictions(rows, values))


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    speakers = rng.integers(0, 30, 200)
    y = speakers % class_count
    # Rounding creates ties.
    values = rng.dirichlet(np.ones(class_count), 200).round(1) + 0.2 * np.eye(class_count)[y]
    scores = compute_scores(speakers, y, values)

    speaker_means = pd.DataFrame(values).groupby(speakers).mean()
    average = "binary" if class_count == 2 else "macro"
    for level, truth, probabilities, tolerance in (
        ("segment", y, values, 1e-6),
        ("speaker", speaker_means.index % class_count, speaker_means.to_numpy(), 3e-3),
    ):
        predicted = probabilities.argmax(1)
        areas = [metrics.roc_auc_score(truth == c, probabilities[:, c]) for c in range(class_count)]
        expected = {
            "accuracy": metrics.accuracy_score(truth, predicted),
            "uar": metrics.balanced_accuracy_score(truth, predicted),
            "precision": metrics.precision_score(truth, predicted, average=average),
            "recall": metrics.recall_score(truth, predicted, average=average),
            "f1": metrics.f1_score(truth, predicted, average=average),
            "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
            "auc": areas[1] if class_count == 2 else np.mean(areas),
            "rmse": metrics.root_mean_squared_error(truth, predicted),
            "mae": metrics.mean_absolute_error(truth, predicted),
        }
        actual = {name: scores[level][name] for name in expected}
        assert actual == pytest.approx(expected, abs=tolerance)
        assert scores[level]["confusion"] == metrics.confusion_matrix(truth, predicted).tolist()


def test_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    y = rng.normal(10, 5, 100)
    predicted = y / 2 + rng.normal(4, 2, 100)
    scores = compute_scores(np.arange(100) // 5, y, predicted[:, None])
    expected = {
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r": np.corrcoef(y, predicted)[0, 1],
        "r2": metrics.r2_score(y, predicted),
    }
    assert list(scores) == ["segment"]
    assert {name: scores["segment"][name] for name in expected} == pytest.approx(expected)


@pytest.mark.real_figures
def test_screening_metrics_match_scikit_learn(weak_signal_store):
    result = embedstore.sweep(weak_signal_store, target="ill", **SWEEP_OPTIONS)
    scores = result["headline"]["speaker"]
    predictions = embedstore.predictions(result["run"])
    y = predictions["truth"]
    predicted = predictions["prediction"]
    assert scores["sensitivity"] == pytest.approx(metrics.recall_score(y, predicted))
    assert scores["specificity"] == pytest.approx(metrics.recall_score(y, predicted, pos_label=0))
    assert scores["ppv"] == pytest.approx(metrics.precision_score(y, predicted))
    assert scores["npv"] == pytest.approx(metrics.precision_score(y, predicted, pos_label=0))
    equal_weights = np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))
    expected_brier = metrics.brier_score_loss(y, predictions["p:1"], sample_weight=equal_weights)
    assert scores["brier"] == pytest.approx(expected_brier)
    assert result["majority"]["speaker"]["brier"] == pytest.approx(0.25)

    expected_curve = calibration_curve(y, predictions["p:1"], n_bins=10, strategy="quantile")
    unweighted_result = result | {"priors": result["priors"] | {"source": "study"}}
    curve = compute_calibration_curve(unweighted_result, predictions)
    np.testing.assert_allclose(curve[["observed", "predicted"]].T, expected_curve)

    result = embedstore.sweep(weak_signal_store, target="ill", prevalence=0.05, **SWEEP_OPTIONS)
    scores = result["headline"]["speaker"]
    weights = np.where(y, 0.05 / y.mean(), 0.95 / (1 - y.mean()))
    expected_ppv = metrics.precision_score(y, predicted, sample_weight=weights)
    assert scores["ppv"] == pytest.approx(expected_ppv)
    assert scores["intervals"]["ppv"][0] < scores["ppv"] < scores["intervals"]["ppv"][1]
    adjusted = embedstore.predictions(result["run"])["p:1"]
    expected_brier = metrics.brier_score_loss(y, adjusted, sample_weight=weights)
    assert scores["brier"] == pytest.approx(expected_brier)
    assert result["majority"]["speaker"]["brier"] == pytest.approx(0.05 * 0.95)
    assert np.average(adjusted, weights=weights) == pytest.approx(0.05, abs=0.02)


@pytest.mark.real_figures
def test_multiclass_brier_score_matches_scikit_learn(weak_signal_store):
    result = embedstore.sweep(weak_signal_store, target="three", **SWEEP_OPTIONS)
    predictions = embedstore.predictions(result["run"])
    expected = metrics.brier_score_loss(predictions["truth"], predictions[["p:0", "p:1", "p:2"]])
    assert result["headline"]["speaker"]["brier"] == pytest.approx(expected)


@pytest.mark.real_figures
def test_concordance_correlation_matches_its_definition(weak_signal_store):
    result = embedstore.sweep(weak_signal_store, target="phq", **SWEEP_OPTIONS)
    y, predicted = embedstore.predictions(result["run"])[["truth", "prediction"]].to_numpy().T
    # Lin's definition: 1 minus the squared error relative to that of randomly matched pairs.
    expected = 1 - np.mean((y - predicted) ** 2) / np.mean((y[:, None] - predicted) ** 2)
    assert result["headline"]["speaker"]["ccc"] == pytest.approx(expected)
