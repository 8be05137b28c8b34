"""The statistics of named features, against scipy's."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from embedstore.heads.analysis.feature_statistics import compute_feature_effects
from helpers.datasets import make_dataset

SPEAKERS = np.arange(60)
ILL = (SPEAKERS % 3 == 0).astype(int)
NOISE = np.random.default_rng(0).normal(size=(4, 60))
AGES = 50 + 15 * ILL + 10 * NOISE[0]
SEXES = SPEAKERS // 3 % 2
DEMOGRAPHICS = pd.DataFrame({"age": AGES, "sex": SEXES.astype(str)})
FEATURES = pd.DataFrame(
    {
        "jitter": 0.01 + 0.003 * ILL + 0.001 * (1 + ILL) * NOISE[1],
        "aging": AGES + 3 * NOISE[2],
        "noise": np.where(SPEAKERS < 5, np.nan, NOISE[3]),
    }
)


def compute_effects(labels, features=FEATURES, demographics=DEMOGRAPHICS, speakers=SPEAKERS):
    """Return the effects by feature and class. Each row is repeated, as two segments."""
    rows = np.arange(len(speakers)).repeat(2)
    dataset = make_dataset(speakers[rows], labels[rows])
    effects = compute_feature_effects(dataset, features.iloc[rows], demographics.iloc[rows], "set")
    return {(effect["feature"], effect["class"]): effect for effect in effects}


def test_two_classes_get_means_and_corrected_welch_tests():
    effects = compute_effects(ILL)
    cases = FEATURES[ILL == 1]
    controls = FEATURES[ILL == 0]
    p_values = stats.ttest_ind(cases, controls, equal_var=False, nan_policy="omit").pvalue
    sizes = (cases.mean() - controls.mean()) / np.sqrt((cases.var() + controls.var()) / 2)
    for name, p, q in zip(FEATURES, p_values, stats.false_discovery_control(p_values), strict=True):
        effect = effects[name, 1]
        assert effect["p"] == pytest.approx(p, rel=1e-6, abs=0)
        assert effect["q"] == pytest.approx(q, rel=1e-6, abs=0)
        assert effect["effect"] == pytest.approx(sizes[name])
        assert effect["groups"][0]["mean"] == pytest.approx(cases[name].mean())
        assert effect["groups"][1]["deviation"] == pytest.approx(controls[name].std())
    assert [group["speakers"] for group in effects["noise", 1]["groups"]] == [18, 37]


def test_adjustment_is_a_regression_that_removes_an_effect_of_age():
    effects = compute_effects(ILL)
    design = np.column_stack([ILL, np.ones(60), AGES, SEXES])
    jitter = FEATURES["jitter"]
    coefficient = np.linalg.lstsq(design, jitter)[0][0]
    deviation = np.sqrt(jitter.groupby(ILL).var().mean())
    assert effects["jitter", 1]["adjusted"]["effect"] == pytest.approx(coefficient / deviation)
    assert effects["jitter", 1]["adjusted"]["q"] < 0.01
    assert effects["aging", 1]["q"] < 0.01
    assert effects["aging", 1]["adjusted"]["q"] > 0.05


def test_speakers_in_both_classes_get_a_paired_test():
    values = np.tile(5 * NOISE[0, :30], 2) + NOISE[1] + SPEAKERS // 30
    effects = compute_effects(SPEAKERS // 30, pd.DataFrame({"x": values}), speakers=SPEAKERS % 30)
    assert effects["x", 1]["p"] == pytest.approx(stats.ttest_rel(values[30:], values[:30]).pvalue)
    assert effects["x", 1]["speakers"] == 30


def test_each_of_three_classes_is_compared_with_the_others():
    effects = compute_effects(SPEAKERS % 3)
    in_class = SPEAKERS % 3 == 2
    jitter = FEATURES["jitter"]
    expected = stats.ttest_ind(jitter[in_class], jitter[~in_class], equal_var=False)
    assert len(effects) == 9
    assert effects["jitter", 2]["p"] == pytest.approx(expected.pvalue)


def test_numeric_target_gets_plain_and_partial_correlations():
    scores = AGES / 5 + NOISE[3]
    effect = compute_effects(scores)["aging", None]
    expected = stats.pearsonr(FEATURES["aging"], scores)
    precision = np.linalg.inv(np.cov([FEATURES["aging"], scores, AGES, SEXES]))
    partial = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    partial_p = 2 * stats.t.sf(abs(partial) * np.sqrt(56 / (1 - partial**2)), 56)
    assert effect["effect"] == pytest.approx(expected.statistic)
    assert effect["interval"] == pytest.approx(list(expected.confidence_interval()))
    assert effect["p"] == pytest.approx(expected.pvalue, rel=1e-6, abs=0)
    assert effect["adjusted"]["effect"] == pytest.approx(partial)
    assert effect["adjusted"]["p"] == pytest.approx(partial_p)


def test_perfect_separation_is_listed_first_and_a_constant_is_not_listed():
    effects = compute_effects(ILL, FEATURES.assign(copy=0.1 + ILL, constant=0.1, empty=np.nan))
    assert next(iter(effects)) == ("copy", 1)
    assert effects["copy", 1]["effect"] is None
    assert len(effects) == 4


@pytest.mark.parametrize(
    "columns", [{}, {"sex": ILL.astype(str)}, {"age": np.where(ILL, AGES, np.nan)}]
)
def test_adjustment_is_null_where_it_is_impossible(columns):
    effects = compute_effects(ILL, demographics=pd.DataFrame(columns, SPEAKERS))
    assert effects["jitter", 1]["adjusted"] is None
