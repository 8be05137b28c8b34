"""The schedule of one fold. Each phase continues from the previous one, and is validated."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from embedstore.encoders.checkpoint import Checkpoint, find_checkpoint
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.saving import save_encoder
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.heads.evaluation.metrics import (
    BootstrapScorer,
    OutOfFoldPredictions,
    get_primary_metric,
)
from embedstore.heads.finetuning.end_to_end_model import EndToEndModel, load_trainable_network
from embedstore.heads.finetuning.full_phase import (
    EpochLoss,
    FullPhaseTrainer,
    find_best_epoch_index,
)
from embedstore.heads.finetuning.options import TrainingPhase
from embedstore.heads.finetuning.task import FinetuneTask
from embedstore.heads.models import batched_training, networks
from embedstore.heads.models.base import ModelArrays
from embedstore.heads.results.models import EpochLosses
from embedstore.heads.selection.fitting import predict_head_scores
from embedstore.heads.selection.nested_cv import to_prediction_values
from embedstore.heads.selection.targets import prepare_neural_targets, restore_target_space
from embedstore.heads.selection.validation_loss import SettingEvaluation, evaluate_settings
from embedstore.option_names import format_option
from embedstore.store import overlap, storage
from embedstore.store.features import Features


@dataclass(frozen=True)
class PhaseResult:
    """A finished phase. Its JSON form is resume state, so the keys must not change."""

    number: int  # in the schedule, from 1
    kind: str
    best_epoch: int  # from 1
    feature_set_id: str  # the features that the phase's head reads
    encoder_directory: str | None  # relative to the fold's directory; None if pretrained
    loss: float  # on the validation rows, like `score`
    score: float
    inverse_temperature: float
    curve: list[EpochLosses]

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "epochs": len(self.curve),
            "kept_epoch": self.best_epoch,
            "feature_set": self.feature_set_id,
            "encoder": self.encoder_directory,
            "loss": self.loss,
            "score": self.score,
            "sharpness": self.inverse_temperature,
            "curve": self.curve,
        }

    @classmethod
    def from_json(cls, number: int, record: dict[str, Any]) -> Self:
        return cls(
            number=number,
            kind=record["kind"],
            best_epoch=record["kept_epoch"],
            feature_set_id=record["feature_set"],
            encoder_directory=record["encoder"],
            loss=record["loss"],
            score=record["score"],
            inverse_temperature=record["sharpness"],
            curve=record["curve"],
        )


class _TrainedHead(NamedTuple):
    parameters: dict[str, Tensor]  # of the best epoch, with a model axis of length 1
    losses: list[EpochLoss]


class ScheduleRunner:
    """Runs the phases of `task` on one training and validation set, and resumes finished ones."""

    def __init__(
        self,
        task: FinetuneTask,
        train_rows: np.ndarray,
        validation_rows: np.ndarray,
        *,
        output_directory: Path,
        work_directory: Path,
        feature_set_prefix: str,
        progress_prefix: str,
    ) -> None:
        """A full phase N saves `output_directory/encoder-N`, named `feature_set_prefix-N`."""
        self.task = task
        self.train_rows = train_rows
        self.output_directory = output_directory
        self._validation_rows = validation_rows
        self._work_directory = work_directory
        self._feature_set_prefix = feature_set_prefix
        self._progress_prefix = progress_prefix
        self._targets = prepare_neural_targets(task.dataset, train_rows, task.options.balance)
        self._training_set = batched_training.NeuralTrainingSet(
            train_rows, self._targets.y, self._targets.sample_weights
        )

    def run_phases(self) -> list[PhaseResult]:
        results: list[PhaseResult] = []
        for number, phase in enumerate(self.task.options.phases, 1):
            record_path = self._work_directory / f"phase-{number}.json"
            if not record_path.exists():
                result, head_arrays = self._run_phase(
                    number, phase, results[-1] if results else None
                )
                storage.write_arrays(record_path.with_suffix(".npz"), head_arrays)
                storage.write_json(record_path, result.to_json())
            storage.delete_published(self._get_checkpoint_directory(number))
            results.append(PhaseResult.from_json(number, json.loads(record_path.read_bytes())))
        return results

    def load_head(self, phase_number: int) -> ModelArrays:
        """Load the head of a finished phase, in the form of a saved model."""
        with np.load(self._work_directory / f"phase-{phase_number}.npz") as arrays:
            return dict(arrays) | self._targets.mapping

    def predict_rows(self, phase: PhaseResult, features: Features, rows: np.ndarray) -> np.ndarray:
        """Predict `rows` from `features`: the phase's feature set, or a perturbed copy of it."""
        x = self.task.load_head_inputs(features, rows)
        (scores,) = predict_head_scores(self.task.head, self.load_head(phase.number), x)
        return to_prediction_values(scores.astype(float) * phase.inverse_temperature)

    def _run_phase(
        self, number: int, phase: TrainingPhase, previous: PhaseResult | None
    ) -> tuple[PhaseResult, ModelArrays]:
        feature_set_id = previous.feature_set_id if previous else self.task.head_input.model
        encoder_directory = previous.encoder_directory if previous else None
        hint = (
            f"train fewer blocks with {format_option('depth')}, "
            f"extract with a shorter {format_option('context')}"
        )
        device = ComputeDevice(self.task.options.device)
        with device.translate_oom_errors("for this training", hint):
            if phase.kind == "head":
                inputs = self._load_all_inputs(feature_set_id)
                parameters = self._load_initial_head(previous, inputs)
                inputs = inputs.to(device.torch_device)
                head = self._train_head_phase(number, phase.epoch_count, parameters, inputs)
            else:
                parameters = self._load_initial_head(previous)
                checkpoint = self._find_checkpoint(encoder_directory)
                encoder_directory = f"encoder-{number}"
                head = self._train_full_phase(
                    number, phase.epoch_count, parameters, checkpoint, encoder_directory
                )
                feature_set_id = self._extract_tuned_features(encoder_directory)

        head_arrays = networks.convert_to_arrays(head.parameters)
        evaluation, score = self._validate_head(head_arrays, feature_set_id)
        result = PhaseResult(
            number=number,
            kind=phase.kind,
            best_epoch=find_best_epoch_index(head.losses) + 1,
            feature_set_id=feature_set_id,
            encoder_directory=encoder_directory,
            loss=evaluation.loss,
            score=score,
            inverse_temperature=evaluation.inverse_temperature,
            curve=[
                {"training": training, "validation": validation, "kind": phase.kind}
                for training, validation in head.losses
            ],
        )
        return result, head_arrays

    def _load_initial_head(
        self, previous: PhaseResult | None, inputs: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the head of `previous`, or an untrained one, without the model axis.

        An untrained head's scaler is fitted on `inputs`, which are loaded if they are None.
        """
        task = self.task
        if previous is None:
            if inputs is None:
                inputs = self._load_all_inputs(task.head_input.model)
            output_count = task.dataset.target.output_count
            return batched_training.init_head(
                task.head, inputs, self._training_set, output_count, task.options.seed
            )
        return {
            name: torch.from_numpy(array[0])
            for name, array in self.load_head(previous.number).items()
            if name not in self._targets.mapping
        }

    def _train_head_phase(
        self, number: int, epoch_count: int, parameters: dict[str, Tensor], inputs: Tensor
    ) -> _TrainedHead:
        options = self.task.options
        training_set = self._training_set
        config = batched_training.OptimizerConfig.from_row_count(
            len(training_set.rows), options.head_rate
        )
        epochs = range(1, epoch_count + 1)
        (snapshots,) = batched_training.train_heads(
            inputs, [training_set], [parameters], config, epochs, options.seed + number
        )
        training_outputs = torch.from_numpy(networks.predict(snapshots, inputs, training_set.rows))
        y = torch.from_numpy(training_set.y).expand(epoch_count, -1)
        training_losses = [
            float(np.average(row_losses, weights=training_set.sample_weights))
            for row_losses in networks.compute_row_losses(training_outputs, y).numpy()
        ]
        validation_outputs = networks.predict(snapshots, inputs, self._validation_rows)
        validation_losses = self._compute_validation_losses(validation_outputs)
        losses = list(map(EpochLoss, training_losses, validation_losses))
        best = find_best_epoch_index(losses)
        return _TrainedHead({name: x[best : best + 1] for name, x in snapshots.items()}, losses)

    def _train_full_phase(
        self,
        number: int,
        epoch_count: int,
        parameters: dict[str, Tensor],
        checkpoint: Checkpoint,
        encoder_directory: str,
    ) -> _TrainedHead:
        """Train from `checkpoint`, and save the best epoch's encoder in `encoder_directory`."""
        task = self.task
        device = ComputeDevice(task.options.device)
        training_inputs = task.training_inputs  # first, because it may run the pretrained encoder
        network = load_trainable_network(checkpoint, task.pretrained_target, device)
        model = EndToEndModel(task, training_inputs, network, parameters, device)
        trainer = FullPhaseTrainer(
            model,
            task.options,
            self._training_set,
            self._get_checkpoint_directory(number),
            seed=(task.options.seed, number),
        )

        def compute_validation_loss() -> float:
            return self._compute_validation_losses(model.predict(self._validation_rows)[None])[0]

        title = f"{self._progress_prefix}phase {number} (full)".capitalize()
        losses = trainer.train_epochs(epoch_count, compute_validation_loss, title)
        encoder_path = self.output_directory / encoder_directory
        if not encoder_path.exists():
            record = self._build_training_record(checkpoint, number)
            storage.write_atomically(
                encoder_path, partial(save_encoder, network, checkpoint, record)
            )
        return _TrainedHead(model.head_parameters, losses)

    def _build_training_record(self, checkpoint: Checkpoint, number: int) -> dict[str, Any]:
        """List the data that the encoder has seen, in this phase or before, to keep it untested."""
        inherited = checkpoint.seen_in_training
        rows = np.union1d(self.train_rows, self._validation_rows)
        segments = self.task.dataset.segments.iloc[rows]
        # Include all recordings of these speakers, to recognize them under other speaker ids.
        extents = self.task.store.expanded_audio_extents
        speaker_extents = extents[extents["speaker"].isin(segments["speaker"])]
        recordings = overlap.build_interval_index(speaker_extents, inherited.get("recordings", {}))
        return {
            "name": f"{self._feature_set_prefix}-{number}",
            "recordings": recordings,
            "speakers": sorted({*inherited.get("speakers", ()), *segments["speaker"]}),
            "keys": sorted({*inherited.get("keys", ()), *segments["key"]}),
        }

    def _extract_tuned_features(self, encoder_directory: str) -> str:
        """Encode the dataset with a fine-tuned encoder, and return the feature set's id."""
        task = self.task
        spec = task.pretrained_target.resolved_spec
        checkpoint = self._find_checkpoint(encoder_directory).with_last_layer(spec.last_layer)
        arrays = task.head_input.required_arrays
        target = FeatureSetTarget(task.store.path, checkpoint, arrays, spec.context, spec.precision)
        task.extract_missing_features(target)
        return target.resolved_spec.id

    def _validate_head(
        self, head_arrays: ModelArrays, feature_set_id: str
    ) -> tuple[SettingEvaluation, float]:
        """Return a head's calibrated loss and its primary metric, from the stored features."""
        dataset = self.task.dataset
        rows = self._validation_rows
        x = self.task.load_head_inputs(self.task.store.features(feature_set_id), rows)
        scores = predict_head_scores(self.task.head, head_arrays | self._targets.mapping, x)
        (evaluation,) = self._evaluate_scores(scores)
        values = to_prediction_values(scores[0].astype(float) * evaluation.inverse_temperature)
        scorer = BootstrapScorer(dataset, rows, 0)
        scores_by_level = scorer.compute_metrics(
            OutOfFoldPredictions(rows, values), include_auc=False
        )
        metrics = scores_by_level[dataset.units.level]
        metric = get_primary_metric(dataset.target)
        # UAR is undefined if the validation rows have one class. Accuracy is then its recall.
        return evaluation, metrics[metric] if metric in metrics else metrics["accuracy"]

    def _compute_validation_losses(self, outputs: np.ndarray) -> list[float]:
        """Return each epoch's loss from (epochs, rows, outputs), on the training loss's scale."""
        evaluations = self._evaluate_scores(restore_target_space(outputs, self._targets.mapping))
        return [float(evaluation.loss / self._targets.variance) for evaluation in evaluations]

    def _evaluate_scores(self, scores: np.ndarray) -> list[SettingEvaluation]:
        return evaluate_settings(
            self.task.dataset, self._validation_rows, scores, balance=self.task.options.balance
        )

    def _load_all_inputs(self, feature_set_id: str) -> Tensor:
        features = self.task.store.features(feature_set_id)
        rows = np.arange(len(self.task.dataset))
        return torch.from_numpy(self.task.load_head_inputs(features, rows))

    def _find_checkpoint(self, encoder_directory: str | None) -> Checkpoint:
        if encoder_directory is None:
            return self.task.pretrained_target.checkpoint
        return find_checkpoint(str(self.output_directory / encoder_directory))

    def _get_checkpoint_directory(self, phase_number: int) -> Path:
        return self._work_directory / str(phase_number)
