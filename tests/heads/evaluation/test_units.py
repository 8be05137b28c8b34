"""Whether a segment, a speaker or a visit gets one prediction."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic import write_store

import embedstore
from embedstore import UsageError
from embedstore.heads.analysis.permutation import permute_labels
from helpers.datasets import FAST_SWEEP_OPTIONS, make_dataset
from helpers.results import has_note, read_predictions

# 20 speakers, each with three visits of 6, 2 and 1 segments, and a label for each visit.
SPEAKERS = np.arange(180) // 9
VISITS = np.tile([1, 1, 1, 1, 1, 1, 2, 2, 3], 20)
VISIT_LABELS = np.random.default_rng(0).integers(0, 2, (20, 4))[SPEAKERS, VISITS]


def write_separable_store(path, table, signal):
    """Write a store whose vectors encode `signal` strongly."""
    vectors = np.random.default_rng(0).normal(size=(len(table), 3, 3, 8))
    vectors[..., :3] += 4 * np.asarray(signal)[:, None, None, None]
    return write_store(path, table, np.float32(vectors))


@pytest.fixture
def visit_store(store):
    table = pd.DataFrame({"speaker": SPEAKERS, "visit": VISITS, "ill": VISIT_LABELS})
    return write_separable_store(store, table, VISIT_LABELS)


@pytest.mark.real_figures
def test_one_inconsistent_speaker_label_requires_an_explicit_unit(store):
    speakers = np.arange(96) // 4
    table = pd.DataFrame({"speaker": speakers, "ill": speakers % 2})
    table.loc[9, "ill"] = 1
    write_separable_store(store, table, speakers % 2)
    for command in (embedstore.sweep, embedstore.train, embedstore.finetune):
        with pytest.raises(UsageError, match=r"speaker '2' has 1 in 'synthetic/9'.*unit='segment'"):
            command(store, target="ill")
    with pytest.raises(UsageError, match="one ill for each speaker"):
        embedstore.sweep(store, target="ill", unit="speaker")

    result = embedstore.sweep(
        store, target="ill", unit="segment", permutations=19, **FAST_SWEEP_OPTIONS
    )
    assert result["headline"]["unit"] == result["headline"]["segment"]
    assert result["permutation"]["p"] == 0.05
    assert result["permutation"]["mean"] < 0.65


def test_rare_event_is_scored_by_segment():
    labels = np.isin(np.arange(96), [0, 5, 10]).astype(int)
    assert make_dataset(np.arange(96) // 4, labels).units.level == "segment"


@pytest.mark.slow
@pytest.mark.real_figures
def test_visits_are_scored_once_and_split_by_speaker(visit_store):
    options = {"target": "ill", **FAST_SWEEP_OPTIONS}
    segment_result = embedstore.sweep(visit_store, **options)
    assert has_note(segment_result, "pass `unit='visit'`")

    result = embedstore.sweep(visit_store, unit="Visit", permutations=19, **options)
    assert result["level"] == "unit"
    assert result["unit"] == "visit"
    assert result["headline"]["unit"]["count"] == 60
    assert np.sum(result["headline"]["unit"]["confusion"]) == 60
    assert result["permutation"]["p"] == 0.05
    assert (read_predictions(result).groupby("speaker")["fold"].nunique() == 1).all()
    assert "for each visit" in Path(result["report"]).read_text()

    other_result = embedstore.sweep(visit_store, unit="visit", seed=1, **options)
    _, overview = embedstore.runs(visit_store, [result["run"], other_result["run"]])["runs"]
    expected = other_result["headline"]["unit"]["uar"] - result["headline"]["unit"]["uar"]
    assert overview["difference"]["score"] == pytest.approx(expected)
    with pytest.raises(UsageError, match="the same `unit`"):
        embedstore.runs(visit_store, [result["run"], segment_result["run"]])


def test_visits_have_equal_sample_weights():
    dataset = make_dataset(SPEAKERS, VISIT_LABELS, unit="visit", columns={"visit": VISITS})
    weights = pd.Series(dataset.compute_sample_weights(np.arange(180), balance=False))
    np.testing.assert_allclose(weights.groupby(dataset.units.indices).sum(), 3)


def test_permuted_labels_are_constant_within_a_visit():
    dataset = make_dataset(SPEAKERS, VISIT_LABELS, unit="visit", columns={"visit": VISITS})
    permuted_labels = pd.Series(permute_labels(dataset, np.random.default_rng(0)))
    assert (permuted_labels.groupby(dataset.units.indices).nunique() == 1).all()
