"""Fine-tune once per outer fold, select each fold's best phase, and save its model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedstore.heads.analysis.robustness import ensure_perturbed_features
from embedstore.heads.evaluation.metrics import get_improvement_sign
from embedstore.heads.evaluation.priors import adjust_threshold, compute_priors
from embedstore.heads.evaluation.screening import select_threshold
from embedstore.heads.evaluation.splits import CVPlan, FitRows, OuterFold
from embedstore.heads.finetuning.phases import PhaseResult, ScheduleRunner
from embedstore.heads.finetuning.task import FinetuneTask
from embedstore.heads.results.models import PhaseSummary, SelectedModel
from embedstore.heads.results.run import RunDetails
from embedstore.heads.runs import saved_model
from embedstore.heads.runs.run_directory import RunDirectory
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.store.features import Features


@dataclass(frozen=True)
class TunedFold:
    """The finished schedule of one outer fold."""

    name: str
    test_rows: np.ndarray
    runner: ScheduleRunner
    phases: list[PhaseResult]
    best_phase: PhaseResult
    threshold: float | None  # selected on the validation rows, with `sensitivity`

    @property
    def features(self) -> Features:
        """The feature set that the best phase's head reads."""
        return self.runner.task.store.features(self.best_phase.feature_set_id)

    def predict_test_values(self) -> np.ndarray:
        return self.runner.predict_rows(self.best_phase, self.features, self.test_rows)

    def predict_perturbed_values(self, augmentation: str) -> np.ndarray:
        """Predict the test rows under `augmentation`, encoding their audio again if needed."""
        task = self.runner.task
        is_pretrained = self.best_phase.encoder_directory is None
        perturbed_features = ensure_perturbed_features(
            task.store,
            self.features.spec,
            augmentation,
            task.dataset.store_indices[self.test_rows],
            task.head_input.required_arrays,
            task.options.device,
            task.options.encoder if is_pretrained else None,
        )
        return self.runner.predict_rows(self.best_phase, perturbed_features, self.test_rows)


def keep_one_inner_fold(plan: CVPlan) -> CVPlan:
    """Give each outer fold one training and validation set, since the encoder is tuned once."""
    fits = []
    folds = []
    for index, fold in enumerate(plan.outer_folds):
        fit_index, validation_rows = fold.inner_folds[index % len(fold.inner_folds)]
        scored_rows = np.union1d(validation_rows, fold.test_rows)
        fits.append(FitRows(plan.fits[fit_index].train_rows, scored_rows))
        folds.append(replace(fold, fit_index=index, inner_folds=((index, validation_rows),)))
    return CVPlan(fits, folds, folds[0], plan.description)


def tune_folds(
    task: FinetuneTask,
    plan: CVPlan,
    run: RunDirectory,
    recipe: SegmentationRecipe,
    directory_prefix: str = "",
) -> list[TunedFold]:
    """Run the schedule for each outer fold of `plan`, and save each fold's model.

    A fold's directory is named by `directory_prefix` and, if there are several, by `fold-N`. With
    neither, it is the run's directory.
    """
    run_hash = run.path.name.rpartition("-")[2]
    tuned_folds = []
    for number, fold in enumerate(plan.outer_folds, 1):
        name_parts = [directory_prefix] if directory_prefix else []
        if len(plan.outer_folds) > 1:
            name_parts.append(f"fold-{number}")
        subdirectory = "-".join(name_parts)
        runner = ScheduleRunner(
            task,
            plan.get_train_rows(fold),
            fold.validation_rows,
            output_directory=run.path / subdirectory,
            work_directory=run.work_directory / subdirectory,
            feature_set_prefix="-".join(["tuned", run_hash, *name_parts]),
            progress_prefix=f"{subdirectory}, " if subdirectory else "",
        )
        tuned_fold = _tune_fold(runner, fold)
        saved_model.save_model(runner.output_directory, _build_saved_model(tuned_fold, recipe))
        tuned_folds.append(tuned_fold)
    return tuned_folds


def _tune_fold(runner: ScheduleRunner, fold: OuterFold) -> TunedFold:
    task = runner.task
    phases = runner.run_phases()
    sign = get_improvement_sign(task.dataset.target)
    best_phase = max(phases, key=lambda phase: (round(sign * phase.score, 9), -phase.loss))
    threshold = None
    if sensitivity := task.options.sensitivity:
        features = task.store.features(best_phase.feature_set_id)
        values = runner.predict_rows(best_phase, features, fold.validation_rows)
        threshold = select_threshold(task.dataset, fold.validation_rows, values, sensitivity)
    name = f"{fold.name} of repeat {fold.repeat_index + 1}" if fold.repeat_index else fold.name
    return TunedFold(name, fold.test_rows, runner, phases, best_phase, threshold)


def _build_saved_model(fold: TunedFold, recipe: SegmentationRecipe) -> saved_model.SavedModel:
    task = fold.runner.task
    phase = fold.best_phase
    spec = fold.features.spec
    member = saved_model.SavedMember(
        spec,
        replace(task.head_input, model=spec.id),
        task.head,
        0,  # the only setting
        phase.inverse_temperature,
        fold.runner.load_head(phase.number),
    )
    return saved_model.SavedModel(
        target=task.dataset.target,
        members=[member],
        per_speaker=False,
        recipe=recipe,
        encoder_directory_name=phase.encoder_directory,
        threshold=fold.threshold,
        priors=compute_priors(task.dataset, task.options),
        ood_ranges=saved_model.compute_training_ranges(
            task.store, task.dataset, fold.runner.train_rows, [member]
        ),
    )


def describe_folds(folds: Sequence[TunedFold]) -> RunDetails:
    """Return the selected models, phases and training curves of `folds` for a run's result."""
    details: RunDetails = {
        "chosen": [_describe_model(fold) for fold in folds],
        "phases": [_describe_phase(fold, phase) for fold in folds for phase in fold.phases],
        "curves": {
            fold.name: [losses for phase in fold.phases for losses in phase.curve] for fold in folds
        },
    }
    if len(folds) == 1:
        (fold,) = folds
        # If the best phase precedes all fine-tuning, still point to the last fine-tuned encoder.
        phase = fold.best_phase if fold.best_phase.encoder_directory else fold.phases[-1]
        details["encoder"] = _get_encoder_path(fold, phase)
        details["model"] = details["chosen"][0]
    return details


def _describe_model(fold: TunedFold) -> SelectedModel:
    task = fold.runner.task
    phase = fold.best_phase
    priors = compute_priors(task.dataset, task.options)
    return {
        "fold": fold.name,
        "model": fold.features.spec.name,
        "head": fold.runner.task.head,
        "input": fold.runner.task.head_input.description,
        "threshold": adjust_threshold(task.dataset.target, priors, fold.threshold),
        "setting": f"phase {phase.number} ({phase.kind}), epoch {phase.best_epoch}",
        "run": str(fold.runner.output_directory),
    }


def _describe_phase(fold: TunedFold, phase: PhaseResult) -> PhaseSummary:
    return {
        "fold": fold.name,
        "phase": phase.number,
        "chosen": phase is fold.best_phase,
        "kind": phase.kind,
        "epochs": len(phase.curve),
        "kept_epoch": phase.best_epoch,
        "validation": phase.score,
        "validation_loss": phase.loss,
        "feature_set": fold.runner.task.store.features(phase.feature_set_id).name,
        "encoder": _get_encoder_path(fold, phase),
    }


def _get_encoder_path(fold: TunedFold, phase: PhaseResult) -> str | None:
    return phase.encoder_directory and str(fold.runner.output_directory / phase.encoder_directory)
