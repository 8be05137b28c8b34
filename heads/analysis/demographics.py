"""Test whether age and sex alone would reproduce a result."""

from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from embedstore.demographics import get_demographic_variable, parse_ages, parse_sexes
from embedstore.heads.analysis.baselines import fit_control_model, predict_baseline
from embedstore.heads.analysis.matching import (
    encode_covariate,
    is_numeric_column,
    score_matched_speakers,
)
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import (
    BootstrapScorer,
    OutOfFoldPredictions,
    get_improvement_sign,
)
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.results.analyses import DemographicConfounds
from embedstore.heads.results.controls import is_near_headline
from embedstore.store.missing_codes import SuspectedMissingCodes
from embedstore.store.segments import get_label_names

# The confidence interval of a cross-validated score is too wide to detect a confound in a small
# study, so a direct test of association also counts. Together they stay below 5% false alarms, as
# `benchmarks/confounds.py` measures.
SIGNIFICANCE_LEVEL = 0.02
_MAX_CATEGORY_COUNT = 20  # a text column with more is free text
_MIN_SPEAKERS_PER_CATEGORY = 3  # the F test is unreliable for a rarer one


def read_demographics(
    dataset: LabeledDataset, suspected_codes: SuspectedMissingCodes | None = None
) -> pd.DataFrame:
    """Return the columns `age` and `sex` for the rows of `dataset`, as far as it has them.

    A variable that the target comes from is left out. Where several columns hold one variable, as
    after joining two corpora, the others fill the gaps of the most complete one.
    """
    target_columns = (dataset.target.name, *dataset.target_column.source_columns)
    target_variables = set(map(get_demographic_variable, target_columns))
    columns_by_variable = defaultdict(list)
    for name in get_label_names(dataset.segments):
        variable = get_demographic_variable(name)
        if variable is None or variable in target_variables:
            continue
        column = dataset.segments[name]
        if suspected_codes:
            column = column.mask(column.isin(suspected_codes.get_codes(name)))
        column = parse_ages(column) if variable == "age" else parse_sexes(column)
        if column.count() and (
            is_numeric_column(column) or column.nunique() <= _MAX_CATEGORY_COUNT
        ):
            columns_by_variable[variable].append(column)

    table = pd.DataFrame(index=dataset.segments.index)
    for variable, columns in sorted(columns_by_variable.items()):
        columns.sort(key=lambda column: (column.count(), column.nunique()), reverse=True)
        merged = columns[0]
        for column in columns[1:]:
            if column.dtype == merged.dtype:
                merged = merged.fillna(column)
        table[variable] = parse_sexes(merged) if variable == "sex" else merged
    return table


def evaluate_demographics(
    dataset: LabeledDataset,
    plan: CVPlan,
    demographics: pd.DataFrame,
    headline_predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
    options: EvaluationOptions,
) -> DemographicConfounds:
    """Score a model of `demographics`, from `read_demographics`, on `plan`."""
    if demographics.columns.empty:
        return {"score": None, "interval": None, "explains": None}
    variables = pd.concat(map(encode_covariate, dict(demographics).values()), axis=1)
    baseline = predict_baseline(dataset, plan)
    predictions = baseline
    if variables.nunique().max() > 1:
        model = fit_control_model(
            dataset,
            plan,
            variables.to_numpy(np.float32),
            ("ridge",),
            seed=options.seed,
            balance=options.balance,
            expanded_variables=_expand_variables(demographics, variables),
        )
        predictions = model.predict_out_of_fold()

    estimate = scorer.compute_primary_score(predictions)
    headline_score = scorer.compute_primary_score(headline_predictions)["score"]
    baseline_score = scorer.compute_primary_score(baseline)["score"]
    # A plan's test rows have at least two classes, so all scores are defined.
    assert estimate["score"] is not None
    assert headline_score is not None and baseline_score is not None
    p_values = {
        str(name): compute_association_p_value(dataset, column)
        for name, column in demographics.items()
    }
    differing_columns = [
        name for name, p in p_values.items() if p * len(p_values) < SIGNIFICANCE_LEVEL
    ]
    is_clear = scorer.is_better_than_baseline(predictions, baseline)
    is_near = is_near_headline(
        estimate["score"], headline_score, baseline_score, get_improvement_sign(dataset.target)
    )
    return {
        **estimate,
        "explains": is_near and (is_clear or bool(differing_columns)),
        "clear": is_clear,
        "columns": list(demographics),
        "differs": differing_columns,
        "missing": {
            str(name): dataset.count_speakers(column.isna().to_numpy())
            for name, column in demographics.items()
        },
        "matched": score_matched_speakers(
            dataset, demographics, headline_predictions, scorer, options.seed
        ),
    }


def compute_association_p_value(dataset: LabeledDataset, covariate: pd.Series) -> float:
    """Test whether `covariate` is independent of the target, with one observation for each speaker.

    This is the F test of a regression on the target: an analysis of variance for classes, and the
    test of Pearson's correlation for a number. Each category of a text column is tested, with
    Bonferroni's correction.
    """
    is_known = covariate.notna().to_numpy()
    groups = dataset.group_indices[is_known]
    y = pd.Series(dataset.y[is_known])
    labels = pd.get_dummies(y, dtype=float) if dataset.target.classes else y.to_frame()
    design = labels.groupby(groups).mean().to_numpy()
    variables = encode_covariate(covariate[is_known]).groupby(groups).mean()
    if not is_numeric_column(covariate):
        variables = variables.loc[:, variables.sum() >= _MIN_SPEAKERS_PER_CATEGORY]
        if variables.shape[1] == 2 and covariate.nunique() == 2:  # the two tests are the same
            variables = variables.iloc[:, :1]
    values = variables.loc[:, variables.nunique() > 1].to_numpy()
    if not values.size:
        return 1.0

    design = design - design.mean(0)
    values = values - values.mean(0)
    rank = np.linalg.matrix_rank(design, tol=1e-9 * np.abs(y).max())
    residual_degrees = len(values) - 1 - rank
    if not rank or residual_degrees < 1:
        return 1.0
    fitted = design @ np.linalg.lstsq(design, values, rcond=1e-9)[0]
    with np.errstate(divide="ignore"):  # the target may determine the covariate
        ratios = np.square(fitted).sum(0) / np.square(values - fitted).sum(0)
    p_values = fdtrc(rank, residual_degrees, ratios * residual_degrees / rank)
    return min(float(p_values.min()) * len(p_values), 1.0)


def _expand_variables(demographics: pd.DataFrame, variables: pd.DataFrame) -> np.ndarray | None:
    """Return `variables` with the square of age and its interactions, or None without an age.

    Missing values stay NaN, and ridge imputes the training mean. It thus cannot use which speakers
    lack a value, as a tree could, and as no audio model can.
    """
    if "age" not in demographics or not is_numeric_column(demographics["age"]):
        return None
    centered = variables - variables.mean()
    products = centered.mul(demographics["age"] - demographics["age"].mean(), axis=0)
    return np.hstack([centered, products], dtype=np.float32)
