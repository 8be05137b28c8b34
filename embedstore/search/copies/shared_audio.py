"""Decide which speaker ids share audio, from keys, time spans, waveforms and vectors.

Audio that says nothing about a speaker links no ids: digital silence, a prompt that recordings
share before they diverge, and a clip, such as a beep, that many ids have besides their own audio.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.intervals import (
    Interval,
    intersect_intervals,
    merge_intervals,
    subtract_intervals,
    sum_lengths,
)
from embedstore.search.copies.audio_matches import AudioMatches, match_audio
from embedstore.search.copies.vector_matches import match_vectors
from embedstore.search.results import DuplicateReason
from embedstore.store import overlap
from embedstore.store.reader import Store

# Two clips must match for this many seconds, or in a fraction of their aligned audio. That is
# higher if they also diverge, as a copy with cuts does.
_MIN_MATCHED_SECONDS = 10
_MIN_MATCHED_FRACTION = 0.5
_MIN_DIVERGING_FRACTION = 0.75
_MIN_OTHER_CLIPS = 2  # audio is a prompt if this many more clips have it, and then diverge
_MAX_PROMPT_SECONDS_RATIO = 3  # of what two clips share to what each shares with those others
_PROMPT_TOLERANCE_SAMPLES = SAMPLE_RATE * 4 // 5  # one block of `compare_waveforms` at each end
_MIN_TURN_OVERLAP = 0.25  # of a speaker's audio in a match; turns of two speakers overlap less
# Audio is common if more ids have it than this, or than half of the ids and the minimum.
_MAX_IDS_PER_CLUSTER = 12
_MIN_COMMON_IDS = 4
_MAX_IGNORED_FRACTION = 0.9  # an id with more common audio than this is nothing but a copy


class SharedAudio(NamedTuple):
    # The reason for each sorted pair of ids. The pairs connect all ids that share audio.
    reasons: dict[tuple[str, str], DuplicateReason]
    unreadable_mask: np.ndarray  # the store's segments that only their vectors represent


def find_shared_audio(store: Store, segment_mask: np.ndarray) -> SharedAudio:
    """Find the speaker ids that share audio among the store's segments in `segment_mask`."""
    segments = store.segments
    segment_mask = segment_mask & segments["speaker"].notna().to_numpy()
    audio = match_audio(store, segment_mask)
    unreadable_mask = segment_mask & ~audio.compared_mask
    # In order of increasing certainty: a later reason replaces an earlier one for the same pair.
    labels_by_reason: dict[DuplicateReason, np.ndarray] = {
        "nearly identical features": label_components(
            match_vectors(store, segment_mask, unreadable_mask), len(segments)
        ),
        "a copy of the same audio": _label_copies(store, audio),
        "identical audio": segments["key"].factorize()[0],
    }
    speakers, speaker_ids = segments["speaker"].where(segment_mask).factorize(sort=True)
    is_common = audio.silent_mask.copy()
    for labels in labels_by_reason.values():
        is_common |= _find_common_segments(labels, speakers)
    total_seconds = segments["duration"].groupby(speakers).transform("sum")
    common_seconds = (segments["duration"] * is_common).groupby(speakers).transform("sum")
    has_other_audio = (common_seconds <= _MAX_IGNORED_FRACTION * total_seconds).to_numpy()
    mask = segment_mask & ~(is_common & has_other_audio)

    reasons: dict[tuple[str, str], DuplicateReason] = {}
    extents = store.expanded_audio_extents[mask]
    for reason, labels in labels_by_reason.items():
        if reason == "identical audio":  # a special case of one recording
            for first, second in np.sort(overlap.find_overlapping_pairs(extents, speakers[mask])):
                reasons[speaker_ids[first], speaker_ids[second]] = "the same recording"
        for first, second in _iter_speaker_pairs(labels[mask], speakers[mask]):
            reasons[speaker_ids[first], speaker_ids[second]] = reason
    return SharedAudio(reasons, unreadable_mask)


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component, where `edges` is (edges, 2)."""
    adjacency = coo_array((np.ones(len(edges)), edges.T), (node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def _count_speakers(labels: np.ndarray, speakers: np.ndarray) -> np.ndarray:
    """Return, for each segment, the number of `speakers` with its label. -1 is no speaker."""
    pairs = pd.DataFrame({"label": labels, "speaker": speakers})[speakers >= 0].drop_duplicates()
    return np.bincount(pairs["label"], minlength=len(labels))[labels]


def _find_common_segments(labels: np.ndarray, speakers: np.ndarray) -> np.ndarray:
    half_count = (speakers.max(initial=-1) + 1) // 2
    max_count = min(max(half_count, _MIN_COMMON_IDS - 1), _MAX_IDS_PER_CLUSTER)
    return _count_speakers(labels, speakers) > max_count


def _iter_speaker_pairs(labels: np.ndarray, speakers: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the `speakers` with equal `labels`; in a large cluster, only the pairs of the first."""
    members = pd.DataFrame({"label": labels, "speaker": speakers}).drop_duplicates()
    members = members[members["label"].duplicated(keep=False)].sort_values("speaker")
    for cluster in members.groupby("label")["speaker"].agg(list):
        if len(cluster) > _MAX_IDS_PER_CLUSTER:
            yield from product(cluster[:1], cluster[1:])
        else:
            yield from combinations(cluster, 2)


def _select_copies(matches: pd.DataFrame) -> pd.DataFrame:
    """Return the `matches` that are long enough, and not explained by a prompt."""
    # By clip and partner: what the two share, although they also diverge.
    intervals: dict[int, dict[int, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    for match in matches[matches["diverges"]].itertuples():
        intervals[match.first][match.second].append((match.start, match.end))
        intervals[match.second][match.first].append(
            (match.start + match.lag, match.end + match.lag)
        )

    def is_prompt(clip_id: int, partner_id: int, start: int, end: int) -> bool:
        sharing_clip_ids = (
            other_id
            for other_id, shared in intervals[clip_id].items()
            if other_id != partner_id
            and sum_lengths(subtract_intervals((start, end), merge_intervals(shared)))
            < min(_PROMPT_TOLERANCE_SAMPLES, end - start)
        )
        return len(list(islice(sharing_clip_ids, _MIN_OTHER_CLIPS))) == _MIN_OTHER_CLIPS

    min_fractions = np.where(matches["diverges"], _MIN_DIVERGING_FRACTION, _MIN_MATCHED_FRACTION)
    is_long = matches["matched_seconds"] >= _MIN_MATCHED_SECONDS
    is_long &= ~_find_prompt_pool_matches(matches)
    matches = matches[is_long | (matches["matched_fraction"] >= min_fractions)]
    prompt_mask = [
        is_prompt(match.first, match.second, match.start, match.end)
        or is_prompt(match.second, match.first, match.start + match.lag, match.end + match.lag)
        for match in matches.itertuples()
    ]
    return matches[~np.array(prompt_mask, bool)]


def _find_prompt_pool_matches(matches: pd.DataFrame) -> np.ndarray:
    """Return a mask of the diverging `matches` whose clips each share about as much with others.

    A recorded interviewer asks questions from a pool in varying order. Each clip is compared with
    only a few partners, and they need not have the same question.
    """
    seconds_by_partner: dict[int, dict[int, float]] = defaultdict(dict)
    for match in matches[matches["diverges"]].itertuples():
        seconds_by_partner[match.first][match.second] = match.matched_seconds
        seconds_by_partner[match.second][match.first] = match.matched_seconds
    # Of each clip's partners in descending order, the seconds of the first after _MIN_OTHER_CLIPS.
    typical_seconds = {
        clip_id: sorted(seconds.values(), reverse=True)[_MIN_OTHER_CLIPS]
        for clip_id, seconds in seconds_by_partner.items()
        if len(seconds) > _MIN_OTHER_CLIPS
    }
    first_seconds, second_seconds = (
        [typical_seconds.get(clip_id, 0) for clip_id in matches[name].tolist()]
        for name in ("first", "second")
    )
    min_seconds = np.minimum(first_seconds, second_seconds)
    is_typical = matches["matched_seconds"] <= _MAX_PROMPT_SECONDS_RATIO * min_seconds
    return (matches["diverges"] & is_typical).to_numpy()


def _label_copies(store: Store, audio: AudioMatches) -> np.ndarray:
    """Label the segments, so that those of two speakers in a matching interval have one label.

    Two copies of an interview thus link the patients' ids, but not a patient with an interviewer.
    """
    copies = _select_copies(audio.matches)
    extents = store.expanded_audio_extents
    copied_clips = pd.unique(copies[["first", "second"]].to_numpy().ravel())
    edges = []
    # By clip and speaker, who is represented by the position of their first segment in the clip.
    turns: dict[int, dict[int, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    for clip_ids, clip_extents in (
        (audio.recording_clips, extents),
        (audio.stored_clips, extents.assign(spans=spans.WHOLE_RECORDING_SPANS)),
    ):
        first_positions: dict[tuple[int, str], int] = {}
        is_copied = pd.Index(clip_ids).isin(copied_clips)
        for position, speaker, text in clip_extents[is_copied][["speaker", "spans"]].itertuples():
            clip_id = int(clip_ids[position])
            first_position = first_positions.setdefault((clip_id, speaker), position)
            edges.append((first_position, position))
            turns[clip_id][first_position] += [
                (start, end or overlap.UNBOUNDED_END) for start, end in spans.parse_spans(text)
            ]

    def list_turns(clip_id: int, interval: Interval, lag: int) -> list[tuple[int, list[Interval]]]:
        """Return each speaker's audio within `interval`, after subtracting `lag`."""
        return [
            (position, intersect_intervals(interval, _shift_intervals(intervals, -lag)))
            for position, intervals in turns[clip_id].items()
        ]

    for match in copies.itertuples():
        interval = (match.start, match.end)
        for (first, first_turns), (second, second_turns) in product(
            list_turns(match.first, interval, 0), list_turns(match.second, interval, match.lag)
        ):
            shared = [
                part for turn in first_turns for part in intersect_intervals(turn, second_turns)
            ]
            shorter_length = min(sum_lengths(first_turns), sum_lengths(second_turns))
            if sum_lengths(shared) > _MIN_TURN_OVERLAP * shorter_length:
                edges.append((first, second))
    return label_components(np.array(edges, np.int64).reshape(-1, 2), len(extents))


def _shift_intervals(intervals: list[Interval], offset: int) -> list[Interval]:
    return [(start + offset, end + offset) for start, end in merge_intervals(intervals)]
