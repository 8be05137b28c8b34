"""Encode the segments of `predict` in memory, and apply a saved model to them in blocks."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.recordings import Recording
from embedstore.corpora.listing import SkippedInput
from embedstore.corpora.transcripts import NO_WORDS_MESSAGE
from embedstore.embedding.arrays import EncodedChunk, fill_timing_columns
from embedstore.embedding.chunk_workers import precompute_features
from embedstore.embedding.encoding import (
    AudioChunk,
    EncodeRequest,
    collect_encoded_chunks,
    encode_segments,
)
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders.sentence_encoder import SentenceEncoder, TextCheckpoint
from embedstore.errors import AudioError, UsageError
from embedstore.extraction.segment_table import SegmentTable, summarize_failures
from embedstore.heads.runs.saved_model import SavedModel
from embedstore.option_names import format_option
from embedstore.progress import track_progress
from embedstore.segmentation.chunk_loading import (
    ChunkSettings,
    ChunkStream,
    SegmentFiles,
    count_loading_workers,
    load_chunks,
)
from embedstore.segmentation.preparation import SegmentEmbeddings
from embedstore.store.feature_sets import make_vector_chunk

_BLOCK_SIZE = 256  # segments whose embeddings are in memory at once


class ScoredSegments(NamedTuple):
    """The usable segments in the order of their listing, and the model's output for each."""

    table: pd.DataFrame  # path, speaker, channel, and start and end in seconds
    values: np.ndarray  # (segments, outputs): class probabilities, or the numeric prediction
    ood_scores: pd.DataFrame
    skipped: list[SkippedInput]


class _SegmentMeasurements(NamedTuple):
    start: float  # seconds
    end: float
    conditions: np.ndarray


class _EncodedSegment(NamedTuple):
    key: str
    measurements: _SegmentMeasurements
    chunks_by_member: list[list[EncodedChunk]]


def score_segments(
    model: SavedModel,
    encoders: Sequence[EmbeddingModel],
    text_checkpoints: Sequence[TextCheckpoint],
    segments: SegmentTable,
    device: str,
) -> ScoredSegments:
    """Apply `model` to each distinct one of `segments`.

    `encoders` has one for each audio member, and `text_checkpoints` one for each text member.
    """
    text_encoders = [SentenceEncoder(checkpoint, device) for checkpoint in text_checkpoints]
    # The same audio with other words is another input.
    rows = segments.rows.assign(key=segments.rows["key"] + segments.rows["text_key"])
    segments = replace(segments, rows=rows)
    is_duplicate = segments.rows.duplicated(["path", "member", "key", "speaker"]).to_numpy()
    segments = segments.select_rows(~is_duplicate)
    texts_by_key = dict(zip(segments.rows["key"], segments.rows["text"], strict=True))
    errors_by_key = {
        key: NO_WORDS_MESSAGE for key, text in texts_by_key.items() if text_encoders and not text
    }
    times_by_key: dict[str, tuple[float, float]] = {}
    values_by_key: dict[str, np.ndarray] = {}
    # A `per_speaker` model standardises over all of a speaker's segments, so it is applied last.
    deferred_by_key: dict[str, _EncodedSegment] = {}
    ood_blocks = [pd.DataFrame()]
    with closing(_iter_encoded(model, encoders, segments, device, errors_by_key)) as encoded:
        for block in batched(encoded, _BLOCK_SIZE):
            block_keys = [segment.key for segment in block]
            for text_encoder in text_encoders:
                vectors = text_encoder.encode_texts([texts_by_key[k] for k in block_keys]).vectors
                for segment, vector in zip(block, vectors, strict=True):
                    segment.chunks_by_member.append([make_vector_chunk(segment.key, vector)])
            embeddings = _gather_embeddings(block)
            conditions = np.array([segment.measurements.conditions for segment in block])
            ood_blocks.append(model.compute_ood_scores(embeddings, conditions).set_axis(block_keys))
            for key, measurements, _ in block:
                times_by_key[key] = measurements.start, measurements.end
            if model.per_speaker:
                # A copy, since a GPU's outputs are in pinned memory, which is scarce.
                deferred_by_key.update(zip(block_keys, deepcopy(block), strict=True))
            else:
                values_by_key.update(zip(block_keys, model.predict_values(embeddings), strict=True))

    reasons = segments.rows["key"].map(errors_by_key)
    rows = segments.rows[reasons.isna()].reset_index(drop=True)
    keys = rows["key"].tolist()
    if deferred_by_key:
        embeddings = _gather_embeddings([deferred_by_key[key] for key in keys])
        values = model.predict_values(embeddings, _index_speakers(rows["speaker"]))
    else:
        values = np.array([values_by_key[key] for key in keys])
    recordings = map(Recording, rows["path"], rows["member"])
    table = pd.DataFrame([times_by_key[key] for key in keys], columns=["start", "end"]).assign(
        path=list(map(str, recordings)), speaker=rows["speaker"], channel=rows["channel"]
    )
    skipped = summarize_failures(segments.rows, reasons)
    return ScoredSegments(table, values, pd.concat(ood_blocks).loc[keys], skipped)


def _iter_encoded(
    model: SavedModel,
    encoders: Sequence[EmbeddingModel],
    segments: SegmentTable,
    device: str,
    errors_by_key: dict[str, str],
) -> Generator[_EncodedSegment, None, None]:
    """Yield each usable segment once, and add the reason for each other to `errors_by_key`."""
    from embedstore.encoders.runtime.device import ComputeDevice  # imports torch

    locations = segments.get_segment_locations(~segments.rows["key"].isin(errors_by_key).to_numpy())
    timings_by_key = dict(zip(segments.rows["key"], segments.rows["timing"], strict=True))
    requests = [
        EncodeRequest.from_arrays(
            encoder, member.head_input.required_arrays, member.head_input.layers
        )
        for encoder, member in zip(encoders, model.audio_members, strict=True)
    ]
    measurements_by_key: dict[str, _SegmentMeasurements] = {}

    def iter_chunks(stream: ChunkStream) -> Iterator[AudioChunk]:
        for item in stream:
            if isinstance(item, AudioChunk):
                yield item
            elif item.error:
                errors_by_key[item.key] = item.error
            elif item.conditions is not None:
                measurements_by_key[item.key] = _SegmentMeasurements(
                    item.start / SAMPLE_RATE, item.end / SAMPLE_RATE, item.conditions
                )

    compute_device = ComputeDevice(device)
    for encoder in encoders:
        encoder.load_for_queries(compute_device)
    total_seconds = sum(location.sample_count for location in locations) / SAMPLE_RATE
    files = SegmentFiles(locations, None)
    worker_count = count_loading_workers(files, requests, device)
    with (
        track_progress("Encoding", total_seconds) as advance,
        closing(load_chunks(files, ChunkSettings(requests, model.recipe), worker_count)) as stream,
        closing(precompute_features(iter_chunks(stream), requests, total_seconds)) as chunks,
    ):
        if not requests:  # the audio is only validated and measured
            deque(chunks, maxlen=0)
            yield from (_EncodedSegment(*item, []) for item in measurements_by_key.items())
            return
        for key, results in encode_segments(chunks, compute_device):
            advance(results[0].chunk.segment_sample_count / SAMPLE_RATE)
            try:
                chunks_by_member = [
                    collect_encoded_chunks(results, encoder) for encoder in encoders
                ]
            except AudioError as error:
                errors_by_key[key] = str(error)
                continue
            for chunk in chunks_by_member[0]:  # a set with timing columns is the only audio member
                fill_timing_columns(chunk.arrays["pooled"][0, :1], [timings_by_key[key]])
            yield _EncodedSegment(key, measurements_by_key.pop(key), chunks_by_member)


def _gather_embeddings(segments: Sequence[_EncodedSegment]) -> list[SegmentEmbeddings]:
    """Return each member's embeddings of `segments`."""
    members = zip(*(segment.chunks_by_member for segment in segments), strict=True)
    return [SegmentEmbeddings.from_chunks(chain.from_iterable(chunks)) for chunks in members]


def _index_speakers(speakers: pd.Series) -> np.ndarray:
    if (speakers == "").any() or speakers.value_counts().min() < 2:
        raise UsageError(
            "This model standardises each speaker's segments, so it needs speaker ids, and at "
            f"least two segments of each speaker. Use a manifest or {format_option('pattern')}."
        )
    return speakers.factorize()[0]
