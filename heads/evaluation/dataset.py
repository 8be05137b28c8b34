"""The labeled segments of one experiment, with their speakers, groups and units."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.evaluation.labels import Recoding, TargetColumn, resolve_target_column
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.heads.evaluation.target import PredictionTarget, infer_target
from embedstore.heads.evaluation.tasks import TaskLayout, find_complete_rows
from embedstore.heads.evaluation.units import (
    SEGMENT_LEVEL,
    SPEAKER_LEVEL,
    UNIT_LEVEL,
    EvaluationUnits,
    is_constant_within_groups,
    resolve_evaluation_units,
)
from embedstore.heads.results.scores import EvaluationLevel
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command, format_option
from embedstore.search.copies.shared_audio import SharedAudio, label_components
from embedstore.store.filters import compute_filter_mask
from embedstore.store.missing_codes import SuspectedMissingCodes
from embedstore.store.segments import resolve_column_name

# Takes the indices of the store's labeled segments, and returns those to keep.
type RowSelection = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LabeledDataset:
    """The labeled segments of one experiment. Throughout `heads`, `rows` are indices into it."""

    segments: pd.DataFrame
    store_indices: np.ndarray  # each row's index among the store's segments
    target: PredictionTarget
    y: np.ndarray  # class indices, or floats for a numeric target
    speaker_indices: np.ndarray  # from 0
    # Speakers who share audio form one group, and a split by speaker never divides a group.
    group_indices: np.ndarray
    units: EvaluationUnits
    # The rows without readable audio, whose copies could only be searched for by their vectors.
    unreadable_mask: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    # These two cover all of the store's segments, including those that are not in the dataset.
    target_column: TargetColumn = field(default_factory=lambda: TargetColumn(pd.Series(), []))
    filter_mask: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    # With `side_by_side`: the rows' tasks, and the store's segments whose unit lacks a task.
    tasks: TaskLayout | None = None
    incomplete_indices: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def has_speaker_level_target(self) -> bool:
        """Whether the label is the same for all of a speaker's segments."""
        return is_constant_within_groups(self.y, self.speaker_indices)

    @cached_property
    def indices_by_level(self) -> dict[EvaluationLevel, np.ndarray]:
        """For each level that is scored, the index of each row's segment, unit or speaker."""
        indices: dict[EvaluationLevel, np.ndarray] = {SEGMENT_LEVEL: np.arange(len(self))}
        indices[self.units.level] = self.units.indices
        if self.has_speaker_level_target:
            indices[SPEAKER_LEVEL] = self.speaker_indices
        return indices

    def count_speakers(self, rows: np.ndarray) -> int:
        """Count the distinct speakers of `rows`, which are indices or a mask."""
        return len(np.unique(self.speaker_indices[rows]))

    def compute_sample_weights(self, rows: np.ndarray, balance: bool = True) -> np.ndarray:
        """Return a weight for each of `rows`, with mean 1.

        The weights equalise a speaker's units, then the speakers, then with `balance` the classes.
        """
        weights = np.ones(len(rows))
        if self.units.level == UNIT_LEVEL:
            unit_indices = self.units.indices[rows]
            weights /= np.bincount(unit_indices)[unit_indices]
        speaker_indices = self.speaker_indices[rows]
        weights /= np.bincount(speaker_indices, weights)[speaker_indices]
        if balance and self.target.classes:
            weights /= np.bincount(self.y[rows], weights)[self.y[rows]]
        return weights / weights.mean()


def build_labeled_dataset(
    segments: pd.DataFrame,
    target: str,
    notes: MessageLog,
    *,
    where: str | None = None,
    kind: str | None = None,
    order: Any = None,
    positive: str | None = None,
    unit: Any = None,
    recode: Recoding = None,
    suspected_missing_codes: SuspectedMissingCodes | None = None,
    find_shared_audio: Callable[[np.ndarray], SharedAudio] | None = None,
    select_rows: RowSelection | None = None,
    side_by_side: str | None = None,
) -> LabeledDataset:
    """Select the store's `segments` that meet `where` and have a label for `target`.

    `suspected_missing_codes` are the store's, and `find_shared_audio` takes a mask of `segments`;
    without it, only equal keys are shared audio. The other keywords are fields of
    `SweepOptions`. Raises UsageError if the selection cannot support an unbiased score.
    """
    target_column = resolve_target_column(segments, target, recode)
    target_name = str(target_column.values.name)
    filter_mask = compute_filter_mask(segments, where, suspected_missing_codes)
    if not filter_mask.any():
        raise UsageError(
            f"No segment meets {format_option('where', where)}." if where else "The store is empty."
        )
    store_indices = _select_labeled_rows(target_column.values, filter_mask, bool(recode), notes)
    if select_rows:
        store_indices = select_rows(store_indices)
    task_column = None if side_by_side is None else resolve_column_name(segments, side_by_side)
    incomplete_indices = store_indices[:0]
    if task_column:
        if suspected_missing_codes:
            suspected_missing_codes.validate_rows(task_column, store_indices)
        is_complete = find_complete_rows(
            segments.iloc[store_indices], task_column, parse_list_option(unit), notes
        )
        incomplete_indices = store_indices[~is_complete]
        store_indices = store_indices[is_complete]
    if suspected_missing_codes:
        for column in target_column.source_columns:
            suspected_missing_codes.validate_rows(column, store_indices)

    selected = segments.iloc[store_indices].reset_index(drop=True)
    selected[target_name] = target_column.values.iloc[store_indices].array
    if "path" in selected:  # reports can list paths as subgroups, and reports are shared
        selected["path"] = strip_common_directory(selected["path"])
    _validate_speakers(selected)

    labels = selected[target_name]
    prediction_target = infer_target(labels, kind, parse_list_option(order), positive, notes)
    speaker_indices, speaker_names = selected["speaker"].factorize(sort=True)
    units = resolve_evaluation_units(
        selected, target_name, speaker_indices, parse_list_option(unit), notes
    )
    tasks = None
    if task_column:
        tasks = TaskLayout.from_segments(selected, task_column, target_name, units)
    if find_shared_audio:  # unselected segments can also link two selected speakers
        reasons, unreadable_mask = find_shared_audio(
            segments["speaker"].isin(speaker_names).to_numpy()
        )
        speaker_pairs = speaker_names.get_indexer(list(chain(*reasons))).reshape(-1, 2)
        unreadable_mask = unreadable_mask[store_indices]
    else:
        speaker_pairs = _find_speakers_sharing_keys(speaker_indices, selected["key"].factorize()[0])
        unreadable_mask = np.ones(len(selected), bool)
    speaker_groups = _group_speakers(speaker_names, speaker_pairs, notes)
    return LabeledDataset(
        segments=selected,
        store_indices=store_indices,
        target=prediction_target,
        y=prediction_target.encode_labels(labels),
        speaker_indices=speaker_indices,
        group_indices=speaker_groups[speaker_indices],
        units=units,
        target_column=target_column,
        filter_mask=filter_mask,
        unreadable_mask=unreadable_mask,
        tasks=tasks,
        incomplete_indices=incomplete_indices,
    )


def strip_common_directory(paths: pd.Series) -> pd.Series:
    """Make the absolute `paths` relative to the deepest directory that contains them all."""
    absolute_paths = paths[paths.str.startswith("/")]
    # The first and last in sorted order have the same common prefix as all of them.
    extremes = [absolute_paths.min(), absolute_paths.max()] if len(absolute_paths) else ["/"]
    common_directory = os.path.commonpath(map(os.path.dirname, extremes))
    return paths.str.removeprefix(common_directory.rstrip("/") + "/")


def _select_labeled_rows(
    labels: pd.Series, filter_mask: np.ndarray, is_recoded: bool, notes: MessageLog
) -> np.ndarray:
    is_unlabeled = filter_mask & labels.isna().to_numpy()
    store_indices = np.flatnonzero(filter_mask & ~is_unlabeled)
    if not len(store_indices):
        raise UsageError(
            f"No selected segment has any {labels.name}. Add labels with {format_command('label')}."
        )
    if is_unlabeled.any():
        reason = f"no {labels.name}"
        if is_recoded:
            reason += f", or with a class that {format_option('recode')} drops"
        notes.warn(f"Leaving out {format_count(int(is_unlabeled.sum()), 'segment')} with {reason}.")
    return store_indices


def _validate_speakers(segments: pd.DataFrame) -> None:
    if null_count := int(segments["speaker"].isna().sum()):
        raise UsageError(
            f"{format_count(null_count, 'segment')} of {len(segments):,} have no speaker, so no "
            "split can be speaker-disjoint. Give speakers in a manifest's speaker column, with "
            f"{format_command('extract', pattern='{speaker}/*.wav')}, or with "
            f"{format_command('label')} and a table of path and speaker. Or leave those segments "
            f"out with {format_option('where', 'speaker is not missing')}."
        )


def _group_speakers(
    speaker_names: pd.Index, speaker_pairs: np.ndarray, notes: MessageLog
) -> np.ndarray:
    """Return each speaker's group: a connected component of the pairs who share audio."""
    speaker_groups = label_components(speaker_pairs, len(speaker_names))
    linked_names = speaker_names[np.bincount(speaker_groups)[speaker_groups] > 1]
    if len(linked_names):
        notes.warn(
            f"{format_count(len(linked_names), 'speaker')} share a recording or some audio with "
            f"another id: {format_values(linked_names)}. Speakers who share audio stay on one side "
            f"of every split. {format_command('similar', duplicates=True)} lists the pairs."
        )
    return speaker_groups


def _find_speakers_sharing_keys(speaker_indices: np.ndarray, key_indices: np.ndarray) -> np.ndarray:
    """Return (pairs, 2): the first speaker who has a segment key, and each other one who has it."""
    first_speakers = speaker_indices[np.unique(key_indices, return_index=True)[1]][key_indices]
    return np.column_stack([first_speakers, speaker_indices])[first_speakers != speaker_indices]
