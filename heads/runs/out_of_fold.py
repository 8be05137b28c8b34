"""Read a run's out-of-fold predictions: with the store's labels, or ranked by their errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.evaluation.prediction_tables import (
    add_repeat_column,
    average_by_unit,
    average_groups,
    get_unit_keys,
    list_value_columns,
)
from embedstore.heads.evaluation.priors import read_priors
from embedstore.heads.results.listing import OutOfFoldRecord
from embedstore.heads.results.run import PROBABILITY_COLUMN_PREFIX, RunResult
from embedstore.heads.results.scores import ClassLabel
from embedstore.heads.runs import saved_model
from embedstore.heads.runs.run_directory import (
    PREDICTIONS_FILENAME,
    get_all_predictions_path,
    read_run_result,
    read_run_table,
)
from embedstore.option_names import format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store import layout
from embedstore.store.reader import Store

_RECORD_COLUMNS = ("id", "segment", "speaker", "truth", "prediction", "wrong_repeats")


def predictions(
    run: PathLike, store: PathLike | None = None, *, all_repeats: bool = False
) -> pd.DataFrame:
    """Return the out-of-fold predictions of a run, with each segment's metadata and labels.

    Parameters
    ----------
    run : str or path
        The run directory or, with `store`, the name of one of its runs.
    store : path, optional
        The store that the run used. By default, the one that contains the run.
    all_repeats : bool
        Return every cross-validation repeat, numbered in the column `repeat`, and not only the
        first. The headline is the mean of the repeats' scores.

    Returns
    -------
    pandas.DataFrame
        A row for each test segment in each returned repeat. The run provides `id`, `speaker`,
        `fold`, `truth`, `prediction`, and a probability `p:NAME` for each class, which assumes the
        result's `priors`. The other columns are the store's current ones, such as `path`, the
        times and the labels. One whose name the run also uses gets the prefix `label_`.

    Raises
    ------
    UsageError
        If the run is outside its store, and `store` is not given.
    StoreError
        If the run is missing, unfinished or corrupt.
    """
    run_directory = resolve_local_path(run)
    if store is not None and not run_directory.exists():
        run_directory = resolve_local_path(store) / layout.RUNS_DIRECTORY / run_directory.name
    result = read_run_result(run_directory)  # raises unless the run is finished
    store_path = store or saved_model.find_enclosing_store(run_directory)
    if store_path is None:
        raise UsageError(f"{run} is outside its store, so pass that as {format_option('store')}.")
    if all_repeats:
        table = add_repeat_column(read_run_table(get_all_predictions_path(run_directory)))
    else:
        table = read_run_table(run_directory / PREDICTIONS_FILENAME)
    table = _adjust_probabilities(result, table).drop(columns=["unit", "group"], errors="ignore")
    segments = Store(store_path).segments.drop(columns="speaker")
    conflicting_columns = segments.columns.intersection(table.columns).drop("id")
    segments = segments.rename(columns={name: f"label_{name}" for name in conflicting_columns})
    return table.merge(segments, how="left", on="id")


def read_prediction_values(
    run_path: Path, segment_ids: pd.Index | pd.Series, classes: Sequence[ClassLabel]
) -> list[np.ndarray]:
    """Return each repeat's unadjusted (segments, outputs) predictions for `segment_ids`."""
    table = add_repeat_column(read_run_table(get_all_predictions_path(run_path))).set_index("id")
    columns = list_value_columns(classes)
    return [part.loc[segment_ids, columns].to_numpy() for _, part in table.groupby("repeat")]


def list_segment_predictions(result: RunResult, table: pd.DataFrame) -> list[OutOfFoldRecord]:
    """Return each segment of the predictions `table`, averaged over the repeats."""
    segments = average_groups(result, table, [table["id"]]).reset_index()
    return _to_records(_adjust_probabilities(result, segments))


def find_worst_errors(result: RunResult, table: pd.DataFrame, limit: int) -> list[OutOfFoldRecord]:
    """Return up to `limit` units of the predictions `table`, by descending mean error.

    With classes, those are the units that any repeat misclassified. `segment` is each unit's worst.
    """
    classes = result["target"]["classes"]
    unit_repeats = average_by_unit(result, table).reset_index()
    units = average_groups(result, unit_repeats, [unit_repeats["unit"]])
    if classes:
        errors = unit_repeats[unit_repeats["prediction"] != unit_repeats["truth"]]
        error_counts = errors.value_counts(["unit", "prediction"]).reset_index()
        by_unit = error_counts.groupby("unit")  # each unit's most frequent error is its first
        units = units.loc[by_unit.size().index].assign(
            prediction=by_unit["prediction"].first(), wrong_repeats=by_unit["count"].sum()
        )
    units = _sort_by_error(units, classes).iloc[:limit]

    segment_keys = [get_unit_keys(result, table), table["id"]]
    segments = average_groups(result, table, segment_keys).reset_index()
    worst_segment_ids = _sort_by_error(segments, classes).groupby("unit")["id"].first()
    units = units.assign(segment=worst_segment_ids.reindex(units.index))
    return _to_records(_adjust_probabilities(result, units))


def _adjust_probabilities(result: RunResult, table: pd.DataFrame) -> pd.DataFrame:
    if not (priors := read_priors(result)):
        return table
    columns = list_value_columns(result["target"]["classes"])
    adjusted = priors.adjust_probabilities(table[columns].to_numpy())
    return table.assign(**dict(zip(columns, adjusted.T, strict=True)))


def _to_records(table: pd.DataFrame) -> list[OutOfFoldRecord]:
    probability_columns = [name for name in table if name.startswith(PROBABILITY_COLUMN_PREFIX)]
    records = []
    for row in table.to_dict("records"):
        record = {name: value for name, value in row.items() if name in _RECORD_COLUMNS}
        record["probabilities"] = {
            name.removeprefix(PROBABILITY_COLUMN_PREFIX): row[name] for name in probability_columns
        }
        records.append(cast(OutOfFoldRecord, record))
    return records


def _sort_by_error(table: pd.DataFrame, classes: Sequence[ClassLabel]) -> pd.DataFrame:
    """Sort by descending absolute error, or by ascending probability of the true class."""
    if classes:
        probabilities = table[list_value_columns(classes)].to_numpy()
        y = pd.Index(classes).get_indexer(table["truth"])
        errors = 1 - probabilities[np.arange(len(table)), y]
    else:
        errors = (table["prediction"] - table["truth"]).abs().to_numpy()
    return table.iloc[np.argsort(-errors, kind="stable")]
