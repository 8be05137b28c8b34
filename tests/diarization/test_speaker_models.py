"""`segment` uses and records the speaker model that it is given."""

import numpy as np
import pytest
from conversations import (
    concatenate_clips,
    read_turns,
    score_turns,
    synthesize_conversation,
    write_wav,
)

import embedstore
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.waveform import Waveform
from embedstore.corpora.turn_provenance import read_diarization_settings
from embedstore.diarization.interviews import diarize_interview
from embedstore.diarization.speaker_embedding import extract_enrollment_windows
from embedstore.diarization.speaker_models import load_speaker_model
from embedstore.errors import ModelError
from helpers.files import write_file


@pytest.mark.slow
def test_campplus_diarization_is_repeatable_from_its_provenance(
    speech_paths_by_speaker, campplus_checkpoint, tmp_path
):
    interviewer_paths = speech_paths_by_speaker["librispeech-2609"]
    clips = [speech_paths_by_speaker["librispeech-3080"], interviewer_paths[1:]]
    conversation = synthesize_conversation(clips, seed=0, seconds=30)
    enrollment = concatenate_clips(interviewer_paths[:1])
    embedstore.segment(
        conversation.save(tmp_path / "visit.wav"),
        tmp_path / "turns",
        interviewer=write_wav(tmp_path / "sample.wav", enrollment),
        speaker_model=campplus_checkpoint,
    )
    turns = read_turns(tmp_path / "turns/visit.rttm")
    correct_seconds, selected_seconds, expected_seconds = score_turns(conversation, turns)
    assert correct_seconds / selected_seconds > 0.98
    assert correct_seconds / expected_seconds > 0.9

    settings = read_diarization_settings(tmp_path / "turns/visit.rttm")
    assert settings["speaker_model"] == str(campplus_checkpoint)
    model = load_speaker_model(settings["speaker_model"])
    assert model.weights_digest == settings["weights_digest"]
    enrollments = [extract_enrollment_windows(Waveform.from_samples(enrollment))]
    interview = diarize_interview(Waveform.from_samples(conversation.samples), enrollments, model)
    repeated_turns = interview.speakers_by_role["participant"].cluster.turns
    np.testing.assert_allclose(np.divide(repeated_turns, SAMPLE_RATE), turns, atol=0.1)


@pytest.mark.parametrize("name", ["wav2vec2-base", "mfcc", "missing.pt"])
def test_other_encoders_are_not_speaker_models(name):
    with pytest.raises(ModelError, match="must be resemblyzer, campplus or the file"):
        load_speaker_model(name)


def test_file_that_is_not_a_checkpoint_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"notes\.pt"):
        load_speaker_model(write_file(tmp_path / "notes.pt", "not weights"))
