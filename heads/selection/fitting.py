"""Fit heads on training sets, and score held-out rows with them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedstore import defaults
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models.base import ClassicalHead, ModelArrays, iter_query_batches
from embedstore.heads.models.inputs import HeadInput, add_depth_axis
from embedstore.heads.models.registry import CLASSICAL_HEADS, EPOCH_GRID, HEAD_NAMES, NEURAL_HEADS
from embedstore.heads.selection.classical_fitting import ClassicalFitter
from embedstore.heads.selection.sweep_progress import SweepProgress
from embedstore.heads.selection.targets import (
    TARGET_MAPPING_KEYS,
    add_augmented_rows,
    prepare_neural_targets,
    restore_target_space,
)
from embedstore.option_names import format_option
from embedstore.store.storage import write_arrays

if TYPE_CHECKING:
    from torch import Tensor

_MAX_NEURAL_INPUT_BYTES = 400 << 20  # inputs of the neural heads that train as one batch


class Candidate(NamedTuple):
    """A model that a search may select."""

    head_input: HeadInput
    head: str


FitRequest = Mapping[Candidate, Sequence[FitRows]]


class _NeuralFit(NamedTuple):
    """A trained neural head, with one set of parameters per entry of `EPOCH_GRID`."""

    parameters: dict[str, "Tensor"]
    target_mapping: ModelArrays
    inputs: "Tensor"
    scored_rows: np.ndarray  # indices into `inputs`


def compute_cache_key(candidate: Candidate, y: np.ndarray, fits: Sequence[FitRows]) -> str:
    """Name the cached scores of `candidate`. Changing this makes interrupted sweeps refit."""
    head_input, head = candidate
    description = (
        f"(Input(model={head_input.model!r}, layers={head_input.layers!r}, "
        f"pooling={head_input.pooling!r}, form={head_input.form!r}), {head!r})"
    )
    digest = hashlib.sha256(description.encode() + y.tobytes())
    for fit in fits:
        digest.update(fit.train_rows.tobytes() + b"|" + fit.scored_rows.tobytes())
    return digest.hexdigest()[:24]


@dataclass(frozen=True)
class HeadFitter:
    """Fits candidates on subsets of one dataset, sharing work between heads and folds."""

    dataset: LabeledDataset
    # Returns the dataset's rows, optionally followed by augmented copies of all of them.
    # The copies are used for training and never scored.
    load_input: Callable[[HeadInput], np.ndarray]
    seed: int
    balance: bool = defaults.BALANCE
    device: str = defaults.DEVICE
    heads: Mapping[str, ClassicalHead] = field(default_factory=lambda: CLASSICAL_HEADS)
    cache_directory: Path | None = None  # for finished scores, so an interrupted sweep resumes
    progress: SweepProgress | None = None

    def get_setting_names(self, head: str) -> Sequence[str]:
        if head in NEURAL_HEADS:
            return [f"epochs={epoch_count}" for epoch_count in EPOCH_GRID]
        return self.heads[head].setting_names

    def fit_and_score(self, request: FitRequest) -> dict[Candidate, list[np.ndarray]]:
        """Return each candidate's (settings, scored rows, outputs) scores for each of its fits."""
        scores = {}
        pending = {}
        for candidate, fits in request.items():
            cache_path = self._get_cache_path(candidate, fits)
            if cache_path and cache_path.exists():
                with np.load(cache_path) as cached_scores:
                    scores[candidate] = list(cached_scores.values())
                if self.progress:
                    self.progress.skip_fits(*candidate, fits)
            else:
                pending[candidate] = fits
        for candidate, fit_scores in self._score_candidates(pending):
            scores[candidate] = fit_scores
            if cache_path := self._get_cache_path(candidate, request[candidate]):
                write_arrays(cache_path, {str(i): array for i, array in enumerate(fit_scores)})
        return scores

    def fit_candidate(self, candidate: Candidate, fit: FitRows) -> ModelArrays:
        """Fit `candidate` on `fit.train_rows`, and return a model for `predict_head_scores`."""
        head_input, head = candidate
        if head in NEURAL_HEADS:
            ((_, (model,)),) = self._fit_neural_heads(head, {candidate: [fit]}, _export_neural_fit)
            return model
        return self._classical_fitter.fit_model(self.load_input(head_input), head, fit)

    @property
    def _classical_fitter(self) -> ClassicalFitter:
        return ClassicalFitter(self.dataset, self.heads, self.seed, self.balance)

    def _report_fit(self, candidate: Candidate, fit: FitRows) -> None:
        if self.progress:
            self.progress.finish_fit(*candidate, fit)

    def _get_cache_path(self, candidate: Candidate, fits: Sequence[FitRows]) -> Path | None:
        # A scikit-learn estimator's name does not identify its hyperparameters.
        if self.cache_directory is None or candidate.head not in HEAD_NAMES:
            return None
        return self.cache_directory / f"{compute_cache_key(candidate, self.dataset.y, fits)}.npz"

    def _score_candidates(
        self, request: FitRequest
    ) -> Iterator[tuple[Candidate, list[np.ndarray]]]:
        """Yield each candidate's scores as soon as all of its fits are finished."""
        fits_by_input: dict[HeadInput, dict[str, Sequence[FitRows]]] = {}
        for (head_input, head), fits in request.items():
            if head not in NEURAL_HEADS:
                fits_by_input.setdefault(head_input, {})[head] = fits
        scores: dict[Candidate, dict[int, np.ndarray]] = {}  # by the index of the fit
        results = self._classical_fitter.iter_scores(fits_by_input, self.load_input)
        with closing(results):  # it limits the BLAS threads until then
            for head_input, head, fit_index, fit_scores in results:
                candidate = Candidate(head_input, head)
                fits = request[candidate]
                scores.setdefault(candidate, {})[fit_index] = fit_scores
                self._report_fit(candidate, fits[fit_index])
                if len(scores[candidate]) == len(fits):
                    yield candidate, [scores[candidate][index] for index in range(len(fits))]
        for head in NEURAL_HEADS:
            head_request = {key: fits for key, fits in request.items() if key.head == head}
            yield from self._fit_neural_heads(head, head_request, _score_neural_fit)

    def _fit_neural_heads[T](
        self, head: str, request: FitRequest, convert_fit: Callable[[_NeuralFit], T]
    ) -> Iterator[tuple[Candidate, list[T]]]:
        """Yield each candidate of `request` with `convert_fit` applied to each of its fits."""
        for input_group in self._iter_input_groups(request):
            import torch

            from embedstore.encoders.runtime.device import ComputeDevice

            device = ComputeDevice(self.device)
            hint = f"use fewer layers with {format_option('layers')}"
            with device.translate_oom_errors("for the torch heads", hint):
                group_request = {candidate: request[candidate] for candidate in input_group}
                inputs = torch.from_numpy(_pop_concatenated(input_group)).to(device.torch_device)
                yield from self._train_neural_group(head, inputs, group_request, convert_fit)
                del inputs

    def _iter_input_groups(
        self, candidates: Iterable[Candidate]
    ) -> Iterator[dict[Candidate, np.ndarray]]:
        """Load the inputs, grouping consecutive ones of the same shape within the memory budget."""
        group: dict[Candidate, np.ndarray] = {}
        group_shape = None
        for candidate in candidates:
            head_input, _ = candidate
            x = add_depth_axis(self.load_input(head_input))
            is_over_budget = (len(group) + 1) * x.nbytes > _MAX_NEURAL_INPUT_BYTES
            if group and (x.shape != group_shape or is_over_budget):
                yield group
                group = {}
            group[candidate] = x
            group_shape = x.shape
        if group:
            yield group

    def _train_neural_group[T](
        self,
        head: str,
        inputs: "Tensor",
        request: FitRequest,
        convert_fit: Callable[[_NeuralFit], T],
    ) -> Iterator[tuple[Candidate, list[T]]]:
        """Train all fits as one batch. `inputs` concatenates the candidates' inputs, in order."""
        from embedstore.heads.models import batched_training

        rows_per_input = len(inputs) // len(request)
        offsets = {candidate: index * rows_per_input for index, candidate in enumerate(request)}
        training_sets = []
        target_mappings = []
        for candidate, fits in request.items():
            for fit in fits:
                targets = prepare_neural_targets(self.dataset, fit.train_rows, self.balance)
                rows = fit.train_rows + offsets[candidate]
                augmented = add_augmented_rows(self.dataset, rows, targets, rows_per_input)
                training_sets.append(batched_training.NeuralTrainingSet(*augmented))
                target_mappings.append(targets.mapping)
        output_count = self.dataset.target.output_count
        initial_parameters = [
            batched_training.init_head(head, inputs, training_set, output_count, self.seed)
            for training_set in training_sets
        ]
        # One config, for a typical training set, keeps a fit independent of the rest of its batch.
        config = batched_training.OptimizerConfig.from_row_count(len(self.dataset) * 4 // 5)
        trained_parameters = batched_training.train_heads(
            inputs, training_sets, initial_parameters, config, EPOCH_GRID, self.seed
        )
        # Close the generator on errors too, because it limits torch to one thread until then.
        with closing(trained_parameters):
            trained_models = zip(trained_parameters, target_mappings, strict=True)
            for candidate, fits in request.items():
                results = []
                for fit in fits:
                    parameters, mapping = next(trained_models)
                    rows = fit.scored_rows + offsets[candidate]
                    results.append(convert_fit(_NeuralFit(parameters, mapping, inputs, rows)))
                    self._report_fit(candidate, fit)
                yield candidate, results


def _pop_concatenated(inputs: dict[Candidate, np.ndarray]) -> np.ndarray:
    """Concatenate the arrays of `inputs`, and empty it so that their memory is freed."""
    arrays = list(inputs.values())
    inputs.clear()
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _score_neural_fit(fit: _NeuralFit) -> np.ndarray:
    from embedstore.heads.models import networks

    scores = networks.predict(fit.parameters, fit.inputs, fit.scored_rows)
    return restore_target_space(scores, fit.target_mapping)


def _export_neural_fit(fit: _NeuralFit) -> ModelArrays:
    from embedstore.heads.models import networks

    return networks.convert_to_arrays(fit.parameters) | fit.target_mapping


def predict_head_scores(
    head: str,
    model: Mapping[str, Any],
    x: np.ndarray,
    heads: Mapping[str, ClassicalHead] = CLASSICAL_HEADS,
) -> np.ndarray:
    """Return the (settings, rows, outputs) scores of a fitted `model` for all rows of `x`."""
    rows = np.arange(len(x))
    if head in NEURAL_HEADS:
        import torch

        from embedstore.heads.models import networks

        parameters = {
            name: torch.from_numpy(array)
            for name, array in model.items()
            if name not in TARGET_MAPPING_KEYS
        }
        scores = networks.predict(parameters, add_depth_axis(x), rows)
    else:
        queries = iter_query_batches(x, rows, model)
        scores = np.concatenate([heads[head].predict_scores(model, query) for query in queries], 1)
    return restore_target_space(scores, model)
