"""Load a sweep's inputs from its feature sets and their augmented copies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.models.inputs import HeadInput, load_head_input
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_command, format_option
from embedstore.store.feature_sets import list_training_augmentations
from embedstore.store.features import Features
from embedstore.store.reader import Store


@dataclass(frozen=True)
class HeadInputLoader:
    store: Store
    dataset: LabeledDataset
    feature_sets: Mapping[str, Features]  # by id
    augmented_sets: Mapping[str, Sequence[Features]]  # by the id of the original
    standardize_per_speaker: bool

    def load_with_augmentations(self, head_input: HeadInput) -> np.ndarray:
        """Load all rows of the dataset, followed by those of each augmented copy."""
        feature_sets = [self.feature_sets[head_input.model]]
        if head_input.form != "frames":
            feature_sets += self.augmented_sets[head_input.model]
        arrays = [self.load_rows(head_input, features, slice(None)) for features in feature_sets]
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]

    def load_rows(
        self, head_input: HeadInput, features: Features, rows: np.ndarray | slice
    ) -> np.ndarray:
        """Load `rows` of the dataset from `features`."""
        speakers = self.dataset.speaker_indices[rows] if self.standardize_per_speaker else None
        x = load_head_input(head_input, features, self.dataset.store_indices[rows], speakers)
        if tasks := self.dataset.tasks:
            return tasks.concatenate_features(x, rows)
        return x

    def get_display_name(self, feature_set_id: str) -> str:
        """Return the feature set's name, qualified if another set of the sweep has the same."""
        features = self.feature_sets[feature_set_id]
        names = [other.name for other in self.feature_sets.values()]
        return features.name if names.count(features.name) == 1 else features.spec.qualified_name


def find_augmented_sets(
    store: Store, dataset: LabeledDataset, features: Features, notes: MessageLog
) -> list[Features]:
    """Return the augmented copies of `features` that cover every row of `dataset`.

    A copy that covers only some rows is skipped, because its perturbation could reveal their class.
    """
    complete_sets = []
    missing_mask = np.zeros(len(dataset), bool)
    for spec in list_training_augmentations(store.path, features.spec):
        augmented = store.get_features_by_spec(spec)
        is_covered = augmented.covered()[dataset.store_indices]
        missing_mask |= ~is_covered
        if is_covered.all():
            complete_sets.append(augmented)
    if missing_mask.any():
        sources = format_values(dataset.segments["source"][missing_mask].unique())
        notes.warn(
            f"Leaving out augmented copies of {features.name}, which are missing for segments of "
            f"{sources}. Repeat {format_command('extract')} for those sources, or exclude uploads "
            f"and pipes with {format_option('where')}."
        )
    return complete_sets
