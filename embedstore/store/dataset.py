"""A feature set as a torch Dataset."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from embedstore.errors import UsageError
from embedstore.store.segments import resolve_column_name


class DatasetItem(TypedDict):
    """One segment of a `FeatureDataset`."""

    id: str
    """The segment's id."""
    speaker: str
    """The speaker's id, or an empty string if it is unknown."""
    features: torch.Tensor
    """float32 (dim,) or (frames, dim). Several layers add an axis before `dim`."""
    target: NotRequired[torch.Tensor]
    """The label's value, or its index in `classes`. Present if the dataset has a target."""


class PaddedBatch(TypedDict):
    """A batch of frame sequences, from `FeatureDataset.collate`."""

    id: list[str]
    """The segments' ids."""
    speaker: list[str]
    """Their speakers' ids."""
    features: torch.Tensor
    """float32 (segments, frames, dim) or (segments, frames, layers, dim), padded with zeros."""
    target: NotRequired[torch.Tensor]
    """(segments,). Present if the dataset has a target."""
    lengths: torch.Tensor
    """(segments,): the number of frames before padding."""


class FeatureDataset(Dataset):
    """The segments at `positions`. It works in DataLoader workers under fork and spawn.

    `features` is either their pooled vectors, or a picklable function that reads the frames of the
    segment at a position. A text target is encoded as an index into `classes`, which lists the
    classes of the whole store so that datasets of different rows agree.
    """

    def __init__(
        self,
        features: np.ndarray | Callable[[int], np.ndarray],
        segments: pd.DataFrame,
        positions: np.ndarray,
        target: str | None,
    ) -> None:
        self._features = features
        self._positions = positions
        self._ids = segments["id"].to_numpy(object)[positions]
        self.speakers = segments["speaker"].to_numpy(object, na_value="")[positions]
        self._targets: np.ndarray | None = None
        self.classes: list[str] | None = None
        if target is not None:
            self._targets, self.classes = _encode_targets(segments, positions, target)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> DatasetItem:
        if isinstance(self._features, np.ndarray):
            values = self._features[index]
        else:
            values = self._features(self._positions[index])
        item = DatasetItem(
            id=self._ids[index], speaker=self.speakers[index], features=torch.tensor(values).float()
        )
        if self._targets is not None:
            item["target"] = torch.tensor(self._targets[index])
        return item

    @staticmethod
    def collate(items: list[DatasetItem]) -> PaddedBatch:
        """A `collate_fn` for frames, which pads them with zeros and adds their `lengths`."""
        sequences = [item["features"] for item in items]
        # The placeholder keeps default_collate from stacking sequences of different lengths.
        batch = default_collate([{**item, "features": 0} for item in items])
        batch["features"] = pad_sequence(sequences, batch_first=True)
        batch["lengths"] = torch.tensor([len(sequence) for sequence in sequences])
        return batch


def _encode_targets(
    segments: pd.DataFrame, positions: np.ndarray, target: str
) -> tuple[np.ndarray, list[str] | None]:
    """Return the targets at `positions`, and the class names if the column is not numeric."""
    column = segments[resolve_column_name(segments, target)]
    if missing_count := int(column.iloc[positions].isna().sum()):
        raise UsageError(
            f"{missing_count} segments have no {target}. "
            f"Pass rows=store.segments[{column.name!r}].notna()."
        )
    if pd.api.types.is_numeric_dtype(column):
        dtype = np.float32 if column.dtype.kind == "f" else np.int64
        return column.iloc[positions].to_numpy(dtype), None
    categorical = column.astype("category").cat
    return categorical.codes.to_numpy(np.int64)[positions], list(categorical.categories)
