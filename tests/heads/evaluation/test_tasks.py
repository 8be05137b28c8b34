"""`side_by_side`: a unit's tasks as one input."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedstore
from helpers.datasets import make_dataset, make_signal_store, make_store

SWEEP_OPTIONS = {"target": "ill", "heads": "ridge", "repeats": 1, "side_by_side": "task"}


def write_contrast_store(store, dropped_rows=()):
    """Write a store in which only the difference between a speaker's tasks shows `ill`."""
    table = pd.DataFrame({"speaker": np.arange(80) // 2, "task": ["read", "talk"] * 40})
    table["ill"] = table["speaker"] % 2
    table = table.drop(index=list(dropped_rows)).reset_index(drop=True)
    signal = np.where(table["task"] == "talk", 1, -1) * (2 * table["ill"] - 1)
    return make_signal_store(store, table, signal.to_numpy())


def get_score(result):
    return result["headline"]["speaker"]["accuracy"]


def test_contrast_between_tasks_is_learned_only_side_by_side(store):
    write_contrast_store(store)
    result = embedstore.sweep(store, **SWEEP_OPTIONS)
    assert get_score(result) == 1
    assert result["side_by_side"] == {"column": "task", "tasks": ["read", "talk"]}
    assert "concatenated" in Path(result["run"], "paper/methods.txt").read_text()
    assert get_score(embedstore.sweep(store, **SWEEP_OPTIONS | {"side_by_side": None})) < 0.75


def test_speakers_without_a_task_are_counted_by_class(store):
    result = embedstore.sweep(write_contrast_store(store, [2, 6, 9]), **SWEEP_OPTIONS)
    assert (
        "Leaving out 3 of 40 speakers without every task: 'read' is missing for 2; 'talk' is "
        "missing for 1."
    ) in result["notes"]
    (exclusion,) = result["exclusions"]
    assert exclusion["reason"] == "task"
    assert [counts["speakers"] for counts in exclusion["by_class"]] == [1, 2]


def test_task_that_most_speakers_lack_stops_the_sweep(store):
    with pytest.raises(embedstore.UsageError, match="30 of 40 lack one: 'read' is missing"):
        embedstore.sweep(write_contrast_store(store, range(0, 60, 2)), **SWEEP_OPTIONS)


def test_means_are_computed_for_each_visit_and_task():
    columns = {"visit": [1, 1, 1, 2, 2, 1, 1], "task": list("iaaaiai")}
    dataset = make_dataset(
        [0, 0, 0, 0, 0, 1, 1],
        [0, 0, 0, 1, 1, 0, 0],
        None,
        columns,
        unit="visit",
        side_by_side="task",
    )
    table = pd.DataFrame({"f": [1, 2, 4, 5, 6, np.nan, 8], "g": [1, np.nan, 4, 5, 6, 7, 8]})
    joined = dataset.tasks.concatenate_table(table)
    assert list(joined) == ["f (task a)", "g (task a)", "f (task i)", "g (task i)"]
    expected = [[3, 4, 1, 1]] * 3 + [[5, 5, 6, 6]] * 2 + [[np.nan, 7, 8, 8]] * 2
    np.testing.assert_array_equal(joined, expected)
    speaker_table = pd.DataFrame({"h": [0.1] * 5 + [0.3] * 2})
    assert list(dataset.tasks.concatenate_table(speaker_table)) == ["h"]


def test_named_features_have_statistics_for_each_task(store):
    make_store(store)
    segments = embedstore.open(store).segments
    noise = np.random.default_rng(0).normal(size=len(segments))
    pitch = 2.5 * segments["ill"] * (segments["task"] == "talk") + noise
    table = pd.DataFrame({"id": segments["id"], "pitch": pitch})
    embedstore.import_features(store, table, name="named", allow="pitch")
    effects = embedstore.sweep(store, model="named", **SWEEP_OPTIONS)["differences"]
    assert [effect["feature"] for effect in effects] == ["pitch (task talk)", "pitch (task read)"]
    assert effects[0]["q"] < 0.001
    assert effects[1]["q"] > 0.05


@pytest.mark.slow
def test_default_grid_runs_without_the_attention_head(store):
    options = SWEEP_OPTIONS | {"heads": None, "folds": 2}
    heads = {cell["head"] for cell in embedstore.sweep(make_store(store), **options)["grid"]}
    assert "weighted" in heads
    assert "attention" not in heads


@pytest.mark.parametrize(
    ("command", "options", "expected_message"),
    [
        ("train", {}, "cannot be saved"),
        ("sweep", {"split": "segment"}, "would test on the training inputs"),
        ("sweep", {"unit": "segment"}, "needs one ill for each speaker"),
        ("sweep", {"by": "task"}, "would separate segments"),
        ("sweep", {"ablate": "task"}, "would separate segments"),
        ("sweep", {"heads": "attention"}, "reads one segment's frames"),
        ("sweep", {"where": "task == talk"}, "needs 2 to 32 distinct values"),
    ],
)
def test_incompatible_option_is_refused(store, command, options, expected_message):
    with pytest.raises(embedstore.UsageError, match=expected_message):
        getattr(embedstore, command)(write_contrast_store(store), **SWEEP_OPTIONS | options)
