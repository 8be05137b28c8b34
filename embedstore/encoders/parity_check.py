"""Check once that an encoder's output on a GPU matches the CPU's, and cache the result."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.inference import BatchEncoder
from embedstore.encoders.loading import load_extractor
from embedstore.encoders.nn.kernel_backends import KernelBackend, list_kernel_backends
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.synthetic_speech import make_test_signal
from embedstore.errors import EmbedstoreError
from embedstore.message_log import logger

MIN_COSINE_SIMILARITY = 0.999
_KERNEL_VERSION = 2  # increment when the CUDA path changes, so that every GPU is checked again
_UNBATCHED_SIGNAL_COUNT = 2

# Each value is the kernel backend that passed, or else an error message. Files in the user's
# cache directory have the same content, but that directory may not be writable.
_parity_results: dict[str, str] = {}


def make_parity_signals() -> list[np.ndarray]:
    """Return short, long, very quiet and narrowband clips, sized to select different kernels."""
    signal = make_test_signal()
    short_signal = signal[4000:14_000]
    quiet_signal = signal[20_000:41_000] * 0.01
    long_signal = np.tile(signal[1:], 2)
    frequencies = np.arange(SAMPLE_RATE // 2 + 1)  # the FFT of 1 s has one bin per hertz
    telephone_band = (frequencies > 300) & (frequencies < 3400)
    narrowband_signal = np.fft.irfft(np.fft.rfft(signal[:SAMPLE_RATE]) * telephone_band)
    return [signal, short_signal, quiet_signal, long_signal, narrowband_signal.astype(np.float32)]


def compute_reference_embeddings(checkpoint: Checkpoint) -> np.ndarray:
    """Encode the parity signals in float32 on the CPU, as (signals, layers, statistics, dim)."""
    cpu = ComputeDevice("cpu")
    with cpu.use_full_precision():
        extractor = load_extractor(checkpoint, cpu.torch_device, "float32")
    outputs = BatchEncoder(extractor, cpu, "float32").encode_waveforms(make_parity_signals())
    return np.array([output.pooled for output in outputs])


def compute_min_cosine_similarity(encoder: BatchEncoder, reference: np.ndarray) -> float:
    """Return the lowest cosine similarity to `reference` of any layer's mean or standard deviation.

    All parity signals are encoded in one batch, and the first few also alone. A result that is not
    finite counts as 0.
    """
    signals = make_parity_signals()
    outputs = encoder.encode_waveforms(signals)
    for signal in signals[:_UNBATCHED_SIGNAL_COUNT]:
        outputs += encoder.encode_waveforms([signal])
    actual = np.array([output.pooled for output in outputs], float)[:, :, :2]
    expected = np.concatenate([reference, reference[:_UNBATCHED_SIGNAL_COUNT]], dtype=float)
    expected = expected[:, :, :2]
    norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    similarities = (actual * expected).sum(-1) / norms
    return float(np.nan_to_num(similarities, nan=0, posinf=0, neginf=0).min())


def select_kernel_backend(
    encoder: BatchEncoder, checkpoint: Checkpoint, weights_digest: str, force_check: bool = False
) -> str | None:
    """Set `encoder` to the fastest kernel backend that passes the parity check.

    Returns None, or an error message if no backend passes. `force_check` ignores cached results.
    """
    backends = list_kernel_backends(encoder.device.torch_device, encoder.precision)
    cache_key = _compute_cache_key(encoder, checkpoint, weights_digest)
    cache_root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache_path = Path(cache_root, "embedstore", cache_key)
    if cache_key not in _parity_results:
        with suppress(OSError, ValueError):
            # A failure in an earlier process is ignored, because the driver may have been fixed.
            cached_result = cache_path.read_text()
            if cached_result in backends and _can_run_backend(encoder, cached_result):
                _parity_results[cache_key] = cached_result
    if force_check or cache_key not in _parity_results:
        _parity_results[cache_key] = _run_parity_check(encoder, checkpoint, backends)
        with suppress(OSError):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_text(_parity_results[cache_key])
    result = _parity_results[cache_key]
    if result not in backends:
        return result
    encoder.set_backend(result)
    return None


def _compute_cache_key(encoder: BatchEncoder, checkpoint: Checkpoint, weights_digest: str) -> str:
    components = [
        weights_digest,
        checkpoint.architecture.identity,
        encoder.precision,
        _KERNEL_VERSION,
        encoder.device.display_name,
        torch.__version__,  # which pins the version of Triton
    ]
    return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()[:32]


def _can_run_backend(encoder: BatchEncoder, backend: KernelBackend) -> bool:
    """Return whether a backend that passed in an earlier process also runs in this one.

    Triton needs a C compiler and a writable cache, which another container may not have.
    """
    if backend != "fused":
        return True
    encoder.set_backend(backend)
    try:
        encoder.encode_waveforms([make_test_signal()])
    except Exception:
        return False
    return True


def _run_parity_check(
    encoder: BatchEncoder, checkpoint: Checkpoint, backends: list[KernelBackend]
) -> str:
    """Return the first of `backends` that passes, or else the last one's error message."""
    device_name = encoder.device.display_name
    logger.info("Checking %s in %s on the %s.", checkpoint.name, encoder.precision, device_name)
    reference = compute_reference_embeddings(checkpoint)
    for backend in backends:
        encoder.set_backend(backend)
        error = _find_parity_error(encoder, reference)
        if not error:
            return backend
        if backend == "fused":
            logger.warning("The fused kernels are not used, so encoding is slower: %s.", error)
    return str(error)


def _find_parity_error(encoder: BatchEncoder, reference: np.ndarray) -> str | None:
    try:
        similarity = compute_min_cosine_similarity(encoder, reference)
    except EmbedstoreError:  # such as too little GPU memory, which no other backend would fix
        raise
    except Exception as error:
        # A kernel failed or did not compile, or a torch release changed a private operator.
        # Triton and the C compiler that it calls raise many exception types.
        first_line = str(error).strip().partition("\n")[0]
        return f"it fails with {first_line!r}"
    if similarity >= MIN_COSINE_SIMILARITY:
        return None
    return (
        f"its cosine similarity to the CPU's output is {similarity:.4f}, below "
        f"{MIN_COSINE_SIMILARITY}"
    )
