"""What `extract` reports about named features: outdated values, missing values and vowels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command, format_option
from embedstore.store.coverage import CoverageIndex
from embedstore.store.feature_sets import FeatureSetSpec, read_specs
from embedstore.store.reader import Store
from embedstore.text import is_in


def list_unreplaced_origins(specs: Sequence[FeatureSetSpec]) -> list[str]:
    """Return the models of which `specs` has only outdated feature sets."""
    current_origins = {spec.origin for spec in specs if not spec.is_outdated}
    return sorted({spec.origin for spec in specs} - current_origins)


def report_remeasurement(
    store: Path, keys: pd.Series, targets: Sequence[FeatureSetTarget], notes: MessageLog
) -> None:
    """Warn if `targets` are about to measure `keys` that only an outdated feature set has."""

    def find_stored_keys(spec: FeatureSetSpec) -> np.ndarray:
        index = CoverageIndex(spec.get_parts_directory(store), keys)
        return index.find_entries(keys, ["pooled"])["pooled"].complete_mask

    targets_by_origin = {target.checkpoint.origin: target for target in targets}
    for spec in read_specs(store):
        if not (spec.is_outdated and (target := targets_by_origin.get(spec.origin))):
            continue
        if count := int((find_stored_keys(spec) & ~find_stored_keys(target.resolved_spec)).sum()):
            notes.warn(
                f"Measuring {spec.name} again for {format_count(count, 'segment')}, because an "
                "earlier release stored values that can be wrong. Repeat the runs that used them. "
                f"{format_command('remove', model=spec.qualified_name)} deletes the old values."
            )


def report_missing_values(
    store: Path, keys: pd.Series, targets: Sequence[FeatureSetTarget], notes: MessageLog
) -> None:
    """Report how many of the segments `keys` lack each named feature of `targets`."""
    specs = [target.resolved_spec for target in targets if target.architecture.COLUMNS]
    if not specs or keys.empty:
        return
    snapshot = Store(store)
    is_selected = is_in(snapshot.segments["key"], keys).to_numpy()
    for spec in specs:
        features = snapshot.get_features_by_spec(spec)
        values = features.pooled(0, rows=np.flatnonzero(is_selected & features.covered()))
        is_missing = pd.DataFrame(np.isnan(values), columns=spec.columns)
        counts = {str(column): int(count) for column, count in is_missing.sum().items() if count}
        if counts:
            notes.info(_format_missing_counts(spec.name, counts, len(values)))
        if "speaking_rate" in is_missing:
            _warn_sustained_vowels(is_missing, notes)


def _format_missing_counts(name: str, counts: dict[str, int], segment_count: int) -> str:
    descriptions = []
    for count in sorted(set(counts.values()), reverse=True):
        columns = [column for column in counts if counts[column] == count]
        descriptions.append(f"{format_values(columns)} in {count:,}")
    return (
        f"Of {format_count(segment_count, 'segment')}, these {name} features cannot be measured "
        f"and are missing: {'; '.join(descriptions)}."
    )


def _warn_sustained_vowels(is_missing: pd.DataFrame, notes: MessageLog) -> None:
    """`prosody` gives a pitch without a speaking rate only for a sustained vowel."""
    if count := int((is_missing["speaking_rate"] & ~is_missing["pitch_hz"]).sum()):
        notes.warn(
            f"The audio is a sustained vowel in {count:,} of "
            f"{format_count(len(is_missing), 'segment')}, so prosody gives no speaking rate there. "
            f"{format_option('model', 'phonation')} has the measures for vowels."
        )
