"""Remove what identifies a forgotten speaker from a run's result and settings."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pandas as pd

from embedstore.heads.analysis.subgroups import format_group_names
from embedstore.heads.evaluation.labels import parse_recoding
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.heads.results.run import RunResult
from embedstore.maintenance.forget import SpeakerIdentifiers
from embedstore.store import filters
from embedstore.store.missing_codes import MissingCodeDeclaration
from embedstore.store.segments import fold_column_name
from embedstore.text import normalize_text

# Stored in results, where a second `forget` recognises it by its text.
_REDACTION_NOTE = (
    "A speaker has since been forgotten. The scores count them; the predictions do not."
)
PLACEHOLDER = "(forgotten)"


@dataclass(frozen=True)
class RunSegments:
    """The store's current rows for a run's segments, divided by who speaks."""

    forgotten: pd.DataFrame
    remaining: pd.DataFrame


def is_identifying_value(identifiers: SpeakerIdentifiers, column: str, value: object) -> bool:
    """Return whether only the forgotten speaker has `value` in `column`."""
    return value in identifiers.identifying_values.get(_normalize_column_name(column), ())


def redact_options(
    options: Mapping[str, Any], target_name: str, identifiers: SpeakerIdentifiers
) -> dict[str, Any]:
    """Copy a run's settings or result, without identifying values in the options that it records.

    A filter can name the speaker or a segment, and other options a label that only they had.
    """
    is_identifying = partial(is_identifying_value, identifiers)
    redacted = dict(options)
    for name in ("where", "test_where", "target"):
        if isinstance(options.get(name), str):
            redacted[name] = filters.redact_filter_values(
                options[name], is_identifying, PLACEHOLDER
            )
    for name in ("order", "positive"):
        labels = parse_list_option(options.get(name))
        if any(is_identifying(target_name, label) for label in labels):
            redacted[name] = [
                PLACEHOLDER if is_identifying(target_name, label) else label for label in labels
            ]
    column_codes = MissingCodeDeclaration.from_argument(options.get("missing")).column_codes
    if any(code in identifiers.identifying_words for _, code in column_codes):
        redacted["missing"] = [
            f"{label}={code}" if label else code
            for label, code in column_codes
            if code not in identifiers.identifying_words
        ]
    renamings = parse_recoding(options.get("recode"))
    kept_renamings = [pair for pair in renamings if not is_identifying(target_name, pair.old_name)]
    if kept_renamings != renamings:
        redacted["recode"] = ["=".join(pair) for pair in kept_renamings]
    return redacted


def redact_result_options(result: RunResult, identifiers: SpeakerIdentifiers) -> RunResult:
    """Apply `redact_options` to `result`. That suffices for a run that did not use the speaker."""
    return cast(RunResult, redact_options(result, result["target"]["name"], identifiers))


def redact_result(
    result: RunResult,
    identifiers: SpeakerIdentifiers,
    segments: RunSegments,
    ablated_columns: Sequence[str],
    remaining_fold_names: set[str],
) -> RunResult:
    """Copy the `result` of a run that used the speaker, without what describes only them."""
    redacted = copy.deepcopy(redact_result_options(result, identifiers))
    _remove_identifying_subgroups(redacted, identifiers, segments, ablated_columns)
    # Subtracting the remaining speakers' labels from these summaries would give the speaker's.
    for group in redacted.get("participants", []):
        group["columns"] = {}
    for effect in redacted.get("differences", []):
        effect.pop("groups", None)
    for control in (redacted.get("demographics"), redacted.get("covariates")):
        if control and "matched" in control:
            for balance in control["matched"]["balance"].values():
                balance.update({"before": None, "after": None})
    if redacted["folds"].startswith("the column"):  # then the folds are named after labels
        _redact_fold_names(redacted, remaining_fold_names)
    notes = [_redact_quoted_names(note, identifiers) for note in redacted["notes"]]
    redacted["notes"] = list(dict.fromkeys([*notes, _REDACTION_NOTE]))
    return redacted


def _remove_identifying_subgroups(
    result: RunResult,
    identifiers: SpeakerIdentifiers,
    segments: RunSegments,
    ablated_columns: Sequence[str],
) -> None:
    """Delete the subgroups of `result` that contained only the speaker.

    A subgroup's score has no confidence interval exactly when it has a single speaker.
    """
    is_identifying = partial(_is_identifying_subgroup, identifiers, segments)
    covariates = result.get("covariates")
    strata = covariates.get("strata", {}) if covariates else {}
    for column, subgroups in (*result.get("by", {}).items(), *strata.items()):
        for name, scores in list(subgroups.items()):
            if is_identifying(name, [column], has_one_speaker=not scores["segment"]["intervals"]):
                del subgroups[name]
    if ablations := result.get("ablation"):
        multi_speaker_groups = {
            row["group"] for row in ablations if row["kind"] == "alone" and row["interval"]
        }
        result["ablation"] = [
            row
            for row in ablations
            if not is_identifying(
                row["group"],
                ablated_columns,
                has_one_speaker=row["group"] not in multi_speaker_groups,
            )
        ]


def _is_identifying_subgroup(
    identifiers: SpeakerIdentifiers,
    segments: RunSegments,
    name: str,
    columns: Sequence[str],
    *,
    has_one_speaker: bool,
) -> bool:
    """Return whether the subgroup `name` of `columns` may have had only the forgotten speaker.

    Labels may have changed since the run, so the current ones cannot always decide.
    """
    columns = list(dict.fromkeys(map(_normalize_column_name, columns)))
    if columns and all(column in segments.remaining for column in columns):
        if name in set(format_group_names(segments.remaining, columns)):
            return False
        if name in set(format_group_names(segments.forgotten, columns)):
            return True
    return has_one_speaker or any(
        is_identifying_value(identifiers, column, name) for column in columns
    )


def _redact_fold_names(result: RunResult, remaining_fold_names: set[str]) -> None:
    """Remove the names of the folds of `result` that contained only the speaker."""
    for model in result.get("chosen", []):
        if model["fold"] not in remaining_fold_names:
            model["fold"] = PLACEHOLDER
    for phase in result.get("phases", []):
        if phase["fold"] not in remaining_fold_names:
            phase["fold"] = PLACEHOLDER
    if "curves" in result:
        result["curves"] = {
            fold: curve for fold, curve in result["curves"].items() if fold in remaining_fold_names
        }


def _redact_quoted_names(note: str, identifiers: SpeakerIdentifiers) -> str:
    for name in identifiers.aliases_and_keys:
        note = note.replace(repr(name), PLACEHOLDER)
    return note


def _normalize_column_name(column: str) -> str:
    """Return the store's name for `column`, which is spelled as in a run's options."""
    return fold_column_name(normalize_text(column))
