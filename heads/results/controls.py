"""The verdicts of a run's controls: which of them reproduce its headline without an embedding."""

from typing import NamedTuple

from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import ScoreEstimate
from embedstore.message_log import join_with_and

RECORDING_CONTROL = "the recording conditions"
SPEECH_CONTROLS = ("the speech level", "the amount of speech")
# The fraction of the headline's gain over the baseline from which a control explains it. In
# speechocean762, the recording conditions reach 0.6 for gender. Opus at 16 kbit/s in one class, the
# weakest confound that was tested, reaches slightly more than this threshold.
MIN_GAIN_FRACTION = 0.65


class ControlVerdict(NamedTuple):
    """A control model's primary score, and whether it explains the headline."""

    name: str  # a noun phrase, such as `age and sex`
    is_plural: bool
    estimate: ScoreEstimate
    is_clear: bool  # it is significantly better than the baseline
    explains: bool


def is_near_headline(score: float, headline_score: float, baseline_score: float, sign: int) -> bool:
    """Return whether a control's `score` gains most of what the headline gains over the baseline.

    `sign` is 1 if a higher score is better, and -1 if a lower one is.
    """
    gain = sign * (score - baseline_score)
    return gain > 0 and gain >= MIN_GAIN_FRACTION * sign * (headline_score - baseline_score)


def list_control_verdicts(result: RunResult) -> list[ControlVerdict]:
    """Return the verdict of each control that `result` has a score for, also in an older run."""
    level = result["level"]
    metric = result["metric"]
    verdicts = []

    def add_verdict(
        name: str, is_plural: bool, estimate: ScoreEstimate, is_clear: bool, explains: bool | None
    ) -> None:
        """Add a control. Where `explains` is None, it follows from the score and `is_clear`."""
        if estimate["score"] is None:
            return
        if explains is None:
            sign = 1 if result["target"]["classes"] else -1
            headline_score = result["headline"][level][metric]
            # A wide interval must not hide a control that scores as well as a significant headline.
            is_equally_good = sign * (estimate["score"] - headline_score) >= 0
            is_credible = is_clear or (is_equally_good and result.get("beats_guessing", False))
            explains = is_credible and is_near_headline(
                estimate["score"], headline_score, result["majority"][level][metric], sign
            )
        verdicts.append(ControlVerdict(name, is_plural, estimate, is_clear, explains))

    if recording := result.get("recording"):
        is_clear = recording.get("clear", False)
        add_verdict(RECORDING_CONTROL, True, recording, is_clear, recording["explains"])
    if (demographics := result.get("demographics")) and demographics["explains"] is not None:
        columns = demographics["columns"]
        name = join_with_and(columns)
        is_clear = demographics["clear"]
        add_verdict(name, len(columns) > 1, demographics, is_clear, demographics["explains"])
    if recording and "level" in recording:
        controls = (recording["level"], recording["length"])
        for name, control in zip(SPEECH_CONTROLS, controls, strict=True):
            add_verdict(name, False, control, control["clear"], None)
    if has_separate_covariates(result):
        covariates = result["covariates"]
        columns = covariates["columns"]
        scores = covariates[level]
        estimate = ScoreEstimate(score=scores[metric], interval=scores["intervals"].get(metric))
        add_verdict(join_with_and(columns), len(columns) > 1, estimate, covariates["clear"], None)
    return verdicts


def has_separate_covariates(result: RunResult) -> bool:
    """Return whether `result` has a control for covariates that is not that of age and sex."""
    covariates = result.get("covariates")
    if not covariates or "matched" not in covariates:  # absent in older runs
        return False
    from embedstore.demographics import get_demographic_variable  # loads pandas

    variables = set(map(get_demographic_variable, covariates["columns"]))
    return variables != set(result["demographics"].get("columns", ()))


def list_confounds(result: RunResult) -> list[str]:
    """Return the names of the controls that explain the headline of `result`."""
    return [verdict.name for verdict in list_control_verdicts(result) if verdict.explains]
