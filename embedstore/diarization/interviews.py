"""Diarize each interview, and then assign roles by comparing speakers across interviews."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import sum_lengths
from embedstore.audio.waveform import Waveform
from embedstore.diarization import roles
from embedstore.diarization.clustering import SpeakerCluster, cluster_speakers
from embedstore.diarization.speaker_embedding import (
    SPEAKER_WINDOW_LENGTH,
    Enrollment,
    embed_enrollments,
    embed_intervals,
    embed_speech_windows,
)
from embedstore.diarization.speaker_models import SpeakerModel
from embedstore.errors import AudioError
from embedstore.option_names import format_option

_MIN_PARTICIPANT_FRACTION = 0.05  # of the speech
_MIN_KEPT_FRACTION = 0.5  # of the speech that is not the interviewer's


@dataclass(frozen=True)
class DiarizedSpeaker:
    cluster: SpeakerCluster

    @property
    def turn_seconds(self) -> float:
        return sum_lengths(self.cluster.turns) / SAMPLE_RATE


@dataclass(frozen=True)
class Diarization:
    """The speakers of one recording, before their roles are known."""

    sample_count: int
    speakers: list[DiarizedSpeaker]
    enrollment_embeddings: np.ndarray | None
    speaker_distance: float  # of the speaker model
    has_third_voice: bool

    @property
    def centroids(self) -> np.ndarray:
        return np.stack([speaker.cluster.centroid for speaker in self.speakers])


@dataclass(frozen=True)
class DiarizedInterview:
    """The speakers of one recording, with their roles."""

    sample_count: int
    speakers_by_role: dict[str, DiarizedSpeaker]  # the participant, then any interviewer
    has_third_voice: bool = False  # whose speech is in no turn

    @property
    def confidence(self) -> float:
        """The fraction of the speech that was assigned to a speaker."""
        return sum(speaker.cluster.speech_fraction for speaker in self.speakers_by_role.values())


def diarize_interview(
    waveform: Waveform,
    enrollments: Sequence[Enrollment],
    model: SpeakerModel,
    speaker_count: int = 2,
) -> DiarizedInterview:
    """Return the speakers and roles of one recording, given `enrollments` of its interviewer.

    Raises AudioError with the reason for which `segment` would skip the recording.
    """
    diarization = diarize_waveform(waveform, speaker_count, enrollments, model)
    (interview,) = assign_roles({Path(): diarization}, {Path(): ""}).values()
    if isinstance(interview, AudioError):
        raise interview
    return interview


def diarize_waveform(
    waveform: Waveform, speaker_count: int, enrollments: Sequence[Enrollment], model: SpeakerModel
) -> Diarization:
    """Find `speaker_count` speakers in `waveform`. Raises AudioError if that is unreliable."""
    speech = embed_speech_windows(waveform, model)
    enrollment_embeddings = None
    if enrollments:
        enrollment_embeddings = embed_enrollments(enrollments, waveform, speech, model)
    # With a shorter hop, the windows already locate each change of speaker.
    is_coarse = model.hop_length >= SPEAKER_WINDOW_LENGTH // 2
    embed_windows = partial(embed_intervals, waveform, model) if is_coarse else None
    clustering = cluster_speakers(speech, speaker_count, enrollment_embeddings, embed_windows)
    speakers = [DiarizedSpeaker(cluster) for cluster in clustering.speakers]
    return Diarization(
        waveform.sample_count,
        speakers,
        enrollment_embeddings,
        model.speaker_distance,
        clustering.has_third_voice,
    )


def assign_roles(
    diarizations: Mapping[Path, Diarization], participant_ids: Mapping[Path, str]
) -> dict[Path, DiarizedInterview | AudioError]:
    """Return each of `diarizations` with its roles, or an error that says why they are unknown.

    The interviewer is the speaker who matches the enrollment or, without one, who recurs with
    other participants. Values of `participant_ids` may be empty.
    """
    confirmed_centroids = _collect_enrollment_matches(diarizations)
    recurrence_scores = _score_recurrence(diarizations, participant_ids)
    interviews: dict[Path, DiarizedInterview | AudioError] = {}
    for path, diarization in diarizations.items():
        try:
            if len(diarization.speakers) == 1:
                _validate_not_interviewer(diarization)
                interviewer_index = None
            elif diarization.enrollment_embeddings is None:
                interviewer_index = roles.identify_interviewer_by_recurrence(
                    recurrence_scores[path]
                )
            else:
                interviewer_index = roles.identify_interviewer_by_enrollment(
                    diarization.centroids,
                    diarization.enrollment_embeddings,
                    confirmed_centroids,
                    diarization.speaker_distance,
                )
            interviews[path] = _build_interview(diarization, interviewer_index)
        except AudioError as error:
            interviews[path] = error
    return interviews


def _collect_enrollment_matches(diarizations: Mapping[Path, Diarization]) -> np.ndarray:
    matches: list[np.ndarray] = []
    for diarization in diarizations.values():
        matches.extend(_select_enrollment_matches(diarization))
    return np.array(matches)


def _select_enrollment_matches(diarization: Diarization) -> np.ndarray:
    if diarization.enrollment_embeddings is None:
        return diarization.centroids[:0]
    return roles.select_enrollment_matches(
        diarization.centroids, diarization.enrollment_embeddings, diarization.speaker_distance
    )


def _score_recurrence(
    diarizations: Mapping[Path, Diarization], participant_ids: Mapping[Path, str]
) -> dict[Path, np.ndarray]:
    """Return the recurrence scores of the recordings that have two speakers and no enrollment."""
    paths = [
        path
        for path, diarization in diarizations.items()
        if len(diarization.speakers) == 2 and diarization.enrollment_embeddings is None
    ]
    if not paths:
        return {}
    scores = roles.compute_recurrence_scores(
        np.stack([diarizations[path].centroids for path in paths]),
        [participant_ids[path] for path in paths],
        diarizations[paths[0]].speaker_distance,
    )
    return dict(zip(paths, scores, strict=True))


def _validate_not_interviewer(diarization: Diarization) -> None:
    if len(_select_enrollment_matches(diarization)):
        raise AudioError(f"its one voice matches the {format_option('interviewer')} samples")


def _build_interview(diarization: Diarization, interviewer_index: int | None) -> DiarizedInterview:
    speakers = diarization.speakers
    if interviewer_index is None:
        return DiarizedInterview(diarization.sample_count, {roles.PARTICIPANT: speakers[0]})
    speakers_by_role = {
        roles.PARTICIPANT: speakers[1 - interviewer_index],
        roles.INTERVIEWER: speakers[interviewer_index],
    }
    _validate_kept_speech(*speakers_by_role.values())
    return DiarizedInterview(
        diarization.sample_count, speakers_by_role, diarization.has_third_voice
    )


def _validate_kept_speech(participant: DiarizedSpeaker, interviewer: DiarizedSpeaker) -> None:
    """Raise AudioError if the turns of `participant` are too little of the recording's speech."""
    speech_fraction = participant.cluster.speech_fraction
    if speech_fraction < _MIN_PARTICIPANT_FRACTION:
        raise AudioError(f"only {speech_fraction:.1%} of its speech is clearly the participant's")
    kept_fraction = speech_fraction / (1 - interviewer.cluster.speech_fraction)
    if kept_fraction < _MIN_KEPT_FRACTION:
        raise AudioError(
            f"only {kept_fraction:.0%} of the speech that is not the interviewer's is clearly "
            "the participant's"
        )
