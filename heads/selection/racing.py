"""Racing: validate slow candidates on one inner fold at a time, and stop fitting those that lose.

Each outer fold runs its own race, on the validation losses of its own training speakers. Results
are never pooled across outer folds or repeats, where one fold's test speakers validate another.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from embedstore.heads.evaluation.splits import CVPlan, FitRows, InnerFolds, OuterFold
from embedstore.heads.selection.costs import FitCostModel
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.nested_cv import (
    IndexedFits,
    ModelSelection,
    NestedSearch,
    is_clearly_worse,
)

# An eliminated candidate is still refitted on the whole training set if that takes less than this.
_MAX_REFIT_SECONDS = 0.15
_EXPECTED_COST_RATIO = 0.6  # of all later rounds to the current one; only the progress bar uses it


class FoldResult(NamedTuple):
    """A candidate's best setting in an outer fold, and the fit that scores the test rows."""

    fold: OuterFold  # with the inner folds that ran, and the index of that fit
    selection: ModelSelection
    is_eliminated: bool = False


@dataclass
class Race:
    """The candidates that compete with `incumbent` in the outer `fold`."""

    fold: OuterFold
    incumbent: ModelSelection
    survivors: list[Candidate]
    results: dict[Candidate, FoldResult] = field(default_factory=dict)


def run_races(
    search: NestedSearch,
    races: Sequence[Race],
    costs: FitCostModel,
    estimated_seconds: float,
    score_eliminated: bool,
) -> None:
    """Reduce each race's `survivors` to those that ran on all inner folds, and fill its `results`.

    `estimated_seconds` is what the progress total includes for these races. Without
    `score_eliminated`, no fit is spent on scoring the test rows for an eliminated candidate.
    """
    fits = _extend_inner_fits(search.plan)
    inner_folds = sort_inner_folds(search.plan, [race.fold for race in races])

    def run_round(indices: Mapping[Candidate, list[int]], remaining_ratio: float) -> None:
        nonlocal estimated_seconds
        pending_fits = search.select_pending_fits(
            {candidate: {i: fits[i] for i in indices[candidate]} for candidate in indices}
        )
        seconds = _estimate_seconds(costs, pending_fits)
        if progress := search.fitter.progress:
            progress.tracker.total += seconds * (1 + remaining_ratio) - estimated_seconds
        estimated_seconds = seconds * remaining_ratio
        search.run_fits(pending_fits)

    for round_index in range(max(map(len, inner_folds))):
        partial_folds = [
            (race, replace(race.fold, inner_folds=order[: round_index + 1]))
            for race, order in zip(races, inner_folds, strict=True)
            if round_index < len(order) and race.survivors
        ]
        fit_indices = defaultdict(list)
        for race, partial_fold in partial_folds:
            for candidate in race.survivors:
                fit_indices[candidate].append(partial_fold.inner_folds[-1][0])
        run_round(fit_indices, _EXPECTED_COST_RATIO)
        for race, partial_fold in partial_folds:
            if len(partial_fold.inner_folds) < len(race.fold.inner_folds):
                _remove_losers(search, race, partial_fold)

    fit_indices = defaultdict(list)
    for race in races:
        for candidate in race.survivors:
            selection = search.select_best_setting(race.fold, candidate)
            race.results[candidate] = FoldResult(race.fold, selection)
        outer_fit = search.plan.fits[race.fold.fit_index]
        for candidate, result in race.results.items():
            is_quick = costs.estimate_seconds(*candidate, [outer_fit]) < _MAX_REFIT_SECONDS
            if not result.is_eliminated or (score_eliminated and is_quick):
                fit_indices[candidate].append(race.fold.fit_index)
            else:  # the model of its first inner fold has scored the test rows too
                first_fit_index, _ = result.fold.inner_folds[0]
                inner_fold = replace(result.fold, fit_index=first_fit_index)
                race.results[candidate] = result._replace(fold=inner_fold)
    run_round(fit_indices, 0)


def estimate_race_seconds(
    plan: CVPlan, folds: Sequence[OuterFold], candidates: Sequence[Candidate], costs: FitCostModel
) -> float:
    """Estimate the time of racing `candidates` in `folds`, before any result is known."""
    first_fits = [plan.fits[order[0][0]] for order in sort_inner_folds(plan, folds)]
    first_round_seconds = sum(costs.estimate_seconds(*c, first_fits) for c in candidates)
    return first_round_seconds * (1 + _EXPECTED_COST_RATIO)


def sort_inner_folds(plan: CVPlan, folds: Sequence[OuterFold]) -> list[InnerFolds]:
    """Order the inner folds of each of `folds`, so that two folds that share a fit use it together.

    With k folds, the fit without folds i and j has rank (i + j) mod k, as in a round-robin.
    """
    index_sums: dict[int, int] = defaultdict(int)
    for fold_index, fold in enumerate(plan.outer_folds):
        for fit_index, _ in fold.inner_folds:
            index_sums[fit_index] += fold_index
    fold_count = len(plan.first_repeat_folds)
    return [
        tuple(sorted(fold.inner_folds, key=lambda inner: index_sums[inner[0]] % fold_count))
        for fold in folds
    ]


def _remove_losers(search: NestedSearch, race: Race, partial_fold: OuterFold) -> None:
    """Keep those that lead the incumbent so far, and the best one unless it is clearly worse."""
    incumbent = search.evaluate_selection(partial_fold, race.incumbent)
    selections = {c: search.select_best_setting(partial_fold, c) for c in race.survivors}
    best = min(selections.values(), key=lambda selection: selection.loss)
    for candidate, selection in selections.items():
        is_close = not is_clearly_worse(selection.group_losses, incumbent.group_losses)
        if not (selection.loss < incumbent.loss or (selection is best and is_close)):
            race.survivors.remove(candidate)
            race.results[candidate] = FoldResult(partial_fold, selection, is_eliminated=True)


def _extend_inner_fits(plan: CVPlan) -> list[FitRows]:
    """Return `plan.fits`, with each inner fit also scoring the test rows of its outer folds."""
    fits = list(plan.fits)
    for fold in plan.outer_folds:
        for index, _ in fold.inner_folds:
            scored_rows = np.union1d(fits[index].scored_rows, fold.test_rows)
            fits[index] = replace(fits[index], scored_rows=scored_rows)
    return fits


def _estimate_seconds(costs: FitCostModel, fits: IndexedFits) -> float:
    return sum(costs.estimate_seconds(*candidate, fits[candidate].values()) for candidate in fits)
