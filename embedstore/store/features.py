"""Read one feature set, in the order of the store's segments."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.embedding.arrays import (
    fill_timing_columns,
    format_frames_array_name,
    parse_statistics,
    resolve_layer_order,
)
from embedstore.errors import CoverageError, NotFoundError, UsageError
from embedstore.option_names import format_option
from embedstore.store.array_reader import PartMerged, SegmentArrayReader, read_pooled
from embedstore.store.coverage import ArrayLookup, CoverageIndex
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.missing_codes import SuspectedMissingCodes
from embedstore.store.segments import resolve_column_name

if TYPE_CHECKING:
    from embedstore.store.dataset import FeatureDataset

type LayerSelector = int | str | Iterable[int]
type RowSelector = Sequence[str] | Sequence[int] | np.ndarray | pd.Series | slice | None

_INTEGER_TYPES = (int, np.integer)


class _PartIndex(NamedTuple):
    """Replaced as a unit, so that a concurrent reader never mixes two versions."""

    coverage: CoverageIndex
    lookups: dict[str, ArrayLookup]  # of the store's segments, by array name


class Features:
    """One feature set of a store, as returned by `Store.features`.

    It keeps no file open, so it can be forked, pickled and shared between threads. Its first
    read of any stored data verifies a checksum, and raises StoreError if the data is corrupt.

    Attributes
    ----------
    name : str
        The feature set's name.
    layers : int
        Number of stored layers.
    dim : int
        Width of each layer's vectors.
    columns : list of str
        The name of each dimension, for named features such as `prosody`. Otherwise empty.
    spec : FeatureSetSpec
        The encoder and the settings that produced the features.
    """

    def __init__(
        self,
        store: Path,
        spec: FeatureSetSpec,
        segments: pd.DataFrame,
        suspected_codes: SuspectedMissingCodes,
        timings: pd.Series | None,
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.layers = spec.layers
        self.dim = spec.dim
        self.columns = spec.columns
        self._parts_directory = spec.get_parts_directory(store)
        self._segments = segments
        self._suspected_codes = suspected_codes
        self._timings = timings
        self._frames_array_names = {
            layer: format_frames_array_name(layer) for layer in range(spec.layers)
        }
        self._all_positions = np.arange(len(segments))
        self._part_index = self._read_part_index()
        self._array_readers: dict[str, SegmentArrayReader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_array_readers": {}}  # their memoryviews cannot be pickled

    def __repr__(self) -> str:
        return f"<Features {self.spec.qualified_name}: layers 0-{self.layers - 1}, {self.dim} wide>"

    @property
    def coverage(self) -> CoverageIndex:
        """The index of the feature set's parts."""
        return self._part_index.coverage

    def covered(self, array: str = "pooled") -> np.ndarray:
        """Return which segments have an array.

        Parameters
        ----------
        array : str
            `"pooled"`, `"conv"`, `"audio"`, or one layer's frames, such as `"frames/6"`.

        Returns
        -------
        numpy.ndarray
            A boolean mask over `store.segments`.
        """
        lookup = self._part_index.lookups.get(array)
        return lookup.complete_mask.copy() if lookup else np.zeros(len(self._segments), bool)

    @overload
    def pooled(
        self, layer: LayerSelector, statistic: str = ..., rows: RowSelector = ...
    ) -> np.ndarray: ...

    @overload
    def pooled(
        self,
        layer: LayerSelector,
        statistic: str = ...,
        rows: RowSelector = ...,
        *,
        return_speakers: Literal[True],
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def pooled(
        self,
        layer: LayerSelector,
        statistic: str = defaults.POOLING,
        rows: RowSelector = None,
        *,
        return_speakers: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Read one pooled vector for each segment and layer.

        Parameters
        ----------
        layer : int, str or list of int
            The layer, where a negative value counts from the last one. Or several, such as
            `[6, 8]`, `"0-3"` or `"all"`.
        statistic : str
            `"mean"`, `"std"` or `"max"`, or several to concatenate, such as `"mean+std"`.
        rows : array-like or slice, optional
            The segments to read, as a boolean mask, positions or ids. By default, all.
        return_speakers : bool
            Also return each segment's speaker id, as `groups` for scikit-learn's splitters.

        Returns
        -------
        numpy.ndarray or tuple
            float32 (segments, dim * statistics), in the order of `rows`. Unless `layer` is an int,
            (segments, layers, dim * statistics). With `return_speakers`, that and the speaker ids.

        Raises
        ------
        CoverageError
            If a selected segment has no vector.
        StoreError
            If a part is corrupt.
        UsageError
            If `layer`, `statistic` or `rows` is invalid, or a requested speaker is unknown.
        """
        positions = self.resolve_rows(rows)
        if return_speakers:
            speakers = self._segments["speaker"].iloc[positions]
            if unknown_count := int(speakers.isna().sum()):
                raise UsageError(
                    f"{unknown_count} segments have no speaker. "
                    "Pass rows=store.segments['speaker'].notna()."
                )
            return self._read_layers(layer, statistic, positions), speakers.to_numpy(object)
        return self._read_layers(layer, statistic, positions)

    def table(self, rows: RowSelector = None) -> pd.DataFrame:
        """Read named features, such as those of `prosody`, as a table.

        Parameters
        ----------
        rows : array-like or slice, optional
            The segments to read, as for `pooled`.

        Returns
        -------
        pandas.DataFrame
            One column for each feature, indexed by segment id. An undefined value is NaN.

        Raises
        ------
        UsageError
            If the feature set has no column names.
        """
        if not self.columns:
            raise UsageError(f"The features of {self.name} have no names. Read them with `pooled`.")
        ids = self._segments["id"].iloc[self.resolve_rows(rows)]
        return pd.DataFrame(self.pooled(0, "mean", rows), ids, self.columns)

    def speaker_means(
        self, layer: int, statistic: str = defaults.POOLING, rows: RowSelector = None
    ) -> pd.DataFrame:
        """Average each speaker's pooled vectors, weighting all segments equally.

        Parameters
        ----------
        layer : int
            The layer. A negative value counts from the last one.
        statistic : str
            The pooling statistic, as for `pooled`.
        rows : array-like or slice, optional
            The segments to include, as for `pooled`.

        Returns
        -------
        pandas.DataFrame
            One row for each speaker, indexed by speaker id.
        """
        positions = self.resolve_rows(rows)
        speakers = pd.Index(self._segments["speaker"].iloc[positions])
        vectors = self.pooled(layer, statistic, positions)
        return pd.DataFrame(vectors, columns=self.columns or None).groupby(speakers).mean()

    def frames(self, segment: str | int, layer: int) -> np.ndarray:
        """Read one segment's frames, one for every 20 ms.

        Parameters
        ----------
        segment : str or int
            The segment's id, or its position in `store.segments`.
        layer : int
            The layer. A negative value counts from the last one.

        Returns
        -------
        numpy.ndarray
            float16 (frames, dim).

        Raises
        ------
        CoverageError
            If the layer's frames were not stored for the segment.
        UsageError
            If the segment or the layer does not exist.
        """
        array_name = self._frames_array_names.get(layer)
        if array_name is None:
            array_name = format_frames_array_name(self.spec.resolve_layer(layer))
        return self.read_array(segment, array_name)

    def dataset(
        self,
        layer: LayerSelector,
        statistic: str | None = defaults.POOLING,
        *,
        target: str | None = None,
        rows: RowSelector = None,
    ) -> "FeatureDataset":
        """Create a torch Dataset of pooled vectors or of frames.

        Parameters
        ----------
        layer : int, str or list of int
            The layer, where a negative value counts from the last one. Or several, such as
            `[6, 8]`, `"0-3"` or `"all"`.
        statistic : str or None
            The pooling statistic, as for `pooled`. With None, items are frames, and a DataLoader
            needs `collate_fn=dataset.collate`.
        target : str, optional
            The label to return with each item. Text is encoded as an index into `dataset.classes`.
        rows : array-like or slice, optional
            The segments to include, as for `pooled`.

        Returns
        -------
        FeatureDataset
            Its items are dicts of `id`, `speaker`, float32 `features` and, if requested, `target`.
            Unless `layer` is an int, `features` has an axis of layers before its last one.

        Raises
        ------
        CoverageError
            If a selected segment does not have the requested array.
        UsageError
            If a selected segment's `target` is missing or looks like a missing-value code.
        """
        from embedstore.store.dataset import FeatureDataset  # imports torch

        positions = self.resolve_rows(rows)
        if statistic is None:
            for index in self._resolve_layers(layer):
                self._verify_array(format_frames_array_name(index), positions)
        if target is not None:
            column_name = resolve_column_name(self._segments, target)
            self._suspected_codes.validate_rows(column_name, positions)
        if statistic:
            vectors = self.pooled(layer, statistic, positions)
            return FeatureDataset(vectors, self._segments, positions, target)
        if isinstance(layer, _INTEGER_TYPES):
            read_frames = partial(self.frames, layer=layer)
        else:
            read_frames = partial(self._stack_frames, layers=self._resolve_layers(layer))
        return FeatureDataset(read_frames, self._segments, positions, target)

    def read_array(
        self, segment: str | int, name: str, chunk_index: int | None = None
    ) -> np.ndarray:
        """Read one segment's frames, convolutional features or stored audio.

        Parameters
        ----------
        segment : str or int
            The segment's id, or its position in `store.segments`.
        name : str
            `"conv"`, `"audio"`, or one layer's frames, such as `"frames/6"`.
        chunk_index : int, optional
            The index of one chunk of a segment that is longer than the encoder's context. By
            default, all chunks are concatenated.

        Returns
        -------
        numpy.ndarray
            float16 (frames, width), or for audio float32 (samples,).

        Raises
        ------
        CoverageError
            If the array was not stored for the segment.
        """
        position = self._resolve_position(segment)
        while True:
            reader = self._array_readers.get(name)
            if reader is None or not reader.complete_mask[position]:
                coverage, lookup = self._look_up_array(name, np.array([position]))
                reader = self._array_readers[name] = SegmentArrayReader(coverage, lookup, name)
            try:
                return reader.read_segment(position, chunk_index)
            except PartMerged:
                self._reload_part_index()

    def count_chunks(self, segment: str | int, name: str) -> int:
        """Return the number of chunks in which the array `name` of `segment` was encoded."""
        position = self._resolve_position(segment)
        _, lookup = self._look_up_array(name, np.array([position]))
        return int(lookup.chunk_counts[position])

    def require_array(self, array: str, rows: RowSelector = None) -> None:
        """Raise CoverageError, with advice, unless all of `rows` have `array`."""
        self._look_up_array(array, self.resolve_rows(rows))

    def resolve_rows(self, rows: RowSelector) -> np.ndarray:
        """Convert a mask, positions, ids or a slice to positions in `store.segments`."""
        if rows is None or isinstance(rows, slice):
            return self._all_positions[rows or slice(None)].copy()
        if isinstance(rows, pd.Series) and rows.dtype.kind == "b":
            if not rows.index.equals(self._segments.index):
                raise UsageError("A mask must have one value for each of store.segments, in order.")
            rows = rows.fillna(False).to_numpy(bool)
        selector = np.atleast_1d(np.asarray(rows))
        if selector.dtype.kind not in "biu":
            positions = self._ids.get_indexer(selector)
            if (positions < 0).any():
                unknown_id = str(selector[positions.argmin()])
                raise NotFoundError(f"The store has no segment {unknown_id!r}.")
            return positions
        segment_count = len(self._all_positions)
        if _is_ambiguous_mask(selector, isinstance(rows, pd.Series), segment_count):
            raise UsageError(
                "`rows` contains only 0 and 1, which could be a mask or the first two segments. "
                "For a mask, pass rows == 1. For positions, pass those segments' ids."
            )
        try:
            return self._all_positions[selector]
        except IndexError as error:
            raise UsageError(f"The store has {segment_count} segments: {error}.") from error

    @cached_property
    def _ids(self) -> pd.Index:
        return pd.Index(self._segments["id"].to_numpy(object), dtype=object)

    def _resolve_position(self, segment: str | int) -> int:
        if isinstance(segment, str):
            with suppress(KeyError):
                return self._ids.get_loc(segment)
        elif isinstance(segment, _INTEGER_TYPES) and 0 <= segment < len(self._all_positions):
            return int(segment)
        raise NotFoundError(f"The store has no segment {segment!r}.")

    def _verify_array(self, name: str, positions: np.ndarray) -> None:
        """Verify before a DataLoader forks, so that its workers do not each repeat the work."""
        coverage, lookup = self._look_up_array(name, positions)
        if len(positions):
            with suppress(PartMerged):  # the reads then verify the merged part
                SegmentArrayReader(coverage, lookup, name).verify_segments(positions)

    def _read_part_index(self) -> _PartIndex:
        coverage = CoverageIndex(self._parts_directory)
        lookups = coverage.find_entries(self._segments["key"], coverage.array_names)
        return _PartIndex(coverage, lookups)

    def _reload_part_index(self) -> None:
        self._part_index = self._read_part_index()
        self._array_readers = {}

    def _resolve_layers(self, layer: LayerSelector) -> list[int]:
        if isinstance(layer, str | Iterable):
            return resolve_layer_order(layer, self.layers, self.name)
        return [self.spec.resolve_layer(layer)]

    def _stack_frames(self, position: int, layers: Sequence[int]) -> np.ndarray:
        """Return (frames, layers, dim). Time comes first, which is the axis that is padded."""
        return np.stack([self.frames(position, layer) for layer in layers], axis=1)

    def _read_layers(
        self, layer: LayerSelector, statistic: str, positions: np.ndarray
    ) -> np.ndarray:
        layers = self._resolve_layers(layer)
        statistics = parse_statistics(statistic)
        if not self.spec.has_frames and statistic != "mean":
            raise UsageError(
                f"{self.name} has one value for each feature, which is read as the mean, "
                f"not as {statistic!r}."
            )
        if isinstance(layer, _INTEGER_TYPES):
            return self._read_layer(positions, layers[0], statistics)
        vectors = np.empty((len(positions), len(layers), self.dim * len(statistics)), np.float32)
        for index, layer_index in enumerate(layers):
            vectors[:, index] = self._read_layer(positions, layer_index, statistics)
        return vectors

    def _read_layer(
        self, positions: np.ndarray, layer: int, statistics: Sequence[str]
    ) -> np.ndarray:
        if not len(positions):
            return np.empty((0, self.dim * len(statistics)), np.float32)
        vectors = self._read_statistics(positions, layer, statistics)
        if self._timings is None:
            return vectors
        return fill_timing_columns(vectors, self._timings.iloc[positions].tolist())

    def _read_statistics(
        self, positions: np.ndarray, layer: int, statistics: Sequence[str]
    ) -> np.ndarray:
        while True:
            coverage, lookup = self._look_up_array("pooled", positions)
            try:
                blocks = [
                    read_pooled(coverage, lookup, positions, layer, statistic, self.dim)
                    for statistic in statistics
                ]
            except PartMerged:
                self._reload_part_index()
            else:
                return np.hstack(blocks) if len(blocks) > 1 else blocks[0]

    def _look_up_array(
        self, array_name: str, positions: np.ndarray
    ) -> tuple[CoverageIndex, ArrayLookup]:
        """Raises CoverageError unless all segments at `positions` have the array."""
        if array_name == "pooled":
            self.spec.validate_version()
        coverage, lookups = self._part_index
        lookup = lookups.get(array_name)
        if lookup is None:
            lookup = coverage.find_entries(self._segments["key"], [array_name])[array_name]
        complete_mask = lookup.complete_mask[positions]
        if complete_mask.all():
            return coverage, lookup
        missing_positions = positions[~complete_mask]
        example = self._segments.iloc[missing_positions[0]]
        part_errors = "".join(f"{error} " for error in coverage.errors[:3])
        raise CoverageError(
            f"{len(missing_positions)} of {len(positions)} segments have no {array_name} array in "
            f"{self.name}, such as {example['id']!r}. {part_errors}"
            f"To fill the gap, {_format_coverage_hint(self.spec, array_name, example)}. "
            f"To read the others, select rows with features.covered({array_name!r})."
        )


def _format_coverage_hint(spec: FeatureSetSpec, array_name: str, segment: pd.Series) -> str:
    """Describe how to add the array for `segment`."""
    if spec.is_text and not segment["key"]:
        return "give them a transcript and repeat their extract command, since they have no words"
    if spec.is_imported:
        return (
            f"import a table that has rows for them, or exclude them with {format_option('where')}"
        )
    if ":" in segment["path"] and not os.path.isabs(segment["path"]):  # an upload or a stream
        exclusion = format_option("where", f"source != {segment['source']}")
        return f"add that audio again, or pass {exclusion}"
    options = format_option("model", spec.origin)
    if array_name.startswith("frames/"):
        layer = array_name.removeprefix("frames/")
        options += f" {format_option('frames', int(layer) if layer.isdecimal() else layer)}"
    return f"repeat the extract command of the source {segment['source']!r} with {options}"


def _is_ambiguous_mask(selector: np.ndarray, is_series: bool, segment_count: int) -> bool:
    """Return whether `selector` has integers that could be meant as a 0/1 mask."""
    if selector.dtype.kind == "b":
        return False
    if is_series:
        has_mask_length = len(selector) == segment_count or len(selector) > 2
    else:
        has_mask_length = len(selector) == segment_count and segment_count > 2
    return has_mask_length and bool(((selector == 0) | (selector == 1)).all())
