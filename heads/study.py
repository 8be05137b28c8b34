"""`run`: execute the steps of a study file, and skip those that are done."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embedstore.extraction.step_records import read_finished_diarization
from embedstore.heads.experiment import ReusedRunResult
from embedstore.heads.results.study import StepOutcome, StudyResult
from embedstore.heads.selection.options import SweepOptions
from embedstore.heads.study_file import STEP_FUNCTIONS, add_step_to_errors, load_study
from embedstore.heads.sweep_runner import run_sweep
from embedstore.message_log import logger
from embedstore.paths import PathLike
from embedstore.store import leases
from embedstore.store.feature_sets import read_specs
from embedstore.store.reader import compute_change_token
from embedstore.store.step_history import StepRecord, build_table_record, read_step_history
from embedstore.store.steps import Step, build_step

_TABLE_COMMANDS = ("label", "import")


def run(study: PathLike, *, store: PathLike | None = None) -> StudyResult:
    """Run the steps of a study file in order, and skip those that are done.

    A step is a `[[step]]` table. Its `command` is `segment`, `extract`, `label`, `import`, `sweep`,
    `train` or `finetune`, and its other keys are that command's arguments and options. Every step
    is validated before the first one runs. Repeating an interrupted call resumes it.

    Parameters
    ----------
    study : str or path-like
        The TOML file. Relative paths in it start from its directory.
    store : str or path-like, optional
        The store of all steps. Defaults to the file's `store` key.

    Returns
    -------
    StudyResult
        The result of each step.

    Raises
    ------
    UsageError
        If the file is not TOML, or a step has an unknown, missing or invalid key.
    SourceError
        If the file, or an input that it names, does not exist.
    EmbedstoreError
        Any error of a step's command, with the step's number.
    """
    plan = load_study(study, store)
    runner = _StepRunner(plan.store, plan.steps) if plan.store else None
    result = StudyResult(store=str(plan.store) if plan.store else None, steps=[], skipped=[])
    for number, step in enumerate(plan.steps, 1):
        logger.info("Step %d of %d: %s", number, len(plan.steps), step["command"])
        with add_step_to_errors(plan.path, number, step["command"]):
            if runner and step["command"] != "segment":
                outcome = runner.run_step(step)
            else:
                outcome = _run_segment(step)
        result["steps"].append(outcome)
        step_result: Mapping[str, Any] = outcome.get("result", {})
        result["skipped"] += step_result.get("skipped", [])
    return result


def _run_segment(step: Step) -> StepOutcome:
    if result := read_finished_diarization(_normalize_step(step)):
        return {"command": "segment", "already_done": True, "result": result}
    result = STEP_FUNCTIONS["segment"](**step["options"])
    return {"command": "segment", "already_done": False, "result": result}


def _normalize_step(step: Step) -> Step:
    """Return `step` as its command records it."""
    return build_step(step["command"], STEP_FUNCTIONS[step["command"]], step["options"])


class _StepRunner:
    """Runs those of a study's `steps` that use `store`. Pass them to `run_step` in order.

    A table step is done if the store recorded it after everything that could change its effect: the
    study's earlier table steps, the changes of its earlier extractions, and any other table.
    """

    def __init__(self, store: Path, steps: list[Step]) -> None:
        self._store = store
        expected_records = [
            build_table_record(_normalize_step(step))
            for step in steps
            if step["command"] in _TABLE_COMMANDS
        ]
        self._min_record_index = 0  # an earlier record does not show that the next step is done
        for index, record in enumerate(self._read_records()):
            if record["step"]["command"] in _TABLE_COMMANDS and record not in expected_records:
                self._min_record_index = index + 1

    def run_step(self, step: Step) -> StepOutcome:
        if step["command"] == "extract":
            return self._run_extraction(step)
        if step["command"] in _TABLE_COMMANDS:
            return self._apply_table(step)
        return self._run_experiment(step)

    def _run_extraction(self, step: Step) -> StepOutcome:
        """`extract` itself finds what is missing, and encodes only that."""
        change_token = compute_change_token(self._store)
        result = STEP_FUNCTIONS["extract"](store=self._store, **step["options"])
        for index, record in enumerate(self._read_records()):
            is_same_source = record["step"]["options"].get("source") == step["options"]["source"]
            if record["changes_catalog"] and is_same_source:
                self._min_record_index = max(self._min_record_index, index + 1)
        is_unchanged = compute_change_token(self._store) == change_token
        return {"command": "extract", "already_done": is_unchanged, "result": result}

    def _apply_table(self, step: Step) -> StepOutcome:
        command = step["command"]
        options = step["options"]
        records = self._read_records()
        record = build_table_record(_normalize_step(step))
        is_done = record in records[self._min_record_index :]
        if command == "import":
            is_done &= any(spec.name == options["name"] for spec in read_specs(self._store))
            if any(_is_same_import(other["step"], step) for other in records):
                options = options | {"force": True}  # it replaces its own earlier result
        if is_done:
            self._min_record_index = records.index(record, self._min_record_index) + 1
            return {"command": command, "already_done": True}
        result = STEP_FUNCTIONS[command](self._store, **options)
        self._min_record_index = len(self._read_records())
        return {"command": command, "already_done": False, "result": result}

    def _run_experiment(self, step: Step) -> StepOutcome:
        command = step["command"]
        if command == "finetune":
            result = STEP_FUNCTIONS[command](self._store, **step["options"])
        else:
            options = SweepOptions(**step["options"])
            with leases.hold_writer_lease(self._store, command):
                result = run_sweep(
                    self._store, options, save_model=command == "train", reuse_finished=True
                )
        is_reused = isinstance(result, ReusedRunResult)
        return {"command": command, "already_done": is_reused, "result": result}

    def _read_records(self) -> list[StepRecord]:
        return read_step_history(self._store).records


def _is_same_import(step: Step, other: Step) -> bool:
    return step["command"] == other["command"] and all(
        step["options"][name] == other["options"][name] for name in ("name", "table")
    )
