"""Side-by-side input: the features of a unit's tasks, concatenated into one vector.

A task is a value of the column that `side_by_side` names. The dataset keeps one row for each
segment, so that the controls and `forget` work as usual, and the rows of a unit have equal inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from embedstore.errors import UsageError
from embedstore.heads.evaluation.units import (
    SEGMENT_LEVEL,
    SPEAKER_LEVEL,
    EvaluationUnits,
    is_constant_within_groups,
)
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_option
from embedstore.store.segments import resolve_column_name

_MAX_TASK_COUNT = 32
_MAX_EXCLUDED_FRACTION = 0.5  # of the units; beyond it, a rare task has probably been selected


@dataclass(frozen=True)
class TaskLayout:
    """The task and the unit of each row of a dataset. Every unit has every task."""

    column: str
    names: list[str]
    task_indices: np.ndarray
    unit_indices: np.ndarray

    @classmethod
    def from_segments(
        cls, segments: pd.DataFrame, column: str, target_name: str, units: EvaluationUnits
    ) -> "TaskLayout":
        if units.level == SEGMENT_LEVEL:
            raise UsageError(
                f"{format_option('side_by_side')} needs one {target_name} for each speaker, or for "
                f"each of their visits with {format_option('unit', 'visit')}, and not one for each "
                "segment."
            )
        task_indices, names = segments[column].factorize(sort=True)
        return cls(column, list(map(str, names)), task_indices, units.indices)

    def concatenate_features(self, x: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """Replace each row of `x` with its unit's mean of each task, joined along the last axis.

        `x` has the dataset's `rows`. A mean ignores NaN, and is NaN only if all of its values are.
        """
        task_count = len(self.names)
        units, unit_indices = np.unique(self.unit_indices[rows], return_inverse=True)
        cell_indices = unit_indices * task_count + self.task_indices[rows]
        membership = csr_array(
            (np.ones(len(x), np.float32), (cell_indices, np.arange(len(x)))),
            shape=(len(units) * task_count, len(x)),
        )
        values = x.reshape(len(x), -1)
        is_known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            means = (membership @ np.where(is_known, values, np.float32(0))) / (
                membership @ is_known
            )
        means = means.astype(x.dtype).reshape(len(units), task_count, *x.shape[1:])
        return np.concatenate(list(means.swapaxes(0, 1)), axis=-1)[unit_indices]

    def concatenate_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Concatenate the named features of all rows, under names such as `jitter (vowel a)`.

        A feature that is equal in all tasks, as in a table of speakers, is kept once, unrenamed.
        """
        columns = [f"{name} ({self.column} {task})" for task in self.names for name in table]
        values = self.concatenate_features(table.to_numpy(float), slice(None))
        by_task = values.reshape(len(table), len(self.names), -1)
        is_shared = np.isclose(by_task, by_task[:, :1], 1e-9, 0, equal_nan=True).all(axis=(0, 1))
        joined = pd.DataFrame(values, table.index, columns)
        shared = pd.DataFrame(by_task[:, 0, is_shared], table.index, table.columns[is_shared])
        return pd.concat([joined.loc[:, np.tile(~is_shared, len(self.names))], shared], axis=1)

    def validate_subgroup_column(self, values: pd.Series, option_name: str) -> None:
        """Raise UsageError if the subgroups of `values` divide a unit, which has one input."""
        if not is_constant_within_groups(values.factorize()[0], self.unit_indices):
            raise UsageError(
                f"{format_option(option_name, values.name)} would separate segments that "
                f"{format_option('side_by_side')} joins. To score some of them alone, select them "
                f"with {format_option('where')}."
            )


def find_complete_rows(
    segments: pd.DataFrame, column: str, unit_names: Sequence[str], notes: MessageLog
) -> np.ndarray:
    """Return a mask of the `segments` that have a task in `column`, and whose unit has all tasks.

    `unit_names` is the `unit` option. The excluded units are counted in `notes`.
    """
    option = format_option("side_by_side", column)
    tasks = segments[column]
    task_count = tasks.nunique()
    if not 2 <= task_count <= _MAX_TASK_COUNT:
        raise UsageError(
            f"{option} needs 2 to {_MAX_TASK_COUNT} distinct values, and the selected segments "
            f"have {task_count:,}."
        )
    unit_columns = [
        resolve_column_name(segments, name)
        for name in unit_names
        if name.lower() not in (SPEAKER_LEVEL, SEGMENT_LEVEL)
    ]
    unit_name = " and ".join(unit_columns) or SPEAKER_LEVEL
    units = segments.groupby(["speaker", *unit_columns], observed=True, dropna=False).ngroup()
    is_complete = tasks.groupby(units).transform("nunique") == task_count
    unit_count = units.nunique()
    if excluded_count := units[~is_complete].nunique():
        missing_counts = unit_count - units.groupby(tasks, observed=True).nunique()
        details = "; ".join(
            f"{str(task)!r} is missing for {count:,}"
            for task, count in missing_counts[missing_counts > 0].items()
        )
        if excluded_count > _MAX_EXCLUDED_FRACTION * unit_count:
            raise UsageError(
                f"{option} needs every {column} for each {unit_name}, and {excluded_count:,} of "
                f"{unit_count:,} lack one: {details}. Select the values to join with "
                f"{format_option('where')}."
            )
        notes.warn(
            f"Leaving out {excluded_count:,} of {format_count(unit_count, unit_name)} without "
            f"every {column}: {details}."
        )
    if null_count := int(tasks.isna().sum()):
        notes.warn(f"Leaving out {format_count(null_count, 'segment')} with no {column}.")
    return (is_complete & tasks.notna()).to_numpy()
