"""Fit classical heads on many inputs and training sets, in one pool of threads."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from embedstore import parallel
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models.base import (
    MAX_REFERENCE_ROWS,
    ClassicalHead,
    HeadTrainingData,
    ModelArrays,
    iter_query_batches,
    standardize_features,
)
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.models.shared_gram import GramFunction, WeightedRows, iter_gram_functions
from embedstore.heads.selection.targets import (
    add_augmented_rows,
    prepare_targets,
    restore_target_space,
)

_MAX_CONCURRENT_FIT_BYTES = 2 << 30  # working memory of the fits that run in parallel


class FitScores(NamedTuple):
    head_input: HeadInput
    head: str
    fit_index: int  # among the fits that were requested for this input and head
    scores: np.ndarray  # (settings, scored rows, outputs)


class _LoadedInput(NamedTuple):
    head_input: HeadInput
    x: np.ndarray
    fits_by_head: Mapping[str, Sequence[FitRows]]


class _Task(NamedTuple):
    """Heads with the same input and rows, which share the standardization and the Gram matrix."""

    source: _LoadedInput
    fit: FitRows
    heads: list[tuple[str, int]]  # each with its index of `fit`
    compute_gram: GramFunction | None = None


@dataclass(frozen=True)
class ClassicalFitter:
    dataset: LabeledDataset
    heads: Mapping[str, ClassicalHead]
    seed: int
    balance: bool

    def fit_model(self, x: np.ndarray, head: str, fit: FitRows) -> ModelArrays:
        """Return the model of `head`, or an empty dict if the training set has one class."""
        with _limit_blas_threads(self._count_threads(x, [fit])):
            return self._fit_models(x, [head], fit).get(head, {})

    def iter_scores(
        self,
        fits_by_input: Mapping[HeadInput, Mapping[str, Sequence[FitRows]]],
        load_input: Callable[[HeadInput], np.ndarray],
    ) -> Generator[FitScores]:
        """Run the fits of each input's heads. An input is loaded just before its first fit."""

        def count_threads(source: _LoadedInput) -> int:
            return self._count_threads(source.x, [*chain(*source.fits_by_head.values())])

        sources = (
            _LoadedInput(head_input, load_input(head_input), fits_by_head)
            for head_input, fits_by_head in fits_by_input.items()
        )
        for thread_count, group in groupby(sources, count_threads):
            tasks = (task for source in group for task in self._iter_tasks(source, thread_count))
            with _limit_blas_threads(thread_count):
                for results in parallel.map_with_prefetch(self._run_task, tasks, thread_count):
                    yield from results

    def _count_threads(self, x: np.ndarray, fits: Sequence[FitRows]) -> int:
        """Return how many of `fits` can run in parallel within the memory budget."""
        row_count = max(len(fit.train_rows) for fit in fits) * len(x) // len(self.dataset)
        bytes_per_fit = 10 * row_count * x.shape[1] + 14 * min(row_count, MAX_REFERENCE_ROWS) ** 2
        return max(1, min(parallel.get_cpu_count(), _MAX_CONCURRENT_FIT_BYTES // bytes_per_fit))

    def _iter_tasks(self, source: _LoadedInput, thread_count: int) -> Iterator[_Task]:
        tasks: dict[tuple[int, bool], _Task] = {}
        for head, fits in source.fits_by_head.items():
            for index, fit in enumerate(fits):
                # A forest is slow and shares nothing, so other threads fit the rest meanwhile.
                key = (id(fit), head == "forest")
                tasks.setdefault(key, _Task(source, fit, [])).heads.append((head, index))
        gram_tasks = []
        for task in tasks.values():
            if any(self.heads[head].uses_gram_matrix for head, _ in task.heads):
                gram_tasks.append(task)
            else:
                yield task
        training_sets = [self._get_weighted_rows(task.fit, len(source.x)) for task in gram_tasks]
        gram_functions = iter_gram_functions(source.x, training_sets, thread_count)
        for task, compute_gram in zip(gram_tasks, gram_functions, strict=False):
            yield task._replace(compute_gram=compute_gram)

    def _get_weighted_rows(self, fit: FitRows, input_row_count: int) -> WeightedRows:
        targets = prepare_targets(self.dataset, fit.train_rows, self.balance)
        rows, _, weights = add_augmented_rows(
            self.dataset, fit.train_rows, targets, input_row_count
        )
        return WeightedRows(rows, weights)

    def _run_task(self, task: _Task) -> list[FitScores]:
        head_input, x, _ = task.source
        heads = list(dict(task.heads))
        models = self._fit_models(x, heads, task.fit, task.compute_gram)
        if models:
            scores = self._score_models(x, models, task.fit.scored_rows)
        else:
            scores = {head: self._score_single_class(head, task.fit) for head in heads}
        return [FitScores(head_input, head, index, scores[head]) for head, index in task.heads]

    def _fit_models(
        self,
        x: np.ndarray,
        heads: Sequence[str],
        fit: FitRows,
        compute_gram: GramFunction | None = None,
    ) -> dict[str, ModelArrays]:
        """Return each head's model, with the scaler and the target mapping.

        The result is empty if the training set has one class, as can happen in an inner fold.
        """
        targets = prepare_targets(self.dataset, fit.train_rows, self.balance)
        if targets.class_count == 1:
            return {}
        rows, y, weights = add_augmented_rows(self.dataset, fit.train_rows, targets, len(x))
        features, scaler = standardize_features(x, rows, weights)
        compute_scaled_gram = partial(compute_gram, scaler) if compute_gram else None
        data = HeadTrainingData(
            features, y, weights, targets.class_count, self.seed, compute_scaled_gram
        )
        return {head: self.heads[head].fit(data) | scaler | targets.mapping for head in heads}

    def _score_models(
        self, x: np.ndarray, models: Mapping[str, ModelArrays], rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        batches: dict[str, list[np.ndarray]] = {head: [] for head in models}
        # All models have the same scaler, so they share each batch and its distances.
        for query in iter_query_batches(x, rows, next(iter(models.values()))):
            for head, model in models.items():
                batches[head].append(self.heads[head].predict_scores(model, query))
        return {
            head: restore_target_space(np.concatenate(batches[head], axis=1), model)
            for head, model in models.items()
        }

    def _score_single_class(self, head: str, fit: FitRows) -> np.ndarray:
        """Return scores that predict the only class of `fit.train_rows`."""
        targets = prepare_targets(self.dataset, fit.train_rows, self.balance)
        shape = (len(self.heads[head].setting_names), len(fit.scored_rows), 1)
        return restore_target_space(np.zeros(shape), targets.mapping)


def _limit_blas_threads(fit_thread_count: int) -> AbstractContextManager[object]:
    # Parallel fits on one BLAS thread each are faster, and independent of the core count.
    return parallel.limit_blas_threads(max(1, parallel.get_cpu_count() // fit_thread_count))
