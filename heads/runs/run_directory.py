"""A run's directory: its name and its files."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embedstore.errors import StoreError, UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import OutOfFoldPredictions
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.results.run import PROBABILITY_COLUMN_PREFIX, RUN_FORMAT_VERSION, RunResult
from embedstore.heads.runs.study_export import STUDY_FILENAME, StudyDocument, serialize_study
from embedstore.message_log import MessageLog, logger
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store import checksum_manifest, layout, storage
from embedstore.store.checksum_manifest import RESULT_FILENAME
from embedstore.store.reader import Store
from embedstore.store.steps import to_plain_value

REPORT_FILENAME = "report.html"
SETTINGS_FILENAME = "settings.json"
INPUTS_FILENAME = "inputs.json"
FOLDS_FILENAME = "folds.parquet"
PREDICTIONS_FILENAME = "predictions.parquet"
REPEATS_FILENAME = "repeats.parquet"
GRID_FILENAME = "grid.parquet"
PAPER_DIRECTORY = "paper"
_FALLBACK_RUNS_DIRECTORY = "embedstore-runs"  # in the working directory, for a read-only store
# Options that release 0.2.0 did not have. At their default, they must not change a run's name.
_LATER_OPTIONS = ("side_by_side",)

# Maps a result and its predictions to the HTML report and the paper directory's files, by name.
ReportRenderer = Callable[[RunResult, pd.DataFrame], tuple[str, dict[str, str]]]


class NewerRunFormatError(StoreError):
    """A run is intact, but was written by a later release."""


def prepare_runs_directory(store: Store, out: PathLike | None, notes: MessageLog) -> Path:
    """Return the parent directory for a new run, and create it if it is outside the store."""
    store_runs_directory = store.path / layout.RUNS_DIRECTORY
    if out is None and not layout.is_read_only(store_runs_directory):
        return store_runs_directory
    directory = resolve_local_path(_FALLBACK_RUNS_DIRECTORY if out is None else out)
    if out is None:
        logger.info(
            "You cannot write to the store, so the run goes to %s. See %s.",
            directory,
            format_option("out"),
        )
    if directory.resolve() == store_runs_directory.resolve():
        return store_runs_directory
    if directory.is_file() or directory.resolve().is_relative_to(store.path.resolve()):
        raise UsageError(
            f"{format_option('out')} must be a directory outside the store, and {directory} is not."
        )
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    notes.warn("This run is outside the store, where `forget` does not reach it.")
    return directory


def convert_options_to_settings(options: EvaluationOptions) -> dict[str, Any]:
    """Return the options that identify a run: all but `out`, with their values unconverted."""
    names = [field.name for field in fields(options) if field.name != "out"]
    settings = {name: getattr(options, name) for name in names}
    return {
        name: value
        for name, value in settings.items()
        if name not in _LATER_OPTIONS or value is not None
    }


def compute_run_name(
    command: str,
    settings: Mapping[str, Any],
    dataset: LabeledDataset,
    plan: CVPlan,
    columns: Sequence[str],
) -> str:
    """Name a run by its settings and data, so that repeating a command finds the same run.

    `columns` are those that the run reads besides its target, units and folds. The hash covers the
    keys, values and JSON types of `settings`: changing any of them renames stored runs.
    """
    target = dataset.target
    target_description = {
        "name": target.name,
        "kind": target.kind,
        "classes": target.classes,
        "positive": target.positive,
    }
    description = [settings, target_description, [fold.name for fold in plan.outer_folds]]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=repr).encode())
    table = dataset.segments[list(dict.fromkeys(["id", "speaker", "key", *columns]))]
    digest.update(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    arrays = [dataset.y, dataset.group_indices, dataset.units.indices]
    for fit in plan.fits:
        arrays += [fit.train_rows, fit.scored_rows]
    for array in arrays:
        digest.update(array.tobytes() + b"|")
    slug = re.sub(r"[^\w-]+", "_", "-".join(dataset.target_column.source_columns))[:40]
    return f"{command}-{slug}-{digest.hexdigest()[:8]}"


class RunDirectory:
    """Writes the files of one run. Constructing it touches no file.

    `settings` are the command's options, and `inputs` whatever else identifies the run.
    """

    def __init__(
        self,
        store: Store,
        command: str,
        settings: Mapping[str, Any],
        inputs: Mapping[str, Any],
        dataset: LabeledDataset,
        plan: CVPlan,
        columns: Sequence[str],
        runs_directory: Path,
        study: StudyDocument,
    ) -> None:
        name = compute_run_name(command, {**settings, **inputs}, dataset, plan, columns)
        self.path = runs_directory / name
        self.report_path = self.path / REPORT_FILENAME
        self.work_directory = self.path / checksum_manifest.WORK_DIRECTORY
        self._dataset = dataset
        self._plan = plan
        self._settings = {name: to_plain_value(value) for name, value in settings.items()}
        self._inputs = {"command": command, **inputs, "snapshot": store.delta_names}
        self._study = study
        self._is_outside_store = runs_directory != store.path / layout.RUNS_DIRECTORY

    def read_finished_result(self) -> RunResult | None:
        """Return the stored result if the run is finished and its checksums match."""
        if (
            not (self.path / RESULT_FILENAME).exists()
            or self.work_directory.exists()
            or checksum_manifest.find_mismatched_files(self.path)
        ):
            return None
        result = read_run_result(self.path)
        result["run"] = str(self.path)  # the store may have moved
        result["report"] = str(self.report_path)
        return result

    def has_current_snapshot(self) -> bool:
        """Return whether the stored run read the catalog as it is now, with all of its labels."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.path / INPUTS_FILENAME).read_bytes()) == self._inputs
        return False

    def start_run(self, notes: MessageLog) -> None:
        """Write what describes the run. `forget` finds even an unfinished run by its folds."""
        if self.work_directory.exists():
            notes.info(f"Resuming {self.path.name}.")
        if self._is_outside_store:  # the store's permissions do not protect it
            self.path.mkdir(mode=0o700, exist_ok=True)
        checksum_manifest.reset_manifest(self.path)
        storage.write_json(self.path / SETTINGS_FILENAME, self._settings)
        storage.write_json(self.path / INPUTS_FILENAME, self._inputs)
        storage.write_bytes(self.path / STUDY_FILENAME, serialize_study(self._study))
        self.write_table(FOLDS_FILENAME, self._build_fold_table(repeat_index=0))

    def write_table(self, filename: str, table: pd.DataFrame) -> None:
        # Not CSV: ids would lose leading zeros, and a spreadsheet could run a label as a formula.
        storage.write_atomically(self.path / filename, table.to_parquet)

    def write_predictions(self, predictions: OutOfFoldPredictions) -> None:
        """Write the first repeat's predictions and, if there are more, a table of all repeats."""
        dataset = self._dataset
        rows = predictions.rows
        tables = [
            self._build_fold_table(repeat_index)
            .iloc[rows]
            .reset_index(drop=True)
            .join(build_prediction_table(dataset, OutOfFoldPredictions(rows, values)))
            .assign(unit=dataset.units.indices[rows], group=dataset.group_indices[rows])
            for repeat_index, values in enumerate(predictions.values_by_repeat)
        ]
        self.write_table(PREDICTIONS_FILENAME, tables[0])
        if predictions.later_repeat_values:
            numbered = [table.assign(repeat=number) for number, table in enumerate(tables, 1)]
            self.write_table(REPEATS_FILENAME, pd.concat(numbered, ignore_index=True))

    def finish_run(self, result: RunResult, render_report: ReportRenderer) -> None:
        """Write the result, the report and the checksums, and delete the resume state."""
        predictions = pd.read_parquet(get_all_predictions_path(self.path))
        write_result_and_report(self.path, result, predictions, render_report)
        checksum_manifest.update_manifest(self.path)
        storage.delete_published(self.work_directory)

    def _build_fold_table(self, repeat_index: int) -> pd.DataFrame:
        """Return each row's test fold; for a single split, also the role of the other rows."""
        folds = self._plan.outer_folds
        fold_names = np.full(len(self._dataset), None, object)
        if len(folds) == 1:
            fold_names[:] = "unused"
            fold_names[folds[0].validation_rows] = "validation"
            fold_names[self._plan.get_train_rows(folds[0])] = "train"
        for fold in folds:
            if fold.repeat_index == repeat_index:
                fold_names[fold.test_rows] = fold.name
        return self._dataset.segments[["id", "speaker"]].assign(fold=fold_names)


def write_result_and_report(
    run_path: Path, result: RunResult, predictions: pd.DataFrame, render_report: ReportRenderer
) -> None:
    """Write the paper directory, the report and, last, the result, which marks a finished run."""
    html, paper_files = render_report(result, predictions)

    def write_paper_files(directory: Path) -> None:
        directory.mkdir()
        for filename, text in paper_files.items():
            (directory / filename).write_text(text, "utf-8", newline="")

    storage.delete_published(run_path / PAPER_DIRECTORY)
    storage.write_atomically(run_path / PAPER_DIRECTORY, write_paper_files)
    storage.write_atomically(
        run_path / REPORT_FILENAME, lambda path: path.write_text(html, "utf-8")
    )
    storage.write_json(run_path / RESULT_FILENAME, result)


def build_prediction_table(
    dataset: LabeledDataset, predictions: OutOfFoldPredictions
) -> pd.DataFrame:
    """Return the columns `truth`, `prediction`, and `p:CLASS` for each class's probability."""
    target = dataset.target
    columns = {
        "truth": target.decode_labels(dataset.y[predictions.rows]).tolist(),
        "prediction": target.decode_labels(predictions.get_point_predictions(target)).tolist(),
    }
    for class_index, label in enumerate(target.classes):
        columns[f"{PROBABILITY_COLUMN_PREFIX}{label}"] = predictions.values[:, class_index]
    return pd.DataFrame(columns)


def read_run_result(run_path: Path) -> RunResult:
    """Raise StoreError if the run is unfinished, corrupt, or of a newer format."""
    result_path = run_path / RESULT_FILENAME
    try:
        result = json.loads(result_path.read_bytes())
        validate_run_format(result, run_path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StoreError(
            f"{run_path} is not a finished run. {format_command('runs')} lists a store's runs."
        ) from error
    except ValueError as error:
        raise StoreError(f"{result_path} is corrupt. Repeat the run, or remove it.") from error
    return result


def validate_run_format(result: object, run_path: Path) -> None:
    """Raise NewerRunFormatError if the parsed `result.json` of `run_path` has a newer format."""
    version = result.get("format") if isinstance(result, dict) else None  # absent up to 0.2.0
    if isinstance(version, int) and version > RUN_FORMAT_VERSION:
        raise NewerRunFormatError(
            f"{run_path} has run format {version}, and this release reads formats up to "
            f"{RUN_FORMAT_VERSION}. Upgrade embedstore."
        )


def get_all_predictions_path(run_path: Path) -> Path:
    """Return the table with the predictions of every repeat. With several, it has `repeat`."""
    repeats_path = run_path / REPEATS_FILENAME
    return repeats_path if repeats_path.exists() else run_path / PREDICTIONS_FILENAME


def read_run_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (FileNotFoundError, ValueError) as error:
        raise StoreError(f"{path} is corrupt or missing. Repeat the run.") from error
