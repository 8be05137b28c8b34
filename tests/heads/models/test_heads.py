"""Each head against scikit-learn or plain torch, and the contract that all heads satisfy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models import base, forest, linear, networks, svm
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.models.registry import CLASSICAL_HEADS, HEAD_NAMES, NEURAL_HEADS
from embedstore.heads.selection.fitting import Candidate, HeadFitter, predict_head_scores
from helpers.datasets import make_dataset

pytestmark = pytest.mark.default_heads

HEAD_INPUT = HeadInput("", (0,))
REGRESSION = 0  # as a class count
VOTE_SMOOTHING = 0.02
CLASSIFICATION_ONLY_HEADS = [
    name for name, head in CLASSICAL_HEADS.items() if not head.supports_regression
]


@dataclass
class Problem:
    """A synthetic dataset whose last quarter is held out. `fitter` reads `x`."""

    fitter: HeadFitter
    x: np.ndarray
    split: FitRows

    def fit_and_score(self, head):
        candidate = Candidate(HEAD_INPUT, head)
        return self.fitter.fit_and_score({candidate: [self.split]})[candidate][0]

    def fit_model(self, head):
        return self.fitter.fit_candidate(Candidate(HEAD_INPUT, head), self.split)

    def compute_best_score(self, scores):
        """Return the best setting's accuracy, or its R squared for regression."""
        y = self.fitter.dataset.y[self.split.scored_rows]
        if self.fitter.dataset.target.classes:
            return (scores.argmax(-1) == y).mean(-1).max()
        return 1 - ((scores[..., 0] - y) ** 2).mean(-1).min() / y.var()


def make_problem(
    class_count, width=12, row_count=240, equal_speakers=False, depth=None, signal_strength=1.0
):
    """With `depth`, index 1 of the depth axis has the signal, and the others are noise."""
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count if class_count else rng.normal(size=row_count)
    targets = np.eye(class_count)[y] if class_count else y[:, None]
    noise = rng.normal(size=(row_count, width))
    directions = rng.normal(size=(targets.shape[1], width))
    x = noise + signal_strength * targets @ directions * 2 / width**0.5
    x = np.float32(x * rng.uniform(0.1, 10, width) + 50)
    if depth:
        x = np.stack([x if index == 1 else rng.permutation(x) for index in range(depth)], axis=1)
    speakers = np.arange(row_count) // 12 if equal_speakers else rng.integers(0, 20, row_count)
    dataset = make_dataset(speakers, y if class_count else y * 5 + 10)
    train_count = row_count * 3 // 4
    split = FitRows(np.arange(train_count), np.arange(train_count, row_count))
    return Problem(HeadFitter(dataset, lambda _: x, seed=0, device="cpu"), x, split)


def has_depth_axis(head):
    return NEURAL_HEADS.get(head, "joined") != "joined"


class ReferenceData(NamedTuple):
    """A problem as scikit-learn standardizes it."""

    x_train: np.ndarray
    y_train: np.ndarray
    sample_weights: np.ndarray
    x_test: np.ndarray

    def fit(self, estimator):
        return estimator.fit(self.x_train, self.y_train, self.sample_weights)


def make_reference_data(problem):
    dataset = problem.fitter.dataset
    train_rows = problem.split.train_rows
    sample_weights = dataset.compute_sample_weights(train_rows)
    scaler = StandardScaler().fit(problem.x[train_rows].astype(float), sample_weight=sample_weights)
    x = scaler.transform(problem.x)
    return ReferenceData(
        x[train_rows], dataset.y[train_rows], sample_weights, x[problem.split.scored_rows]
    )


@pytest.mark.parametrize("width", [12, 400])
@pytest.mark.parametrize("class_count", [2, 3])
class TestClassifiersMatchScikitLearn:
    def test_ridge(self, class_count, width):
        problem = make_problem(class_count, width)
        data = make_reference_data(problem)
        for scores, alpha in zip(
            problem.fit_and_score("ridge"), linear.RIDGE_ALPHA_GRID, strict=True
        ):
            expected = data.fit(RidgeClassifier(alpha * width)).decision_function(data.x_test)
            actual = scores[:, 1] if class_count == 2 else scores
            np.testing.assert_allclose(actual, expected, atol=2e-3)

    def test_lda(self, class_count, width):
        problem = make_problem(class_count, width, equal_speakers=True)
        data = make_reference_data(problem)
        all_scores = problem.fit_and_score("lda")
        for scores, shrinkage in zip(all_scores, linear.LDA_SHRINKAGE_GRID, strict=True):
            estimator = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
            expected = estimator.fit(data.x_train, data.y_train).predict_proba(data.x_test)
            np.testing.assert_allclose(softmax(scores, axis=1), expected, atol=5e-3)

    def test_logistic(self, class_count, width):
        problem = make_problem(class_count, width)
        data = make_reference_data(problem)
        for scores, c in zip(
            problem.fit_and_score("logistic"), linear.LOGISTIC_C_GRID, strict=True
        ):
            estimator = data.fit(LogisticRegression(alpha=width / c, tol=1e-8, max_iter=1000))
            expected = estimator.predict_proba(data.x_test)
            np.testing.assert_allclose(softmax(scores, axis=1), expected, atol=5e-3)

    def test_svm(self, class_count, width):
        problem = make_problem(class_count, width, signal_strength=2)
        data = make_reference_data(problem)
        for scores, c in zip(problem.fit_and_score("svm"), svm.C_GRID, strict=True):
            estimator = data.fit(SVC(C=c, gamma=1 / width))
            np.testing.assert_array_equal(scores.argmax(1), estimator.predict(data.x_test))
            if class_count == 2:
                expected = estimator.decision_function(data.x_test)
                np.testing.assert_allclose(scores[:, 1], expected, atol=5e-3)

    def test_knn(self, class_count, width):
        problem = make_problem(class_count, width, equal_speakers=True)
        data = make_reference_data(problem)
        expected = (
            KNeighborsClassifier(15).fit(data.x_train, data.y_train).predict_proba(data.x_test)
        )
        actual = np.exp(problem.fit_and_score("knn")[0]) - VOTE_SMOOTHING
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("class_count", [REGRESSION, 3])
def test_forest_arrays_match_scikit_learn(class_count):
    problem = make_problem(class_count)
    x_train, x_test = problem.x[:200], problem.x[200:]
    y = problem.fitter.dataset.y[:200]
    sample_weights = np.float32(problem.fitter.dataset.compute_sample_weights(np.arange(200)))
    model = forest.fit_forest(
        base.HeadTrainingData(x_train, y, sample_weights, class_count, seed=7)
    )
    (scores,) = forest.predict_forest_scores(model, base.QueryBatch(x_test))

    estimator_class = RandomForestClassifier if class_count else RandomForestRegressor
    estimator = estimator_class(**forest.FOREST_HYPERPARAMETERS, random_state=7)
    estimator.fit(x_train, y, sample_weights)
    if class_count:
        expected = estimator.predict_proba(x_test)
        np.testing.assert_allclose(np.exp(scores) - VOTE_SMOOTHING, expected, atol=1e-9)
    else:
        np.testing.assert_allclose(scores[:, 0], estimator.predict(x_test))


def test_ridge_regression_matches_scikit_learn():
    problem = make_problem(REGRESSION)
    data = make_reference_data(problem)
    expected = data.fit(Ridge(12)).predict(data.x_test)
    np.testing.assert_allclose(problem.fit_and_score("ridge")[0, :, 0], expected, atol=1e-3)


def test_support_vector_regression_matches_scikit_learn():
    problem = make_problem(REGRESSION)
    data = make_reference_data(problem)
    mean = np.average(data.y_train, weights=data.sample_weights)
    std = np.cov(data.y_train, aweights=data.sample_weights, ddof=0) ** 0.5
    estimator = data._replace(y_train=(data.y_train - mean) / std).fit(SVR(gamma=1 / 12))
    expected = estimator.predict(data.x_test) * std + mean
    np.testing.assert_allclose(problem.fit_and_score("svm")[0, :, 0], expected, atol=0.05)


@pytest.mark.parametrize(
    ("head", "class_count"),
    [
        (head, class_count)
        for head in HEAD_NAMES
        for class_count in (REGRESSION, 2, 3)
        if class_count or head not in CLASSIFICATION_ONLY_HEADS
    ],
)
def test_head_contract(head, class_count):
    """A head learns, is independent of other fits and test rows, and is saved as plain arrays."""
    depth = 3 if has_depth_axis(head) else None
    problem = make_problem(class_count, width=48, depth=depth, signal_strength=3)
    if head == "attention":  # it is permutation-invariant, so put the signal in every frame
        problem.x[:] = problem.x[:, 1:2]
    test_rows = problem.split.scored_rows
    scores = problem.fit_and_score(head)
    assert scores.shape == (len(problem.fitter.get_setting_names(head)), 60, class_count or 1)
    assert problem.compute_best_score(scores) > 0.75

    candidate = Candidate(HEAD_INPUT, head)
    other_split = FitRows(np.arange(100, 240), np.arange(100))
    request = {
        Candidate(HeadInput("", (1,)), head): [other_split],
        candidate: [other_split, problem.split],
    }
    batched_scores = problem.fitter.fit_and_score(request)[candidate][1]
    np.testing.assert_allclose(batched_scores, scores, atol=2e-2, rtol=1e-2)

    model = problem.fit_model(head)
    for array in model.values():
        assert isinstance(array, np.ndarray)
        assert array.dtype != object
    saved_model_scores = predict_head_scores(head, model, problem.x[test_rows[::-7]])
    np.testing.assert_allclose(saved_model_scores, scores[:, ::-7], atol=1e-3, rtol=1e-3)

    problem.x[test_rows[1:]] = 1e4
    first_row_scores = problem.fit_and_score(head)[:, 0]
    np.testing.assert_allclose(first_row_scores, scores[:, 0], atol=1e-3, rtol=1e-3)


def test_weighted_head_gives_the_informative_layer_the_largest_weight():
    problem = make_problem(2, depth=4, signal_strength=2)
    assert problem.fit_model("weighted")["mix"][-1, 0].argmax() == 1


def test_attention_head_beats_mean_pooling_when_one_frame_is_informative():
    problem = make_problem(2, width=16, depth=8, row_count=480, signal_strength=3)
    x = problem.x
    x[:, :, 0] = np.arange(8) == 1  # this feature marks the informative frame
    x[:, :, 0] += np.random.default_rng(0).normal(0, 0.05, x.shape[:2])
    attention_score = problem.compute_best_score(problem.fit_and_score("attention"))
    problem.fitter = replace(problem.fitter, load_input=lambda _: x.mean(1))
    mean_pooling_score = problem.compute_best_score(problem.fit_and_score("linear"))
    assert attention_score > mean_pooling_score + 0.1


@pytest.mark.parametrize("head", NEURAL_HEADS)
@pytest.mark.parametrize("class_count", [REGRESSION, 3])
def test_explicit_gradients_match_autograd(head, class_count):
    generator = torch.Generator().manual_seed(0)
    depth = 4 if has_depth_axis(head) else 1
    x = torch.randn(2, 5, depth, 6, generator=generator)  # (models, rows, depth, width)
    y = torch.arange(10).view(2, 5) % 3 if class_count else x[:, :, 0, 0]
    model = networks.init_parameters(head, depth, 6, class_count or 1, 0)
    scaler = networks.fit_scaler(head, x[0], torch.ones(5))
    parameters = {
        name: tensor + 0.3 * torch.randn(2, *tensor.shape, generator=generator)
        for name, tensor in (model | scaler).items()
    }
    mask = networks.sample_dropout_mask(5, parameters, generator)
    gradients = {name: torch.empty_like(parameters[name]) for name in model}
    networks.fill_gradients(gradients, parameters, x, y, mask)

    trainable = [parameters[name].requires_grad_() for name in model]
    loss = networks.compute_row_losses(networks.forward(parameters, x, mask), y).mean(1).sum()
    expected = dict(zip(model, torch.autograd.grad(loss, trainable), strict=True))
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)


def test_mlp_head_matches_a_plain_two_layer_network():
    parameters = networks.init_parameters("mlp", 1, 1024, 2, 0) | {
        "mean": torch.zeros(1, 1024),
        "scale": torch.ones(1, 1024),
        "weight": torch.randn(2, 256),
        "bias": torch.randn(1, 2),
    }
    x = torch.randn(5, 1024)
    hidden = torch.relu(x @ parameters["hidden"].T)
    expected = F.linear(hidden, parameters["weight"], parameters["bias"][0])
    batched_parameters = {name: tensor[None] for name, tensor in parameters.items()}
    (actual,) = networks.forward(batched_parameters, x[None, :, None])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["svm", "knn", "forest"])
@pytest.mark.parametrize("class_count", [REGRESSION, 3])
def test_large_set_approximation_is_close_to_the_exact_fit(monkeypatch, head, class_count):
    problem = make_problem(class_count, row_count=3000)
    monkeypatch.setattr(forest, "MAX_SAMPLES_PER_TREE", 3000)
    exact_score = problem.compute_best_score(problem.fit_and_score(head))
    monkeypatch.setattr(forest, "MAX_SAMPLES_PER_TREE", 1000)
    monkeypatch.setattr(base, "MAX_REFERENCE_ROWS", 1000)
    monkeypatch.setattr(svm, "MAX_REFERENCE_ROWS", 1000)
    monkeypatch.setattr(svm, "LANDMARK_COUNT", 200)
    assert len(problem.fit_model(head).get("reference", ())) < 1010
    assert problem.compute_best_score(problem.fit_and_score(head)) > exact_score - 0.04


@pytest.mark.parametrize("head", HEAD_NAMES)
def test_head_handles_constant_features_and_absent_classes(head):
    problem = make_problem(3, width=300, depth=2 if has_depth_axis(head) else None)
    problem.x[..., :100] = 3.7
    y = problem.fitter.dataset.y
    candidate = Candidate(HEAD_INPUT, head)
    fits = [
        FitRows(np.flatnonzero(y != 1), np.arange(9)),
        FitRows(np.flatnonzero(y == 2), np.arange(9)),
    ]
    two_class_scores, one_class_scores = problem.fitter.fit_and_score({candidate: fits})[candidate]
    assert np.isfinite(two_class_scores).all()
    assert (two_class_scores[-1].argmax(-1) != 1).all()
    assert (one_class_scores[-1].argmax(-1) == 2).all()


def test_sample_weights_balance_speakers_and_then_classes():
    speakers = list("aaaabbc")
    weights = make_dataset(speakers, list("xxxxxxy")).compute_sample_weights(np.arange(7))
    np.testing.assert_allclose(pd.Series(weights).groupby(speakers).sum(), [1.75, 1.75, 3.5])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("head", NEURAL_HEADS)
def test_neural_head_scores_match_between_cpu_and_gpu(head):
    problem = make_problem(3, depth=3 if has_depth_axis(head) else None)
    cpu_scores = problem.fit_and_score(head)
    problem.fitter = replace(problem.fitter, device="cuda")
    np.testing.assert_allclose(problem.fit_and_score(head), cpu_scores, atol=0.05)
