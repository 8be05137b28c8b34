"""The sentences and the table that compare the voice, the text and both."""

from collections.abc import Iterator

from embedstore.heads.report.formatting import METRIC_LABELS, ReportTable, format_score
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import ScoreEstimate


def describe_modalities(result: RunResult) -> Iterator[str]:
    """Yield whether each modality adds to the other."""
    if not (scores := result.get("modalities")):
        return
    text_verdict = _describe_gain(result, scores["both_minus_voice"])
    voice_verdict = _describe_gain(result, scores["both_minus_text"])
    yield (
        f"Adding the text to the voice {text_verdict}. Adding the voice to the text "
        f"{voice_verdict}. An audio encoder also carries the words, so only the second comparison "
        "shows what the voice contributes beyond them."
    )


def build_modality_tables(result: RunResult) -> Iterator[ReportTable]:
    if not (scores := result.get("modalities")):
        return
    yield ReportTable(
        name="voice and text",
        title="Voice and text",
        header=["Input", METRIC_LABELS[result["metric"]]],
        rows=[
            ["Voice", format_score(scores["voice"])],
            ["Text", format_score(scores["text"])],
            ["Both", format_score(scores["both"])],
            ["Voice minus text", format_score(scores["voice_minus_text"], "+")],
            ["Both minus voice", format_score(scores["both_minus_voice"], "+")],
            ["Both minus text", format_score(scores["both_minus_text"], "+")],
        ],
        caption=(
            "All have the same segments and folds, and both is the average of the two models' "
            "scores. A difference is paired on the same speakers, and is significant only if its "
            "confidence interval excludes zero."
        ),
    )


def _describe_gain(result: RunResult, difference: ScoreEstimate) -> str:
    interval = difference["interval"]
    if not interval or interval[0] <= 0 <= interval[1]:
        return "makes no clear difference"
    is_better = (interval[0] > 0) == bool(result["target"]["classes"])
    return f"is clearly {'better' if is_better else 'worse'}"
