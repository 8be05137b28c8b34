"""What all folds of a fine-tuning run share: the data, the pretrained encoder and the head."""

from contextlib import ExitStack, closing
from functools import cached_property

import numpy as np

from embedstore.encoders.training import TrainableScope
from embedstore.errors import UsageError
from embedstore.extraction import backfill
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.finetuning.options import FinetuneOptions
from embedstore.heads.finetuning.training_inputs import (
    CachedActivations,
    DecodedWaveforms,
    TrainingInputs,
)
from embedstore.heads.models.inputs import add_depth_axis, load_head_input
from embedstore.option_names import format_option
from embedstore.store.features import Features
from embedstore.store.reader import Store


class FinetuneTask:
    """`options`, resolved against a store. The checkpoint and the audio are opened on first use."""

    def __init__(self, store: Store, dataset: LabeledDataset, options: FinetuneOptions) -> None:
        self.store = store
        self.dataset = dataset
        self.options = options
        self.features = store.features(options.model)
        if self.features.layers < 2:
            raise UsageError(
                f"{self.features.name} is not a neural encoder, so it cannot be tuned. Use sweep."
            )
        self.features.require_array("pooled", dataset.store_indices)
        self.head_input, self.head = options.resolve_candidate(self.features)
        self.start_array = options.resolve_start_array(self.features)
        if options.has_full_phase and self._has_only_frozen_inputs():
            raise UsageError(
                f"The head reads no layer that {format_option('depth', options.depth)} trains."
            )
        self._resources = ExitStack()

    @cached_property
    def pretrained_target(self) -> FeatureSetTarget:
        """The pretrained feature set, as the destination of the frozen part's output."""
        return self._build_target([self.start_array])

    @cached_property
    def training_inputs(self) -> TrainingInputs:
        """The input of the trainable part of the encoder, computed once for all folds."""
        target = self.pretrained_target
        if self.start_array == "audio":
            waveforms = DecodedWaveforms(self.store, self.dataset, target.context_samples)
            return self._resources.enter_context(closing(waveforms))
        return CachedActivations(self.store, self.dataset, target, self.options.device)

    def extract_head_inputs(self) -> None:
        """Store the pretrained encoder's frames, if the head reads frames and they are missing."""
        if self.head_input.form == "frames":
            self.extract_missing_features(self._build_target(self.head_input.required_arrays))

    def extract_missing_features(self, target: FeatureSetTarget) -> None:
        keys = self.dataset.segments["key"]
        backfill.fill_missing_features(self.store, keys, target, self.options.device)

    def load_head_inputs(self, features: Features, rows: np.ndarray) -> np.ndarray:
        """Load the head's (rows, depth, width) input from any feature set of this architecture."""
        store_indices = self.dataset.store_indices[rows]
        return add_depth_axis(load_head_input(self.head_input, features, store_indices))

    def close(self) -> None:
        self._resources.close()

    def _has_only_frozen_inputs(self) -> bool:
        scope = TrainableScope(self.start_array)
        return scope.starts_from_frames and self.head_input.layers[-1] <= scope.first_layer

    def _build_target(self, arrays: list[str]) -> FeatureSetTarget:
        spec = self.features.spec
        return FeatureSetTarget.from_spec(self.store.path, spec, arrays, self.options.encoder)
