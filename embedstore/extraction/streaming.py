"""`extract` from standard input: store live PCM or WAV audio window by window."""

import sys
import time
import wave
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.conditions import measure_conditions
from embedstore.audio.waveform import Waveform
from embedstore.embedding.encoding import (
    AudioChunk,
    EncodeRequest,
    EncodeResult,
    collect_encoded_chunks,
    split_into_chunks,
)
from embedstore.errors import AudioError, UsageError
from embedstore.extraction import append
from embedstore.extraction.append import PendingSegment
from embedstore.extraction.feature_set_target import FeatureSetTarget, compute_missing_mask
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import ExtractSummary
from embedstore.extraction.sources import LIVE_CORPUS
from embedstore.extraction.writer_thread import run_writer_thread
from embedstore.message_log import MessageLog
from embedstore.option_names import format_option
from embedstore.parallel import suppress_stop_signals
from embedstore.results import SkippedEntry
from embedstore.segmentation.streaming import SpeechStreamSegmenter, StreamSegmenter, StreamWindow
from embedstore.segmentation.windows import DEFAULT_STREAM_WINDOW_SECONDS
from embedstore.store import layout
from embedstore.store.reader import Store
from embedstore.store.segments import list_channels

FLUSH_INTERVAL_SECONDS = 2.0
_MAX_QUEUED_WINDOWS = 64  # beyond this the pipe is not read, which applies backpressure
_WAV_READS_PER_SECOND = 20
_MAX_PCM_READ_BYTES = 1 << 16
_COMPRESSED_MAGIC_NUMBERS = (b"fLaC", b"OggS", b"ID3", b"\x1aE\xdf\xa3")  # the last is Matroska


class _PcmReader(NamedTuple):
    read_bytes: Callable[[], bytes]  # returns b"" at the end of the stream
    sample_rate: int
    encoding: str
    channel_count: int


class _SubmittedWindow(NamedTuple):
    window: StreamWindow
    stream_digest: str
    futures: list[Future[EncodeResult]]  # one for each chunk


def extract_stdin(store_path: Path, options: ExtractOptions, notes: MessageLog) -> ExtractSummary:
    """Encode and store standard input until it ends, or until Ctrl-C or SIGTERM."""
    from embedstore.embedding.batcher import DynamicBatcher
    from embedstore.encoders.runtime.device import ComputeDevice

    speaker = _parse_speaker(options)
    targets = options.build_targets(store_path, notes)
    store = Store(layout.create_store(store_path))
    append.build_label_cells(store, speaker, {})  # reject an invalid speaker before reading
    reader = _open_pcm_reader(cast(BufferedReader, sys.stdin.buffer), options.pcm)
    channel = _resolve_channel(store, reader, options.channel)
    segmenter, cut_options = _create_segmenter(reader, channel, options)
    for target in targets:
        target.save_weight_fingerprints()
    stored_keys = {target: _select_stored_keys(store, target) for target in targets}
    device = ComputeDevice(options.device)
    specs = [target.load_for_extraction(device) for target in targets]
    source_name = options.name or "stream"

    def write_segments(segments: Sequence[PendingSegment]) -> None:
        append.append_segments(
            store, specs, source_name, segments, speaker, {}, cut_options, options.format
        )

    summary: ExtractSummary = {
        "corpus": LIVE_CORPUS,
        "source": source_name,
        "store": str(store.path),
        "skipped": [],
        "segments": 0,
        "encoded": 0,
        "reused": 0,
        "audio_seconds": 0.0,
        "encoded_seconds": 0.0,
        "encoding_seconds": 0.0,
    }
    build_segment = partial(
        _build_pending_segment, targets=targets, channel=channel, is_speech_only=options.speech
    )
    buffer = _WindowBuffer(build_segment, write_segments, summary)
    start_time = time.perf_counter()
    with (
        closing(DynamicBatcher(device)) as batcher,
        run_writer_thread(buffer, _MAX_QUEUED_WINDOWS) as write_window,
    ):
        for window in _iter_windows(reader, segmenter, summary["skipped"]):
            try:
                chunks = _split_window(window, channel, stored_keys)
                futures = [batcher.submit_chunk(chunk) for chunk in chunks]
                write_window(_SubmittedWindow(window, segmenter.digest, futures))
            except AudioError as error:
                summary["skipped"].append(_describe_skipped_window(window, error))
    summary["encoding_seconds"] = time.perf_counter() - start_time
    return summary


class _WindowBuffer:
    """The WriteBuffer for windows. It adds its counts and skipped windows to `summary`."""

    def __init__(
        self,
        build_segment: Callable[[_SubmittedWindow], PendingSegment],
        write_segments: Callable[[Sequence[PendingSegment]], None],
        summary: ExtractSummary,
    ) -> None:
        self._build_segment = build_segment
        self._write_segments = write_segments
        self._summary = summary
        self._segments: list[PendingSegment] = []

    def add_item(self, item: _SubmittedWindow) -> None:
        try:
            self._segments.append(self._build_segment(item))
        except AudioError as error:
            self._summary["skipped"].append(_describe_skipped_window(item.window, error))

    def is_flush_due(self, seconds_since_flush: float) -> bool:
        return bool(self._segments) and seconds_since_flush > FLUSH_INTERVAL_SECONDS

    def flush(self) -> None:
        if not self._segments:
            return
        self._write_segments(self._segments)
        for segment in self._segments:
            seconds = segment.sample_count / SAMPLE_RATE
            self._summary["segments"] += 1
            self._summary["audio_seconds"] += seconds
            if any(segment.encoded_chunks):
                self._summary["encoded"] += 1
                self._summary["encoded_seconds"] += seconds
            else:
                self._summary["reused"] += 1
        self._segments = []


def _parse_speaker(options: ExtractOptions) -> str | None:
    if isinstance(options.speaker, pd.DataFrame):
        raise UsageError(
            f"For standard input, {format_option('speaker')} takes a speaker id, not a DataFrame."
        )
    return None if options.speaker is None else str(options.speaker)


def _open_pcm_reader(pipe: BufferedReader, pcm: str | None) -> _PcmReader:
    """Read the format from the WAV header of `pipe`, or else from `pcm`."""
    magic_number = pipe.peek(4)[:4]
    try:
        if magic_number == b"RIFF":
            wav_file = wave.open(pipe)  # noqa: SIM115  standard input stays open
            wav_rate = wav_file.getframerate()
            read_frames = partial(wav_file.readframes, wav_rate // _WAV_READS_PER_SECOND)
            wav_encoding = f"s{8 * wav_file.getsampwidth()}le"
            return _PcmReader(read_frames, wav_rate, wav_encoding, wav_file.getnchannels())
        if magic_number.startswith(_COMPRESSED_MAGIC_NUMBERS):
            raise ValueError("it is compressed")
        encoding, sample_rate, channel_count = (pcm or defaults.PCM).replace(" ", "").split(",")
        read_bytes = partial(pipe.read1, _MAX_PCM_READ_BYTES)
        return _PcmReader(read_bytes, int(sample_rate), encoding, int(channel_count))
    except (wave.Error, EOFError, ValueError) as error:
        raise UsageError(
            f"Cannot read standard input ({error}). Pipe 16-bit WAV, or raw PCM with "
            f"{format_option('pcm', 'ENCODING,RATE,CHANNELS')}; the default is {defaults.PCM}."
        ) from error


def _resolve_channel(store: Store, reader: _PcmReader, channel: str | int | None) -> int:
    if channel is not None:
        return spans.parse_channel(channel)
    stored_channels = list_channels(store.segments)
    return spans.infer_channel(stored_channels, reader.channel_count, "The pipe", "the store")


def _create_segmenter(
    reader: _PcmReader, channel: int, options: ExtractOptions
) -> tuple[StreamSegmenter, dict[str, float]]:
    """Return the segmenter, and its settings as the source's record stores them."""
    window = options.window or DEFAULT_STREAM_WINDOW_SECONDS
    hop = options.hop or window
    segmenter_class = SpeechStreamSegmenter if options.speech else StreamSegmenter
    segmenter = segmenter_class(
        window, hop, reader.sample_rate, reader.encoding, reader.channel_count, channel
    )
    cut_options = {"window": window, "hop": hop}
    if options.speech:
        cut_options["speech"] = True
    return segmenter, cut_options


def _select_stored_keys(store: Store, target: FeatureSetTarget) -> set[str]:
    """Select the feature set of `target`, and return the keys that have all its arrays."""
    keys = store.segments["key"]
    return set(keys[~compute_missing_mask([target.select_feature_set(keys)])])


def _iter_windows(
    reader: _PcmReader, segmenter: StreamSegmenter, skipped: list[SkippedEntry]
) -> Iterator[StreamWindow]:
    # A window waits, for at most a second, until the stream's digest is final.
    windows: deque[StreamWindow] = deque()
    with suppress_stop_signals():
        while data := reader.read_bytes():
            windows.extend(segmenter.push_pcm(data))
            while windows and (segmenter.is_digest_final or not windows[0].samples.any()):
                yield windows.popleft()
    try:
        windows.extend(segmenter.flush())
    except AudioError as error:
        skipped.append({"path": "-", "reason": str(error)})
    yield from windows


def _split_window(
    window: StreamWindow, channel: int, stored_keys: Mapping[FeatureSetTarget, set[str]]
) -> list[AudioChunk]:
    """Return the chunks of `window`, with requests for only the targets that are missing it."""
    key = spans.compute_segment_key(window.digest, spans.WHOLE_RECORDING_SPANS, channel)
    requests = {target: EncodeRequest.from_arrays(target, target.arrays) for target in stored_keys}
    missing_requests = tuple(
        request for target, request in requests.items() if key not in stored_keys[target]
    )
    waveform = Waveform.from_samples(window.samples)
    chunks = split_into_chunks(waveform, [(0, None)], key, list(requests.values()))
    return [chunk._replace(requests=missing_requests) for chunk in chunks]


def _build_pending_segment(
    submitted: _SubmittedWindow,
    targets: Sequence[FeatureSetTarget],
    channel: int,
    is_speech_only: bool,
) -> PendingSegment:
    """Wait for the window's vectors. Raises AudioError if encoding failed."""
    window = submitted.window
    results = [future.result() for future in submitted.futures]
    encoded_chunks = [collect_encoded_chunks(results, target) for target in targets]
    sample_count = len(window.samples)
    conditions = measure_conditions(Waveform.from_samples(window.samples), [(0, sample_count)])
    if is_speech_only:  # without the pauses, the voice would be measured as the background
        conditions[:] = np.nan
    time_range = f"{window.start / SAMPLE_RATE:.10g}-{window.end / SAMPLE_RATE:.10g}"
    return PendingSegment(
        name=f"{window.digest[:12]}#{time_range}",
        digest=window.digest,
        spans=spans.WHOLE_RECORDING_SPANS,
        channel=channel,
        start_sample=window.start,
        sample_count=sample_count,
        encoded_chunks=encoded_chunks,
        conditions=conditions,
        stream_digest=submitted.stream_digest,
    )


def _describe_skipped_window(window: StreamWindow, error: AudioError) -> SkippedEntry:
    return {"path": "-", "reason": f"{error} [at {window.start / SAMPLE_RATE:g} s]"}
