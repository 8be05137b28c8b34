"""Schemas of the results of `similar` and `Neighbours`."""

from typing import Literal, TypedDict, final

from embedstore.store.results import SegmentRecord

LabelValues = dict[str, int | float | str]
DuplicateReason = Literal[
    "identical audio",
    "the same recording",
    "a copy of the same audio",
    "nearly identical features",
    "similar voices",
    "each other's nearest voice",
]


class SpeakerDescription(TypedDict):
    """A stored speaker."""

    speaker: str
    """The speaker's id."""
    segments: int
    """The number of the speaker's segments in the store."""
    labels: LabelValues
    """The labels on which all of the speaker's labelled segments agree."""


class ClosestSegment(TypedDict):
    """One of a neighbouring speaker's segments."""

    id: str
    """The segment's id."""
    score: float
    """The cosine similarity between the segment and the query."""


@final
class SpeakerNeighbour(SpeakerDescription):
    """A speaker whose voice is near the query."""

    score: float
    """The cosine similarity between the speaker's centroid and the query."""
    closest: list[ClosestSegment]
    """Up to three of the speaker's segments that match `where`, nearest first."""


@final
class SegmentNeighbour(SegmentRecord):
    """A segment that is near the query."""

    score: float
    """The cosine similarity between the segment and the query."""


NeighbourList = list[SpeakerNeighbour] | list[SegmentNeighbour]


@final
class NeighboursResult(TypedDict):
    """The result of a search by `speaker`, `segment` or `audio`."""

    neighbours: NeighbourList
    """The nearest speakers, or with `segments` the nearest segments, nearest first."""


@final
class SearchEvaluationResult(TypedDict):
    """The result of `similar` with `evaluate`."""

    top1: float
    """The fraction of clips whose nearest clip has the same speaker."""
    eer: float
    """The equal error rate of same-speaker against different-speaker pairs."""
    speakers: int
    """The number of speakers."""
    clips: int
    """The number of clips that count towards `top1`."""
    pairs: int
    """The number of pairs that count towards `eer`."""


class DuplicatePair(TypedDict):
    """Two speaker ids that are probably one person."""

    speakers: list[str]
    """The two ids."""
    score: float
    """The similarity of their voices, or 1 if they share audio."""
    reason: DuplicateReason
    """The check that reported the pair."""


@final
class DuplicatesResult(TypedDict):
    """The result of `similar` with `duplicates`."""

    duplicates: list[DuplicatePair]
    """The pairs that share audio, and then those with similar voices, highest score first."""
    single_recordings: int
    """The number of ids with only one recording, for which the evidence is weak."""
    notes: list[str]
    """The messages that were logged."""


SimilarResult = NeighboursResult | SearchEvaluationResult | DuplicatesResult


class ProjectedSpeaker(SpeakerDescription):
    """A speaker in the two-dimensional projection of the speaker centroids."""

    x: float
    """The coordinate on the first principal axis."""
    y: float
    """The coordinate on the second principal axis."""
    typical: LabelValues
    """The speaker's mean of each numeric label, and most frequent value of each other label."""


class ScorePercentiles(TypedDict):
    """Percentiles 0 to 100 of search scores. A list is empty if the store has no such pairs."""

    same: list[float]
    """The percentiles for pairs with one speaker."""
    different: list[float]
    """The percentiles for pairs with two speakers."""


class ScoreDistribution(TypedDict):
    """The scores to expect from a search of one store."""

    clip: ScorePercentiles
    """The scores of a new clip against stored speakers."""
    speaker: ScorePercentiles
    """The scores between two stored ids."""
