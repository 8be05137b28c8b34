"""Imported columns that reproduce the target. All values are synthetic."""

from types import SimpleNamespace

import numpy as np
import pytest

from embedstore import UsageError
from embedstore.heads.analysis.target_leakage import validate_imported_columns
from embedstore.message_log import MessageLog
from helpers.datasets import make_dataset

COUNT = 60
NOISE = np.random.default_rng(0).normal(size=COUNT)
BINARY = np.arange(COUNT) % 2
THREE_CLASSES = np.array(["a", "b", "c"])[np.arange(COUNT) % 3]
SCORES = np.arange(COUNT) % 25


def validate_column(labels, column, noise_column_count=20, allow=()):
    """Check `column` beside columns of noise, with a speaker for each label. Return the notes."""
    noise = np.random.default_rng(1).normal(size=(len(labels), noise_column_count))
    values = np.column_stack([column, noise]).astype(np.float32)
    features = SimpleNamespace(
        name="table",
        columns=["suspect", *map(str, range(noise_column_count))],
        spec=SimpleNamespace(identity={"allow": allow}),
        pooled=lambda layer, pooling, rows: values[rows],
    )
    notes = MessageLog()
    dataset = make_dataset([f"s{index}" for index in range(len(labels))], labels)
    validate_imported_columns(features, dataset, notes)
    return notes


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        pytest.param(BINARY, 7 - 3 * BINARY, id="rescaled"),
        pytest.param(BINARY[:6], BINARY[:6], id="tiny study"),
        pytest.param(BINARY[:12], np.r_[1, BINARY[1:12]], id="one error in a small study"),
        pytest.param(BINARY[:20], BINARY[:20] + 0.05 * NOISE[:20], id="noisy in a small study"),
        pytest.param(SCORES[:20] >= 10, SCORES[:20], id="score of a cut-off in a small study"),
        pytest.param(BINARY, BINARY + 0.2 * NOISE, id="noisy"),
        pytest.param(BINARY, np.where(np.arange(COUNT) < 5, 1 - BINARY, BINARY), id="five errors"),
        pytest.param(BINARY, np.where(BINARY, NOISE, np.nan), id="only for patients"),
        pytest.param(BINARY, np.where(BINARY, np.exp(2 * NOISE), 0), id="zero for controls"),
        pytest.param(THREE_CLASSES, np.array([5, 1, 3])[np.arange(COUNT) % 3], id="recoded"),
        pytest.param(THREE_CLASSES, THREE_CLASSES == "b", id="one-hot"),
        pytest.param(THREE_CLASSES == "b", np.arange(COUNT) % 3, id="merged classes"),
        pytest.param(SCORES >= 10, SCORES, id="score of a cut-off"),
        pytest.param(SCORES, SCORES >= 10, id="cut-off of a score"),
        pytest.param(SCORES, np.exp(SCORES / 2), id="monotonic"),
        pytest.param(SCORES, SCORES + 2 * NOISE, id="similar score"),
    ],
)
def test_column_that_reproduces_the_target_is_named(labels, column):
    with pytest.raises(UsageError, match="exclude='suspect'`"):
        validate_column(labels, column)


@pytest.mark.parametrize(
    ("labels", "column"), [(BINARY, 2 * BINARY + NOISE), (SCORES, SCORES + 7 * NOISE)]
)
def test_strong_measurement_passes(labels, column):
    assert validate_column(labels, column) == []


def test_measurement_that_happens_to_separate_a_small_study_gives_a_warning():
    column = np.sort(NOISE[:20])
    (note,) = validate_column(np.arange(20) // 10, column)
    assert "with 100% accuracy" in note


def test_chance_separation_in_a_tiny_study_passes():
    assert validate_column(BINARY[:8], NOISE[:8], noise_column_count=200) == []


def test_allowed_column_gives_a_warning():
    (note,) = validate_column(BINARY, BINARY + 0.1 * NOISE, allow=["suspect"])
    assert "'suspect'" in note
