"""The options of `finetune`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from embedstore import defaults
from embedstore.embedding.arrays import format_frames_array_name
from embedstore.errors import UsageError
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.models.inputs import (
    HeadInput,
    LayersArgument,
    merge_layer_groups,
    parse_layer_groups,
    parse_poolings,
)
from embedstore.heads.models.registry import NEURAL_HEADS, normalize_head_name
from embedstore.heads.results.models import TuningSettings
from embedstore.heads.selection.fitting import Candidate
from embedstore.option_names import format_option
from embedstore.store.features import Features

_MAX_EPOCHS = 1000
_PHASE_PATTERN = re.compile(r"(head|full):([1-9]\d{0,3})")
# Options, their inclusive lower and exclusive upper bound, and the range in words.
_VALID_RANGES = (
    (("rate", "head_rate"), 1e-12, 1e36, "above 0, such as 1e-4"),
    (("batch", "accumulate", "patience"), 1, 1e6, "at least 1 and under a million"),
    (("warmup", "time_mask", "dropout", "layerdrop"), 0, 1, "at least 0 and under 1"),
    (("clip",), 0, 1e30, "0 (off) or more, such as 1"),
)


class TrainingPhase(NamedTuple):
    kind: str  # "head" or "full"
    epoch_count: int


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(EvaluationOptions):
    """See `finetune`. The field names are keys of `settings.json`, and run names hash them."""

    folds: int | str = defaults.FINETUNE_FOLDS
    schedule: str = defaults.SCHEDULE
    depth: str | int = defaults.DEPTH
    model: str | None = None
    encoder: str | None = None
    head: str = defaults.FINETUNE_HEAD
    layers: LayersArgument = None
    pooling: str = defaults.POOLING
    rate: float = defaults.ENCODER_LEARNING_RATE
    head_rate: float = defaults.HEAD_LEARNING_RATE
    batch: int = defaults.BATCH_SIZE
    accumulate: int = defaults.ACCUMULATION_STEPS
    warmup: float = defaults.WARMUP_FRACTION
    clip: float = defaults.MAX_GRADIENT_NORM
    patience: int = defaults.PATIENCE
    time_mask: float = defaults.TIME_MASK_FRACTION
    dropout: float = defaults.DROPOUT
    layerdrop: float = defaults.LAYERDROP
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        for names, lower_bound, upper_bound, valid_range in _VALID_RANGES:
            for name in names:
                value = getattr(self, name)
                if not lower_bound <= value < upper_bound:
                    raise UsageError(f"{format_option(name)} must be {valid_range}, not {value}.")

    @property
    def phases(self) -> list[TrainingPhase]:
        """The parsed `schedule`."""
        phases = []
        for item in self.schedule.replace(" ", "").lower().split(","):
            match = _PHASE_PATTERN.fullmatch(item)
            if not match or int(match[2]) > _MAX_EPOCHS:
                raise UsageError(
                    f"Cannot parse {format_option('schedule', self.schedule)}. List phases of 1 to "
                    f"{_MAX_EPOCHS} epochs each, as in {defaults.SCHEDULE}."
                )
            phases.append(TrainingPhase(match[1], int(match[2])))
        return phases

    @property
    def has_full_phase(self) -> bool:
        return any(phase.kind == "full" for phase in self.phases)

    def describe_training(self) -> TuningSettings:
        return {
            "schedule": self.schedule,
            "depth": self.depth,
            "rate": self.rate,
            "head_rate": self.head_rate,
            "batch": self.batch,
            "accumulate": self.accumulate,
            "time_mask": self.time_mask,
        }

    def resolve_start_array(self, features: Features) -> str:
        """Return the input of the part that `depth` trains: `audio`, `conv` or `frames/N`."""
        depth = str(self.depth).lower()
        block_count = features.layers - 1
        if depth == "all":
            return "audio"
        if depth == "transformer":
            return "conv"
        if depth.isdecimal() and len(depth) < 9 and 1 <= int(depth) <= block_count:
            return format_frames_array_name(block_count - int(depth))
        raise UsageError(
            f"Invalid {format_option('depth', self.depth)}. Use all, transformer, or a number for "
            f"the top 1 to {block_count} blocks."
        )

    def resolve_candidate(self, features: Features) -> Candidate:
        """Return the head and its input on the pretrained `features`."""
        head = normalize_head_name(self.head)
        if head not in NEURAL_HEADS:
            raise UsageError(
                f"Only a torch head can be trained with the encoder: {', '.join(NEURAL_HEADS)}. "
                f"To use {self.head!r}, sweep the fine-tuned feature set afterwards."
            )
        default_layers = "all" if head == "weighted" else -1
        groups = parse_layer_groups(
            features, default_layers if self.layers is None else self.layers
        )
        layers = merge_layer_groups(groups)
        poolings = parse_poolings(self.pooling)
        if len(poolings) > 1:
            raise UsageError(f"Give one {format_option('pooling')}, not {self.pooling!r}.")
        if head == "attention" and (len(layers) > 1 or poolings != ["mean"]):
            raise UsageError(
                "The attention head pools the frames of one layer itself. Give one layer in "
                f"{format_option('layers')}, and leave out {format_option('pooling')}."
            )
        return Candidate(HeadInput(features.spec.id, layers, poolings[0], NEURAL_HEADS[head]), head)
