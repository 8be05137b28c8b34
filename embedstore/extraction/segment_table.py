"""From a listing to the segment table: cut windows, compute keys and name the entries."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.fingerprints import Fingerprint
from embedstore.audio.recordings import Recording
from embedstore.audio.segment_loading import SegmentLocation
from embedstore.corpora.listing import CUT_COLUMN, SkippedInput
from embedstore.corpora.schema import LISTING_SCHEMA, SegmentColumn
from embedstore.errors import AudioError, UsageError
from embedstore.extraction import span_bounds
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.segmentation.windows import iter_windows

MAX_SEGMENT_COUNT = 20_000_000
_MAX_EXAMPLE_COUNT = 3  # segments that one message names
_UNPROBED_FINGERPRINT = Fingerprint("", "", 0)

FingerprintsByRecording = Mapping[Recording, Fingerprint | AudioError]

# Cutting windows changes the rows, but not the columns: every `window` becomes 0.
WINDOWED_SCHEMA = LISTING_SCHEMA.extend("windowed")
_CUTTING_COLUMNS = ("window", "hop", "end_tolerance", "transcript")
SEGMENT_SCHEMA = WINDOWED_SCHEMA.extend(
    "segment",
    SegmentColumn("digest", "str", "The hash of the recording's content."),
    SegmentColumn("key", "str", "The hash of digest, spans and channel, which addresses vectors."),
    SegmentColumn("entry", "str", "The segment's unique name within its source."),
    SegmentColumn("copy", "int64", "The number of earlier rows with this recording and key."),
    SegmentColumn("timing", "str", "Space-separated timing features, or empty if not measured."),
    SegmentColumn("text", "str", "The segment's words, if they were requested. Never stored."),
    SegmentColumn("text_key", "str", "The hash of a non-empty text, which addresses its vectors."),
    SegmentColumn("position", "int64", "The row's order within the whole source."),
    without=_CUTTING_COLUMNS,
)


@dataclass(frozen=True)
class WindowedListing:
    """The rows of a listing whose recordings are readable, with each window as its own row."""

    rows: pd.DataFrame  # a window has the index of the listing row that it was cut from
    fingerprints: np.ndarray  # the Fingerprint of each row's recording
    expected_sample_counts: np.ndarray  # estimated from the headers, before decoding
    skipped: list[SkippedInput]  # the unreadable recordings

    def __post_init__(self) -> None:
        WINDOWED_SCHEMA.validate_table(self.rows)


@dataclass(frozen=True)
class SegmentTable:
    """A source's final segments. The arrays are aligned with `rows`."""

    rows: pd.DataFrame
    listing_indices: np.ndarray  # the index of the listing row that each segment was cut from
    fingerprints: np.ndarray
    expected_sample_counts: np.ndarray

    def __post_init__(self) -> None:
        SEGMENT_SCHEMA.validate_table(self.rows)

    def select_rows(self, mask: np.ndarray) -> Self:
        return type(self)(
            self.rows[mask].reset_index(drop=True),
            self.listing_indices[mask],
            self.fingerprints[mask],
            self.expected_sample_counts[mask],
        )

    def get_segment_locations(self, mask: np.ndarray) -> list[SegmentLocation]:
        """Return the location of the first segment with each key, among those in `mask`."""
        rows = self.rows[mask].drop_duplicates("key")
        columns = (rows[name].tolist() for name in ("key", "spans", "channel", "path", "member"))
        records = zip(
            rows.index.tolist(),
            *columns,
            self.fingerprints[rows.index],
            self.expected_sample_counts[rows.index].tolist(),
            strict=True,
        )
        return [
            SegmentLocation(
                index,
                key,
                spans_text,
                channel,
                Recording(path, member),
                fingerprint.digest,
                fingerprint.stat_signature,
                sample_count,
            )
            for index, key, spans_text, channel, path, member, fingerprint, sample_count in records
        ]


class Shard(NamedTuple):
    """One of `shard_count` contiguous parts of a source, numbered from 0."""

    shard_index: int
    shard_count: int


def needs_recording_length(rows: pd.DataFrame) -> pd.Series:
    """Return whether each listing row's spans or windows depend on its recording's length."""
    is_open_ended = rows["spans"].str.endswith(":")
    return is_open_ended | ((rows["end_tolerance"] > 0) & (rows["window"] > 0))


def apply_windows(rows: pd.DataFrame, fingerprints: FingerprintsByRecording) -> WindowedListing:
    """Drop the listing rows of unreadable recordings, clamp the spans, and cut the windows."""
    skipped = [
        SkippedInput(str(recording), str(error))
        for recording, error in fingerprints.items()
        if isinstance(error, AudioError)
    ]
    row_fingerprints = _look_up_fingerprints(rows, fingerprints)
    is_readable = np.array([isinstance(item, Fingerprint) for item in row_fingerprints], bool)
    rows = rows[is_readable]
    row_fingerprints = row_fingerprints[is_readable]
    lengths = np.array([fingerprint.sample_count for fingerprint in row_fingerprints], np.int64)
    if rows["end_tolerance"].any():
        rows = rows.assign(spans=span_bounds.clamp_spans(rows, lengths))
    if rows["window"].any():
        rows, parent_indices = _cut_windows(rows, lengths)
        row_fingerprints = row_fingerprints[parent_indices]
        lengths = lengths[parent_indices]
    sample_counts = _estimate_sample_counts(rows["spans"], lengths)
    return WindowedListing(rows, row_fingerprints, sample_counts, skipped)


def build_segment_table(
    windowed: WindowedListing,
    *,
    positions: np.ndarray | None = None,
    timings: str | list[str] = "",
    texts: list[str] | None = None,
) -> SegmentTable:
    """Compute the key and entry of each row. `positions` defaults to the order of the rows."""
    rows = windowed.rows.drop(columns=list(_CUTTING_COLUMNS)).reset_index(drop=True)
    digests = [fingerprint.digest for fingerprint in windowed.fingerprints]
    key_parts = zip(digests, rows["spans"].tolist(), rows["channel"].tolist(), strict=True)
    keys = pd.array([spans.compute_segment_key(*parts) for parts in key_parts], "str")
    entries = _format_entries(rows)
    repeat_indices = entries.groupby(entries, sort=False).cumcount()
    rows = rows.assign(
        digest=pd.array(digests, "str"),
        key=keys,
        entry=entries.mask(repeat_indices > 0, entries + "~" + (repeat_indices + 1).astype("str")),
        copy=rows.assign(key=keys).groupby(["path", "member", "key"], sort=False).cumcount(),
        timing=pd.Series(timings, rows.index, "str"),
        text=pd.Series(texts or "", rows.index, "str"),
        text_key=pd.Series(list(map(_compute_text_key, texts)) if texts else "", rows.index, "str"),
        position=np.arange(len(rows)) if positions is None else positions,
    )
    return SegmentTable(
        rows, windowed.rows.index.to_numpy(), windowed.fingerprints, windowed.expected_sample_counts
    )


def warn_repeated_segments(segments: SegmentTable, notes: MessageLog) -> None:
    repeated_rows = segments.rows[segments.rows["copy"] > 0]
    if len(repeated_rows):
        examples = _format_entries(repeated_rows).unique()[:_MAX_EXAMPLE_COUNT]
        notes.warn(
            f"The source repeats {format_count(len(repeated_rows), 'segment')}, such as "
            f"{format_values(examples)}. All are kept, each with its own labels."
        )


def compute_shard_mask(sample_counts: np.ndarray, shard: Shard | None) -> np.ndarray:
    """Select the rows of `shard`, balanced by duration.

    A shard is a contiguous range of rows, so that few recordings are decoded by two shards.
    """
    shard_index, shard_count = shard or Shard(0, 1)
    weights = sample_counts + 1
    midpoints = np.cumsum(weights) - weights / 2
    return midpoints * shard_count // weights.sum() == shard_index


def format_time_suffix(spans_text: str) -> str:
    """Format spans as `#START-END` in seconds, or as "" for a whole recording."""
    if spans_text == spans.WHOLE_RECORDING_SPANS:
        return ""
    start = spans_text.partition(":")[0]
    end = spans_text.rpartition(":")[2]
    return f"#{_format_seconds(start)}-{_format_seconds(end) if end else ''}"


def summarize_failures(
    rows: pd.DataFrame, reasons: pd.Series, stale_indices: Collection[int] = ()
) -> list[SkippedInput]:
    """Return one entry for each recording and reason. `reasons` is null for a row that succeeded.

    `stale_indices` are the rows for which the store keeps an earlier version of the audio.
    """
    failed_rows = rows[reasons.notna()]
    if failed_rows.empty:
        return []
    skipped = []
    groups = failed_rows.groupby(["path", "member", reasons.dropna()], sort=False)
    for (path, member, reason), group in groups:
        message = reason + _format_failure_times(group["spans"])
        if any(index in stale_indices for index in group.index):
            message += "; the store keeps the file's earlier version"
        skipped.append(SkippedInput(str(Recording(path, member)), message))
    return skipped


def _compute_text_key(text: str) -> str:
    return text and hashlib.sha256(f"text|{text}".encode()).hexdigest()[:32]


def _look_up_fingerprints(rows: pd.DataFrame, fingerprints: FingerprintsByRecording) -> np.ndarray:
    # A plain tuple hashes like a Recording, and is faster to build.
    recordings = zip(rows["path"].tolist(), rows["member"].tolist(), strict=True)
    matches = (
        fingerprints.get(recording, _UNPROBED_FINGERPRINT)  # type: ignore[call-overload]
        for recording in recordings
    )
    return np.fromiter(matches, object, len(rows))


def _cut_windows(rows: pd.DataFrame, lengths: np.ndarray) -> tuple[pd.DataFrame, list[int]]:
    """Return a row for each window, and the position in `rows` of each one's parent."""
    _validate_window_count(rows, lengths)
    keeps_whole = CUT_COLUMN in rows
    parent_indices: list[int] = []
    all_spans: list[str] = []
    cut_kinds: list[str] = []
    columns = (rows[name].tolist() for name in ("spans", "window", "hop"))
    records = zip(lengths.tolist(), *columns, strict=True)
    for index, (length, spans_text, window, hop) in enumerate(records):
        row_spans = [spans_text]
        if window:
            windows = iter_windows(spans.parse_spans(spans_text), length, window, hop)
            row_spans = list(map(spans.format_spans, windows))
        is_cut = row_spans != [spans_text]
        cut_kinds += ["window" if is_cut else "none"] * len(row_spans)
        if keeps_whole and is_cut:
            row_spans.append(spans_text)
            cut_kinds.append("whole")
        parent_indices += [index] * len(row_spans)
        all_spans += row_spans
    window_rows = rows.iloc[parent_indices].assign(spans=pd.array(all_spans, "str"), window=0)
    if keeps_whole:
        window_rows[CUT_COLUMN] = pd.array(cut_kinds, "str")
    return window_rows, parent_indices


def _validate_window_count(rows: pd.DataFrame, lengths: np.ndarray) -> None:
    has_window = (rows["window"] > 0).to_numpy()
    sample_counts = _estimate_sample_counts(rows["spans"][has_window], lengths[has_window])
    if (sample_counts // rows["hop"][has_window]).sum() > MAX_SEGMENT_COUNT:
        raise UsageError(
            f"These windows make over {MAX_SEGMENT_COUNT:,} segments. "
            f"Use a longer {format_option('hop')}."
        )


def _estimate_sample_counts(row_spans: pd.Series, lengths: np.ndarray) -> np.ndarray:
    """Count the samples in each row's spans. A recording length of 0 means that it is unknown."""

    def count_samples(spans_text: str, length: int) -> int:
        if spans_text == spans.WHOLE_RECORDING_SPANS:
            return length
        # A span beyond a known length is skipped later, and must not inflate the estimate.
        return sum(
            max(min(end or length, length or end or 0) - start, 0)
            for start, end in spans.parse_spans(spans_text)
        )

    return np.array(list(map(count_samples, row_spans.tolist(), lengths.tolist())), np.int64)


def _format_entries(rows: pd.DataFrame) -> pd.Series:
    """Format each row as `NAME[#START-END][@CHANNEL]`, which repeats for a repeated segment."""
    codes, distinct_spans = rows["spans"].factorize()
    suffixes = pd.array(list(map(format_time_suffix, distinct_spans)), "str")
    entries = rows["name"] + suffixes.take(codes)
    return entries.mask(rows["channel"] >= 0, entries + "@" + rows["channel"].astype("str"))


def _format_seconds(sample_offset: str) -> str:
    return f"{round(int(sample_offset) / SAMPLE_RATE, 4):.10g}"


def _format_failure_times(row_spans: pd.Series) -> str:
    partial_spans = row_spans[row_spans != spans.WHOLE_RECORDING_SPANS].tolist()
    if not partial_spans:
        return ""
    examples = partial_spans[:_MAX_EXAMPLE_COUNT]
    times = ", ".join(format_time_suffix(text).removeprefix("#") for text in examples)
    remaining_count = len(partial_spans) - len(examples)
    remainder = f" and {remaining_count} more segments" if remaining_count else ""
    return f" [at {times} s{remainder}]"
