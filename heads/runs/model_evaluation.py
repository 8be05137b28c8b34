"""Find the run that evaluated a saved model, and attach its score to the model."""

import re
from dataclasses import replace
from pathlib import Path

from embedstore.heads.report.model_card import summarize_model_evaluation
from embedstore.heads.results.run import RunResult
from embedstore.heads.runs.run_directory import read_run_result
from embedstore.heads.runs.saved_model import SavedModel, load_model
from embedstore.store.checksum_manifest import RESULT_FILENAME

_FOLD_DIRECTORY_PATTERN = re.compile(r"(unseen-)?fold-\d+|unseen")  # within a fine-tuning run


def find_model_result(model_directory: Path) -> RunResult | None:
    """Return the result of the model's run, or None for an export or an unfinished run."""
    run_directory = model_directory.resolve()
    if _FOLD_DIRECTORY_PATTERN.fullmatch(run_directory.name):
        run_directory = run_directory.parent
    return read_run_result(run_directory) if (run_directory / RESULT_FILENAME).exists() else None


def load_evaluated_model(directory: Path) -> SavedModel:
    """As `load_model`, with the `evaluation` of a model that is still in its run."""
    model = load_model(directory)
    if model.evaluation is None and (result := find_model_result(directory)):
        return replace(model, evaluation=summarize_model_evaluation(result))
    return model
