"""Estimate how long a fit takes from its size.

A forest takes about 40 times as long as a ridge, so a count of fits cannot predict the remaining
time. The estimates are CPU seconds on one AVX2 core, and never depend on the clock.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models.base import MAX_REFERENCE_ROWS
from embedstore.heads.models.forest import MAX_SAMPLES_PER_TREE
from embedstore.heads.models.inputs import ATTENTION_FRAME_COUNT, HeadInput
from embedstore.heads.models.registry import NEURAL_HEADS

_SECONDS_PER_FLOP = 2e-11  # of a float32 matrix multiplication
_SECONDS_PER_VALUE = 4e-9  # to copy and standardize an input


class FeatureSetSize(NamedTuple):
    dim: int
    copy_count: int  # of augmented copies of each training row


@dataclass(frozen=True)
class FitCostModel:
    sizes: Mapping[str, FeatureSetSize]  # by feature-set id

    def estimate_seconds(self, head_input: HeadInput, head: str, fits: Iterable[FitRows]) -> float:
        """Estimate the total time of `fits`, each with all settings of `head`."""
        return sum(self._estimate_fit(head_input, head, len(fit.train_rows)) for fit in fits)

    def _estimate_fit(self, head_input: HeadInput, head: str, row_count: int) -> float:
        dim, copy_count = self.sizes[head_input.model]
        if head_input.form == "frames":
            return _estimate_neural_seconds(head, row_count, dim * ATTENTION_FRAME_COUNT)
        width = dim * len(head_input.pooling.split("+"))
        if head_input.form != "averaged":
            width *= len(head_input.layers)
        if head in NEURAL_HEADS:  # the number of steps does not depend on the copies
            return _estimate_neural_seconds(head, row_count, width)
        return _estimate_classical_seconds(head, row_count * (1 + copy_count), width)


def _estimate_neural_seconds(head: str, row_count: int, width: int) -> float:
    sample_count = 10 * max(row_count, 640)
    step_count = min(sample_count / 16, 800)
    if head == "mlp":
        return step_count * (4e-4 + width * 5e-7) + sample_count * width * 3e-8
    return step_count * 1e-4 + sample_count * width * 3e-9


def _estimate_classical_seconds(head: str, row_count: int, width: int) -> float:
    input_seconds = 4e-3 + row_count * width * _SECONDS_PER_VALUE
    rank = min(row_count, width)
    gram_seconds = row_count * width * rank * _SECONDS_PER_FLOP
    pair_count = row_count * min(row_count, MAX_REFERENCE_ROWS)
    match head:
        case "ridge" | "lda":  # these usually share the input and the Gram matrix
            return 1e-3 + (input_seconds + gram_seconds) / 2 + rank**3 * 2 * _SECONDS_PER_FLOP
        case "knn":
            return input_seconds + pair_count * (width + 100) * _SECONDS_PER_FLOP * 0.6
        case "svm":
            return 5e-3 + input_seconds + pair_count * (width + 3500) * _SECONDS_PER_FLOP
        case "forest":
            sample_count = min(row_count, MAX_SAMPLES_PER_TREE)
            comparison_count = sample_count * math.log2(1 + sample_count) ** 2 * width**0.5
            return 0.2 + input_seconds + comparison_count * 6e-7
        case _:  # logistic regression, which also stands in for an unknown estimator
            return 5e-3 + input_seconds + gram_seconds + row_count * rank * 2e-8
