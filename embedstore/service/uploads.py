"""Decode an uploaded audio file, segment it, and look up or compute its embeddings."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from embedstore import corpora
from embedstore.audio import SAMPLE_RATE, decoding, spans
from embedstore.audio.waveform import Waveform
from embedstore.corpora.listing import ListingRow, ReadOptions
from embedstore.corpora.transcripts import NO_WORDS_MESSAGE
from embedstore.embedding.arrays import estimate_array_bytes
from embedstore.embedding.encoding import (
    AudioChunk,
    EncodeRequest,
    InMemoryEmbeddings,
    collect_encoded_chunks,
)
from embedstore.errors import AudioError, UsageError
from embedstore.message_log import MessageLog, SilentMessageLog, format_bytes
from embedstore.option_names import format_command, format_option
from embedstore.segmentation.preparation import (
    PreparedSegment,
    SegmentEmbeddings,
    prepare_segment,
    validate_speech,
)
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.speech_regions import detect_speech_in_file
from embedstore.service import upload_segments
from embedstore.service.engine import ServiceEngine, ServiceLimits
from embedstore.service.request_body import RequestBody, receive_body
from embedstore.service.results import SegmentTimes, SkippedSegment
from embedstore.service.snapshot import StoreSnapshot
from embedstore.service.speaker_selection import SpeakerSelector
from embedstore.service.upload_segments import UploadSegment

_HASH_BLOCK_BYTES = 1 << 20
_MAX_OVERLAP_FACTOR = 4  # overlapping windows may total this multiple of `max_audio_seconds`


@dataclass(frozen=True)
class UploadOptions:
    """How to decode and segment one upload."""

    window: float | None = None
    hop: float | None = None
    track: int | None = None
    channel: str | None = None
    # Maps the file's channel count to a channel, if `channel` is None.
    choose_default_channel: Callable[[int], int] = lambda _channel_count: spans.MIX_CHANNEL
    speaker_selector: SpeakerSelector | None = None  # if a model will score the segments
    response_values_per_segment: int = 0
    measure_conditions: bool = False
    needs_transcript: bool = False

    @property
    def recipe(self) -> SegmentationRecipe | None:
        return self.speaker_selector.recipe if self.speaker_selector else None


@dataclass(frozen=True)
class EncodedUpload:
    """The usable segments of an upload, with their embeddings."""

    embeddings: list[SegmentEmbeddings]  # one for each encode request
    digest: str
    channel: int
    segment_spans: list[spans.Spans]
    sample_count: int  # of the whole recording
    skipped_segments: list[SkippedSegment]
    snapshot: StoreSnapshot
    conditions: np.ndarray  # (segments, condition columns); empty unless they were requested
    texts: list[str]  # each segment's words; empty without `needs_transcript`
    notes: list[str]  # on the audio that is in no segment

    @property
    def is_stored(self) -> bool:
        """Whether the first feature set's embeddings come from the store."""
        return not isinstance(self.embeddings[0].reader, InMemoryEmbeddings)

    def get_segment_times(self) -> list[SegmentTimes]:
        return [_to_times(segment, self.sample_count) for segment in self.segment_spans]


class _DecodedUpload(NamedTuple):
    digest: str
    channel: int
    waveform: Waveform
    turn_rows: list[ListingRow] | None  # of the selected speaker


class _PreparedUpload(NamedTuple):
    segments: list[PreparedSegment]
    segment_spans: list[spans.Spans]  # not clamped, as in the segments' keys
    skipped_segments: list[SkippedSegment]
    texts: list[str]


def make_store_channel_chooser(engine: ServiceEngine) -> Callable[[int], int]:
    """Return a `choose_default_channel` that picks the channel that the store's segments use."""

    def choose_channel(channel_count: int) -> int:
        store_channels = engine.snapshot_provider.get_snapshot().channels
        return spans.infer_channel(store_channels, channel_count, "The audio", "the store")

    return choose_channel


async def encode_upload(
    request: Request,
    engine: ServiceEngine,
    encode_requests: Mapping[str, EncodeRequest],
    options: UploadOptions,
) -> EncodedUpload:
    """Return the embeddings of the audio in `request`. `encode_requests` is keyed by set id."""
    limits = engine.limits
    requests = list(encode_requests.values())
    selector = options.speaker_selector
    notes = SilentMessageLog()  # the server's log has nothing about a recording
    corpora.validate_read_options(ReadOptions(window=options.window, hop=options.hop))
    if options.window:
        _reject_timing_encoders(requests, "window")
    engine.check_queue_capacity()  # before the body is read, so that a rejection costs nothing
    async with AsyncExitStack() as stack:
        with engine.acquire_slot("uploads"):
            body = await receive_body(request, limits, stack, selector is not None)
            stack.enter_context(engine.track_in_flight_request())
            is_diarized = selector is not None and selector.needs_diarization(body)
            async with request.app.state.diarization_slots if is_diarized else nullcontext():
                audio = await run_in_threadpool(_decode_upload, body, options, limits, notes)
            stack.enter_context(closing(audio.waveform))
            if audio.turn_rows is not None:
                _reject_timing_encoders(requests, "turns")
            parts = await run_in_threadpool(
                _split_into_segments, body.file, audio, options, limits, notes
            )
        all_spans = [part.spans for part in parts]
        sample_count = audio.waveform.sample_count
        sample_counts = _count_samples(all_spans, sample_count)
        _validate_limits(sample_counts, requests, options, limits)
        all_texts = []
        if options.needs_transcript:
            all_texts = await run_in_threadpool(
                upload_segments.list_texts, parts, body.transcript, sample_count
            )
        with engine.reserve_queue_capacity(sample_counts.sum() / SAMPLE_RATE):
            segments, segment_spans, skipped_segments, texts = await run_in_threadpool(
                _prepare_upload, audio, all_spans, requests, options.recipe, all_texts
            )
            snapshot = await run_in_threadpool(engine.snapshot_provider.get_snapshot)
            embeddings = await _cancel_on_disconnect(
                request, _load_or_encode(engine, snapshot, segments, encode_requests)
            )
        conditions = np.empty(0)
        if options.measure_conditions:
            conditions = await run_in_threadpool(_measure_conditions, segments)
        return EncodedUpload(
            embeddings=embeddings,
            digest=audio.digest,
            channel=audio.channel,
            segment_spans=segment_spans,
            sample_count=sample_count,
            skipped_segments=skipped_segments,
            snapshot=snapshot,
            conditions=conditions,
            texts=texts,
            notes=notes,
        )


def _reject_timing_encoders(requests: Iterable[EncodeRequest], option_name: str) -> None:
    if any(request.model.architecture.HAS_TIMING_COLUMNS for request in requests):
        raise UsageError(
            "The service does not measure pauses across windows or turns. Omit "
            f"{format_option(option_name)}, or use {format_command('extract')} or "
            f"{format_command('predict')}, which do."
        )


def _decode_upload(
    body: RequestBody, options: UploadOptions, limits: ServiceLimits, notes: MessageLog
) -> _DecodedUpload:
    file = body.file
    selector = options.speaker_selector
    turn_rows = selector.select_turns(body, limits.max_audio_seconds, notes) if selector else None
    file.seek(0)
    file_hash = hashlib.sha256()
    while block := file.read(_HASH_BLOCK_BYTES):
        file_hash.update(block)
    audio_info = decoding.probe_audio(file, options.track, limits.max_audio_seconds)
    if selector:
        channel = selector.choose_channel(audio_info.channel_count, turn_rows)
    elif options.channel is None:
        channel = options.choose_default_channel(audio_info.channel_count)
    else:
        channel = spans.parse_channel(options.channel)
    waveforms = decoding.decode_audio(
        file, [channel], max_seconds=limits.max_audio_seconds, track=options.track
    )
    if channel not in waveforms:
        raise spans.make_missing_channel_error(channel)
    digest = file_hash.hexdigest() + audio_info.digest_suffix
    return _DecodedUpload(digest, channel, waveforms[channel], turn_rows)


def _split_into_segments(
    file: IO[bytes],
    audio: _DecodedUpload,
    options: UploadOptions,
    limits: ServiceLimits,
    notes: MessageLog,
) -> list[UploadSegment]:
    """Return the segments of `audio`. Windows stop at one more than `limits.max_window_count`."""
    sample_count = audio.waveform.sample_count
    recipe = options.recipe
    # A recording without speech is rejected as a whole, before it takes queue capacity.
    validate_speech(audio.waveform, recipe)
    segments = upload_segments.list_speaker_segments(audio.waveform, audio.turn_rows, recipe, notes)
    if recipe and recipe.speech:
        speech = detect_speech_in_file(file, audio.channel, options.track, None).intervals
        # Windows slide over the concatenated speech, so the regions then form one segment.
        keeps_together = bool(options.window) or recipe.joins_turns
        segments = upload_segments.trim_to_speech(
            segments, speech, sample_count, keeps_together, notes
        )
    if not options.window:
        return segments
    return upload_segments.cut_windows(
        segments, sample_count, options.window, options.hop, limits.max_window_count + 1, notes
    )


def _count_samples(all_spans: Iterable[spans.Spans], recording_samples: int) -> np.ndarray:
    counts = []
    for segment_spans in all_spans:
        counts.append(sum((end or recording_samples) - start for start, end in segment_spans))
    return np.array(counts)


def _validate_limits(
    sample_counts: np.ndarray,
    requests: Iterable[EncodeRequest],
    options: UploadOptions,
    limits: ServiceLimits,
) -> None:
    """Raise status 413 if segments of `sample_counts` need too much memory or computation."""
    embedding_bytes = sum(
        estimate_array_bytes(model.architecture, name, sample_counts, model.context_samples)
        for model, array_names, _ in requests
        for name in array_names
    )
    if embedding_bytes > limits.max_embedding_bytes:
        raise HTTPException(
            413,
            f"The upload's vectors and frames would take {format_bytes(embedding_bytes)}; the "
            f"limit is {format_bytes(limits.max_embedding_bytes)}. Split the file.",
        )
    max_total_seconds = _MAX_OVERLAP_FACTOR * limits.max_audio_seconds
    if (
        len(sample_counts) > limits.max_window_count
        or len(sample_counts) * options.response_values_per_segment > limits.max_response_values
        or sample_counts.sum() / SAMPLE_RATE > max_total_seconds
    ):
        raise HTTPException(
            413,
            f"An upload is limited to {limits.max_window_count:,} windows, {max_total_seconds:,g} "
            f"s in total, and a response of {limits.max_response_values:,} numbers. Use a longer "
            "hop, or fewer layers.",
        )


def _prepare_upload(
    audio: _DecodedUpload,
    all_spans: Sequence[spans.Spans],
    requests: Sequence[EncodeRequest],
    recipe: SegmentationRecipe | None,
    texts: Sequence[str],
) -> _PreparedUpload:
    """Separate the usable segments from the rest. Raises AudioError if none is usable."""
    upload = _PreparedUpload(segments=[], segment_spans=[], skipped_segments=[], texts=[])
    for index, segment_spans in enumerate(all_spans):
        spans_text = spans.format_spans(segment_spans)
        key = spans.compute_segment_key(audio.digest, spans_text, audio.channel)
        try:
            if texts and not texts[index]:
                raise AudioError(NO_WORDS_MESSAGE)
            segment = prepare_segment(audio.waveform, segment_spans, key, requests, recipe)
        except AudioError as error:
            times = _to_times(segment_spans, audio.waveform.sample_count)
            upload.skipped_segments.append({**times, "reason": str(error)})
        else:
            upload.segments.append(segment)
            upload.segment_spans.append(segment_spans)
            upload.texts.extend(texts[index : index + 1])
    if not upload.segments:
        raise AudioError(upload.skipped_segments[0]["reason"])
    return upload


async def _load_or_encode(
    engine: ServiceEngine,
    snapshot: StoreSnapshot,
    segments: Sequence[PreparedSegment],
    encode_requests: Mapping[str, EncodeRequest],
) -> list[SegmentEmbeddings]:
    """Read `segments` from each feature set that contains them all, and encode them otherwise."""
    keys = [segment.key for segment in segments]
    embeddings = {}
    missing_requests = {}
    for set_id, request in encode_requests.items():
        rows = await run_in_threadpool(snapshot.find_stored_rows, set_id, keys, request.array_names)
        if rows is None:
            missing_requests[set_id] = request
        else:
            embeddings[set_id] = SegmentEmbeddings(snapshot.store.features(set_id), rows)
    reused_count = len(embeddings) * len(segments)
    if missing_requests:
        results = await engine.encode_chunks(_iter_chunks(segments, missing_requests.values()))
        for set_id, request in missing_requests.items():
            encoded_chunks = collect_encoded_chunks(results, request.model)
            embeddings[set_id] = SegmentEmbeddings.from_chunks(encoded_chunks)
    engine.metrics.reused_segments.inc(reused_count)
    return [embeddings[set_id] for set_id in encode_requests]


def _iter_chunks(
    segments: Iterable[PreparedSegment], requests: Collection[EncodeRequest]
) -> Iterator[AudioChunk]:
    """Yield the chunks of `segments` that `requests` need, restricted to those requests."""
    for segment in segments:
        for chunk in segment.chunks:
            chunk_requests = tuple(request for request in chunk.requests if request in requests)
            if chunk_requests:
                yield chunk._replace(requests=chunk_requests)


def _measure_conditions(segments: Iterable[PreparedSegment]) -> np.ndarray:
    return np.array([segment.measure_conditions() for segment in segments])


def _to_times(segment_spans: spans.Spans, recording_samples: int) -> SegmentTimes:
    start = segment_spans[0][0]
    end = segment_spans[-1][1] or recording_samples
    return {"start": start / SAMPLE_RATE, "end": end / SAMPLE_RATE}


async def _cancel_on_disconnect[T](request: Request, work: Awaitable[T]) -> T:
    """Await `work`. If the client disconnects first, cancel it and raise ClientDisconnect."""
    work_task = asyncio.ensure_future(work)
    # After the body, the only possible message is a disconnect.
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not work_task.done():
            raise ClientDisconnect
        return work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()
