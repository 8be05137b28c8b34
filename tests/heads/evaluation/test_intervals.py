"""The width and coverage of confidence intervals."""

from pathlib import Path

import calibration
import numpy as np
import pytest

import embedstore
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from helpers.datasets import FAST_SWEEP_OPTIONS, make_dataset, make_store


def test_interval_width_depends_on_speakers_and_not_on_segments():
    """Of 20 speakers with 200 segments each, 10 are always correct and 10 never."""
    rows = np.arange(4000)
    speakers = rows // 200
    y = speakers % 2
    predictions = OutOfFoldPredictions(rows, np.eye(2)[np.where(speakers < 10, y, 1 - y)])
    scorer = BootstrapScorer(make_dataset(speakers, y), rows, 0)
    intervals = scorer.compute_metrics(predictions)["segment"]["intervals"]
    assert intervals["accuracy"] == pytest.approx([0.25, 0.75], abs=0.04)


@pytest.mark.parametrize("is_numeric", [False, True])
def test_paired_interval_of_identical_predictions_narrows_with_more_speakers(is_numeric):
    margins = []
    for speaker_count in (20, 200):
        rows = np.arange(speaker_count)
        y = rows * 1.5 if is_numeric else rows % 2
        values = y[:, None] + 1 if is_numeric else np.eye(2)[y]
        predictions = OutOfFoldPredictions(rows, values)
        scorer = BootstrapScorer(make_dataset(rows, y), rows, 0)
        lower, upper = scorer.compute_paired_difference(predictions, predictions)["interval"]
        assert lower == -upper
        margins.append(upper)
    # Clopper and Pearson's bounds for no disagreement among 20 and 200 are 0.168 and 0.018.
    expected = [0.086, 0.0095] if is_numeric else [0.168, 0.018]
    assert margins == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "strength"), [("classes", 0), ("number", 0.6)])
def test_simulated_coverage_and_false_positive_rates(kind, strength):
    """A small, seeded part of `benchmarks/calibration.py`."""
    studies = [calibration.simulate_study(seed, 30, kind, strength) for seed in range(30)]
    coverage, *false_positive_rates = np.mean(studies, axis=0)
    assert coverage >= 0.9
    assert max(false_positive_rates) <= 0.07


def test_perfect_score_on_few_speakers_has_a_wide_interval():
    rows = np.arange(1200)
    speakers = rows // 100
    scorer = BootstrapScorer(make_dataset(speakers, speakers % 2), rows, 0)
    predictions = OutOfFoldPredictions(rows, np.eye(2)[speakers % 2])
    for scores in scorer.compute_metrics(predictions).values():
        assert scores["intervals"]["uar"] == [pytest.approx(0.71, abs=0.03), 1]


@pytest.mark.slow
@pytest.mark.real_figures
def test_subgroups_with_one_class_or_one_speaker_get_a_caveat(store):
    make_store(store)
    result = embedstore.sweep(
        store, target="ill", by="ill,speaker", ablate="phq", **FAST_SWEEP_OPTIONS
    )
    for scores in (*result["by"]["ill"].values(), *result["by"]["speaker"].values()):
        assert "uar" not in scores["speaker"]
        assert "one class" in scores["speaker"]["caveat"]
    assert {row["score"] for row in result["ablation"] if row["kind"] == "alone"} == {None}
    assert "[1.000, 1.000]" not in Path(result["report"]).read_text()

    result = embedstore.sweep(store, target="mood", by="speaker", **FAST_SWEEP_OPTIONS)
    speaker_scores = result["by"]["speaker"]["1"]["segment"]
    assert speaker_scores["intervals"] == {}
    assert "one speaker" in speaker_scores["caveat"]
