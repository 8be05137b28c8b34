"""WavLM: wav2vec2 with a gated relative position bias in its attention."""

from dataclasses import dataclass

from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture


@dataclass(frozen=True)
class WavLMArchitecture(Wav2Vec2Architecture):
    FAMILY = "wavlm"

    num_buckets: int = 320
    max_bucket_distance: int = 800
