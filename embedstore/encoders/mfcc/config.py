"""MFCCs, as a classical feature set with one layer and wav2vec2's frame rate."""

from dataclasses import dataclass

from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture


@dataclass(frozen=True)
class MfccArchitecture(Wav2Vec2Architecture):
    """20 coefficients from 40 mel bands, with their deltas and delta-deltas.

    Its feature-set ids are those of a wav2vec2 model of this width with no blocks.
    """

    CPU_COST = 1 / 1500
    supports_reduced_precision = False

    hidden_size: int = 60
    num_hidden_layers: int = 0
