"""Loading, encoding and writing, overlapped through bounded queues."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import numpy as np

from embedstore import workers
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.segment_loading import DecodedSegments
from embedstore.embedding.chunk_workers import augment_chunks, precompute_features
from embedstore.embedding.encoding import AudioChunk, EncodeRequest, InputWaitTimer, encode_chunks
from embedstore.embedding.model import EmbeddingModel
from embedstore.extraction.feature_set_target import FeatureSetTarget, TargetCoverage
from embedstore.extraction.part_buffer import PartBuffer, PipelineSink, reserve_part_workers
from embedstore.progress import track_progress
from embedstore.segmentation import chunk_loading
from embedstore.segmentation.chunk_loading import (
    ChunkSettings,
    ChunkStream,
    SegmentFiles,
    SegmentHeader,
)
from embedstore.segmentation.speech_regions import SpeechFractionEstimator
from embedstore.store.feature_sets import FeatureSetWriter


@dataclass
class PipelineResult:
    """What a pipeline run encoded, measured and skipped."""

    errors_by_key: dict[str, str] = field(default_factory=dict)
    conditions_by_key: dict[str, np.ndarray] = field(default_factory=dict)  # of each decoded key
    encoded_count: int = 0
    sample_count: int = 0  # of the encoded chunks
    speech_sample: SpeechFractionEstimator = field(default_factory=SpeechFractionEstimator)
    elapsed_seconds: float = 0.0  # from the loaded models to the last byte written
    wait_seconds: float = 0.0  # the part of that in which the encoder had no audio

    def merge_result(self, other: "PipelineResult") -> None:
        """Add the result of another run."""
        self.errors_by_key |= other.errors_by_key
        self.conditions_by_key |= other.conditions_by_key
        self.encoded_count += other.encoded_count
        self.sample_count += other.sample_count
        self.speech_sample.analyzed_samples += other.speech_sample.analyzed_samples
        self.speech_sample.speech_samples += other.speech_sample.speech_samples
        self.elapsed_seconds += other.elapsed_seconds
        self.wait_seconds += other.wait_seconds


def run_pipeline(
    audio: SegmentFiles | DecodedSegments,
    total_seconds: float,
    coverages: Sequence[TargetCoverage],
    device_name: str,
    sink: PipelineSink,
) -> PipelineResult:
    """Encode and write the arrays that `coverages` are missing for the segments of `audio`.

    `total_seconds` is the expected duration of the audio, or 0 to show no progress bar. The
    targets must have the same augmentation.
    """
    result = PipelineResult()
    targets = [coverage.target for coverage in coverages]
    augmentation_name = targets[0].augmentation_name
    requests = [EncodeRequest.from_arrays(target, target.arrays) for target in targets]
    settings = ChunkSettings(requests, measures_conditions=not augmentation_name)
    with ExitStack() as stack:
        stack.enter_context(workers.keep_workers())
        if isinstance(audio, SegmentFiles):
            worker_count = chunk_loading.count_loading_workers(audio, requests, device_name)
            stream = chunk_loading.load_chunks(audio, settings, worker_count)
            job_seconds = audio.sample_count / SAMPLE_RATE
        else:
            worker_count = 0
            job_seconds = total_seconds
            stream = chunk_loading.split_segments(audio, settings)
        chunks = _iter_missing_chunks(stack.enter_context(closing(stream)), coverages, result)
        if augmentation_name:
            augmented = augment_chunks(chunks, augmentation_name, worker_count)
            chunks = stack.enter_context(closing(augmented))
        first_chunk = next(chunks, None)
        if first_chunk is None:
            return result  # only unreadable files were left, so no model is loaded
        part_workers = stack.enter_context(reserve_part_workers(worker_count))

        from embedstore.encoders.runtime.device import ComputeDevice

        device = ComputeDevice(device_name)
        writers: dict[EmbeddingModel, FeatureSetWriter] = {}
        for target in targets:
            spec = target.load_for_extraction(device)
            writers[target] = FeatureSetWriter(sink.store_path, spec, sink.format)
        for writer in writers.values():
            writer.ensure_spec()

        start_time = time.perf_counter()
        buffer = PartBuffer(writers, sink, result.errors_by_key, part_workers)
        timer = InputWaitTimer()
        chunks = timer.time_input(chain([first_chunk], chunks))
        del first_chunk  # its slot of shared memory can then be reused
        title = f"Encoding copy {augmentation_name}" if augmentation_name else "Encoding"
        with (
            track_progress(title, total_seconds) as advance,
            buffer.run_writer() as write_batch,
            closing(precompute_features(chunks, requests, job_seconds)) as chunks,
            closing(encode_chunks(chunks, device, timer)) as batches,
        ):
            for batch in batches:
                write_batch(batch)
                waveforms = [chunk.waveform for chunk, _, _ in batch if not chunk.is_repeated]
                if not augmentation_name:
                    result.speech_sample.add_waveforms(waveforms, total_seconds)
                advance(sum(map(len, waveforms)) / SAMPLE_RATE)
            result.speech_sample.analyze_excerpts(worker_count)
    result.encoded_count = buffer.encoded_count
    result.sample_count = buffer.sample_count
    result.wait_seconds = timer.wait_seconds
    result.elapsed_seconds = time.perf_counter() - start_time
    return result


def _iter_missing_chunks(
    stream: ChunkStream, coverages: Sequence[TargetCoverage], result: PipelineResult
) -> Iterator[AudioChunk]:
    """Yield the chunks of each split that is missing an array, with requests for only those.

    Each segment's recording conditions, or the reason why it is unusable, are added to `result`.
    """

    @cache
    def build_request(target: FeatureSetTarget, arrays: tuple[str, ...]) -> EncodeRequest:
        return EncodeRequest.from_arrays(target, arrays)

    for item in stream:
        if isinstance(item, SegmentHeader):
            header = item
            splits = None
            if header.error:
                result.errors_by_key[header.key] = header.error
            continue
        if splits is None:
            splits = _find_missing_arrays(coverages, header.row_index, item.segment_sample_count)
            if not splits:
                reason = "it decodes to another length than when it was first encoded"
                result.errors_by_key[header.key] = reason
            elif header.conditions is not None:
                result.conditions_by_key[header.key] = header.conditions
        if item.chunk_count in splits:
            requests = tuple(
                build_request(target, tuple(arrays_by_chunk[item.chunk_index]))
                for target, arrays_by_chunk in splits[item.chunk_count].items()
                if arrays_by_chunk[item.chunk_index]
            )
            is_repeated = item.chunk_count < max(splits)
            if is_repeated or requests != item.requests:
                item = item._replace(requests=requests, is_repeated=is_repeated)
            yield item


def _find_missing_arrays(
    coverages: Sequence[TargetCoverage], row_index: int, sample_count: int
) -> dict[int, dict[FeatureSetTarget, list[list[str]]]]:
    """Return the missing arrays of one segment: by chunk count, then by target, then by chunk."""
    splits: dict[int, dict[FeatureSetTarget, list[list[str]]]] = {}
    for coverage in coverages:
        chunk_count = coverage.target.count_chunks(sample_count)
        arrays_by_chunk = coverage.find_missing_arrays(row_index, chunk_count)
        if any(arrays_by_chunk):
            splits.setdefault(chunk_count, {})[coverage.target] = arrays_by_chunk
    return splits
