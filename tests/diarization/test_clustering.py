"""Clustering of synthetic speaker embeddings, in which each turn has a known voice."""

import numpy as np
import pytest

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import intersect_intervals, sum_lengths
from embedstore.diarization.clustering import SpeakerCluster, cluster_speakers
from embedstore.diarization.interviews import Diarization, DiarizedSpeaker, assign_roles
from embedstore.diarization.speaker_embedding import (
    SPEAKER_WINDOW_LENGTH,
    SpeechWindowEmbeddings,
    list_windows,
)
from embedstore.embedding.arrays import normalize_l2
from embedstore.errors import AudioError
from helpers.diarized import segment_with_result, write_two_tone_recording
from helpers.results import has_note

TURN_LENGTH = 4 * SAMPLE_RATE
EMBEDDING_DIM = 64
# A script has a letter for each turn: I is the interviewer, P the participant, T a third person,
# and Q a voice that is 0.65 speaker distances from P.
VOICE_OFFSETS = {"I": [1, 0, 0, 0], "P": [0, 1, 0, 0], "T": [0, 0, 1, 0], "Q": [0, 0.35, 0, 0.937]}


class SyntheticRecording:
    def __init__(self, script, speaker_distance=0.3, pause_length=SAMPLE_RATE // 2):
        self._rng = np.random.default_rng(0)
        self._speaker_distance = speaker_distance
        self._script = script
        starts = [index * (TURN_LENGTH + pause_length) for index in range(len(script))]
        self._turns = [(start, start + TURN_LENGTH) for start in starts]
        sample_count = self._turns[-1][1]
        intervals = self._turns if pause_length else [(0, sample_count)]
        windows = list_windows(intervals, SPEAKER_WINDOW_LENGTH, SPEAKER_WINDOW_LENGTH // 2)
        self.speech = SpeechWindowEmbeddings(
            sample_count=sample_count,
            speech_intervals=intervals,
            windows=np.array(windows),
            embeddings=self.embed_windows(windows),
            spectral_tilt_db=np.zeros(len(windows)),
            speaker_distance=speaker_distance,
            min_vote=0.15,
        )

    def make_voice(self, letter):
        """Return a unit vector: a component that all voices share, and that of `letter`."""
        voice = np.zeros(EMBEDDING_DIM)
        voice[0] = (1 - self._speaker_distance) ** 0.5
        voice[1:5] = np.multiply(VOICE_OFFSETS[letter], self._speaker_distance**0.5)
        return voice

    def embed_windows(self, windows):
        """Return for each window the voice that is in most of it, with noise."""
        voices = []
        for window in windows:
            lengths = [sum_lengths(intersect_intervals(window, [turn])) for turn in self._turns]
            voices.append(self.make_voice(self._script[np.argmax(lengths)]))
        return normalize_l2(voices + self._rng.normal(0, 0.05, (len(windows), EMBEDDING_DIM)))

    def find_speakers(self, enrolled="I", embed_windows=None):
        enrollments = (
            np.stack([self.make_voice(letter) for letter in enrolled]) if enrolled else None
        )
        return cluster_speakers(self.speech, 2, enrollments, embed_windows)

    def measure_coverage(self, clustering, letter):
        """Return the fraction of the speech of `letter` that is in the participant's turns."""
        participant = min(
            clustering.speakers, key=lambda speaker: speaker.centroid @ self.make_voice("I")
        )
        turns = [
            turn for turn, voice in zip(self._turns, self._script, strict=True) if voice == letter
        ]
        parts = [part for turn in turns for part in intersect_intervals(turn, participant.turns)]
        return sum_lengths(parts) / sum_lengths(turns)


@pytest.mark.parametrize("speaker_distance", [0.3, 0.6])
@pytest.mark.parametrize("enrolled", ["I", "TI", ""])
def test_participant_whose_microphone_changes_is_one_speaker(speaker_distance, enrolled):
    recording = SyntheticRecording("IP" * 6 + "IQ" * 6, speaker_distance)
    clustering = recording.find_speakers(enrolled)
    assert recording.measure_coverage(clustering, "P") > 0.95
    assert recording.measure_coverage(clustering, "Q") > 0.95
    assert recording.measure_coverage(clustering, "I") == 0
    assert not clustering.has_third_voice


@pytest.mark.parametrize("script", ["IPT" * 6, "IPQ" * 6, "IP" * 5 + "IT" * 5])
@pytest.mark.parametrize("enrolled", ["I", ""])
def test_third_voice_that_could_be_the_participant_is_rejected(script, enrolled):
    with pytest.raises(AudioError, match="three voices"):
        SyntheticRecording(script).find_speakers(enrolled)


def test_third_voice_that_says_little_is_left_out_and_reported():
    recording = SyntheticRecording("IPIPIPIPT" * 3)
    clustering = recording.find_speakers()
    assert recording.measure_coverage(clustering, "P") > 0.95
    assert recording.measure_coverage(clustering, "T") == 0
    assert clustering.has_third_voice


@pytest.mark.parametrize("has_third_voice", [True, False])
def test_segment_names_the_recordings_with_a_third_voice(has_third_voice, corpus, tmp_path):
    for name in ("first.wav", "second.wav"):
        write_two_tone_recording(corpus / name)
    result = segment_with_result(corpus, tmp_path / "turns", has_third_voice=has_third_voice)
    assert has_note(result, "third voice") == has_third_voice
    assert has_note(result, "second.wav") == has_third_voice


@pytest.mark.parametrize("script", ["P" * 12, "I" * 12, "P" * 6 + "Q" * 6])
def test_monologue_is_not_split_into_two_speakers(script):
    recording = SyntheticRecording(script)
    with pytest.raises(AudioError, match="one voice"):
        recording.find_speakers()
    assert len(cluster_speakers(recording.speech, 1).speakers) == 1


def test_short_windows_are_embedded_only_at_changes_of_speaker():
    recording = SyntheticRecording("IIPP" * 4, pause_length=0)
    requested_windows = []

    def embed_windows(windows):
        requested_windows.extend(windows)
        return recording.embed_windows(windows)

    refined_coverage = recording.measure_coverage(recording.find_speakers("I", embed_windows), "I")
    assert refined_coverage < recording.measure_coverage(recording.find_speakers("I"), "I")
    offsets = (np.mean(requested_windows, axis=1) + TURN_LENGTH) % (2 * TURN_LENGTH) - TURN_LENGTH
    assert abs(offsets).max() < SPEAKER_WINDOW_LENGTH


@pytest.mark.parametrize(
    ("participant_fraction", "interviewer_fraction", "reason"),
    [(0.03, 0.96, "only 3.0% of its speech"), (0.2, 0.5, "only 40% of the speech that is not")],
)
def test_recording_of_which_little_is_kept_is_rejected(
    participant_fraction, interviewer_fraction, reason
):
    speakers = [
        DiarizedSpeaker(SpeakerCluster(centroid, [(0, 1)], fraction))
        for centroid, fraction in zip(
            np.eye(2), (interviewer_fraction, participant_fraction), strict=True
        )
    ]
    diarization = Diarization(1, speakers, np.eye(2)[:1], speaker_distance=1, has_third_voice=False)
    assert reason in str(assign_roles({"visit": diarization}, {"visit": ""})["visit"])
