"""The configuration of CAM++ (Wang et al., 2023), as 3D-Speaker publishes it."""

from dataclasses import dataclass

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.architecture import Architecture

EMBEDDING_WEIGHT_NAME = "xvector.dense.linear.weight"
_MACS_PER_SECOND = 565e6


@dataclass(frozen=True)
class CampplusArchitecture(Architecture):
    """The published checkpoints differ only in the width of the embedding."""

    FAMILY = "campplus"
    IS_SPEAKER_MODEL = True
    supports_reduced_precision = False

    embedding_size: int = 192

    @property
    def block_count(self) -> int:
        return 0

    @property
    def embedding_dim(self) -> int:
        return self.embedding_size

    @property
    def has_frames(self) -> bool:
        return False

    @property
    def min_samples(self) -> int:
        return SAMPLE_RATE // 10  # a standard deviation over time needs several frames

    def estimate_macs(self, sample_count: int, frames_per_clip: int = 0) -> float:
        return _MACS_PER_SECOND * sample_count / SAMPLE_RATE
