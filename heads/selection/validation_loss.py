"""The loss by which models are selected: squared error, or log loss after temperature scaling.

With few speakers, log loss has a much lower variance than accuracy.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

from embedstore.heads.evaluation.dataset import LabeledDataset

_MAX_NEWTON_STEPS = 30


@dataclass(frozen=True)
class SettingEvaluation:
    """The validation loss of one hyperparameter setting."""

    setting_index: int
    inverse_temperature: float  # calibrates the logits; 1 for regression
    group_losses: np.ndarray  # each speaker group's term of the loss

    @property
    def loss(self) -> float:
        return float(self.group_losses.sum())


def evaluate_settings(
    dataset: LabeledDataset, rows: np.ndarray, scores: np.ndarray, *, balance: bool
) -> list[SettingEvaluation]:
    """Calibrate and evaluate each setting of the (settings, rows, outputs) `scores`."""
    if dataset.target.classes:
        y = dataset.y[rows]
        weights = _compute_loss_weights(dataset, rows, balance)
        factors = [_fit_inverse_temperature(logits, y, weights) for logits in scores]
    else:
        factors = [1.0] * len(scores)
    calibrated = [logits * factor for logits, factor in zip(scores, factors, strict=True)]
    group_losses = compute_group_losses(dataset, rows, calibrated, balance=balance)
    return [
        SettingEvaluation(index, factor, group_losses[index])
        for index, factor in enumerate(factors)
    ]


def compute_group_losses(
    dataset: LabeledDataset, rows: np.ndarray, model_logits: Iterable[np.ndarray], *, balance: bool
) -> np.ndarray:
    """Return the (models, speaker groups) weighted losses of each model's (rows, outputs)."""
    y = dataset.y[rows]
    weights = _compute_loss_weights(dataset, rows, balance)
    _, groups = np.unique(dataset.group_indices[rows], return_inverse=True)

    def compute_row_losses(logits: np.ndarray) -> np.ndarray:
        if dataset.target.classes:
            return -log_softmax(logits.T, axis=0)[y, np.arange(len(y))]
        return (logits[:, 0] - y) ** 2

    return np.array(
        [np.bincount(groups, compute_row_losses(logits) * weights) for logits in model_logits]
    )


def _compute_loss_weights(dataset: LabeledDataset, rows: np.ndarray, balance: bool) -> np.ndarray:
    """Return sample weights that sum to 1."""
    return dataset.compute_sample_weights(rows, balance) / len(rows)


def _fit_inverse_temperature(logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Fit temperature scaling to (rows, classes) `logits` by Newton's method.

    As in Platt scaling, the labels are smoothed by one count, so that a few separable validation
    rows do not make the model overconfident.
    """
    row_count, class_count = logits.shape
    centered = np.ascontiguousarray((logits - logits.mean(1, keepdims=True)).T, float)
    rms = np.sqrt(np.square(centered).mean())
    if not rms > 0:
        return 1.0
    centered /= rms
    true_logits = centered[y, np.arange(row_count)]
    smoothed_true_logit = true_logits @ weights * row_count / (row_count + class_count)
    estimate = 0.0
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = softmax(centered * estimate, axis=0)
        expected_logits = (probabilities * centered).sum(0)
        logit_variances = (probabilities * centered**2).sum(0) - expected_logits**2
        gradient = smoothed_true_logit - expected_logits @ weights
        step = gradient / max(logit_variances @ weights, 1e-9)
        previous_estimate = estimate
        # A positive lower bound preserves the predicted class of a model at chance level.
        estimate = float(np.clip(estimate + step, 1e-3, 100))
        if abs(estimate - previous_estimate) < 1e-3 * estimate:
            break
    return estimate / rms
