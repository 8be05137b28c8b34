"""The tables of statistics of named features."""

from collections.abc import Iterator

from embedstore.heads.report.formatting import NumberCell, ReportTable, format_with_interval
from embedstore.heads.results.analyses import FeatureAssociation, FeatureEffect, FeatureSummary
from embedstore.heads.results.run import RunResult
from embedstore.message_log import join_with_and

_MAX_LISTED_EFFECTS = 15
_MIN_PRINTED_P_VALUE = 0.001


def group_effects_by_feature_set(result: RunResult) -> dict[str, list[FeatureEffect]]:
    effects_by_feature_set: dict[str, list[FeatureEffect]] = {}
    for effect in result.get("differences", []):
        effects_by_feature_set.setdefault(effect["model"], []).append(effect)
    return effects_by_feature_set


def describe_adjustment(result: RunResult) -> str:
    """Return a label such as `Adjusted for age and sex`."""
    return f"Adjusted for {join_with_and(result['demographics']['columns'])}"


def build_feature_tables(result: RunResult, *, is_complete: bool) -> Iterator[ReportTable]:
    """Yield a table for each set of named features: all effects, or else only the largest."""
    target_name = result["target"]["name"]
    for feature_set, effects in group_effects_by_feature_set(result).items():
        listed_effects = effects if is_complete else effects[:_MAX_LISTED_EFFECTS]
        is_adjusted = any(effect.get("adjusted") for effect in effects)
        rows = [_format_effect(result, effect, is_adjusted) for effect in listed_effects]
        caption = _build_caption(result, effects)
        if len(rows) < len(effects):
            caption += (
                f" These are the largest {len(rows)} of {len(effects):,} effects, and the run's "
                "paper/ directory has them all."
            )
        yield ReportTable(
            name=f"measures of {feature_set} that go with {target_name}",
            title=f"Features of {feature_set} associated with {target_name}",
            header=[name for name, _ in rows[0]],
            rows=[[cell for _, cell in row] for row in rows],
            caption=caption,
        )


def _format_effect(
    result: RunResult, effect: FeatureEffect, is_adjusted: bool
) -> list[tuple[str, str]]:
    """Return the column name and the cell of each statistic that `effect` has."""
    classes = result["target"]["classes"]
    positive = result["target"]["positive"]
    cells = [("Feature", effect["feature"])]
    if not classes:
        group_names = ["All speakers"]
    elif positive is None:
        group_names = ["In the class", "In the others"]
        cells.append(("Class", str(effect["class"])))
    else:
        group_names = [str(classes[positive]), str(classes[1 - positive])]
    cells += zip(group_names, map(_format_summary, effect.get("groups", [])), strict=False)
    cells.append(("Effect size" if classes else "Correlation", _format_effect_size(effect)))
    if "q" in effect:  # absent in older runs
        cells.append(("q", _format_q_value(effect, "p")))
    if is_adjusted:
        adjusted = effect["adjusted"]
        effect_size = _format_effect_size(adjusted)
        effect_size.numbers["Adjusted n"] = adjusted["speakers"] if adjusted else None
        cells.append((describe_adjustment(result), effect_size))
        cells.append(("Adjusted q", _format_q_value(adjusted, "Adjusted p")))
    return cells


def _format_summary(summary: FeatureSummary) -> NumberCell:
    mean = summary["mean"]
    deviation = summary["deviation"]
    speaker_count = summary["speakers"]
    return NumberCell(
        f"{mean:.4g} ({deviation:.3g}), n={speaker_count}",
        {"{}: mean": mean, "{}: SD": deviation, "{}: n": speaker_count},
    )


def _format_effect_size(association: FeatureAssociation | None) -> NumberCell:
    if association is None:
        return format_with_interval(None, None)
    return format_with_interval(association["effect"], association["interval"], "+", decimals=2)


def _format_q_value(association: FeatureAssociation | None, p_column: str) -> NumberCell:
    if association is None:
        return NumberCell("-", {p_column: None, "{}": None})
    q = association["q"]
    text = f"<{_MIN_PRINTED_P_VALUE}" if q < _MIN_PRINTED_P_VALUE else f"{q:.3f}"
    return NumberCell(text, {p_column: association["p"], "{}": q})


def _build_caption(result: RunResult, effects: list[FeatureEffect]) -> str:
    sentences = ["Each speaker's segments are averaged first."]
    if "groups" in effects[0]:
        sentences.append("A group has its mean, (standard deviation) and number of speakers.")
    if result["target"]["classes"]:
        sentences.append(
            "The effect size is a class's difference from the others, in standard deviations."
        )
    if "q" not in effects[0]:
        sentences.append("By chance alone, one confidence interval in 20 excludes zero.")
    else:
        sentences.append(
            f"q is the p-value, corrected for the false discovery rate of {len(effects):,} tests; "
            "the 95% confidence intervals are not corrected."
        )
    if any(effect["effect"] is None for effect in effects):
        sentences.append("A feature without an effect size separates the groups perfectly.")
    return " ".join(sentences)
