"""Spans that end after their recording: clamp a small overrun, and diagnose a wrong time unit."""

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.fingerprints import probe_recording
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import (
    END_TOLERANCE_SAMPLES,
    WHOLE_RECORDING_SPANS,
    format_spans,
    parse_spans,
)
from embedstore.errors import AudioError, SourceError
from embedstore.option_names import format_option

_MAX_SAMPLED_ROWS = 24


def clamp_spans(rows: pd.DataFrame, lengths: np.ndarray) -> pd.Series:
    """Return the spans, with an open end where one overruns `lengths` within its tolerance."""
    ends = pd.to_numeric(rows["spans"].str.replace(r".*:", "", regex=True), errors="coerce")
    overruns = ends - lengths
    is_tolerated = (overruns > END_TOLERANCE_SAMPLES) & (overruns <= rows["end_tolerance"])
    clamp_mask = ((lengths > 0) & is_tolerated).to_numpy()
    row_spans = rows["spans"].copy()
    row_spans[clamp_mask] = list(map(_open_end, row_spans[clamp_mask], lengths[clamp_mask]))
    return row_spans


def validate_time_unit(rows: pd.DataFrame, track: int | None, table_name: str) -> None:
    """Raise SourceError if most times overrun their recording as seconds, but fit otherwise."""
    starts, ends, durations, sample_rates = _sample_span_times(rows, track).T
    if not len(ends) or np.mean(ends > durations + END_TOLERANCE_SAMPLES / SAMPLE_RATE) < 0.5:
        return

    def fits_recordings(units_per_second: float | np.ndarray) -> bool:
        end_seconds = ends / units_per_second
        return np.mean(end_seconds <= durations + 0.5) > 0.8 and np.median(end_seconds) >= 0.1

    hints = []
    if np.mean(np.abs(ends - starts - durations) < 0.1 + 0.02 * durations) > 0.5:
        hints.append(
            "The files are as long as the segments, so they seem to be cut already, and the times "
            f"to be those of the uncut recording. If so, pass {format_option('times', 'labels')}."
        )
    elif np.all(ends % 1 == 0) or np.median(ends / durations) > 100:
        if fits_recordings(1000):
            hints.append(f"If they are milliseconds, pass {format_option('times', 'ms')}.")
        if fits_recordings(np.maximum(sample_rates, 1)):
            hints.append(f"If they are samples, pass {format_option('times', 'samples')}.")
    if hints:
        worst_index = int(np.argmax(ends - durations))
        raise SourceError(
            f"Read as seconds, most times in {table_name} lie past the end of their recording, "
            f"such as {ends[worst_index]:,.10g} in a file of {durations[worst_index]:.1f} s. "
            f"{' '.join(hints)} To read them as seconds and skip those rows, pass "
            f"{format_option('times', 'seconds')}."
        )


def _open_end(spans_text: str, length: int) -> str:
    """Drop the spans that start after `length`, unless all do, and open the ends that exceed it."""
    all_spans = parse_spans(spans_text)
    kept_spans = [(start, end) for start, end in all_spans if start < length] or all_spans
    return format_spans(
        (start, end if end and end <= length else None) for start, end in kept_spans
    )


def _sample_span_times(rows: pd.DataFrame, track: int | None) -> np.ndarray:
    """Return shape (spans, 4): start, end and recording duration in seconds, and sample rate."""
    rows = rows[rows["spans"] != WHOLE_RECORDING_SPANS]
    rows = rows.iloc[:: 1 + len(rows) // _MAX_SAMPLED_ROWS]
    info_by_path = {path: probe_recording(Recording(path), track) for path in rows["path"].unique()}
    times = []
    for path, spans_text in zip(rows["path"], rows["spans"], strict=True):
        info = info_by_path[path]
        if isinstance(info, AudioError) or not info.sample_count:
            continue
        duration = info.sample_count / SAMPLE_RATE
        times += [
            (start / SAMPLE_RATE, (end or start) / SAMPLE_RATE, duration, info.sample_rate)
            for start, end in parse_spans(spans_text)
        ]
    return np.array(times).reshape(-1, 4)
