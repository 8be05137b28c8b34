"""The training loop of a full phase, with early stopping and checkpoints for resuming."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from embedstore.encoders.nn.packing import copy_to_device
from embedstore.encoders.nn.regularization import RegularizationConfig
from embedstore.encoders.training import MicroBatchMemoryError
from embedstore.heads.finetuning.end_to_end_model import EndToEndModel, TrainingExample
from embedstore.heads.finetuning.options import FinetuneOptions
from embedstore.heads.models import networks
from embedstore.heads.models.batched_training import NeuralTrainingSet
from embedstore.message_log import logger
from embedstore.progress import track_progress
from embedstore.store import storage

CHECKPOINT_INTERVAL_SECONDS = 300.0  # bounds the work that is lost if the process is killed
_LAST_CHECKPOINT_FILENAME = "last"
_STATE_METADATA_KEY = "position"


class EpochLoss(NamedTuple):
    training: float
    validation: float


def find_best_epoch_index(losses: Sequence[EpochLoss]) -> int:
    return int(np.argmin([loss.validation for loss in losses]))


@dataclass
class TrainingState:
    """The progress of a full phase. Its JSON form is resume state, so the keys must not change."""

    epoch: int = 0  # the number of finished epochs
    step: int = 0  # the number of finished steps of the current epoch
    running_loss: float = 0.0  # those steps' term of the epoch's mean training loss
    losses: list[EpochLoss] = field(default_factory=list)

    def to_json(self) -> str:
        curve = [{"training": loss.training, "validation": loss.validation} for loss in self.losses]
        return json.dumps(
            {"epoch": self.epoch, "step": self.step, "loss": self.running_loss, "curve": curve}
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        record = json.loads(text)
        losses = [EpochLoss(point["training"], point["validation"]) for point in record["curve"]]
        return cls(record["epoch"], record["step"], record["loss"], losses)


class FullPhaseTrainer:
    """Trains `model`. Random draws depend only on `seed` and the step, so resuming is exact."""

    def __init__(
        self,
        model: EndToEndModel,
        options: FinetuneOptions,
        training_set: NeuralTrainingSet,
        checkpoint_directory: Path,
        seed: Sequence[int],
    ) -> None:
        self._model = model
        self._options = options
        self._training_set = training_set
        self._checkpoint_directory = checkpoint_directory
        self._seed = seed
        self._examples_per_step = options.batch * options.accumulate
        self._steps_per_epoch = math.ceil(len(training_set.rows) / self._examples_per_step)
        self._uses_gradient_checkpointing = options.gradient_checkpointing

    def train_epochs(
        self, epoch_count: int, compute_validation_loss: Callable[[], float], title: str
    ) -> list[EpochLoss]:
        """Train for up to `epoch_count` epochs, and leave the best epoch's weights in the model."""
        state = self._restore_last_checkpoint()
        remaining_steps = self._steps_per_epoch * (epoch_count - state.epoch) - state.step
        with track_progress(title, remaining_steps, "steps") as advance_progress:
            while state.epoch < epoch_count and not self._should_stop_early(state):
                self._train_remaining_steps(state, epoch_count, advance_progress)
                loss = EpochLoss(state.running_loss, compute_validation_loss())
                state = TrainingState(state.epoch + 1, losses=[*state.losses, loss])
                logger.info("%s, epoch %d: loss %.3f, validation %.3f", title, state.epoch, *loss)
                self._save_epoch_checkpoints(state)
        self._model.trainer.restore_state(load_file(self._get_best_checkpoint_path(state)))
        return state.losses

    def _should_stop_early(self, state: TrainingState) -> bool:
        if not state.losses:
            return False
        epochs_since_best = state.epoch - 1 - find_best_epoch_index(state.losses)
        return epochs_since_best >= self._options.patience

    def _train_remaining_steps(
        self, state: TrainingState, epoch_count: int, advance_progress: Callable[[float], None]
    ) -> None:
        """Finish the current epoch, updating `state` after each step."""
        example_count = len(self._training_set.rows)
        order = np.random.default_rng([*self._seed, state.epoch]).permutation(example_count)
        last_save_time = time.monotonic()
        while state.step < self._steps_per_epoch:
            start = state.step * self._examples_per_step
            loss = self._run_step(
                order[start : start + self._examples_per_step],
                self._compute_learning_rate_factor(state, epoch_count),
                (*self._seed, state.epoch, state.step),
            )
            state.running_loss += loss * self._examples_per_step / example_count
            state.step += 1
            advance_progress(1)
            if time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                self._save_last_checkpoint(state)
                last_save_time = time.monotonic()

    def _compute_learning_rate_factor(self, state: TrainingState, epoch_count: int) -> float:
        """Return the current factor of a linear warmup followed by a linear decay."""
        total_steps = self._steps_per_epoch * epoch_count
        warmup_steps = max(self._options.warmup * self._steps_per_epoch * epoch_count, 1)
        finished_steps = state.epoch * self._steps_per_epoch + state.step
        warmup_factor = (finished_steps + 1) / warmup_steps
        decay_factor = (total_steps - finished_steps) / max(total_steps - warmup_steps, 1)
        return min(warmup_factor, decay_factor, 1)

    def _run_step(
        self, example_indices: np.ndarray, learning_rate_factor: float, seed: Sequence[int]
    ) -> float:
        """Take one optimizer step, retrying with less memory for as long as that is possible."""
        model = self._model
        while True:
            try:
                with model.trainer.use_seed(*seed):
                    batch_losses = self._build_batch_losses(example_indices)
                    return model.trainer.run_step(batch_losses, learning_rate_factor)
            except MicroBatchMemoryError:
                if model.max_batch_size == 1 and self._uses_gradient_checkpointing:
                    raise
            if model.max_batch_size == 1:
                self._uses_gradient_checkpointing = True
            model.max_batch_size = max((model.max_batch_size or self._examples_per_step) // 2, 1)
            logger.warning(
                "Out of memory. Retrying the step in batches of at most %d, %s gradient "
                "checkpointing.",
                model.max_batch_size,
                "with" if self._uses_gradient_checkpointing else "without",
            )

    def _build_batch_losses(self, example_indices: np.ndarray) -> Iterator[Callable[[], Tensor]]:
        """Return a function for each batch of one step, which computes its term of the loss."""
        rows = self._training_set.rows
        examples = [self._model.sample_example(index, rows[index]) for index in example_indices]
        batches = self._model.iter_batches(examples)
        return (partial(self._compute_batch_loss, batch) for batch in batches)

    def _compute_batch_loss(self, batch: Sequence[TrainingExample]) -> Tensor:
        options = self._options
        device = self._model.device.torch_device
        indices = [example.example_index for example in batch]
        y = copy_to_device(self._training_set.y[indices], device)
        sample_weights = copy_to_device(self._training_set.sample_weights[indices], device)
        regularization = RegularizationConfig(
            options.dropout, options.layerdrop, options.time_mask, self._uses_gradient_checkpointing
        )
        row_losses = networks.compute_row_losses(self._model.forward(batch, regularization), y)
        return (row_losses * sample_weights).sum() / self._examples_per_step

    def _save_epoch_checkpoints(self, state: TrainingState) -> None:
        # The previous best is deleted last: until then, the stored state may still refer to it.
        best_path = self._get_best_checkpoint_path(state)
        if find_best_epoch_index(state.losses) == state.epoch - 1:
            tensors = self._model.trainer.export_state(include_optimizer=False)
            storage.write_atomically(best_path, partial(save_file, tensors))
        self._save_last_checkpoint(state)
        for path in set(self._checkpoint_directory.glob("best-*")) - {best_path}:
            path.unlink()

    def _save_last_checkpoint(self, state: TrainingState) -> None:
        tensors = self._model.trainer.export_state(include_optimizer=True)
        metadata = {_STATE_METADATA_KEY: state.to_json()}
        path = self._checkpoint_directory / _LAST_CHECKPOINT_FILENAME
        storage.write_atomically(path, partial(save_file, tensors, metadata=metadata))

    def _restore_last_checkpoint(self) -> TrainingState:
        """Load the last checkpoint into the model, if there is one, and return its state."""
        path = self._checkpoint_directory / _LAST_CHECKPOINT_FILENAME
        if not path.exists():
            return TrainingState()
        self._model.trainer.restore_state(load_file(path))
        with safe_open(path, "pt") as file:
            return TrainingState.from_json(file.metadata()[_STATE_METADATA_KEY])

    def _get_best_checkpoint_path(self, state: TrainingState) -> Path:
        return self._checkpoint_directory / f"best-{find_best_epoch_index(state.losses)}"
