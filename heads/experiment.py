"""The lifecycle that `sweep`, `train` and `finetune` share.

A command calls, in order:

1. `load_experiment_data`, and then selects its feature sets;
2. `plan_experiment`;
3. `Experiment.locate_run` and `RunDirectory.start_run`, and then trains its models;
4. `evaluate_headline`, and then runs its own controls;
5. `finish_experiment`.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from html import escape
from pathlib import Path
from typing import Any, cast

import numpy as np

from embedstore.heads.analysis.demographics import evaluate_demographics, read_demographics
from embedstore.heads.analysis.provenance import collect_provenance
from embedstore.heads.analysis.summary import summarize_evaluation
from embedstore.heads.analysis.thresholds import score_at_thresholds
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.priors import compute_priors
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.report import text_summary
from embedstore.heads.report.rendering import render_report
from embedstore.heads.results.analyses import ThresholdScores
from embedstore.heads.results.controls import list_confounds
from embedstore.heads.results.run import (
    RUN_FORMAT_VERSION,
    EvaluationSummary,
    RunDetails,
    RunResult,
)
from embedstore.heads.results.scores import ScoresByLevel
from embedstore.heads.runs import experiment_setup
from embedstore.heads.runs.out_of_fold import read_prediction_values
from embedstore.heads.runs.run_directory import RunDirectory, convert_options_to_settings
from embedstore.heads.runs.study_export import build_run_study
from embedstore.heads.runs.text_inputs import TextSelector, compute_transcripts_digest
from embedstore.heads.selection.nested_cv import collect_out_of_fold_predictions
from embedstore.heads.selection.options import SweepOptions
from embedstore.message_log import MessageLog
from embedstore.paths import PathLike
from embedstore.store.features import Features
from embedstore.store.reader import Store
from embedstore.store.steps import build_step


@dataclass(frozen=True)
class ExperimentData[OptionsT: EvaluationOptions]:
    """A call's options, and the labeled segments that they select."""

    options: OptionsT
    store: Store
    dataset: LabeledDataset
    notes: MessageLog
    start_time: float  # from time.perf_counter
    default_text_sets: Sequence[Features]  # those that a sweep adds if no model is named


@dataclass(frozen=True)
class Experiment[OptionsT: EvaluationOptions](ExperimentData[OptionsT]):
    """An experiment's data, with its feature sets and splits."""

    feature_sets: Sequence[Features]
    seen_speakers: Sequence[str]  # seen by a fine-tuned encoder, and therefore never scored
    plan: CVPlan
    speaker_disjoint_plan: CVPlan | None  # the control for a split by segment
    subgroup_columns: Sequence[str]

    def locate_run(
        self,
        command: str,
        runs_directory: Path,
        extra_settings: Mapping[str, Any],
        extra_columns: Sequence[str] = (),
    ) -> RunDirectory:
        """Return the run's directory. Its name also hashes `extra_settings` and `extra_columns`."""
        specs = [features.spec for features in self.feature_sets]
        inputs = {"feature_sets": [spec.id for spec in specs], **extra_settings}
        if any(features.spec.is_text for features in self.feature_sets):
            store_indices = self.dataset.store_indices
            inputs["transcripts"] = compute_transcripts_digest(self.store, store_indices)
        columns = [*self.subgroup_columns, *extra_columns]
        settings = convert_options_to_settings(self.options)
        step = build_step(command, type(self.options), settings)
        study = build_run_study(self.store, step, specs, set(self.dataset.segments["source"]))
        return RunDirectory(
            self.store,
            command,
            settings,
            inputs,
            self.dataset,
            self.plan,
            columns,
            runs_directory,
            study,
        )

    def score_speaker_disjoint(self, predictions: OutOfFoldPredictions) -> ScoresByLevel:
        """Score the `predictions` of `speaker_disjoint_plan`, whose test rows may differ."""
        priors = compute_priors(self.dataset, self.options)
        scorer = BootstrapScorer(self.dataset, predictions.rows, self.options.seed, priors)
        return scorer.compute_metrics(predictions)


@dataclass(frozen=True)
class HeadlineEvaluation:
    """The test predictions of the selected models, and their scores."""

    predictions: OutOfFoldPredictions
    scorer: BootstrapScorer  # controls reuse its resamples, so that differences are paired
    summary: EvaluationSummary
    threshold_scores: ThresholdScores | None


def load_experiment_data[OptionsT: EvaluationOptions](
    store_path: PathLike, options: OptionsT
) -> ExperimentData[OptionsT]:
    start_time = time.perf_counter()
    notes = MessageLog()
    store = Store(store_path, options.missing)
    if not isinstance(options, SweepOptions):
        dataset = experiment_setup.load_labeled_dataset(store, options, notes)
        return ExperimentData(options, store, dataset, notes, start_time, ())
    selector = TextSelector(store, options.model, options.robustness, notes)
    dataset = experiment_setup.load_labeled_dataset(
        store, options, notes, selector.select_rows, options.side_by_side
    )
    return ExperimentData(options, store, dataset, notes, start_time, selector.default_sets)


def plan_experiment[OptionsT: EvaluationOptions](
    data: ExperimentData[OptionsT], feature_sets: Sequence[Features], default_repeat_count: int
) -> Experiment[OptionsT]:
    """Split the dataset, with no test speaker that one of `feature_sets` was fine-tuned on."""
    options = data.options
    seen_speakers = experiment_setup.find_speakers_seen_in_training(
        data.store, feature_sets, data.dataset, data.notes
    )
    repeat_count = default_repeat_count if options.repeats is None else options.repeats
    plans = experiment_setup.build_cv_plans(
        data.store, data.dataset, options, repeat_count, seen_speakers, data.notes
    )
    return Experiment(
        **vars(data),
        feature_sets=feature_sets,
        seen_speakers=seen_speakers,
        plan=plans.requested,
        speaker_disjoint_plan=plans.speaker_disjoint,
        subgroup_columns=experiment_setup.resolve_subgroup_columns(
            data.store, data.dataset, options, plans.requested
        ),
    )


def evaluate_headline(
    experiment: Experiment,
    test_values: Sequence[np.ndarray],
    thresholds: Sequence[float],
    covariate_columns: Sequence[str] = (),
) -> HeadlineEvaluation:
    """Score each outer fold's `test_values`; with `sensitivity`, also at its `thresholds` entry."""
    options = experiment.options
    dataset = experiment.dataset
    predictions = collect_out_of_fold_predictions(experiment.plan, test_values)
    priors = compute_priors(dataset, options)
    scorer = BootstrapScorer(dataset, predictions.rows, options.seed, priors)
    summary = summarize_evaluation(
        experiment.store,
        dataset,
        experiment.plan,
        predictions,
        scorer,
        options,
        experiment.subgroup_columns,
        covariate_columns,
    )
    threshold_scores = None
    if options.sensitivity:
        threshold_scores = score_at_thresholds(
            dataset,
            experiment.plan,
            test_values,
            thresholds,
            scorer,
            target_sensitivity=options.sensitivity,
            prevalence=summary["prevalence"],
        )
    return HeadlineEvaluation(predictions, scorer, summary, threshold_scores)


def finish_experiment(
    experiment: Experiment, run: RunDirectory, headline: HeadlineEvaluation, details: RunDetails
) -> RunResult:
    """Assemble the result, write it with the predictions and the report, and return it."""
    if headline.threshold_scores is not None:
        details = {**details, "threshold": headline.threshold_scores}
    provenance = collect_provenance(experiment.store, experiment.dataset, experiment.feature_sets)
    run.write_predictions(headline.predictions)
    result: RunResult = {
        "format": RUN_FORMAT_VERSION,
        "run": str(run.path),
        "report": str(run.report_path),
        **headline.summary,
        **provenance,
        **details,
        "notes": list(experiment.notes),
        "seconds": time.perf_counter() - experiment.start_time,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    result["confounds"] = list_confounds(result)
    run.finish_run(result, render_report)
    return add_notebook_display(result)


def reuse_finished_run(experiment: Experiment, run: RunDirectory, result: RunResult) -> RunResult:
    """Return the stored `result` of `run` as a `ReusedRunResult`."""
    experiment.notes.info(f"This run is finished already: {run.path}")
    return cast(RunResult, ReusedRunResult(_update_demographics(experiment, run, result)))


def _update_demographics(experiment: Experiment, run: RunDirectory, result: RunResult) -> RunResult:
    """Repeat the check of age and sex for a finished run, and rewrite the run if that changes it.

    The run's name does not depend on those labels, so they may have been added or corrected since.
    """
    dataset = experiment.dataset
    options = experiment.options
    demographics = read_demographics(dataset, experiment.store.suspected_codes)
    rows = np.sort(np.concatenate([fold.test_rows for fold in experiment.plan.first_repeat_folds]))
    values, *later_values = read_prediction_values(
        run.path, dataset.segments["id"].iloc[rows], dataset.target.classes
    )
    predictions = OutOfFoldPredictions(rows, values, tuple(later_values))
    scorer = BootstrapScorer(dataset, rows, options.seed)
    check = evaluate_demographics(
        dataset, experiment.plan, demographics, predictions, scorer, options
    )
    updated: RunResult = {**result, "demographics": check}
    updated["confounds"] = list_confounds(updated)
    if check != result.get("demographics", {"score": None, "interval": None, "explains": None}):
        run.finish_run(updated, render_report)
    return updated


class DisplayableRunResult(dict[str, Any]):
    """A `RunResult` that IPython and Jupyter display as its summary. Its `repr` is a dict's."""

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(self._format_summary())

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(self._format_summary())}</pre>'

    def _format_summary(self) -> str:
        result = cast(RunResult, self)
        lines = [*text_summary.summarize_result(result), "", *text_summary.describe_details(result)]
        return "\n".join([*lines, f"Report: {result['report']}", f"Run: {result['run']}"])


class ReusedRunResult(DisplayableRunResult):
    """The result of a run that an earlier call finished."""


def add_notebook_display(result: RunResult) -> RunResult:
    return cast(RunResult, DisplayableRunResult(result))
