"""Build a checkpoint's network, and cache the most recent one for later calls in the process."""

import pkgutil
import threading
from collections.abc import Hashable
from typing import Any

import torch

from embedstore.encoders.architecture import Architecture
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.inference import HiddenStateExtractor
from embedstore.encoders.nn.transformer import EncoderNetwork
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.registry import get_family
from embedstore.encoders.runtime.device import ComputeDevice

_extractor_cache: dict[Hashable, HiddenStateExtractor] = {}  # at most one entry
_cache_lock = threading.RLock()


def build_network(architecture: Architecture, weights: CheckpointWeights) -> EncoderNetwork:
    """Return a trainable float32 network. The family must be implemented as an EncoderNetwork."""
    return _import_implementation(architecture)(architecture, weights)


def load_network(checkpoint: Checkpoint) -> EncoderNetwork:
    """Read the weights of `checkpoint`, and return its trainable network with all blocks."""
    return build_network(checkpoint.architecture, CheckpointWeights.from_files(checkpoint.weights))


def load_extractor(
    checkpoint: Checkpoint, device: torch.device, precision: str
) -> HiddenStateExtractor:
    """Return an inference-only extractor for a checkpoint of any family, bypassing the cache."""
    implementation = _import_implementation(checkpoint.architecture)
    if issubclass(implementation, EncoderNetwork):
        network = load_network(checkpoint).truncate_blocks(checkpoint.architecture.layer_count - 1)
        return network.freeze_for_inference(device, precision)
    return implementation(checkpoint, device)


def load_cached_extractor(
    checkpoint: Checkpoint, weights_digest: str, device: ComputeDevice, precision: str
) -> HiddenStateExtractor:
    """As `load_extractor`, but reuse the previous result if its arguments were equivalent.

    `weights_digest` is part of the cache key, so a modified weight file is read again.
    """
    if not checkpoint.weights:
        return load_extractor(checkpoint, device.torch_device, precision)
    key = (weights_digest, checkpoint.architecture, device.torch_device, precision)
    with (
        _cache_lock,
        device.use_full_precision(),
        device.translate_oom_errors(f"to load {checkpoint.name}"),
    ):
        if key not in _extractor_cache:
            unload()
            _extractor_cache[key] = load_extractor(checkpoint, device.torch_device, precision)
            if device.is_gpu:  # the workers read the weights on other CUDA streams
                torch.cuda.synchronize(device.torch_device)
        return _extractor_cache[key]


def unload() -> None:
    """Free the memory of the cached encoder.

    `embed`, `extract`, `predict` and the other functions that encode audio keep the most recent
    encoder in memory, so that the next call with the same model starts at once. This drops that
    encoder, and returns PyTorch's unused GPU memory to the driver. A later call loads it again.
    """
    with _cache_lock:
        _extractor_cache.clear()
    torch.cuda.empty_cache()


def _import_implementation(architecture: Architecture) -> type[Any]:
    return pkgutil.resolve_name(f"{__package__}.{get_family(architecture).implementation}")
