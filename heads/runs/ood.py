"""Detect out-of-distribution (OOD) audio, from the means and spreads of the training audio.

Segments are compared in several feature groups: each group of recording conditions, and the
embeddings of each of a model's members. The group's name up to any `/` is its kind.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.audio.conditions import (
    CONDITION_COLUMNS,
    CONDITION_GROUPS,
    DURATION_COLUMN,
    FILE_FORMAT_GROUP,
)
from embedstore.heads.models.base import ModelArrays
from embedstore.heads.models.inputs import HeadInput, load_head_input
from embedstore.segmentation.preparation import SegmentEmbeddings

EMBEDDING_KIND = "vectors"
RANGE_PREFIX = "range/"  # of the arrays in model.npz
MAX_REFERENCE_ROWS = 4000  # enough to estimate the training distribution

_LIMIT_MARGIN = 1.5  # times the 99th percentile of the training segments' distances
# If a condition did not vary in training, a difference must still be a few times its minimum spread
# to count. The keys are the first words of the condition columns.
_MIN_SPREADS = {
    "background": 3,
    "hum": 3,
    "highest": 0.1,
    "fall": 3,
    "holes": 0.4,
    "lossy": 0.1,
    "gated": 1,
    "clipping": 0.3,
    "decay": 0.04,
    "asymmetry": 0.15,
}
_MIN_CONDITION_LIMIT = 3.0
# The duration in seconds below which audio counts as a clip from a longer recording.
_SHORT_DURATION_ARRAY = f"{RANGE_PREFIX}short"
_DURATION_INDEX = CONDITION_COLUMNS.index(DURATION_COLUMN)
_MAX_CLIP_FRACTION = 0.9  # of its recording; a shorter training segment is a clip
# The other conditions need a recording's pauses, or vary with the sounds that a clip contains.
_CLIP_CONDITIONS = ("highest", "clipping")
# A lossless copy of the same speech changes the first two, and noise alone changes the third.
_IGNORED_CONDITIONS = ("lossy", "gated", "decay seconds")
# Above a recording's bandwidth there is only numerical noise, until a 16-bit copy adds its own.
_MAX_EMPTY_BAND_HOLES_DB = 1
_MIN_CUTOFF_FALL_DB = 25


class _FeatureGroup(NamedTuple):
    name: str
    values: np.ndarray  # (segments, features)
    min_spread: np.ndarray


def fit_ood_ranges(
    head_inputs: Sequence[HeadInput],
    embeddings: Sequence[SegmentEmbeddings],
    conditions: np.ndarray | None,
    segment_seconds: np.ndarray,
) -> ModelArrays:
    """Return each feature group's mean and scale, as an array of shape (2, features).

    `head_inputs` and `embeddings` have one entry for each member. `conditions` has the shape
    (segments, condition columns), and `segment_seconds` has their durations.
    """
    ranges = {}
    for name, values, min_spread in _iter_feature_groups(head_inputs, embeddings, conditions):
        with warnings.catch_warnings(action="ignore"):  # a condition may be NaN in every row
            mean = np.nanmean(values, 0)
            spread = np.maximum(np.nanstd(values, 0), min_spread)
        spread[~(spread > 1e-6 * (1 + abs(mean)))] = np.nan  # constant features are ignored
        limit = _LIMIT_MARGIN * np.quantile(_compute_distances(values, mean, spread), 0.99)
        min_limit = _LIMIT_MARGIN if name.startswith(EMBEDDING_KIND) else _MIN_CONDITION_LIMIT
        scale = spread * max(limit, min_limit)
        ranges[RANGE_PREFIX + name] = np.stack([mean, scale]).astype(np.float32)
    if conditions is not None:
        recording_seconds = conditions[:, _DURATION_INDEX]
        clip_seconds = segment_seconds[segment_seconds < _MAX_CLIP_FRACTION * recording_seconds]
        ranges[_SHORT_DURATION_ARRAY] = np.maximum(
            np.nanquantile(recording_seconds, [0.05]) / 2,
            np.ceil(clip_seconds.max(initial=0) * 10) / 10,
        )
    return ranges


def compute_ood_scores(
    ranges: Mapping[str, np.ndarray],
    head_inputs: Sequence[HeadInput],
    embeddings: Sequence[SegmentEmbeddings],
    conditions: np.ndarray | None,
) -> pd.DataFrame:
    """Return a row for each segment and a column for each kind. A score above 1 is OOD."""
    _, rows = embeddings[0]
    scores = pd.DataFrame(index=range(len(rows)))
    if not ranges:  # the model has an earlier format version
        return scores
    if conditions is not None:
        conditions = _mask_incomparable_conditions(ranges, conditions)
    for name, values, _ in _iter_feature_groups(head_inputs, embeddings, conditions):
        if RANGE_PREFIX + name in ranges:
            mean, scale = ranges[RANGE_PREFIX + name]
            kind = name.partition("/")[0]
            scores[kind] = np.maximum(scores.get(kind, 0), _compute_distances(values, mean, scale))
    return scores


def find_ood_kinds(scores: pd.DataFrame) -> list[str]:
    """Return the kinds in which most of the segments of `scores` are OOD."""
    return [str(kind) for kind, column in scores.items() if np.median(column) > 1]


def format_ood_warning(kinds: Sequence[str]) -> str:
    """Return the end of a sentence that starts with "The audio is"."""
    labels = ["its embeddings" if kind == EMBEDDING_KIND else kind for kind in kinds]
    return (
        f"far outside the model's training audio in {' and '.join(labels)}, so the prediction may "
        "be meaningless"
    )


def _mask_incomparable_conditions(
    ranges: Mapping[str, np.ndarray], conditions: np.ndarray
) -> np.ndarray:
    """Return `conditions` with NaN where a copy or an excerpt of training audio would differ."""
    masked = conditions.copy()
    is_clip = conditions[:, _DURATION_INDEX] <= ranges.get(_SHORT_DURATION_ARRAY, 0)
    for kind, columns in CONDITION_GROUPS.items():
        if RANGE_PREFIX + kind not in ranges:
            continue
        training_means, _ = ranges[RANGE_PREFIX + kind]
        for column, training_mean in zip(columns, training_means, strict=True):
            values = masked[:, CONDITION_COLUMNS.index(column)]  # a view
            is_empty_band = column.startswith("holes") and training_mean < _MAX_EMPTY_BAND_HOLES_DB
            if column in _IGNORED_CONDITIONS or is_empty_band:
                values[:] = np.nan
            elif column not in _CLIP_CONDITIONS:
                values[is_clip] = np.nan
            if column == "fall" and training_mean > _MIN_CUTOFF_FALL_DB:
                values[values > _MIN_CUTOFF_FALL_DB] = np.nan
    return masked


def _iter_feature_groups(
    head_inputs: Sequence[HeadInput],
    embeddings: Sequence[SegmentEmbeddings],
    conditions: np.ndarray | None,
) -> Iterator[_FeatureGroup]:
    if conditions is not None:
        for kind, columns in CONDITION_GROUPS.items():
            if kind == FILE_FORMAT_GROUP:  # a lossless format does not change the signal
                continue
            indices = [CONDITION_COLUMNS.index(column) for column in columns]
            min_spread = np.array([_MIN_SPREADS[column.split()[0]] for column in columns])
            yield _FeatureGroup(kind, conditions[:, indices], min_spread)
    for index, (head_input, (reader, rows)) in enumerate(zip(head_inputs, embeddings, strict=True)):
        layers = head_input.layers[:: 1 + len(head_input.layers) // 4]  # at most four
        layer_means = replace(head_input, layers=layers, pooling="mean", form="joined")
        values = load_head_input(layer_means, reader, rows)
        yield _FeatureGroup(f"{EMBEDDING_KIND}/{index}", values, np.zeros(1))


def _compute_distances(values: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return each row's root-mean-square standardised deviation, ignoring NaN features."""
    squares = np.square((values - mean) / scale)
    return np.sqrt(np.nansum(squares, 1) / np.maximum(np.isfinite(squares).sum(1), 1))
