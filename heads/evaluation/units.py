"""Evaluation units: whether a segment, a speaker or a speaker's visit gets one prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import pandas as pd

from embedstore.columns import is_visit_column
from embedstore.errors import UsageError
from embedstore.heads.results.scores import EvaluationLevel
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command, format_option
from embedstore.store.segments import get_label_names, resolve_column_name

SEGMENT_LEVEL: Final = "segment"
SPEAKER_LEVEL: Final = "speaker"
UNIT_LEVEL: Final = "unit"


@dataclass(frozen=True)
class EvaluationUnits:
    """The units at which the headline is scored."""

    level: EvaluationLevel
    indices: np.ndarray  # each row's unit, from 0
    columns: Sequence[str] = ()  # at UNIT_LEVEL, a unit is one speaker's value of these

    @property
    def name(self) -> str:
        return " and ".join(self.columns) or self.level

    def select_one_row_per_unit(self, rows: np.ndarray) -> np.ndarray:
        """Return the first of each unit's `rows`, in the order of the units."""
        return rows[np.unique(self.indices[rows], return_index=True)[1]]


def is_constant_within_groups(values: np.ndarray, group_indices: np.ndarray) -> bool:
    return not _find_varying_rows(values, group_indices).any()


def resolve_evaluation_units(
    segments: pd.DataFrame,
    target_name: str,
    speaker_indices: np.ndarray,
    unit_names: Sequence[str],
    notes: MessageLog,
) -> EvaluationUnits:
    """Return the units that the `unit` option names, or infer them if `unit_names` is empty.

    Raises UsageError if a unit has several labels, or if the unit is ambiguous.
    """
    label_codes = segments[target_name].factorize()[0]
    if not unit_names:
        return _infer_units(segments, target_name, label_codes, speaker_indices, notes)
    if SEGMENT_LEVEL in map(str.lower, unit_names):
        if len(unit_names) > 1:
            raise UsageError(
                f"{format_option('unit')} is segment, speaker, or columns such as visit."
            )
        return EvaluationUnits(SEGMENT_LEVEL, np.arange(len(segments)))

    columns = _resolve_unit_columns(segments, target_name, unit_names)
    unit_indices = _compute_unit_indices(segments, columns)
    units = EvaluationUnits(UNIT_LEVEL if columns else SPEAKER_LEVEL, unit_indices, columns)
    is_varying = _find_varying_rows(label_codes, unit_indices)
    if is_varying.any():
        conflicting_segments = segments[unit_indices == unit_indices[is_varying.argmax()]]
        raise UsageError(
            f"{format_option('unit')} needs one {target_name} for each {units.name}, and "
            f"{_describe_label_conflict(conflicting_segments, target_name)}. Correct that with "
            f"{format_command('label')}, add a column to {format_option('unit')}, or pass "
            f"{format_option('unit', 'segment')}."
        )
    return units


def _resolve_unit_columns(
    segments: pd.DataFrame, target_name: str, unit_names: Sequence[str]
) -> list[str]:
    column_names = [name for name in unit_names if name.lower() != SPEAKER_LEVEL]
    columns = list(dict.fromkeys(resolve_column_name(segments, name) for name in column_names))
    if target_name in columns:
        raise UsageError(
            f"The target cannot be part of {format_option('unit')}, since that would leak it."
        )
    for column in columns:
        if null_count := int(segments[column].isna().sum()):
            raise UsageError(
                f"{column} is missing in {format_count(null_count, 'segment')}, so they belong to "
                f"no unit. Add it with {format_command('label')}, or pass "
                f"{format_option('where', f'{column} is not missing')}."
            )
    return columns


def _infer_units(
    segments: pd.DataFrame,
    target_name: str,
    label_codes: np.ndarray,
    speaker_indices: np.ndarray,
    notes: MessageLog,
) -> EvaluationUnits:
    is_varying = _find_varying_rows(label_codes, speaker_indices)
    if not is_varying.any():
        return EvaluationUnits(SPEAKER_LEVEL, speaker_indices)

    visit_column = _find_visit_column(segments, target_name, label_codes)
    has_several_segments = np.bincount(speaker_indices)[speaker_indices] > 1
    is_constant = ~is_varying & has_several_segments
    varying_speaker_count = len(np.unique(speaker_indices[is_varying]))
    constant_speaker_count = len(np.unique(speaker_indices[is_constant]))
    # A rare event also leaves most speakers with one label, but then all have the same one.
    is_rare_event = len(np.unique(label_codes[is_constant])) <= 1
    if constant_speaker_count > varying_speaker_count and not is_rare_event:
        conflicting_segments = segments[speaker_indices == speaker_indices[is_varying.argmax()]]
        raise UsageError(
            f"{target_name} has one value for each of "
            f"{format_count(constant_speaker_count, 'speaker')}, but several for "
            f"{format_values(segments['speaker'][is_varying].unique())}: "
            f"{_describe_label_conflict(conflicting_segments, target_name)}. If that is a mistake, "
            f"correct it with {format_command('label')}. If it changes between visits, pass "
            f"{format_option('unit', visit_column or 'COLUMN')}. If it belongs to each segment, "
            f"pass {format_option('unit', 'segment')}."
        )
    if visit_column:
        notes.warn(
            f"Each segment is scored by itself, though {target_name} has one value for each "
            f"{visit_column} of a speaker. To score each {visit_column} once, pass "
            f"{format_option('unit', visit_column)}."
        )
    return EvaluationUnits(SEGMENT_LEVEL, np.arange(len(segments)))


def _find_visit_column(
    segments: pd.DataFrame, target_name: str, label_codes: np.ndarray
) -> str | None:
    """Return the first complete visit column within whose visits the label is constant."""
    for name in get_label_names(segments):
        if name == target_name or not is_visit_column(name) or segments[name].hasnans:
            continue
        if is_constant_within_groups(label_codes, _compute_unit_indices(segments, [name])):
            return name
    return None


def _compute_unit_indices(segments: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    return segments.groupby(["speaker", *columns], observed=True).ngroup().to_numpy()


def _find_varying_rows(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose group has more than one distinct value."""
    return (pd.Series(values).groupby(group_indices).transform("nunique") > 1).to_numpy()


def _describe_label_conflict(segments: pd.DataFrame, target_name: str) -> str:
    """Name one of a speaker's `segments` with the rarest label, and one with the commonest."""
    label_counts = segments.groupby(target_name, observed=True)["id"].transform("size")
    outlier = segments.loc[label_counts.idxmin()]
    typical = segments.loc[label_counts[segments[target_name] != outlier[target_name]].idxmax()]
    return (
        f"speaker {outlier['speaker']!r} has {outlier[target_name]} in {outlier['id']!r} and "
        f"{typical[target_name]} in {typical['id']!r}"
    )
