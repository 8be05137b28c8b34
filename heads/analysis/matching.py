"""Score a model on test speakers whose groups are matched on covariates.

The method is coarsened exact matching (Iacus, King and Porro, 2012), one to one. Its time is linear
in the number of speakers, and it never sees a prediction.
"""

import numpy as np
import pandas as pd

from embedstore.heads.analysis.baselines import compute_subset_baseline
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.results.analyses import CovariateBalance, MatchedScore

_MIN_SPEAKERS_PER_GROUP = 8
_BIN_WIDTH = 0.5  # in within-group standard deviations
# In bin widths. The second pass matches neighbors that a bin edge of the first separated.
_BIN_OFFSETS = (0, 0.5)


def score_matched_speakers(
    dataset: LabeledDataset,
    covariates: pd.DataFrame,
    predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
    seed: int,
) -> MatchedScore:
    """Score `predictions` on equally large groups with the same distribution of `covariates`.

    `covariates` has a row for each row of `dataset`, with floats or text in each column. The groups
    are the classes, or the lower and upper half of a numeric target.
    """
    rows = predictions.rows
    row_groups = _compute_target_groups(dataset, rows)
    # An item is a speaker's segments in one group, so a speaker in several can match themself.
    item_indices = np.unique(
        dataset.speaker_indices[rows] * (row_groups.max() + 1) + row_groups, return_inverse=True
    )[1]
    aggregations = {
        name: "mean" if is_numeric_column(column) else "first"
        for name, column in covariates.items()
    }
    items = covariates.iloc[rows].groupby(item_indices).agg(aggregations)
    item_groups = pd.Series(row_groups).groupby(item_indices).first()
    is_item_matched = match_items(items, item_groups, seed)

    matched_mask = np.zeros(len(dataset), bool)
    matched_mask[rows] = is_item_matched[item_indices]
    group_size = int(is_item_matched.sum()) // item_groups.nunique()
    result: MatchedScore = {
        "score": None,
        "interval": None,
        "speakers": dataset.count_speakers(matched_mask),
        "group_size": group_size,
        "balance": {},
    }
    is_scored = group_size >= _MIN_SPEAKERS_PER_GROUP and item_groups.nunique() > 1
    for name, column in items.items():
        result["balance"][str(name)] = _measure_balance(
            column, item_groups, is_item_matched & is_scored
        )
    if not is_scored:
        result["caveat"] = f"Fewer than {_MIN_SPEAKERS_PER_GROUP} speakers of each group match."
        return result
    matched_predictions = predictions.select_rows(matched_mask)
    baseline = compute_subset_baseline(dataset, matched_predictions.rows)
    estimate = scorer.compute_primary_score(matched_predictions)
    result["score"] = estimate["score"]
    result["interval"] = estimate["interval"]
    result["baseline"] = scorer.compute_primary_score(baseline)["score"]
    result["clear"] = scorer.is_better_than_baseline(matched_predictions, baseline)
    return result


def is_numeric_column(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column)


def match_items(items: pd.DataFrame, groups: pd.Series, seed: int) -> np.ndarray:
    """Return a mask that keeps equally many `items` of each of `groups` in every stratum.

    A stratum is a combination of categories and of bins of the numeric columns. An item with a
    missing value is never matched. Both arguments have a RangeIndex.
    """
    is_matched = np.zeros(len(items), bool)
    shuffled = items.dropna().sample(frac=1, random_state=np.random.default_rng(seed))
    bin_widths = {
        name: _BIN_WIDTH * _compute_pooled_deviation(column, groups)
        for name, column in items.items()
        if is_numeric_column(column)
    }
    for offset in _BIN_OFFSETS:
        strata = shuffled[~is_matched[shuffled.index]].copy()
        if strata.empty:
            break
        for name, width in bin_widths.items():
            if width > 0:
                strata[name] = np.floor(strata[name] / width + offset)
        stratum_indices = strata.groupby(list(strata)).ngroup()
        remaining_groups = groups[strata.index]
        counts = remaining_groups.groupby([stratum_indices, remaining_groups]).size()
        counts = counts.unstack(fill_value=0).reindex(columns=groups.unique(), fill_value=0)
        quotas = counts.min(axis=1).to_numpy()[stratum_indices]
        ranks = remaining_groups.groupby([stratum_indices, remaining_groups]).cumcount()
        is_matched[strata.index[ranks < quotas]] = True
    return is_matched


def _compute_target_groups(dataset: LabeledDataset, rows: np.ndarray) -> np.ndarray:
    """Return the class of each of `rows`, or 1 in the upper half of a numeric target and else 0."""
    y = dataset.y[rows]
    if dataset.target.classes:
        return y
    unit_labels = dataset.y[dataset.units.select_one_row_per_unit(rows)]
    median = np.median(unit_labels)
    # Ties at the median join the smaller half.
    has_more_below = (unit_labels < median).sum() > (unit_labels > median).sum()
    return (y >= median if has_more_below else y > median).astype(int)


def _compute_pooled_deviation(values: pd.Series, groups: pd.Series) -> float:
    """Return the root of the groups' mean variance, or NaN if no group has two values."""
    return float(np.sqrt(values.groupby(groups).var().mean()))


def _measure_balance(
    column: pd.Series, groups: pd.Series, is_matched: np.ndarray
) -> CovariateBalance:
    """Return the largest standardized difference between two groups, before and after matching."""
    variables = encode_covariate(column)
    deviations = variables.apply(_compute_pooled_deviation, groups=groups)

    def compute_largest_difference(mask: np.ndarray) -> float | None:
        means = variables[mask].groupby(groups[mask]).mean()
        ranges = (means.max() - means.min()).where(means.count() > 1)
        largest = (ranges / deviations).mask(ranges == 0, 0).max()
        return float(largest) if np.isfinite(largest) else None

    return {
        "before": compute_largest_difference(np.ones(len(column), bool)),
        "after": compute_largest_difference(is_matched),
    }


def encode_covariate(column: pd.Series) -> pd.DataFrame:
    """Return numbers as they are, or an indicator of each category. Missing values stay NaN."""
    if is_numeric_column(column):
        return column.astype(float).to_frame()
    return pd.get_dummies(column, dtype=float).mask(column.isna(), axis=0)
