"""The options that `sweep`, `train` and `finetune` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from embedstore import defaults
from embedstore.store.missing_codes import MissingCodesArgument


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """What is predicted, and how it is scored.

    The fields are written to `settings.json` and hashed into run names, so they are a file format.
    """

    target: str
    recode: str | Sequence[str] | Mapping[Any, Any] | None = None
    folds: int | str = defaults.SWEEP_FOLDS
    test_where: str | None = None
    repeats: int | None = None
    split: str = defaults.SPLIT
    unit: str | Sequence[str] | None = None
    missing: MissingCodesArgument = None
    stratify: str | None = None
    where: str | None = None
    kind: str | None = None
    order: str | Sequence[Any] | None = None
    positive: str | None = None
    balance: bool = defaults.BALANCE
    by: str | Sequence[str] | None = None
    sensitivity: float | None = None
    prevalence: float | None = None
    robustness: bool = False
    seed: int = defaults.SEED
    device: str = defaults.DEVICE


def parse_list_option(value: Any) -> list[Any]:
    """Return the items of `value`: None, one item or a list. Strings are split at commas."""
    if value is None:
        return []
    items: list[Any] = []
    for item in value if isinstance(value, list | tuple | range) else [value]:
        if isinstance(item, str):
            items += [part.strip() for part in item.split(",")]
        else:
            items.append(item)
    return items
