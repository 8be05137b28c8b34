"""The tables of a run's headline, participants and model selection, and of a reproduction."""

from collections.abc import Iterator, Sequence

from embedstore.heads.report.formatting import (
    METRIC_DESCRIPTIONS,
    METRIC_LABELS,
    NumberCell,
    ReportTable,
    describe_run_priors,
    format_head_name,
    format_metric,
    format_number,
    format_score,
    get_headline_scores,
    get_level_label,
)
from embedstore.heads.results.analyses import (
    ColumnSummary,
    ExclusionCounts,
    ExclusionReason,
    ParticipantGroup,
)
from embedstore.heads.results.models import CandidateScore
from embedstore.heads.results.reproduction import ReproducedExperiment
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import MetricName
from embedstore.message_log import format_count

_MAX_GROUP_COLUMNS = 5  # a participant table with more groups has one row for each
_MAX_LISTED_FOLDS = 5
_EXCLUSION_LABELS: dict[ExclusionReason, str] = {
    "filter": "Does not meet the filter",
    "label": "Has no label, or an excluded class",
    "task": "Lacks one of the tasks that are set side by side",
    "split": "Is in no part of the split",
}


def build_headline_table(result: RunResult) -> ReportTable:
    """Tabulate each metric at each level, beside the baseline's."""
    target = result["target"]
    # `headline` may repeat its level under the key `unit`, and `majority` does not.
    levels = sorted(result["majority"], key=lambda level: level != result["level"])
    baseline_scores = result["majority"][result["level"]]
    is_binary = target["positive"] is not None
    redundant_metrics = ("recall", "precision", "rmse", "mae") if is_binary else ("recall", "f1")
    rows = []
    for name, (label, definition) in METRIC_DESCRIPTIONS.items():
        if name not in get_headline_scores(result) or name in redundant_metrics:
            continue
        scores = [format_metric(result["headline"][level], name) for level in levels]
        baseline = format_number(baseline_scores.get(name))
        unit_note = " It is in steps of one class." if name == "rmse" and target["classes"] else ""
        rows.append([label, *scores, baseline, definition + unit_note])
    level_titles = [f"By {get_level_label(result, level)}" for level in levels]
    header = ["Metric", *level_titles, "Baseline", "Meaning"]
    return ReportTable("scores", "Scores", header, rows, _build_headline_caption(result))


def build_participant_tables(result: RunResult) -> Iterator[ReportTable]:
    """Yield the table of participants by class, then that of exclusions if there are any."""
    if not (groups := result.get("participants")):
        return
    group_names = ["All", *(str(group["class"]) for group in groups[1:])]
    cells_by_label = _format_participant_cells(groups, get_level_label(result))
    if len(groups) > _MAX_GROUP_COLUMNS:
        header = ["Class", *cells_by_label]
        rows = [list(row) for row in zip(group_names, *cells_by_label.values(), strict=True)]
    else:
        header = ["", *group_names]
        rows = [[label, *cells] for label, cells in cells_by_label.items()]
    caption = "A speaker counts once in each class that they have. SD is the standard deviation."
    yield ReportTable("participants", "Participants", header, rows, caption)

    if result["exclusions"]:
        rows = [
            [_EXCLUSION_LABELS[step["reason"]], *map(_format_counts, [step, *step["by_class"]])]
            for step in result["exclusions"]
        ]
        caption = (
            "Each cell counts segments, and in brackets the speakers who were excluded entirely. "
            "Recordings that `segment` or `extract` skipped are not counted."
        )
        yield ReportTable("left out", "Exclusions", ["Reason", *group_names], rows, caption)


def build_model_selection_table(result: RunResult) -> ReportTable:
    """Tabulate the selected models. Folds with the same selection share a row."""
    folds_by_selection: dict[tuple[str, ...], list[str]] = {}
    for model in result["chosen"]:
        selection = (model["model"], model["input"], format_head_name(model), model["setting"])
        folds_by_selection.setdefault(selection, []).append(model["fold"])
    rows = [
        [", ".join(folds) if len(folds) <= _MAX_LISTED_FOLDS else f"{len(folds)} folds", *selection]
        for selection, folds in folds_by_selection.items()
    ]
    caption = (
        "A fold is a set of held-out test speakers, and its model was selected without them. A "
        "head is the small model that turns the encoder's embeddings into a prediction."
    )
    header = ["Fold", "Encoder", "Input", "Head", "Setting"]
    return ReportTable("model selection", "Model selection", header, rows, caption)


def rank_candidates(result: RunResult) -> list[CandidateScore]:
    """Return the cells of a sweep's grid, the best first."""
    return sorted(
        result.get("grid", []),
        key=lambda candidate: candidate["score"] or 0.0,
        reverse=result["metric"] != "rmse",
    )


def select_best_per_head(result: RunResult) -> list[CandidateScore]:
    """Return the best cell of each pair of feature set and head, the best first."""
    best_candidates: dict[tuple[str | None, str], CandidateScore] = {}
    for candidate in rank_candidates(result):
        best_candidates.setdefault((candidate["model"], candidate["head"]), candidate)
    return list(best_candidates.values())


def _describe_elimination(candidate: CandidateScore) -> str:
    if not (elimination := candidate.get("elimination")):
        return ""
    text = f"{elimination['folds']} of {format_count(elimination['total_folds'], 'fold')}"
    fraction = elimination["training_fraction"]
    return f"{text}; trained on {fraction:.0%}" if fraction < 1 else text


def build_exploration_table(result: RunResult, candidates: Sequence[CandidateScore]) -> ReportTable:
    header = ["Head", "Encoder", "Input", METRIC_LABELS[result["metric"]]]
    rows = [
        [format_head_name(row), row["model"] or "", row["input"], format_score(row)]
        for row in candidates
    ]
    caption = (
        "The best of many candidates is optimistically biased, so quote the headline and not one "
        "of these."
    )
    if any("elimination" in row for row in candidates):
        header.append("Eliminated")
        for cells, row in zip(rows, candidates, strict=True):
            cells.append(_describe_elimination(row))
        caption += (
            " A candidate that trails on a fold's training speakers is eliminated there early. If "
            "it is slow to fit, it is then scored as trained on only part of those speakers, which "
            "understates it. A head that you name is never eliminated."
        )
    return ReportTable("exploration", "Exploration", header, rows, caption)


def build_reproduction_table(experiments: Sequence[ReproducedExperiment]) -> ReportTable:
    """Tabulate published and measured scores, by segment as in the papers."""
    rows = []
    for experiment in experiments:
        split = "SPEAKERS OVERLAP" if experiment["split"] == "segment" else "held-out speakers"
        settings = ", ".join(f"{name} {value}" for name, value in experiment["settings"].items())
        leading_cells = [experiment["title"], f"{split}, {experiment['folds']}", settings]
        metrics: list[MetricName] = ["accuracy", *experiment["published"], "uar"]
        for name in dict.fromkeys(metrics):
            published = str(experiment["published"].get(name, "-"))
            measured = format_metric(experiment["measured"]["segment"], name)
            rows.append([*leading_cells, METRIC_LABELS[name], published, measured])
            leading_cells = ["", "", ""]
    return ReportTable(
        name="reproduction",
        title="Published and measured, by segment",
        header=["Experiment", "Split", "Settings", "Metric", "Published", "Measured"],
        rows=rows,
        caption="Brackets are 95% confidence intervals.",
    )


def _build_headline_caption(result: RunResult) -> str:
    target = result["target"]
    classes = target["classes"]
    baseline = "the most frequent class" if classes else "the mean of the training set"
    sentences = [
        "Brackets are 95% confidence intervals for the score on new speakers like these.",
        f"The baseline always predicts {baseline}.",
    ]
    if result["level"] != "segment":
        sentences.append(f"A {get_level_label(result)}'s prediction is the mean of its segments'.")
    if target["positive"] is not None:
        sentences.append(f"The positive class is “{classes[target['positive']]}”.")
    if "priors" in result:
        sentences.append(describe_run_priors(result))
        sentences.append("Both Brier scores weight the classes by those frequencies.")
    if (repeat_count := result.get("repeats", 1)) > 1:
        sentences.append(
            f"Cross-validation was repeated {repeat_count} times, and each score is the mean."
        )
    return " ".join(sentences)


def _format_participant_cells(
    groups: Sequence[ParticipantGroup], unit_label: str
) -> dict[str, list[str]]:
    """Map the label of each statistic to its text for each of `groups`."""
    cells: dict[str, list[str]] = {
        "Speakers": [format_number(group["speakers"], ",") for group in groups]
    }
    # This row merges with the one above or below where a unit is a speaker or a segment.
    cells[f"{unit_label.capitalize()}s"] = [format_number(group["units"], ",") for group in groups]
    cells["Segments"] = [format_number(group["segments"], ",") for group in groups]
    cells["Minutes analysed"] = [format_number(group["minutes"], ",.1f") for group in groups]
    cells["Minutes per speaker (median)"] = [
        format_number(group["median_minutes"], ",.1f") for group in groups
    ]
    cells["Fraction of the recordings analysed"] = [
        format_number(group["kept_share"], ".0%") for group in groups
    ]
    for column, overall_summary in groups[0]["columns"].items():
        summaries = [group["columns"][column] for group in groups]
        for value in overall_summary.get("counts", ()):
            counts = [summary["counts"].get(value, 0) for summary in summaries]
            cells[f"{column}: {value}"] = [str(count) for count in counts]
        if "mean" in overall_summary:
            cells[f"{column}: mean (SD)"] = [_format_mean(summary) for summary in summaries]
    return cells


def _format_mean(summary: ColumnSummary) -> NumberCell:
    text = f"{summary['mean']:.1f} ({summary['deviation']:.1f})" if summary else "-"
    return NumberCell(text, {"{}": summary.get("mean"), "{}: SD": summary.get("deviation")})


def _format_counts(counts: ExclusionCounts) -> NumberCell:
    numbers = {"{}: segments": counts["segments"], "{}: speakers": counts["speakers"]}
    return NumberCell("{segments:,} ({speakers:,})".format_map(counts), {**numbers})
