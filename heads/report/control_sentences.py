"""Sentences on the controls of a run: what else could produce its score."""

from collections.abc import Iterator, Sequence

from embedstore.heads.report.formatting import format_primary_score
from embedstore.heads.results.analyses import MatchedScore
from embedstore.heads.results.controls import (
    RECORDING_CONTROL,
    SPEECH_CONTROLS,
    ControlVerdict,
    has_separate_covariates,
    list_control_verdicts,
)
from embedstore.heads.results.run import RunResult
from embedstore.message_log import format_count, join_with_and


def describe_confounding(result: RunResult) -> str:
    """Return a clause on every control that explains the headline, or an empty string."""
    verdicts = [verdict for verdict in list_control_verdicts(result) if verdict.explains]
    if not verdicts:
        return ""
    findings = []
    for verdict in verdicts:
        finding = _describe_control_score(result, verdict)
        if verdict.name == RECORDING_CONTROL:
            finding = f"{_describe_differing_conditions(result)}, and {finding}"
        findings.append(finding)
    names = ", and with ".join(verdict.name for verdict in verdicts)
    return f"this result is confounded with {names}: {'; '.join(findings)}"


def describe_default_controls(result: RunResult) -> Iterator[str]:
    """Yield a paragraph on the recording conditions, and one on age and sex.

    They leave out what `describe_confounding` says.
    """
    recording = result.get("recording")
    if not recording or not recording["explains"]:
        yield _describe_recording_check(result)
    demographics = result.get("demographics")
    if not demographics or demographics["explains"] is None:
        return
    columns = demographics["columns"]
    sentences = []
    if not demographics["explains"]:
        sentences.append(_describe_demographic_score(result))
    sentences += [
        f"{name.capitalize()} is missing for {format_count(speaker_count, 'speaker')}."
        for name, speaker_count in demographics["missing"].items()
        if speaker_count
    ]
    yield " ".join([*sentences, _describe_matching(result, columns, demographics["matched"])])


def describe_other_controls(result: RunResult) -> Iterator[str]:
    """Yield the paragraphs on controls that follow the opening."""
    demographics = result.get("demographics")
    if demographics and demographics["explains"] is None:
        yield "Age and sex were not checked, since no label column other than the target has them."
    for verdict in list_control_verdicts(result):
        if verdict.name in SPEECH_CONTROLS and verdict.is_clear:
            if verdict.explains:  # the headline has its score
                finding = f"A difference in {verdict.name}"
            else:
                score = _describe_control_score(result, verdict)
                finding = f"{score.capitalize()}, which also beats the baseline. That"
            yield f"{finding} can be a symptom, or come from how people were recorded."
    yield from _describe_covariates(result)


def _describe_control_score(result: RunResult, verdict: ControlVerdict) -> str:
    return _describe_score(
        result, f"{verdict.name} alone", verdict.estimate["score"], verdict.is_plural
    )


def _describe_score(result: RunResult, subject: str, score: float | None, is_plural: bool) -> str:
    verbs = ("scores", "score") if result["target"]["classes"] else ("is off by", "are off by")
    return f"{subject} {verbs[is_plural]} {format_primary_score(result, score)}"


def _describe_differing_conditions(result: RunResult) -> str:
    groups = result["recording"]["differs"]
    if not groups:
        return f"they differ with {result['target']['name']}, though no single cause stands out"
    verb = "differs" if len(groups) == 1 else "differ"
    return f"the {join_with_and(groups)} {verb} with {result['target']['name']}"


def _describe_recording_check(result: RunResult) -> str:
    if not (recording := result.get("recording")):
        return "This run predates the check of the recording conditions. Repeat it for that check."
    if recording["explains"] is None:
        return (
            "Whether the recording conditions could explain this was not checked, since the store "
            "does not have them. For audio files, repeating `extract` adds them without encoding."
        )
    subject = "The recording conditions alone, such as background noise and bandwidth,"
    finding = _describe_score(result, subject, recording["score"], is_plural=True)
    causes = recording.get("differs")
    source = f"the {join_with_and(causes)}" if causes else "them"
    text = _describe_partial_confound(finding, recording["clear"], source)
    if not recording.get("checks_reverberation"):
        text += (
            " Reverberation was not checked. That needs running speech and, in a store of an "
            "earlier release, one more `extract`, which encodes nothing."
        )
    return text


def _describe_demographic_score(result: RunResult) -> str:
    demographics = result["demographics"]
    columns = demographics["columns"]
    subject = f"{join_with_and(columns).capitalize()} alone"
    finding = _describe_score(result, subject, demographics["score"], len(columns) > 1)
    differing_columns = join_with_and(demographics["differs"])
    source = differing_columns or join_with_and(columns)
    text = _describe_partial_confound(finding, demographics["clear"], source)
    if differing_columns and not demographics["clear"]:
        text += f" Still, {result['target']['name']} is associated with {differing_columns}."
    return text


def _describe_partial_confound(finding: str, is_clear: bool, source: str) -> str:
    """Complete the `finding` of a control that does not explain the headline."""
    if is_clear:
        return (
            f"{finding}, which beats the baseline but is well short of the model, so some of the "
            f"result could come from {source}."
        )
    return f"{finding}, which is not clearly better than the baseline."


def _describe_matching(result: RunResult, columns: Sequence[str], matched: MatchedScore) -> str:
    names = join_with_and(columns)
    if matched["score"] is None:
        return (
            f"Too few test speakers match on {names} ({matched['speakers']:,} of "
            f"{result['tested_speakers']:,}) to score the model without that influence."
        )
    finding = _describe_score(result, "the model", matched["score"], is_plural=False)
    if interval := matched["interval"]:
        lower, upper = (format_primary_score(result, bound) for bound in interval)
        finding += f" (95% confidence interval {lower} to {upper})"
    verdict = "clearly beats" if matched["clear"] else "does not clearly beat"
    return (
        f"On the {matched['speakers']:,} of {result['tested_speakers']:,} test speakers who match "
        f"on {names}, {finding}, which {verdict} their baseline of "
        f"{format_primary_score(result, matched['baseline'])}."
    )


def _describe_covariates(result: RunResult) -> Iterator[str]:
    covariates = result.get("covariates")
    if not covariates or "adds" not in covariates:
        return
    covariate_score = format_primary_score(result, covariates[result["level"]][result["metric"]])
    combined_score = format_primary_score(result, covariates["together"]["score"])
    verdict = "clearly adds" if covariates["adds"] else "does not clearly add"
    yield (
        f"A model of {join_with_and(covariates['columns'])} alone scores {covariate_score}, and "
        f"with the audio {combined_score}, so the audio {verdict} to that."
    )
    if has_separate_covariates(result):
        yield _describe_matching(result, covariates["columns"], covariates["matched"])
