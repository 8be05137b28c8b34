"""What covariates such as age and gender achieve alone, and what the audio adds to them."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.analysis.baselines import fit_control_model, predict_baseline
from embedstore.heads.analysis.matching import is_numeric_column, score_matched_speakers
from embedstore.heads.analysis.subgroups import MAX_GROUP_COUNT, score_subgroups
from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.evaluation.splits import OuterFold
from embedstore.heads.results.analyses import CovariateComparison
from embedstore.heads.selection.nested_cv import (
    ModelSelection,
    NestedSearch,
    collect_out_of_fold_predictions,
    to_prediction_values,
)
from embedstore.heads.selection.validation_loss import compute_group_losses

_STACKING_WEIGHTS = (0, 0.25, 0.5, 0.75, 1)
_MAX_DISCRETE_VALUE_COUNT = 6  # a numeric covariate with more values is continuous
_MAX_CATEGORY_COUNT = 1000


def compare_with_covariates(
    search: NestedSearch,
    selections: Sequence[ModelSelection],
    columns: Sequence[str],
    scorer: BootstrapScorer,
) -> CovariateComparison:
    """Compare the audio model with a model of the covariates `columns`, and with both combined."""
    dataset = search.dataset
    plan = search.plan
    variables = _encode_covariates(dataset.segments[list(columns)])
    control = fit_control_model(
        dataset,
        plan,
        variables,
        ("ridge", "forest"),
        seed=search.fitter.seed,
        balance=search.fitter.balance,
    )
    covariate_predictions = control.predict_out_of_fold()
    audio_predictions = search.predict_out_of_fold(selections)
    combined_values = [
        _stack_models(fold, [(control.search, control_selection), (search, audio_selection)])
        for fold, control_selection, audio_selection in zip(
            plan.outer_folds, control.selections, selections, strict=True
        )
    ]
    combined_predictions = collect_out_of_fold_predictions(plan, combined_values)

    added = scorer.compute_paired_difference(combined_predictions, covariate_predictions)
    baseline = predict_baseline(dataset, plan)
    # Uninformative covariates can score far below the baseline, and anything would add to that.
    audio_adds = scorer.is_significant_improvement(added) and scorer.is_better_than_baseline(
        combined_predictions, baseline
    )
    comparison = cast(CovariateComparison, scorer.compute_metrics(covariate_predictions))
    comparison["clear"] = scorer.is_better_than_baseline(covariate_predictions, baseline)
    comparison["adds"] = audio_adds
    comparison["columns"] = list(columns)
    comparison["gain"] = scorer.compute_paired_difference(audio_predictions, covariate_predictions)
    comparison["together"] = scorer.compute_primary_score(combined_predictions)
    comparison["added"] = added
    table = dataset.segments[list(columns)].apply(_convert_for_matching)
    comparison["strata"] = {
        name: score_subgroups(dataset, name, audio_predictions, scorer)
        for name in columns
        # Missing values may form one more group.
        if not is_numeric_column(table[name]) and table[name].nunique() < MAX_GROUP_COUNT
    }
    comparison["matched"] = score_matched_speakers(
        dataset, table, audio_predictions, scorer, search.fitter.seed
    )
    return comparison


def _convert_for_matching(column: pd.Series) -> pd.Series:
    """Return a continuous `column` as floats, and any other as text."""
    is_continuous = is_numeric_column(column) and column.nunique() > _MAX_DISCRETE_VALUE_COUNT
    return column.astype(float if is_continuous else "str")


def _encode_covariates(table: pd.DataFrame) -> np.ndarray:
    """Return a design matrix: numbers with missingness indicators, and one-hot categories."""
    parts = []
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            parts += [column.astype(float).fillna(0), column.isna()]
        elif column.nunique() > _MAX_CATEGORY_COUNT:
            raise UsageError(f"The covariate {name} has over {_MAX_CATEGORY_COUNT:,} categories.")
        else:
            parts.append(pd.get_dummies(column))
    return pd.concat(parts, axis=1).to_numpy(np.float32)


def _stack_models(
    fold: OuterFold, models: Sequence[tuple[NestedSearch, ModelSelection]]
) -> np.ndarray:
    """Predict `fold`'s test rows by the weighted sum of `models` with the least validation loss."""
    fitter = models[0][0].fitter
    dataset = fitter.dataset
    rows = fold.validation_rows
    # Numeric predictions are weighted around the mean, so that zero weights give the baseline.
    offset = 0.0
    if not dataset.target.classes:
        offset = np.average(dataset.y[rows], weights=dataset.compute_sample_weights(rows))
    # Both are (rows, outputs, models).
    validation_logits = np.stack(
        [search.get_validation_logits(fold, selection) - offset for search, selection in models], -1
    )
    test_logits = np.stack(
        [search.get_test_logits(fold, selection) - offset for search, selection in models], -1
    )
    weight_grid = np.array(list(product(_STACKING_WEIGHTS, repeat=len(models))))
    stacked_logits = [validation_logits @ weights + offset for weights in weight_grid]
    losses = compute_group_losses(dataset, rows, stacked_logits, balance=fitter.balance).sum(1)
    return to_prediction_values(test_logits @ weight_grid[losses.argmin()] + offset)
