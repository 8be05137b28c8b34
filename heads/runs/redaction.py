"""Plan and apply the removal of a forgotten speaker's data from the files of one run."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from embedstore.encoders.checkpoint import TUNING_METADATA_KEY
from embedstore.heads.evaluation.dataset import strip_common_directory
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.heads.results.run import RunResult
from embedstore.heads.runs.result_redaction import (
    RunSegments,
    is_identifying_value,
    redact_options,
    redact_result,
    redact_result_options,
)
from embedstore.heads.runs.run_directory import (
    FOLDS_FILENAME,
    GRID_FILENAME,
    PAPER_DIRECTORY,
    PREDICTIONS_FILENAME,
    REPEATS_FILENAME,
    REPORT_FILENAME,
    SETTINGS_FILENAME,
    ReportRenderer,
    validate_run_format,
    write_result_and_report,
)
from embedstore.heads.runs.saved_model import (
    MODEL_ARRAYS_FILENAME,
    MODEL_FILENAME,
    PARTICIPANT_DATA_BY_HEAD,
    list_head_names,
)
from embedstore.heads.runs.step_redaction import SpeakerStepRedactor
from embedstore.heads.runs.study_export import STUDY_FILENAME, read_run_study, serialize_study
from embedstore.maintenance.forget import SpeakerIdentifiers
from embedstore.store import checksum_manifest, filters, storage
from embedstore.store.checksum_manifest import RESULT_FILENAME
from embedstore.store.storage import write_json
from embedstore.store.tombstones import redact_training_record

_PREDICTION_TABLE_NAMES = (GRID_FILENAME, REPEATS_FILENAME, PREDICTIONS_FILENAME)
# The folds are rewritten last, because a repeated `forget` finds an interrupted run by them.
_TABLE_NAMES = (*_PREDICTION_TABLE_NAMES, FOLDS_FILENAME)
_REPORT_NAMES = (PAPER_DIRECTORY, REPORT_FILENAME)


class RunRedactor:
    """The `RedactionPlan` of one run. The constructor only reads, and `apply_redaction` writes.

    A file that cannot be parsed could contain anything, so it is deleted. A run of a newer format
    may hold the speaker's data in unknown keys, so the constructor raises NewerRunFormatError.
    """

    def __init__(
        self, render_report: ReportRenderer, run_directory: Path, identifiers: SpeakerIdentifiers
    ) -> None:
        self.run_directory = run_directory
        self._render_report = render_report
        self._identifiers = identifiers
        self._unreadable_paths: list[Path] = []
        self._tables = self._load_tables()
        self._result: RunResult | None = self._load_json(run_directory / RESULT_FILENAME)
        validate_run_format(self._result, run_directory)
        self._settings: dict[str, Any] = self._load_json(run_directory / SETTINGS_FILENAME) or {}
        self._redacted_settings = redact_options(
            self._settings, self._settings.get("target", ""), identifiers
        )
        self._study = self._load_file(run_directory / STUDY_FILENAME, read_run_study)

        self.segment_ids = self._find_speaker_segment_ids()
        lists_segments = FOLDS_FILENAME in self._tables or PREDICTIONS_FILENAME in self._tables
        self._may_use_speaker = bool(self.segment_ids) or not lists_segments
        # A run that did not use the speaker can still name them, in a filter that excludes them.
        self._result_names_speaker = bool(
            self._result and redact_result_options(self._result, identifiers) != self._result
        )
        self._has_identifying_class = self._check_for_identifying_class()
        is_affected = (
            self._may_use_speaker
            or self._result_names_speaker
            or self._settings != self._redacted_settings
        )

        has_results = any(
            (run_directory / name).exists() for name in (*_REPORT_NAMES, RESULT_FILENAME)
        )
        can_render_report = self._result is not None and PREDICTIONS_FILENAME in self._tables
        self.deletes_results = has_results and (
            self._has_identifying_class or (is_affected and not can_render_report)
        )

        model_paths = sorted(run_directory.rglob(MODEL_FILENAME)) if is_affected else []
        self.models_to_delete = self._select_models_to_delete(model_paths)
        self._redacted_encoder_configs = self._redact_encoder_configs()
        trained_paths = [
            *(model_paths if self._may_use_speaker else []),
            *self._redacted_encoder_configs,
        ]
        self.models_trained_on_speaker = [
            path for path in trained_paths if path not in self.models_to_delete
        ]

    def apply_redaction(self) -> None:
        """Delete and rewrite the run's files, and update their checksums."""
        directory = self.run_directory
        had_manifest = bool(storage.list_published(directory)[0])
        deleted_paths = self._list_deleted_paths()
        writers = {
            path: write
            for path, write in self._build_writers().items()
            if path not in deleted_paths
        }
        self._remove_checksums([*deleted_paths, *writers], directory / RESULT_FILENAME in writers)
        for path in deleted_paths:
            storage.delete_published(path)
        for write in writers.values():
            write()
        if had_manifest or checksum_manifest.is_manifest_missing(directory):
            checksum_manifest.update_manifest(directory)

    def _load_file[T](self, path: Path, parse: Callable[[Path], T]) -> T | None:
        """Parse `path`. Return None if it is absent, or if it is corrupt and so will be deleted."""
        try:
            return parse(path)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise
        except (ValueError, OSError):
            self._unreadable_paths.append(path)
            return None

    def _load_json(self, path: Path) -> Any:
        return self._load_file(path, lambda path: json.loads(path.read_bytes()))

    def _load_tables(self) -> dict[str, pd.DataFrame]:
        tables = {}
        for name in _TABLE_NAMES:
            table = self._load_file(self.run_directory / name, pd.read_parquet)
            if table is not None:
                tables[name] = table
        return tables

    def _find_speaker_segment_ids(self) -> set[str]:
        """Return the run's segments that are the speaker's now, or were when the run was made."""
        segment_ids: set[str] = set()
        for table in self._tables.values():
            is_speaker_now = table["id"].isin(self._identifiers.segment_ids)
            was_speaker = table.get("speaker") == self._identifiers.speaker
            segment_ids.update(table["id"][is_speaker_now | was_speaker])
        return segment_ids

    def _select_run_segments(self) -> RunSegments:
        most_complete_table = list(self._tables.values())[-1]
        segments = self._identifiers.segments
        segments = segments[segments["id"].isin(most_complete_table["id"])]
        segments = segments.assign(path=strip_common_directory(segments["path"]))
        is_forgotten = segments["id"].isin(self.segment_ids)
        return RunSegments(forgotten=segments[is_forgotten], remaining=segments[~is_forgotten])

    def _check_for_identifying_class(self) -> bool:
        """Return whether the target has a text label that only the speaker had.

        Such a label describes them, and it appears throughout the results and the saved model.
        """
        target_name = self._result["target"]["name"] if self._result else None
        target_condition = target_name or self._settings.get("target")
        for column, value in filters.list_filter_values(target_condition):
            if is_identifying_value(self._identifiers, column, value):
                return True
        predictions = self._tables.get(PREDICTIONS_FILENAME)
        if predictions is None or not self.segment_ids:
            return False
        is_forgotten = predictions["id"].isin(self.segment_ids)
        labels = set(predictions["truth"][is_forgotten]) - set(predictions["truth"][~is_forgotten])
        remaining_segments = self._select_run_segments().remaining  # includes training-only rows
        if target_name in remaining_segments:
            labels -= set(remaining_segments[target_name].dropna())
        return any(isinstance(label, str) for label in labels)

    def _select_models_to_delete(self, model_paths: list[Path]) -> list[Path]:
        """Return the models that may contain the speaker's labels or vectors."""
        if self._has_identifying_class:
            return model_paths
        if not self._may_use_speaker:
            return []
        unsafe_heads = {None, *PARTICIPANT_DATA_BY_HEAD}  # None is the head of a corrupt model
        return [
            path
            for path in model_paths
            if unsafe_heads.intersection(list_head_names(self._load_json(path) or {}))
        ]

    def _redact_encoder_configs(self) -> dict[Path, dict[str, Any]]:
        """Return the new config of each fine-tuned encoder whose record names the speaker."""
        redacted_configs = {}
        for path in sorted(self.run_directory.rglob("encoder-*/config.json")):
            if not (config := self._load_json(path)):
                continue
            record = config[TUNING_METADATA_KEY]
            redacted_record = redact_training_record(record, self._identifiers.aliases_and_keys)
            if redacted_record != record:
                redacted_configs[path] = config | {TUNING_METADATA_KEY: redacted_record}
        return redacted_configs

    def _list_deleted_paths(self) -> list[Path]:
        directory = self.run_directory
        paths = [
            *self._unreadable_paths,
            *(path.with_suffix(".npz") for path in self.models_to_delete),
            *self.models_to_delete,
        ]
        if self._may_use_speaker:  # a killed run can leave a model's arrays without its JSON
            array_paths = directory.rglob(MODEL_ARRAYS_FILENAME)
            paths += [path for path in array_paths if not path.with_suffix(".json").exists()]
        if self.deletes_results:
            paths += [directory / name for name in (*_REPORT_NAMES, RESULT_FILENAME)]
        if self._has_identifying_class:
            paths += [directory / name for name in _PREDICTION_TABLE_NAMES]
        return paths

    def _build_writers(self) -> dict[Path, Callable[[], None]]:
        """Return the function that rewrites each affected file, in the order in which to run."""
        directory = self.run_directory
        writers: dict[Path, Callable[[], None]] = {
            path: partial(write_json, path, config)
            for path, config in self._redacted_encoder_configs.items()
        }
        if self._redacted_settings != self._settings:
            path = directory / SETTINGS_FILENAME
            writers[path] = partial(write_json, path, self._redacted_settings)
        if self._study:
            redactor = SpeakerStepRedactor(self._identifiers)
            study = redactor.redact_study(self._study, uses_speaker=bool(self.segment_ids))
            if study != self._study:
                path = directory / STUDY_FILENAME
                writers[path] = partial(storage.write_bytes, path, serialize_study(study))

        tables = self._tables
        if self.segment_ids:
            tables = {
                name: table[~table["id"].isin(self.segment_ids)].reset_index(drop=True)
                for name, table in tables.items()
            }
        if result := self._build_redacted_result(tables):
            writers[directory / RESULT_FILENAME] = partial(
                write_result_and_report,
                directory,
                result,
                tables.get(REPEATS_FILENAME, tables[PREDICTIONS_FILENAME]),
                self._render_report,
            )
        if self.segment_ids:
            for name, table in tables.items():
                path = directory / name
                writers[path] = partial(storage.write_atomically, path, table.to_parquet)
        return writers

    def _build_redacted_result(self, remaining_tables: dict[str, pd.DataFrame]) -> RunResult | None:
        """Return the new result, or None if the stored one is unchanged or deleted."""
        if not self._result or self.deletes_results:
            return None
        if self.segment_ids:
            folds = remaining_tables.get(FOLDS_FILENAME, remaining_tables[PREDICTIONS_FILENAME])
            return redact_result(
                self._result,
                self._identifiers,
                self._select_run_segments(),
                ablated_columns=parse_list_option(self._settings.get("ablate")),
                remaining_fold_names=set(folds["fold"].dropna()),
            )
        if self._result_names_speaker:
            return redact_result_options(self._result, self._identifiers)
        return None

    def _remove_checksums(self, changed_paths: list[Path], rewrites_report: bool) -> None:
        """Remove the manifest's entries for `changed_paths`, which are about to change.

        An entry that is already mismatched stays, so that `verify` still reports that damage. The
        report's files are the exception, since they are replaced whole.
        """
        directory = self.run_directory
        report_paths = {directory / name for name in _REPORT_NAMES}
        entries = {directory / path.relative_to(directory).parts[0] for path in changed_paths}
        if rewrites_report:
            entries |= report_paths
        if entries:
            entries -= set(checksum_manifest.find_mismatched_files(directory)) - report_paths
        checksum_manifest.remove_entries(directory, entries)
