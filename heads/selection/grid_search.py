"""The two-stage search over a sweep's grid: fit the cheap candidates, then race the slow ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from embedstore.heads.evaluation.splits import CVPlan, OuterFold
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.grid import CandidateGrid, list_feature_set_ids
from embedstore.heads.selection.modalities import select_headline_model
from embedstore.heads.selection.nested_cv import ModelSelection, NestedSearch, filter_candidates
from embedstore.heads.selection.racing import FoldResult, Race, estimate_race_seconds, run_races


@dataclass(frozen=True)
class GridSearchResult:
    """Each list has one entry per searched fold."""

    headline_selections: list[ModelSelection]  # among all candidates that were not eliminated
    results_by_cell: dict[Candidate | str, list[FoldResult]]  # str: one of `best_layer_heads`


def run_grid_search(
    search: NestedSearch,
    grid: CandidateGrid,
    folds: Sequence[OuterFold],
    *,
    score_eliminated: bool = True,
) -> GridSearchResult:
    """Fit both stages of `grid`, and select a model in each of `folds`.

    `score_eliminated` affects only `results_by_cell`. See `run_races`.
    """
    search.fit_candidates(dict.fromkeys(grid.candidates, folds))
    results_by_cell: dict[Candidate | str, list[FoldResult]] = {
        candidate: [FoldResult(fold, search.select_best_setting(fold, candidate)) for fold in folds]
        for candidate in grid.candidates
    }
    incumbents = [select_headline_model(search, grid, fold, grid.candidates) for fold in folds]
    if not (grid.challengers or grid.best_layer_heads):
        return GridSearchResult(incumbents, results_by_cell)

    challengers_by_fold = [
        _list_challengers(grid, _select_best_layer(search, grid, fold)) for fold in folds
    ]
    races = [
        Race(fold, incumbent, list(challengers.values()))
        for fold, incumbent, challengers in zip(folds, incumbents, challengers_by_fold, strict=True)
    ]
    estimated_seconds = _estimate_second_stage_seconds(grid, search.plan, folds)
    run_races(search, races, grid.costs, estimated_seconds, score_eliminated)
    for cell in challengers_by_fold[0]:
        if all(cell in challengers for challengers in challengers_by_fold):
            results_by_cell[cell] = [
                race.results[challengers[cell]]
                for race, challengers in zip(races, challengers_by_fold, strict=True)
            ]
    selections = [
        select_headline_model(search, grid, race.fold, [*grid.candidates, *race.survivors])
        for race in races
    ]
    return GridSearchResult(selections, results_by_cell)


def _select_best_layer(search: NestedSearch, grid: CandidateGrid, fold: OuterFold) -> HeadInput:
    """Return the best single-layer input of `fold`, or the best input if none has one layer."""
    candidates = [c for c in grid.candidates if len(c.head_input.layers) == 1] or grid.candidates
    (best_member,) = search.select_model(fold, candidates).members
    return best_member.candidate.head_input


def _list_challengers(
    grid: CandidateGrid, best_layer: HeadInput
) -> dict[Candidate | str, Candidate]:
    """Return the second-stage candidates of a fold whose best input is `best_layer`, by cell."""
    challengers: dict[Candidate | str, Candidate] = {c: c for c in grid.challengers}
    frame_input = replace(best_layer, pooling="mean", form="frames")
    for head in grid.best_layer_heads:
        if head != "attention":
            challengers[head] = Candidate(best_layer, head)
        elif frame_input in grid.attention_inputs:
            challengers[head] = Candidate(frame_input, head)
    return challengers


def select_per_feature_set(
    search: NestedSearch, grid: CandidateGrid
) -> dict[tuple[str, ...], list[ModelSelection]]:
    """Return each outer fold's first-stage selection for each feature set, and their ensemble."""
    folds = search.plan.outer_folds
    selections: dict[tuple[str, ...], list[ModelSelection]] = {}
    for feature_set_id in list_feature_set_ids(grid.candidates):
        candidates = filter_candidates(grid.candidates, feature_set_id)
        default_candidates = filter_candidates(grid.default_candidates, feature_set_id)
        selections[(feature_set_id,)] = [
            search.select_model(fold, candidates, default_candidates) for fold in folds
        ]
    if len(grid.default_candidates) > 1:
        selections[tuple(list_feature_set_ids(grid.default_candidates))] = [
            search.build_ensemble(fold, grid.candidates, grid.default_candidates) for fold in folds
        ]
    return selections


def estimate_search_seconds(grid: CandidateGrid, plan: CVPlan, folds: Sequence[OuterFold]) -> float:
    """Estimate the time of `run_grid_search`, which revises the progress total as it runs."""
    fit_indices = {index for fold in folds for index in fold.fit_indices}
    fits = [plan.fits[index] for index in fit_indices if len(plan.fits[index].scored_rows)]
    first_stage_seconds = sum(grid.costs.estimate_seconds(*c, fits) for c in grid.candidates)
    return first_stage_seconds + _estimate_second_stage_seconds(grid, plan, folds)


def _estimate_second_stage_seconds(
    grid: CandidateGrid, plan: CVPlan, folds: Sequence[OuterFold]
) -> float:
    # The last input is a single layer wherever `best_layer_heads` need one.
    challengers = _list_challengers(grid, grid.candidates[-1].head_input)
    return estimate_race_seconds(plan, folds, list(challengers.values()), grid.costs)
