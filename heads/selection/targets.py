"""Encode a training set's targets for a head, and map the head's outputs back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.models.base import ModelArrays

# Keys of `model.npz`. Regression has `y_scale`, the targets' mean and standard deviation.
# Classification has `present`, the classes in the training set, and `outputs`, the class count.
TARGET_MAPPING_KEYS = ("y_scale", "present", "outputs")


@dataclass(frozen=True)
class TrainingTargets:
    y: np.ndarray  # class indices, or standardized values
    sample_weights: np.ndarray
    mapping: ModelArrays  # for `restore_target_space`

    @property
    def class_count(self) -> int:
        """The number of classes in the training set, or 0 for regression."""
        return len(self.mapping.get("present", ()))

    @property
    def variance(self) -> float:
        """The variance that standardization divided out, or 1 for classification."""
        return self.mapping["y_scale"][1] ** 2 if "y_scale" in self.mapping else 1


class TrainingSet(NamedTuple):
    """Training rows of a loaded input, with their augmented copies."""

    rows: np.ndarray
    y: np.ndarray
    sample_weights: np.ndarray


def add_augmented_rows(
    dataset: LabeledDataset, rows: np.ndarray, targets: TrainingTargets, input_row_count: int
) -> TrainingSet:
    """Repeat `rows` for each copy of `dataset` in an input of `input_row_count` rows."""
    copy_offsets = np.arange(0, input_row_count, len(dataset))
    return TrainingSet(
        (rows + copy_offsets[:, None]).ravel(),
        np.tile(targets.y, len(copy_offsets)),
        np.tile(targets.sample_weights, len(copy_offsets)),
    )


def prepare_targets(dataset: LabeledDataset, rows: np.ndarray, balance: bool) -> TrainingTargets:
    """Encode the targets of `rows`: standardized, or as indices into the classes that occur."""
    y = dataset.y[rows]
    sample_weights = dataset.compute_sample_weights(rows, balance)
    if dataset.target.classes:
        present_classes, class_indices = np.unique(y, return_inverse=True)
        mapping = {"present": present_classes, "outputs": np.array(dataset.target.output_count)}
        return TrainingTargets(class_indices, sample_weights, mapping)
    mean = np.average(y, weights=sample_weights)
    std = np.sqrt(np.average((y - mean) ** 2, weights=sample_weights)) or 1.0
    return TrainingTargets((y - mean) / std, sample_weights, {"y_scale": np.array([mean, std])})


def prepare_neural_targets(
    dataset: LabeledDataset, rows: np.ndarray, balance: bool
) -> TrainingTargets:
    """As `prepare_targets`, but indexing all classes: batched heads share one output shape."""
    targets = prepare_targets(dataset, rows, balance)
    return replace(targets, y=dataset.y[rows]) if dataset.target.classes else targets


def restore_target_space(scores: np.ndarray, mapping: Mapping[str, Any]) -> np.ndarray:
    """Undo the standardization, or give the classes absent from training the lowest score."""
    if "y_scale" in mapping:
        mean, std = mapping["y_scale"]
        return scores.astype(float) * std + mean
    if "present" not in mapping or len(mapping["present"]) == mapping["outputs"]:
        return scores.astype(np.float32)
    if scores.shape[-1] == mapping["outputs"]:
        scores = scores[..., mapping["present"]]
    all_scores = np.repeat(scores.min(-1, keepdims=True) - 1, mapping["outputs"], axis=-1)
    all_scores[..., mapping["present"]] = scores
    return all_scores.astype(np.float32)
