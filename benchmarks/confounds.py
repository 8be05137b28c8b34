"""Error rates of the check of age and sex, and of the permutation test, in simulated studies.

Each study has synthetic vectors, and uses the splits, ridge head and scoring of `sweep`.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from timing import report_figure, run_steps

from embedstore.heads.analysis.baselines import fit_control_model
from embedstore.heads.analysis.demographics import evaluate_demographics, read_demographics
from embedstore.heads.analysis.permutation import run_permutation_test
from embedstore.heads.evaluation.dataset import build_labeled_dataset
from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.heads.runs.experiment_setup import get_default_repeat_count
from embedstore.message_log import SilentMessageLog

STUDY_COUNT = 200
SPEAKER_COUNTS = (40, 200)
TARGET_KINDS = ("classes", "number")

_DIM = 12
_AGE_DEVIATION = 12  # in years, within a class
_VISITS_PER_SPEAKER = 3
_RECORDINGS_PER_VISIT = 4


def _build_dataset(table, unit=None):
    table = table.astype({"speaker": str}).assign(key=np.arange(len(table)))
    return build_labeled_dataset(table, "y", SilentMessageLog(), unit=unit)


def _cross_validate(dataset, vectors, seed, repeat_count):
    """Return the plan, and the out-of-fold predictions of ridge with their scorer."""
    plan = build_cv_plan(dataset, "speaker", 5, seed, SilentMessageLog(), repeats=repeat_count)
    model = fit_control_model(dataset, plan, vectors, ["ridge"], seed=seed, balance=True)
    predictions = model.predict_out_of_fold()
    return plan, predictions, BootstrapScorer(dataset, predictions.rows, seed)


def simulate_age_study(seed, speaker_count, target_kind, age_gap, label_signal=0, repeats=None):
    """Return the `demographics` result of a study whose vectors encode age and sex.

    Patients are `age_gap` years older than controls. A numeric label has the same correlation with
    age. The vectors also encode the label itself, with the strength `label_signal`.
    """
    rng = np.random.default_rng([seed, speaker_count])
    y = np.arange(speaker_count) % 2
    if target_kind == "number":
        y = rng.normal(0.5, 0.5, speaker_count)
    ages = (50 + age_gap * y + rng.normal(0, _AGE_DEVIATION, speaker_count)).clip(18).round()
    sexes = rng.integers(0, 2, speaker_count)
    vectors = rng.normal(size=(speaker_count, _DIM))
    vectors[:, :4] += ages[:, None] / _AGE_DEVIATION
    vectors[:, 4:8] += 2 * sexes[:, None]
    vectors[:, 8:] += label_signal * y[:, None]

    table = pd.DataFrame({"speaker": np.arange(speaker_count), "y": y, "age": ages, "sex": sexes})
    dataset = _build_dataset(table)
    options = EvaluationOptions(target="y", folds=5, seed=seed)
    repeat_count = repeats or get_default_repeat_count(dataset, options)
    plan, predictions, scorer = _cross_validate(dataset, np.float32(vectors), seed, repeat_count)
    demographics = read_demographics(dataset)
    return evaluate_demographics(dataset, plan, demographics, predictions, scorer, options)


def simulate_null_visit_study(seed, target_kind, speaker_count=15):
    """Return the permutation test's p-value for random labels of visits that no column names."""
    rng = np.random.default_rng(seed)
    visit_count = speaker_count * _VISITS_PER_SPEAKER
    visits = np.arange(visit_count).repeat(_RECORDINGS_PER_VISIT)
    y = (
        rng.integers(0, 2, visit_count)
        if target_kind == "classes"
        else rng.normal(size=visit_count)
    )
    noise = rng.normal(0, 0.3, (len(visits), _DIM))
    vectors = np.float32(rng.normal(size=(visit_count, _DIM))[visits] + noise)
    table = pd.DataFrame({"speaker": visits // _VISITS_PER_SPEAKER, "y": y[visits]})

    def score_dataset(dataset):
        _, predictions, scorer = _cross_validate(dataset, vectors, seed, repeat_count=1)
        return scorer.compute_primary_score(predictions)["score"]

    dataset = _build_dataset(table, unit="segment")
    return run_permutation_test(dataset, score_dataset(dataset), 19, seed, score_dataset)["p"]


def _run_studies(simulate, **arguments):
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        return list(pool.map(partial(simulate, **arguments), range(STUDY_COUNT)))


def _compute_percentage(outcomes):
    return 100 * np.mean(list(outcomes))


def report_demographics(_directory):
    for speaker_count, target_kind in itertools.product(SPEAKER_COUNTS, TARGET_KINDS):
        run_studies = partial(
            _run_studies, simulate_age_study, speaker_count=speaker_count, target_kind=target_kind
        )
        prefix = f"{speaker_count} speakers, {target_kind}"
        results = run_studies(age_gap=20)
        detected = _compute_percentage(result["explains"] for result in results)
        report_figure(f"{prefix}: label only follows age, called out", detected, 95, "%")
        reassured = _compute_percentage(result["matched"].get("clear", False) for result in results)
        label = f"{prefix}: of those, matched speakers beat their baseline"
        report_figure(label, reassured, 5, "%", at_most=True)
        false_alarms = max(
            _compute_percentage(
                result["explains"] for result in run_studies(age_gap=0, label_signal=signal)
            )
            for signal in (0, 1)
        )
        label = f"{prefix}: label unrelated to age, highest false alarm rate"
        report_figure(label, false_alarms, 5, "%", at_most=True)


def report_permutation_test(_directory):
    for target_kind in TARGET_KINDS:
        p_values = _run_studies(simulate_null_visit_study, target_kind=target_kind)
        rate = _compute_percentage(p <= 0.05 for p in p_values)
        # Over 200 studies, a true rate of 5% is measured as up to 8%.
        report_figure(f"Null studies of visits, {target_kind}: p ≤ 0.05", rate, 8, "%", True)


if __name__ == "__main__":
    run_steps({"demographics": report_demographics, "permutation": report_permutation_test})
