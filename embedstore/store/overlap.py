"""Find segments that contain the same audio, regardless of their ids and segmentation."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.spans import (
    MIX_CHANNEL,
    RETIMED_DIGEST_SUFFIX,
    WHOLE_RECORDING_SPANS,
    parse_spans,
)
from embedstore.store.tombstones import compute_tombstone_hash

LIVE_SOURCE_PREFIX = "live-"  # of the id of a source of uploads or stream windows
STREAM_NAME_PREFIX = "stream-"  # of a stream window's `name`; the stream's hash follows

# Adjacent turns with rounded times overlap by less than one frame.
_OVERLAP_TOLERANCE_SAMPLES = 400
_MIN_INTERVIEWER_PARTNERS = 3
UNBOUNDED_END = np.iinfo(np.int64).max // 2

# Maps the tombstone hash of a recording to its intervals, each [channel, start, end].
IntervalIndex = Mapping[str, list[list[int]]]


class AudioInterval(NamedTuple):
    recording: str
    channel: int
    start: int  # in samples
    end: int
    group_index: int


def compute_audio_extents(rows: pd.DataFrame, segments: pd.DataFrame) -> pd.DataFrame:
    """Locate the audio of `segments`, whose catalog rows are `rows`.

    The columns are `recording` (a content hash), `listing` (one file of one source), `channel`,
    `spans` (in samples), `speaker` and `is_piped`. The catalog has each window of a stream as a
    separate recording, whereas here it is a span of its stream.
    """
    recordings = rows["digest"].str.removesuffix(RETIMED_DIGEST_SUFFIX)
    listings = segments["source"] + "/" + segments["path"]
    spans = rows["spans"]
    speakers = segments["speaker"].fillna("")
    is_piped = rows["source"].str.startswith(LIVE_SOURCE_PREFIX) & (spans == WHOLE_RECORDING_SPANS)
    if is_piped.any():
        has_stream_hash = is_piped & rows["name"].str.startswith(STREAM_NAME_PREFIX)
        # Windows that were stored without their stream's hash are grouped by speaker.
        is_piped &= has_stream_hash | rows["name"].str.contains("#", regex=False)
        streams = rows["name"].where(has_stream_hash, rows["source"] + "/" + speakers)
        starts = _format_sample_offsets(segments["start"])
        ends = _format_sample_offsets(segments["end"])
        recordings = recordings.mask(is_piped, streams)
        spans = spans.mask(is_piped, starts + ":" + ends)
        listings = listings.mask(is_piped, segments["source"] + "/" + streams + "/" + speakers)
    return pd.DataFrame(
        {
            "recording": recordings,
            "listing": listings,
            "channel": segments["channel"].fillna(MIX_CHANNEL).astype("int64"),
            "spans": spans,
            "speaker": speakers,
            "is_piped": is_piped,
        }
    )


def expand_single_speaker_extents(extents: pd.DataFrame) -> pd.DataFrame:
    """Extend each segment to its whole file, if its source lists only one speaker in that file.

    Interviews are excepted, because another source may list the other speaker's turns.
    """
    is_file = ~extents["is_piped"]
    partial_extents = extents[is_file & (extents["spans"] != WHOLE_RECORDING_SPANS)]
    if partial_extents.empty:
        return extents
    has_one_speaker = extents.groupby(["listing", "channel"])["speaker"].transform("nunique") == 1
    is_interview = extents["recording"].isin(_find_interview_recordings(partial_extents))
    expand_mask = has_one_speaker & is_file & ~is_interview
    return extents.assign(spans=extents["spans"].mask(expand_mask, WHOLE_RECORDING_SPANS))


def find_overlapping_pairs(extents: pd.DataFrame, group_indices: np.ndarray) -> np.ndarray:
    """Return (pairs, 2): groups that share audio. `group_indices` has each extent's group.

    Not every overlapping pair is listed, but the pairs connect all groups that overlap.
    """
    groups_by_recording = pd.Series(group_indices).groupby(extents["recording"].to_numpy())
    shared_mask = (groups_by_recording.transform("nunique") > 1).to_numpy()
    intervals = sorted(
        _iter_intervals(extents[shared_mask], group_indices[shared_mask]),
        key=lambda interval: (interval.recording, interval.start),
    )
    pairs = set()
    recording = None
    last_ending: dict[int, AudioInterval] = {}  # of the current recording, by channel
    for interval in intervals:
        if interval.recording != recording:
            recording = interval.recording
            last_ending = {}
        for earlier in last_ending.values():
            if earlier.group_index != interval.group_index and _has_overlap(interval, earlier):
                pairs.add((earlier.group_index, interval.group_index))
        if interval.channel not in last_ending or interval.end > last_ending[interval.channel].end:
            last_ending[interval.channel] = interval
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def build_interval_index(
    extents: pd.DataFrame, existing_index: IntervalIndex
) -> dict[str, list[list[int]]]:
    """Return the union of `extents` and `existing_index`. Recordings appear only as hashes."""
    intervals_by_hash = {
        recording_hash: set(map(tuple, intervals))
        for recording_hash, intervals in existing_index.items()
    }
    distinct_extents = extents.drop_duplicates(["recording", "channel", "spans"])
    for interval in _iter_intervals(distinct_extents, np.zeros(len(distinct_extents), int)):
        intervals = intervals_by_hash.setdefault(compute_tombstone_hash(interval.recording), set())
        intervals.add((interval.channel, interval.start, interval.end))
    return {
        recording_hash: _merge_intervals(sorted(intervals))
        for recording_hash, intervals in sorted(intervals_by_hash.items())
    }


def count_overlapping_samples(extents: pd.DataFrame, index: IntervalIndex) -> np.ndarray:
    """Return how many samples of each extent are in `index`, ignoring overlaps within tolerance."""
    indexed_intervals = {}  # (3, intervals), by recording
    for recording in extents["recording"].drop_duplicates().tolist():
        recording_hash = compute_tombstone_hash(recording)
        if recording_hash in index:
            indexed_intervals[recording] = np.array(index[recording_hash]).T
    positions = np.flatnonzero(extents["recording"].isin(list(indexed_intervals)))
    sample_counts = np.zeros(len(extents))
    for interval in _iter_intervals(extents.iloc[positions], positions):
        channels, starts, ends = indexed_intervals[interval.recording]
        overlaps = np.minimum(ends, interval.end) - np.maximum(starts, interval.start)
        shares_channel = (
            (channels == interval.channel)
            | (channels == MIX_CHANNEL)
            | (interval.channel == MIX_CHANNEL)
        )
        overlap_mask = shares_channel & (overlaps > _OVERLAP_TOLERANCE_SAMPLES)
        sample_counts[interval.group_index] += overlaps[overlap_mask].sum(dtype=float)
    return sample_counts


def _format_sample_offsets(seconds: pd.Series) -> pd.Series:
    return (seconds * SAMPLE_RATE).round().astype("int64").astype("str")


def _find_interview_recordings(extents: pd.DataFrame) -> pd.Series:
    """Return the two-speaker recordings of interviewers: speakers with several such partners."""
    participants = extents.loc[extents["speaker"] != "", ["recording", "speaker"]].drop_duplicates()
    participants = participants[participants.groupby("recording")["speaker"].transform("size") == 2]
    pairs = participants.merge(participants, on="recording")  # includes each speaker with themself
    partner_counts = pairs.groupby("speaker_x")["speaker_y"].nunique() - 1
    interviewers = partner_counts.index[partner_counts >= _MIN_INTERVIEWER_PARTNERS]
    return participants["recording"][participants["speaker"].isin(interviewers)]


def _iter_intervals(extents: pd.DataFrame, group_indices: np.ndarray) -> Iterator[AudioInterval]:
    columns = [extents[name].tolist() for name in ("recording", "channel", "spans")]
    for recording, channel, spans, group_index in zip(
        *columns, group_indices.tolist(), strict=True
    ):
        for start, end in parse_spans(spans):
            yield AudioInterval(
                recording, channel, start, UNBOUNDED_END if end is None else end, group_index
            )


def _has_overlap(first: AudioInterval, second: AudioInterval) -> bool:
    if first.channel != second.channel and MIX_CHANNEL not in (first.channel, second.channel):
        return False
    return min(first.end, second.end) - max(first.start, second.start) > _OVERLAP_TOLERANCE_SAMPLES


def _merge_intervals(sorted_intervals: list[tuple[int, ...]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for channel, start, end in sorted_intervals:
        if merged and merged[-1][0] == channel and start <= merged[-1][2]:
            merged[-1][2] = max(end, merged[-1][2])
        else:
            merged.append([channel, start, end])
    return merged
