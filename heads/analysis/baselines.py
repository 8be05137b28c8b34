"""Reference models that see no embedding: the trivial baseline, and models of other variables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import OutOfFoldPredictions
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.selection.fitting import Candidate, HeadFitter
from embedstore.heads.selection.nested_cv import (
    ModelSelection,
    NestedSearch,
    collect_out_of_fold_predictions,
)


class ControlModel(NamedTuple):
    """A fitted search, and the model that each of its outer folds selected."""

    search: NestedSearch
    selections: list[ModelSelection]

    def predict_out_of_fold(self) -> OutOfFoldPredictions:
        return self.search.predict_out_of_fold(self.selections)


def predict_baseline(dataset: LabeledDataset, plan: CVPlan) -> OutOfFoldPredictions:
    """Predict the class frequencies for every row or, for a numeric target, the training mean."""
    if dataset.target.classes:
        # The frequencies cover all units: a training set's majority class tends to be the
        # minority of its test set, which would put the baseline below chance.
        frequencies = compute_subset_baseline(dataset, np.arange(len(dataset))).values[0]
        fold_values = [np.tile(frequencies, (len(fold.test_rows), 1)) for fold in plan.outer_folds]
    else:
        fold_values = [
            np.full((len(fold.test_rows), 1), dataset.y[plan.get_train_rows(fold)].mean())
            for fold in plan.outer_folds
        ]
    return collect_out_of_fold_predictions(plan, fold_values)


def compute_subset_baseline(dataset: LabeledDataset, rows: np.ndarray) -> OutOfFoldPredictions:
    """Predict the class frequencies or the mean of the units of `rows` themselves.

    A subgroup may have fewer classes or a narrower range than the study, and so another baseline.
    """
    unit_labels = dataset.y[dataset.units.select_one_row_per_unit(rows)]
    if dataset.target.classes:
        values = np.bincount(unit_labels, minlength=dataset.target.output_count) / len(unit_labels)
    else:
        values = unit_labels.mean(keepdims=True)
    return OutOfFoldPredictions(rows, np.tile(values, (len(rows), 1)))


def fit_control_model(
    dataset: LabeledDataset,
    plan: CVPlan,
    variables: np.ndarray,
    heads: Sequence[str],
    *,
    seed: int,
    balance: bool,
    expanded_variables: np.ndarray | None = None,
) -> ControlModel:
    """Run the nested search of `plan` on `variables` (rows, columns) in place of embeddings.

    `heads` are classical heads, and the first is the default candidate. `expanded_variables` is
    an alternative input, such as one with nonlinear terms.
    """
    inputs = {HeadInput("control", (0,)): variables}
    if expanded_variables is not None:
        inputs[HeadInput("control", (1,))] = expanded_variables
    search = NestedSearch(HeadFitter(dataset, inputs.__getitem__, seed, balance), plan)
    candidates = [Candidate(head_input, head) for head_input in inputs for head in heads]
    search.fit_candidates(dict.fromkeys(candidates, plan.outer_folds))
    selections = [
        search.select_model(fold, candidates, candidates[:1]) for fold in plan.outer_folds
    ]
    return ControlModel(search, selections)
