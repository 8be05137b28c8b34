"""Load the model that computes the speaker embeddings: Resemblyzer, or a CAM++ checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.diarization import resemblyzer
from embedstore.embedding.arrays import normalize_l2
from embedstore.embedding.model import compute_weights_digest
from embedstore.encoders.campplus import weights_file as campplus
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.inference import HiddenStateExtractor
from embedstore.encoders.loading import load_extractor
from embedstore.encoders.runtime.precision import use_full_precision
from embedstore.encoders.runtime.threads import use_single_thread
from embedstore.errors import ModelError
from embedstore.option_names import format_option
from embedstore.paths import PathLike

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SpeakerModel:
    """A loaded speaker encoder, which several threads may share."""

    name: str  # the argument of `load_speaker_model` that loads it again: an alias or absolute path
    weights_digest: str
    encode_batch: Callable[[Sequence[np.ndarray]], np.ndarray]
    hop_length: int  # between windows; longer for a slower model
    batch_size: int  # in windows
    speaker_distance: float  # the typical cosine distance between two speakers' centroids
    min_vote: float  # the margin that assigns speech, as a fraction of its speaker's median margin
    is_noise_sensitive: bool  # whether noise moves an embedding nearly as far as another speaker

    def embed_windows(self, windows: Sequence[np.ndarray]) -> np.ndarray:
        """Return unit vectors for 16 kHz `windows` of equal length, computed on one CPU thread."""
        with use_single_thread(), use_full_precision(_CPU), torch.inference_mode():
            return normalize_l2(self.encode_batch(windows))


def load_speaker_model(name: PathLike = defaults.SPEAKER_MODEL) -> SpeakerModel:
    """Load "resemblyzer", "campplus" or a checkpoint file. Raises ModelError if that fails.

    The model is not put in the encoder cache, so it does not evict the encoder that is there.
    """
    if name == resemblyzer.MODEL_NAME:
        return SpeakerModel(
            name=resemblyzer.MODEL_NAME,
            weights_digest=resemblyzer.CHECKPOINT_SHA256,
            encode_batch=partial(resemblyzer.encode_windows, resemblyzer.load_speaker_encoder()),
            hop_length=round(0.36 * SAMPLE_RATE),
            batch_size=48,
            speaker_distance=0.3,
            min_vote=0.25,
            is_noise_sensitive=True,
        )
    if name != campplus.MODEL_NAME and not Path(name).expanduser().is_file():
        raise ModelError(
            f"{format_option('speaker_model')} must be {resemblyzer.MODEL_NAME}, "
            f"{campplus.MODEL_NAME} or the file of a CAM++ checkpoint, not {str(name)!r}."
        )
    checkpoint = find_checkpoint(str(name))
    return SpeakerModel(
        name=checkpoint.origin,
        weights_digest=compute_weights_digest(checkpoint.weights, {}),
        encode_batch=partial(_encode_windows, load_extractor(checkpoint, _CPU, "float32")),
        hop_length=round(0.72 * SAMPLE_RATE),
        batch_size=12,
        speaker_distance=0.6,
        min_vote=0.15,
        is_noise_sensitive=False,
    )


def _encode_windows(extractor: HiddenStateExtractor, windows: Sequence[np.ndarray]) -> np.ndarray:
    embeddings, _ = extractor.extract_features(windows)
    return embeddings.numpy()
