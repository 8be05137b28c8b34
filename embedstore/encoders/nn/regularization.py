"""Training-time options of the forward pass. Random draws use torch's global generator."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedstore.encoders.nn.packing import PackedLayout, copy_to_device

TIME_MASK_LENGTH = 10  # frames per masked span


@dataclass(frozen=True)
class RegularizationConfig:
    dropout: float = 0.0  # on the attention and feed-forward branches of each block
    layerdrop: float = 0.0  # the probability of skipping a block
    time_mask: float = 0.0  # the fraction of frames to mask
    recompute: bool = False  # gradient checkpointing: keep only the input of each block


NO_REGULARIZATION = RegularizationConfig()


def sample_time_mask(layout: PackedLayout, fraction: float, device: torch.device) -> Tensor:
    """Return a bool (frames, 1) mask of random spans that cover about `fraction` of each clip.

    A clip that is shorter than two spans is not masked.
    """
    mask = np.zeros((len(layout.sequence_ids), 1), bool)
    for offset, length in zip(layout.offsets.tolist(), layout.lengths.tolist(), strict=False):
        if length >= 2 * TIME_MASK_LENGTH:
            span_count = int(fraction * length / TIME_MASK_LENGTH + torch.rand(()))
            span_starts = offset + torch.randint(length - TIME_MASK_LENGTH + 1, (span_count, 1))
            mask[span_starts.numpy() + np.arange(TIME_MASK_LENGTH)] = True
    return copy_to_device(mask, device)
