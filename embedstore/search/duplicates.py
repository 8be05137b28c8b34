"""Find pairs of speaker ids that are probably one person."""

from collections.abc import Iterator
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.embedding.arrays import normalize_l2
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_command
from embedstore.search import sampling, voiceprint
from embedstore.search.copies.shared_audio import find_shared_audio
from embedstore.search.results import DuplicatePair, DuplicateReason, DuplicatesResult
from embedstore.store.features import Features
from embedstore.store.reader import Store

# The lower bounds of two thresholds, which rise with the number of pairs and their scores.
MIN_DUPLICATE_SIMILARITY = 0.85  # between two ids' clips, relative to that within each id
MIN_DUPLICATE_Z_SCORE = 4.5  # relative to an id's similarities to all other ids
_EXPECTED_FALSE_PAIRS = 0.5  # in a store of any size
# Higher, because most of the chance pairs also fail the tests of mutual neighbours and z-scores.
_EXPECTED_FALSE_NEIGHBOURS = 4
_TAIL_RANK_RATIO = 4  # between the ranks of the two scores that a normal tail is fitted through
_MIN_WITHIN_COSINE = 0.05  # different sounds of one speaker, such as two vowels, can have less
_GROUP_COUNT = 3
_MIN_REFERENCE_SPEAKERS = 5
_BLOCK_ROWS = 1024


class _ScoredPair(NamedTuple):
    first_speaker: int
    second_speaker: int
    score: float


def find_duplicates(
    store: Store, features: Features, segment_mask: np.ndarray, layer: int | None, seed: int
) -> DuplicatesResult:
    """Compare the speakers of the segments in `segment_mask` by their audio and by voiceprint."""
    segments = store.segments[segment_mask]
    rows, speakers = sampling.select_unique_speaker_rows(segments)
    sample = sampling.subsample_per_speaker(speakers, sampling.MAX_CLIPS_PER_SPEAKER)
    rows = rows[sample]
    speakers = speakers[sample]
    speaker_ids = pd.Index(segments["speaker"].loc[rows].unique()).sort_values()
    audio_extents = store.expanded_audio_extents[segment_mask]
    recording_counts = audio_extents.groupby("speaker")["recording"].nunique()[speaker_ids]
    has_one_recording = recording_counts.to_numpy() == 1

    notes = MessageLog()
    shared_audio = find_shared_audio(store, segment_mask)
    if unreadable_count := int(shared_audio.unreadable_mask.sum()):
        notes.warn(
            f"The audio of {format_count(unreadable_count, 'segment')} is unavailable, so only "
            "their features are compared, which misses trimmed and lossy copies."
        )
    voice_pairs: dict[tuple[str, str], DuplicatePair] = {}
    if features.columns:
        notes.warn(
            f"The features of {features.name} do not identify speakers, so only ids that share "
            "audio are listed. Use an encoder's feature set to compare voices."
        )
    else:
        # A later reason replaces an earlier one for the same pair.
        pairs_by_reason: dict[DuplicateReason, Iterator[_ScoredPair]] = {
            "each other's nearest voice": _find_mutual_neighbours(
                features, rows, speakers, has_one_recording, layer
            ),
            "similar voices": _find_similar_speakers(features, rows, speakers, layer, seed),
        }
        for reason, scored_pairs in pairs_by_reason.items():
            for first, second, score in scored_pairs:
                ids = (speaker_ids[first], speaker_ids[second])
                if ids not in shared_audio.reasons:
                    voice_pairs[ids] = {"speakers": list(ids), "score": score, "reason": reason}

    single_recording_count = int(has_one_recording.sum())
    if single_recording_count and not features.columns:
        notes.warn(
            f"There is only one recording of {format_count(single_recording_count, 'id')}. That is "
            "weak evidence: some people with two ids are missed, and some who are listed only "
            f"sound alike. {format_command('similar', speaker='ID')} shows any id's nearest voices."
        )
    audio_pairs = [
        DuplicatePair(speakers=list(ids), score=1.0, reason=reason)
        for ids, reason in sorted(shared_audio.reasons.items())
    ]
    return {
        "duplicates": audio_pairs + sorted(voice_pairs.values(), key=lambda pair: -pair["score"]),
        "single_recordings": single_recording_count,
        "notes": list(notes),
    }


def _estimate_chance_threshold(vectors: np.ndarray, expected_false_pairs: float) -> float:
    """Return the dot product that `expected_false_pairs` of `vectors` would exceed by chance."""
    id_count = len(vectors)
    if id_count < _MIN_REFERENCE_SPEAKERS:
        return -np.inf
    pair_count = id_count * (id_count - 1) // 2
    top_count = 2 * _TAIL_RANK_RATIO * id_count
    top_scores = np.empty(0, np.float32)  # in descending order
    for _, scores in _iter_score_blocks(vectors):
        min_score = top_scores[-1] if len(top_scores) == top_count else -np.inf
        top_scores = -np.sort(-np.concatenate([top_scores, scores[scores > min_score]]))[:top_count]

    def extrapolate_tail(scores: np.ndarray, rank: int) -> float:
        upper_rank = min(rank, pair_count // 4)
        lower_rank = min(_TAIL_RANK_RATIO * rank, pair_count // 2)
        upper_z, lower_z, threshold_z = (
            -NormalDist().inv_cdf(count / pair_count)
            for count in (upper_rank, lower_rank, expected_false_pairs)
        )
        deviation = (scores[upper_rank] - scores[lower_rank - 1]) / (upper_z - lower_z)
        return float(scores[upper_rank] + deviation * (threshold_z - upper_z))

    # True duplicates would raise the tail, so a first fit to lower scores identifies most of them.
    outlier_count = int((top_scores > extrapolate_tail(top_scores, 2 * id_count)).sum())
    return extrapolate_tail(top_scores[min(outlier_count, id_count // 2) :], id_count)


def _iter_score_blocks(vectors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a block's first row, and its dot products: -inf unless the column is a later row."""
    for start in range(0, len(vectors), _BLOCK_ROWS):
        scores = vectors[start : start + _BLOCK_ROWS] @ vectors.T
        scores[np.tri(len(scores), len(vectors), start, bool)] = -np.inf
        yield start, scores


def _find_similar_speakers(
    features: Features, rows: np.ndarray, speakers: np.ndarray, layer: int | None, seed: int
) -> Iterator[_ScoredPair]:
    """Yield the ids whose clips are nearly as similar between them as within each.

    Each two of three speaker groups are compared with a transform fitted on the third.
    """
    if len(rows) < 2:
        return
    groups = sampling.assign_speaker_groups(speakers, _GROUP_COUNT, seed)
    for test_groups in combinations(range(_GROUP_COUNT), 2):
        test_mask = np.isin(groups, test_groups)
        if not test_mask.any():
            continue
        transform = voiceprint.fit_on_other_speakers(features, rows, speakers, ~test_mask, layer)
        voiceprints = transform.compute_voiceprints(features, rows[test_mask])
        test_speakers, centroids = _compute_scaled_centroids(voiceprints, speakers[test_mask])
        threshold = _estimate_chance_threshold(centroids, _EXPECTED_FALSE_PAIRS / _GROUP_COUNT)
        for start, scores in _iter_score_blocks(centroids):
            for row, column in np.argwhere(scores > max(threshold, MIN_DUPLICATE_SIMILARITY)):
                score = float(scores[row, column])
                yield _ScoredPair(test_speakers[start + row], test_speakers[column], score)


def _compute_scaled_centroids(
    voiceprints: np.ndarray, speakers: np.ndarray
) -> tuple[pd.Index, np.ndarray]:
    """Return the distinct `speakers`, and their mean voiceprints.

    These are scaled so that a dot product is the between-speaker over the within-speaker cosine.
    """
    grouped = pd.DataFrame(voiceprints).groupby(speakers)
    means = grouped.mean()
    centroids = means.to_numpy()
    clip_counts = grouped.size().to_numpy()
    has_pairs = clip_counts > 1
    # The mean cosine between a speaker's different clips. A speaker with one gets the median.
    other_clip_counts = np.where(has_pairs, clip_counts - 1, np.nan)
    within_cosines = (np.square(centroids).sum(1) * clip_counts - 1) / other_clip_counts
    median_cosine = np.nanmedian(within_cosines) if has_pairs.any() else 1.0
    min_cosine = max(median_cosine / 2, _MIN_WITHIN_COSINE)
    within_cosines = np.fmax(np.where(has_pairs, within_cosines, median_cosine), min_cosine)
    return means.index, centroids / np.sqrt(within_cosines)[:, None]


def _find_mutual_neighbours(
    features: Features,
    rows: np.ndarray,
    speakers: np.ndarray,
    has_one_recording: np.ndarray,
    layer: int | None,
) -> Iterator[_ScoredPair]:
    """Yield mutual nearest neighbours with an outlying score, of which one has a single recording.

    One recording cannot show how a voice varies, so the scores of all other ids set the scale.
    """
    reference_count = len(has_one_recording) - 2
    if not has_one_recording.any() or reference_count < _MIN_REFERENCE_SPEAKERS:
        return
    # The within-speaker variation is unknown too, so every large component is strongly attenuated.
    transform = voiceprint.fit_voiceprint_transform(
        features, rows, speakers, layer, len(rows), between_speaker_threshold=0.05
    )
    voiceprints = transform.compute_voiceprints(features, rows)
    centroids = normalize_l2(pd.DataFrame(voiceprints).groupby(speakers).mean().to_numpy())
    nearest, scores, z_scores = _find_nearest_centroids(centroids)
    min_score = _estimate_chance_threshold(centroids, _EXPECTED_FALSE_NEIGHBOURS)
    for first, second in enumerate(nearest.tolist()):
        is_mutual = first < second and nearest[second] == first
        is_outlier = (z_scores[first] + z_scores[second]) / 2 > MIN_DUPLICATE_Z_SCORE
        is_outlier &= scores[first] > min_score
        if is_mutual and is_outlier and (has_one_recording[first] or has_one_recording[second]):
            yield _ScoredPair(first, second, float(scores[first]))


def _find_nearest_centroids(centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each centroid's nearest other, their cosine, and its z-score among the remaining."""
    count = len(centroids)
    nearest = np.empty(count, int)
    nearest_scores = np.empty(count)
    z_scores = np.empty(count)
    for block in np.array_split(np.arange(count), 1 + count // _BLOCK_ROWS):
        scores = centroids[block] @ centroids.T
        block_rows = np.arange(len(block))
        scores[block_rows, block] = np.nan
        nearest[block] = np.nanargmax(scores, axis=1)
        nearest_scores[block] = scores[block_rows, nearest[block]]
        scores[block_rows, nearest[block]] = np.nan
        deviations = np.nanstd(scores, 1, ddof=1) + 1e-6
        z_scores[block] = (nearest_scores[block] - np.nanmean(scores, 1)) / deviations
    return nearest, nearest_scores, z_scores
