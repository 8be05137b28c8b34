"""Matching turn files to recordings, and reporting the turns that are dropped."""

import json
from pathlib import Path

import numpy as np
import pytest

import embedstore
from embedstore import SourceError
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.results import has_note
from helpers.turns import format_textgrid, list_turn_spans


def format_srt(*texts):
    return "\n".join(
        f"00:00:0{index},000 --> 00:00:0{index + 1},000\n{text}\n"
        for index, text in enumerate(texts)
    )


DIALOGUE_SRT = format_srt("INV: so", "PAR: well")


@pytest.mark.parametrize(
    ("turns_path", "audio_path"),
    [
        ("a/P01/interview.srt", "a/P02/interview.wav"),
        ("t/P01/interview.srt", "a/P02/interview.wav"),
        ("t/Control/fluency/002.srt", "a/Control/cookie/002.wav"),
    ],
)
def test_turns_in_a_conflicting_directory_are_not_matched(corpus, turns_path, audio_path):
    write_file(corpus / turns_path, DIALOGUE_SRT)
    write_audio(corpus / audio_path, make_noise(2))
    with pytest.raises(SourceError, match="found no audio file"):
        list_turn_spans(corpus / "a", turns=corpus / Path(turns_path).parts[0], speaker="PAR")


@pytest.mark.parametrize(
    ("turns_path", "audio_path"),
    [
        ("pyannote3/p1.srt", "audio_16k/p1.wav"),
        ("text/cc/p1.srt", "waves/cc/p1.wav"),
        ("P01/text/talk.srt", "P01/audio/talk.wav"),
        ("GMT1_Recording.transcript.srt", "GMT1_Recording_640x360.wav"),
    ],
)
def test_turns_in_a_separate_directory_are_matched(corpus, turns_path, audio_path):
    write_file(corpus / turns_path, DIALOGUE_SRT)
    write_audio(corpus / audio_path, make_noise(2))
    assert list_turn_spans(corpus, speaker="PAR").boundaries == [[1, 2]]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["Interviewer: so?", "Patient: badly", "I wake", "and I worry"], [[1, 2], [2, 3], [3, 4]]),
        (["Interviewer:so?", "Patient:badly"], [[1, 2]]),
        (
            ["Interviewer: so?", "Patient: a", "Patient: b", "Patient: c Interviewer: oh"],
            [[1, 2], [2, 3]],
        ),
    ],
)
def test_speaker_prefix_variants_are_parsed(corpus, cues, expected):
    write_audio(corpus / "p1.wav", make_noise(4))
    write_file(corpus / "p1.srt", format_srt(*cues).replace("-->", "->"))
    assert list_turn_spans(corpus, speaker="Patient").boundaries == expected


def test_turns_without_a_name_or_times_are_counted(corpus):
    write_audio(corpus / "p1.wav", make_noise(4))
    write_file(corpus / "p1.srt", format_srt("INV: a", "INV: b", "PAR: c", "(door)"))
    write_audio(corpus / "p2.wav", make_noise(4, 1))
    write_file(corpus / "p2.cha", "@Begin\n*PAR:\tyes . \x150_900\x15\n*PAR:\tno .\n")
    result = list_turn_spans(corpus, speaker="PAR").result
    assert has_note(result, "1 turn with no speaker's name, in 'p1.wav'")
    assert has_note(result, "1 turn with no times or no length, in 'p2.cha'")


def test_comment_tiers_and_pauses_are_ignored(corpus):
    write_audio(corpus / "p1.wav", make_noise(6))
    textgrid = format_textgrid(PAR=[(0, 5, "well"), (5, 6, "(.)")], comments=[(1, 2, "unclear")])
    write_file(corpus / "p1.TextGrid", textgrid)
    assert list_turn_spans(corpus, speaker="PAR").boundaries == [[0, 5]]


@pytest.mark.parametrize(("channel_count", "expected"), [(1, [[0, 3]]), (2, [[0, 4]])])
def test_overlap_is_kept_only_in_multichannel_audio(corpus, channel_count, expected):
    write_file(
        corpus / "p1.wav",
        np.stack([make_noise(5, index) for index in range(channel_count)], axis=1),
    )
    write_file(corpus / "p1.TextGrid", format_textgrid(PAR=[(0, 4, "well")], INV=[(3, 5, "so")]))
    assert list_turn_spans(corpus, speaker="PAR", channel="left").boundaries == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [("file,interviewer\np1.wav,INV", "column `role`"), ("path,role", "no rows")],
)
def test_speaker_table_without_roles_is_rejected(corpus, tmp_path, table, message):
    write_audio(corpus / "p1.wav", make_noise(2))
    write_file(corpus / "p1.srt", DIALOGUE_SRT)
    with pytest.raises(SourceError, match=message):
        list_turn_spans(corpus, speaker=write_file(tmp_path / "t.csv", table))


def test_unmatched_turn_file_is_reported(corpus, extract):
    write_file(corpus / "Label Track.txt", "0\t1\tPAR\n")
    assert has_note(extract(write_audio(corpus / "p1.wav", make_noise(1))), "Label Track.txt")


def test_lhotse_cuts_may_reuse_a_supervision_id(corpus):
    source = {
        "type": "file",
        "channels": [0],
        "source": str(write_audio(corpus / "a.wav", make_noise(9))),
    }
    cuts = (
        {"id": name, "start": start, "duration": 2, "type": "MonoCut"}
        | {"recording": {"id": "a", "sources": [source]}}
        | {"supervisions": [{"id": "0", "start": 0, "duration": 2, "speaker": name}]}
        for name, start in (("A", 1), ("B", 5))
    )
    boundaries, segments, _ = list_turn_spans(
        write_file(corpus / "cuts.jsonl", "\n".join(map(json.dumps, cuts)))
    )
    assert boundaries == [[1, 3], [5, 7]]
    assert segments["speaker"].tolist() == ["A", "B"]


def test_kaldi_recordings_that_share_a_file_get_channels(corpus):
    write_file(corpus / "wav.scp", "r-A p1.wav\nr-B p1.wav\nq-B p2.wav")
    write_file(corpus / "segments", "u r-A 0 1\nv r-B 0 1\nw q-B 0 1")
    write_file(corpus / "reco2file_and_channel", "r-A p1 A\nr-B p1 B\nq-B p2 B")
    assert list_turn_spans(corpus).segments["channel"].tolist() == [0, 1, -1]


def test_omitted_option_does_not_discard_turns_or_labels(
    corpus, extract, store, tmp_path, read_column
):
    for name in ("p1", "p2"):
        write_audio(corpus / f"{name}.wav", make_noise(3, int(name[1])))
        line = f"SPEAKER {name} 1 0.5 1 <NA> <NA> participant <NA> <NA>\n"
        write_file(tmp_path / f"turns/{name}.rttm", line)
    extract(corpus, turns=tmp_path / "turns", speaker="participant", pattern="{speaker}.wav")
    embedstore.label(store, write_file(tmp_path / "l.csv", "speaker,phq\np1,3\np2,14"))
    for options in ({}, {"pattern": "{speaker}.wav"}):
        with pytest.raises(SourceError, match="Repeat the `turns`"):
            extract(corpus, **options)
    assert read_column("duration") == [1, 1]
    extract(corpus, corpus="folder", pattern="{speaker}.wav")
    with pytest.raises(SourceError, match="Repeat `pattern="):
        extract(corpus, window=1)
    assert read_column("duration") == [3, 3]
    assert read_column("phq") == [3, 14]


def test_untimed_turns_are_counted_in_files_that_share_a_name(corpus):
    for directory in ("P01", "P02"):
        write_audio(corpus / directory / "a.wav", make_noise(1))
        write_file(corpus / directory / "a.cha", "*PAR:\tyes . \x150_900\x15\n*PAR:\tno .\n")
    assert has_note(list_turn_spans(corpus).result, "2 turns with no times")
