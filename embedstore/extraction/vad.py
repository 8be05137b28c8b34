"""Apply voice activity detection to a listing: to keep only speech, and to measure its timing."""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from embedstore import workers
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.fingerprints import Fingerprint
from embedstore.audio.intervals import Interval
from embedstore.audio.recordings import Recording
from embedstore.audio.vad.detection import SpeechActivity
from embedstore.audio.vad.timing import SpeakerTimeline
from embedstore.corpora.listing import ROLE_COLUMN, SkippedInput
from embedstore.errors import AudioError
from embedstore.extraction.segment_table import FingerprintsByRecording
from embedstore.message_log import MessageLog, format_count, format_duration, format_values
from embedstore.option_names import format_option
from embedstore.progress import track_progress
from embedstore.segmentation.speech_regions import (
    NO_SPEECH_MESSAGE,
    merge_speech_regions,
    split_by_speech_regions,
    try_detect_speech,
)
from embedstore.store import storage, tombstones

OtherSpeakerTurns = Mapping[tuple[str, str], list[Interval]]  # by name, and role or speaker
ChannelKey = tuple[str, str, int]  # the values of _CHANNEL_KEY_COLUMNS

_CHANNEL_KEY_COLUMNS = ["path", "member", "channel"]
_CROSSTALK_MESSAGE = "all its speech is louder on another channel"
_MIN_REPORTED_NONSPEECH_SAMPLES = 2 * SAMPLE_RATE
_CPU_SECONDS_PER_SAMPLE = 0.003 / SAMPLE_RATE
_TASK_SAMPLES = 30 * SAMPLE_RATE
_CACHE_VERSION = 2  # increment it when `detect_speech` changes


class TrimmedListing(NamedTuple):
    """The speech of a listing, and the recordings that have none."""

    rows: pd.DataFrame
    skipped: list[SkippedInput]
    no_speech_paths: frozenset[str]


class SpeechDetector:
    """Runs VAD once on each channel of each recording. With a `store`, it caches the results."""

    def __init__(
        self,
        fingerprints: FingerprintsByRecording,
        track: int | None,
        store: Path | None = None,
        cache_key: str = "",
    ) -> None:
        self._fingerprints = fingerprints
        self._track = track
        self._store = store
        cache_filename = f"speech-{tombstones.compute_tombstone_hash(cache_key)[:16]}.json"
        self._cache_path = None if store is None else store / "cache" / cache_filename
        self._results: dict[ChannelKey, SpeechActivity | AudioError] = {}

    def detect_speech(self, rows: pd.DataFrame) -> dict[ChannelKey, SpeechActivity]:
        """Return the speech activity of each channel in `rows`, except the unreadable ones."""
        cache = self._read_cache()
        channel_keys = list(
            rows[_CHANNEL_KEY_COLUMNS].drop_duplicates().itertuples(index=False, name=None)
        )
        uncached_hashes = {}
        for key in channel_keys:
            path, member, channel = key
            fingerprint = self._fingerprints.get(Recording(path, member))
            if isinstance(fingerprint, AudioError) or key in self._results:
                continue
            digest = fingerprint.digest if fingerprint else None
            content_hash = tombstones.compute_tombstone_hash(f"{digest}|{channel}|{_CACHE_VERSION}")
            if content_hash in cache:
                self._results[key] = _parse_activity(cache[content_hash])
            else:
                uncached_hashes[key] = content_hash
        self._detect_uncached(uncached_hashes, cache)
        return {
            key: activity
            for key in channel_keys
            if isinstance(activity := self._results.get(key), SpeechActivity)
        }

    def get_sample_count(self, recording: Recording, activity: SpeechActivity) -> int:
        """Return the length of `recording`, extended to the end of its last speech interval."""
        fingerprint = self._fingerprints.get(recording)
        header_length = fingerprint.sample_count if isinstance(fingerprint, Fingerprint) else 0
        speech_end = activity.intervals[-1][1] if activity.intervals else 0
        return max(header_length, speech_end)

    def _read_cache(self) -> dict[str, Any]:
        if self._cache_path:
            with suppress(OSError, ValueError):
                return json.loads(self._cache_path.read_bytes())
        return {}

    def _detect_uncached(self, hashes: Mapping[ChannelKey, str], cache: dict[str, Any]) -> None:
        """Run VAD on each key of `hashes`, and save `cache` with the results, even on Ctrl-C."""
        fingerprints = [self._fingerprints.get(Recording(*key[:2])) for key in hashes]
        sample_count = sum(
            fingerprint.sample_count
            for fingerprint in fingerprints
            if isinstance(fingerprint, Fingerprint)
        )
        results = workers.map_items(
            partial(try_detect_speech, self._track, self._store),
            hashes,
            workers.count_workers(sample_count * _CPU_SECONDS_PER_SAMPLE),
            items_per_task=max(_TASK_SAMPLES * len(hashes) // (sample_count or 1), 1),
        )
        try:
            with (
                track_progress("Finding speech", len(hashes), "recordings") as advance,
                closing(results),
            ):
                for key, result in zip(hashes, results, strict=True):
                    self._results[key] = result
                    if isinstance(result, SpeechActivity):
                        cache[hashes[key]] = result
                    advance(1)
        finally:
            if hashes and self._cache_path:
                storage.write_atomically(
                    self._cache_path, lambda temp_path: temp_path.write_text(json.dumps(cache))
                )


def trim_to_speech(
    rows: pd.DataFrame, detector: SpeechDetector, joins_turns: bool, notes: MessageLog
) -> TrimmedListing:
    """Replace each listing row by one row for each of its speech regions.

    With `joins_turns`, or in a row that has a window, the regions stay together in one row.
    """
    activities = detector.detect_speech(rows)
    regions = {
        key: merge_speech_regions(
            activity.intervals, detector.get_sample_count(Recording(*key[:2]), activity)
        )
        for key, activity in activities.items()
    }
    parent_indices: list[int] = []
    all_spans: list[str] = []
    drop_reasons: dict[Recording, list[str]] = {}  # one for each row without speech
    nonspeech_seconds: dict[str, float] = {}  # by file name
    columns = (rows[name].tolist() for name in (*_CHANNEL_KEY_COLUMNS, "spans", "window"))
    for index, (path, member, channel, spans_text, window) in enumerate(zip(*columns, strict=True)):
        key = (path, member, channel)
        recording = Recording(path, member)
        row_spans = [spans_text]  # an unreadable recording keeps its row, and is reported later
        if (activity := activities.get(key)) is not None:
            keeps_together = joins_turns or window != 0
            speech_spans = split_by_speech_regions(
                spans.parse_spans(spans_text), regions[key], keeps_together
            )
            row_spans = list(map(spans.format_spans, speech_spans))
            nonspeech_samples = activity.loud_nonspeech_samples
            if not row_spans:
                has_crosstalk = bool(activity.other_channel_intervals)
                reason = _CROSSTALK_MESSAGE if has_crosstalk else NO_SPEECH_MESSAGE
                drop_reasons.setdefault(recording, []).append(reason)
            elif (
                nonspeech_samples >= _MIN_REPORTED_NONSPEECH_SAMPLES
                and spans_text == spans.WHOLE_RECORDING_SPANS
            ):
                nonspeech_seconds[Path(str(recording)).name] = nonspeech_samples / SAMPLE_RATE
        parent_indices += [index] * len(row_spans)
        all_spans += row_spans
    speech_rows = rows.iloc[parent_indices].assign(
        spans=pd.array(all_spans, "str"), end_tolerance=0
    )
    trimmed = _report_dropped_rows(speech_rows, drop_reasons, notes)
    _warn_loud_nonspeech(nonspeech_seconds, notes)
    return trimmed


def compute_timing_features(
    listing_rows: pd.DataFrame,
    segment_rows: pd.DataFrame,
    other_speaker_turns: OtherSpeakerTurns,
    detector: SpeechDetector,
) -> list[str]:
    """Return the catalog's `timing` cell for each of `segment_rows`, cut from `listing_rows`.

    It is empty for a whole recording, whose timing the encoder measures itself.
    """
    is_partial = (segment_rows["spans"] != spans.WHOLE_RECORDING_SPANS).to_numpy()
    activities = detector.detect_speech(segment_rows[is_partial])
    speaker_column = ROLE_COLUMN if ROLE_COLUMN in listing_rows else "speaker"
    group_columns = [*_CHANNEL_KEY_COLUMNS, "name", speaker_column]
    turns_by_group = listing_rows.groupby(group_columns)["spans"].agg(" ".join)
    timings = np.full(len(segment_rows), "", object)
    for group, indices in segment_rows.groupby(group_columns).indices.items():
        path, member, channel, name, speaker = group
        activity = activities.get((path, member, channel))
        if activity is None:
            continue
        sample_count = detector.get_sample_count(Recording(path, member), activity)
        turns = _parse_closed_spans(turns_by_group[group], sample_count)
        if activity.other_channel_intervals and turns == [(0, sample_count)]:
            turns = activity.intervals  # each speaker has a microphone, which gives the turns
        other_turns = other_speaker_turns.get((name, speaker)) or activity.other_channel_intervals
        timeline = SpeakerTimeline(activity.intervals, turns, other_turns)
        for index in indices[is_partial[indices]]:
            intervals = _parse_closed_spans(segment_rows["spans"].iloc[index], sample_count)
            values = timeline.measure_timing(intervals)
            timings[index] = " ".join(f"{value:.6g}" for value in values)
    return timings.tolist()


def _parse_activity(cache_entry: list[Any]) -> SpeechActivity:
    """Parse a SpeechActivity that `json.dumps` wrote as a list of its fields."""
    intervals, nonspeech_samples, other_intervals = cache_entry
    return SpeechActivity(
        [(start, end) for start, end in intervals],
        nonspeech_samples,
        [(start, end) for start, end in other_intervals],
    )


def _parse_closed_spans(spans_text: str, sample_count: int) -> list[Interval]:
    return [(start, end or sample_count) for start, end in spans.parse_spans(spans_text)]


def _report_dropped_rows(
    speech_rows: pd.DataFrame, drop_reasons: Mapping[Recording, list[str]], notes: MessageLog
) -> TrimmedListing:
    """List the recordings that lost every row as skipped, and warn about the other lost rows."""
    no_speech_paths = {recording.path for recording in drop_reasons} - set(speech_rows["path"])
    skipped = []
    dropped_count = 0
    for recording, reasons in drop_reasons.items():
        if recording.path in no_speech_paths:
            skipped.append(SkippedInput(str(recording), reasons[0]))
        else:
            dropped_count += len(reasons)
    if dropped_count:
        notes.warn(
            f"Left out {format_count(dropped_count, 'segment')} in which no speech was found."
        )
    return TrimmedListing(speech_rows, skipped, frozenset(no_speech_paths))


def _warn_loud_nonspeech(seconds_by_filename: Mapping[str, float], notes: MessageLog) -> None:
    if seconds_by_filename:
        notes.warn(
            f"Left out {format_duration(sum(seconds_by_filename.values()))} of loud sound that "
            f"does not seem to be speech, in {format_values(seconds_by_filename)}. If it is a "
            f"task, extract those files without {format_option('speech', True)}."
        )
