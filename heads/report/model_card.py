"""What the user of a saved model must know about its run: a summary, and a model card.

Both leave the study, so they contain no id, no value of a filter and no statistic of a small group.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from embedstore.demographics import get_demographic_variable
from embedstore.heads.report import control_sentences, tables, text_summary
from embedstore.heads.report.formatting import (
    METRIC_LABELS,
    format_primary_score,
    format_score,
    get_baseline_score,
    get_headline_scores,
    get_level_label,
)
from embedstore.heads.report.methods import describe_audio, list_references
from embedstore.heads.results.analyses import ColumnSummary, ParticipantGroup
from embedstore.heads.results.controls import list_confounds, list_control_verdicts
from embedstore.heads.results.models import ModelEvaluation
from embedstore.heads.results.run import RunResult
from embedstore.message_log import RESEARCH_DISCLAIMER, format_count, join_with_and
from embedstore.store.filters import list_filter_values

MISSING_EVALUATION_NOTE = (
    "This model has no recorded score, so it may be no better than chance. Export it again from a "
    "finished run."
)
_MIN_GROUP_SIZE = 5  # speakers; a statistic of fewer could describe an individual
# A bracket starts a link only before a parenthesis, and an underscore within a word is literal.
_MARKDOWN_CHARACTERS = re.compile(r"[\\`*|<&]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")


def summarize_model_evaluation(result: RunResult) -> ModelEvaluation:
    """Return the headline of `result`, and the reasons not to trust it."""
    scores = get_headline_scores(result)
    metric = result["metric"]
    interval = scores["intervals"].get(metric)
    speakers = "speaker" if result["overlapping_speakers"] else "held-out speaker"
    metric_name = "an unweighted average recall" if metric == "uar" else "an RMSE"
    summary = (
        f"Tested on {format_count(result['tested_speakers'], speakers)}, this model had "
        f"{metric_name} of {format_primary_score(result, scores[metric])}"
    )
    if interval:
        lower, upper = (format_primary_score(result, bound) for bound in interval)
        summary += f" (95% confidence interval {lower} to {upper})"
    baseline = get_baseline_score(result)
    return {
        "metric": metric,
        "score": scores[metric],
        "interval": interval,
        "baseline": baseline,
        "beats_baseline": text_summary.is_clearly_better(result),
        "confounds": list_confounds(result),
        "speakers": result["tested_speakers"],
        "summary": f"{summary}. Guessing has {format_primary_score(result, baseline)}.",
        "warning": " ".join(_list_warnings(result)) or None,
    }


def render_model_card(target_name: str, result: RunResult | None, usage: Iterable[str]) -> str:
    """Return the Markdown of an exported model's README. `usage` has sentences on applying it."""
    blocks = [f"# {_escape_markdown(f'A model that predicts {target_name} from speech')}"]
    if result is None:
        blocks.append(f"**Warning:** {MISSING_EVALUATION_NOTE}")
    else:
        evaluation = summarize_model_evaluation(result)
        blocks.append(_escape_markdown(evaluation["summary"]))
        if evaluation["warning"]:
            blocks.append(f"**Warning:** {_escape_markdown(evaluation['warning'])}")
        blocks += [
            *_render_section("Task", _describe_task(result)),
            *_render_section("Population", _describe_population(result)),
            *_render_population_table(result),
            *_render_scores(result),
            *_render_controls(result),
        ]
    blocks += _render_section("Use", usage)
    blocks.append("```console\nembedstore predict THIS_DIRECTORY recording.wav\n```")
    blocks += [
        "## Limits",
        "\n".join(f"- {_escape_markdown(limit)}" for limit in _list_limits(result)),
    ]
    return "\n\n".join(blocks) + "\n"


def _list_warnings(result: RunResult) -> Iterator[str]:
    if not text_summary.is_clearly_better(result):
        yield (
            "This model was not clearly better than chance, so its predictions may be meaningless, "
            "however confident they look."
        )
    if confounding := control_sentences.describe_confounding(result):
        yield (
            f"In its evaluation, {confounding}. The model may detect that instead of "
            f"{result['target']['name']}."
        )
    if result["overlapping_speakers"]:
        yield "Its test speakers were also in training, so expect a worse score on new people."


def _describe_task(result: RunResult) -> Iterator[str]:
    target = result["target"]
    classes = [f"“{label}”" for label in target["classes"]]
    outcome = f"with the classes {join_with_and(classes)}" if classes else "as a number"
    yield (
        f"The model predicts {target['name']}, {outcome}. It was scored with one prediction for "
        f"each {get_level_label(result)}."
    )
    if model := result.get("model"):
        yield f"Its head is {model['head']}, and reads the {model['input']} of {model['model']}."
    yield from list_references(result)


def _describe_population(result: RunResult) -> Iterator[str]:
    text = (
        f"The study had {format_count(result['segments'], 'segment')} of "
        f"{format_count(result['speakers'], 'speaker')}."
    )
    if columns := dict.fromkeys(column for column, _ in list_filter_values(result.get("where"))):
        text += f" They were selected by a filter on {join_with_and(list(columns))}."
    yield " ".join([text, *describe_audio(result)])


def _render_population_table(result: RunResult) -> Iterator[str]:
    if not (groups := result.get("participants")):
        return
    columns = [name for name in groups[0]["columns"] if get_demographic_variable(name)]
    rows = [
        ["All" if group["class"] is None else str(group["class"]), f"{group['speakers']:,}"]
        for group in groups
    ]
    for column in columns:
        for row, cell in zip(rows, _format_demographic_cells(groups, column), strict=True):
            row.append(cell)
    yield _render_table(["Class", "Speakers", *columns], rows)
    if columns:
        yield f"A dash withholds statistics that involve fewer than {_MIN_GROUP_SIZE} speakers."


def _format_demographic_cells(groups: Sequence[ParticipantGroup], column: str) -> list[str]:
    """Format `column` for all speakers and then for each class."""
    overall_cell, *class_cells = (
        _format_column_summary(group["columns"][column], group["speakers"]) for group in groups
    )
    if "-" in class_cells:  # subtracting the other classes would reveal it
        class_cells = ["-"] * len(class_cells)
    return [overall_cell, *class_cells]


def _format_column_summary(summary: ColumnSummary, speaker_count: int) -> str:
    counts = summary.get("counts", {})
    if not summary or min([speaker_count, *counts.values()]) < _MIN_GROUP_SIZE:
        return "-"
    if "mean" in summary:
        return f"mean {summary['mean']:.0f}, SD {summary['deviation']:.0f}"
    return ", ".join(f"{value}: {count}" for value, count in counts.items())


def _render_scores(result: RunResult) -> list[str]:
    table = tables.build_headline_table(result)
    sentences = [table.caption]
    if len(result["chosen"]) > 1:
        sentences.append(
            "The scores are those of the training procedure in cross-validation, and so come from "
            "models that were fitted on part of the speakers."
        )
    operating_points = " ".join(text_summary.describe_screening(result))
    return [
        *_render_section("Score", [operating_points]),
        _render_table(table.header, table.rows),
        _escape_markdown(" ".join(sentences)),
    ]


def _render_controls(result: RunResult) -> list[str]:
    rows = []
    for verdict in list_control_verdicts(result):
        if verdict.explains:
            finding = "Explains the model's score"
        elif verdict.is_clear:
            finding = "Beats the baseline, but is well short of the model"
        else:
            finding = "Does not clearly beat the baseline"
        name = verdict.name[0].upper() + verdict.name[1:]
        rows.append([name, format_score(verdict.estimate), finding])
    paragraphs = [
        *control_sentences.describe_default_controls(result),
        *control_sentences.describe_other_controls(result),
    ]
    if test := result.get("permutation"):
        paragraphs.append(f"A permutation test of the labels gave p = {test['p']:.3g}.")
    introduction = "A control model gets only the named measures, and has the same folds."
    blocks = _render_section("Controls", [introduction])
    if rows:
        blocks.append(_render_table(["Control", METRIC_LABELS[result["metric"]], "Verdict"], rows))
    return [*blocks, *map(_escape_markdown, paragraphs)]


def _list_limits(result: RunResult | None) -> Iterator[str]:
    yield f"{RESEARCH_DISCLAIMER} Do not use them for decisions about a person."
    yield (
        "A score applies to new speakers from the study's population, who are recorded in the same "
        "way and do the same task. Another clinic, language or microphone needs its own validation."
    )
    yield "A control can detect a confound, but cannot rule one out."
    yield "The warning about out-of-distribution audio catches only large differences."
    if result and result.get("per_speaker"):
        yield "Each prediction is relative to the same speaker's other recordings."


def _render_section(title: str, paragraphs: Iterable[str]) -> list[str]:
    return [f"## {title}", *(_escape_markdown(paragraph) for paragraph in paragraphs if paragraph)]


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, so that no label in it renders as Markdown or HTML."""
    return _MARKDOWN_CHARACTERS.sub(r"\\\g<0>", " ".join(text.split()))
