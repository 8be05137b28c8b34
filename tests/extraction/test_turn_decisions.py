"""Decisions about turn files reach `extract`, and survive another `segment`."""

import shutil

import pytest

import embedstore
from embedstore import SourceError, UsageError
from embedstore.corpora.turn_provenance import get_provenance_path, read_diarization_settings
from embedstore.diarization.review_page import describe_speaker
from embedstore.extraction.review_listing import read_review_listing
from embedstore.extraction.turn_decisions import TurnFileState, apply_review_action
from helpers.diarized import (
    HIGH_TURNS,
    LOW_TURNS,
    read_participant_turns,
    segment_with_result,
    write_two_tone_recording,
)
from helpers.results import has_note

# The same speakers, as another model finds them.
NEW_LOW_TURNS = [(0.25, 1.0), (2.0, 3.0)]
NEW_HIGH_TURNS = [(1.25, 2.0), (3.0, 4.0)]
MIXED_TURNS = ([(0.0, 2.0)], [(2.0, 4.0)])


@pytest.fixture
def turns(corpus, tmp_path):
    for name in ("a/participant.wav", "b/visit.wav"):
        write_two_tone_recording(corpus / name)
    segment_with_result(corpus, tmp_path / "turns")
    return tmp_path / "turns"


@pytest.fixture
def rttm_path(turns):
    return turns / "a/participant.rttm"


def apply_action(path, action):
    apply_review_action(path, action, TurnFileState.from_path(path).version)


def test_decisions_reach_an_existing_store(corpus, turns, rttm_path, extract, store):
    options = {"turns": turns, "speaker": "participant", "pattern": "{speaker}/*.wav"}
    extract(corpus, **options)
    apply_action(rttm_path, "swap")
    apply_action(turns / "b/visit.rttm", "exclude")
    extract(corpus, **options)
    segments = embedstore.open(store).segments
    assert set(segments["speaker"]) == {"a"}
    assert list(zip(segments["start"], segments["end"], strict=True)) == HIGH_TURNS


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_swap_follows_the_voice_into_another_result(corpus, turns, rttm_path, order, force):
    apply_action(rttm_path, "swap")
    new_turns = [NEW_LOW_TURNS, NEW_HIGH_TURNS][::order]
    segment_with_result(corpus, turns, new_turns, speaker_model="other", force=force)
    assert read_participant_turns(rttm_path) == NEW_HIGH_TURNS
    assert read_diarization_settings(rttm_path)["speaker_model"] == "other"
    segment_with_result(corpus, turns)
    assert read_participant_turns(rttm_path) == HIGH_TURNS
    apply_action(rttm_path, "swap")
    assert read_participant_turns(rttm_path) == LOW_TURNS


@pytest.mark.parametrize("new_turns", [MIXED_TURNS, [[(0.0, 4.0)]]])
def test_swapped_file_is_kept_if_the_new_speakers_differ(corpus, turns, rttm_path, new_turns):
    apply_action(rttm_path, "swap")
    assert has_note(segment_with_result(corpus, turns, new_turns), "Kept 1 RTTM file")
    assert read_participant_turns(rttm_path) == HIGH_TURNS


def test_unchanged_file_is_replaced_with_a_warning_if_its_roles_change(corpus, turns, rttm_path):
    result = segment_with_result(corpus, turns, (NEW_LOW_TURNS, NEW_HIGH_TURNS))
    assert not has_note(result, "other roles")
    assert read_participant_turns(rttm_path) == NEW_LOW_TURNS
    assert has_note(segment_with_result(corpus, turns, (HIGH_TURNS, LOW_TURNS)), "other roles")


@pytest.mark.parametrize("force", [False, True])
def test_exclusion_survives_and_can_be_undone(corpus, turns, rttm_path, force):
    apply_action(rttm_path, "swap")
    apply_action(rttm_path, "exclude")
    result = segment_with_result(corpus, turns, (NEW_LOW_TURNS, NEW_HIGH_TURNS), force=force)
    assert not rttm_path.exists()
    assert len(result["recordings"]) == 1
    apply_action(rttm_path, "include")
    assert read_participant_turns(rttm_path) == NEW_HIGH_TURNS


def test_deleted_files_and_directories_stay_deleted(corpus, turns, rttm_path):
    rttm_path.unlink()
    shutil.rmtree(turns / "b")
    assert has_note(segment_with_result(corpus, turns), "excluded or deleted")
    assert list(turns.rglob("*.rttm")) == []
    apply_action(rttm_path, "include")
    assert read_participant_turns(rttm_path) == LOW_TURNS
    segment_with_result(corpus, turns, force=True)
    assert (turns / "b/visit.rttm").exists()


def test_manual_edits_survive_a_swap_and_another_result(corpus, turns, rttm_path):
    lines = rttm_path.read_bytes().splitlines()
    edited_content = b"\r\n".join([b";; checked", *lines[:3], b""])
    rttm_path.write_bytes(edited_content)
    rttm_path.chmod(0o600)
    apply_action(rttm_path, "swap")
    segment_with_result(corpus, turns, (NEW_LOW_TURNS, NEW_HIGH_TURNS), speaker_model="other")
    assert read_participant_turns(rttm_path) == HIGH_TURNS[:1]
    assert read_diarization_settings(rttm_path)["speaker_model"] != "other"
    apply_action(rttm_path, "swap")
    assert rttm_path.read_bytes() == edited_content
    assert rttm_path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("names", [("participant", "interviewer"), ("interviewer", "participant")])
def test_extract_rejects_two_speakers_under_one_name(corpus, turns, extract, names):
    path = turns / "b/visit.rttm"
    path.write_text(path.read_text().replace(*names).replace(*names[::-1]))
    with pytest.raises(SourceError, match=r"same name in .*visit\.rttm"):
        extract(corpus, turns=turns, speaker="participant")
    assert "same name" in read_review_listing(turns)["recordings"][1]["problem"]
    apply_action(path, "reset")
    assert read_participant_turns(path) == LOW_TURNS


def test_extract_accepts_a_file_without_the_interviewers_lines(corpus, turns, extract):
    path = turns / "b/visit.rttm"
    path.write_text("\n".join(path.read_text().splitlines()[::2]))
    assert extract(corpus, turns=turns, speaker="participant")["segments"] == 4
    with pytest.raises(UsageError, match="no interviewer"):
        apply_action(path, "swap")


def test_decisions_in_a_released_directory_are_kept(corpus, turns, rttm_path):
    apply_action(rttm_path, "swap")
    (turns / "b/visit.rttm").unlink()
    (turns / ".index.json").unlink()
    for path in (rttm_path, turns / "b/visit.rttm"):
        sidecar_path = get_provenance_path(path)
        sidecar_path.write_bytes(sidecar_path.read_bytes().splitlines()[0])
    with pytest.raises(SourceError, match="earlier version"):
        embedstore.review(turns)
    segment_with_result(corpus, turns)
    swapped_entry, deleted_entry = read_review_listing(turns)["recordings"]
    assert swapped_entry["edit_status"] == "swapped"
    assert deleted_entry["is_excluded"]


def test_output_is_private_and_has_no_audio(turns):
    assert turns.stat().st_mode & 0o077 == 0
    assert (turns / "check.html").stat().st_mode & 0o077 == 0
    assert sum(path.stat().st_size for path in turns.rglob("*") if path.is_file()) < 20_000


def test_timeline_is_the_fraction_of_each_bin_that_has_speech():
    speaker = describe_speaker("participant", [(0, 90), (120, 150), (10_710, 10_800)], 10_800)
    assert speaker["timeline"] == "93" + "0" * 117 + "9"
