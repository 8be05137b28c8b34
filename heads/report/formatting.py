"""The labels and number formats that tables, figures and sentences share."""

from math import floor, log10
from typing import NamedTuple, Self

from embedstore.heads.results.models import CandidateScore, ModelDescription
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import (
    EvaluationLevel,
    LevelScores,
    MetricName,
    MetricScores,
    ScoreEstimate,
)
from embedstore.message_log import join_with_and


class NumberCell(str):
    """The text of a table cell, with the numbers in it. A CSV file has a column for each number."""

    # Each key is the name of a column, in which `{}` stands for the name of the table's column.
    numbers: dict[str, float | None]

    def __new__(cls, text: str, numbers: dict[str, float | None]) -> Self:
        cell = super().__new__(cls, text)
        cell.numbers = numbers
        return cell


class ReportTable(NamedTuple):
    """A table of text, for the terminal, the HTML report and a CSV file alike."""

    name: str  # determines the file name in `paper/`, so it stays when `title` is reworded
    title: str
    header: list[str]
    rows: list[list[str]]  # a cell with anything but one plain number or text is a `NumberCell`
    caption: str


# Each metric's label and definition, in the order of the headline table.
METRIC_DESCRIPTIONS: dict[MetricName, tuple[str, str]] = {
    "uar": (
        "Unweighted average recall",
        "The fraction of each class that is recognised, averaged.",
    ),
    "accuracy": ("Accuracy", "The fraction of all predictions that are correct."),
    "sensitivity": ("Sensitivity", "The fraction of positive cases that are predicted positive."),
    "specificity": ("Specificity", "The fraction of negative cases that are predicted negative."),
    "ppv": ("Positive predictive value", "The fraction of positive predictions that are correct."),
    "npv": ("Negative predictive value", "The fraction of negative predictions that are correct."),
    "precision": ("Precision", "Of the predictions of a class, the fraction that are correct."),
    "recall": ("Recall", "The fraction of a class that is recognised."),
    "f1": ("F1", "The harmonic mean of the positive class's precision and recall."),
    "macro_f1": ("Macro F1", "The harmonic mean of precision and recall, averaged over classes."),
    "auc": ("AUC", "How often a member of a class is ranked above a non-member; chance is 0.5."),
    "brier": ("Brier score", "The mean squared error of the probabilities. Lower is better."),
    "rmse": ("RMSE", "The root mean squared error: a typical error. Lower is better."),
    "mae": ("MAE", "The mean absolute error. Lower is better."),
    "r": ("Correlation", "Pearson's correlation of predictions and labels, from -1 to 1."),
    "ccc": ("Concordance", "Like correlation, but lower if predictions are shifted or rescaled."),
    "r2": ("R²", "The fraction of the variance that is explained. Under 0 is worse than the mean."),
}
METRIC_LABELS = {name: label for name, (label, _) in METRIC_DESCRIPTIONS.items()}


def get_headline_scores(result: RunResult) -> LevelScores:
    return result["headline"][result["level"]]


def get_baseline_score(result: RunResult) -> float:
    """Return the baseline's primary metric at the headline's level."""
    return result["majority"][result["level"]][result["metric"]]


def get_level_label(result: RunResult, level: EvaluationLevel | None = None) -> str:
    """Return the noun for what gets one prediction at `level`, by default the headline's.

    A unit whose name is not one word, such as `site and week`, is called a visit.
    """
    level = level or result["level"]
    if level != "unit":
        return level
    return result["unit"] if result["unit"].isalpha() else "visit"


def format_number(value: float | None, format_spec: str = ".3f") -> NumberCell:
    return NumberCell("-" if value is None else format(value, format_spec), {"{}": value})


def format_with_interval(
    value: float | None, interval: list[float] | None, sign: str = "", decimals: int = 3
) -> NumberCell:
    """Format as `0.812 [0.750, 0.861]`. With `sign="+"`, positive numbers get a plus sign."""
    format_spec = f"{sign}.{decimals}f"
    text: str = format_number(value, format_spec)
    lower = upper = None
    if value is not None and interval is not None:
        lower, upper = interval
        text = f"{text} [{lower:{format_spec}}, {upper:{format_spec}}]"
    return NumberCell(text, {"{}": value, "{}: 95% CI lower": lower, "{}: 95% CI upper": upper})


def format_metric(scores: MetricScores, name: MetricName) -> str:
    return format_with_interval(scores.get(name), scores["intervals"].get(name))


def format_score(estimate: ScoreEstimate, sign: str = "") -> str:
    return format_with_interval(estimate["score"], estimate["interval"], sign)


def format_percent(fraction: float) -> str:
    """Format with a decimal only where rounding would give a misleading 0% or 100%."""
    is_extreme = 0 < fraction < 0.01 or 0.99 < fraction < 1
    return f"{fraction:.1%}" if is_extreme else f"{fraction:.0%}"


def format_primary_score(result: RunResult, score: float | None) -> str:
    """Format a recall as a percentage, and an error to a precision that suits the baseline's."""
    if score is None:
        return "-"
    if result["target"]["classes"]:
        return format_percent(score)
    baseline_error = get_baseline_score(result) or 1
    exponent = floor(log10(baseline_error))
    # Two significant digits of the baseline's error, or three if it starts with 1 or 2.
    decimal_count = max(1 - exponent, 0)
    if baseline_error < 3 * 10**exponent:
        decimal_count += 1
    return f"{score:,.{decimal_count}f}"


def format_head_name(model: ModelDescription | CandidateScore) -> str:
    approximation = model.get("approximation")
    return f"{model['head']} ({approximation})" if approximation else model["head"]


def describe_run_priors(result: RunResult) -> str:
    """Return a sentence on what the probabilities assume, or "" for a numeric target."""
    # Imported here because they load pandas, which `--help` can skip.
    from embedstore.heads.evaluation.priors import describe_priors, read_priors
    from embedstore.heads.evaluation.target import PredictionTarget

    return describe_priors(PredictionTarget(**result["target"]), read_priors(result)) or ""


def describe_side_by_side(result: RunResult) -> list[str]:
    """Return a sentence on the input of a run with `side_by_side`, or none."""
    if not (layout := result.get("side_by_side")):
        return []
    return [
        f"For each {get_level_label(result)}, the mean features of {layout['column']} "
        f"{join_with_and(layout['tasks'])} were concatenated into one input."
    ]


def describe_augmentation(result: RunResult) -> str:
    """Return a phrase such as `2 augmented copies of each training segment`, or an empty string."""
    all_copy_counts = result.get("copies", {})
    copy_counts = {name: count for name, count in all_copy_counts.items() if count}
    if not copy_counts:
        return ""
    max_count = max(copy_counts.values())
    noun = "copy" if max_count == 1 else "copies"
    phrase = f"{max_count} augmented {noun} of each training segment"
    if min(copy_counts.values()) < max_count:
        phrase = f"up to {phrase}"
    if len(copy_counts) < len(all_copy_counts):
        phrase += f" for {join_with_and(list(copy_counts))}"
    return phrase
