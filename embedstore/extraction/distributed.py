"""Encode on Dask workers. They read the audio and write the parts, so no vector is sent back."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore import workers
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.segment_loading import SegmentLocation
from embedstore.errors import EmbedstoreError, StoreError, UsageError
from embedstore.extraction.feature_set_target import FeatureSetTarget, TargetCoverage
from embedstore.extraction.part_buffer import PipelineSink
from embedstore.extraction.pipeline import PipelineResult, run_pipeline
from embedstore.message_log import logger
from embedstore.option_names import Interface, format_option, get_interface, use_process_interface
from embedstore.parallel import make_reference_counted
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.progress import track_progress
from embedstore.segmentation.chunk_loading import SegmentFiles
from embedstore.store.feature_sets import FeatureSetSpec, FeatureSetWriter

try:
    from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker
    from distributed.comm import CommClosedError
except ModuleNotFoundError as error:
    raise UsageError("This needs Dask. In the checkout, run: pip install '.[cluster]'") from error

# By device type. A killed worker loses one task.
_MAX_TASK_AUDIO_SECONDS = {"cpu": 240, "cuda": 100_000}
_CONNECT_TIMEOUT_SECONDS = 15.0

# In a worker process: the loaded targets, by store and feature-set id.
_worker_targets: dict[tuple[Path, str], FeatureSetTarget] = {}
_worker_targets_lock = threading.Lock()
_worker_resources = ExitStack()  # held for as long as the process lives
# Reference-counted, because the tasks on a worker's threads overlap.
_use_worker_interface = make_reference_counted(use_process_interface)


@dataclass(frozen=True)
class _WorkerConfig:
    """The settings that all tasks of one extraction share."""

    store: Path
    format: str
    devices: Sequence[str]  # one for all workers, or one for each
    interface: Interface  # the caller's, so that skip reasons and errors name options its way

    def get_device_name(self) -> str:
        return self.devices[int(get_worker().name) if len(self.devices) > 1 else 0]


@dataclass(frozen=True)
class _Task:
    config: _WorkerConfig
    locations: list[SegmentLocation]  # with row indices from 0
    specs: list[FeatureSetSpec]
    missing_masks: list[dict[str, np.ndarray]]  # for each spec, by array name


def list_local_gpus() -> list[str]:
    """Return the names of the usable GPUs. Raises an error with the reason if there is none."""
    from embedstore.encoders.runtime import gpu_discovery

    gpu_count = gpu_discovery.detect_gpus().gpu_count
    usable_gpus = [
        f"cuda:{index}" for index in range(gpu_count) if not gpu_discovery.find_gpu_error(index)
    ]
    return usable_gpus or [str(gpu_discovery.resolve_device("cuda"))]


def encode_distributed(
    locations: Sequence[SegmentLocation],
    coverages: Sequence[TargetCoverage],
    scheduler: str | None,
    device_name: str,
    sink: PipelineSink,
) -> PipelineResult:
    """Encode `locations` on the workers of `scheduler`, or else on one worker per local GPU."""
    if scheduler and device_name == "cuda:all":
        raise UsageError(
            f"With {format_option('scheduler')}, start one worker for each GPU and pass "
            f"{format_option('device', 'cuda')}."
        )
    devices = [device_name] if scheduler else list_local_gpus()
    config = _WorkerConfig(sink.store_path, sink.format, devices, get_interface())
    with _connect_client(scheduler, len(devices)) as client, _explain_lost_connection(client):
        if not client.nthreads():
            logger.info("Waiting for a worker to join %s.", scheduler)
        targets = [coverage.target for coverage in coverages]
        requests = [(target.resolved_spec, target.is_precision_undecided) for target in targets]
        device_type, specs = client.submit(_resolve_specs, config, requests, pure=False).result()
        writers = [FeatureSetWriter(sink.store_path, spec, sink.format) for spec in specs]
        for writer in writers:
            writer.ensure_spec()

        groups = _iter_task_locations(client, locations, _MAX_TASK_AUDIO_SECONDS[device_type])
        tasks = (_build_task(config, group, specs, coverages) for group in groups)
        result = PipelineResult()
        start_time = time.perf_counter()
        total_seconds = sum(location.sample_count for location in locations) / SAMPLE_RATE
        with track_progress("Encoding", total_seconds) as advance:
            for task_result, sample_counts in _run_tasks(client, tasks):
                if sink.on_commit:
                    sink.on_commit(sample_counts)
                result.merge_result(task_result)
                advance(task_result.sample_count / SAMPLE_RATE)
                for writer in writers:
                    writer.merge_small_parts()
        elapsed_seconds = time.perf_counter() - start_time
    # The tasks overlap, so their waits count by their fraction of all tasks' time.
    result.wait_seconds *= elapsed_seconds / (result.elapsed_seconds or 1)
    result.elapsed_seconds = elapsed_seconds
    return result


@contextmanager
def _connect_client(scheduler: str | None, local_worker_count: int) -> Iterator[Client]:
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(
            LocalCluster(
                n_workers=local_worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                memory_limit=0,
            )
        )
        try:
            client = stack.enter_context(
                Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise EmbedstoreError(f"Cannot reach the Dask scheduler at {scheduler}.") from error
        yield client


@contextmanager
def _explain_lost_connection(client: Client) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of the client's calls raises a different type
        is_disconnected = (
            isinstance(error, CancelledError | CommClosedError) or client.status != "running"
        )
        if isinstance(error, EmbedstoreError) or not is_disconnected:
            raise
        raise EmbedstoreError(
            "The connection to the Dask scheduler was lost. The finished work is kept: restart "
            "the scheduler, and repeat the extraction to resume it."
        ) from error


def _count_worker_threads(client: Client) -> int:
    return max(sum(client.nthreads().values()), 1)


def _iter_task_locations(
    client: Client, locations: Sequence[SegmentLocation], max_seconds: float
) -> Iterator[list[SegmentLocation]]:
    """Split `locations`, grouped by recording, into tasks of about `max_seconds` of audio at most.

    The tasks shrink towards the end, so that the workers finish together.
    """
    digests = np.array([location.digest for location in locations], object)
    order = pd.factorize(digests)[0].argsort(stable=True)
    ordered_locations = [locations[index] for index in order]
    end_times = np.cumsum([location.sample_count for location in ordered_locations]) / SAMPLE_RATE
    start = 0
    while start < len(ordered_locations):
        start_time = end_times[start - 1] if start else 0
        balanced_seconds = (end_times[-1] - start_time) / (3 * _count_worker_threads(client))
        task_seconds = np.clip(balanced_seconds, max_seconds / 16, max_seconds)
        stop = max(int(np.searchsorted(end_times, start_time + task_seconds)), start + 1)
        yield ordered_locations[start:stop]
        start = stop


def _build_task(
    config: _WorkerConfig,
    locations: Sequence[SegmentLocation],
    specs: list[FeatureSetSpec],
    coverages: Sequence[TargetCoverage],
) -> _Task:
    row_indices = [location.row_index for location in locations]
    missing_masks = [
        {array: mask[row_indices] for array, mask in coverage.missing_masks.items()}
        for coverage in coverages
    ]
    renumbered = [location._replace(row_index=index) for index, location in enumerate(locations)]
    return _Task(config, renumbered, specs, missing_masks)


def _run_tasks(
    client: Client, tasks: Iterator[_Task]
) -> Iterator[tuple[PipelineResult, dict[str, int]]]:
    """Keep two tasks submitted for each worker thread, and yield the results as they complete."""
    running = as_completed(loop=client.loop)
    while True:
        free_slot_count = max(2 * _count_worker_threads(client) - running.count(), 0)
        for task in islice(tasks, free_slot_count):
            running.add(client.submit(_encode_task, task, pure=False))
        future = next(running, None)
        if future is None:
            return
        try:
            task_result = future.result()
        except KilledWorker as error:
            raise EmbedstoreError(
                "Workers died repeatedly on one task, possibly out of memory. The finished work "
                "is kept: repeat the extraction to resume it."
            ) from error
        yield task_result


# The functions below run on the workers.


def _resolve_specs(
    config: _WorkerConfig, requests: Sequence[tuple[FeatureSetSpec, bool]]
) -> tuple[str, list[FeatureSetSpec]]:
    """Return the worker's device type, and the spec for each (spec, is_precision_undecided)."""
    from embedstore.encoders.runtime.device import ComputeDevice

    with _use_worker_interface(config.interface):
        device = ComputeDevice(config.get_device_name())
        specs = []
        for spec, is_precision_undecided in requests:
            if is_precision_undecided and device.is_gpu:
                target = FeatureSetTarget.from_spec(config.store, spec, [])
                target.precision = None
                spec = target.load_for_extraction(device)
            specs.append(spec)
    return device.torch_device.type, specs


def _encode_task(task: _Task) -> tuple[PipelineResult, dict[str, int]]:
    """Return the pipeline's result, and the sample count of each key that is now on disk."""
    from embedstore.encoders.runtime.memory import disable_malloc_trim
    from embedstore.encoders.runtime.threads import use_single_thread

    config = task.config
    if not (config.store / STORE_MARKER_FILENAME).exists():
        raise StoreError(
            f"A worker cannot see {config.store}. The store and the audio must be on a shared disk."
        )
    sample_counts: dict[str, int] = {}
    sink = PipelineSink(config.store, config.format, sample_counts.update, should_merge_parts=False)
    # A task uses one thread, because each of the worker's threads runs its own task.
    with _use_worker_interface(config.interface), disable_malloc_trim(), use_single_thread():
        coverages = []
        for target, masks in zip(_load_worker_targets(task), task.missing_masks, strict=True):
            target.arrays = list(masks)
            coverages.append(TargetCoverage(target, masks, np.zeros(len(task.locations), np.int64)))
        files = SegmentFiles(task.locations, config.store)
        result = run_pipeline(files, 0, coverages, config.get_device_name(), sink)
    return result, sample_counts


def _load_worker_targets(task: _Task) -> list[FeatureSetTarget]:
    """Return a private copy of the target of each spec. Copies share the loaded weights."""
    from embedstore.encoders.runtime.device import ComputeDevice

    store = task.config.store
    cache_keys = [(store, spec.id) for spec in task.specs]
    with _worker_targets_lock:
        for unused_key in _worker_targets.keys() - set(cache_keys):
            del _worker_targets[unused_key]
        for cache_key, spec in zip(cache_keys, task.specs, strict=True):
            if cache_key not in _worker_targets:
                target = FeatureSetTarget.from_spec(store, spec, [])
                device = ComputeDevice(task.config.get_device_name())
                target.load_for_extraction(device)
                if device.is_gpu:  # a task takes seconds, so the next reuses its loading processes
                    _worker_resources.enter_context(workers.keep_workers())
                _worker_targets[cache_key] = target
        return [copy(_worker_targets[cache_key]) for cache_key in cache_keys]
