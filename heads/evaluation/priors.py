"""The class frequencies that predicted probabilities assume, and conversion between them."""

from dataclasses import asdict, dataclass, replace
from typing import Self, cast

import numpy as np

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.results.run import PriorDescription, PriorSource, RunResult
from embedstore.option_names import format_option


@dataclass(frozen=True)
class ClassPriors:
    """The prior probability of each class. `PriorDescription` documents the fields."""

    training: list[float]
    assumed: list[float]
    source: PriorSource

    def with_prevalence(self, target: PredictionTarget, prevalence: float) -> Self:
        """Return these priors for a population in which the positive class has `prevalence`."""
        assumed = [prevalence if index == target.positive else 1 - prevalence for index in (0, 1)]
        return replace(self, assumed=assumed, source="prevalence")

    def adjust_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert a model's (..., classes) `probabilities` to the assumed priors, by Bayes' rule.

        Average segments first: the adjustment then keeps the order of the units.
        """
        if self.assumed == self.training:
            return probabilities
        weighted = probabilities * np.divide(self.assumed, self.training)
        return weighted / weighted.sum(-1, keepdims=True)

    def compute_weights(self, y: np.ndarray) -> np.ndarray:
        """Return a weight for each of the class indices `y`, to give the assumed frequencies."""
        if self.source == "study":
            return np.ones(len(y))
        return np.array(self.assumed)[y] / np.bincount(y)[y]

    def to_description(self) -> PriorDescription:
        return cast(PriorDescription, asdict(self))


def compute_priors(dataset: LabeledDataset, options: EvaluationOptions) -> ClassPriors | None:
    """Return the priors of models that are trained on `dataset`, or None for a numeric target."""
    if not (class_count := len(dataset.target.classes)):
        return None
    if options.balance:
        priors = _make_equal_priors(class_count)
    else:
        weights = dataset.compute_sample_weights(np.arange(len(dataset)), balance=False)
        frequencies = (np.bincount(dataset.y, weights, class_count) / weights.sum()).tolist()
        priors = ClassPriors(frequencies, frequencies, "study")
    if options.prevalence is None:
        return priors
    return priors.with_prevalence(dataset.target, options.prevalence)


def read_priors(result: RunResult) -> ClassPriors | None:
    """Return the priors of a stored `result`, or None for a numeric target."""
    if not (classes := result["target"]["classes"]):
        return None
    if "priors" in result:
        return ClassPriors(**result["priors"])
    # Up to version 0.2.0, probabilities were never adjusted.
    if result.get("balance", True):
        return _make_equal_priors(len(classes))
    counts = np.sum(result["headline"][result["level"]]["confusion"], axis=1)
    frequencies = (counts / counts.sum()).tolist()
    return ClassPriors(frequencies, frequencies, "study")


def adjust_threshold(
    target: PredictionTarget, priors: ClassPriors | None, threshold: float | None
) -> float | None:
    """Return the adjusted probability from which the positive class is predicted.

    `threshold` applies to unadjusted probabilities. None means the most probable class, in both.
    """
    if priors is None or target.positive is None or priors.assumed == priors.training:
        return threshold
    threshold = 0.5 if threshold is None else threshold
    probabilities = np.where(np.arange(2) == target.positive, threshold, 1 - threshold)
    return float(priors.adjust_probabilities(probabilities)[target.positive])


def describe_priors(target: PredictionTarget, priors: ClassPriors | None) -> str | None:
    """Return a sentence on what the probabilities assume, or None for a numeric `target`.

    `priors` is None for a saved model that did not record them.
    """
    if not target.classes:
        return None
    if priors is None:
        return (
            "The probabilities assume equally frequent classes, unless the model was trained with "
            f"{format_option('balance', False)}."
        )
    if priors.source == "equal":
        return (
            "The probabilities assume equally frequent classes, so they overstate a class that is "
            "rarer than that."
        )
    source = "" if priors.source == "prevalence" else ", as in the training data"
    if target.positive is None:
        return f"The probabilities assume unequal class frequencies{source}."
    return (
        f"The probabilities assume a prevalence of {100 * priors.assumed[target.positive]:.3g}% "
        f"for “{target.classes[target.positive]}”{source}."
    )


def _make_equal_priors(class_count: int) -> ClassPriors:
    frequencies = [1 / class_count] * class_count
    return ClassPriors(frequencies, frequencies, "equal")
