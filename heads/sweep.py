"""`sweep` and `train`."""

from collections.abc import Mapping, Sequence
from typing import Any

from embedstore import defaults
from embedstore.arguments import collect_options
from embedstore.heads.models.inputs import LayersArgument
from embedstore.heads.parameter_docs import insert_parameter_docs
from embedstore.heads.results.run import RunResult
from embedstore.heads.selection.options import HeadsArgument, SweepOptions
from embedstore.heads.sweep_runner import run_sweep
from embedstore.paths import PathLike
from embedstore.store import leases
from embedstore.store.missing_codes import MissingCodesArgument


@leases.with_writer_lease
@insert_parameter_docs
def sweep(
    store: PathLike,
    *,
    target: str,
    recode: str | Sequence[str] | Mapping[Any, Any] | None = None,
    where: str | None = None,
    test_where: str | None = None,
    split: str = defaults.SPLIT,
    folds: int | str = defaults.SWEEP_FOLDS,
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
    model: str | Sequence[str] | None = None,
    heads: HeadsArgument = None,
    layers: LayersArgument = None,
    pooling: str | Sequence[str] | None = None,
    side_by_side: str | None = None,
    per_speaker: bool = False,
    covariates: str | Sequence[str] | None = None,
    ablate: str | Sequence[str] | None = None,
    permutations: int = defaults.PERMUTATIONS,
    learning_curve: bool = False,
    augment: bool = defaults.AUGMENT,
    out: PathLike | None = None,
) -> RunResult:
    """Compare encoders, layers and heads, and score the selection on unseen speakers.

    Each outer fold selects its model on inner folds, so the headline score is not inflated by the
    selection. Repeating an interrupted call resumes it.

    Parameters
    ----------
    $evaluation_parameters
    $sweep_parameters

    Returns
    -------
    RunResult
        The scores and the paths of the run and its report, as `--json` prints them. A notebook
        displays this dict as a summary.

    Raises
    ------
    UsageError
        If an option is invalid, or the labeled segments cannot be split as requested.
    StoreError
        If the store cannot be read, or a feature set does not cover the segments.
    """
    return run_sweep(store, collect_options(SweepOptions, locals()), save_model=False)


@leases.with_writer_lease
@insert_parameter_docs
def train(
    store: PathLike,
    *,
    target: str,
    recode: str | Sequence[str] | Mapping[Any, Any] | None = None,
    where: str | None = None,
    test_where: str | None = None,
    split: str = defaults.SPLIT,
    folds: int | str = defaults.SWEEP_FOLDS,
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
    model: str | Sequence[str] | None = None,
    heads: HeadsArgument = None,
    layers: LayersArgument = None,
    pooling: str | Sequence[str] | None = None,
    side_by_side: str | None = None,
    per_speaker: bool = False,
    covariates: str | Sequence[str] | None = None,
    ablate: str | Sequence[str] | None = None,
    permutations: int = defaults.PERMUTATIONS,
    learning_curve: bool = False,
    augment: bool = defaults.AUGMENT,
    out: PathLike | None = None,
) -> RunResult:
    """Run a sweep, then select a model in the same way on all speakers and save it for `predict`.

    The scores are those of the sweep: they estimate the procedure that produced the saved model.

    Parameters
    ----------
    $evaluation_parameters
    $sweep_parameters

    Returns
    -------
    RunResult
        As for `sweep`, with `model` describing the saved model. Pass its `run` to `predict`.

    Raises
    ------
    UsageError
        As for `sweep`, or with `side_by_side` or a scikit-learn estimator, which cannot be saved.
    StoreError
        If the store cannot be read, or a feature set does not cover the segments.
    """
    return run_sweep(store, collect_options(SweepOptions, locals()), save_model=True)
