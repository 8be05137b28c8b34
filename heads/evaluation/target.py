"""Infer the kind, the classes and the positive class of a target from its labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from embedstore.columns import parse_number
from embedstore.errors import UsageError
from embedstore.heads.evaluation.positive_class import infer_positive_class
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_command, format_option

TARGET_KINDS = ("classes", "ordered", "numeric")
_MAX_GRADE_COUNT = 6  # an integer column with more distinct values is numeric
_MAX_CLASS_COUNT = 200
# A text column in which fewer of the rows are non-numeric is a numeric column with typos.
_MAX_TYPO_FRACTION = 0.25


@dataclass(frozen=True)
class PredictionTarget:
    """What is predicted. The fields are written to results and saved models, and hashed."""

    name: str
    kind: str  # one of TARGET_KINDS
    classes: list[Any]  # empty for a numeric target
    positive: int | None  # the index of the positive class, if there are two classes

    @property
    def output_count(self) -> int:
        return len(self.classes) or 1

    def encode_labels(self, labels: pd.Series) -> np.ndarray:
        """Return the class index of each label, or floats for a numeric target."""
        if not self.classes:
            return labels.to_numpy(np.float64)
        return pd.Index(self.classes).get_indexer(labels.astype(object))

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """Invert `encode_labels`."""
        return np.array(self.classes, object)[y] if self.classes else y


def infer_target(
    labels: pd.Series, kind: str | None, order: list[Any], positive: str | None, notes: MessageLog
) -> PredictionTarget:
    """Return the target of the non-null `labels`. `kind`, `order` and `positive` override it."""
    name = str(labels.name)
    classes = labels.drop_duplicates().sort_values().tolist()
    if len(classes) < 2:
        raise UsageError(f"Every selected segment has {name} {classes[0]!r}: only one class.")
    if kind not in (None, *TARGET_KINDS):
        raise UsageError(
            f"Unknown {format_option('kind', kind)}. Use one of: {', '.join(TARGET_KINDS)}."
        )
    if not (kind or order):
        hint = f". If each value is a class, pass {format_option('kind', 'classes')}"
        reject_mixed_numeric_column(labels, hint)
    if order:
        classes = _sort_classes(classes, order)

    is_numeric = pd.api.types.is_numeric_dtype(labels)
    has_order = is_numeric or bool(order) or labels.dtype == "category"
    if not kind:
        max_class_count = _MAX_GRADE_COUNT if labels.dtype.kind == "i" else 2
        if is_numeric and not order and len(classes) > max_class_count:
            kind = "numeric"
        else:
            kind = "ordered" if has_order else "classes"

    if kind == "numeric":
        if not is_numeric:
            raise UsageError(f"{name} is not a number: it holds {format_values(classes)}.")
        return PredictionTarget(name, kind, [], None)
    if kind == "ordered" and not has_order:
        raise UsageError(
            f"Give the order of {name}'s classes, lowest first, with {format_option('order')}."
        )
    if len(classes) > _MAX_CLASS_COUNT:
        raise UsageError(
            f"{name} has {len(classes):,} classes, and the maximum is {_MAX_CLASS_COUNT}."
        )
    if len(classes) == 2:
        positive_index = _resolve_positive_class(labels, classes, has_order, positive, notes)
        return PredictionTarget(name, "classes", classes, positive_index)
    if positive is not None:
        raise UsageError(
            f"{format_option('positive')} is for two classes, and {name} has {len(classes)}."
        )
    return PredictionTarget(name, kind, classes, None)


def reject_mixed_numeric_column(column: pd.Series, hint: str = "") -> None:
    """Raise UsageError if a text `column` is mostly numbers. `hint` extends the last sentence.

    One non-numeric value makes a column text, and each number would then silently become a class.
    """
    if pd.api.types.is_numeric_dtype(column) or column.dtype == "category":
        return
    values = sorted(column.dropna().unique())
    non_numbers = [value for value in values if parse_number(value) is None]
    has_few_non_numbers = column.dropna().isin(non_numbers).mean() < _MAX_TYPO_FRACTION
    has_many_numbers = len(values) - len(non_numbers) > max(_MAX_GRADE_COUNT, len(non_numbers))
    if non_numbers and (has_few_non_numbers or has_many_numbers):
        raise UsageError(
            f"{column.name} holds numbers, but also {format_values(non_numbers)}. Correct those "
            f"with {format_command('label')}, or list them in {format_option('missing')} if they "
            f"are missing-value codes{hint}."
        )


def _sort_classes(classes: list[Any], order: list[Any]) -> list[Any]:
    """Sort `classes` as in `order`, which is compared as text and may list absent classes."""
    classes_by_name = {str(value): value for value in classes}
    ordered_names = dict.fromkeys(map(str, order))
    if unlisted_names := classes_by_name.keys() - ordered_names.keys():
        raise UsageError(
            f"{format_option('order')} does not list {format_values(sorted(unlisted_names))}."
        )
    return [classes_by_name[name] for name in ordered_names if name in classes_by_name]


def _resolve_positive_class(
    labels: pd.Series, classes: list[Any], has_order: bool, positive: str | None, notes: MessageLog
) -> int:
    class_names = [str(value) for value in classes]
    if positive is not None:
        if str(positive) not in class_names:
            raise UsageError(
                f"{format_option('positive')} must be {class_names[0]!r} or {class_names[1]!r}, "
                f"not {positive!r}."
            )
        return class_names.index(str(positive))
    if has_order:
        return 1
    y = pd.Index(classes).get_indexer(labels.astype(object))
    return infer_positive_class(str(labels.name), class_names, y, notes)
