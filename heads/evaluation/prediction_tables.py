"""Average a run's table of out-of-fold predictions, as its scores do."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore.heads.results.run import PROBABILITY_COLUMN_PREFIX, RunResult
from embedstore.heads.results.scores import ClassLabel


def list_value_columns(classes: Sequence[ClassLabel]) -> list[str]:
    """Return the columns of a predictions table that hold the model's outputs for `classes`."""
    return [f"{PROBABILITY_COLUMN_PREFIX}{label}" for label in classes] or ["prediction"]


def average_by_unit(result: RunResult, table: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions behind the headline, indexed by `unit` and `repeat`.

    `table` has the segments of every repeat. The probabilities are not adjusted.
    """
    table = add_repeat_column(table)
    return average_groups(result, table, [get_unit_keys(result, table), table["repeat"]])


def get_unit_keys(result: RunResult, table: pd.DataFrame) -> pd.Series:
    return table["id" if result["level"] == "segment" else result["level"]].rename("unit")


def add_repeat_column(table: pd.DataFrame) -> pd.DataFrame:
    return table if "repeat" in table else table.assign(repeat=1)


def average_groups(result: RunResult, table: pd.DataFrame, keys: list[pd.Series]) -> pd.DataFrame:
    """Average the unadjusted predictions of `table` by `keys`, and decide each group's class."""
    classes = result["target"]["classes"]
    value_columns = list_value_columns(classes)
    aggregations = {"speaker": "first", "truth": "first"} | dict.fromkeys(value_columns, "mean")
    groups = table.groupby(keys, sort=False).agg(aggregations)
    if classes:
        groups["prediction"] = np.array(classes, object)[groups[value_columns].to_numpy().argmax(1)]
    return groups
