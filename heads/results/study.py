"""The schema of the result of `run`."""

from typing import NotRequired, TypedDict

from embedstore.diarization.results import DiarizationResult
from embedstore.extraction.results import ExtractResult
from embedstore.heads.results.run import RunResult
from embedstore.maintenance.results import ImportFeaturesResult, LabelResult
from embedstore.results import SkippedEntry


class StepOutcome(TypedDict):
    """What one step of a study did."""

    command: str
    """The step's command, such as `extract`."""
    already_done: bool
    """Whether an earlier call had done all of the step's work."""
    result: NotRequired[
        DiarizationResult | ExtractResult | LabelResult | ImportFeaturesResult | RunResult
    ]
    """The command's result. Absent for a `label` or `import` step that was already done."""


class StudyResult(TypedDict):
    """The result of `run`."""

    store: str | None
    """Absolute path of the store. Null if the study has only `segment` steps, and names none."""
    steps: list[StepOutcome]
    """One for each step, in the order of the file."""
    skipped: list[SkippedEntry]
    """The inputs that any step could not use."""
