"""Identify which of a recording's two speakers is the interviewer, by speaker identity alone."""

from collections.abc import Sequence

import numpy as np

from embedstore.errors import AudioError
from embedstore.option_names import format_option

PARTICIPANT = "participant"
INTERVIEWER = "interviewer"
# From this value of `compute_similarities`, centroids of two recordings belong to one speaker.
SAME_SPEAKER_SIMILARITY = 0.6
# Lower, because an enrollment sample is short and may come from another microphone.
_MIN_ENROLLMENT_SIMILARITY = 0.27
_MIN_SCORE_MARGIN = 0.17  # between the two speakers of a recording
_MAX_SMALL_STUDY_PARTICIPANTS = 10  # among so few, two voices rarely match by chance


def compute_similarities(
    first: np.ndarray, second: np.ndarray, speaker_distance: float
) -> np.ndarray:
    """Return the cosines of two sets of centroids, rescaled to 0 for a typical pair of speakers.

    `speaker_distance` is the cosine distance of such a pair, which depends on the speaker model.
    """
    return 1 - (1 - first @ second.T) / speaker_distance


def select_enrollment_matches(
    centroids: np.ndarray, enrollment_embeddings: np.ndarray, speaker_distance: float
) -> np.ndarray:
    """Return the rows of `centroids` that match any of `enrollment_embeddings`."""
    similarities = compute_similarities(centroids, enrollment_embeddings, speaker_distance)
    return centroids[similarities.max(1) >= SAME_SPEAKER_SIMILARITY]


def identify_interviewer_by_enrollment(
    centroids: np.ndarray,
    enrollment_embeddings: np.ndarray,
    confirmed_centroids: np.ndarray,
    speaker_distance: float,
) -> int:
    """Return the interviewer's row in the (2, dim) `centroids`. Raises AudioError if it is unclear.

    `confirmed_centroids` are the enrollment matches of all recordings. A speaker who resembles
    none of them needs a higher score, because it may be a participant with another interviewer.
    """
    scores = compute_similarities(centroids, enrollment_embeddings, speaker_distance).max(1)
    best_index = int(scores.argmax())
    strict_threshold = SAME_SPEAKER_SIMILARITY - _MIN_SCORE_MARGIN
    is_unconfirmed = (
        len(confirmed_centroids) > 0
        and compute_similarities(confirmed_centroids, centroids[best_index], speaker_distance).max()
        < strict_threshold
    )
    option = format_option("interviewer")
    if scores.max() < (strict_threshold if is_unconfirmed else _MIN_ENROLLMENT_SIMILARITY):
        raise AudioError(f"neither voice matches the {option} samples; add one from this recording")
    if np.ptp(scores) < _MIN_SCORE_MARGIN:
        raise AudioError(f"both voices match the {option} samples")
    return best_index


def compute_recurrence_scores(
    centroid_pairs: np.ndarray, participant_ids: Sequence[str], speaker_distance: float
) -> np.ndarray:
    """Score how well each speaker matches speakers in other participants' recordings.

    `centroid_pairs` is (recordings, 2, dim), and the result is (recordings, 2). If any of
    `participant_ids` is empty, a speaker must recur with two other partners who do not recur
    themselves, because a participant may also meet several interviewers.
    """
    centroids = centroid_pairs.reshape(-1, centroid_pairs.shape[2])
    ids = np.repeat(participant_ids, 2)
    partner_indices = np.arange(len(centroids)) ^ 1  # the other speaker of the same recording
    has_ids = all(participant_ids)
    is_small_study = has_ids and len(set(participant_ids)) <= _MAX_SMALL_STUDY_PARTICIPANTS
    required_match_count = 1 if is_small_study else 2

    def compare_speaker(index: int) -> np.ndarray:
        return compute_similarities(centroids, centroids[index], speaker_distance)

    def find_dependent_speakers(index: int) -> np.ndarray:
        """Return a mask of those with the same participant id as `index`, or the same partner."""
        if has_ids:
            return ids == ids[index]
        is_same_as_partner = compare_speaker(partner_indices[index]) >= SAME_SPEAKER_SIMILARITY
        return is_same_as_partner[partner_indices]

    def score_speaker(index: int, is_eligible: np.ndarray) -> float:
        """Return the similarity of the weakest of the required independent matches."""
        similarities = np.where(is_eligible, compare_speaker(index), 0)
        match_index = index
        for _ in range(required_match_count):
            similarities[find_dependent_speakers(match_index)] = 0
            match_index = int(similarities.argmax())
        return similarities[match_index]

    # Without ids, a second pass excludes the speakers whose partners recurred in the first.
    scores = np.zeros(len(centroids))
    for _ in range(1 if has_ids else 2):
        is_eligible = scores[partner_indices] < SAME_SPEAKER_SIMILARITY
        scores = np.array([score_speaker(index, is_eligible) for index in range(len(centroids))])
    return scores.reshape(-1, 2)


def identify_interviewer_by_recurrence(scores: np.ndarray) -> int:
    """Return the interviewer's index in `scores`, one row of `compute_recurrence_scores`.

    Raises AudioError if neither speaker recurs, or both do.
    """
    hint = f"provide a sample with {format_option('interviewer')}"
    if scores.max() < SAME_SPEAKER_SIMILARITY:
        raise AudioError(f"neither voice recurs with enough other participants; {hint}")
    if np.ptp(scores) < _MIN_SCORE_MARGIN:
        raise AudioError(f"both voices recur in other recordings; {hint}")
    return int(scores.argmax())
