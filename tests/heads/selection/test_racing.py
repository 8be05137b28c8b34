"""Early elimination of slow candidates, and the default candidate."""

import numpy as np
import pandas as pd
import pytest
from synthetic import write_store

import embedstore
from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.selection import fitting, racing
from embedstore.heads.selection.costs import FeatureSetSize, FitCostModel
from embedstore.heads.selection.fitting import Candidate, HeadFitter
from embedstore.heads.selection.grid import CandidateGrid
from embedstore.heads.selection.grid_search import estimate_search_seconds, run_grid_search
from embedstore.heads.selection.nested_cv import NestedSearch
from embedstore.heads.selection.sweep_progress import SweepProgress
from embedstore.message_log import SilentMessageLog
from embedstore.progress import PERCENT, ProgressTracker
from helpers.datasets import make_dataset

SPEAKERS = np.arange(240) // 4
SIGNAL_INPUT = HeadInput("x", (0,))
NOISE_INPUT = HeadInput("x", (1,))
RIDGE = Candidate(SIGNAL_INPUT, "ridge")
SVM = Candidate(SIGNAL_INPUT, "svm")
LOSER = Candidate(NOISE_INPUT, "knn")


def make_search(is_linear, folds=5, repeats=1, flipped_rows=(), **fitter_options):
    """Return a search whose labels follow one feature, or the product of two."""
    x = np.random.default_rng(0).standard_normal((2, 240, 3), "f4")
    y = (x[0, :, 0] * (1 if is_linear else x[0, :, 1]) > 0).astype(int)
    dataset = make_dataset(SPEAKERS, y)
    plan = build_cv_plan(dataset, "speaker", folds, 0, SilentMessageLog(), repeats=repeats)
    y[list(flipped_rows)] ^= 1
    fitter = HeadFitter(
        make_dataset(SPEAKERS, y), lambda head_input: x[head_input.layers[0]], 0, **fitter_options
    )
    return NestedSearch(fitter, plan)


GRID = CandidateGrid(
    [RIDGE], {}, FitCostModel({"x": FeatureSetSize(3, 0)}), [RIDGE], [SVM, LOSER], [], frozenset()
)


def run_search(search):
    return run_grid_search(search, GRID, search.plan.outer_folds)


def test_clear_loser_runs_on_one_inner_fold_and_neighboring_folds_share_that_fit(monkeypatch):
    monkeypatch.setattr(racing, "_MAX_REFIT_SECONDS", 0)
    fitted_candidates = []
    monkeypatch.setattr(HeadFitter, "_report_fit", lambda _, c, fit: fitted_candidates.append(c))
    results = run_search(make_search(is_linear=True)).results_by_cell[LOSER]
    assert [result.is_eliminated for result in results] == [True] * 5
    assert fitted_candidates.count(LOSER) == 3
    assert fitted_candidates.count(RIDGE) == 15


def test_better_challenger_is_selected_as_without_elimination():
    search = make_search(is_linear=False)
    selections = run_search(search).headline_selections
    folds = search.plan.outer_folds
    exhaustive_search = make_search(is_linear=False)
    exhaustive_search.fit_candidates(dict.fromkeys([RIDGE, SVM, LOSER], folds))
    for fold, selection in zip(folds, selections, strict=True):
        expected = exhaustive_search.select_model(fold, [RIDGE, SVM, LOSER], [RIDGE])
        assert selection.members == expected.members
        assert selection.members[0].candidate == SVM


@pytest.mark.parametrize("fold_index", [0, 7])
@pytest.mark.slow
def test_test_labels_do_not_affect_the_race_of_their_fold_in_any_repeat(fold_index):
    search = make_search(is_linear=True, repeats=2)
    test_rows = search.plan.outer_folds[fold_index].test_rows
    flipped_search = make_search(is_linear=True, repeats=2, flipped_rows=test_rows)
    original = run_search(search)
    flipped = run_search(flipped_search)
    for cell, results in original.results_by_cell.items():
        flipped_result = flipped.results_by_cell[cell][fold_index]
        assert flipped_result.is_eliminated == results[fold_index].is_eliminated
        assert flipped_result.selection.loss == results[fold_index].selection.loss
    selection = original.headline_selections[fold_index]
    assert flipped.headline_selections[fold_index].members == selection.members


@pytest.mark.parametrize("folds", [5, 2, 12, "8:2"])
@pytest.mark.parametrize("max_refit_seconds", [0, 1])
@pytest.mark.slow
def test_eliminated_candidate_is_tested_with_a_model_that_excludes_the_test_rows(
    monkeypatch, folds, max_refit_seconds
):
    monkeypatch.setattr(racing, "_MAX_REFIT_SECONDS", max_refit_seconds)
    search = make_search(is_linear=True, folds=folds)
    results = run_search(search).results_by_cell[LOSER]
    for outer_fold, (fold, selection, _) in zip(search.plan.outer_folds, results, strict=True):
        assert (fold.fit_index == outer_fold.fit_index) == bool(max_refit_seconds)
        train_rows = search.plan.get_train_rows(fold)
        assert not np.isin(train_rows, fold.test_rows).any()
        scores = search.fitter.fit_and_score({LOSER: [fitting.FitRows(train_rows, fold.test_rows)]})
        expected = selection.combine_logits(scores[LOSER])
        np.testing.assert_allclose(search.get_test_logits(fold, selection), expected, atol=1e-5)


def test_progress_ends_at_its_total_and_a_resumed_race_fits_nothing(tmp_path):
    trackers = []
    for _ in range(2):
        tracker = ProgressTracker("", 0, PERCENT, writes_log=False)
        progress = SweepProgress(tracker, GRID.costs)
        search = make_search(is_linear=False, progress=progress, cache_directory=tmp_path)
        tracker.total = estimate_search_seconds(GRID, search.plan, search.plan.outer_folds)
        run_search(search)
        assert tracker.total == pytest.approx(tracker.completed, abs=1e-9)
        trackers.append(tracker)
    assert trackers[0].completed > 0
    assert trackers[1].completed == 0


@pytest.fixture(scope="module")
def spread_signal_store(tmp_path_factory):
    """A store with a signal that is weak in each of its 7 layers, and strong in all together."""
    speakers = np.arange(120)
    table = pd.DataFrame({"speaker": speakers, "ill": speakers % 2})
    vectors = np.random.default_rng(0).standard_normal((120, 7, 3, 2), "f4")
    vectors += np.float32(0.6 * table["ill"]).reshape(-1, 1, 1, 1)
    return write_store(tmp_path_factory.mktemp("spread") / "store", table, vectors)


@pytest.mark.parametrize(
    ("options", "head", "head_input"),
    [
        ({"heads": "ridge"}, "ridge", "mean+std of layers 0:5 joined"),
        ({"heads": "knn,lda"}, "lda", "mean+std of layers 0:5 joined"),
        ({"heads": "ridge", "pooling": "max"}, "ridge", "max of layers 0:5 joined"),
    ],
)
def test_named_heads_keep_the_all_layers_input(spread_signal_store, options, head, head_input):
    result = embedstore.sweep(spread_signal_store, target="ill", repeats=1, folds=4, **options)
    assert {model["input"] for model in result["chosen"]} == {head_input}
    (default_cell,) = [cell for cell in result["grid"] if cell["role"] != "full"]
    assert default_cell["role"] == "default"
    assert (default_cell["head"], default_cell["input"]) == (head, head_input)


def test_frameless_feature_set_offers_only_its_mean(store):
    table = pd.DataFrame({"speaker": range(20), "ill": [0, 1] * 10})
    vectors = np.random.default_rng(0).standard_normal((20, 1, 3, 4), "f4")
    write_store(store, table, vectors, extra={"frameless": True})
    options = {"target": "ill", "folds": "3:1:1"}
    result = embedstore.sweep(store, heads="ridge,attention", pooling="max", layers=6, **options)
    assert [(cell["head"], cell["pooling"]) for cell in result["grid"]] == [("ridge", "mean")]
    with pytest.raises(embedstore.UsageError, match="needs frames"):
        embedstore.sweep(store, heads="attention", **options)
