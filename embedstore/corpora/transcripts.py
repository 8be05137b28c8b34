"""The words of a listing's rows, and their division among the segments that are cut from a row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from embedstore.audio.intervals import (
    Interval,
    intersect_intervals,
    join_turns,
    merge_intervals,
    subtract_intervals,
)
from embedstore.audio.spans import Spans, parse_spans
from embedstore.corpora.listing import ListingRow
from embedstore.text import split_words

NO_WORDS_MESSAGE = "its transcript has no words, which the model needs"

# Events such as `[noise]`, `<laughter>` and a lone `(music)`, and CHAT's unintelligible speech.
_NON_SPEECH_PATTERN = re.compile(
    r"\[[^\[\]]*\]|<[^<>]*>|\{[^{}]*\}|^\s*\([^()]*\)\s*$|\b(?:xxx|yyy)\b"
)

_UNBOUNDED_INTERVAL = (0, 1 << 62)


class Utterance(NamedTuple):
    interval: Interval  # in samples
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class Transcript:
    """The words of one listing row. The rows cut from it share the object, which hashes by id."""

    utterances: Sequence[Utterance]

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Wrap words without times, which span all of the audio that is cut from the row."""
        return cls([Utterance(_UNBOUNDED_INTERVAL, text)])

    def divide_text(self, segments: Sequence[Spans], recording_length: int) -> list[str]:
        """Return the spoken words of each of `segments`, which are all that is cut from the row."""
        if len(segments) == 1:
            texts = (remove_non_speech(utterance.text) for utterance in self.utterances)
            return [" ".join(filter(None, texts))]
        intervals = [[(start, end or recording_length) for start, end in item] for item in segments]
        return list(_divide_words(self, intervals))


def join_utterances(
    utterances: Iterable[Utterance], group_size: int, excluded: Sequence[Interval] = ()
) -> Iterator[ListingRow]:
    """Yield the `spans` and `transcript` of each segment that `join_turns` forms."""
    remaining = [item for item in utterances if subtract_intervals(item.interval, excluded)]
    all_spans = join_turns([item.interval for item in remaining], group_size, excluded)
    for spans, group in zip(all_spans, batched(remaining, group_size), strict=True):
        yield {"spans": spans, "transcript": Transcript(group)}


def remove_non_speech(text: str) -> str:
    """Return `text` without a transcriber's annotations, or "" if no word remains."""
    text = " ".join(_NON_SPEECH_PATTERN.sub(" ", text).split())
    return text if any(map(str.isalnum, text)) else ""


def list_segment_texts(rows: pd.DataFrame, recording_lengths: Sequence[int]) -> list[str]:
    """Return the words of each of `rows`, which were cut from listing rows. Lengths are samples."""
    indices_by_transcript = defaultdict(list)
    for index, transcript in enumerate(rows["transcript"]):
        if transcript:
            indices_by_transcript[transcript].append(index)
    all_spans = rows["spans"].tolist()
    texts = [""] * len(rows)
    for transcript, indices in indices_by_transcript.items():
        segments = [parse_spans(all_spans[index]) for index in indices]
        segment_texts = transcript.divide_text(segments, recording_lengths[indices[0]])
        for index, text in zip(indices, segment_texts, strict=True):
            texts[index] = text
    return texts


def _divide_words(transcript: Transcript, segments: Sequence[list[Interval]]) -> Iterator[str]:
    """Yield the words of each segment, assuming that they are spoken at an even rate.

    An utterance is spread over the audio that the segments keep of it, so a pause takes no word.
    """
    kept_intervals = merge_intervals(interval for segment in segments for interval in segment)
    words: list[str] = []
    times: list[int] = []
    for utterance in transcript.utterances:
        text = remove_non_speech(utterance.text)
        intervals = intersect_intervals(utterance.interval, kept_intervals)
        if text and intervals:
            utterance_words = split_words(text + " ")
            words += utterance_words
            times += _interpolate_times(utterance_words, intervals).tolist()
    order = np.argsort(times, kind="stable")
    sorted_times = np.array(times, np.int64)[order]
    for segment in segments:
        bounds = np.searchsorted(sorted_times, segment)
        indices = np.sort(np.concatenate([order[first:last] for first, last in bounds]))
        yield remove_non_speech("".join(words[index] for index in indices))


def _interpolate_times(words: Sequence[str], intervals: Sequence[Interval]) -> np.ndarray:
    """Return the sample at the middle of each word, if the characters fill `intervals` evenly."""
    word_lengths = np.array(list(map(len, words)))
    starts, ends = np.array(intervals).T
    end_offsets = np.cumsum(ends - starts)
    fractions = (np.cumsum(word_lengths) - word_lengths / 2) / word_lengths.sum()
    offsets = (fractions * end_offsets[-1]).astype(np.int64)
    indices = np.searchsorted(end_offsets, offsets, side="right")
    return ends[indices] - (end_offsets[indices] - offsets)
