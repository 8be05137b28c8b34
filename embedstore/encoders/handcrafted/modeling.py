"""Adapt a module's `compute_features` to the interface of the neural encoders."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.handcrafted.config import HandcraftedArchitecture
from embedstore.encoders.nn.packing import PackedLayout, pack_sequences
from embedstore.errors import ModelError
from embedstore.option_names import format_option


class HandcraftedExtractor:
    """A `HiddenStateExtractor` with one layer and one frame per clip. It runs on the CPU."""

    allows_nan: ClassVar[bool] = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        architecture = cast(HandcraftedArchitecture, checkpoint.architecture)
        family = architecture.FAMILY
        try:
            module = import_module(f"{__package__}.{family}")
        except ModuleNotFoundError as error:
            raise ModelError(
                f"{format_option('model', family)} needs {error.name}, which is "
                f"{architecture.LICENSE_TERMS}. In the checkout, run: pip install '.[{family}]'"
            ) from error
        self._compute_features: Callable[[np.ndarray], Sequence[float]] = module.compute_features

    def extract_features(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        rows = [np.array([self._compute_features(waveform)], np.float32) for waveform in waveforms]
        return pack_sequences([torch.from_numpy(row) for row in rows])

    def iter_hidden_states(self, features: Tensor, layout: PackedLayout) -> Iterator[Tensor]:
        yield features.masked_fill(features.isinf(), np.nan)
