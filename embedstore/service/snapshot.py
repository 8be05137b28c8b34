"""A snapshot of the store with cached views, which is replaced when the store changes on disk."""

import threading
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd

from embedstore.search.neighbours import Neighbours
from embedstore.search.score_distribution import estimate_score_distribution
from embedstore.service.results import JsonObject
from embedstore.store.filters import compute_filter_mask
from embedstore.store.reader import Store
from embedstore.store.segments import list_channels, to_json_records
from embedstore.store.summary import summarize_store


class StoreSnapshot:
    """One version of a store, which requests share. `features` is the served feature set.

    Searches without a layer use the feature set `voiceprint_set_id`.
    """

    def __init__(self, store: Store, feature_set_id: str, voiceprint_set_id: str) -> None:
        self.store = store
        self.features = store.features(feature_set_id)
        self._voiceprint_features = store.features(voiceprint_set_id)
        # Without `path`, because the error of an invalid filter quotes a column's values.
        self.segments = store.segments.drop(columns="path")
        self._neighbours_by_layer: dict[int | None, Neighbours] = {}
        self._neighbours_lock = threading.Lock()
        self._score_distribution: JsonObject | None = None
        self._score_distribution_lock = threading.Lock()

    @cached_property
    def summary(self) -> JsonObject:
        """The store's summary, without paths on the server."""
        summary = summarize_store(self.store)
        return {
            **summary,
            "sources": [_drop_keys(source, "location") for source in summary["sources"]],
            "feature_sets": [
                _drop_keys(feature_set, "origin", "faults")
                for feature_set in summary["feature_sets"]
            ],
            "store": self.store.path.name,
            "serving": self.features.spec.qualified_name,
        }

    @cached_property
    def channels(self) -> list[int]:
        return list_channels(self.segments)

    @cached_property
    def _first_row_by_key(self) -> pd.Series:
        keys = self.segments["key"].drop_duplicates()
        return pd.Series(keys.index, pd.Index(keys.to_numpy(object), dtype=object))

    @cached_property
    def _recording_indices(self) -> np.ndarray:
        return self.store.segments["path"].factorize()[0]

    def match_filter(self, where: str | None) -> np.ndarray:
        """Return a mask of the segments that match the filter expression `where`."""
        return compute_filter_mask(self.segments, where, self.store.suspected_codes)

    def get_duration(self, segment_id: str) -> float:
        """Return a segment's duration in seconds. Raises NotFoundError for an unknown id."""
        (row,) = self.features.resolve_rows([segment_id])
        return self.segments["duration"].iloc[row]

    def get_segment_records(self, rows: np.ndarray) -> list[JsonObject]:
        """Return the segments at `rows`, each with its recording's index instead of its path."""
        records = to_json_records(self.segments, rows)
        recording_indices = self._recording_indices[rows].tolist()
        return [
            {**record, "recording": index}
            for record, index in zip(records, recording_indices, strict=True)
        ]

    def find_stored_rows(
        self, feature_set_id: str, keys: list[str], array_names: Iterable[str]
    ) -> np.ndarray | None:
        """Return the row of each of `keys`, or None unless the set has every array for them all."""
        indices = self._first_row_by_key.index.get_indexer(pd.Index(keys, dtype=object))
        if (indices < 0).any() or all(spec.id != feature_set_id for spec in self.store.specs):
            return None
        rows = self._first_row_by_key.to_numpy()[indices]
        features = self.store.features(feature_set_id)
        return rows if all(features.covered(name)[rows].all() for name in array_names) else None

    def get_neighbours(self, layer: int | None) -> Neighbours:
        """Return the cached search index over `layer`, or over the voiceprints for None."""
        if layer is not None:
            layer = self.features.spec.resolve_layer(layer)
        with self._neighbours_lock:
            if layer not in self._neighbours_by_layer:
                features = self._voiceprint_features if layer is None else self.features
                neighbours = Neighbours(self.store, features, layer, paths=False)
                self._neighbours_by_layer[layer] = neighbours
            return self._neighbours_by_layer[layer]

    def get_score_distribution(self) -> JsonObject:
        """Return the cached score percentiles of same-speaker and different-speaker pairs."""
        with self._score_distribution_lock:
            if self._score_distribution is None:
                self._score_distribution = estimate_score_distribution(
                    self._voiceprint_features, self.segments, self.store.get_audio_extents()
                )
            return self._score_distribution


class SnapshotProvider:
    def __init__(self, store: Store, feature_set_id: str, voiceprint_set_id: str) -> None:
        self._set_ids = (feature_set_id, voiceprint_set_id)
        self._snapshot = StoreSnapshot(store, *self._set_ids)
        self._lock = threading.Lock()

    def get_snapshot(self) -> StoreSnapshot:
        """Return a snapshot that contains everything that was on disk at the time of the call."""
        if self._snapshot.store.is_outdated():
            with self._lock:
                store = self._snapshot.store.get_latest_snapshot()
                if store is not self._snapshot.store:
                    self._snapshot = StoreSnapshot(store, *self._set_ids)
        return self._snapshot


def _drop_keys(record: JsonObject, *keys: str) -> JsonObject:
    return {key: value for key, value in record.items() if key not in keys}
