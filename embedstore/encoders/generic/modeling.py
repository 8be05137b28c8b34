"""Run a model through transformers, one clip at a time."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.generic.config import GenericArchitecture
from embedstore.encoders.nn.packing import PackedLayout, pack_sequences
from embedstore.encoders.synthetic_speech import make_test_signal
from embedstore.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OPTIONAL_WEIGHT_SUBSTRINGS = ("masked_spec_embed", "decoder.")  # inference does not use these


class TransformersExtractor:
    """A `HiddenStateExtractor` that computes all layers in `extract_features`."""

    allows_nan: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        try:
            from transformers import AutoFeatureExtractor
        except ModuleNotFoundError as error:
            raise ModelError(
                f"{checkpoint.name} requires transformers. In the checkout, run: pip install "
                "'.[transformers]'"
            ) from error
        self._architecture = cast(GenericArchitecture, checkpoint.architecture)
        self._device = device
        self._lock = threading.Lock()
        try:
            directory = checkpoint.weights[0].parent
            self._preprocessor = AutoFeatureExtractor.from_pretrained(
                directory, trust_remote_code=False, local_files_only=True
            )
            self._model = _load_frozen_encoder(checkpoint.weights[0], device)
            self._validate_hidden_states()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each model raises different exception types
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            if "trust_remote_code" in str(error):
                reason = "it requires custom code, which embedstore never runs"
            raise ModelError(f"Cannot use the model {checkpoint.name!r}: {reason}.") from error

    def extract_features(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        with self._lock:  # some models cache tensors between calls
            return pack_sequences([self._compute_hidden_states(clip) for clip in waveforms])

    def iter_hidden_states(self, features: Tensor, layout: PackedLayout) -> Iterator[Tensor]:
        hidden_states = features.unbind(1)[: self._architecture.layer_count]
        return (hidden_state.contiguous() for hidden_state in hidden_states)

    def _validate_hidden_states(self) -> None:
        """Raise ModelError unless each layer returns frames in proportion to the clip's length."""
        signal = make_test_signal()
        short_states = self._compute_hidden_states(signal[:SAMPLE_RATE])
        long_states = self._compute_hidden_states(signal[: 3 * SAMPLE_RATE])
        layer_count = self._architecture.block_count + 1
        dim = self._architecture.embedding_dim
        if short_states.shape[1:] != (layer_count, dim):
            raise ModelError(f"it does not return {layer_count} hidden states of width {dim}")
        if not 2.5 < len(long_states) / len(short_states) < 3.5:
            raise ModelError(
                "it pads or truncates every clip to one length, which would distort the means"
            )

    def _compute_hidden_states(self, waveform: np.ndarray) -> Tensor:
        """Return (frames, layers, dim)."""
        inputs = self._preprocessor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        output = self._model(**inputs.to(self._device), output_hidden_states=True)
        hidden_states = list(output.hidden_states)
        # Prefer the output after the final normalization, unless an adapter has shortened it.
        if output.last_hidden_state.shape == hidden_states[-1].shape:
            hidden_states[-1] = output.last_hidden_state
        frames = torch.cat(hidden_states).movedim(0, 1)
        if self._architecture.drops_masked_frames:
            # A model that subsamples its input returns a mask of its own.
            (mask,) = output.get("attention_mask", inputs["attention_mask"])
            return frames[mask.bool()]
        return frames


def _load_frozen_encoder(weights_path: Path, device: torch.device) -> "PreTrainedModel":
    from transformers import AutoModel

    model, loading_info = AutoModel.from_pretrained(
        weights_path.parent,
        use_safetensors=weights_path.suffix == ".safetensors",  # the directory may have both
        dtype=torch.float32,
        output_loading_info=True,
        weights_only=True,
        trust_remote_code=False,
        local_files_only=True,
    )
    for name in sorted(loading_info["missing_keys"]):
        if not any(substring in name for substring in _OPTIONAL_WEIGHT_SUBSTRINGS):
            raise ModelError(f"it is missing the encoder weight {name}")
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    for parameter in encoder.parameters():  # memory-mapped tensors would change with the file
        parameter.data = parameter.data.clone()
    return encoder.eval().requires_grad_(False).to(device)
