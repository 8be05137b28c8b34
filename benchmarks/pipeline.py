"""How fast `extract` can feed a GPU: its whole pipeline, with an encoder that computes nothing.

    python benchmarks/pipeline.py MANIFEST [--workers N] [--window SECONDS]

The encoder takes a GPU's batches, and returns arrays of the size of wav2vec2-base's, which are
written to a temporary store. The figures run from reading the manifest to the last byte written.
They exclude start-up: the imports, in this process and in the workers.
"""

import argparse
import gc
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

import embedstore
from embedstore import parallel, workers
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.conversion import encode_wav
from embedstore.encoders import inference
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.registry import PRETRAINED_MODELS
from embedstore.encoders.runtime import device
from embedstore.extraction import part_buffer

_ARCHITECTURE = PRETRAINED_MODELS["wav2vec2-base"].architecture
_TYPICAL_MAX_BATCH_SIZE = 320
_WORKER_MODULES = (
    "embedstore.audio.decoding",
    "embedstore.segmentation.chunk_loading",
    "embedstore.store.feature_sets",
    "zarr",
)


class NullDevice(device.ComputeDevice):
    """Has a GPU's batches and threads, and uses no CUDA."""

    def __init__(self, name):
        super().__init__("cpu")
        self.is_gpu = True
        self.max_batch_samples = device._BATCH_SECONDS["cuda"] * SAMPLE_RATE
        self.worker_count = device._GPU_WORKER_COUNT

    def _initialize_worker(self):
        pass


def patch_encoder():
    """Return a context in which every model is a null encoder on a NullDevice."""
    shape = (_ARCHITECTURE.layer_count, 3, _ARCHITECTURE.embedding_dim)
    # Stands for pinned memory, which torch reuses between batches.
    pooled = np.ones((_TYPICAL_MAX_BATCH_SIZE, *shape), np.float32)

    def run_null_network(_encoder, waveforms, *_options):
        nonlocal pooled
        if len(pooled) < len(waveforms):
            pooled = np.ones((2 * len(waveforms), *shape), np.float32)
        frame_counts = [len(waveform) // _ARCHITECTURE.hop_length for waveform in waveforms]
        layout = SimpleNamespace(offsets=np.cumsum([0, *frame_counts]))
        has_nonfinite = np.zeros(len(waveforms), bool)
        return inference._PackedOutput(layout, pooled[: len(waveforms)], has_nonfinite, {}, None)

    checkpoint = Checkpoint("null", "null", None, _ARCHITECTURE)
    network = SimpleNamespace(allows_nan=False)
    replacements = {
        "extraction.options.find_checkpoint": lambda _: checkpoint,
        "encoders.loading.load_cached_extractor": lambda *_: network,
        "encoders.runtime.device.ComputeDevice": NullDevice,
        "encoders.inference.BatchEncoder._run_network": run_null_network,
    }
    stack = ExitStack()
    for name, replacement in replacements.items():
        stack.enter_context(mock.patch(f"embedstore.{name}", replacement))
    return stack


def measure_worker_cpu_seconds():
    """Return the CPU time of all child processes, running or ended."""
    process = psutil.Process()
    times = process.cpu_times()
    running_seconds = sum(sum(child.cpu_times()[:2]) for child in process.children())
    return running_seconds + times.children_user + times.children_system


def warm_up(directory, worker_count):
    """Import what a run needs, in this process and in `worker_count` workers."""
    path = directory / "warm-up.wav"
    path.write_bytes(encode_wav(np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE)))
    manifest = directory / "warm-up.csv"
    manifest.write_text(f"path,speaker\n{path.name},0\n")
    embedstore.extract(manifest, directory / "warm-up.store")
    process_count = worker_count + min(worker_count, part_buffer._MAX_PART_WORKERS)
    tasks = [_WORKER_MODULES] * process_count
    list(workers.stream_results(workers.import_modules, tasks, process_count))


def measure_pipeline(manifest, directory, worker_count=None, window=None):
    """Extract `manifest` into `directory`. By default, `extract` chooses the number of workers."""
    with patch_encoder(), workers.keep_workers(), ExitStack() as stack:
        if worker_count is None:
            warm_up(directory, min(parallel.get_cpu_count(), workers.MAX_WORKER_COUNT))
        else:
            warm_up(directory, worker_count)
            stack.enter_context(
                mock.patch.object(workers, "count_workers", lambda *_: worker_count)
            )
        start_worker_cpu_seconds = measure_worker_cpu_seconds()
        start_cpu_seconds = time.process_time()
        result = embedstore.extract(manifest, directory / "store", window=window)
        main_cpu_seconds = time.process_time() - start_cpu_seconds
        worker_cpu_seconds = measure_worker_cpu_seconds() - start_worker_cpu_seconds
    return {
        "audio_seconds": result["encoded_seconds"],
        "seconds": result["seconds"],
        "cpu_seconds": main_cpu_seconds + worker_cpu_seconds,
        "main_process_cpu_seconds": main_cpu_seconds,
        "encoding_seconds": result["encoding_seconds"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", help="any source that `extract` accepts")
    parser.add_argument("--workers", type=int, help="worker processes; 0 uses threads")
    parser.add_argument("--window", type=float, help="cut the audio into windows of these seconds")
    arguments = parser.parse_args()
    gc.set_threshold(50_000)  # as the command line does
    with tempfile.TemporaryDirectory() as directory:
        figures = measure_pipeline(
            arguments.manifest, Path(directory), arguments.workers, arguments.window
        )
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
