"""Assign one recording's speech to one or two speakers, leaving out what is doubtful."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import (
    Interval,
    find_true_runs,
    intersect_intervals,
    merge_intervals,
    sum_lengths,
)
from embedstore.diarization.speaker_embedding import (
    SPEAKER_WINDOW_LENGTH,
    SpeechWindowEmbeddings,
    compute_centroid,
    list_windows,
    rank_enrollments,
)
from embedstore.diarization.speaker_groups import SpeakerGrouper, SpeakerGroups
from embedstore.errors import AudioError
from embedstore.segmentation.recipe import MAX_PAUSE_IN_TURN_SECONDS

_MAX_CLUSTERED_WINDOWS = 800
_MIN_CLUSTERED_SAMPLES = SAMPLE_RATE // 2  # a shorter window is assigned, but defines no speaker

_VOTE_RESOLUTION_SAMPLES = SAMPLE_RATE // 25
_MIN_CLEAR_VOTE = 0.7  # a vote is 1 at the median margin of a speaker's windows
_BOUNDARY_WINDOW_LENGTH = SPEAKER_WINDOW_LENGTH // 2
_TRIMMED_FRACTION = 0.3
_OUTLIER_DEVIATIONS = 7  # median absolute deviations below a speaker's median similarity
_MIN_ASSIGNED_SAMPLES = SAMPLE_RATE // 4
_MAX_PAUSE_IN_TURN_SAMPLES = round(MAX_PAUSE_IN_TURN_SECONDS * SAMPLE_RATE)
_TURN_PADDING_SAMPLES = SAMPLE_RATE // 10


@dataclass(frozen=True)
class SpeakerCluster:
    """One speaker in one recording."""

    centroid: np.ndarray  # of the speaker embeddings, with unit length
    turns: list[Interval]
    speech_fraction: float  # of the recording's speech


@dataclass(frozen=True)
class Clustering:
    speakers: list[SpeakerCluster]  # in arbitrary order
    has_third_voice: bool = False  # whose speech is in no speaker's turns


def cluster_speakers(
    speech: SpeechWindowEmbeddings,
    speaker_count: int,
    enrollment_embeddings: np.ndarray | None = None,
    embed_windows: Callable[[Sequence[Interval]], np.ndarray] | None = None,
) -> Clustering:
    """Find `speaker_count` (1 or 2) speakers in `speech`.

    The best match among `enrollment_embeddings` seeds the clustering. With `embed_windows`, shorter
    windows locate each change of speaker. Raises AudioError if the speech does not seem to have
    that many speakers.
    """
    long_indices = np.flatnonzero(np.diff(speech.windows)[:, 0] >= _MIN_CLUSTERED_SAMPLES)
    stride = 1 + len(long_indices) // (_MAX_CLUSTERED_WINDOWS + 1)
    subset = speech.select_windows(long_indices[::stride])
    if speaker_count == 1:
        SpeakerGrouper(subset, seed=None).validate_one_speaker()
        turns = _build_turns(speech.speech_intervals, [], speech.sample_count)
        return Clustering([SpeakerCluster(compute_centroid(speech.embeddings), turns, 1.0)])

    seed = None
    if enrollment_embeddings is not None:
        seed = enrollment_embeddings[rank_enrollments(enrollment_embeddings, speech)[0]]
    groups = SpeakerGrouper(subset, seed).group_two_speakers()
    scorer = _WindowScorer(groups, subset.embeddings, speech.embeddings)
    windows, votes = speech.windows, scorer.compute_votes(speech.embeddings)
    if embed_windows and len(short_windows := _list_boundary_windows(speech, votes)):
        windows = np.vstack([windows, short_windows])
        votes = np.hstack(
            [
                votes,
                scorer.compute_votes(embed_windows(short_windows.tolist()), rejects_outliers=False),
            ]
        )
    speakers = []
    for speaker_groups, speaker_votes in zip(groups.speakers, votes, strict=True):
        intervals = _select_speech(speech, windows, speaker_votes)
        speakers.append(
            SpeakerCluster(
                compute_centroid(subset.embeddings[np.concatenate(speaker_groups)]),
                _build_turns(intervals, speech.speech_intervals, speech.sample_count),
                sum_lengths(intervals) / sum_lengths(speech.speech_intervals),
            )
        )
    if not all(speaker.turns for speaker in speakers):
        raise AudioError("none of its speech is clearly that of a second voice")
    return Clustering(speakers, has_third_voice=bool(groups.third_voice))


class _WindowScorer:
    """Turns embeddings into votes for two speakers, on a scale set by the recording's own scores.

    `groups` index `grouped_embeddings`, and `embeddings` are those of all the recording's windows.
    """

    def __init__(
        self, groups: SpeakerGroups, grouped_embeddings: np.ndarray, embeddings: np.ndarray
    ) -> None:
        self._centroids_by_class = [
            [_compute_trimmed_centroid(grouped_embeddings[group]) for group in class_groups]
            for class_groups in (*groups.speakers, groups.doubtful + groups.third_voice)
        ]
        self._median_margins = np.ones((2, 1))
        self._min_cosines = np.zeros((2, 1))
        for row, (cosines, margins) in enumerate(
            zip(*self._compare_embeddings(embeddings), strict=True)
        ):
            is_nearest = margins > 0
            if is_nearest.any():
                median_cosine = np.median(cosines[is_nearest])
                deviation = np.median(abs(cosines[is_nearest] - median_cosine))
                self._median_margins[row] = np.median(margins[is_nearest])
                self._min_cosines[row] = median_cosine - _OUTLIER_DEVIATIONS * deviation

    def compute_votes(self, embeddings: np.ndarray, rejects_outliers: bool = True) -> np.ndarray:
        """Return (2, windows) votes from -1 to 1, which is reached at a speaker's median margin.

        With `rejects_outliers`, a window that is unusually far from a speaker gives them no vote.
        """
        cosines, margins = self._compare_embeddings(embeddings)
        max_votes = cosines >= self._min_cosines if rejects_outliers else 1
        return (margins / self._median_margins).clip(-1, max_votes)

    def _compare_embeddings(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cosines to each speaker's nearest group, and their margins over all others."""
        cosines = np.full((3, len(embeddings)), -1.0)
        for row, centroids in enumerate(self._centroids_by_class):
            for centroid in centroids:
                cosines[row] = np.maximum(cosines[row], embeddings @ centroid)
        return cosines[:2], cosines[:2] - np.maximum(cosines[[1, 0]], cosines[2])


def _compute_trimmed_centroid(embeddings: np.ndarray) -> np.ndarray:
    """Return the centroid without the least typical `embeddings`, which often mix two voices."""
    cosines = embeddings @ compute_centroid(embeddings)
    return compute_centroid(embeddings[cosines >= np.quantile(cosines, _TRIMMED_FRACTION)])


def _list_boundary_windows(speech: SpeechWindowEmbeddings, votes: np.ndarray) -> np.ndarray:
    """Return short windows wherever the windows of `speech` do not all vote for one speaker."""
    length = _BOUNDARY_WINDOW_LENGTH
    long_intervals = [
        (start, end) for start, end in speech.speech_intervals if end - start > 1.25 * length
    ]
    starts, ends = speech.windows.T
    windows = []
    for start, end in list_windows(long_intervals, length, hop_length=length // 2):
        overlapping = slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end))
        if votes[:, overlapping].min(1, initial=1).max() < _MIN_CLEAR_VOTE:
            windows.append((start, end))
    return np.array(windows, int)


def _select_speech(
    speech: SpeechWindowEmbeddings, windows: np.ndarray, votes: np.ndarray
) -> list[Interval]:
    """Return the speech at which the mean of `votes` is high, over the `windows` that cover it."""
    step = _VOTE_RESOLUTION_SAMPLES
    vote_sums = np.zeros(speech.sample_count // step + 1)
    weight_sums = np.zeros_like(vote_sums)
    for (start, end), vote in zip(windows // step, votes, strict=True):
        weights = np.bartlett(end - start + 3)[1:-1]  # a window says most about its middle
        vote_sums[start : end + 1] += vote * weights
        weight_sums[start : end + 1] += weights
    intervals: list[Interval] = []
    for start, end in find_true_runs(vote_sums > speech.min_vote * weight_sums):
        intervals += intersect_intervals((start * step, end * step), speech.speech_intervals)
    return [(start, end) for start, end in intervals if end - start >= _MIN_ASSIGNED_SAMPLES]


def _build_turns(
    speaker_speech: list[Interval], all_speech: list[Interval], sample_count: int
) -> list[Interval]:
    """Merge `speaker_speech` across short pauses that contain none of `all_speech`, and pad it."""
    turns: list[Interval] = []
    for start, end in speaker_speech:
        if turns:
            previous_start, previous_end = turns[-1]
            is_short_pause = start - previous_end <= _MAX_PAUSE_IN_TURN_SAMPLES
            if is_short_pause and not intersect_intervals((previous_end, start), all_speech):
                turns[-1] = (previous_start, end)
                continue
        turns.append((start, end))
    return merge_intervals(_pad_turn(turn, all_speech, sample_count) for turn in turns)


def _pad_turn(turn: Interval, all_speech: list[Interval], sample_count: int) -> Interval:
    """Extend each end of `turn`, unless that would include some of `all_speech`."""
    start, end = turn
    before = (max(start - _TURN_PADDING_SAMPLES, 0), start)
    after = (end, min(end + _TURN_PADDING_SAMPLES, sample_count))
    return (
        start if intersect_intervals(before, all_speech) else before[0],
        end if intersect_intervals(after, all_speech) else after[1],
    )
