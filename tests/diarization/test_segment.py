"""`segment` finds the participant's turns, or skips the recording with a reason."""

import re
from pathlib import Path
from typing import NamedTuple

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
from embedstore import SourceError, UsageError
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note

PARTICIPANT_IDS = ("3080", "2033", "1998", "2414")
INTERVIEWER_ID = "2609"


class InterviewCorpus(NamedTuple):
    audio_directory: Path
    enrollment_path: Path
    conversations_by_participant: dict


@pytest.fixture(scope="module")
def clips_by_speaker(speech_paths_by_speaker):
    return {
        speaker.removeprefix("librispeech-"): paths
        for speaker, paths in speech_paths_by_speaker.items()
    }


@pytest.fixture(scope="module")
def interviews(clips_by_speaker, tmp_path_factory):
    """Four interviews by one interviewer, who dominates the first and says little in the second.

    The third is reverberant.
    """
    directory = tmp_path_factory.mktemp("interviews")
    interviewer_clips = clips_by_speaker[INTERVIEWER_ID]
    conversations = {}
    for index, participant in enumerate(PARTICIPANT_IDS):
        clips = [
            clips_by_speaker[participant][: 3 if index == 0 else 10],
            interviewer_clips[2 : 4 if index == 1 else 10],
        ]
        conversations[participant] = synthesize_conversation(
            clips, seed=index, seconds=50, room=index == 2
        )
        conversations[participant].save(directory / f"audio/{participant}/first visit.wav")
    enrollment_path = write_wav(directory / "sample.wav", concatenate_clips(interviewer_clips[:2]))
    return InterviewCorpus(directory / "audio", enrollment_path, conversations)


def assert_turns_are_accurate(output_directory, interviews):
    scores = [
        score_turns(conversation, read_turns(output_directory / f"{participant}/first visit.rttm"))
        for participant, conversation in interviews.conversations_by_participant.items()
    ]
    correct_lengths, selected_lengths, reference_lengths = np.transpose(scores)
    assert correct_lengths.sum() / selected_lengths.sum() > 0.98
    assert (correct_lengths / reference_lengths).min() > 0.8


def test_diarized_turns_are_used_by_extract_and_predict(
    interviews, extract, store, tmp_path, monkeypatch
):
    # The synthetic interviews reuse the interviewer's clips, which must not link the participants.
    monkeypatch.setattr("embedstore.search.copies.shared_audio._MIN_MATCHED_SECONDS", np.inf)
    audio_directory, enrollment_path, _ = interviews
    output_directory = tmp_path / "turns"
    command = run_cli(
        "segment", audio_directory, output_directory, "--interviewer", enrollment_path
    )
    assert command.exit_code == 0
    assert_turns_are_accurate(output_directory, interviews)
    page_path = output_directory / "check.html"
    assert page_path.read_text().count('"excerpts":') == 8
    assert re.findall("https?:", page_path.read_text()) == []
    assert page_path.stat().st_mode & 0o077 == 0

    turn_options = {"turns": output_directory, "speaker": "participant"}
    labels = write_file(tmp_path / "l.csv", "speaker,kind\n3080,a\n2033,b\n1998,a\n2414,b")
    extract(audio_directory, pattern="{speaker}/*.wav", labels=labels, **turn_options)
    segments = embedstore.open(store).segments
    expected_turns = read_turns(output_directory / "2033/first visit.rttm")
    stored_turns = segments[segments["speaker"] == "2033"][["start", "end"]]
    np.testing.assert_allclose(stored_turns, expected_turns)

    run = embedstore.train(store, target="kind", heads="ridge", layers=1, folds=2, repeats=1)["run"]
    audio_path = audio_directory / "2033/first visit.wav"
    with pytest.raises(SourceError, match=r"embedstore\.segment"):
        embedstore.predict(run, audio_path)
    (prediction,) = embedstore.predict(run, audio_path, **turn_options)["predictions"]
    assert prediction["segments"] == len(expected_turns)


def test_recurring_speaker_is_the_interviewer_and_edited_files_are_kept(interviews, tmp_path):
    edited_path = write_file(tmp_path / "2033/first visit.rttm", "edited")
    assert has_note(embedstore.segment(interviews.audio_directory, tmp_path), "force=True")
    assert edited_path.read_text() == "edited"
    embedstore.segment(interviews.audio_directory, tmp_path, pattern="{speaker}/*.wav", force=True)
    assert_turns_are_accurate(tmp_path, interviews)


def test_turns_are_not_shared_between_recordings_with_the_same_name(interviews, extract, tmp_path):
    first_path = interviews.audio_directory / PARTICIPANT_IDS[0] / "first visit.wav"
    second_path = interviews.audio_directory / PARTICIPANT_IDS[1] / "first visit.wav"
    embedstore.segment(first_path, tmp_path, interviewer=interviews.enrollment_path)
    result = embedstore.segment(second_path, tmp_path, interviewer=interviews.enrollment_path)
    assert "another recording" in result["skipped"][0]["reason"]
    with pytest.raises(SourceError, match="another recording"):
        extract(second_path, turns=tmp_path, speaker="participant")
    assert embedstore.segment(first_path, tmp_path, speakers=1, force=True)["skipped"]
    assert read_turns(tmp_path / "first visit.rttm")


def test_unreliable_recordings_are_skipped_with_a_reason(
    clips_by_speaker, interviews, corpus, tmp_path
):
    speakers_by_stem = {
        "one": ["533"],
        "three": [INTERVIEWER_ID, "533", "3005"],
        "<i>other": ["533", "3005"],
    }
    for stem, speakers in speakers_by_stem.items():
        clips = [clips_by_speaker[speaker][2:] for speaker in speakers]
        synthesize_conversation(clips, seed=1, seconds=60).save(corpus / f"{stem}.wav")
    write_audio(corpus / "noise.wav", make_noise(3))
    write_file(corpus / "corrupt.wav", "no audio")
    output_directory = tmp_path / "out"
    result = embedstore.segment(corpus, output_directory, interviewer=interviews.enrollment_path)
    reasons = {Path(skipped["path"]).stem: skipped["reason"] for skipped in result["skipped"]}
    assert "one voice" in reasons["one"]
    assert "three" in reasons["three"]
    assert "neither" in reasons["<i>other"]
    assert "no speech" in reasons["noise"]
    assert len(reasons) == 5
    assert list(output_directory.glob("*.rttm")) == []
    assert r"\u003ci>other" in Path(result["page"]).read_text()

    one_speaker_command = ("segment", "--speakers", 1)
    assert run_cli(*one_speaker_command, corpus / "one.wav", output_directory).exit_code == 0
    assert read_turns(output_directory / "one.rttm")
    assert run_cli(*one_speaker_command, corpus / "<i>other.wav", output_directory).exit_code == 3
    with pytest.raises(UsageError, match="`interviewer`"):
        embedstore.segment(corpus / "one.wav", output_directory)
    with pytest.raises(SourceError, match="no speech"):
        embedstore.segment(corpus, output_directory, interviewer=corpus / "noise.wav")
