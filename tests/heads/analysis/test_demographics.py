"""The check of whether age and sex could explain a result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from confounds import simulate_age_study
from scipy import stats

import embedstore
from embedstore.heads.analysis.demographics import compute_association_p_value, read_demographics
from embedstore.heads.report.text_summary import ReportWarning, summarize_result
from helpers.cli import run_cli
from helpers.datasets import make_dataset, make_signal_store

SWEEP_OPTIONS = {"target": "ill", "heads": "ridge", "repeats": 1}
SPEAKERS = np.arange(120)
ILL = SPEAKERS % 2
NOISE = np.random.default_rng(0).normal(size=len(SPEAKERS))


def run_sweep(store, signal, columns, **options):
    make_signal_store(store, pd.DataFrame({"speaker": SPEAKERS, "ill": ILL} | columns), signal)
    return embedstore.sweep(store, **SWEEP_OPTIONS | options)


def test_age_confound_is_in_the_opening_of_every_output(store):
    ages = (45 + 20 * ILL + 12 * NOISE).round()
    result = run_sweep(store, ages / 12, {"age (years)": ages, "gender": SPEAKERS // 2 % 2})
    demographics = result["demographics"]
    assert demographics["explains"] is True
    assert demographics["differs"] == ["age"]
    assert demographics["matched"]["clear"] is False
    assert demographics["matched"]["balance"]["age"]["before"] > 1.4
    assert demographics["matched"]["balance"]["age"]["after"] < 0.15

    headline = summarize_result(result)[1]
    output = run_cli("sweep", store, "--target", "ill", "--heads", "ridge", "--repeats", 1).stdout
    assert isinstance(headline, ReportWarning)
    assert f"with age and sex: age and sex alone score {demographics['score']:.0%}" in headline
    assert headline in Path(result["report"]).read_text()
    assert output.index(headline) < output.index("Matched on age and sex")
    assert embedstore.runs(store)["runs"][0]["confounds"] == ["age and sex"]


def test_real_effect_survives_matching(store):
    result = run_sweep(store, 2 * ILL, {"age": (50 + 12 * NOISE).round()})
    assert result["demographics"]["explains"] is False
    assert result["demographics"]["matched"]["score"] == 1
    assert result["confounds"] == []


def test_summary_says_when_too_few_speakers_match(store):
    result = run_sweep(store, ILL, {"age": 30 + 30 * ILL + SPEAKERS % 9})
    assert result["demographics"]["matched"]["score"] is None
    assert "Too few test speakers match on age (0 of 120)" in summarize_result(result)[-1]


def test_nonlinear_age_effect_is_detected(store):
    ages = 50 + np.where(ILL, np.sign(NOISE) * 25, 0) + SPEAKERS % 7
    assert run_sweep(store, ILL, {"age": ages})["demographics"]["explains"] is True


def test_missing_values_and_spellings_of_one_class_are_not_a_confound(store):
    ages = np.where(ILL, (50 + 12 * NOISE).round(), -999)
    sexes = np.array([["F", "M"], ["female", "male"]])[ILL, SPEAKERS // 2 % 2]
    result = run_sweep(store, ILL, {"age": ages, "sex": sexes})
    assert result["demographics"]["explains"] is False
    assert "Age is missing for 60 speakers." in summarize_result(result)[-1]


def test_verdict_is_null_if_only_the_target_holds_age(store):
    ages = 30 + SPEAKERS % 40
    result = run_sweep(store, ages, {"age": ages, "age_group": ages // 10}, target="age >= 50")
    assert result["demographics"] == {"score": None, "interval": None, "explains": None}


def test_constant_sex_explains_nothing(store):
    demographics = run_sweep(store, ILL, {"sex": "f"})["demographics"]
    assert demographics["explains"] is False
    assert demographics["score"] == 0.5


def test_columns_of_two_corpora_are_merged():
    columns = {
        "age": [30, 40, None, None],
        "age_years": [None, None, 50, 60],
        "sex": ["f", "m", None, None],
        "gender": [None, None, "Male", "Female"],
    }
    table = read_demographics(make_dataset(range(4), [0, 1, 0, 1], columns=columns))
    assert table["age"].tolist() == [30, 40, 50, 60]
    assert table["sex"].tolist() == ["female", "male", "male", "female"]


def test_association_test_counts_each_speaker_once():
    ages = 50 + 3 * (SPEAKERS % 3) + 12 * NOISE
    scores = ages / 50 + NOISE[::-1]
    covariate = pd.Series(ages.repeat(2))
    class_dataset = make_dataset(SPEAKERS.repeat(2), (SPEAKERS % 3).repeat(2))
    numeric_dataset = make_dataset(SPEAKERS.repeat(2), scores.repeat(2))
    anova = stats.f_oneway(ages[0::3], ages[1::3], ages[2::3])
    correlation = stats.pearsonr(ages, scores)
    assert compute_association_p_value(class_dataset, covariate) == pytest.approx(anova.pvalue)
    assert compute_association_p_value(numeric_dataset, covariate) == pytest.approx(
        correlation.pvalue
    )


@pytest.mark.slow
@pytest.mark.parametrize(("age_gap", "expected_rate"), [(20, 1), (0, 0)])
def test_error_rates_in_simulated_studies(age_gap, expected_rate):
    results = [simulate_age_study(seed, 64, "classes", age_gap, repeats=1) for seed in range(20)]
    assert abs(sum(result["explains"] for result in results) - 20 * expected_rate) <= 1


@pytest.mark.slow
def test_finished_finetuning_run_is_checked_with_labels_that_came_later(
    extract_finetuning_corpus, run_finetune, store
):
    extract_finetuning_corpus()
    first_result = run_finetune(schedule="head:1")
    speakers = [f"s{index}" for index in range(10)]
    embedstore.label(store, pd.DataFrame({"speaker": speakers, "Age": range(30, 40)}))
    result = run_finetune(schedule="head:1")
    assert first_result["demographics"]["explains"] is None
    assert result["finished"] == first_result["finished"]
    assert result["demographics"]["explains"] is False
    assert "Matched on age" in Path(result["report"]).read_text()
