"""The tables of a run's controls and optional analyses. An absent analysis has no table."""

from collections.abc import Iterator

from embedstore.heads.report.feature_tables import build_feature_tables
from embedstore.heads.report.formatting import (
    METRIC_LABELS,
    NumberCell,
    ReportTable,
    format_metric,
    format_number,
    format_score,
    get_baseline_score,
    get_headline_scores,
    get_level_label,
)
from embedstore.heads.report.modality_text import build_modality_tables
from embedstore.heads.results.analyses import ControlScore, MatchedScore, RecordingConfounds
from embedstore.heads.results.controls import has_separate_covariates
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import MetricName, ScoresBySubgroup
from embedstore.message_log import join_with_and

_PAIRED_CHANGE_NOTE = (
    "A change is a paired difference on the same speakers, and is significant only if its "
    "confidence interval excludes zero."
)
_PERTURBATION_LABELS = {
    "telephone": "Telephone band, 300 to 3,400 Hz",
    "echo": "Reverberation time of 0.6 s",
    "noise": "Pink noise, 15 dB below the speech",
    "compression": "Opus compression at 12 kbit/s",
}


def build_control_tables(result: RunResult, *, is_complete: bool = False) -> Iterator[ReportTable]:
    """Yield the table of each optional analysis. Their order numbers the files in `paper/`.

    Unless `is_complete`, a table of named features has only the largest effects.
    """
    yield from _build_threshold_tables(result)
    yield from _build_longitudinal_tables(result)
    yield from _build_subgroup_tables(result)
    yield from _build_covariate_tables(result)
    yield from _build_feature_set_tables(result)
    yield from _build_robustness_tables(result)
    yield from _build_learning_curve_tables(result)
    yield from build_ablation_tables(result)
    yield from build_feature_tables(result, is_complete=is_complete)
    yield from _build_phase_tables(result)
    yield from _build_matching_tables(result)
    yield from build_modality_tables(result)


def build_recording_condition_tables(result: RunResult) -> Iterator[ReportTable]:
    recording = result.get("recording")
    if not recording or recording["score"] is None:
        return
    controls: dict[str, RecordingConfounds | ControlScore] = {"All recording conditions": recording}
    for group, score in recording.get("kinds", {}).items():
        controls[f"Only the {group}"] = score
    controls["Speech level"] = recording["level"]
    controls["Amount of speech"] = recording["length"]
    yield ReportTable(
        name="is it the voice or the recording",
        title="Recording conditions",
        header=["Measures", METRIC_LABELS[result["metric"]], "Clearly beats the baseline"],
        rows=[
            [label, format_score(control), "yes" if control["clear"] else "no"]
            for label, control in controls.items()
        ],
        caption=(
            "Each row is a control model that was given only those measures, on the same folds. "
            "The conditions are the background noise in pauses, hum, bandwidth, compression, "
            f"clipping{', reverberation' if recording.get('checks_reverberation') else ''} and "
            "file format. One cause can shift several of them. Speech level and amount are listed "
            "separately, since quiet, short answers can be symptoms."
        ),
    )


def build_ablation_tables(result: RunResult) -> Iterator[ReportTable]:
    if "ablation" not in result:
        return
    header = ["Data", "Segments", METRIC_LABELS[result["metric"]], "Change", "Note"]
    rows = [
        [
            f"{ablation['kind']}: {ablation['group']}",
            str(ablation["segments"]),
            format_score(ablation),
            format_score(ablation["change"], "+"),
            ablation.get("caveat") or "",
        ]
        for ablation in result["ablation"]
    ]
    caption = (
        "The model was trained and scored again without each group, and on that group alone. "
        f"{_PAIRED_CHANGE_NOTE}"
    )
    yield _drop_empty_note_column(ReportTable("ablation", "Ablation", header, rows, caption))


def _build_threshold_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (scores := result.get("threshold")):
        return
    yield ReportTable(
        name=f"at a threshold for {scores['wanted']:.0%} sensitivity",
        title=f"At a threshold for {scores['wanted']:.0%} sensitivity",
        header=["Metric", "Score"],
        rows=[
            [label, format_metric(scores, name)]
            for name, label in METRIC_LABELS.items()
            if name in scores
        ],
        caption="Each fold selected its threshold without its test speakers.",
    )


def _build_longitudinal_tables(result: RunResult) -> Iterator[ReportTable]:
    change = result.get("change")
    if not change or "direction" not in change:
        return
    direction_label = f"Fraction of pairs of {get_level_label(result)}s with the right direction"
    yield ReportTable(
        name="change within a person",
        title="Within-speaker change",
        header=["Measure", "Score"],
        rows=[
            [direction_label, format_score(change["direction"])],
            ["Within-speaker correlation", format_score(change["within"])],
            ["Correlation between the speakers' means", format_score(change["between"])],
        ],
        caption="A model can rank speakers correctly and still miss the change within each.",
    )


def _build_subgroup_tables(result: RunResult) -> Iterator[ReportTable]:
    for column, subgroups in result.get("by", {}).items():
        if result["folds"] == f"the column {column}":
            name = f"each {column} held out"
            title = f"Each {column}, held out"
            caption = "Each is scored by a model that was trained on the others."
        else:
            name = f"by {column}"
            title = f"By {column}"
            caption = "The same predictions, scored separately for each subgroup."
        yield _build_subgroup_table(result, column, subgroups, name, title, caption)


def _build_subgroup_table(
    result: RunResult, column: str, subgroups: ScoresBySubgroup, name: str, title: str, caption: str
) -> ReportTable:
    metric = result["metric"]
    metrics: list[MetricName] = [metric]
    if result["target"]["positive"] is not None:  # one is defined even in a subgroup of one class
        metrics += ["sensitivity", "specificity"]
    count_label = f"{get_level_label(result).capitalize()}s"
    header = [column, count_label, *(METRIC_LABELS[name] for name in metrics), "Baseline", "Note"]
    rows = []
    for subgroup, scores_by_level in subgroups.items():
        scores = scores_by_level[result["level"]]
        rows.append(
            [
                subgroup,
                str(scores["count"]),
                *(format_metric(scores, name) for name in metrics),
                format_number(scores.get("baseline")),
                scores.get("caveat", ""),
            ]
        )
    return _drop_empty_note_column(ReportTable(name, title, header, rows, caption))


def _build_covariate_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (covariates := result.get("covariates")):
        return
    metric = result["metric"]
    covariate_score = format_metric(covariates[result["level"]], metric)
    audio_score = format_metric(get_headline_scores(result), metric)
    rows = [
        [f"Only {join_with_and(covariates['columns'])}", covariate_score, ""],
        ["Only the audio", audio_score, format_score(covariates["gain"], "+")],
    ]
    if "added" in covariates:  # absent in older runs, as is `strata`
        combined_score = format_score(covariates["together"])
        rows.append(["Both", combined_score, format_score(covariates["added"], "+")])
    yield ReportTable(
        name="what the audio adds",
        title="What the audio adds to the covariates",
        header=["Model", METRIC_LABELS[metric], "Change from the first"],
        rows=rows,
        caption=_PAIRED_CHANGE_NOTE,
    )
    for column, strata in covariates.get("strata", {}).items():
        if strata:
            yield _build_subgroup_table(
                result,
                column,
                strata,
                name=f"among people of like {column}",
                title=f"Stratified by {column}",
                caption=(
                    "These are the audio model's scores within each stratum. If they fall to the "
                    f"baseline, the model was relying on {column}."
                ),
            )


def _build_matching_tables(result: RunResult) -> Iterator[ReportTable]:
    if (demographics := result.get("demographics")) and "matched" in demographics:
        yield _build_matching_table(result, demographics["matched"])
    if has_separate_covariates(result):
        yield _build_matching_table(result, result["covariates"]["matched"])


def _build_matching_table(result: RunResult, matched: MatchedScore) -> ReportTable:
    metric = result["metric"]
    rows = [
        ["Speakers", str(result["tested_speakers"]), str(matched["speakers"])],
        [
            METRIC_LABELS[metric],
            format_metric(get_headline_scores(result), metric),
            format_score(matched),
        ],
        [
            "Baseline",
            format_number(get_baseline_score(result)),
            format_number(matched.get("baseline")),
        ],
    ]
    for name, balance in matched["balance"].items():
        before = format_number(balance["before"])
        after = format_number(balance["after"])
        rows.append([f"Standardised difference in {name}", before, after])
    names = join_with_and(list(matched["balance"]))
    groups = "classes"
    if not result["target"]["classes"]:
        groups = f"lower and upper half of {result['target']['name']}"
    caption = (
        f"The {groups} were matched one to one, and the same predictions were scored again. A "
        "standardised difference is the largest gap between two groups' means, in standard "
        f"deviations; about 0.1 or less counts as balanced. {matched.get('caveat') or ''}"
    )
    header = ["Measure", "All test speakers", "Matched"]
    return ReportTable(f"matched on {names}", f"Matched on {names}", header, rows, caption.strip())


def _build_feature_set_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (scores := result.get("feature_sets")):
        return
    sentences = ["All have the same folds."]
    if any(" + " in score["model"] for score in scores):
        sentences.append("A + joins an ensemble of encoders, whose scores are averaged.")
    yield ReportTable(
        name="feature sets",
        title="Feature sets",
        header=["Feature set", METRIC_LABELS[result["metric"]], "Change from the headline"],
        rows=[
            [score["model"], format_score(score), format_score(score["change"], "+")]
            for score in scores
        ],
        caption=" ".join([*sentences, _PAIRED_CHANGE_NOTE]),
    )


def _build_robustness_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (scores := result.get("robustness")):
        return
    yield ReportTable(
        name="robustness",
        title="Robustness",
        header=["Test audio", METRIC_LABELS[result["metric"]], "Change"],
        rows=[
            [_PERTURBATION_LABELS[name], format_score(score), format_score(score["change"], "+")]
            for name, score in scores.items()
        ],
        caption=f"The same models were tested on degraded audio. {_PAIRED_CHANGE_NOTE}",
    )


def _build_learning_curve_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (points := result.get("learning_curve")):
        return
    yield ReportTable(
        name="with fewer training speakers",
        title="Learning curve",
        header=["Training speakers", METRIC_LABELS[result["metric"]]],
        rows=[[str(point["speakers"]), format_score(point)] for point in points],
        caption="If the score is still improving at the end, more speakers would probably help.",
    )


def _build_phase_tables(result: RunResult) -> Iterator[ReportTable]:
    if "phases" not in result:
        return
    header = ["Fold", "Phase", "Best epoch", METRIC_LABELS[result["metric"]], "Loss", "Feature set"]
    rows = [
        [
            phase["fold"],
            f"{phase['phase']}: {phase['kind']}{' (selected)' if phase['chosen'] else ''}",
            NumberCell(
                f"{phase['kept_epoch']} of {phase['epochs']}",
                {"{}": phase["kept_epoch"], "Epochs": phase["epochs"]},
            ),
            format_number(phase["validation"]),
            format_number(phase["validation_loss"]),
            phase["feature_set"],
        ]
        for phase in result["phases"]
    ]
    first_column = 1 if len(result["chosen"]) == 1 else 0  # a single split needs no fold column
    yield ReportTable(
        name="phases on validation speakers",
        title="Phases, on validation speakers",
        header=header[first_column:],
        rows=[row[first_column:] for row in rows],
        caption=(
            "A head phase trains only the small model on top, and a full phase also the encoder. "
            "The phase was selected on these speakers, so their scores are optimistic."
        ),
    )


def _drop_empty_note_column(table: ReportTable) -> ReportTable:
    """Remove the last column of `table` if all its cells are empty."""
    if any(row[-1] for row in table.rows):
        return table
    return table._replace(header=table.header[:-1], rows=[row[:-1] for row in table.rows])
