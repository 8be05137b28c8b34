"""A run's result in sentences, for the terminal, the HTML report and the web page."""

from collections.abc import Iterator
from pathlib import Path

from embedstore.heads.report import control_sentences, leakage_sentences
from embedstore.heads.report.formatting import (
    METRIC_LABELS,
    describe_augmentation,
    describe_side_by_side,
    format_head_name,
    format_percent,
    format_primary_score,
    format_with_interval,
    get_baseline_score,
    get_headline_scores,
    get_level_label,
)
from embedstore.heads.report.modality_text import describe_modalities
from embedstore.heads.results.controls import list_confounds
from embedstore.heads.results.listing import RunDifference
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import MetricScores
from embedstore.message_log import format_count, join_with_and

_MAX_LISTED_CLASSES = 4
_MIN_RELIABLE_SPEAKER_COUNT = 8  # test speakers, for the confidence intervals


class ReportWarning(str):
    """A sentence that the HTML report highlights."""


def summarize_result(result: RunResult) -> list[str]:
    """Return the opening paragraphs: the task, the headline, and the controls of every run."""
    headline = _describe_headline(result)
    if list_confounds(result) or result["overlapping_speakers"]:
        headline = ReportWarning(headline)
    return [
        _describe_task(result),
        headline,
        *map(ReportWarning, leakage_sentences.describe_shared_audio(result)),
        *control_sentences.describe_default_controls(result),
    ]


def describe_details(result: RunResult) -> Iterator[str]:
    """Yield the paragraphs that follow the opening: caveats, controls and the saved model."""
    yield from describe_side_by_side(result)
    yield from _describe_split_caveats(result)
    yield from describe_screening(result)
    yield from control_sentences.describe_other_controls(result)
    yield from describe_modalities(result)
    yield from _describe_longitudinal_change(result)
    if test := result.get("permutation"):
        yield (
            f"On {test['permutations']} permutations of the labels, the same procedure averaged "
            f"{format_primary_score(result, test['mean'])}. The permutation test gives "
            f"p = {test['p']:.3g}."
        )
    if augmentation := describe_augmentation(result):
        yield f"Training also used {augmentation}. No copy was scored."
    yield from _describe_saved_model(result)


def describe_comparison(run_name: str, base_name: str, difference: RunDifference) -> list[str]:
    """Return sentences on the `difference` of the run `run_name` from the run `base_name`."""
    sentences = [
        f"{run_name} and {base_name} are compared on the "
        f"{format_count(difference['segments'], 'segment')} of "
        f"{format_count(difference['speakers'], 'speaker')} that both scored."
    ]
    for name, segment_count in difference["unshared"].items():
        if segment_count:
            sentences.append(f"That leaves out {format_count(segment_count, 'segment')} of {name}.")
    better_run = difference["better"]
    verdict = f"{better_run} is better" if better_run else "Neither is clearly better"
    change = format_with_interval(difference["score"], difference["interval"], "+")
    direction = "lower" if difference["metric"] == "rmse" else "higher"
    sentences.append(
        f"{verdict}: {METRIC_LABELS[difference['metric']]} changes by {change}, and {direction} is "
        "better."
    )
    return sentences


def _describe_task(result: RunResult) -> str:
    target = result["target"]
    classes = [str(label) for label in target["classes"]]
    if not classes:
        outcome = "a number"
    elif len(classes) > _MAX_LISTED_CLASSES:
        outcome = f"one of {len(classes)} classes"
    else:
        outcome = f"{', '.join(classes[:-1])} or {classes[-1]}"
    text = (
        f"This run predicts {target['name']} ({outcome}) for each {get_level_label(result)}, from "
        f"{format_count(result['segments'], 'segment')} of "
        f"{format_count(result['speakers'], 'speaker')}"
    )
    if result.get("where"):
        text += f", using only those with “{result['where']}”"
    if result.get("test_where"):
        text += (
            f", and is tested on the {result['tested_speakers']:,} with “{result['test_where']}”"
        )
    return text + "."


def _describe_headline(result: RunResult) -> str:
    target = result["target"]
    scores = get_headline_scores(result)
    score = format_primary_score(result, scores[result["metric"]])
    baseline_score = format_primary_score(result, get_baseline_score(result))
    interval_note = ""
    if interval := scores["intervals"].get(result["metric"]):
        lower, upper = (format_primary_score(result, bound) for bound in interval)
        interval_note = f"; 95% confidence interval {lower} to {upper}"
    if target["classes"]:
        finding = (
            f"the model recognised on average {score} of each class (unweighted average "
            f"recall{interval_note})"
        )
        baseline = f"The baseline, which predicts the most frequent class, scores {baseline_score}"
    else:
        finding = f"the model was typically off by {score} (RMSE{interval_note})"
        baseline = f"The baseline, which predicts the training mean, is off by {baseline_score}"
    conclusion = _describe_baseline_comparison(result)
    if confounding := control_sentences.describe_confounding(result):
        finding += f", but {confounding}"
        if result.get("beats_guessing"):
            conclusion += f", but that does not show that it detects {target['name']} itself"
    speakers = "held-out speakers"
    if result["overlapping_speakers"]:
        speakers = "speakers who were also in training"
    return f"On {speakers}, {finding}. {baseline}, {conclusion}."


def is_clearly_better(result: RunResult) -> bool:
    """Return whether the headline significantly beats the baseline, also in an early run."""
    return result.get(
        "beats_guessing", _is_better(result) and not _has_baseline_in_interval(result)
    )


def _is_better(result: RunResult) -> bool:
    gain = get_headline_scores(result)[result["metric"]] - get_baseline_score(result)
    return gain > 0 if result["target"]["classes"] else gain < 0


def _has_baseline_in_interval(result: RunResult) -> bool:
    interval = get_headline_scores(result)["intervals"].get(result["metric"])
    return not interval or interval[0] <= get_baseline_score(result) <= interval[1]


def _describe_baseline_comparison(result: RunResult) -> str:
    if not is_clearly_better(result):
        return f"so the model is {'not clearly' if _is_better(result) else 'no'} better"
    # Speakers who are hard for both widen each interval, but not that of the paired difference.
    if _has_baseline_in_interval(result) and (
        paired_interval := result["over_guessing"]["interval"]
    ):
        lower, upper = (format_primary_score(result, -bound) for bound in paired_interval[::-1])
        return f"and on the same speakers the model is clearly better, by {lower} to {upper}"
    return "so the model is clearly better"


def _describe_split_caveats(result: RunResult) -> Iterator[str]:
    test_speaker_count = result["tested_speakers"]
    if result["overlapping_speakers"]:
        yield ReportWarning(
            f"SPEAKERS OVERLAP: {result['overlapping_speakers']} of {test_speaker_count} test "
            "speakers are also in training, so this score can come from speaker recognition."
        )
    yield from leakage_sentences.describe_unreadable_audio(result)
    if disjoint_scores := result.get("speaker_disjoint"):
        score = disjoint_scores[result["level"]][result["metric"]]
        yield f"On held-out speakers it is {format_primary_score(result, score)}."
    if test_speaker_count < _MIN_RELIABLE_SPEAKER_COUNT:
        yield (
            f"With only {format_count(test_speaker_count, 'speaker')} scored, even the confidence "
            "intervals are unreliable."
        )


def describe_screening(result: RunResult) -> Iterator[str]:
    """Yield a paragraph for each operating point of a binary classifier."""
    if "sensitivity" in (scores := get_headline_scores(result)):
        yield _describe_operating_point(result, scores, "The model")
    if threshold_scores := result.get("threshold"):
        sensitivity = format_percent(threshold_scores["wanted"])
        subject = f"With its threshold set for a sensitivity of {sensitivity}, it"
        yield _describe_operating_point(result, threshold_scores, subject)
        if not threshold_scores["enough_cases"]:
            yield "There were too few cases to set so high a sensitivity, so expect a lower one."


def _describe_operating_point(result: RunResult, scores: MetricScores, subject: str) -> str:
    """Describe the sensitivity, specificity and PPV in `scores`, in sentences about `subject`."""
    classes = result["target"]["classes"]
    positive = result["target"]["positive"]
    if positive is None or "sensitivity" not in scores or "specificity" not in scores:
        return f"{subject} was tested on one class only."
    text = (
        f"{subject} detects {format_percent(scores['sensitivity'])} of the “{classes[positive]}” "
        f"{get_level_label(result)}s (sensitivity), and correctly classifies "
        f"{format_percent(scores['specificity'])} of the “{classes[1 - positive]}” ones "
        "(specificity)."
    )
    if "ppv" in scores:
        source = "" if result["prevalence_given"] else ", as in this study"
        text += (
            f" At a prevalence of {format_percent(result['prevalence'])}{source}, "
            f"{format_percent(scores['ppv'])} of its “{classes[positive]}” predictions are "
            "correct (positive predictive value)."
        )
    return text


def _describe_longitudinal_change(result: RunResult) -> Iterator[str]:
    if not (change := result.get("change")):
        return
    target_name = result["target"]["name"]
    speakers = format_count(change["speakers"], "speaker")
    direction = change.get("direction")
    if not direction or not direction["interval"] or direction["score"] is None:
        yield f"{target_name} changes in {speakers}, too few to test whether the model tracks it."
        return
    lower, upper = direction["interval"]
    verdict = "clearly tracks" if lower > 0.5 else "does not clearly track"
    yield (
        f"In the {speakers} whose {target_name} changed, the prediction changed in the same "
        f"direction in {format_percent(direction['score'])} of pairs of "
        f"{get_level_label(result)}s (95% confidence interval {format_percent(lower)} to "
        f"{format_percent(upper)}). Chance is 50%, so the model {verdict} within-speaker change."
    )


def _describe_saved_model(result: RunResult) -> Iterator[str]:
    target = result["target"]
    if model := result.get("model"):
        members = [
            f"{format_head_name(member)} ({member['setting']}) on the {member['input']} of "
            f"{member['model']}"
            for member in model.get("members") or [model]
        ]
        prefix = "the mean of " if len(members) > 1 else ""
        text = f"The saved model is {prefix}{join_with_and(members)}."
        if model.get("threshold") is not None and target["positive"] is not None:
            positive_class = target["classes"][target["positive"]]
            text += (
                f" It predicts “{positive_class}” from a probability of {model['threshold']:.3f}."
            )
        yield text
    if encoder := result.get("encoder"):
        is_used = any(phase["chosen"] and phase["encoder"] for phase in result["phases"])
        remark = "" if is_used else "; the saved model does not use it"
        yield f"The fine-tuned encoder is {Path(encoder).name}, in the run directory{remark}."
