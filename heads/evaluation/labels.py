"""Resolve `target` and `recode` to a column of labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from embedstore.columns import SEGMENT_COLUMNS
from embedstore.errors import UsageError
from embedstore.message_log import format_values
from embedstore.option_names import format_command, format_option
from embedstore.store.filters import evaluate_expression
from embedstore.store.missing_codes import normalize_code
from embedstore.store.segments import infer_column_type, resolve_column_name
from embedstore.text import normalize_text

Recoding = str | Sequence[str] | Mapping[Any, Any] | None

_COMPARISON_OPERATOR = re.compile(r"[=<>]|\s(in|is)[\s(\[]", re.I)
# A comma separates two pairs only after a new name, so an old name may contain commas.
_RECODING_PAIR = re.compile(r"([^=]*)=([^,]*),?")


class TargetColumn(NamedTuple):
    """The label of each of a store's segments, and the columns from which it is derived."""

    values: pd.Series  # named after the target
    source_columns: list[str]


class ClassRenaming(NamedTuple):
    """One pair of `recode`. An empty `new_name` excludes the class."""

    old_name: str
    new_name: str


def resolve_target_column(
    segments: pd.DataFrame, target: str, recode: Recoding = None
) -> TargetColumn:
    """Return the recoded labels of `target`, which is a column or a condition on columns."""
    name = " ".join(normalize_text(target).split())
    if name.lower() in segments or not _COMPARISON_OPERATOR.search(name):
        column = _select_label_column(segments, target)
    else:
        column = _evaluate_target_condition(segments, target, name)
    if renamings := parse_recoding(recode):
        return column._replace(values=_recode_labels(column.values, renamings))
    return column


def parse_recoding(recode: Recoding) -> list[ClassRenaming]:
    """Parse `recode`: a mapping, or one or more strings of `OLD=NEW` pairs."""
    if isinstance(recode, Mapping):
        return [
            ClassRenaming(str(old_name), "" if new_name is None else str(new_name))
            for old_name, new_name in recode.items()
        ]
    texts = [recode] if isinstance(recode, str) else recode or ()
    if any(_RECODING_PAIR.sub("", text).strip() for text in texts):
        raise UsageError(
            f"{format_option('recode')} takes OLD=NEW pairs, such as MDD=depressed,HC=control."
        )
    return [
        ClassRenaming(old_name.strip(), new_name.strip())
        for text in texts
        for old_name, new_name in _RECODING_PAIR.findall(text)
    ]


def _select_label_column(segments: pd.DataFrame, target: str) -> TargetColumn:
    name = resolve_column_name(segments, target)
    if name == "speaker":
        raise UsageError(
            "The speaker cannot be the target. To evaluate speaker identification, run "
            f"{format_command('similar', evaluate=True)}."
        )
    return TargetColumn(segments[name], [name])


def _evaluate_target_condition(segments: pd.DataFrame, condition: str, name: str) -> TargetColumn:
    is_met, source_columns = evaluate_expression(segments, condition, format_option("target"))
    for column in source_columns:
        if column in SEGMENT_COLUMNS and column != "source":
            raise UsageError(
                f"A condition in {format_option('target')} can only use labels, and {column} is "
                "not one."
            )
    labels = is_met.map({True: "yes", False: "no"}).astype("str").rename(name)
    return TargetColumn(labels, source_columns)


def _recode_labels(labels: pd.Series, renamings: list[ClassRenaming]) -> pd.Series:
    normalize = normalize_code if pd.api.types.is_numeric_dtype(labels) else normalize_text
    classes = labels.dropna().drop_duplicates().sort_values()
    classes_by_name = {normalize(str(value)): value for value in classes}
    names_by_class = {value: name for name, value in classes_by_name.items()}
    applied_renamings: dict[str, str] = {}
    for renaming in renamings:
        old_name = normalize(renaming.old_name)
        new_name = normalize_text(renaming.new_name)
        if old_name not in classes_by_name:
            raise UsageError(
                f"No segment has {labels.name} {old_name!r}. Its values are: "
                f"{format_values(classes_by_name, 12)}."
            )
        if applied_renamings.setdefault(old_name, new_name) != new_name:
            raise UsageError(f"{format_option('recode')} gives {old_name!r} two new names.")
        names_by_class[classes_by_name[old_name]] = new_name

    new_classes = [name for name in dict.fromkeys(names_by_class.values()) if name]
    _reject_case_variants(new_classes)
    texts = labels.astype(object).map(names_by_class).fillna("").astype("str")
    order = new_classes if labels.dtype == "category" else None
    return infer_column_type(texts, order).rename(labels.name)


def _reject_case_variants(class_names: list[str]) -> None:
    spelling_counts = Counter(name.lower() for name in class_names)
    if variants := [name for name in class_names if spelling_counts[name.lower()] > 1]:
        raise UsageError(
            f"{format_option('recode')} would make separate classes of {format_values(variants)}, "
            "which differ only in case. Use one spelling."
        )
