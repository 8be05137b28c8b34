"""Read a checkpoint's tensors, under the names that transformers' base models use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from embedstore.errors import ModelError

NamedTensors = Iterator[tuple[str, Tensor]]

# (pattern, replacement): strip a task model's prefix, and unify the two spellings of weight norm.
_NAME_SUBSTITUTIONS = (
    (r"^(wav2vec2|hubert|wavlm|model|whisper)\.", ""),
    (r"parametrizations\.weight\.original0$", "weight_g"),
    (r"parametrizations\.weight\.original1$", "weight_v"),
)


class CheckpointWeights:
    """The tensors of a checkpoint, which modules remove by name as they are constructed."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {_normalize_name(name): tensor for name, tensor in tensors.items()}

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> Self:
        """Read safetensors or PyTorch files, without executing any code that they contain."""
        tensors: dict[str, Tensor] = {}
        for path in paths:
            try:
                if path.suffix == ".safetensors":
                    tensors |= load_file(path)
                else:
                    tensors |= torch.load(path, map_location="cpu", weights_only=True)
            except Exception as error:  # each format raises different exception types
                raise ModelError(
                    f"{path} is corrupt, contains more than plain tensors, or was saved before "
                    f"PyTorch 1.6 ({type(error).__name__}). Download it again, or convert it to "
                    "safetensors."
                ) from error
        return cls(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def pop_tensor(self, name: str, *shape: int) -> Tensor:
        """Remove a tensor and return it as float32. Raises ModelError unless it has `shape`."""
        if name not in self._tensors:
            raise ModelError(f"The checkpoint is missing the encoder weight {name}.")
        tensor = self._tensors.pop(name)
        if tensor.shape != shape:
            raise ModelError(
                f"The checkpoint's {name} has shape {tuple(tensor.shape)}, "
                f"but its architecture requires {shape}."
            )
        return tensor.float()

    def pop_parameter(self, name: str, *shape: int) -> nn.Parameter:
        return nn.Parameter(self.pop_tensor(name, *shape))


class PretrainedModule(nn.Module, ABC):
    """A module that takes tensors from `CheckpointWeights`, and can export them again."""

    @abstractmethod
    def export_weights(self) -> NamedTensors:
        """Yield this module's tensors, without its submodules', as transformers stores them."""


def _normalize_name(name: str) -> str:
    for pattern, replacement in _NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return name
