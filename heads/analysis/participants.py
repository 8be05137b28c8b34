"""Describe a study's participants, the amount of their audio, and the data that was excluded."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.conditions import DURATION_COLUMN
from embedstore.audio.intervals import merge_intervals, sum_lengths
from embedstore.demographics import get_demographic_variable
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.results.analyses import (
    AudioAmounts,
    ColumnSummary,
    ExclusionCounts,
    ExclusionReason,
    ExclusionStep,
    ParticipantGroup,
)
from embedstore.heads.results.scores import ClassLabel
from embedstore.store.reader import Store

_MAX_CATEGORY_COUNT = 12
_CATEGORY_CODES = (0, 1, 2)  # a numeric column with no other value is categorical
_MIN_SPEAKERS_PER_MEAN = 3  # a mean of fewer would disclose individual values


def summarize_participants(
    store: Store,
    dataset: LabeledDataset,
    used_mask: np.ndarray,
    conditions: pd.DataFrame,
    extra_columns: Sequence[str],
) -> list[ParticipantGroup]:
    """Describe the dataset's rows in `used_mask`: all of them, then those of each class."""
    segments = dataset.segments
    columns = _select_described_columns(store, dataset, extra_columns)
    audio = store.get_audio_extents().iloc[dataset.store_indices].reset_index(drop=True)
    audio = audio.assign(
        segment_seconds=segments["duration"], recording_seconds=conditions[DURATION_COLUMN]
    )
    audio["recording_seconds"] = audio["recording_seconds"].mask(audio["is_piped"])

    def summarize_group(class_label: ClassLabel | None, mask: np.ndarray) -> ParticipantGroup:
        return {
            "class": class_label,
            "speakers": dataset.count_speakers(mask),
            "segments": int(mask.sum()),
            "units": len(np.unique(dataset.units.indices[mask])),
            **_measure_audio(audio[mask]),
            "columns": {
                name: _summarize_column(segments[name], segments["speaker"], mask)
                for name in columns
            },
        }

    groups = [summarize_group(None, used_mask)]
    for class_index, class_label in enumerate(dataset.target.classes):
        groups.append(summarize_group(class_label, used_mask & (dataset.y == class_index)))
    return groups


def summarize_exclusions(
    store: Store, dataset: LabeledDataset, used_mask: np.ndarray
) -> list[ExclusionStep]:
    """Count the store's segments that each step excludes. `used_mask` covers the dataset's rows."""
    speakers = store.segments["speaker"]
    labels = dataset.target_column.values
    is_used = np.zeros(len(speakers), bool)
    is_used[dataset.store_indices[used_mask]] = True
    pass_masks: dict[ExclusionReason, np.ndarray] = {
        "filter": dataset.filter_mask,
        "label": labels.notna().to_numpy(),
        "task": ~np.isin(np.arange(len(speakers)), dataset.incomplete_indices),
        "split": is_used,
    }
    is_remaining = np.ones(len(speakers), bool)
    steps: list[ExclusionStep] = []
    for reason, passes in pass_masks.items():
        is_excluded = is_remaining & ~passes
        if not is_excluded.any():
            continue
        is_remaining &= passes
        # Null for the segments of a speaker who has any left.
        excluded_speakers = speakers.mask(speakers.isin(speakers[is_remaining].unique()))
        by_class = [
            _count_exclusions(excluded_speakers, is_excluded & (labels == label).fillna(False))
            for label in dataset.target.classes
        ]
        counts = _count_exclusions(excluded_speakers, is_excluded)
        steps.append({"reason": reason, **counts, "by_class": by_class})
    return steps


def _count_exclusions(
    excluded_speakers: pd.Series, mask: np.ndarray | pd.Series
) -> ExclusionCounts:
    return {"segments": int(mask.sum()), "speakers": excluded_speakers[mask].nunique()}


def _select_described_columns(
    store: Store, dataset: LabeledDataset, extra_columns: Sequence[str]
) -> list[str]:
    """Return the columns that have a short summary which no missing-value code distorts."""
    demographic_columns = sorted(filter(get_demographic_variable, store.segments.columns))
    candidates = (*demographic_columns, *extra_columns, *dataset.target_column.source_columns)
    columns = []
    for name in dict.fromkeys(candidates):
        is_class_column = bool(dataset.target.classes) and name == dataset.target.name
        if is_class_column or name not in store.segments or store.suspected_codes.get_codes(name):
            continue
        column = dataset.segments[name]
        if pd.api.types.is_numeric_dtype(column) or column.nunique() <= _MAX_CATEGORY_COUNT:
            columns.append(name)
    return columns


def _summarize_column(column: pd.Series, speakers: pd.Series, mask: np.ndarray) -> ColumnSummary:
    """Summarise the rows in `mask`. A speaker counts once in a mean, or once in each category."""
    is_numeric = pd.api.types.is_numeric_dtype(column)
    if is_numeric and not column.dropna().isin(_CATEGORY_CODES).all():
        means = column[mask].astype(float).groupby(speakers[mask]).mean().dropna()
        if len(means) < _MIN_SPEAKERS_PER_MEAN:
            return {}
        return {"mean": means.mean(), "deviation": means.std()}
    speaker_counts = speakers[mask].groupby(column[mask], observed=True).nunique()
    return {"counts": {str(value): int(count) for value, count in speaker_counts.items()}}


def _measure_audio(audio: pd.DataFrame) -> AudioAmounts:
    """Total the audio of the segments in `audio`, counting overlapping windows once."""
    track_columns = ["speaker", "recording", "channel"]
    track_seconds = audio.groupby(track_columns)["segment_seconds"].sum()
    has_several_segments = audio.duplicated(track_columns, keep=False)
    track_spans = audio[has_several_segments].groupby(track_columns)["spans"].agg(" ".join)
    for track, spans_text in track_spans.items():
        intervals = spans.parse_spans(spans_text)
        closed_intervals = [(start, end) for start, end in intervals if end is not None]
        if len(closed_intervals) == len(intervals):
            track_seconds[track] = sum_lengths(merge_intervals(closed_intervals)) / SAMPLE_RATE
    whole_recordings = audio[audio["spans"] == spans.WHOLE_RECORDING_SPANS]
    track_seconds.update(whole_recordings.groupby(track_columns)["segment_seconds"].max())

    recording_seconds = audio.groupby(["recording", "channel"])["recording_seconds"].max()
    kept_fraction = None
    if not recording_seconds.hasnans:
        kept_fraction = min(float(track_seconds.sum() / recording_seconds.sum()), 1.0)
    return {
        "minutes": float(track_seconds.sum() / 60),
        "median_minutes": float(track_seconds.groupby("speaker").sum().median() / 60),
        "kept_share": kept_fraction,
    }
