"""The one path from waveforms to embeddings.

`split_into_chunks` cuts a segment to the models' contexts, `encode_batch` runs the encoders, and
`InMemoryEmbeddings` merges the chunks of each segment again.
"""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.waveform import Waveform
from embedstore.embedding.arrays import (
    POOLING_STATISTICS,
    EncodedChunk,
    format_frames_array_name,
    merge_chunk_statistics,
    parse_frame_layers,
    parse_statistics,
)
from embedstore.embedding.model import EmbeddingModel
from embedstore.errors import AudioError

if TYPE_CHECKING:
    from embedstore.encoders.inference import EncoderOutput
    from embedstore.encoders.runtime.device import ComputeDevice

_MAX_BATCH_FRAME_BYTES = 128 << 20
_FLOAT16_BYTES = 2
_MIN_SAMPLES = 400  # applies if there is no request, so that the audio is only validated
_VALIDATION_BLOCK_SAMPLES = 30 * SAMPLE_RATE
_MAX_AMPLITUDE = 1e12  # far above any integer sample scale; its square does not overflow float32


class EncodeRequest(NamedTuple):
    """The arrays to compute with one model, whose forward pass stops after `max_layer`."""

    model: EmbeddingModel
    array_names: frozenset[str]
    max_layer: int

    @classmethod
    def from_arrays(
        cls, model: EmbeddingModel, array_names: Iterable[str], layers: Iterable[int] | None = None
    ) -> Self:
        """Build a request. `layers` are the pooled layers that will be read; by default, all."""
        array_names = frozenset(array_names)
        if layers is None:
            layers = range(model.architecture.layer_count) if "pooled" in array_names else ()
        return cls(model, array_names, max((0, *layers, *parse_frame_layers(array_names))))


class AudioChunk(NamedTuple):
    """A part of a segment, at most one context long, and the requests to encode it with."""

    segment_key: str
    chunk_index: int
    chunk_count: int
    segment_sample_count: int
    waveform: np.ndarray
    requests: tuple[EncodeRequest, ...]
    outputs: Mapping[EncodeRequest, "EncoderOutput"] | None = None  # computed by a worker process
    is_repeated: bool = False  # the segment's audio follows again, in shorter chunks

    def compute_batch_cost(self, device: "ComputeDevice") -> int:
        """Return how much of `device.max_batch_samples` this chunk uses.

        That is its padded length, unless the requested frames use a larger fraction of their memory
        limit, which can happen with a GPU's large batches.
        """
        sample_count = len(self.waveform)
        cost = sample_count
        for model, array_names, _ in self.requests:
            architecture = model.architecture
            cost = max(cost, architecture.count_padded_samples(sample_count))
            if frame_layer_count := _count_frame_layers(array_names):
                bytes_per_frame = frame_layer_count * architecture.embedding_dim * _FLOAT16_BYTES
                frame_bytes = bytes_per_frame * sample_count // architecture.hop_length
                cost = max(cost, device.max_batch_samples * frame_bytes // _MAX_BATCH_FRAME_BYTES)
        return cost


@cache
def _count_frame_layers(array_names: frozenset[str]) -> int:
    return len(parse_frame_layers(array_names))


class EncodeResult(NamedTuple):
    chunk: AudioChunk
    encoded_chunks: dict[EmbeddingModel, EncodedChunk]
    errors: list[str]  # one for each request that produced no valid output


def split_into_chunks(
    waveform: Waveform | AudioError,
    segment_spans: spans.Spans,
    segment_key: str,
    requests: Sequence[EncodeRequest],
) -> Iterator[AudioChunk]:
    """Split the `segment_spans` of `waveform` evenly, for each context among `requests`.

    Contexts that give the same split share it, and the longest chunks come first. Their samples
    are read lazily. AudioError is raised immediately if the segment is unusable, or if `waveform`
    is itself a decoding error.
    """
    if isinstance(waveform, AudioError):
        raise waveform.with_traceback(None)
    clamped_spans = waveform.clamp_spans(segment_spans)
    sample_count = sum(end - start for start, end in clamped_spans)
    min_samples = max(
        (request.model.architecture.min_samples for request in requests), default=_MIN_SAMPLES
    )
    if sample_count < min_samples:
        raise AudioError(
            f"too short: {sample_count} samples, and one frame needs {min_samples} "
            f"({min_samples / SAMPLE_RATE} s)"
        )

    requests_by_count: dict[int, list[EncodeRequest]] = {}
    splits_by_count = {}
    for request in requests:
        chunk_count = request.model.count_chunks(sample_count)
        requests_by_count.setdefault(chunk_count, []).append(request)
        if chunk_count not in splits_by_count:
            context = request.model.context_samples
            splits_by_count[chunk_count] = spans.split_spans_evenly(clamped_spans, context)
    blocks = spans.split_spans_evenly(clamped_spans, _VALIDATION_BLOCK_SAMPLES)
    _validate_samples(map(waveform.get_view, blocks))

    def iter_chunks() -> Iterator[AudioChunk]:
        for chunk_count, split in sorted(splits_by_count.items()):
            split_requests = tuple(requests_by_count[chunk_count])
            for chunk_index, chunk_spans in enumerate(split):
                samples = waveform.read(chunk_spans)
                yield AudioChunk(
                    segment_key, chunk_index, chunk_count, sample_count, samples, split_requests
                )

    return iter_chunks()


def _validate_samples(blocks: Iterable[np.ndarray]) -> None:
    extremes = {float(value) for block in blocks for value in (block.min(), block.max())}
    if not all(abs(value) < _MAX_AMPLITUDE for value in extremes):
        raise AudioError(f"it has samples that are NaN or exceed {_MAX_AMPLITUDE:g} in magnitude")
    if len(extremes) == 1:
        raise AudioError(f"silent: all its samples are {'equal' if any(extremes) else 'zero'}")


def encode_batch(batch: Sequence[AudioChunk]) -> list[EncodeResult]:
    """Encode `batch` in one forward pass per distinct request. The models must be loaded."""
    results = [EncodeResult(chunk, {}, []) for chunk in batch]
    for request in dict.fromkeys(request for chunk in batch for request in chunk.requests):
        matching_results = [result for result in results if request in result.chunk.requests]
        chunks = [result.chunk for result in matching_results]
        precomputed = [chunk.outputs or {} for chunk in chunks]
        outputs = [by_request[request] for by_request in precomputed if request in by_request]
        if len(outputs) < len(chunks):
            outputs = run_request(request, [chunk.waveform for chunk in chunks])
        for result, output in zip(matching_results, outputs, strict=True):
            if output.error:
                result.errors.append(output.error)
            else:
                encoded_chunk = _build_encoded_chunk(result.chunk, output, request.array_names)
                result.encoded_chunks[request.model] = encoded_chunk
    return results


def run_request(request: EncodeRequest, waveforms: Sequence[np.ndarray]) -> list["EncoderOutput"]:
    """Encode `waveforms` in one forward pass of the request's model, which must be loaded."""
    return request.model.encoder.encode_waveforms(
        waveforms,
        frame_layers=parse_frame_layers(request.array_names),
        max_layer=request.max_layer,
        return_conv_features="conv" in request.array_names,
    )


def _build_encoded_chunk(
    chunk: AudioChunk, output: "EncoderOutput", array_names: Iterable[str]
) -> EncodedChunk:
    arrays = {"pooled": output.pooled, "audio": chunk.waveform}
    if output.conv_features is not None:
        arrays["conv"] = output.conv_features
    for layer, frames in output.frames.items():
        arrays[format_frames_array_name(layer)] = frames
    return EncodedChunk(
        segment_key=chunk.segment_key,
        chunk_index=chunk.chunk_index,
        chunk_count=chunk.chunk_count,
        sample_count=len(chunk.waveform),
        frame_count=output.frame_count,
        arrays={name: arrays[name] for name in array_names},
    )


class InputWaitTimer:
    """Measures the time in which the next chunk is awaited while no batch is being encoded."""

    def __init__(self) -> None:
        self.wait_seconds = 0.0
        self._lock = threading.Lock()
        self._running_count = 0  # of batches
        self._idle_since = 0.0

    def time_input(self, chunks: Iterable[AudioChunk]) -> Iterator[AudioChunk]:
        start_time = time.perf_counter()
        for chunk in chunks:
            if not self._running_count:
                self.wait_seconds += time.perf_counter() - max(start_time, self._idle_since)
            yield chunk
            start_time = time.perf_counter()

    def encode_timed_batch(self, batch: Sequence[AudioChunk]) -> list[EncodeResult]:
        with self._lock:
            self._running_count += 1
        results = encode_batch(batch)
        with self._lock:
            self._idle_since = time.perf_counter()
            self._running_count -= 1
        return results


def encode_chunks(
    chunks: Iterable[AudioChunk], device: "ComputeDevice", timer: InputWaitTimer | None = None
) -> Generator[list[EncodeResult], None, None]:
    """Batch `chunks`, encode them on the workers of `device`, and yield the batches in order.

    `timer` is told when each batch starts and ends.
    """
    batches = device.iter_batches(chunks, lambda chunk: chunk.compute_batch_cost(device))
    return device.map_batches(timer.encode_timed_batch if timer else encode_batch, batches)


def encode_segments(
    chunks: Iterable[AudioChunk], device: "ComputeDevice"
) -> Iterator[tuple[str, list[EncodeResult]]]:
    """Yield each segment's key and results. The chunks of a segment must be consecutive."""
    with closing(encode_chunks(chunks, device)) as batches:
        results = chain.from_iterable(batches)
        for key, segment_results in groupby(results, lambda result: result.chunk.segment_key):
            yield key, list(segment_results)


def collect_encoded_chunks(
    results: Iterable[EncodeResult], model: EmbeddingModel
) -> list[EncodedChunk]:
    """Return the chunks that `model` encoded. Raises AudioError if any model reported an error."""
    results = list(results)
    for result in results:
        if result.errors:
            raise AudioError(result.errors[0])
    return [result.encoded_chunks[model] for result in results if model in result.encoded_chunks]


class InMemoryEmbeddings:
    """An `EmbeddingReader` over encoded chunks. Segments are indexed in the order of `chunks`."""

    def __init__(self, chunks: Iterable[EncodedChunk]) -> None:
        self.segments: list[list[EncodedChunk]] = []
        for chunk in chunks:
            if chunk.chunk_index == 0:
                self.segments.append([])
            self.segments[-1].append(chunk)
        self.dim = self.segments[0][0].arrays["pooled"].shape[-1]

    def pooled(self, layer: int, statistic: str, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        chunks = [chunk for row in rows for chunk in self.segments[row]]
        chunk_counts = np.array([len(self.segments[row]) for row in rows])
        segment_offsets = np.cumsum(chunk_counts) - chunk_counts
        frame_counts = np.array([chunk.frame_count for chunk in chunks])

        def read_statistic(name: str) -> np.ndarray:
            index = POOLING_STATISTICS.index(name)
            return np.stack([chunk.arrays["pooled"][layer, index] for chunk in chunks])

        needs_merging = len(chunks) > len(chunk_counts)
        blocks = [
            merge_chunk_statistics(read_statistic, frame_counts, segment_offsets, name)
            if needs_merging
            else read_statistic(name)
            for name in parse_statistics(statistic)
        ]
        return np.hstack(blocks, dtype=np.float32)

    def frames(self, segment: int, layer: int) -> np.ndarray:
        array_name = format_frames_array_name(layer)
        return np.concatenate([chunk.arrays[array_name] for chunk in self.segments[segment]])
