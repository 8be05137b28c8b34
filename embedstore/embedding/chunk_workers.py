"""The work on chunks that holds the interpreter lock: augmentation and the built-in models.

It is divided between processes by chunk and not by file, so that one long file uses every core.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from embedstore import workers
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.augmentation import augment_waveform
from embedstore.embedding.encoding import AudioChunk, EncodeRequest, run_request
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders.checkpoint import find_checkpoint

if TYPE_CHECKING:
    from embedstore.encoders.inference import EncoderOutput

_TORCH_IMPORT_CPU_SECONDS = 2.5
_MAX_TASK_CHUNKS = 4
_MAX_TASK_SAMPLES = 120 * SAMPLE_RATE  # fits a slot of shared memory; a longer chunk goes alone

type _NamedRequest = tuple[str, frozenset[str], int]  # an EncodeRequest, with its model's name


def augment_chunks(
    chunks: Iterable[AudioChunk], augmentation_name: str, worker_count: int
) -> Generator[AudioChunk, None, None]:
    """Yield `chunks` with augmented waveforms, from `worker_count` processes or from threads."""

    def get_arguments(chunk: AudioChunk) -> tuple[np.ndarray, str, str]:
        return chunk.waveform, augmentation_name, f"{chunk.segment_key}|{chunk.chunk_index}"

    with closing(_map_chunks(augment_waveform, get_arguments, chunks, worker_count)) as results:
        for chunk, waveform in results:
            yield chunk._replace(waveform=waveform)


def precompute_features(
    chunks: Iterable[AudioChunk], requests: Sequence[EncodeRequest], total_seconds: float
) -> Generator[AudioChunk, None, None]:
    """Fill in the `outputs` of `chunks` for the built-in models, if that is worth processes.

    `requests` and `total_seconds` describe the whole job.
    """
    cpu_seconds = total_seconds * sum(request.model.architecture.CPU_COST for request in requests)
    worker_count = workers.count_workers(cpu_seconds, _TORCH_IMPORT_CPU_SECONDS)
    if not (cpu_seconds and worker_count):
        yield from chunks
        return

    def get_arguments(chunk: AudioChunk) -> tuple[np.ndarray, list[_NamedRequest]]:
        return chunk.waveform, [
            (model.checkpoint.origin, array_names, max_layer)
            for model, array_names, max_layer in _select_built_in_requests(chunk)
        ]

    with closing(_map_chunks(_compute_outputs, get_arguments, chunks, worker_count)) as results:
        for chunk, outputs in results:
            chunk_requests = _select_built_in_requests(chunk)
            yield chunk._replace(outputs=dict(zip(chunk_requests, outputs, strict=True)))


def _map_chunks[R](
    function: Callable[..., R],
    get_arguments: Callable[[AudioChunk], tuple],
    chunks: Iterable[AudioChunk],
    worker_count: int,
) -> Generator[tuple[AudioChunk, R], None, None]:
    """Yield each chunk with `function(*get_arguments(chunk))`. Only the arguments are sent."""
    submitted_chunks = deque[AudioChunk]()
    max_chunk_count = _MAX_TASK_CHUNKS if worker_count else 1

    def iter_tasks() -> Iterator[list[tuple]]:
        task: list[tuple] = []
        sample_count = 0
        for chunk in chunks:
            if task and sample_count + len(chunk.waveform) > _MAX_TASK_SAMPLES:
                yield task
                task, sample_count = [], 0
            submitted_chunks.append(chunk)
            task.append(get_arguments(chunk))
            sample_count += len(chunk.waveform)
            if len(task) == max_chunk_count:
                yield task
                task, sample_count = [], 0
        if task:
            yield task

    run_task = partial(_call_with_each, function)
    with closing(workers.map_items(run_task, iter_tasks(), worker_count)) as task_results:
        for result in chain.from_iterable(task_results):
            yield submitted_chunks.popleft(), result


def _call_with_each[R](function: Callable[..., R], task: list[tuple]) -> list[R]:
    return [function(*arguments) for arguments in task]


def _select_built_in_requests(chunk: AudioChunk) -> list[EncodeRequest]:
    return [request for request in chunk.requests if request.model.architecture.CPU_COST]


def _compute_outputs(waveform: np.ndarray, requests: list[_NamedRequest]) -> list["EncoderOutput"]:
    return [
        run_request(EncodeRequest(_load_model(name), array_names, max_layer), [waveform])[0]
        for name, array_names, max_layer in requests
    ]


@cache
def _load_model(name: str) -> EmbeddingModel:
    from embedstore.encoders.runtime.device import ComputeDevice

    model = EmbeddingModel(find_checkpoint(name), SAMPLE_RATE, None)  # the context is not used
    model.load_for_queries(ComputeDevice("cpu"))
    return model
