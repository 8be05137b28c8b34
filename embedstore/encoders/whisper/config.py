"""Whisper's encoder: two convolutions over a log-mel spectrogram, then a transformer."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from embedstore.encoders.architecture import Architecture
from embedstore.encoders.mel import HOP_LENGTH, WINDOW_LENGTH


@dataclass(frozen=True)
class WhisperArchitecture(Architecture):
    """Names and defaults are those of transformers' configuration."""

    FAMILY = "whisper"
    FIXED_SETTINGS = MappingProxyType(
        {
            "activation_function": "gelu",
            "n_fft": WINDOW_LENGTH,
            "hop_length": HOP_LENGTH,
            "dither": 0,
        }
    )

    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    num_mel_bins: int = 80
    max_source_positions: int = 1500
    padded: bool = False  # whether each clip is zero-padded to 30 s, as in Whisper's training

    @property
    def block_count(self) -> int:
        return self.encoder_layers

    @property
    def embedding_dim(self) -> int:
        return self.d_model

    @property
    def max_samples(self) -> float:
        return self.max_source_positions * self.hop_length

    @property
    def is_tunable(self) -> bool:
        return not self.padded  # training would need the padding's frames, which are not stored

    def count_padded_samples(self, sample_count: int) -> int:
        return int(self.max_samples) if self.padded else sample_count

    def compute_frame_centers(self, frame_count: int, sample_count: int) -> np.ndarray:
        return np.arange(frame_count) * self.hop_length
