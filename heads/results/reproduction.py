"""The result of `reproduce`."""

from typing import NotRequired, TypedDict

from embedstore.heads.results.analyses import DemographicConfounds
from embedstore.heads.results.scores import MetricName, ScoresByLevel
from embedstore.results import SkippedEntry


class ReproducedExperiment(TypedDict):
    """One experiment of a paper, on one split."""

    title: str
    """The name of the experiment."""
    run: str
    """The run directory."""
    folds: str
    """The split in words, such as `5 folds`."""
    settings: dict[str, str | int | float]
    """The values that were used for the hyperparameters of the paper's grid."""
    split: str
    """What the folds keep apart: `speaker` or `segment`."""
    published: dict[MetricName, float]
    """The paper's scores; empty for a split that the paper does not report."""
    measured: ScoresByLevel
    """The run's scores."""
    demographics: DemographicConfounds
    """Whether age and sex could explain the run's headline, which is on the paper's split."""
    confounds: list[str]
    """The controls that explain that headline, such as `age and sex`."""


class ReproduceResult(TypedDict):
    """The result of `reproduce`. A dry run has only `paper`, `estimated_seconds` and `notes`."""

    paper: str
    """The citation of the paper."""
    estimated_seconds: float
    """The estimated duration of extraction and all experiments, including finished work."""
    experiments: NotRequired[list[ReproducedExperiment]]
    """Each experiment on the paper's split and, where that is by segment, on unseen speakers."""
    caveats: NotRequired[list[str]]
    """Each confounded result, then the ways in which the protocol may differ from the paper's."""
    report: NotRequired[str]
    """The path of the HTML report."""
    skipped: NotRequired[list[SkippedEntry]]
    """The audio that extraction could not use."""
    notes: list[str]
    """The warnings and remarks of the estimate and the extraction."""
    seconds: NotRequired[float]
    """The wall-clock duration of the call."""
