"""Cut a decoded upload into segments, in the steps that `predict` applies to a listing."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.audio import spans
from embedstore.audio.intervals import Interval
from embedstore.audio.waveform import Waveform
from embedstore.corpora.listing import ListingRow
from embedstore.corpora.transcripts import Transcript, list_segment_texts
from embedstore.errors import AudioError, UsageError
from embedstore.extraction.span_bounds import clamp_spans
from embedstore.message_log import MessageLog, format_count
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.single_speaker import (
    count_removed_samples,
    cut_recording,
    describe_removed_silence,
)
from embedstore.segmentation.speech_regions import (
    NO_SPEECH_MESSAGE,
    merge_speech_regions,
    split_by_speech_regions,
)
from embedstore.segmentation.windows import count_dropped_tail, describe_dropped_tails, iter_windows
from embedstore.service.speaker_selection import AUDIO_NAME
from embedstore.text import normalize_text


class UploadSegment(NamedTuple):
    spans: spans.Spans
    transcript: Transcript | None = None  # of the turn that it was cut from


def list_speaker_segments(
    waveform: Waveform,
    turn_rows: Sequence[ListingRow] | None,
    recipe: SegmentationRecipe | None,
    notes: MessageLog,
) -> list[UploadSegment]:
    """Return the segments of `turn_rows`, or else those that `recipe` finds in `waveform`."""
    if turn_rows is not None:
        rows = pd.DataFrame(turn_rows)
        all_spans = clamp_spans(rows, np.full(len(rows), waveform.sample_count))
        return list(map(UploadSegment, map(spans.parse_spans, all_spans), rows["transcript"]))
    if recipe is None or not recipe.cuts_recordings:
        return [UploadSegment([(0, None)])]
    segments = cut_recording(waveform, recipe)
    if silence_samples := count_removed_samples(segments, waveform.sample_count):
        notes.info(describe_removed_silence(silence_samples, AUDIO_NAME))
    return [UploadSegment(segment_spans) for segment_spans in segments]


def trim_to_speech(
    segments: Sequence[UploadSegment],
    speech: Sequence[Interval],
    sample_count: int,
    keeps_together: bool,
    notes: MessageLog,
) -> list[UploadSegment]:
    """Replace each of `segments` by its regions of `speech`. Raises AudioError if none remains."""
    regions = merge_speech_regions(speech, sample_count)
    all_parts = [
        split_by_speech_regions(segment.spans, regions, keeps_together) for segment in segments
    ]
    if not any(all_parts):
        raise AudioError(NO_SPEECH_MESSAGE)
    if dropped_count := all_parts.count([]):
        notes.warn(f"Left out {format_count(dropped_count, 'turn')} in which no speech was found.")
    return [
        segment._replace(spans=part)
        for segment, parts in zip(segments, all_parts, strict=True)
        for part in parts
    ]


def cut_windows(
    segments: Sequence[UploadSegment],
    sample_count: int,
    window: float,
    hop: float | None,
    max_count: int,
    notes: MessageLog,
) -> list[UploadSegment]:
    """Return the first `max_count` windows of `segments`. `window` and `hop` are in seconds."""
    lengths = (sample_count, spans.to_samples(window), spans.to_samples(hop or window))
    if dropped_samples := sum(count_dropped_tail(segment.spans, *lengths) for segment in segments):
        notes.info(describe_dropped_tails(dropped_samples, AUDIO_NAME))
    windows = (
        segment._replace(spans=window_spans)
        for segment in segments
        for window_spans in iter_windows(segment.spans, *lengths)
    )
    return list(islice(windows, max_count))


def list_texts(
    segments: Sequence[UploadSegment], transcript: str | None, sample_count: int
) -> list[str]:
    """Return each segment's words, from `transcript` or else from its turn. Raises UsageError."""
    rows = pd.DataFrame(segments)
    rows["spans"] = rows["spans"].map(spans.format_spans)
    if transcript is not None:
        rows["transcript"] = Transcript.from_text(normalize_text(transcript))
    texts = list_segment_texts(rows, [sample_count] * len(rows))
    if transcript is None and not any(texts):
        raise UsageError(
            "This model reads what is said. Send a form with the audio file and the speaker's "
            "words in the field `transcript`, or with `turns` that contain them."
        )
    return texts
