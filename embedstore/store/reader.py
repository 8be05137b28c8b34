"""Open a store for reading."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.encoders.registry import resolve_hub_name
from embedstore.encoders.sentence_encoder import TEXT_MODEL_NAME
from embedstore.errors import NotFoundError, StoreError, UsageError, translate_os_errors
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike
from embedstore.store import layout, overlap, storage
from embedstore.store.catalog import Catalog, SourceRecords
from embedstore.store.feature_sets import FeatureSetSpec, read_specs
from embedstore.store.features import Features
from embedstore.store.missing_codes import (
    MISSING_CODES_DIRECTORY,
    MissingCodeDeclaration,
    MissingCodes,
    MissingCodesArgument,
    SuspectedMissingCodes,
)
from embedstore.store.segments import to_segment_table

type ChangeToken = tuple[frozenset[str], ...]


@dataclass(frozen=True)
class _CatalogSnapshot:
    """Everything that a `Store` derives from one read of the catalog."""

    change_token: ChangeToken
    sources: SourceRecords
    delta_names: list[str]
    sequence_gaps: list[Path]
    rows: pd.DataFrame  # the catalog columns that `segments` omits
    segments: pd.DataFrame
    missing_codes: MissingCodes
    suspected_codes: SuspectedMissingCodes

    @cached_property
    def expanded_audio_extents(self) -> pd.DataFrame:
        extents = overlap.compute_audio_extents(self.rows, self.segments)
        return overlap.expand_single_speaker_extents(extents)


class Store:
    """A snapshot of a store, as returned by `open`. Later writes appear after `refresh`.

    It is path-like, so every function that takes a store's path accepts it.

    Parameters
    ----------
    path : str or path-like
        The store's directory.
    missing : str, float or list of them, optional
        Codes that denote a missing label, as for `open`.

    Attributes
    ----------
    path : pathlib.Path
        The absolute path of the store.
    specs : list of FeatureSetSpec
        The feature sets, by name.
    """

    @translate_os_errors
    def __init__(self, path: PathLike, missing: MissingCodesArgument = None) -> None:
        self.path = layout.resolve_existing_store(path)
        self._declaration: MissingCodeDeclaration = (
            path._declaration
            if isinstance(path, Store) and missing is None
            else MissingCodeDeclaration.from_argument(missing)
        )
        self._snapshot = _read_snapshot(self.path, self._declaration)
        self.specs = read_specs(self.path)
        self._features_by_id: dict[str, Features] = {}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self._snapshot.segments)} segments>"

    @property
    def segments(self) -> pd.DataFrame:
        """A table with one row for each segment, in the order of the features.

        Its columns are `id`, `path`, `speaker`, `start`, `end` and `duration` (in seconds), the
        labels, `channel`, `source` and `key`. It is a copy: sorting it does not reorder features.
        """
        return self._snapshot.segments.copy(deep=False)

    @property
    def text_keys(self) -> pd.Series:
        """The hash of each segment's words, or an empty string if it has none."""
        return self._snapshot.rows["text_key"]

    @property
    def sources(self) -> SourceRecords:
        """The record of each source, by source id."""
        return self._snapshot.sources

    @property
    def delta_names(self) -> list[str]:
        """The names of the catalog files that this snapshot was read from."""
        return self._snapshot.delta_names

    @property
    def missing_codes(self) -> MissingCodes:
        """The declared missing-value codes."""
        return self._snapshot.missing_codes

    @property
    def suspected_codes(self) -> SuspectedMissingCodes:
        """The undeclared label values that look like missing-value codes."""
        return self._snapshot.suspected_codes

    @property
    def expanded_audio_extents(self) -> pd.DataFrame:
        """As `get_audio_extents`, but a segment of a single-speaker file spans the whole file."""
        return self._snapshot.expanded_audio_extents

    def features(self, model: str | None = None) -> Features:
        """Return one of the store's feature sets.

        Parameters
        ----------
        model : str, optional
            The feature set's name, or the `name@id` that `info` shows. By default, that of the
            store's only pretrained encoder.

        Returns
        -------
        Features
            A reader whose rows are those of `segments`.

        Raises
        ------
        StoreError
            If the store has no feature set.
        UsageError
            If no feature set matches `model`, or several do.
        """
        return self.get_features_by_spec(self._resolve_spec(model))

    def audio(self, segment: str) -> np.ndarray:
        """Read the audio that was encoded for one segment.

        Parameters
        ----------
        segment : str
            The segment's id.

        Returns
        -------
        numpy.ndarray
            float32 (samples,), at 16 kHz.

        Raises
        ------
        SourceError
            If the store has no copy of the audio, and its file is missing or has changed.
        UsageError
            If the store has no such segment.
        """
        from embedstore.store import segment_audio  # imports the audio decoders

        segments = self._snapshot.segments
        keys = segments["key"][segments["id"] == str(segment)]
        if keys.empty:
            raise NotFoundError(f"The store has no segment {segment!r}.")
        return segment_audio.read_segment_samples(self, keys)

    def refresh(self) -> None:
        """Take a new snapshot. A `Features` that was returned earlier keeps its old rows."""
        self._snapshot = _read_snapshot(self.path, self._declaration)
        self.refresh_features()

    def refresh_features(self) -> None:
        """Pick up new feature sets and parts, but keep the snapshot's segments."""
        self.specs = read_specs(self.path)
        self._features_by_id = {}

    def is_outdated(self) -> bool:
        """Return whether a writer has published anything since this snapshot was taken."""
        return self._snapshot.change_token != compute_change_token(self.path)

    def get_latest_snapshot(self) -> "Store":
        """Return this store if it is up to date, and otherwise a refreshed copy."""
        if not self.is_outdated():
            return self
        latest = copy(self)
        latest.refresh()
        return latest

    def find_lost_deltas(self) -> list[Path]:
        """Return the missing catalog files, without which rows or labels could be wrong."""
        return storage.find_lost_files(self.path / "catalog") or self._snapshot.sequence_gaps

    def get_audio_extents(self) -> pd.DataFrame:
        """Return the recording, channel and spans of each segment, for `overlap` to compare."""
        return overlap.compute_audio_extents(self._snapshot.rows, self._snapshot.segments)

    def get_features_by_spec(self, spec: FeatureSetSpec) -> Features:
        """Return any feature set, including recording conditions and augmented copies."""
        if spec.id not in self._features_by_id:
            snapshot = self._snapshot
            timings = snapshot.rows["timing"] if spec.extra.get("timed") else None
            segments = snapshot.segments
            if spec.is_text:
                segments = segments.assign(key=self.text_keys)
            self._features_by_id[spec.id] = Features(
                self.path, spec, segments, snapshot.suspected_codes, timings
            )
        return self._features_by_id[spec.id]

    def _resolve_spec(self, model: str | None) -> FeatureSetSpec:
        if not self.specs:
            raise StoreError(f"{self.path} has no features yet. Run {format_command('extract')}.")
        matches = _match_specs(self.specs, model)
        matches = [spec for spec in matches if not spec.is_outdated] or matches
        if len(matches) == 1:
            return matches[0]
        names = [spec.name for spec in self.specs]
        choices = [
            spec.name if names.count(spec.name) == 1 else spec.qualified_name
            for spec in matches or self.specs
        ]
        problem = "has several feature sets" if matches else f"has no feature set {model!r}"
        raise UsageError(
            f"The store {problem}. Set {format_option('model')} to one of: {', '.join(choices)}."
        )


def open(path: PathLike, *, missing: MissingCodesArgument = None) -> Store:
    """Open a store for reading.

    Parameters
    ----------
    path : str or path-like
        The store's directory.
    missing : str, float or list of them, optional
        Codes that denote a missing label, for all labels (`-999`) or for one (`"phq9=99"`).
        `"none"` declares that suspected codes are real values.

    Returns
    -------
    Store
        A snapshot of the store's segments and feature sets.

    Raises
    ------
    StoreError
        If the store does not exist, is corrupt or has a newer format.
    UsageError
        If `missing` is malformed or names an unknown label.
    """
    return Store(path, missing)


def compute_change_token(store: Path) -> ChangeToken:
    """Return a value that changes whenever a writer publishes rows, a feature set or a part."""
    directories = [store / "catalog", store / MISSING_CODES_DIRECTORY]
    for feature_set_id in sorted(storage.list_names(store / "features")):
        directories.append(store / "features" / feature_set_id / "parts")
    return tuple(frozenset(storage.list_names(directory)) for directory in directories)


def _read_snapshot(store: Path, declaration: MissingCodeDeclaration) -> _CatalogSnapshot:
    change_token = compute_change_token(store)  # first, so that a concurrent write is noticed
    catalog = Catalog(store)
    rows = catalog.get_distinct_rows()
    missing_codes = MissingCodes(store, declaration, rows)
    segments = to_segment_table(missing_codes.mask_missing_values(rows), catalog.sources)
    return _CatalogSnapshot(
        change_token=change_token,
        sources=catalog.sources,
        delta_names=[path.name for path in catalog.delta_paths],
        sequence_gaps=catalog.sequence_gaps,
        rows=rows[["source", "name", "digest", "spans", "timing", "text_key"]],
        segments=segments,
        missing_codes=missing_codes,
        suspected_codes=SuspectedMissingCodes(segments, missing_codes),
    )


def _match_specs(specs: list[FeatureSetSpec], model: str | None) -> list[FeatureSetSpec]:
    """Return the specs that `model` names or, for None, the best candidates for the default."""
    if model is not None:
        matches = [
            spec
            for spec in specs
            if resolve_hub_name(model) == spec.origin
            or model in (spec.name, spec.qualified_name, spec.id)
        ]
        return matches or [spec for spec in specs if spec.is_text and model == TEXT_MODEL_NAME]
    specs = [spec for spec in specs if not spec.is_text] or specs
    specs = [spec for spec in specs if spec.is_used_by_default] or specs
    specs = [spec for spec in specs if spec.layers > 1] or specs  # prefer encoders to MFCCs
    return [spec for spec in specs if not spec.columns] or specs
