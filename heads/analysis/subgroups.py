"""Subgroups of a dataset by the values of columns, and the scores within each."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.analysis.baselines import compute_subset_baseline
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.results.scores import ScoresBySubgroup

MAX_GROUP_COUNT = 50


def format_group_names(segments: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Name each row's subgroup by joining its non-empty values of `columns` with commas."""
    names, *other_columns = (segments[column].astype("str").fillna("") for column in columns)
    for values in other_columns:
        names = names + (", " + values).where((names != "") & (values != ""), values)
    return names.replace("", "(missing)")


def build_group_masks(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return a row mask for each combination of values that occurs in the columns of `table`."""
    group_indices, names = format_group_names(table, list(table)).factorize(sort=True)
    if len(names) > MAX_GROUP_COUNT:
        raise UsageError(
            f"{', '.join(table)} makes {len(names)} groups, and the maximum is {MAX_GROUP_COUNT}."
        )
    return {name: group_indices == index for index, name in enumerate(names)}


def score_subgroups(
    dataset: LabeledDataset,
    column_name: str,
    predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
) -> ScoresBySubgroup:
    """Score `predictions` within each value of a column that has test rows, with its baseline."""
    scores = {}
    for name, mask in build_group_masks(dataset.segments[[column_name]]).items():
        group_predictions = predictions.select_rows(mask)
        if not len(group_predictions.rows):
            continue
        scores[name] = scorer.compute_metrics(group_predictions)
        baseline = compute_subset_baseline(dataset, group_predictions.rows)
        if (baseline_score := scorer.compute_primary_score(baseline)["score"]) is not None:
            scores[name][dataset.units.level]["baseline"] = baseline_score
    return scores
