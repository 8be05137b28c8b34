"""Search one snapshot of a store, and describe the neighbours with its labels."""

from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.embedding.arrays import EmbeddingReader, normalize_l2
from embedstore.errors import UsageError
from embedstore.option_names import format_option
from embedstore.search.index import load_or_build_index
from embedstore.search.results import (
    ClosestSegment,
    LabelValues,
    NeighbourList,
    ProjectedSpeaker,
    SegmentNeighbour,
    SpeakerDescription,
    SpeakerNeighbour,
)
from embedstore.store.features import Features
from embedstore.store.filters import compute_filter_mask
from embedstore.store.reader import Store
from embedstore.store.segments import get_label_names, make_unknown_speaker_error, to_json_records
from embedstore.text import normalize_text

MAX_NEIGHBOUR_COUNT = 1000
_CLOSEST_SEGMENT_COUNT = 3
_MAX_PROJECTED_SPEAKERS = 5000


class Neighbours:
    """A searcher for many queries on one snapshot of a store. Scores are cosine similarities.

    Creating it loads the search index from the store's cache, or builds it there.

    Parameters
    ----------
    store : Store
        The opened store.
    features : Features
        The feature set to search, from `store.features()`.
    layer : int, optional
        Compare this layer's mean-pooled vectors instead of the default voiceprints.
    paths : bool
        Whether filters may refer to the `path` column.

    Raises
    ------
    UsageError
        If `layer` does not exist, or `features` does not come from an encoder.
    StoreError
        If the store is empty, or pooled vectors are missing.
    """

    def __init__(
        self, store: Store, features: Features, layer: int | None = None, *, paths: bool = True
    ) -> None:
        if layer is not None:
            layer = features.spec.resolve_layer(layer)
        self.segments = store.segments if paths else store.segments.drop(columns="path")
        self._features = features
        self._suspected_codes = store.suspected_codes
        self.index = load_or_build_index(store.path, features, self.segments, layer)
        self._label_names = get_label_names(self.segments)
        self._get_filter_mask = lru_cache(8)(self._compute_filter_mask)
        self._get_speaker_description = lru_cache(10_000)(self._describe_speaker)

    def of_speaker(
        self,
        speaker: str,
        *,
        k: int = defaults.NEIGHBOUR_COUNT,
        segments: bool = False,
        where: str | None = None,
    ) -> NeighbourList:
        """Find the neighbours of a stored speaker, who is excluded from the result.

        Parameters
        ----------
        speaker : str
            The speaker's id.
        k : int
            The number of neighbours to return, from 1 to 1,000.
        segments : bool
            Return segments instead of speakers.
        where : str, optional
            A filter on the candidate segments, such as `gender == f and age >= 30`. A speaker is a
            candidate if any of their segments matches it.

        Returns
        -------
        list of SpeakerNeighbour or list of SegmentNeighbour
            Up to `k` neighbours, nearest first.

        Raises
        ------
        UsageError
            If `speaker` is unknown, or `k` or `where` is invalid.
        """
        speaker = normalize_text(speaker)
        if speaker not in self.index.speaker_names:
            raise make_unknown_speaker_error(speaker, self.index.speaker_names)
        speaker_index = self.index.speaker_names.get_loc(speaker)
        query = self.index.speaker_centroids.vectors[speaker_index]
        excluded_rows = self.index.get_speaker_rows(speaker_index)
        return self._find_neighbours(query, excluded_rows, k, segments, where)

    def search_by_segment(
        self,
        segment: str,
        *,
        k: int = defaults.NEIGHBOUR_COUNT,
        segments: bool = False,
        where: str | None = None,
    ) -> NeighbourList:
        """Find the neighbours of a stored segment. It and its speaker are excluded from the result.

        Parameters
        ----------
        segment : str
            The segment's id.
        k : int
            The number of neighbours to return, from 1 to 1,000.
        segments : bool
            Return segments instead of speakers.
        where : str, optional
            A filter on the candidate segments, such as `gender == f and age >= 30`. A speaker is a
            candidate if any of their segments matches it.

        Returns
        -------
        list of SpeakerNeighbour or list of SegmentNeighbour
            Up to `k` neighbours, nearest first.

        Raises
        ------
        UsageError
            If `segment` is unknown, or `k` or `where` is invalid.
        """
        rows = self._features.resolve_rows([segment])
        speaker_index = self.index.speaker_indices[rows[0]]
        query = self.index.get_vectors(rows)[0]
        excluded_rows = rows if speaker_index < 0 else self.index.get_speaker_rows(speaker_index)
        return self._find_neighbours(query, excluded_rows, k, segments, where)

    def search_by_audio(
        self,
        reader: EmbeddingReader,
        rows: np.ndarray,
        *,
        k: int = defaults.NEIGHBOUR_COUNT,
        segments: bool = False,
        where: str | None = None,
    ) -> NeighbourList:
        """Find the neighbours of encoded audio. Every speaker is a candidate.

        Parameters
        ----------
        reader : EmbeddingReader
            The audio's embeddings, from the encoder of the searched feature set.
        rows : numpy.ndarray
            The rows of `reader` whose mean voiceprint is the query.
        k : int
            The number of neighbours to return, from 1 to 1,000.
        segments : bool
            Return segments instead of speakers.
        where : str, optional
            A filter on the candidate segments, such as `gender == f and age >= 30`. A speaker is a
            candidate if any of their segments matches it.

        Returns
        -------
        list of SpeakerNeighbour or list of SegmentNeighbour
            Up to `k` neighbours, nearest first.

        Raises
        ------
        UsageError
            If `k` or `where` is invalid.
        """
        query = normalize_l2(self.index.transform.compute_voiceprints(reader, rows).sum(0))
        return self._find_neighbours(query, np.empty(0, int), k, segments, where)

    @cached_property
    def speaker_projection(self) -> list[ProjectedSpeaker]:
        """The first 5,000 speakers, on the first two principal axes of their centroids."""
        centroids = self.index.speaker_centroids.vectors[:_MAX_PROJECTED_SPEAKERS]
        typical_labels = self._compute_typical_labels(len(centroids))
        return [
            {
                **self._get_speaker_description(index),
                "x": x,
                "y": y,
                "typical": typical_labels[index],
            }
            for index, (x, y) in enumerate(_project_to_plane(centroids).tolist())
        ]

    def _find_neighbours(
        self,
        query: np.ndarray,
        excluded_rows: np.ndarray,
        k: int,
        returns_segments: bool,
        where: str | None,
    ) -> NeighbourList:
        """`excluded_rows` are all of one speaker's rows, one row without a speaker, or none."""
        if not 1 <= k <= MAX_NEIGHBOUR_COUNT:
            raise UsageError(
                f"{format_option('k')} must be from 1 to {MAX_NEIGHBOUR_COUNT:,}, not {k}."
            )
        find_nearest = self._find_segments if returns_segments else self._find_speakers
        return find_nearest(query, excluded_rows, k, where)

    def _find_segments(
        self, query: np.ndarray, excluded_rows: np.ndarray, k: int, where: str | None
    ) -> list[SegmentNeighbour]:
        allowed_mask = self._get_filter_mask(where).copy()
        allowed_mask[excluded_rows] = False
        rows, scores = self.index.find_nearest_segments(query, k, allowed_mask)
        records = to_json_records(self.segments, rows)
        return [
            {**record, "score": score}
            for record, score in zip(records, scores.tolist(), strict=True)
        ]

    def _find_speakers(
        self, query: np.ndarray, excluded_rows: np.ndarray, k: int, where: str | None
    ) -> list[SpeakerNeighbour]:
        index = self.index
        filter_mask = self._get_filter_mask(where)
        if not len(index.speaker_names):
            raise UsageError(
                f"No segment has a speaker, so pass {format_option('segments', True)} to search "
                "segments."
            )
        # The extra last element absorbs the index -1 of the segments without a speaker.
        speaker_mask = np.full(len(index.speaker_names) + 1, where is None)
        if where is not None:
            speaker_mask[index.speaker_indices[filter_mask]] = True
        speaker_mask[index.speaker_indices[excluded_rows[:1]]] = False
        speaker_indices, scores = index.speaker_centroids.find_nearest(query, k, speaker_mask[:-1])
        return [
            {
                **self._get_speaker_description(speaker_index),
                "score": float(score),
                "closest": self._find_closest_segments(query, speaker_index, filter_mask),
            }
            for speaker_index, score in zip(speaker_indices, scores, strict=True)
        ]

    def _find_closest_segments(
        self, query: np.ndarray, speaker_index: int, filter_mask: np.ndarray
    ) -> list[ClosestSegment]:
        rows = self.index.get_speaker_rows(speaker_index)
        rows = rows[filter_mask[rows]]
        scores = self.index.get_vectors(rows) @ query
        return [
            {"id": self._segment_ids[rows[index]], "score": float(scores[index])}
            for index in np.argsort(-scores)[:_CLOSEST_SEGMENT_COUNT]
        ]

    @cached_property
    def _segment_ids(self) -> pd.api.extensions.ExtensionArray:
        return self.segments["id"].array

    def _compute_filter_mask(self, where: str | None) -> np.ndarray:
        return compute_filter_mask(self.segments, where, self._suspected_codes)

    @cached_property
    def _speaker_labels(self) -> pd.DataFrame:
        """Labels by speaker index; null unless all of the speaker's labelled segments agree."""
        speaker_indices = self.index.speaker_indices
        has_speaker = speaker_indices >= 0
        labels = self.segments.loc[has_speaker, self._label_names]
        grouped = labels.groupby(speaker_indices[has_speaker])
        return grouped.first().where(grouped.nunique() == 1)

    def _describe_speaker(self, speaker_index: int) -> SpeakerDescription:
        labels = {}
        for name, column in self._speaker_labels.items():
            value = column.array[speaker_index]
            if not pd.isna(value):
                labels[name] = np.asarray(value).item()
        return {
            "speaker": self.index.speaker_names[speaker_index],
            "segments": len(self.index.get_speaker_rows(speaker_index)),
            "labels": labels,
        }

    def _compute_typical_labels(self, speaker_count: int) -> list[LabelValues]:
        """Return the mean or mode of each label, for the first `speaker_count` speakers."""
        speaker_indices = self.index.speaker_indices
        segments = self.segments[(speaker_indices >= 0) & (speaker_indices < speaker_count)]
        typical_labels: list[LabelValues] = [{} for _ in range(speaker_count)]
        for name in self._label_names:
            # A value that may be a missing-value code must not enter a mean.
            column = segments[name].mask(self._suspected_codes.get_row_mask(name))
            for index, value in _aggregate_by_speaker(
                column, speaker_indices[segments.index]
            ).items():
                typical_labels[index][name] = value
        return typical_labels


def _project_to_plane(vectors: np.ndarray) -> np.ndarray:
    """Return the (rows, 2) coordinates of `vectors` on their first two principal axes."""
    from sklearn.utils.extmath import randomized_svd

    if len(vectors) < 2:
        return np.zeros((len(vectors), 2))
    left_vectors, singular_values, _ = randomized_svd(vectors - vectors.mean(0), 2, random_state=0)
    return left_vectors * singular_values


def _aggregate_by_speaker(column: pd.Series, speakers: np.ndarray) -> dict[int, int | float | str]:
    """Return each speaker's mean of a numeric `column`, or mode of any other."""
    if pd.api.types.is_numeric_dtype(column):
        return column.groupby(speakers).mean().dropna().to_dict()
    counts = column.groupby(speakers).value_counts()
    # The index is (speaker, value) by descending count, and in a dict the last entry wins.
    return dict(counts[counts > 0].index[::-1])
