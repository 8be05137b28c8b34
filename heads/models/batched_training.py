"""Train many neural heads, on different layers and folds, as one batch.

All heads read from one `inputs` tensor of shape (rows, depth, width).
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from embedstore import parallel
from embedstore.encoders.runtime.threads import use_single_thread
from embedstore.heads.models import networks

_SCALER_SAMPLE_ELEMENTS = 4_000_000  # the scaler is fitted on about this many values
_MIN_SCALER_SAMPLE_ROWS = 512
_MAX_THREADS = 8  # more would contend for the GIL
_MAX_STEP_ELEMENTS = {"cpu": 1_000_000, "cuda": 400_000_000}  # keeps a step's data in the cache


@dataclass(frozen=True)
class NeuralTrainingSet:
    rows: np.ndarray  # indices into the inputs
    y: np.ndarray
    sample_weights: np.ndarray


@dataclass(frozen=True)
class OptimizerConfig:
    batch_size: int
    steps_per_epoch: int
    learning_rate: float = networks.LEARNING_RATE

    @classmethod
    def from_row_count(cls, row_count: int, learning_rate: float = networks.LEARNING_RATE) -> Self:
        """Choose a batch size that gives 40 to about 80 steps per epoch."""
        batch_size = int(np.clip(2 ** round(np.log2(row_count / 64)), 16, 1024))
        return cls(batch_size, max(40, math.ceil(row_count / batch_size)), learning_rate)


class _AdamW:
    """`torch.optim.AdamW` through its functional form. The class takes 2 s to import dynamo."""

    def __init__(self, parameters: dict[str, Tensor], learning_rate: float) -> None:
        self.gradients = {
            name: torch.zeros_like(tensor)
            for name, tensor in parameters.items()
            if name not in networks.SCALER_KEYS
        }
        # By learning rate, each tensor with its gradient, two moments and step count.
        self._states: dict[float, list[tuple[Tensor, ...]]] = {}
        for name, gradient in self.gradients.items():
            moments = (torch.zeros_like(gradient), torch.zeros_like(gradient))
            state = (parameters[name], gradient, *moments, gradient.new_zeros(()))
            rate = networks.scale_learning_rate(name, learning_rate)
            self._states.setdefault(rate, []).append(state)

    def step(self) -> None:
        for learning_rate, states in self._states.items():
            tensors, gradients, means, squares, step_counts = map(list, zip(*states, strict=True))
            adamw(
                tensors,
                gradients,
                means,
                squares,
                [],
                step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=networks.WEIGHT_DECAY,
                eps=1e-8,
                maximize=False,
            )


@use_single_thread()
def init_head(
    head: str, inputs: Tensor, training_set: NeuralTrainingSet, output_count: int, seed: int
) -> dict[str, Tensor]:
    """Return one untrained model's parameters, with a scaler fitted on `training_set`."""
    sample_size = max(_MIN_SCALER_SAMPLE_ROWS, _SCALER_SAMPLE_ELEMENTS // inputs[0].numel())
    stride = math.ceil(len(training_set.rows) / sample_size)
    sample = inputs[torch.as_tensor(training_set.rows[::stride])].float().cpu()
    sample_weights = torch.as_tensor(training_set.sample_weights[::stride]).float()
    scaler = networks.fit_scaler(head, sample, sample_weights)
    _, depth, width = inputs.shape
    return networks.init_parameters(head, depth, width, output_count, seed) | scaler


def train_heads(
    inputs: Tensor,
    training_sets: Sequence[NeuralTrainingSet],
    initial_parameters: Sequence[dict[str, Tensor]],
    config: OptimizerConfig,
    snapshot_epochs: Sequence[int],
    seed: int,
) -> Generator[dict[str, Tensor], None, None]:
    """Train one model per training set, and yield its parameters after each of `snapshot_epochs`.

    The snapshots are stacked along a leading axis. A model's batches and dropout masks depend only
    on `seed` and its training set, so its result does not depend on the other models. Until the
    generator is closed, torch is limited to one thread.
    """

    def train_group(model_indices: np.ndarray) -> list[dict[str, Tensor]]:
        group_sets = [training_sets[index] for index in model_indices]
        stacked = _stack_parameters([initial_parameters[index] for index in model_indices])
        parameters = {name: tensor.detach().to(inputs.device) for name, tensor in stacked.items()}
        snapshots = list(
            _train_stacked_models(inputs, group_sets, parameters, config, snapshot_epochs, seed)
        )
        return [
            _stack_parameters([_select_model(snapshot, index) for snapshot in snapshots])
            for index in range(len(model_indices))
        ]

    model_count = len(training_sets)
    parameter_count = sum(tensor.numel() for tensor in initial_parameters[0].values())
    step_elements = config.batch_size * inputs[0].numel() + 2 * parameter_count
    max_group_size = max(1, _MAX_STEP_ELEMENTS[inputs.device.type] // step_elements)
    min_group_count = math.ceil(model_count / max_group_size)
    thread_count = min(parallel.get_cpu_count(), _MAX_THREADS, model_count) if inputs.is_cpu else 1
    # Each group trains on one thread. A multiple of the thread count leaves no thread idle.
    group_count = min(math.ceil(min_group_count / thread_count) * thread_count, model_count)
    groups = np.array_split(np.arange(model_count), group_count)
    with use_single_thread():
        trained_groups = (
            parallel.map_with_prefetch(train_group, groups, thread_count)
            if thread_count > 1
            else map(train_group, groups)
        )
        for trained_models in trained_groups:
            yield from trained_models


def _stack_parameters(models: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([model[name] for model in models]) for name in models[0]}


def _select_model(parameters: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    return {name: tensor[index] for name, tensor in parameters.items()}


def _train_stacked_models(
    inputs: Tensor,
    training_sets: Sequence[NeuralTrainingSet],
    parameters: dict[str, Tensor],
    config: OptimizerConfig,
    snapshot_epochs: Sequence[int],
    seed: int,
) -> Iterator[dict[str, Tensor]]:
    """Train `parameters` in place, and yield a copy after each of `snapshot_epochs`."""
    optimizer = _AdamW(parameters, config.learning_rate)
    dropout_rng = np.random.default_rng([seed, 1])
    mask_shape = (config.batch_size, parameters["weight"].shape[-1])
    rng = np.random.default_rng(seed)
    batch = inputs.new_empty(len(training_sets) * config.batch_size, *inputs.shape[1:])
    is_float32 = batch.dtype == torch.float32
    float_batch = batch if is_float32 else torch.empty_like(batch, dtype=torch.float32)
    for epoch in range(1, max(snapshot_epochs) + 1):
        epoch_rows, epoch_y = _sample_epoch(training_sets, config, rng)
        dropout_masks: Iterable[Tensor] = (
            _sample_dropout_mask(mask_shape, dropout_rng) for _ in range(config.steps_per_epoch)
        )
        if not inputs.is_cpu:  # a host-to-device copy synchronizes, so do one per epoch
            dropout_masks = torch.stack(list(dropout_masks)).to(inputs.device)
        for rows, y, dropout_mask in zip(
            epoch_rows.to(inputs.device), epoch_y.to(inputs.device), dropout_masks, strict=True
        ):
            torch.index_select(inputs, 0, rows.view(-1), out=batch)
            if not is_float32:
                float_batch.copy_(batch)
            x = float_batch.unflatten(0, rows.shape)
            networks.fill_gradients(optimizer.gradients, parameters, x, y, dropout_mask)
            optimizer.step()
        if epoch in snapshot_epochs:
            yield {name: tensor.clone() for name, tensor in parameters.items()}


def _sample_dropout_mask(shape: tuple[int, int], rng: np.random.Generator) -> Tensor:
    """Return one scaled mask for all models. `torch.rand` would cost more than the matmuls."""
    size = math.prod(shape)
    draws = rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)[:size].reshape(shape)
    is_kept = draws >= round(networks.DROPOUT_PROBABILITY * 2**16)
    return torch.from_numpy(is_kept * np.float32(1 / (1 - networks.DROPOUT_PROBABILITY)))


def _sample_epoch(
    training_sets: Sequence[NeuralTrainingSet], config: OptimizerConfig, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return one epoch's rows and targets, each of shape (steps, models, batch size).

    This is systematic sampling: each row's frequency is proportional to its weight.
    """
    sample_count = config.steps_per_epoch * config.batch_size
    quantiles = (np.arange(sample_count) + rng.random()) / sample_count * (1 - 1e-9)
    order = rng.permutation(sample_count).reshape(config.steps_per_epoch, -1)
    rows_by_model = []
    y_by_model = []
    for training_set in training_sets:
        cdf = np.cumsum(training_set.sample_weights) / training_set.sample_weights.sum()
        indices = np.searchsorted(cdf, quantiles)[order]
        rows_by_model.append(training_set.rows[indices])
        y_by_model.append(training_set.y[indices])
    rows = torch.as_tensor(np.stack(rows_by_model, 1))
    y = torch.as_tensor(np.stack(y_by_model, 1))
    return rows, y.float() if y.is_floating_point() else y
