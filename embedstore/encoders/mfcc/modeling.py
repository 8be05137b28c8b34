"""Compute MFCCs with torchaudio."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.nn.packing import PackedLayout, pack_sequences
from embedstore.errors import ModelError
from embedstore.option_names import format_option

_MEL_BAND_COUNT = 40


class MfccExtractor:
    """A `HiddenStateExtractor` with one layer. It runs on the CPU, regardless of `device`."""

    allows_nan: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        try:
            import torchaudio
        except (ImportError, OSError) as error:
            raise ModelError(
                f"{format_option('model', 'mfcc')} needs a torchaudio that is built for this "
                f"torch: install both from the same package index. Importing it failed: {error}"
            ) from error
        architecture = checkpoint.architecture
        mel_options = {
            "n_fft": architecture.min_samples,
            "hop_length": architecture.hop_length,
            "n_mels": _MEL_BAND_COUNT,
            "center": False,
        }
        self._compute_mfcc = torchaudio.transforms.MFCC(
            SAMPLE_RATE, architecture.embedding_dim // 3, melkwargs=mel_options
        )
        self._compute_deltas = torchaudio.functional.compute_deltas

    def extract_features(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        # Not batched, because the decibel floor is relative to the loudest frame of the input.
        return pack_sequences([self._compute_clip_features(waveform) for waveform in waveforms])

    def iter_hidden_states(self, features: Tensor, layout: PackedLayout) -> Iterator[Tensor]:
        yield features

    def _compute_clip_features(self, waveform: np.ndarray) -> Tensor:
        samples = torch.from_numpy(waveform)
        samples = (samples - samples.mean()) * torch.rsqrt(samples.var(correction=0) + 1e-7)
        coefficients = self._compute_mfcc(samples)
        deltas = self._compute_deltas(coefficients)
        return torch.cat([coefficients, deltas, self._compute_deltas(deltas)]).T
