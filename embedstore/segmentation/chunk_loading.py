"""Decode, validate, measure and split the segments of files, for `extract` and `predict`."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedstore import workers
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.segment_loading import (
    DecodedSegments,
    SegmentLocation,
    decode_segments,
    group_by_recording,
)
from embedstore.embedding.encoding import AudioChunk, EncodeRequest
from embedstore.errors import AudioError
from embedstore.segmentation.preparation import prepare_segment
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.shared_memory import SLOT_BYTES

_CPU_SECONDS_PER_SEGMENT = 0.001
_CPU_SECONDS_PER_SAMPLE = 0.001 / SAMPLE_RATE  # between those of WAV and of compressed formats
_MAX_BLOCK_SAMPLES = SLOT_BYTES // 4 - SAMPLE_RATE  # float32, with a margin for alignment
_MAX_TASK_RECORDINGS = 64


class SegmentHeader(NamedTuple):
    """Precedes the chunks of a segment. One with an `error` has no chunks."""

    row_index: int
    key: str
    error: str | None = None
    start: int = 0  # in samples, within the recording
    end: int = 0
    conditions: np.ndarray | None = None


ChunkStream = Generator[SegmentHeader | AudioChunk, None, None]
# An AudioChunk's fields that precede `requests`, and the indices of its requests.
type _PackedChunk = tuple[tuple[str, int, int, int, np.ndarray], list[int]]


class ChunkSettings(NamedTuple):
    """How to prepare segments: the arguments of `prepare_segment`, and what to measure."""

    requests: Sequence[EncodeRequest]
    recipe: SegmentationRecipe | None = None
    measures_conditions: bool = True


class SegmentFiles(NamedTuple):
    """Segments that any process can decode."""

    locations: Sequence[SegmentLocation]
    scratch_directory: Path | None

    @property
    def sample_count(self) -> int:
        return sum(location.sample_count for location in self.locations)


def count_loading_workers(
    files: SegmentFiles, requests: Iterable[EncodeRequest], device_name: str
) -> int:
    """Return the number of processes to start for `load_chunks`. It imports torch for a large job.

    Threads keep up with a network that runs on the CPU, which needs the cores itself.
    """
    cpu_seconds = len(files.locations) * _CPU_SECONDS_PER_SEGMENT
    cpu_seconds += files.sample_count * _CPU_SECONDS_PER_SAMPLE
    worker_count = workers.count_workers(cpu_seconds)
    if not worker_count or all(request.model.architecture.CPU_COST for request in requests):
        return worker_count

    from embedstore.encoders.runtime.device import ComputeDevice

    return worker_count if ComputeDevice(device_name).is_gpu else 0


def load_chunks(files: SegmentFiles, settings: ChunkSettings, worker_count: int) -> ChunkStream:
    """Yield each segment's header and chunks, from `worker_count` processes or else from threads.

    The order is that of `decode_segments`, in either case.
    """
    if not worker_count:
        yield from split_segments(decode_segments(*files), settings)
        return
    unloaded_requests = [
        request._replace(model=request.model.copy_without_encoder())
        for request in settings.requests
    ]
    load_task = partial(
        _load_blocks, files.scratch_directory, settings._replace(requests=unloaded_requests)
    )
    tasks = _iter_tasks(files.locations)
    with closing(workers.stream_results(load_task, tasks, worker_count)) as blocks:
        for block in blocks:
            for item in block:
                if isinstance(item, SegmentHeader):
                    yield item
                else:
                    fields, indices = item
                    requests = tuple(settings.requests[index] for index in indices)
                    yield AudioChunk(*fields, requests)


def split_segments(decoded_segments: DecodedSegments, settings: ChunkSettings) -> ChunkStream:
    """Yield the header and chunks of each of `decoded_segments`."""
    for location, waveform in decoded_segments:
        if isinstance(waveform, AudioError):
            yield SegmentHeader(location.row_index, location.key, str(waveform))
            continue
        segment_spans = spans.parse_spans(location.spans)
        try:
            segment = prepare_segment(
                waveform, segment_spans, location.key, settings.requests, settings.recipe
            )
        except AudioError as error:
            yield SegmentHeader(location.row_index, location.key, str(error))
            continue
        yield SegmentHeader(
            location.row_index,
            location.key,
            start=segment.spans[0][0],
            end=segment.spans[-1][1],
            conditions=segment.measure_conditions() if settings.measures_conditions else None,
        )
        yield from segment.chunks


def _iter_tasks(locations: Iterable[SegmentLocation]) -> Iterator[list[SegmentLocation]]:
    """Group `locations` into whole recordings that fill about one block. A long one needs more."""
    task: list[SegmentLocation] = []
    sample_count = recording_count = 0
    for group in group_by_recording(locations):
        group_samples = sum(location.sample_count for location in group)
        is_full = sample_count + group_samples > _MAX_BLOCK_SAMPLES
        if task and (is_full or recording_count == _MAX_TASK_RECORDINGS):
            yield task
            task = []
            sample_count = recording_count = 0
        task += group
        sample_count += group_samples
        recording_count += 1
    if task:
        yield task


def _load_blocks(
    scratch_directory: Path | None, settings: ChunkSettings, locations: list[SegmentLocation]
) -> Iterator[list[SegmentHeader | _PackedChunk]]:
    """In a worker, yield the stream in blocks that fit a slot of shared memory.

    A chunk is sent as its fields and the indices of its requests, which refer to loaded models.
    """
    block: list[SegmentHeader | _PackedChunk] = []
    sample_count = 0
    decoded_segments = decode_segments(locations, scratch_directory, use_threads=False)
    for item in split_segments(decoded_segments, settings):
        if isinstance(item, SegmentHeader):
            block.append(item)
            continue
        if sample_count and sample_count + len(item.waveform) > _MAX_BLOCK_SAMPLES:
            yield block
            block = []
            sample_count = 0
        block.append((item[:5], [settings.requests.index(request) for request in item.requests]))
        sample_count += len(item.waveform)
    yield block
