"""Run `segment` with a given result, so that tests of the review need no speaker model."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import embedstore
from embedstore.audio import SAMPLE_RATE
from embedstore.corpora.turns import read_turns
from embedstore.extraction import interview_diarization
from helpers.audio import make_tone, write_audio

LOW_HZ = 200
HIGH_HZ = 400
# A synthetic recording of 4 s alternates between a low and a high tone.
LOW_TURNS = [(0.0, 1.0), (2.0, 3.0)]
HIGH_TURNS = [(1.0, 2.0), (3.0, 4.0)]


def write_two_tone_recording(path):
    return write_audio(path, np.concatenate([make_tone(1, hz) for hz in (LOW_HZ, HIGH_HZ) * 2]))


def make_diarized_interview(*turns_by_speaker, has_third_voice=False):
    """Return a stand-in for a DiarizedInterview, from each role's turns in seconds."""
    speakers_by_role = {}
    for role, turns in zip(("participant", "interviewer"), turns_by_speaker, strict=False):
        intervals = [(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)) for start, end in turns]
        speakers_by_role[role] = SimpleNamespace(
            cluster=SimpleNamespace(turns=intervals),
            turn_seconds=sum(end - start for start, end in turns),
        )
    return SimpleNamespace(
        sample_count=4 * SAMPLE_RATE,
        confidence=0.9,
        speakers_by_role=speakers_by_role,
        has_third_voice=has_third_voice,
    )


def segment_with_result(
    source, out, turns_by_speaker=(LOW_TURNS, HIGH_TURNS), has_third_voice=False, **options
):
    interview = make_diarized_interview(*turns_by_speaker, has_third_voice=has_third_voice)
    with patch.multiple(
        interview_diarization,
        _diarize_recordings=lambda paths, *_: dict.fromkeys(paths, interview),
        load_speaker_model=lambda name: SimpleNamespace(name=name, weights_digest="digest"),
    ):
        return embedstore.segment(source, out, **options)


def read_participant_turns(path):
    turns = read_turns(path).turns
    return [(turn.start, turn.end) for turn in turns if turn.speaker == "participant"]
