"""Run a sweep: build its grid, search it, run the controls, and optionally save a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embedstore.errors import StoreError, UsageError
from embedstore.heads.analysis import refitting
from embedstore.heads.analysis.covariates import compare_with_covariates
from embedstore.heads.analysis.demographics import read_demographics
from embedstore.heads.analysis.feature_statistics import compute_feature_effects
from embedstore.heads.analysis.modality_comparison import compare_modalities
from embedstore.heads.analysis.permutation import run_permutation_test
from embedstore.heads.analysis.robustness import RobustnessEvaluator
from embedstore.heads.analysis.subgroups import build_group_masks
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.evaluation.priors import compute_priors
from embedstore.heads.evaluation.screening import select_threshold
from embedstore.heads.evaluation.splits import CVPlan, OuterFold, is_fold_column
from embedstore.heads.evaluation.target import reject_mixed_numeric_column
from embedstore.heads.experiment import (
    Experiment,
    ExperimentData,
    HeadlineEvaluation,
    evaluate_headline,
    finish_experiment,
    load_experiment_data,
    plan_experiment,
    reuse_finished_run,
)
from embedstore.heads.models.registry import CLASSICAL_HEADS
from embedstore.heads.results.analyses import FeatureSetScore
from embedstore.heads.results.models import SelectedModel
from embedstore.heads.results.run import RunDetails, RunResult
from embedstore.heads.runs import experiment_setup, saved_model
from embedstore.heads.runs.recipes import infer_recipe
from embedstore.heads.runs.run_directory import (
    GRID_FILENAME,
    RunDirectory,
    prepare_runs_directory,
    read_run_result,
)
from embedstore.heads.selection.descriptions import describe_selection, score_grid
from embedstore.heads.selection.fitting import HeadFitter
from embedstore.heads.selection.grid import (
    CandidateGrid,
    build_candidate_grid,
    list_feature_set_ids,
)
from embedstore.heads.selection.grid_search import (
    estimate_search_seconds,
    run_grid_search,
    select_per_feature_set,
)
from embedstore.heads.selection.input_loader import HeadInputLoader, find_augmented_sets
from embedstore.heads.selection.nested_cv import ModelSelection, NestedSearch, to_prediction_values
from embedstore.heads.selection.options import SweepOptions
from embedstore.heads.selection.sweep_progress import SweepProgress
from embedstore.message_log import SilentMessageLog
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.progress import PERCENT, track_progress
from embedstore.segmentation.recipe import SegmentationRecipe


@dataclass(frozen=True)
class _Sweep:
    """A validated sweep, before any model is fitted."""

    experiment: Experiment[SweepOptions]
    loader: HeadInputLoader
    grid: CandidateGrid
    covariate_columns: list[str]
    ablation_columns: list[str]
    ablation_masks: dict[str, np.ndarray]
    robustness_evaluator: RobustnessEvaluator | None
    recipe: SegmentationRecipe | None  # of the model to save; None if none is saved

    @property
    def searched_folds(self) -> list[OuterFold]:
        """The outer folds, followed by the fold that selects the model to save, if any."""
        plan = self.experiment.plan
        return [*plan.outer_folds, plan.final_fold] if self.recipe else plan.outer_folds

    @property
    def copy_counts(self) -> dict[str, int]:
        """The number of augmented copies that each feature set trains on, by display name."""
        pooled_ids = {
            head_input.model
            for head_input, _ in self.grid.candidates
            if head_input.form != "frames"
        }
        return {
            self.loader.get_display_name(set_id): len(copies) if set_id in pooled_ids else 0
            for set_id, copies in self.loader.augmented_sets.items()
        }


def run_sweep(
    store_path: PathLike, options: SweepOptions, *, save_model: bool, reuse_finished: bool = False
) -> RunResult:
    """With `reuse_finished`, return a finished run that read the store's current catalog."""
    if save_model:
        options.validate_for_training()
    sweep = _prepare_sweep(load_experiment_data(store_path, options), save_model)
    experiment = sweep.experiment
    run = _locate_run(sweep)
    if reuse_finished and run.has_current_snapshot() and (result := run.read_finished_result()):
        return reuse_finished_run(experiment, run, result)
    run.start_run(experiment.notes)
    with track_progress("Sweeping", _estimate_total_seconds(sweep), PERCENT) as tracker:
        fitter = HeadFitter(
            experiment.dataset,
            sweep.loader.load_with_augmentations,
            options.seed,
            balance=options.balance,
            device=options.device,
            heads=sweep.grid.heads,
            cache_directory=run.work_directory,
            progress=SweepProgress(tracker, sweep.grid.costs),
        )
        headline, details = _search_and_evaluate(sweep, NestedSearch(fitter, experiment.plan), run)
    return finish_experiment(experiment, run, headline, details)


def _locate_run(sweep: _Sweep) -> RunDirectory:
    """Return the run's directory, which is never that of a finished run of an older procedure."""
    experiment = sweep.experiment
    options = experiment.options
    locate_run = partial(
        experiment.locate_run,
        "train" if sweep.recipe else "sweep",
        prepare_runs_directory(experiment.store, options.out, experiment.notes),
        extra_columns=[*sweep.covariate_columns, *sweep.ablation_columns],
    )
    settings: dict[str, object] = {"copies": sweep.copy_counts}
    run = locate_run(settings)
    # A grid without roles is from a release that selected in the same way only among named heads
    # and layers. An interrupted run has no result, and is resumed.
    if options.layers is None or sweep.grid.challengers:
        with suppress(StoreError):
            if not any("role" in cell for cell in read_run_result(run.path).get("grid", [])):
                experiment.notes.info(
                    f"Keeping {run.path.name}, whose model an earlier release selected by another "
                    "procedure. This run has a new name."
                )
                return locate_run(settings | {"procedure": 2})
    return run


def _prepare_sweep(data: ExperimentData[SweepOptions], save_model: bool) -> _Sweep:
    options = data.options
    dataset = data.dataset
    if options.per_speaker and dataset.has_speaker_level_target:
        raise UsageError(
            f"{dataset.target.name} is constant within each speaker, so "
            f"{format_option('per_speaker', True)} would erase it."
        )
    covariate_columns = experiment_setup.resolve_columns(data.store, dataset, options.covariates)
    ablation_columns = experiment_setup.resolve_columns(data.store, dataset, options.ablate)
    for column in covariate_columns:
        reject_mixed_numeric_column(dataset.segments[column], "")
    target_columns = {dataset.target.name, *dataset.target_column.source_columns}
    if target_columns & {*covariate_columns, *ablation_columns}:
        raise UsageError("The target, or a column it comes from, cannot be a covariate or ablated.")
    if dataset.tasks:
        for column in ablation_columns:
            dataset.tasks.validate_subgroup_column(dataset.segments[column], "ablate")
    ablation_masks = {}
    if ablation_columns:
        ablation_masks = build_group_masks(dataset.segments[ablation_columns])

    loader, grid = _build_loader_and_grid(data)
    if save_model and len(grid.heads) > len(CLASSICAL_HEADS):
        raise UsageError("An estimator could only be saved by pickling it. Use sweep instead.")
    recipe = infer_recipe(data.store, dataset, options.where) if save_model else None
    default_repeat_count = experiment_setup.get_default_repeat_count(dataset, options)
    experiment = plan_experiment(data, list(loader.feature_sets.values()), default_repeat_count)

    robustness_evaluator = None
    if options.robustness:  # encodes the perturbed audio now, to fail early if it is missing
        test_rows = np.unique(np.concatenate([f.test_rows for f in experiment.plan.outer_folds]))
        store_indices = dataset.store_indices[test_rows]
        robustness_evaluator = RobustnessEvaluator(loader, store_indices, options.device)
    return _Sweep(
        experiment,
        loader,
        grid,
        covariate_columns,
        ablation_columns,
        ablation_masks,
        robustness_evaluator,
        recipe,
    )


def _build_loader_and_grid(
    data: ExperimentData[SweepOptions],
) -> tuple[HeadInputLoader, CandidateGrid]:
    options = data.options
    feature_sets = experiment_setup.select_feature_sets(
        data.store, options.model, data.dataset, data.notes, data.default_text_sets
    )
    deep_sets = [features for features in feature_sets if features.layers > 1]
    if deep_sets and options.model is None and options.layers is not None:
        feature_sets = [*deep_sets, *data.default_text_sets]  # MFCCs have no layers to select
    augmented_sets = {
        features.spec.id: find_augmented_sets(data.store, data.dataset, features, data.notes)
        if options.augment
        else []
        for features in feature_sets
    }
    copy_counts = {set_id: len(copies) for set_id, copies in augmented_sets.items()}
    grid = build_candidate_grid(data.dataset, feature_sets, options, copy_counts)

    used_ids = list_feature_set_ids(grid.candidates)
    used_sets = {}
    for features in feature_sets:
        if features.spec.id in used_ids:
            used_sets[features.spec.id] = features
        else:
            data.notes.info(f"Leaving out {features.name}, which has none of the requested layers.")
    used_copies = {set_id: augmented_sets[set_id] for set_id in used_sets}
    loader = HeadInputLoader(data.store, data.dataset, used_sets, used_copies, options.per_speaker)
    return loader, grid


def _estimate_total_seconds(sweep: _Sweep) -> float:
    options = sweep.experiment.options
    plan = sweep.experiment.plan
    grid = sweep.grid
    refits_per_fold = 2 * len(sweep.ablation_masks)
    if options.learning_curve:
        refits_per_fold += len(refitting.LEARNING_CURVE_FRACTIONS)
    if options.robustness:
        refits_per_fold += 1
    seconds = estimate_search_seconds(grid, plan, sweep.searched_folds)
    seconds += options.permutations * estimate_search_seconds(grid, plan, plan.first_repeat_folds)
    if disjoint_plan := sweep.experiment.speaker_disjoint_plan:
        seconds += estimate_search_seconds(grid, disjoint_plan, disjoint_plan.outer_folds)
    outer_fits = [plan.fits[fold.fit_index] for fold in plan.outer_folds]
    for candidate in grid.default_candidates or grid.candidates[:1]:  # the likely selection
        seconds += refits_per_fold * grid.costs.estimate_seconds(*candidate, outer_fits)
    return seconds


def _search_and_evaluate(
    sweep: _Sweep, search: NestedSearch, run: RunDirectory
) -> tuple[HeadlineEvaluation, RunDetails]:
    experiment = sweep.experiment
    fold_count = len(experiment.plan.outer_folds)
    search_result = run_grid_search(search, sweep.grid, sweep.searched_folds)
    all_selections = search_result.headline_selections
    all_thresholds = _select_thresholds(sweep, search, all_selections)
    selections = all_selections[:fold_count]
    headline = evaluate_headline(
        experiment,
        search.predict_test_values(selections),
        all_thresholds[:fold_count],
        sweep.covariate_columns,
    )

    grid_scores = score_grid(search, sweep.loader, sweep.grid, search_result, headline.scorer)
    run.write_table(GRID_FILENAME, grid_scores.predictions)
    chosen_models: list[SelectedModel] = [
        {"fold": fold.name, **describe_selection(search, sweep.loader, selection)}
        for fold, selection in zip(experiment.plan.first_repeat_folds, selections, strict=False)
    ]
    details: RunDetails = {
        "copies": sweep.copy_counts,
        "per_speaker": experiment.options.per_speaker,
        "chosen": chosen_models,
        "grid": grid_scores.scores,
    }
    if tasks := experiment.dataset.tasks:
        details["side_by_side"] = {"column": tasks.column, "tasks": tasks.names}
    _add_controls(details, sweep, search, selections, headline)
    if sweep.recipe:
        threshold = all_thresholds[-1] if all_thresholds else None
        model = _fit_final_model(sweep, search.fitter, all_selections[-1], sweep.recipe, threshold)
        saved_model.save_model(run.path, model)
        details["model"] = describe_selection(search, sweep.loader, all_selections[-1])
        details["model"]["threshold"] = model.describe_outputs()["threshold"]
    return headline, details


def _select_thresholds(
    sweep: _Sweep, search: NestedSearch, selections: Sequence[ModelSelection]
) -> list[float]:
    """Return each searched fold's decision threshold, or none without `sensitivity`."""
    sensitivity = sweep.experiment.options.sensitivity
    if not sensitivity:
        return []
    thresholds = []
    for fold, selection in zip(sweep.searched_folds, selections, strict=True):
        values = to_prediction_values(search.get_validation_logits(fold, selection))
        thresholds.append(
            select_threshold(search.dataset, fold.validation_rows, values, sensitivity)
        )
    return thresholds


def _add_controls(
    details: RunDetails,
    sweep: _Sweep,
    search: NestedSearch,
    selections: Sequence[ModelSelection],
    headline: HeadlineEvaluation,
) -> None:
    """Run the analyses that the options and feature sets call for, and add them to `details`."""
    experiment = sweep.experiment
    options = experiment.options
    scorer = headline.scorer
    if experiment.speaker_disjoint_plan:
        predictions = _repeat_search(sweep.grid, search.fitter, experiment.speaker_disjoint_plan)
        details["speaker_disjoint"] = experiment.score_speaker_disjoint(predictions)
    if sweep.grid.has_both_modalities:
        details["modalities"] = compare_modalities(search, sweep.grid, scorer)
    if len(experiment.feature_sets) > 1:
        details["feature_sets"] = _score_feature_sets(sweep, search, headline)
    if sweep.covariate_columns:
        columns = sweep.covariate_columns
        details["covariates"] = compare_with_covariates(search, selections, columns, scorer)
    if options.learning_curve:
        details["learning_curve"] = refitting.compute_learning_curve(search, selections, scorer)
    if evaluator := sweep.robustness_evaluator:
        details["robustness"] = evaluator.evaluate_perturbations(search, selections, scorer)
    if masks := sweep.ablation_masks:
        details["ablation"] = refitting.run_ablations(search, selections, masks, scorer)
    if options.permutations:
        details["permutation"] = run_permutation_test(
            experiment.dataset,
            _compute_permutation_statistic(scorer, headline.predictions),
            options.permutations,
            options.seed,
            partial(_score_permuted_dataset, sweep, search.fitter),
        )
    for features in experiment.feature_sets:
        if features.columns:
            dataset = experiment.dataset
            table = features.table(dataset.store_indices)
            if dataset.tasks:
                table = dataset.tasks.concatenate_table(table)
            demographics = read_demographics(dataset, experiment.store.suspected_codes)
            effects = compute_feature_effects(dataset, table, demographics, features.name)
            details.setdefault("differences", []).extend(effects)


def _score_feature_sets(
    sweep: _Sweep, search: NestedSearch, headline: HeadlineEvaluation
) -> list[FeatureSetScore]:
    scores: list[FeatureSetScore] = []
    for set_ids, selections in select_per_feature_set(search, sweep.grid).items():
        predictions = search.predict_out_of_fold(selections)
        score = headline.scorer.compute_score_with_change(predictions, headline.predictions)
        scores.append({"model": " + ".join(map(sweep.loader.get_display_name, set_ids)), **score})
    return scores


def _repeat_search(grid: CandidateGrid, fitter: HeadFitter, plan: CVPlan) -> OutOfFoldPredictions:
    """Run the whole selection procedure on `plan`, and return its test predictions."""
    search = NestedSearch(fitter, plan)
    result = run_grid_search(search, grid, plan.outer_folds, score_eliminated=False)
    return search.predict_out_of_fold(result.headline_selections)


def _score_permuted_dataset(sweep: _Sweep, fitter: HeadFitter, dataset: LabeledDataset) -> float:
    experiment = sweep.experiment
    options = experiment.options
    plan = experiment.plan
    if not (is_fold_column(options.folds) or options.test_where):
        # Stratify by the permuted labels. A single repeat can only raise the p-value.
        plan = experiment_setup.build_cv_plans(
            experiment.store, dataset, options, 1, experiment.seen_speakers, SilentMessageLog()
        ).requested
    permuted_fitter = replace(fitter, dataset=dataset, cache_directory=None)
    predictions = _repeat_search(sweep.grid, permuted_fitter, plan)
    scorer = BootstrapScorer(dataset, predictions.rows, options.seed)
    return _compute_permutation_statistic(scorer, predictions)


def _compute_permutation_statistic(
    scorer: BootstrapScorer, predictions: OutOfFoldPredictions
) -> float:
    score = scorer.compute_primary_score(predictions)["score"]
    if score is None:
        raise UsageError("The permutation test has only one class to score. Add speakers.")
    return score


def _fit_final_model(
    sweep: _Sweep,
    fitter: HeadFitter,
    selection: ModelSelection,
    recipe: SegmentationRecipe,
    threshold: float | None,
) -> saved_model.SavedModel:
    experiment = sweep.experiment
    fit = experiment.plan.fits[experiment.plan.final_fold.fit_index]
    members = [
        saved_model.SavedMember(
            sweep.loader.feature_sets[candidate.head_input.model].spec,
            candidate.head_input,
            candidate.head,
            setting_index,
            weight,
            fitter.fit_candidate(candidate, fit),
        )
        for candidate, setting_index, weight in selection.members
    ]
    return saved_model.SavedModel(
        target=experiment.dataset.target,
        members=members,
        per_speaker=experiment.options.per_speaker,
        recipe=recipe,
        encoder_directory_name=None,
        threshold=threshold,
        priors=compute_priors(experiment.dataset, experiment.options),
        ood_ranges=saved_model.compute_training_ranges(
            experiment.store, experiment.dataset, fit.train_rows, members
        ),
    )
