"""The published protocols that `reproduce` runs, by corpus."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ProtocolExperiment:
    """One row of a paper's results."""

    title: str
    option_overrides: Mapping[str, Any]  # Applied on top of the protocol's `finetune_options`.
    published_scores: Mapping[str, float] = field(default_factory=dict)  # Computed per segment.
    is_finetuned: bool = True  # If False, one head is swept on the frozen encoder.


@dataclass(frozen=True)
class PublishedProtocol:
    """The settings and results of one paper."""

    paper: str
    model: str
    extract_options: Mapping[str, Any]
    finetune_options: Mapping[str, Any]  # `epochs` is the length of its only phase, `full`.
    grid: Mapping[str, tuple[Any, ...]]  # The values that the paper tried, by option.
    experiments: tuple[ProtocolExperiment, ...]
    caveats: tuple[str, ...]


_SEGMENT_SPLIT_OPTIONS = {"split": "segment", "stratify": "severity"}

HUANG_PROTOCOL = PublishedProtocol(
    paper="Huang et al., Scientific Reports 14:12734, 2024",
    model="wav2vec2-base",
    extract_options={},
    finetune_options={
        "head": "linear",
        "layers": -1,
        "pooling": "mean",
        "depth": "transformer",
        "rate": 1e-5,
        "epochs": 10,
        "batch": 4,
        "accumulate": 2,
        "folds": "6:2:2",
        "seed": 103,
    },
    grid={"rate": (1e-4, 1e-5, 1e-6), "pooling": ("mean", "max")},
    experiments=(
        ProtocolExperiment(
            "Binary",
            {"target": "depressed", **_SEGMENT_SPLIT_OPTIONS},
            {"accuracy": 0.9649, "rmse": 0.1875},
        ),
        ProtocolExperiment("Binary, official split", {"target": "depressed", "folds": "split"}),
        ProtocolExperiment(
            "Four grades",
            {"target": "severity", **_SEGMENT_SPLIT_OPTIONS},
            {"accuracy": 0.9481, "rmse": 0.3810},
        ),
        ProtocolExperiment("Four grades, official split", {"target": "severity", "folds": "split"}),
    ),
    caveats=(
        "The paper splits by clip, which puts nearly every test speaker in training.",
        "Its pooling, epochs and frozen convolutions are known second-hand.",
    ),
)

_BASELINE_ACCURACY_BY_HEAD = {
    "svm": 0.746,
    "lda": 0.755,
    "knn": 0.757,
    "forest": 0.749,
    "logistic": 0.756,
}

ZHOU_PROTOCOL = PublishedProtocol(
    paper="Zhou, a multi-task study on MODMA",
    model="xlsr-53-chinese",
    extract_options={"with_whole": True},
    finetune_options={
        "target": "depressed",
        "head": "mlp",
        "layers": -1,
        "pooling": "mean",
        "depth": "transformer",
        "rate": 1e-5,
        "epochs": 20,
        "batch": 4,
        "accumulate": 2,
        "folds": "8:1:1",
        "seed": 0,
    },
    grid={"rate": (1e-4, 1e-5, 1e-6), "epochs": (5, 10, 20, 50, 100)},
    experiments=(
        ProtocolExperiment(
            "1024-256-2 head", {}, {"accuracy": 0.895, "recall": 0.882, "f1": 0.902}
        ),
        *(
            ProtocolExperiment(
                f"Baseline: {head}", {"head": head}, {"accuracy": accuracy}, is_finetuned=False
            )
            for head, accuracy in _BASELINE_ACCURACY_BY_HEAD.items()
        ),
        ProtocolExperiment("Frozen, windows only", {"where": "cut != whole"}, is_finetuned=False),
        ProtocolExperiment(
            "Frozen, whole recordings only", {"where": "cut != window"}, is_finetuned=False
        ),
        ProtocolExperiment("Frozen, with ablation", {"ablate": "task,valence"}, is_finetuned=False),
    ),
    caveats=(
        "The frozen convolutions, batch size, seed and the baselines' input are our choices.",
        "The paper counts 12 groups of task and valence; the tasks that it describes make 11. "
        "The ablation refits the head on the frozen encoder.",
        "With 52 people, 8:1:1 tests about five. Five-fold cross-validation tests everyone.",
    ),
)

PROTOCOLS = {"daic-woz": HUANG_PROTOCOL, "modma": ZHOU_PROTOCOL}
