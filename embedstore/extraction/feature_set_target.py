"""A feature set to fill, and which of its arrays are missing from the store."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from embedstore.embedding.model import PRECISIONS, EmbeddingModel
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.extraction import spec_model
from embedstore.option_names import format_option
from embedstore.store.coverage import ArrayLookup, CoverageIndex
from embedstore.store.feature_sets import FeatureSetSpec, read_specs

if TYPE_CHECKING:
    from embedstore.encoders.runtime.device import ComputeDevice


class FeatureSetTarget(EmbeddingModel):
    """A model, and the `arrays` to write to its feature set in `store`."""

    def __init__(
        self,
        store: Path,
        checkpoint: Checkpoint,
        arrays: Sequence[str],
        context: int,
        precision: str | None,
        related_specs: Sequence[FeatureSetSpec] | None = None,
    ) -> None:
        """`context` is in samples. Without a `precision`, a stored set or the device decides it.

        The weight files are those of `related_specs`: by default, the store's sets of the same hub
        revision. A directory has no revision, so its files may be different models.
        """
        if related_specs is None:
            stored_specs = read_specs(store) if checkpoint.revision else []
            related_specs = [spec for spec in stored_specs if spec.revision == checkpoint.revision]
        checkpoint, weights = spec_model.select_weight_format(checkpoint, related_specs, store)
        super().__init__(checkpoint, context, precision, weights.by_file)
        self.store = store
        self.arrays = list(arrays)
        self.augmentation_name: str | None = None  # the augmentation applied before encoding
        self._stored_spec: FeatureSetSpec | None = None  # the set that is being resumed
        self._fingerprint_cache = weights.cache

    @classmethod
    def from_spec(
        cls, store: Path, spec: FeatureSetSpec, arrays: Sequence[str], encoder: str | None = None
    ) -> Self:
        """Create the target that adds to `spec`. `encoder` is as in `find_spec_model`."""
        checkpoint = spec_model.find_spec_checkpoint(spec, encoder)
        target = cls(store, checkpoint, arrays, spec.context, spec.precision, [spec])
        target.augmentation_name = spec.augmentation
        spec_model.validate_spec_model(target, spec)
        spec_model.try_save_cache(target._fingerprint_cache, store)
        return target

    @property
    def resolved_spec(self) -> FeatureSetSpec:
        """The spec of the set to fill. It assumes float32 while the precision is undecided."""
        return self._stored_spec or self.build_spec(self.precision or "float32")

    @property
    def is_precision_undecided(self) -> bool:
        return not (self._stored_spec or self.precision)

    def build_spec(self, precision: str) -> FeatureSetSpec:
        return spec_model.build_spec(self, precision, self.augmentation_name)

    def with_augmentation(self, name: str) -> Self:
        """Return the target for augmented copies: the same precision, and pooled vectors only."""
        target = copy(self)
        target.precision = self.resolved_spec.precision
        target.arrays = ["pooled"]
        target.augmentation_name = name
        target._stored_spec = None
        return target

    def save_weight_fingerprints(self) -> None:
        self._fingerprint_cache.save_entries()

    def select_feature_set(self, keys: pd.Series) -> "TargetCoverage":
        """Select the stored set to resume, if there is one, and return its coverage of `keys`.

        Without a precision, that is the set with pooled vectors for the most keys.
        """
        self._stored_spec = None
        coverage = TargetCoverage(
            self,
            {array: np.ones(len(keys), bool) for array in self.arrays},
            np.zeros(len(keys), np.int64),
        )
        max_covered_count = -1
        for spec in self._read_candidate_specs():
            index = CoverageIndex(spec.get_parts_directory(self.store), keys)
            lookups = index.find_entries(keys, ["pooled", *self.arrays])
            covered_count = lookups["pooled"].complete_mask.sum()
            if covered_count > max_covered_count:
                max_covered_count = covered_count
                self._stored_spec = spec
                coverage = TargetCoverage(
                    self,
                    {array: ~lookups[array].complete_mask for array in self.arrays},
                    index.count_samples(lookups["pooled"]),
                    lookups,
                    index.chunk_indices,
                )
        return coverage

    def load_for_extraction(self, device: "ComputeDevice") -> FeatureSetSpec:
        """Load the encoder in exactly the precision of the set to fill, and return its spec."""
        if self.is_precision_undecided:  # a new set takes the first that passes the parity check
            candidates = dict.fromkeys([device.default_precision, "float32"])
            self.precision = self.load_encoder(device, *candidates)
        spec = self.resolved_spec
        hint = (
            ", and a feature set never mixes precisions. Use one, or pass "
            f"{format_option('precision', 'float32')} to start another set"
        )
        self.require_precision(device, spec.precision, hint)
        self.load_encoder(device, spec.precision)
        return spec

    def preload_encoder(self, device: "ComputeDevice") -> None:
        """Load the encoder before `select_feature_set`, unless that could change its precision."""
        if self.precision or not self._read_candidate_specs():
            self.load_for_extraction(device)

    def _read_candidate_specs(self) -> list[FeatureSetSpec]:
        precisions = [self.precision] if self.precision else PRECISIONS
        return [
            spec
            for precision in precisions
            for spec in read_specs(self.store, self.build_spec(precision).id)
        ]


@dataclass(frozen=True)
class TargetCoverage:
    """What the store has of one target's arrays, for each row of a list of segment keys."""

    target: FeatureSetTarget
    missing_masks: Mapping[str, np.ndarray]  # by array name: whether any chunk is missing
    stored_sample_counts: np.ndarray  # of the chunks that have pooled vectors
    # The entries of each array, and each entry's chunk index. Without these, a missing array is
    # missing from every chunk.
    lookups: Mapping[str, ArrayLookup] = field(default_factory=dict)
    chunk_indices: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def find_missing_arrays(self, row_index: int, chunk_count: int) -> list[list[str]]:
        """Return the names of the missing arrays for each chunk of one segment."""
        missing_arrays: list[list[str]] = [[] for _ in range(chunk_count)]
        for array, missing_mask in self.missing_masks.items():
            if missing_mask[row_index]:
                for chunk_index in set(range(chunk_count)) - self._get_chunks(array, row_index):
                    missing_arrays[chunk_index].append(array)
        return missing_arrays

    def _get_chunks(self, array: str, row_index: int) -> set[int]:
        if array not in self.lookups:
            return set()
        return set(self.chunk_indices[self.lookups[array].get_entries(row_index)])


def compute_missing_mask(coverages: Iterable[TargetCoverage]) -> np.ndarray:
    """Return whether each row is missing any array of any target."""
    masks = [mask for coverage in coverages for mask in coverage.missing_masks.values()]
    return np.any(masks, axis=0)
