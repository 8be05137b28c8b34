"""The options of `sweep` and `train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from embedstore import defaults
from embedstore.errors import UsageError
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.models.inputs import LayersArgument
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike

_MAX_PERMUTATIONS = 10_000

# Head names and scikit-learn estimators, whose class cannot be named without importing sklearn.
type HeadsArgument = str | Sequence[str | Any] | Any


@dataclass(frozen=True, kw_only=True)
class SweepOptions(EvaluationOptions):
    """See `sweep`. The field names are keys of `settings.json`, and run names hash them."""

    model: str | Sequence[str] | None = None
    heads: HeadsArgument = None
    layers: LayersArgument = None
    pooling: str | Sequence[str] | None = None
    side_by_side: str | None = None
    per_speaker: bool = False
    covariates: str | Sequence[str] | None = None
    ablate: str | Sequence[str] | None = None
    permutations: int = defaults.PERMUTATIONS
    learning_curve: bool = False
    augment: bool = defaults.AUGMENT
    out: PathLike | None = None

    def validate_for_training(self) -> None:
        """Raise UsageError if `predict` could not use a model that has these options."""
        if self.side_by_side is not None:
            raise UsageError(
                f"A model with {format_option('side_by_side')} cannot be saved, because predict "
                f"scores one segment at a time. Score it with {format_command('sweep')}, or train "
                "without that option."
            )

    def __post_init__(self) -> None:
        if self.side_by_side is not None and self.split == "segment":
            raise UsageError(
                f"{format_option('side_by_side')} gives a speaker's segments one input, so "
                f"{format_option('split', 'segment')} would test on the training inputs."
            )
        if not 0 <= self.permutations <= _MAX_PERMUTATIONS:
            raise UsageError(
                f"{format_option('permutations')} must be from 0 to {_MAX_PERMUTATIONS:,}, "
                f"not {self.permutations}."
            )
