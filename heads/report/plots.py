"""Draw each kind of figure on matplotlib axes.

`predictions` has a row for each evaluation unit in each repeat, as `average_by_unit` returns them.
"""

import textwrap
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from embedstore.heads.evaluation.priors import read_priors
from embedstore.heads.report import tables
from embedstore.heads.report.feature_tables import describe_adjustment
from embedstore.heads.report.formatting import (
    METRIC_LABELS,
    get_baseline_score,
    get_headline_scores,
)
from embedstore.heads.results.analyses import AblationScore, FeatureAssociation, FeatureEffect
from embedstore.heads.results.models import CandidateScore
from embedstore.heads.results.run import PROBABILITY_COLUMN_PREFIX, RunResult
from embedstore.heads.results.scores import ScoreEstimate

# In inches. Figures are narrow, so that their text is legible on a phone.
FIGURE_WIDTH = 4.5
FIGURE_HEIGHT = 3.3
_ROW_HEIGHT = 0.34

_BLUE = "#2b6cb0"
_ORANGE = "#dd6b20"
_GREY = "#718096"
_DARK_GREY = "#2d3748"

# In characters.
_TICK_LABEL_WIDTH = 22
_AXIS_LABEL_WIDTH = 44
_MAX_TOTAL_TICK_WIDTH = 36  # of the class names that fit side by side
_MAX_SHORT_LEGEND_WIDTH = 12  # of a legend entry that fits in one of three columns

_MAX_LABELED_CLASSES = 20
_MAX_CLASSES_WITH_ZEROS = 4  # a larger confusion matrix leaves its zero cells blank
_MAX_SERIES_COUNT = 10
_MAX_SCATTER_POINTS = 2000
_MAX_PLOTTED_EFFECTS = 10
_FALSE_DISCOVERY_RATE = 0.05


def compute_confusion_matrix(result: RunResult, predictions: pd.DataFrame) -> np.ndarray:
    """Return the mean counts over the repeats, indexed by true class, then predicted class."""
    classes = pd.Index(result["target"]["classes"])
    cells = tuple(classes.get_indexer(predictions[name]) for name in ("truth", "prediction"))
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, cells, 1)
    return counts / max(predictions.index.get_level_values("repeat").nunique(), 1)


def plot_confusion_matrix(result: RunResult, predictions: pd.DataFrame, axes: Axes) -> None:
    counts = compute_confusion_matrix(result, predictions)
    class_count = len(counts)
    row_fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.pcolormesh(row_fractions, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    axes.set(xlabel="Predicted", ylabel="True")
    if class_count > _MAX_LABELED_CLASSES:
        return

    _set_figure_height(axes, max(FIGURE_HEIGHT, _ROW_HEIGHT * class_count + 0.7))
    font_size = min(10, 300 / class_count / len(f"{counts.max():.1f}"))
    for (row, column), count in np.ndenumerate(counts):
        if count or class_count <= _MAX_CLASSES_WITH_ZEROS:
            color = "white" if row_fractions[row, column] > 0.55 else "black"
            text = f"{count:.1f}".removesuffix(".0")
            axes.text(
                column + 0.5, row + 0.5, text, ha="center", va="center", c=color, size=font_size
            )

    names = [str(label) for label in result["target"]["classes"]]
    column_labels = row_labels = names
    if max(map(len, names)) * class_count > _MAX_TOTAL_TICK_WIDTH:
        column_labels = list(ascii_uppercase[:class_count])
        row_labels = [f"{name} ({key})" for name, key in zip(names, column_labels, strict=True)]
    cell_centers = np.arange(class_count) + 0.5
    axes.set_xticks(cell_centers, [_wrap_label(label) for label in column_labels])
    axes.set_yticks(cell_centers, [_wrap_label(label) for label in row_labels])


def compute_calibration_curve(result: RunResult, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the mean `predicted` probability and `observed` frequency in up to 10 quantile bins.

    The probability is the positive class's or, with more classes, the most probable one's.
    """
    classes = result["target"]["classes"]
    positive = result["target"]["positive"]
    row_count = len(predictions)
    columns = [f"{PROBABILITY_COLUMN_PREFIX}{name}" for name in classes]
    priors = read_priors(result)
    assert priors is not None  # the target has classes
    probabilities = priors.adjust_probabilities(predictions[columns].to_numpy())
    y = pd.Index(classes).get_indexer(predictions["truth"])
    class_indices = probabilities.argmax(1) if positive is None else np.full(row_count, positive)
    weights = priors.compute_weights(y)
    table = pd.DataFrame(
        {
            "predicted": probabilities[np.arange(row_count), class_indices],
            "observed": class_indices == y,
        }
    )
    unit_count = predictions.index.get_level_values(0).nunique()  # repeats add no information
    bin_count = int(np.clip(unit_count // 10, 2, 10))
    bins = ((table["predicted"].rank(method="min") - 1) * bin_count // row_count).to_numpy()
    weighted_sums = table.mul(weights, axis=0).groupby(bins).sum()
    return weighted_sums.div(pd.Series(weights).groupby(bins).sum(), axis=0)


def plot_calibration(result: RunResult, predictions: pd.DataFrame, axes: Axes) -> None:
    curve = compute_calibration_curve(result, predictions)
    axes.plot([0, 1], [0, 1], c=_GREY, ls=":")
    axes.plot(curve["predicted"], curve["observed"], "o-", c=_BLUE, clip_on=False)
    positive = result["target"]["positive"]
    class_name = "the top class" if positive is None else result["target"]["classes"][positive]
    axes.set_xlabel(_wrap_label(f"Predicted probability of {class_name}", _AXIS_LABEL_WIDTH))
    axes.set_ylabel("Observed frequency")


def plot_roc_curve(result: RunResult, predictions: pd.DataFrame, axes: Axes) -> None:
    positive_class = result["target"]["classes"][result["target"]["positive"] or 0]
    is_positive = predictions["truth"] == positive_class
    probabilities = predictions[f"{PROBABILITY_COLUMN_PREFIX}{positive_class}"]
    by_descending_probability = is_positive.groupby(-probabilities)
    true_positives = by_descending_probability.sum().cumsum()
    false_positives = by_descending_probability.size().cumsum() - true_positives
    if true_positives.max() and false_positives.max():
        false_positive_rates = np.r_[0, false_positives / false_positives.max()]
        true_positive_rates = np.r_[0, true_positives / true_positives.max()]
        axes.plot(false_positive_rates, true_positive_rates, c=_BLUE)
    if "sensitivity" in (scores := get_headline_scores(result)) and "specificity" in scores:
        axes.plot(1 - scores["specificity"], scores["sensitivity"], "o", c=_ORANGE, clip_on=False)
    axes.plot([0, 1], [0, 1], c=_GREY, ls=":")
    axes.set_xlabel("False positive rate (1 - specificity)")
    axes.set_ylabel("True positive rate (sensitivity)")


def plot_predictions(result: RunResult, predictions: pd.DataFrame, axes: Axes) -> None:
    sample = predictions.sample(min(len(predictions), _MAX_SCATTER_POINTS), random_state=0)
    axes.scatter(sample["truth"], sample["prediction"], s=14, c=_BLUE, alpha=0.6, lw=0)
    label_range = [sample["truth"].min(), sample["truth"].max()]
    axes.plot(label_range, label_range, c=_GREY, ls=":")
    axes.set_xlabel(_wrap_label(f"True {result['target']['name']}", _AXIS_LABEL_WIDTH))
    axes.set_ylabel("Predicted")


def plot_learning_curve(result: RunResult, axes: Axes) -> None:
    points = [point for point in result["learning_curve"] if point["score"] is not None]
    speaker_counts = [point["speakers"] for point in points]
    axes.plot(speaker_counts, _get_scores(points), "o-", c=_BLUE)
    axes.fill_between(speaker_counts, *_get_bounds(points), color=_BLUE, alpha=0.12, lw=0)
    _configure_score_axes(axes, result, "Training speakers")


def plot_training_curves(result: RunResult, axes: Axes) -> None:
    curves = result["curves"]
    for fold_index, points in enumerate(curves.values()):
        epochs = np.arange(1, len(points) + 1)
        series = (
            ("training speakers", _BLUE, [point["training"] for point in points]),
            ("validation speakers", _ORANGE, [point["validation"] for point in points]),
        )
        for label, color, losses in series:
            axes.plot(epochs, losses, ".-", c=color, label=label if fold_index == 0 else None)
        for epoch, point in zip(epochs, points, strict=True):
            if point["kind"] == "full":  # the shading of all folds adds up
                axes.axvspan(epoch - 0.5, epoch + 0.5, color=_GREY, alpha=0.2 / len(curves), lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Epoch (shaded: the encoder is trained too)", ylabel="Loss")
    axes.legend()


def plot_ablations(result: RunResult, ablations: Sequence[AblationScore], axes: Axes) -> None:
    changes = [ablation["change"] for ablation in ablations]
    colors = [_BLUE if ablation["kind"] == "without" else _ORANGE for ablation in ablations]
    rows = np.arange(len(ablations))
    axes.barh(rows, _get_scores(changes), color=colors, alpha=0.7)
    axes.hlines(rows, *_get_bounds(changes), colors=_DARK_GREY)
    _configure_row_axes(axes, [f"{row['kind']}: {row['group']}" for row in ablations])
    axes.axvline(0, c=_GREY, lw=1)
    axes.set_xlabel(_wrap_label(f"{METRIC_LABELS[result['metric']]}: change", _AXIS_LABEL_WIDTH))


def plot_feature_effects(result: RunResult, effects: Sequence[FeatureEffect], axes: Axes) -> None:
    """Draw a forest plot of the first of `effects`, with the adjusted effect below each."""
    effects = [effect for effect in effects if effect["interval"]][:_MAX_PLOTTED_EFFECTS]
    series: dict[str, Sequence[FeatureAssociation | None]] = {"Unadjusted": effects}
    if any(effect.get("adjusted") for effect in effects):
        series[describe_adjustment(result)] = [effect["adjusted"] for effect in effects]
    for index, (label, associations) in enumerate(series.items()):
        color = (_BLUE, _ORANGE)[index]
        axes.plot([], [], "o-", c=color, ms=4, label=label)
        for row, association in enumerate(associations):
            if association and association["interval"] and association["effect"] is not None:
                y = row + 0.3 * (index - (len(series) - 1) / 2)
                fill = color if association.get("q", 1) < _FALSE_DISCOVERY_RATE else "white"
                axes.plot(association["interval"], [y, y], c=color)
                axes.plot([association["effect"]], [y], "o", c=color, mfc=fill, ms=4)
    target = result["target"]
    x_label = f"Correlation with {target['name']}"
    row_labels = [effect["feature"] for effect in effects]
    if target["positive"] is not None:
        x_label = f"Effect size of {target['classes'][target['positive']]}"
    elif target["classes"]:
        x_label = "Effect size of the class"
        row_labels = [f"{effect['feature']} ({effect['class']})" for effect in effects]
    _configure_row_axes(axes, row_labels or [""])
    _set_figure_height(axes, _ROW_HEIGHT * len(effects) + 1.2)
    axes.axvline(0, c=_GREY, ls=":")
    axes.set_xlabel(_wrap_label(x_label, _TICK_LABEL_WIDTH))
    if len(series) > 1:
        axes.figure.legend(loc="outside lower center", ncols=2)


def group_candidates_by_series(result: RunResult) -> dict[str, list[CandidateScore]]:
    """Group the single-layer candidates that differ only in their layer, the best group first."""
    candidates = [row for row in tables.rank_candidates(result) if len(row["layers"] or ()) == 1]
    has_several_poolings = len({candidate["pooling"] for candidate in candidates}) > 1
    has_several_models = len({candidate["model"] for candidate in candidates}) > 1
    series: dict[str, list[CandidateScore]] = {}
    for candidate in candidates:
        label = candidate["head"]
        if has_several_poolings:
            label += f", {candidate['pooling']}"
        if has_several_models:
            label += f", {candidate['model']}"
        series.setdefault(label, []).append(candidate)
    return {label: sorted(members, key=_get_layer) for label, members in series.items()}


def plot_layer_scores(
    result: RunResult, series: Mapping[str, Sequence[CandidateScore]], axes: Axes
) -> None:
    plotted_series = list(series.items())[:_MAX_SERIES_COUNT]
    for index, (label, candidates) in enumerate(plotted_series):
        layers = [_get_layer(candidate) for candidate in candidates]
        legend_label = _wrap_label(label, _AXIS_LABEL_WIDTH)
        axes.plot(layers, _get_scores(candidates), "o-", ms=4, label=legend_label)
        if index == 0:
            axes.fill_between(layers, *_get_bounds(candidates), color="C0", alpha=0.12, lw=0)
    _configure_score_axes(axes, result, "Layer")
    column_count = 1 if max(map(len, series)) > _MAX_SHORT_LEGEND_WIDTH else 3
    _set_figure_height(axes, FIGURE_HEIGHT + 0.2 * len(plotted_series) / column_count)
    axes.figure.legend(loc="outside lower center", ncols=column_count)


def plot_head_scores(result: RunResult, axes: Axes) -> None:
    metric = result["metric"]
    scores = get_headline_scores(result)
    headline = ScoreEstimate(score=scores[metric], interval=scores["intervals"].get(metric))
    candidates = tables.select_best_per_head(result)
    has_several_models = len({candidate["model"] for candidate in candidates} - {None}) > 1
    labels = [
        f"{row['head']}, {row['model']}" if has_several_models and row["model"] else row["head"]
        for row in candidates
    ]
    for index, row in enumerate(candidates):
        if "elimination" in row and row["elimination"]["training_fraction"] < 1:
            labels[index] += f" (trained on {row['elimination']['training_fraction']:.0%})"
    estimates = [headline, *candidates]
    colors = [_ORANGE] + [_BLUE] * len(candidates)
    rows = np.arange(len(estimates))
    axes.scatter(_get_scores(estimates), rows, c=colors, zorder=3)
    axes.hlines(rows, *_get_bounds(estimates), colors=colors)
    _configure_row_axes(axes, ["The headline", *labels])
    axes.set_xlabel(METRIC_LABELS[metric])


def _get_layer(candidate: CandidateScore) -> int:
    (layer,) = candidate["layers"] or []
    return layer


def _get_scores(estimates: Sequence[ScoreEstimate]) -> np.ndarray:
    return np.array([estimate["score"] for estimate in estimates], float)


def _get_bounds(estimates: Sequence[ScoreEstimate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds. Both equal the score where it has no interval."""
    intervals = [estimate["interval"] or (estimate["score"],) * 2 for estimate in estimates]
    bounds = np.array(intervals, float).reshape(-1, 2)
    return bounds[:, 0], bounds[:, 1]


def _wrap_label(label: str, width: int = _TICK_LABEL_WIDTH) -> str:
    """Wrap to two lines. A longer label loses its middle, since names often differ at the end."""
    text = "".join(character if character.isprintable() else " " for character in label)
    lines = textwrap.wrap(text, width)
    if len(lines) > 2:
        lines = [text[: width - 1] + "…", text[-width:]]
    return "\n".join(lines)


def _set_figure_height(axes: Axes, inches: float) -> None:
    axes.figure.set_figheight(inches)  # type: ignore[union-attr]


def _configure_score_axes(axes: Axes, result: RunResult, x_label: str) -> None:
    """Label a plot of the primary metric against an integer, and draw the baseline."""
    axes.axhline(get_baseline_score(result), c=_GREY, ls=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    suffix = " (lower is better)" if result["metric"] == "rmse" else ""
    axes.set(xlabel=x_label, ylabel=METRIC_LABELS[result["metric"]] + suffix)


def _configure_row_axes(axes: Axes, row_labels: Sequence[str]) -> None:
    """Lay out one labeled row for each y position from 0, top to bottom."""
    row_count = len(row_labels)
    _set_figure_height(axes, _ROW_HEIGHT * row_count + 0.8)
    axes.set_yticks(np.arange(row_count), [_wrap_label(label) for label in row_labels])
    axes.set_ylim(row_count - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
