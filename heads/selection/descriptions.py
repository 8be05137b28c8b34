"""Describe a sweep's candidates and selections for its result."""

from dataclasses import dataclass

import pandas as pd

from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.models.registry import CLASSICAL_HEADS
from embedstore.heads.results.models import CandidateScore, ModelDescription, SelectedModel
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.grid import CandidateGrid
from embedstore.heads.selection.grid_search import GridSearchResult
from embedstore.heads.selection.input_loader import HeadInputLoader
from embedstore.heads.selection.nested_cv import (
    EnsembleMember,
    ModelSelection,
    NestedSearch,
    collect_out_of_fold_predictions,
    to_prediction_values,
)


@dataclass(frozen=True)
class GridScores:
    """The out-of-fold results of every cell of a grid. The best of these scores is optimistic."""

    scores: list[CandidateScore]
    predictions: pd.DataFrame  # `id`, and one column of predicted labels per cell


def describe_selection(
    search: NestedSearch, loader: HeadInputLoader, selection: ModelSelection
) -> SelectedModel:
    members = [_describe_member(search, loader, member) for member in selection.members]
    if len(members) == 1:
        return {**members[0]}

    def join_distinct(values: list[str]) -> str:
        return " + ".join(dict.fromkeys(values))

    return {
        "model": join_distinct([member["model"] for member in members]),
        "head": join_distinct([member["head"] for member in members]),
        "pooling": join_distinct([member["pooling"] for member in members]),
        "input": join_distinct([member["input"] for member in members]),
        "setting": join_distinct([member["setting"] for member in members]),
        "approximation": None,
        "layers": None,
        "members": members,
    }


def score_grid(
    search: NestedSearch,
    loader: HeadInputLoader,
    grid: CandidateGrid,
    search_result: GridSearchResult,
    scorer: BootstrapScorer,
) -> GridScores:
    dataset = search.dataset
    scores = []
    label_columns = {}
    for cell, fold_results in search_result.results_by_cell.items():
        outer_results = fold_results[: len(search.plan.outer_folds)]
        test_values = [
            to_prediction_values(search.get_test_logits(result.fold, result.selection))
            for result in outer_results
        ]
        predictions = collect_out_of_fold_predictions(search.plan, test_values)
        candidate = outer_results[0].selection.members[0].candidate
        score: CandidateScore = {
            "model": loader.get_display_name(candidate.head_input.model),
            "head": candidate.head,
            "approximation": _describe_approximation(search, loader, candidate),
            "layers": list(candidate.head_input.layers),
            "pooling": candidate.head_input.pooling,
            "input": candidate.head_input.description,
            "role": "full" if cell in grid.candidates else "raced",
            **scorer.compute_primary_score(predictions),
        }
        if cell in grid.default_candidates:
            score["role"] = "default"
        if eliminated_count := sum(result.is_eliminated for result in outer_results):
            train_row_count = sum(len(search.plan.get_train_rows(r.fold)) for r in outer_results)
            full_row_count = sum(map(len, map(search.plan.get_train_rows, search.plan.outer_folds)))
            score["elimination"] = {
                "folds": eliminated_count,
                "total_folds": len(outer_results),
                "training_fraction": train_row_count / full_row_count,
            }
        if isinstance(cell, str):  # a head whose input differs between folds
            score["model"] = None
            score["layers"] = None
            score["input"] = "the layer that each fold chose"
        scores.append(score)
        column = f"{score['model'] or ''} | {score['head']} | {score['input']}"
        point_predictions = predictions.get_point_predictions(dataset.target)
        label_columns[column] = dataset.target.decode_labels(point_predictions).tolist()
    segment_ids = dataset.segments["id"].to_numpy()[predictions.rows]  # the same for every cell
    return GridScores(scores, pd.DataFrame({"id": segment_ids} | label_columns))


def _describe_member(
    search: NestedSearch, loader: HeadInputLoader, member: EnsembleMember
) -> ModelDescription:
    head_input, head = member.candidate
    return {
        "model": loader.get_display_name(head_input.model),
        "head": head,
        "approximation": _describe_approximation(search, loader, member.candidate),
        "layers": list(head_input.layers),
        "pooling": head_input.pooling,
        "input": head_input.description,
        "setting": search.fitter.get_setting_names(head)[member.setting_index],
    }


def _describe_approximation(
    search: NestedSearch, loader: HeadInputLoader, candidate: Candidate
) -> str | None:
    """Return the approximation that `candidate` uses on the largest training set, if any."""
    head = CLASSICAL_HEADS.get(candidate.head)
    if head is None:
        return None
    plan = search.plan
    row_count = max(len(plan.get_train_rows(fold)) for fold in plan.outer_folds)
    row_count *= 1 + len(loader.augmented_sets[candidate.head_input.model])
    return head.approximation if row_count > head.max_exact_rows else None
