"""`runs`: list a store's runs, or compare some on the segments that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.errors import StoreError, UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import (
    BootstrapScorer,
    OutOfFoldPredictions,
    get_improvement_sign,
    get_primary_metric,
)
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.evaluation.units import SEGMENT_LEVEL, SPEAKER_LEVEL, EvaluationUnits
from embedstore.heads.results.controls import list_confounds
from embedstore.heads.results.listing import RunDifference, RunOverview, RunsResult
from embedstore.heads.results.run import RunResult
from embedstore.heads.runs.out_of_fold import read_prediction_values
from embedstore.heads.runs.run_directory import (
    PREDICTIONS_FILENAME,
    NewerRunFormatError,
    read_run_result,
    read_run_table,
)
from embedstore.message_log import logger
from embedstore.option_names import format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store import layout
from embedstore.store.checksum_manifest import RESULT_FILENAME


def runs(store: PathLike, compare: Sequence[PathLike] = ()) -> RunsResult:
    """List the runs of a store, or compare some of them.

    A comparison is paired: it uses the segments that both runs scored, and the same bootstrap
    resamples of their speakers.

    Parameters
    ----------
    store : path
        The store.
    compare : list of str or path
        The names or directories of runs. Each run after the first is compared with the first. By
        default, all runs are listed and none is compared.

    Returns
    -------
    RunsResult
        The design and headline score of each run. A listing has the oldest run first, and
        unfinished or corrupt runs last. It omits, with a warning, runs of a newer format.

    Raises
    ------
    UsageError
        If two compared runs differ in their labels, unit or kind of split, or share too few
        segments.
    StoreError
        If `store` is not a store, or a compared run is missing, unfinished or corrupt.
    """
    runs_directory = layout.resolve_existing_store(store) / layout.RUNS_DIRECTORY
    directories = [_resolve_run_directory(runs_directory, name) for name in compare]
    if not directories:
        return {"runs": _list_runs(runs_directory)}

    overviews = []
    for directory in directories:
        overview = _build_overview(directory, read_run_result(directory))
        if directory != directories[0]:
            overview["difference"] = _compare_runs(_load_run(directory), _load_run(directories[0]))
        overviews.append(overview)
    return {"runs": overviews}


@dataclass(frozen=True)
class _FinishedRun:
    directory: Path
    result: RunResult
    predictions: pd.DataFrame  # of the first repeat, indexed by segment id

    @property
    def name(self) -> str:
        return self.directory.name


def _resolve_run_directory(runs_directory: Path, run: PathLike) -> Path:
    """Return `run` if it is the path of a finished run, or else the store's run of that name."""
    is_path = len(Path(run).parts) > 1
    if is_path and (resolve_local_path(run) / RESULT_FILENAME).exists():
        return resolve_local_path(run)
    return runs_directory / Path(run).name


def _list_runs(runs_directory: Path) -> list[RunOverview]:
    overviews = []
    for directory in sorted(runs_directory.glob("[!.]*/")):
        overview: RunOverview = {"name": directory.name, "run": str(directory), "finished": None}
        try:
            if (directory / RESULT_FILENAME).exists():
                overview = _build_overview(directory, read_run_result(directory))
        except NewerRunFormatError as error:  # listing it as corrupt would invite its deletion
            logger.warning("Not listed: %s", error)
            continue
        except StoreError:
            overview["damaged"] = True
        overviews.append(overview)
    return sorted(overviews, key=lambda overview: overview["finished"] or "~")  # "~" sorts last


def _build_overview(directory: Path, result: RunResult) -> RunOverview:
    scores = result["headline"][result["level"]]
    recording = result.get("recording")
    return {
        "name": directory.name,
        "run": str(directory),
        "finished": result["finished"],
        "split": result["split"],
        "folds": result["folds"],
        "metric": result["metric"],
        "level": result["level"],
        "unit": _get_unit_name(result),
        "repeats": result.get("repeats", 1),
        "target": result["target"]["name"],
        "score": scores[result["metric"]],
        "interval": scores["intervals"].get(result["metric"]),
        "recording_explains": recording["explains"] if recording else None,
        "confounds": list_confounds(result),
    }


def _get_unit_name(result: RunResult) -> str:
    return result.get("unit", result["level"])


def _load_run(directory: Path) -> _FinishedRun:
    result = read_run_result(directory)
    predictions = read_run_table(directory / PREDICTIONS_FILENAME).set_index("id")
    return _FinishedRun(directory, result, predictions)


def _compare_runs(run: _FinishedRun, base_run: _FinishedRun) -> RunDifference:
    shared_ids = run.predictions.index.intersection(base_run.predictions.index)
    _validate_comparable(run, base_run, shared_ids)
    dataset = _rebuild_dataset(base_run, shared_ids)
    target = dataset.target
    scorer = BootstrapScorer(dataset, np.arange(len(dataset)), seed=0)
    difference = scorer.compute_paired_difference(
        _load_predictions(run, shared_ids, target), _load_predictions(base_run, shared_ids, target)
    )
    if difference["score"] is None or difference["interval"] is None:
        raise UsageError(
            f"{run.name} and {base_run.name} share too few segments to be compared. "
            f"{difference['caveat']}"
        )
    better_name = None
    if not difference["interval"][0] <= 0 <= difference["interval"][1]:
        is_improvement = get_improvement_sign(target) * difference["score"] > 0
        better_name = run.name if is_improvement else base_run.name
    return {
        "score": difference["score"],
        "interval": difference["interval"],
        "metric": get_primary_metric(target),
        "better": better_name,
        "segments": len(dataset),
        "speakers": int(dataset.speaker_indices.max() + 1),
        "unshared": {
            run.name: len(run.predictions) - len(dataset),
            base_run.name: len(base_run.predictions) - len(dataset),
        },
    }


def _validate_comparable(run: _FinishedRun, base_run: _FinishedRun, shared_ids: pd.Index) -> None:
    names = f"{run.name} and {base_run.name}"
    classes = set(run.result["target"]["classes"])
    base_classes = set(base_run.result["target"]["classes"])
    labels = run.predictions.loc[shared_ids, "truth"].tolist()
    base_labels = base_run.predictions.loc[shared_ids, "truth"].tolist()
    if shared_ids.empty or classes != base_classes or labels != base_labels:
        raise UsageError(f"{names} scored different segments or labels.")
    unit = _get_unit_name(run.result)
    base_unit = _get_unit_name(base_run.result)
    if unit != base_unit:
        raise UsageError(
            f"{names} are scored by {unit} and by {base_unit}. Give both the same "
            f"{format_option('unit')}."
        )
    if run.result["split"] != base_run.result["split"]:
        raise UsageError(
            f"Speakers overlap in only one of {names}. Give both the same {format_option('split')}."
        )


def _rebuild_dataset(run: _FinishedRun, segment_ids: pd.Index) -> LabeledDataset:
    """Build a dataset from the predictions of `run`, as the store's labels may have changed."""
    segments = run.predictions.loc[segment_ids]
    target = PredictionTarget(**run.result["target"])
    rows = np.arange(len(segments))
    speaker_indices = segments["speaker"].factorize()[0]
    level = run.result["level"]
    if level == SEGMENT_LEVEL:
        unit_indices = rows
    elif level == SPEAKER_LEVEL:
        unit_indices = speaker_indices
    else:
        unit_indices = segments["unit"].to_numpy()
    return LabeledDataset(
        segments=segments,
        store_indices=rows,
        target=target,
        y=target.encode_labels(segments["truth"]),
        speaker_indices=speaker_indices,
        group_indices=segments.get("group", segments["speaker"]).factorize()[0],
        units=EvaluationUnits(level, unit_indices),
    )


def _load_predictions(
    run: _FinishedRun, segment_ids: pd.Index, target: PredictionTarget
) -> OutOfFoldPredictions:
    """Return all repeats' predictions for `segment_ids`, in the class order of `target`."""
    first_values, *later_values = read_prediction_values(run.directory, segment_ids, target.classes)
    return OutOfFoldPredictions(np.arange(len(segment_ids)), first_values, tuple(later_values))
