"""`doctor`: check the accuracy and speed of an encoder on the current machine."""

import platform
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch

from embedstore import defaults, parallel
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.waveform import Waveform
from embedstore.embedding.encoding import EncodeRequest, encode_chunks, split_into_chunks
from embedstore.embedding.model import PRECISIONS, EmbeddingModel
from embedstore.embedding.results import DoctorResult, PrecisionCheck
from embedstore.encoders import parity_check
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.nn.transformer import LOW_PRECISIONS
from embedstore.encoders.runtime import gpu_discovery
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.synthetic_speech import make_test_signal
from embedstore.errors import EmbedstoreError
from embedstore.paths import PathLike

_PACKAGES = ("embedstore", "torch", "transformers", "numpy", "pandas", "av", "zarr", "h5py")
_MIN_LOW_PRECISION_COSINE_SIMILARITY = 0.99


def doctor(*, model: PathLike = defaults.MODEL, device: str = defaults.DEVICE) -> DoctorResult:
    """Check and time an encoder in each precision that the device supports.

    Synthetic signals are encoded, and compared with the output in float32 on the CPU. The result
    contains no user name and no directory, so it can go into a public bug report.

    Parameters
    ----------
    model : str or path
        The encoder: an alias, a Hugging Face name or a checkpoint directory.
    device : str
        "auto", "cpu", "cuda" or "cuda:N". "auto" uses a GPU if there is one that works.

    Returns
    -------
    DoctorResult
        The versions, the devices, and a check for each precision. An unusable `model` or `device`
        raises no error: it is listed in `problems`, and `ok` is false.
    """
    model_name = Path(model).name if Path(model).expanduser().exists() else str(model)
    devices = _describe_devices()
    checks = []
    problems = []
    try:
        compute_device = ComputeDevice(device)
        checkpoint = find_checkpoint(str(model))
        device = str(compute_device.torch_device)
        reference = parity_check.compute_reference_embeddings(checkpoint)
        context_samples = spans.to_samples(defaults.CONTEXT_SECONDS)
        for precision in filter(compute_device.supports_precision, PRECISIONS):
            embedding_model = EmbeddingModel(checkpoint, context_samples, precision)
            if embedding_model.precision == precision:  # some families only run in float32
                checks.append(
                    _check_precision(embedding_model, compute_device, precision, reference)
                )
    except EmbedstoreError as error:
        problems.append(_redact_paths(str(error), model, model_name))
    problems += [check["fault"] for check in checks if check["fault"]]
    return DoctorResult(
        versions=_collect_versions(),
        devices=devices,
        device=device,
        model=model_name,
        checks=checks,
        problems=problems,
        ok=not problems,
    )


def _describe_devices() -> dict[str, str]:
    cpu_capability = torch.backends.cpu.get_cpu_capability()
    descriptions = {"cpu": f"{parallel.get_cpu_count()} cores, {cpu_capability}"}
    gpu_count, driver_error = gpu_discovery.detect_gpus()
    if driver_error:
        descriptions["cuda"] = driver_error
    for index in range(gpu_count):
        name = f"cuda:{index}"
        descriptions[name] = gpu_discovery.find_gpu_error(index) or ComputeDevice(name).display_name
    return descriptions


def _collect_versions() -> dict[str, str]:
    versions = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    versions["torch's CUDA"] = str(torch.version.cuda)
    return versions


def _redact_paths(message: str, model: PathLike, model_name: str) -> str:
    message = message.replace(str(Path(model).expanduser().resolve()), model_name)
    return message.replace(str(model), model_name).replace(str(Path.home()), "~")


def _check_precision(
    model: EmbeddingModel, device: ComputeDevice, precision: str, reference: np.ndarray
) -> PrecisionCheck:
    if error := model.try_load_encoder(device, precision, force_parity_check=True):
        fault = f"In {precision}, {error}."
        return PrecisionCheck(
            precision=precision, cosine=None, speed=None, kernels=None, fault=fault
        )
    similarity = parity_check.compute_min_cosine_similarity(model.encoder, reference)
    min_similarity = parity_check.MIN_COSINE_SIMILARITY
    if precision in LOW_PRECISIONS:
        min_similarity = _MIN_LOW_PRECISION_COSINE_SIMILARITY
    error = ""
    if similarity < min_similarity:
        error = f"In {precision}, the cosine similarity to float32 is below {min_similarity}."
    speed = _measure_throughput(model, device)
    kernels = model.encoder.backend if device.is_gpu else None
    return PrecisionCheck(
        precision=precision, cosine=similarity, speed=speed, kernels=kernels, fault=error
    )


def _measure_throughput(model: EmbeddingModel, device: ComputeDevice) -> float:
    """Return the seconds of audio encoded per second, with one full batch for each worker."""
    waveform = Waveform.from_samples(make_test_signal())
    request = EncodeRequest.from_arrays(model, ["pooled"])
    (chunk,) = split_into_chunks(waveform, [(0, None)], "", [request])
    chunks_per_batch = max(device.max_batch_samples // chunk.compute_batch_cost(device), 1)
    chunks = [chunk] * chunks_per_batch * device.worker_count
    if device.is_gpu:  # warm up: the first batches of this size allocate their memory
        list(encode_chunks(chunks, device))
    start_time = time.perf_counter()
    list(encode_chunks(chunks, device))
    elapsed_seconds = time.perf_counter() - start_time
    return len(chunks) * waveform.sample_count / SAMPLE_RATE / elapsed_seconds
