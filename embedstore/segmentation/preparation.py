"""Validate a segment of new audio and split it into chunks, for `predict`, uploads and streams."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from embedstore.audio import SAMPLE_RATE, conditions
from embedstore.audio.intervals import Interval, sum_lengths
from embedstore.audio.spans import Spans
from embedstore.audio.vad.detection import has_speech
from embedstore.audio.waveform import Waveform
from embedstore.embedding.arrays import EmbeddingReader, EncodedChunk
from embedstore.embedding.encoding import (
    AudioChunk,
    EncodeRequest,
    InMemoryEmbeddings,
    split_into_chunks,
)
from embedstore.errors import AudioError
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.speech_regions import NO_SPEECH_MESSAGE

# The segments of a recording share one pass of voice activity detection.
_has_speech_cache: WeakKeyDictionary[Waveform, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class PreparedSegment:
    """A segment that passed validation. It is usable while `waveform` is open."""

    key: str
    waveform: Waveform  # of the whole recording
    spans: list[Interval]  # in samples, clamped to the recording
    chunks: Iterator[AudioChunk]  # read from `waveform` on iteration

    def measure_conditions(self) -> np.ndarray:
        """Return the segment's recording conditions, in the order of `CONDITION_COLUMNS`."""
        return conditions.measure_conditions(self.waveform, self.spans)


class SegmentEmbeddings(NamedTuple):
    """One feature set's embeddings of some segments: `rows` are their indices in `reader`."""

    reader: EmbeddingReader
    rows: np.ndarray

    @classmethod
    def from_chunks(cls, chunks: Iterable[EncodedChunk]) -> Self:
        """Wrap the encoded `chunks` of one or more whole segments, in their order."""
        reader = InMemoryEmbeddings(chunks)
        return cls(reader, np.arange(len(reader.segments)))


def prepare_segment(
    waveform: Waveform,
    spans: Spans,
    key: str,
    requests: Sequence[EncodeRequest],
    recipe: SegmentationRecipe | None,
) -> PreparedSegment:
    """Validate `spans` of `waveform`, and split them into chunks for the encoders of `requests`.

    Raises AudioError if the segment cannot be encoded, or if the `recipe` of the model that will
    score it excludes its duration or requires speech that the recording does not contain.
    """
    clamped_spans = waveform.clamp_spans(spans)
    if recipe:
        recipe.validate_duration(sum_lengths(clamped_spans) / SAMPLE_RATE)
    chunks = split_into_chunks(waveform, spans, key, requests)
    validate_speech(waveform, recipe)
    return PreparedSegment(key, waveform, clamped_spans, chunks)


def validate_speech(waveform: Waveform, recipe: SegmentationRecipe | None) -> None:
    """Raise AudioError if `recipe` is of a model trained on speech, and `waveform` has none."""
    # With `recipe.speech`, segmentation has already discarded everything but speech.
    if recipe is None or not recipe.is_speech or recipe.speech:
        return
    if waveform not in _has_speech_cache:
        _has_speech_cache[waveform] = has_speech(waveform)
    if not _has_speech_cache[waveform]:
        raise AudioError(NO_SPEECH_MESSAGE)
