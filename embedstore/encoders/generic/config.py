"""The configuration of a speech encoder that has no native implementation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.architecture import Architecture, check_fixed_settings
from embedstore.errors import ModelError

# These do not affect the output.
_IGNORED_KEYS = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype")
_BLOCK_COUNT_KEYS = ("encoder_layers", "encoder_num_hidden_layers", "num_hidden_layers")
# Prefixes of the model types whose feature extractors append masked frames to a single clip.
_SELF_PADDING_MODEL_TYPES = ("wav2vec2-bert", "parakeet")


@dataclass(frozen=True)
class GenericArchitecture(Architecture):
    FAMILY = "transformers"
    supports_reduced_precision = False

    depth: int = 0  # the number of blocks
    size: int = 0  # the hidden size
    settings: str = ""  # the whole configuration as JSON, because any key may affect the output
    drops_masked_frames: bool = False  # release 0.2.0 and earlier pooled them

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        check_fixed_settings(config, cls.FIXED_SETTINGS)
        encoder_config = config.get("encoder_config") or config
        block_count = next(filter(None, map(encoder_config.get, _BLOCK_COUNT_KEYS)), None)
        hidden_size = encoder_config.get("hidden_size") or encoder_config.get("d_model")
        if not (isinstance(block_count, int) and isinstance(hidden_size, int)):
            raise ModelError(
                f"the configuration of its architecture {config.get('model_type')!r} has no layer "
                "count or hidden size"
            )
        settings = {key: value for key, value in config.items() if key not in _IGNORED_KEYS}
        is_self_padding = str(config.get("model_type")).startswith(_SELF_PADDING_MODEL_TYPES)
        return cls(block_count, hidden_size, json.dumps(settings, sort_keys=True), is_self_padding)

    @property
    def block_count(self) -> int:
        return self.depth

    @property
    def embedding_dim(self) -> int:
        return self.size

    @property
    def min_samples(self) -> int:
        return SAMPLE_RATE // 10  # enough for any common feature encoder

    @property
    def is_tunable(self) -> bool:
        return False

    def compute_frame_centers(self, frame_count: int, sample_count: int) -> np.ndarray:
        return (np.arange(frame_count) + 0.5) * sample_count / frame_count
