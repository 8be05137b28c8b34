"""`finetune`."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from embedstore import defaults
from embedstore.arguments import collect_options
from embedstore.audio.augmentation import FIXED_AUGMENTATIONS
from embedstore.errors import UsageError
from embedstore.heads.analysis.recording_confounds import has_condition_coverage
from embedstore.heads.analysis.robustness import score_perturbed_predictions
from embedstore.heads.experiment import (
    Experiment,
    evaluate_headline,
    finish_experiment,
    load_experiment_data,
    plan_experiment,
    reuse_finished_run,
)
from embedstore.heads.finetuning.folds import describe_folds, keep_one_inner_fold, tune_folds
from embedstore.heads.finetuning.options import FinetuneOptions
from embedstore.heads.finetuning.task import FinetuneTask
from embedstore.heads.models.inputs import LayersArgument
from embedstore.heads.parameter_docs import insert_parameter_docs
from embedstore.heads.results.run import RunResult
from embedstore.heads.runs.recipes import infer_recipe
from embedstore.heads.runs.run_directory import RunDirectory
from embedstore.heads.selection.nested_cv import collect_out_of_fold_predictions
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.store import conditions, layout, leases, segment_audio
from embedstore.store.feature_sets import list_training_augmentations
from embedstore.store.missing_codes import MissingCodesArgument


@leases.with_writer_lease
@insert_parameter_docs
def finetune(
    store: PathLike,
    *,
    target: str,
    recode: str | Sequence[str] | Mapping[Any, Any] | None = None,
    where: str | None = None,
    test_where: str | None = None,
    split: str = defaults.SPLIT,
    folds: int | str = defaults.FINETUNE_FOLDS,
    repeats: int | None = None,
    unit: str | Sequence[str] | None = None,
    missing: MissingCodesArgument = None,
    stratify: str | None = None,
    kind: str | None = None,
    order: str | Sequence[Any] | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    balance: bool = defaults.BALANCE,
    by: str | Sequence[str] | None = None,
    robustness: bool = False,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    schedule: str = defaults.SCHEDULE,
    depth: str | int = defaults.DEPTH,
    model: str | None = None,
    encoder: str | None = None,
    head: str = defaults.FINETUNE_HEAD,
    layers: LayersArgument = None,
    pooling: str = defaults.POOLING,
    rate: float = defaults.ENCODER_LEARNING_RATE,
    head_rate: float = defaults.HEAD_LEARNING_RATE,
    batch: int = defaults.BATCH_SIZE,
    accumulate: int = defaults.ACCUMULATION_STEPS,
    warmup: float = defaults.WARMUP_FRACTION,
    clip: float = defaults.MAX_GRADIENT_NORM,
    patience: int = defaults.PATIENCE,
    time_mask: float = defaults.TIME_MASK_FRACTION,
    dropout: float = defaults.DROPOUT,
    layerdrop: float = defaults.LAYERDROP,
    gradient_checkpointing: bool = False,
) -> RunResult:
    """Train a head and the encoder in phases, and score the best phase on unseen speakers.

    The phase is selected on the validation speakers, and the test speakers are scored once.
    Repeating a call resumes an interrupted run, and returns a finished one without training.

    Parameters
    ----------
    $evaluation_parameters
    schedule : str
        The phases and their maximum epoch counts. A `head` phase trains only the head, on stored
        features. A `full` phase also trains the encoder.
    depth : str or int
        What a full phase trains: `"all"`; `"transformer"`, with the convolutions frozen; or a
        number K, for the top K blocks.
    model : str, optional
        The feature set whose encoder is fine-tuned, if the store has several.
    encoder : str, optional
        The current location of that encoder's checkpoint, if it has moved.
    head : {"weighted", "linear", "mlp", "attention"}
        The head on top of the encoder.
    layers : int, str or list, optional
        The layers that the head reads. The default is all for `"weighted"`, and otherwise the last.
    pooling : str
        The statistic that pools a layer over time: mean, max, std, or a concatenation such as
        `"mean+std"`.
    rate : float
        The learning rate of the encoder.
    head_rate : float
        The learning rate of the head.
    batch : int
        The number of segments in a batch.
    accumulate : int
        The number of batches whose gradients make one optimizer step.
    warmup : float
        The fraction of a full phase over which the learning rates rise, before they decay linearly.
    clip : float
        The maximum gradient norm, or 0 for no clipping.
    patience : int
        Stop a full phase after this many epochs without a lower validation loss.
    time_mask : float
        The fraction of frames that are masked in training.
    dropout : float
        The dropout probability within the transformer blocks.
    layerdrop : float
        The probability of skipping a transformer block in training.
    gradient_checkpointing : bool
        Recompute activations in the backward pass: less memory, and about a third more time.

    Returns
    -------
    RunResult
        The scores, the phases, and the paths of the run, its report and the fine-tuned encoder, as
        `--json` prints them. A notebook displays this dict as a summary.

    Raises
    ------
    UsageError
        If an option is invalid, or the encoder cannot be fine-tuned.
    SourceError
        If the audio has moved or changed since `extract`.
    ModelError
        If the checkpoint cannot be loaded, memory runs out, or the loss is not finite.
    StoreError
        If the store cannot be read or written, or the feature set does not cover the segments.
    """
    options = collect_options(FinetuneOptions, locals())
    data = load_experiment_data(store, options)
    with closing(FinetuneTask(data.store, data.dataset, options)) as task:
        recipe = infer_recipe(data.store, data.dataset, where)
        experiment = plan_experiment(data, [task.features], default_repeat_count=1)
        experiment = replace(experiment, plan=keep_one_inner_fold(experiment.plan))
        if list_training_augmentations(data.store.path, task.features.spec):
            data.notes.info("Fine-tuning does not train on the store's augmented copies.")

        run = _locate_run(experiment)
        if finished_result := run.read_finished_result():
            return reuse_finished_run(experiment, run, finished_result)
        _validate_prerequisites(task)
        run.start_run(data.notes)
        task.extract_head_inputs()
        return _train_and_evaluate(experiment, task, run, recipe)


def _locate_run(experiment: Experiment[FinetuneOptions]) -> RunDirectory:
    # A finished run is repeated once the store has the recording conditions for its confound check.
    measured = conditions.read_conditions(experiment.store, experiment.dataset.store_indices)
    extra_settings = {"conditions": has_condition_coverage(measured)}
    return experiment.locate_run(
        "finetune", experiment.store.path / layout.RUNS_DIRECTORY, extra_settings
    )


def _validate_prerequisites(task: FinetuneTask) -> None:
    """Fail before any training if the audio is missing or the encoder cannot be trained."""
    if task.options.has_full_phase or task.options.robustness:
        segment_audio.validate_audio_available(task.store, task.dataset.segments["key"])
    if task.options.has_full_phase and not task.pretrained_target.architecture.is_tunable:
        raise UsageError(
            f"The encoder of {task.features.name} cannot be tuned. Use sweep, or a "
            f"{format_option('schedule')} of head phases alone."
        )


def _train_and_evaluate(
    experiment: Experiment[FinetuneOptions],
    task: FinetuneTask,
    run: RunDirectory,
    recipe: SegmentationRecipe,
) -> RunResult:
    options = experiment.options
    folds = tune_folds(task, experiment.plan, run, recipe)
    test_values = [fold.predict_test_values() for fold in folds]
    thresholds = [fold.threshold for fold in folds if fold.threshold is not None]
    headline = evaluate_headline(experiment, test_values, thresholds)

    details = describe_folds(folds)
    details["tuning"] = options.describe_training()
    if options.robustness:
        perturbed_values = {
            augmentation: [fold.predict_perturbed_values(augmentation) for fold in folds]
            for augmentation in FIXED_AUGMENTATIONS
        }
        details["robustness"] = score_perturbed_predictions(
            experiment.plan, perturbed_values, headline.predictions, headline.scorer
        )
    if experiment.speaker_disjoint_plan:
        plan = keep_one_inner_fold(experiment.speaker_disjoint_plan)
        disjoint_folds = tune_folds(task, plan, run, recipe, directory_prefix="unseen")
        disjoint_values = [fold.predict_test_values() for fold in disjoint_folds]
        predictions = collect_out_of_fold_predictions(plan, disjoint_values)
        details["speaker_disjoint"] = experiment.score_speaker_disjoint(predictions)
        details["speaker_disjoint_phases"] = describe_folds(disjoint_folds)["phases"]
    return finish_experiment(experiment, run, headline, details)
