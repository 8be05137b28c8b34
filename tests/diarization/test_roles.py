import numpy as np
import pytest

from embedstore.diarization.roles import (
    compute_recurrence_scores,
    identify_interviewer_by_recurrence,
)
from embedstore.errors import AudioError


# Each word of `recordings` has a letter for each speaker. `ids` and `expected` have a letter for
# each recording: its participant's id, and its interviewer, or "?" if that is undetermined.
@pytest.mark.parametrize(
    ("recordings", "ids", "expected"),
    [
        ("aI Ib Ic", "", "III"),
        ("aI Ib", "ab", "II"),
        ("aI Ib", "", "??"),  # it could equally be one participant with two interviewers
        ("aI aI aI", "", "???"),
        ("aI aJ aJ", "", "???"),
        ("aI aJ aK", "aaa", "???"),
        ("aI aI bI cJ dJ eK", "aabcde", "IIIJJ?"),
        ("aI aJ aK bI cI dI", "", "???III"),
    ],
)
def test_interviewer_is_identified_only_by_recurrence_across_partners(recordings, ids, expected):
    speaker_pairs = recordings.split()
    centroid_pairs = np.eye(128)[[list(map(ord, pair)) for pair in speaker_pairs]]
    participant_ids = list(ids) or [""] * len(speaker_pairs)
    scores = compute_recurrence_scores(centroid_pairs, participant_ids, speaker_distance=1)
    interviewers = ""
    for speaker_pair, pair_scores in zip(speaker_pairs, scores, strict=True):
        try:
            interviewers += speaker_pair[identify_interviewer_by_recurrence(pair_scores)]
        except AudioError:
            interviewers += "?"
    assert interviewers == expected
