"""Cross-validation plans: disjointness, stratification, columns of folds, and repeats."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedstore
from embedstore import UsageError
from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.message_log import MessageLog
from helpers.datasets import FAST_SWEEP_OPTIONS, make_dataset, make_store
from helpers.results import read_predictions

# 12 speakers with two segments each, and columns that could define their folds.
PAIRED_SPEAKERS = np.arange(24) // 2
SPLIT_COLUMNS = {
    "part": np.array(["Train"] * 12 + ["dev"] * 4 + ["test"] * 8),
    "fold": PAIRED_SPEAKERS // 4,
    "take": np.arange(24) % 2,
}


def build_speaker_plan(dataset, folds, seed=0, **options):
    return build_cv_plan(dataset, "speaker", folds, seed, MessageLog(), **options)


@pytest.fixture
def column_dataset():
    return make_dataset(PAIRED_SPEAKERS, PAIRED_SPEAKERS % 2, columns=SPLIT_COLUMNS)


@given(st.integers(0, 1000), st.sampled_from([2, 3, 5, 10, "loso", "6:2:2", "3:1"]), st.booleans())
def test_all_splits_are_disjoint_in_speakers_and_audio(seed, folds, has_speaker_labels):
    rng = np.random.default_rng(seed)
    speakers = np.repeat(np.arange(24), rng.integers(1, 9, 24))
    keys = np.arange(len(speakers))
    keys[rng.choice(len(keys), 3)] = rng.choice(len(keys), 3)
    y = speakers % 2 if has_speaker_labels else rng.integers(0, 2, len(speakers))
    plan = build_speaker_plan(make_dataset(speakers, y, keys), folds, seed, seen_speakers=["0"])

    def assert_disjoint(rows, other_rows):
        assert set(speakers[rows]).isdisjoint(speakers[other_rows])
        assert set(keys[rows]).isdisjoint(keys[other_rows])

    for fold in plan.outer_folds:
        assert_disjoint(plan.get_train_rows(fold), fold.test_rows)
        assert 0 not in speakers[np.r_[fold.test_rows, fold.validation_rows]]
        for fit_index, validation_rows in fold.inner_folds:
            assert_disjoint(plan.fits[fit_index].train_rows, np.r_[validation_rows, fold.test_rows])
            assert_disjoint(validation_rows, fold.test_rows)
    test_rows = np.concatenate([fold.test_rows for fold in plan.outer_folds])
    assert len(set(test_rows)) == len(test_rows)
    if ":" not in str(folds):
        assert len(set(speakers[test_rows])) >= 20


def test_folds_are_stratified_and_determined_by_the_seed():
    speakers = np.repeat(np.arange(50), np.arange(50) % 7 + 1)
    dataset = make_dataset(speakers, (speakers < 10).astype(int))

    def list_test_speakers(folds, seed):
        plan = build_speaker_plan(dataset, folds, seed)
        return [np.unique(speakers[fold.test_rows]).tolist() for fold in plan.outer_folds]

    def count_speakers_and_cases(folds):
        return [
            (len(test_speakers), sum(speaker < 10 for speaker in test_speakers))
            for test_speakers in list_test_speakers(folds, seed=0)
        ]

    assert count_speakers_and_cases(5) == [(10, 2)] * 5
    assert count_speakers_and_cases("8:1:1") == [(5, 1)]
    assert list_test_speakers(5, seed=0) == list_test_speakers(5, seed=0)
    assert list_test_speakers(5, seed=0) != list_test_speakers(5, seed=1)
    # One fit for each outer fold, one for each pair of them, and the final fit.
    assert len(build_speaker_plan(dataset, 5).fits) == 5 + 10 + 1


def test_segment_split_keeps_identical_audio_together():
    keys = np.arange(60) // 2
    plan = build_cv_plan(make_dataset(keys // 5, keys % 2, keys), "segment", 5, 0, MessageLog())
    for fold in plan.outer_folds:
        assert set(keys[fold.test_rows]).isdisjoint(keys[plan.get_train_rows(fold)])


def test_column_of_roles_gives_a_holdout_split(column_dataset):
    plan = build_speaker_plan(column_dataset, "part")
    (fold,) = plan.outer_folds
    roles = SPLIT_COLUMNS["part"]
    assert set(roles[plan.get_train_rows(fold)]) == {"Train"}
    assert set(roles[fold.validation_rows]) == {"dev"}
    assert set(roles[fold.test_rows]) == {"test"}


def test_column_of_folds_gives_cross_validation(column_dataset):
    plan = build_speaker_plan(column_dataset, "Fold")
    test_rows = [fold.test_rows.tolist() for fold in plan.outer_folds]
    assert test_rows == np.arange(24).reshape(3, 8).tolist()


def test_column_that_divides_speakers_is_rejected(column_dataset):
    with pytest.raises(UsageError, match="puts 12 speakers"):
        build_speaker_plan(column_dataset, "take")


def test_dev_set_is_scored_if_the_test_set_is_unlabeled():
    labels = pd.Series(PAIRED_SPEAKERS % 2).where(SPLIT_COLUMNS["part"] != "test")
    dataset = make_dataset(PAIRED_SPEAKERS, labels, columns=SPLIT_COLUMNS)
    notes = MessageLog()
    plan = build_cv_plan(dataset, "speaker", "part", 0, notes)
    assert plan.outer_folds[0].test_rows.tolist() == [12, 13, 14, 15]
    assert "scoring dev" in notes[0]


@pytest.mark.parametrize(
    "values",
    [
        ["train", "dev", "test", "excluded"],
        ["Train", "Train", "TEST", "tset"],
        ["train", "train", "unused", "other"],
        ["Discovery", "Discovery", "Validation", "excluded"],
        ["1", "2", "3", "unused"],
        ["train+dev", "train+dev", "test", "test"],
    ],
)
def test_column_of_roles_with_an_unknown_value_is_rejected(values):
    speakers = np.arange(24)
    dataset = make_dataset(speakers, speakers % 2, columns={"part": np.repeat(values, 6)})
    with pytest.raises(UsageError, match="trained on the test speakers"):
        build_speaker_plan(dataset, "part")


@pytest.mark.parametrize(
    ("values", "fold_count"),
    [
        (["training set", "Dev_1", "held-out"], 1),
        (["test1", "test2", "test3"], 3),
        (["test_A", "test_B", "test_C"], 3),
        (["TR", "DE", "FR"], 3),
    ],
)
def test_roles_are_distinguished_from_fold_names(values, fold_count):
    speakers = np.arange(24)
    dataset = make_dataset(speakers, speakers % 2, columns={"part": np.repeat(values, 8)})
    assert len(build_speaker_plan(dataset, "part").outer_folds) == fold_count


@pytest.mark.slow
@pytest.mark.real_figures
def test_small_study_repeats_cross_validation_and_counts_each_unit_once(store):
    make_store(store)
    options = {"target": "coin", **FAST_SWEEP_OPTIONS}
    single_repeat_result = embedstore.sweep(store, repeats=1, **options)
    result = embedstore.sweep(store, **options)
    assert result["repeats"] == 3
    assert len(result["chosen"]) == 5
    assert result["headline"]["speaker"]["count"] == 30
    pd.testing.assert_frame_equal(read_predictions(result), read_predictions(single_repeat_result))

    all_repeats = pd.read_parquet(Path(result["run"], "repeats.parquet"))
    accuracy = (all_repeats["truth"] == all_repeats["prediction"]).mean()
    assert len(all_repeats) == 3 * 240
    assert all_repeats.groupby("id")["fold"].nunique().max() > 1
    assert accuracy == pytest.approx(result["headline"]["segment"]["accuracy"])


def test_folds_from_a_column_are_not_repeated(store):
    make_store(store)
    result = embedstore.sweep(store, target="coin", folds="fold", **FAST_SWEEP_OPTIONS)
    assert result["repeats"] == 1
    with pytest.raises(UsageError, match="needs a number of folds"):
        embedstore.sweep(store, target="coin", folds="fold", repeats=2)


def test_audio_in_two_folds_of_a_column_is_kept_only_in_the_first():
    keys = np.r_[np.arange(23), 0]
    dataset = make_dataset(PAIRED_SPEAKERS, PAIRED_SPEAKERS % 2, keys, SPLIT_COLUMNS)
    plan = build_speaker_plan(dataset, "fold")
    assert plan.copied_rows.tolist() == [22, 23]
    assert max(fit.train_rows.max() for fit in plan.fits) == 21
    assert plan.outer_folds[-1].test_rows.max() == 21
