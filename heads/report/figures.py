"""Select the figures that a run's result supports, and render them as SVG."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from embedstore.heads.evaluation.prediction_tables import average_by_unit
from embedstore.heads.report import plots
from embedstore.heads.report.feature_tables import group_effects_by_feature_set
from embedstore.heads.report.formatting import describe_run_priors, get_level_label
from embedstore.heads.results.run import RunResult

_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # text stays text, in any script for which the browser has a font
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# The keys are part of the file names in `paper/`.
_TITLES_BY_NAME = {
    "confusion": "Confusion matrix",
    "calibration": "Calibration of the probabilities",
    "predictions": "Predicted against true values",
    "roc": "ROC curve",
    "learning-curve": "Learning curve",
    "training": "Training, epoch by epoch",
    "ablation": "Ablation: without each group, and with it alone",
    "layers": "Score by layer",
    "heads": "Best candidate of each head",
}
_EXPLORATORY_FIGURES = ("layers", "heads")


class ReportFigure(NamedTuple):
    """A rendered figure."""

    name: str
    title: str
    caption: str
    is_exploratory: bool  # it compares candidates, and does not show the headline's result
    svg: str


class _FigureSpec(NamedTuple):
    name: str
    plot: Callable[[Axes], None]
    caption: str
    title: str | None = None  # for a name that is not in `_TITLES_BY_NAME`


def render_figures(result: RunResult, predictions: pd.DataFrame) -> list[ReportFigure]:
    """Render the figures of `result`. `predictions` has the test segments of every repeat."""
    specs = [
        *_list_prediction_figures(result, average_by_unit(result, predictions)),
        *_list_analysis_figures(result),
    ]
    return [
        ReportFigure(
            name=spec.name,
            title=spec.title or _TITLES_BY_NAME[spec.name],
            caption=spec.caption,
            is_exploratory=spec.name in _EXPLORATORY_FIGURES,
            svg=_render_svg(spec.plot),
        )
        for spec in specs
    ]


def _list_prediction_figures(result: RunResult, predictions: pd.DataFrame) -> Iterator[_FigureSpec]:
    unit = get_level_label(result)
    mean_note = pooled_note = ""
    if (repeat_count := predictions.index.get_level_values("repeat").nunique()) > 1:
        mean_note = f" Like the headline, it is the mean of {repeat_count} repeats."
        pooled_note = f" It pools the headline's {repeat_count} cross-validation repeats."
    if result["target"]["classes"]:
        yield _FigureSpec(
            "confusion",
            partial(plots.plot_confusion_matrix, result, predictions),
            f"Each cell counts {unit}s, and the diagonal has the correct predictions.{mean_note}",
        )
        yield _FigureSpec(
            "calibration",
            partial(plots.plot_calibration, result, predictions),
            f"Each point is a bin of {unit}s with similar predicted probabilities. On the dotted "
            f"line, the probability equals the observed frequency.{pooled_note} "
            f"{describe_run_priors(result)} The {unit}s are weighted to match.",
        )
    else:
        yield _FigureSpec(
            "predictions",
            partial(plots.plot_predictions, result, predictions),
            f"Each point is a prediction for one {unit}. On the dotted line, it is exact."
            f"{pooled_note}",
        )
    if result["target"]["positive"] is not None:
        yield _FigureSpec(
            "roc",
            partial(plots.plot_roc_curve, result, predictions),
            "The point is the headline's sensitivity and specificity, and a lower threshold moves "
            f"up the curve. The dotted line is chance.{pooled_note}",
        )


def _list_analysis_figures(result: RunResult) -> Iterator[_FigureSpec]:
    if result.get("learning_curve"):
        yield _FigureSpec(
            "learning-curve",
            partial(plots.plot_learning_curve, result),
            "The band is the 95% confidence interval, and the dotted line is the baseline.",
        )
    if result.get("curves"):
        yield _FigureSpec(
            "training",
            partial(plots.plot_training_curves, result),
            "Loss is the error that training minimises. An epoch is one pass over the data.",
        )
    ablations = [row for row in result.get("ablation", []) if row["change"]["score"] is not None]
    if ablations:
        yield _FigureSpec(
            "ablation",
            partial(plots.plot_ablations, result, ablations),
            "Each bar is the change from the headline, and each line its 95% confidence interval.",
        )
    for number, (feature_set, effects) in enumerate(
        group_effects_by_feature_set(result).items(), 1
    ):
        yield _FigureSpec(
            "effects" if number == 1 else f"effects-{number}",
            partial(plots.plot_feature_effects, result, effects),
            "These are the largest effects. Lines are 95% confidence intervals, and a filled point "
            "is significant at a false discovery rate of 5%.",
            f"Leading features of {feature_set}",
        )
    layer_series = plots.group_candidates_by_series(result)
    if any(len(candidates) > 1 for candidates in layer_series.values()):
        yield _FigureSpec(
            "layers",
            partial(plots.plot_layer_scores, result, layer_series),
            "Each layer of the encoder is evaluated alone. The band is the best line's 95% "
            "confidence interval, and the dotted line is the baseline.",
        )
    if len(result.get("grid", [])) > 1:
        yield _FigureSpec(
            "heads",
            partial(plots.plot_head_scores, result),
            "Lines are 95% confidence intervals. Each head's best score is optimistically biased, "
            "unlike the headline.",
        )


def _render_svg(plot: Callable[[Axes], None]) -> str:
    """Return an `<svg>` element that can be inlined: no XML prolog, and no metadata."""
    buffer = io.StringIO()
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((plots.FIGURE_WIDTH, plots.FIGURE_HEIGHT), layout="constrained")
        plot(figure.subplots())
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    document = buffer.getvalue()
    return re.sub(r"<metadata>.*?</metadata>", "", document[document.index("<svg") :], flags=re.S)
