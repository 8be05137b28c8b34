"""The base class of the families' configurations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """The settings that determine an encoder's output.

    Feature-set ids hash the fields, so their names and defaults are part of the store format.
    """

    # Settings with one supported value. Ignoring any other value would silently give wrong vectors.
    FIXED_SETTINGS: ClassVar[Mapping[str, object]] = {}
    # Fields that are in `identity` even when they have their default value.
    REQUIRED_IDENTITY_FIELDS: ClassVar[Sequence[str]] = ()
    # The family name in `identity`. None for wav2vec2, whose ids have no such key.
    FAMILY: ClassVar[str | None] = None
    # Feature names, for an extractor that returns one row of named features and no frames.
    COLUMNS: ClassVar[tuple[str, ...]] = ()
    # Whether `COLUMNS` ends with `audio.vad.timing.TIMING_COLUMNS`.
    HAS_TIMING_COLUMNS: ClassVar[bool] = False
    # For a built-in model, the rough CPU seconds per second of audio. If it is not 0, a large job
    # runs the model in worker processes.
    CPU_COST: ClassVar[float] = 0
    # Whether the model was trained to tell speakers apart, so that search should prefer it.
    IS_SPEAKER_MODEL: ClassVar[bool] = False
    # If false, the encoder always runs in float32.
    supports_reduced_precision: ClassVar[bool] = True

    last_layer: int | None = None  # the last hidden state to compute; None for all

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Parse a transformers configuration, merged with that of its preprocessor.

        Raises ModelError if this family would not compute the model exactly.
        """
        check_fixed_settings(config, cls.FIXED_SETTINGS)
        settings: dict[str, Any] = {}
        for field in fields(cls):
            if field.name in config and field.name != "last_layer":
                value = config[field.name]
                settings[field.name] = tuple(value) if isinstance(value, list) else value
        return cls(**settings)

    @property
    def identity(self) -> dict[str, Any]:
        """The JSON values that a feature-set id hashes.

        Fields at their default are omitted, so adding a field changes no existing id.
        """
        identity: dict[str, Any] = {"family": self.FAMILY} if self.FAMILY else {}
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default or field.name in self.REQUIRED_IDENTITY_FIELDS:
                identity[field.name] = list(value) if isinstance(value, tuple) else value
        return identity

    @property
    @abstractmethod
    def block_count(self) -> int:
        """The number of transformer blocks in the checkpoint, regardless of `last_layer`."""

    @property
    @abstractmethod
    def embedding_dim(self) -> int:
        """The width of each hidden state."""

    @property
    def layer_count(self) -> int:
        """The number of hidden states: the first block's input, and each block's output."""
        return (self.block_count if self.last_layer is None else self.last_layer) + 1

    @property
    def has_frames(self) -> bool:
        """False if the encoder returns one row for each clip, which is stored as its mean."""
        return not self.COLUMNS

    @property
    def is_tunable(self) -> bool:
        return self.layer_count > 1

    @property
    def conv_feature_dim(self) -> int:
        """The width of the convolutional feature encoder's output."""
        return self.embedding_dim

    @property
    def hop_length(self) -> int:
        """The number of samples from one frame to the next."""
        return 320

    @property
    def min_samples(self) -> int:
        """The length of the shortest clip that can be encoded."""
        return 400

    @property
    def max_samples(self) -> float:
        """The length of the longest clip that can be encoded in one pass."""
        return math.inf

    def with_last_layer(self, layer: int | None) -> Self:
        """Return a copy that stops at `layer`. The final layer is equivalent to None."""
        return replace(self, last_layer=None if layer == self.block_count else layer)

    def compute_frame_centers(self, frame_count: int, sample_count: int) -> np.ndarray:
        """Return the center of each frame, in samples, for a clip of `sample_count` samples."""
        return np.arange(frame_count) * self.hop_length + self.min_samples / 2

    def count_padded_samples(self, sample_count: int) -> int:
        """Return the number of samples that the encoder processes for one clip, with padding."""
        return sample_count

    def estimate_macs(self, sample_count: int, frames_per_clip: int = 0) -> float:
        """Estimate the multiply-accumulate operations to encode `sample_count` samples.

        The cost of the attention scores is proportional to `frames_per_clip`.
        """
        frame_count = sample_count / self.hop_length
        macs_per_channel = 12 * self.embedding_dim + 2 * frames_per_clip
        return frame_count * self.block_count * self.embedding_dim * macs_per_channel


def check_fixed_settings(config: Mapping[str, Any], fixed_settings: Mapping[str, object]) -> None:
    """Raise ModelError if `config` differs from `fixed_settings`, or is not for 16 kHz audio."""
    for name, supported_value in {"sampling_rate": SAMPLE_RATE, **fixed_settings}.items():
        if config.get(name, supported_value) != supported_value:
            raise ModelError(
                f"it sets {name} to {config[name]!r}; only {supported_value!r} is supported"
            )
