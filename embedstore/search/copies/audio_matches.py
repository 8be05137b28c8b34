"""Match a store's audio: candidates from acoustic fingerprints, confirmed on the waveforms.

A clip is one channel of a whole recording or, without its file, a segment's stored audio. Matches
do not depend on speakers or labels, so they are cached, and only new clips are ever decoded.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore import workers
from embedstore.audio.acoustic_fingerprints import CODE_BYTES, FINGERPRINT_HOP_LENGTH
from embedstore.audio.segment_loading import WaveformOpener
from embedstore.progress import track_progress
from embedstore.search.copies.cache import CopyCache
from embedstore.search.copies.clip_tasks import (
    ComparisonTask,
    PartnerClip,
    compare_with_partners,
    compute_clip_fingerprint,
)
from embedstore.search.copies.hamming import CodePairs, find_similar_codes
from embedstore.store import segment_audio
from embedstore.store.reader import Store

_CLIP_DTYPE = np.dtype([("id", "u8"), ("recording", "u8"), ("anchors", "i8"), ("is_silent", "?")])
# One row for each `SharedInterval` of two clips, with the fields of their `WaveformComparison`.
_MATCH_DTYPE = np.dtype(
    [(name, "u8") for name in ("first", "second")]
    + [(name, "i8") for name in ("start", "end", "lag")]
    + [("matched_seconds", "f8"), ("matched_fraction", "f8"), ("diverges", "?")]
)
# The distance of unrelated codes is 128, with a standard deviation of 9. A pair of codes scores its
# margin below _ZERO_SCORE_DISTANCE, and an alignment the sum over its pairs.
_MAX_CODE_DISTANCE = 90
_ZERO_SCORE_DISTANCE = 96
_MIN_ALIGNMENT_SCORE = 20
_LAG_TOLERANCE_FRAMES = 4
# These two bound the work for each clip, even if every recording contains the same prompt.
_MAX_PARTNERS_PER_CLIP = 6
_MAX_ALIGNMENTS_PER_PAIR = 8
_CPU_SECONDS_PER_AUDIO_SECOND = 0.003  # to decode a clip, and to fingerprint or compare it
_WORKER_STARTUP_CPU_SECONDS = 0.8  # to import SciPy too
_BATCH_CPU_SECONDS = 0.1


class AudioMatches(NamedTuple):
    """The arrays have one value for each of the store's segments."""

    matches: pd.DataFrame  # with the columns of _MATCH_DTYPE
    recording_clips: np.ndarray  # the clip id of the segment's recording and channel
    stored_clips: np.ndarray  # the clip id of the segment's stored audio
    compared_mask: np.ndarray  # whether either clip has been compared with the others
    silent_mask: np.ndarray


class _FingerprintIndex(NamedTuple):
    """The fields are the names of the cached arrays. Anchors are in the order of `clips`."""

    clips: np.ndarray = np.empty(0, _CLIP_DTYPE)
    matches: np.ndarray = np.empty(0, _MATCH_DTYPE)
    codes: np.ndarray = np.empty((0, CODE_BYTES), np.uint8)
    frames: np.ndarray = np.empty(0, np.int32)

    def select_clips(self, mask: np.ndarray) -> "_FingerprintIndex":
        if mask.all():
            return self
        anchor_mask = np.repeat(mask, self.clips["anchors"])
        return self._replace(
            clips=self.clips[mask], codes=self.codes[anchor_mask], frames=self.frames[anchor_mask]
        )


class _ClipLocator:
    """Maps a store's segments to clip ids, and clip ids to their audio."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys = store.segments["key"]
        extents = store.expanded_audio_extents
        self.recordings = _hash_rows(extents["recording"])
        self.recording_clips = _hash_rows(extents[["channel"]].assign(recording=self.recordings))
        self.stored_clips = _hash_rows(self._keys)
        self._is_file = ~extents["is_piped"].to_numpy()
        self.openers: dict[int, WaveformOpener] = {}
        self.recordings_by_clip: dict[int, int] = {}
        # For each recording's clip, the total duration of its segments.
        self.file_seconds: dict[int, float] = (
            store.segments["duration"].groupby(self.recording_clips).sum().to_dict()
        )

    def find_segments(self, clip_ids: np.ndarray) -> np.ndarray:
        """Return a mask of the segments whose audio is in one of `clip_ids`."""
        is_in_recording = pd.Index(self.recording_clips).isin(clip_ids)
        return is_in_recording | pd.Index(self.stored_clips).isin(clip_ids)

    def locate_clips(self, segment_mask: np.ndarray) -> None:
        """Add the readable clips of the segments in `segment_mask` to `openers`."""
        for clip_ids, locate_audio, mask in (
            (self.recording_clips, segment_audio.locate_source_audio, self._is_file),
            (self.stored_clips, segment_audio.locate_stored_audio, True),
        ):
            is_located = self.find_segments(np.fromiter(self.openers, np.uint64))
            positions = np.flatnonzero(segment_mask & mask & ~is_located)
            positions = positions[~pd.Index(clip_ids[positions]).duplicated()]
            if not len(positions):
                continue
            keys = self._keys.iloc[positions]
            openers_by_key = locate_audio(self._store, keys)
            for position, key in zip(positions, keys.tolist(), strict=True):
                if key in openers_by_key:
                    self.openers[int(clip_ids[position])] = openers_by_key[key]
                    self.recordings_by_clip[int(clip_ids[position])] = self.recordings[position]


def match_audio(store: Store, segment_mask: np.ndarray) -> AudioMatches:
    """Return the matches among the readable audio of `segment_mask`, and any cached ones."""
    cache = CopyCache(store.path, "audio")
    locator = _ClipLocator(store)
    index = _FingerprintIndex(**cache.read_arrays(["clips", "matches"]) or {})
    locator.locate_clips(segment_mask & ~locator.find_segments(index.clips["id"]))
    if locator.openers:
        index = _FingerprintIndex(**cache.read_arrays(_FingerprintIndex._fields) or {})
        locator.locate_clips(segment_mask & ~locator.find_segments(index.clips["id"]))
        with workers.keep_workers():
            index = _add_located_clips(index, locator)
        cache.write_arrays(index._asdict())
    return AudioMatches(
        matches=pd.DataFrame(index.matches),
        recording_clips=locator.recording_clips,
        stored_clips=locator.stored_clips,
        compared_mask=locator.find_segments(index.clips["id"]),
        silent_mask=locator.find_segments(index.clips["id"][index.clips["is_silent"]]),
    )


def _hash_rows(table: pd.Series | pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def _add_located_clips(index: _FingerprintIndex, locator: _ClipLocator) -> _FingerprintIndex:
    """Add the clips of `locator.openers` and their matches, and drop those that left the store."""
    store_clips = np.concatenate([locator.recording_clips, locator.stored_clips])
    index = index.select_clips(pd.Index(index.clips["id"]).isin(store_clips))
    old_clip_count = len(index.clips)
    index = _append_fingerprints(index, locator)
    clip_indices = np.repeat(np.arange(len(index.clips), dtype=np.int32), index.clips["anchors"])
    recordings = pd.factorize(index.clips["recording"])[0].astype(np.int32)
    code_pairs = find_similar_codes(
        index.codes, recordings[clip_indices], clip_indices >= old_clip_count, _MAX_CODE_DISTANCE
    )
    candidates = _select_candidates(code_pairs, clip_indices, index)
    candidate_clips = pd.unique(candidates[["first", "second"]].to_numpy().ravel())
    locator.locate_clips(locator.find_segments(candidate_clips))
    new_matches = np.array(list(_confirm_candidates(candidates, locator)), _MATCH_DTYPE)
    index = index._replace(matches=np.unique(np.concatenate([index.matches, new_matches])))
    # A cached clip whose audio has gone cannot be confirmed, so it no longer counts as compared.
    lost_clips = np.setdiff1d(candidate_clips, np.fromiter(locator.openers, np.uint64))
    return index.select_clips(~np.isin(index.clips["id"], lost_clips))


def _map_clip_tasks[T, R](
    description: str,
    function: Callable[[T], R],
    tasks: Mapping[tuple[int, ...], T],
    locator: _ClipLocator,
) -> Iterator[tuple[int, R]]:
    """Yield each task's first clip id and its result. A key of `tasks` has the clips that it opens.

    Short clips hold the interpreter lock most of the time, so a large job uses worker processes.
    A task that reads stored audio needs the open store, and stays in this process.
    """
    file_keys = [key for key in tasks if all(clip_id in locator.file_seconds for clip_id in key)]
    stored_keys = sorted(tasks.keys() - set(file_keys))
    audio_seconds = sum(locator.file_seconds[clip_id] for key in file_keys for clip_id in key)
    cpu_seconds = audio_seconds * _CPU_SECONDS_PER_AUDIO_SECOND
    file_worker_count = workers.count_workers(cpu_seconds, _WORKER_STARTUP_CPU_SECONDS)
    batch_size = max(int(_BATCH_CPU_SECONDS * len(file_keys) / (cpu_seconds or 1)), 1)
    with track_progress(description, len(tasks), "recordings") as advance:
        for keys, worker_count in ((file_keys, file_worker_count), (stored_keys, 0)):
            results = workers.map_items(
                function, (tasks[key] for key in keys), worker_count, batch_size
            )
            with closing(results):
                for key, result in zip(keys, results, strict=True):
                    yield key[0], result
                    advance(1)


def _append_fingerprints(index: _FingerprintIndex, locator: _ClipLocator) -> _FingerprintIndex:
    clip_ids = sorted(locator.openers.keys() - set(index.clips["id"].tolist()))
    tasks: dict[tuple[int, ...], WaveformOpener] = {(i,): locator.openers[i] for i in clip_ids}
    clips = []
    codes = [index.codes]
    frames = [index.frames]
    for clip_id, fingerprint in _map_clip_tasks(
        "Looking for copied audio", compute_clip_fingerprint, tasks, locator
    ):
        if fingerprint is not None:
            recording = locator.recordings_by_clip[clip_id]
            clips.append((clip_id, recording, len(fingerprint.frames), fingerprint.is_silent))
            # A worker's arrays are views that would keep its shared memory in use.
            codes.append(fingerprint.codes.copy())
            frames.append(fingerprint.frames.copy())
    return index._replace(
        clips=np.concatenate([index.clips, np.array(clips, _CLIP_DTYPE)]),
        codes=np.concatenate(codes),
        frames=np.concatenate(frames),
    )


def _select_candidates(
    code_pairs: CodePairs, clip_indices: np.ndarray, index: _FingerprintIndex
) -> pd.DataFrame:
    """Return the best alignments of each clip's best partners.

    The columns are the clip ids `first` and `second`, and a corresponding sample index in each.
    `first` is the clip with more anchors.
    """
    anchor_counts = index.clips["anchors"][clip_indices]
    is_swapped = anchor_counts[code_pairs.first] < anchor_counts[code_pairs.second]
    first_anchors = np.where(is_swapped, code_pairs.second, code_pairs.first)
    second_anchors = np.where(is_swapped, code_pairs.first, code_pairs.second)
    pair_columns = ["first", "second"]
    hits = pd.DataFrame(
        {
            "first": index.clips["id"][clip_indices[first_anchors]],
            "second": index.clips["id"][clip_indices[second_anchors]],
            "first_index": index.frames[first_anchors] * np.int64(FINGERPRINT_HOP_LENGTH),
            "second_index": index.frames[second_anchors] * np.int64(FINGERPRINT_HOP_LENGTH),
            "lag": index.frames[second_anchors] - index.frames[first_anchors],
            "score": _ZERO_SCORE_DISTANCE - code_pairs.distances,
        }
    ).sort_values([*pair_columns, "lag"])
    starts_alignment = ~hits.duplicated(pair_columns) | (hits["lag"].diff() > _LAG_TOLERANCE_FRAMES)
    scores = hits["score"].groupby(starts_alignment.cumsum())
    alignments = hits.loc[scores.idxmax()].assign(score=scores.sum().to_numpy())
    alignments = alignments[alignments["score"] >= _MIN_ALIGNMENT_SCORE]
    alignments = alignments.sort_values("score", ascending=False, kind="stable")

    best_alignments = alignments.drop_duplicates(pair_columns)
    clip_ids = pd.Series(best_alignments[pair_columns].to_numpy().ravel())
    ranks = clip_ids.groupby(clip_ids).cumcount().to_numpy().reshape(-1, 2).min(1)
    pairs = best_alignments.loc[ranks < _MAX_PARTNERS_PER_CLIP, pair_columns]
    return alignments.groupby(pair_columns).head(_MAX_ALIGNMENTS_PER_PAIR).merge(pairs)


def _confirm_candidates(candidates: pd.DataFrame, locator: _ClipLocator) -> Iterator[tuple]:
    """Yield rows of _MATCH_DTYPE."""
    openers = locator.openers
    alignments_by_clip: dict[int, dict[int, list[tuple[int, int]]]] = {}
    for row in candidates.itertuples():
        if row.first in openers and row.second in openers:
            partners = alignments_by_clip.setdefault(row.first, {})
            partners.setdefault(row.second, []).append((row.first_index, row.second_index))
    tasks = {
        (first, *partners): ComparisonTask(
            openers[first],
            [PartnerClip(second, openers[second], partners[second]) for second in partners],
        )
        for first, partners in alignments_by_clip.items()
    }
    for first, comparisons in _map_clip_tasks(
        "Comparing audio", compare_with_partners, tasks, locator
    ):
        for second, (intervals, *scores) in comparisons.items():
            yield from ((first, second, *interval, *scores) for interval in intervals)
