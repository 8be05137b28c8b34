"""The recording conditions of segments, stored as an auxiliary feature set."""

from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.audio import spans
from embedstore.audio.conditions import CONDITION_COLUMNS, measure_conditions
from embedstore.audio.reverberation import REVERBERATION_COLUMNS
from embedstore.audio.segment_loading import DecodedSegments
from embedstore.errors import AudioError
from embedstore.store.coverage import CoverageIndex
from embedstore.store.feature_sets import FeatureSetSpec, FeatureSetWriter, make_vector_chunk
from embedstore.store.reader import Store


def _make_spec(version: int, columns: list[str]) -> FeatureSetSpec:
    return FeatureSetSpec(
        identity={"conditions": version, "precision": "float32"},
        name="recording conditions",
        origin="recording conditions",
        revision=None,
        layers=1,
        dim=len(columns),
        extra={"columns": columns},
    )


# Add a version when a measurement changes. `extract` then measures the stored segments again.
CONDITIONS_SPEC = _make_spec(2, CONDITION_COLUMNS)
_VERSION_1_SPEC = _make_spec(
    1, [name for name in CONDITION_COLUMNS if name not in REVERBERATION_COLUMNS]
)
_MAX_PART_ROWS = 100_000


def find_unmeasured_segments(store: Path, keys: pd.Series) -> np.ndarray:
    """Return a mask of the `keys` that have no stored conditions."""
    coverage = CoverageIndex(CONDITIONS_SPEC.get_parts_directory(store), keys)
    return ~coverage.find_entries(keys, ["pooled"])["pooled"].complete_mask


def measure_segment_conditions(segments: DecodedSegments) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each segment's key and conditions, skipping segments whose audio is unusable."""
    for location, waveform in segments:
        if isinstance(waveform, AudioError):
            continue
        try:
            sample_spans = waveform.clamp_spans(spans.parse_spans(location.spans))
            measurements = measure_conditions(waveform, sample_spans)
        except AudioError:
            continue
        yield location.key, measurements


def write_conditions(store: Path, conditions: Mapping[str, np.ndarray], format: str) -> None:
    """Store `conditions`, which maps segment keys to the values of `CONDITION_COLUMNS`."""
    if not conditions:
        return
    writer = FeatureSetWriter(store, CONDITIONS_SPEC, format)
    for batch in batched(conditions.items(), _MAX_PART_ROWS):
        for key, measurements in batch:
            writer.add_chunk(make_vector_chunk(key, measurements))
        writer.flush()
    writer.merge_small_parts()


def read_conditions(store: Store, positions: np.ndarray) -> pd.DataFrame:
    """Return a row for each of `positions`, which is all NaN for an unmeasured segment.

    A segment that only an earlier release measured has NaN in the columns that were added since.
    """
    values = np.full((len(positions), len(CONDITION_COLUMNS)), np.nan)
    pending_rows = np.arange(len(positions))
    for spec in (CONDITIONS_SPEC, _VERSION_1_SPEC):
        if not len(pending_rows):
            break
        features = store.get_features_by_spec(spec)
        is_measured = features.covered()[positions[pending_rows]]
        rows = pending_rows[is_measured]
        columns = [CONDITION_COLUMNS.index(name) for name in spec.columns]
        values[np.ix_(rows, columns)] = features.pooled(0, "mean", positions[rows])
        pending_rows = pending_rows[~is_measured]
    return pd.DataFrame(values, columns=CONDITION_COLUMNS)
