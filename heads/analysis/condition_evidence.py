"""Decide which causes the differences in recording conditions support.

That a group of measures predicts the target does not make it the cause: a room or a noise also
shifts the measures of compression slightly. A cause is named only if its own signature appears.
"""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from embedstore.audio.conditions import (
    BACKGROUND_COLUMNS,
    BACKGROUND_GROUP,
    CONDITION_GROUPS,
    FILE_FORMAT_GROUP,
    REVERBERATION_GROUP,
)
from embedstore.heads.evaluation.dataset import LabeledDataset

_MAX_COMPARED_CLASSES = 20
_HOLE_COLUMNS = [name for name in CONDITION_GROUPS["compression"] if name.startswith("holes")]
# Each takes the mean conditions of one class minus those of another. The limits lie between the
# cause's own effect and the side effects of the other causes, in `benchmarks/validity.py`.
_SIGNATURES: dict[str, Callable[[pd.Series], bool]] = {
    # A filter or a hum changes only a few bands.
    BACKGROUND_GROUP: lambda shift: shift[BACKGROUND_COLUMNS].median() >= 2.5,
    "hum": lambda shift: shift[CONDITION_GROUPS["hum"]].max() >= 5,
    "bandwidth": lambda shift: shift["highest"] >= 0.2 or shift["fall"] >= 8,
    # A perceptual codec deepens the spectral holes in every band.
    "compression": lambda shift: shift["lossy"] >= 0.25 or shift[_HOLE_COLUMNS].min() >= 0.8,
    "clipping": lambda shift: shift["clipping"] >= 0.3,
    # Noise also slows the decays, but it lowers their asymmetry.
    REVERBERATION_GROUP: lambda shift: (
        shift["decay seconds"] >= 0.03 and shift["asymmetry"] >= 0.15
    ),
    FILE_FORMAT_GROUP: lambda _: True,  # it is read from the file
}
# A room's tails fill short pauses, and a room or a high-pass filter changes the prominence of hum.
_SIDE_EFFECTS = {REVERBERATION_GROUP: (BACKGROUND_GROUP, "hum"), "bandwidth": ("hum",)}


def select_supported_causes(
    group_names: Sequence[str], conditions: pd.DataFrame, dataset: LabeledDataset
) -> list[str]:
    """Return those of `group_names` whose signature separates two classes of `dataset`.

    `conditions` has a row for each row of `dataset`. A numeric target is split at its mean.
    """
    labels = dataset.y if dataset.target.classes else dataset.y > np.mean(dataset.y)
    class_means = [row for _, row in conditions.groupby(labels).mean().iterrows()]
    if len(class_means) > _MAX_COMPARED_CLASSES:  # the number of pairs is quadratic
        class_means = class_means[:: 1 + len(class_means) // _MAX_COMPARED_CLASSES]
    shifts = [first - second for first, second in permutations(class_means, 2)]
    return [name for name in group_names if any(map(_SIGNATURES[name], shifts))]


def drop_side_effects(causes: Sequence[str]) -> list[str]:
    """Return `causes` without those whose signature another of them can produce."""
    side_effects = {name for cause in causes for name in _SIDE_EFFECTS.get(cause, ())}
    return [cause for cause in causes if cause not in side_effects]
