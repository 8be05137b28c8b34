"""Parsing each turn file format, and selecting the participant's turns."""

import json

import numpy as np
import pytest

from embedstore import SourceError, UsageError
from embedstore.corpora import turns
from helpers.audio import estimate_pitches, make_tone_sequence, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note
from helpers.turns import format_textgrid, list_turn_spans

TONES = [(index, index + 1, 1000 + 100 * index) for index in range(6)]


ELAN_XML = """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT FORMAT="3.0"><HEADER TIME_UNITS="milliseconds">
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/films/camera.mp4" MIME_TYPE="video/mp4"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/study/p1.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="500"/>
</HEADER><TIME_ORDER><TIME_SLOT TIME_SLOT_ID="a" TIME_VALUE="0"/><TIME_SLOT TIME_SLOT_ID="x"/>
<TIME_SLOT TIME_SLOT_ID="b" TIME_VALUE="1500"/><TIME_SLOT TIME_SLOT_ID="c" TIME_VALUE="3500"/>
</TIME_ORDER><TIER TIER_ID="Dr Ay"><ANNOTATION>
<ALIGNABLE_ANNOTATION TIME_SLOT_REF1="a" TIME_SLOT_REF2="b"><ANNOTATION_VALUE>so</ANNOTATION_VALUE>
</ALIGNABLE_ANNOTATION></ANNOTATION></TIER><TIER TIER_ID="speech@2" PARTICIPANT="Zoë"><ANNOTATION>
<ALIGNABLE_ANNOTATION TIME_SLOT_REF1="b" TIME_SLOT_REF2="c"><ANNOTATION_VALUE/>
</ALIGNABLE_ANNOTATION></ANNOTATION></TIER><TIER TIER_ID="words" PARENT_REF="speech@2"><ANNOTATION>
<ALIGNABLE_ANNOTATION TIME_SLOT_REF1="b" TIME_SLOT_REF2="c"/></ANNOTATION></TIER>
</ANNOTATION_DOCUMENT>"""
WHISPER_WORDS = [
    {"word": "so", "start": 0.5, "end": 2, "speaker": "Dr Ay"},
    {"word": "12"},
    {"word": "très", "start": 2, "end": 3, "speaker": "Zoë"},
    {"word": "bien", "start": 3, "end": 4, "speaker": "Zoë"},
]
# In each file, Zoë speaks from 2 s to 4 s, after another speaker.
CONTENT_BY_FILE_NAME = {
    "p1.rttm": "SPEAKER p1 1 0 2 <NA> <NA> Dr Ay <NA>\nSPEAKER p1 1 2 2 <NA> <NA> Zoë 0.9 <NA>",
    "p1.TextGrid": format_textgrid(
        Ay=[(-1, "2e0", 'a "b" = 3\n! xmax = 9')],
        Zoë=[(0, "1.5e-05", ""), (0, 2, "sil"), (2, 4, "très")],
        bell=[(3, "ring")],
    ),
    "p1.eaf": ELAN_XML,
    "p1.cha": "@UTF8\n@Begin\n@Participants:\tINV Investigator,\n\tPAR Marie Zoë\n"
    "@Media:\tp1, audio\n*INV:\tso . \x150_2000\x15\n*PAR:\ttrès \x152000_2500\x15\n"
    "\tbien . \x152500_4000\x15\n%wor:\ttrès \x150_5000\x15\n*PAR:\tuntimed .\n@End",
    "p1_labels.txt": "0.000000\t2.000000\tDr Ay\n\\\t100.0\t900.0\n2,000\t4,000\tZoë\n5\t5\tx",
    "p1.srt": "1\n00:00:00,000 --> 00:00:02,000\n[Dr Ay]: so\n\n2\n00:00:02,000 --> 00:00:04,000\n"
    "<i>[Zoë]: Je suis très fatiguée</i>\ndepuis l'été dernier, à cause du travail.\n",
    "p1.transcript.vtt": "WEBVTT\n\n1\n00:00:00.000 --> 00:00:02.000\nAy, Dr (she/her): at 9:30\n\n"
    "2\n00:00:02.000 --> 00:00:04.000\nZoë: one thing: très bien\n",
    "p1.vtt": "WEBVTT\n\nNOTE by Teams\n\n0:0:0.0 --> 0:0:1.60\n<v Dr Ay>so</v>\n\nf3a/1-0\n"
    "0:0:2.0 --> 0:0:4.0 align:start\n<v.loud Zoë>très\nbien</v>\n",
    "p1.csv": '"","speaker","begin","end"\n"1","Dr Ay",0,2000\n"2","Zoë",2000,4000\n',
    "p1.tsv": "Turns\nonset\tduration\ttext\n0:00\t0:02\tDr Ay: so\n0:02\t0:02\tZoë: très bien",
    "p1.aud": "0.0\t2.0\t[[Dr Ay]]so\n2.0\t4.0\t[[Zoë]]très bien",
    "p1.txt": "[00:00.000 --> 00:02.000] [Dr Ay]: so\n[00:02.000 --> 00:04.000] [Zoë]: très bien",
    "p1.wav.json": json.dumps(
        {"segments": [{"start": 0.5, "end": 4, "speaker": "Zoë", "words": WHISPER_WORDS}]},
        ensure_ascii=False,
        indent=1,
    ),
}


@pytest.fixture
def recording_path(corpus):
    return write_audio(corpus / "p1.wav", make_tone_sequence(6, TONES))


@pytest.mark.parametrize("filename", CONTENT_BY_FILE_NAME)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_each_format_is_read_in_each_encoding(corpus, recording_path, filename, encoding, newline):
    write_file(
        corpus / filename, CONTENT_BY_FILE_NAME[filename].replace("\n", newline).encode(encoding)
    )
    with pytest.raises(SourceError, match="Choose with `speaker="):
        list_turn_spans(corpus)
    assert list_turn_spans(corpus, speaker="zoe\u0308").boundaries == [[2, 4]]
    assert list_turn_spans(corpus / filename, speaker="Zoë").boundaries == [[2, 4]]


def test_teams_unpadded_milliseconds_are_parsed(tmp_path):
    path = write_file(tmp_path / "a.vtt", CONTENT_BY_FILE_NAME["p1.vtt"])
    first_turn = turns.read_turns(path)[0][0]
    assert first_turn.end == 1.06


def test_selector_may_contain_a_comma(corpus, recording_path):
    write_file(corpus / "p1.vtt", CONTENT_BY_FILE_NAME["p1.transcript.vtt"])
    assert list_turn_spans(corpus, speaker="Ay, Dr (she/her)").boundaries == [[0, 2]]


def test_subtitles_without_speakers_warn_about_the_interviewer(corpus, recording_path):
    cues = ["so", "one thing: this", "yes"]
    lines = (
        f"00:00:0{index},000 --> 00:00:0{index + 1},000\n{text}\n"
        for index, text in enumerate(cues)
    )
    write_file(corpus / "p1.srt", "\n".join(lines))
    boundaries, segments, result = list_turn_spans(corpus)
    assert boundaries == [[0, 1], [1, 2], [2, 3]]
    assert set(segments["speaker"]) == {""}
    assert has_note(result, "an interviewer may be among them")


def test_turn_file_with_speaker_names_is_preferred(corpus, recording_path):
    write_file(corpus / "p1.srt", CONTENT_BY_FILE_NAME["p1.srt"])
    write_file(corpus / "p1.json", json.dumps({"text": "so", "segments": [{"start": 0, "end": 5}]}))
    write_file(corpus / "p1.txt", "so, très bien")
    boundaries, _, result = list_turn_spans(corpus, speaker="Zoë")
    assert boundaries == [[2, 4]]
    assert has_note(result, "p1.json for p1.srt")


def test_transcript_that_names_another_recording_is_rejected(corpus, recording_path):
    write_audio(corpus / "p2.wav", make_tone_sequence(6, TONES, 2))
    write_file(corpus / "p2.cha", CONTENT_BY_FILE_NAME["p1.cha"])
    with pytest.raises(SourceError, match=r"named after p2\.wav, but says that it is about p1"):
        list_turn_spans(corpus, speaker="PAR")


def test_rttm_names_may_have_spaces_and_overlapped_speaker_is_skipped(corpus):
    write_audio(corpus / "visit 1 2.wav", make_tone_sequence(6, TONES))
    turn_fields = (("0 4", "Speaker 1"), ("2 0.5", "C"), ("4 2", "Speaker 2"))
    lines = (
        f"SPEAKER visit 1 2 1 {times} <NA> <NA> {speaker} <NA> <NA>"
        for times, speaker in turn_fields
    )
    boundaries, segments, result = list_turn_spans(
        write_file(corpus / "all.rttm", "\n".join(lines)), speaker="all"
    )
    assert boundaries == [[0, 2, 2.5, 4], [4, 6]]
    assert segments["speaker"].tolist() == ["Speaker 1", "Speaker 2"]
    assert has_note(result, "C in visit 1 2.wav")


@pytest.mark.parametrize(
    ("channel_field", "expected_channel"), [("0", -1), ("1", -1), ("2", 1), ("B", 1)]
)
def test_single_rttm_channel_is_mapped(corpus, recording_path, channel_field, expected_channel):
    write_file(corpus / "p1.rttm", f"SPEAKER p1 {channel_field} 0 2 <NA> <NA> x <NA> <NA>")
    assert list_turn_spans(corpus).segments["channel"].tolist() == [expected_channel]


SILENCE_INTERVALS = [(-1, 1, "sounding"), (1, 3, "silent"), (3, 6, "sounding")]


@pytest.mark.parametrize(
    ("tiers", "speaker", "expected"),
    [
        ({"silences": SILENCE_INTERVALS}, None, [[0, 1], [3, 6]]),
        ({"silences": SILENCE_INTERVALS, "Anna": [(3, 5, "yes")]}, None, [[3, 5]]),
        ({"speaker": [(0, 2, "INV"), (2, 4, "PAR")], "words": [(0, 4, "a b")]}, "PAR", [[2, 4]]),
        ({"Mary": [(0, 2, "Ben: so"), (2, 4, "Anna: yes")]}, "Anna", [[2, 4]]),
        ({"Mary": [(0, 2, "Ben"), (2, 4, "Anna"), (4, 5, "Ben")]}, "Anna", [[2, 4]]),
        ({"Patient": [(0, 2, "yes"), (2, 4, "no"), (4, 5, "no")]}, None, [[0, 2], [2, 4], [4, 5]]),
    ],
)
def test_tiers_are_resolved_to_speakers(corpus, recording_path, tiers, speaker, expected):
    write_file(corpus / "p1.TextGrid", format_textgrid(**tiers))
    assert list_turn_spans(corpus, speaker=speaker).boundaries == expected
    if speaker:
        with pytest.raises(SourceError, match="Choose with `speaker="):
            list_turn_spans(corpus)


def test_overlap_is_kept_on_a_separate_channel(corpus, extract, get_encoder_inputs):
    write_file(
        corpus / "a.wav",
        np.stack([make_tone_sequence(6, [(0, 3, 300)]), make_tone_sequence(6, TONES)], 1),
    )
    write_file(corpus / "a.TextGrid", format_textgrid(A=[(0, 3, "so")], B=[(2, 6.4, "yes")]))
    extract(corpus, speaker="B", channel="right")
    assert estimate_pitches(get_encoder_inputs()[0], 1) == [1200, 1300, 1400, 1500]


@pytest.fixture
def turns_directory(corpus, tmp_path):
    for number in (1, 2):
        write_audio(corpus / f"v{number}.wav", make_tone_sequence(6, TONES, number))
        lines = (
            f"SPEAKER v{number} 1 {2 * index} 2 <NA> <NA> SPEAKER_0{index} <NA>" for index in (0, 1)
        )
        write_file(tmp_path / f"diarised/v{number}.rttm", "\n".join(lines))
    return tmp_path / "diarised"


@pytest.mark.parametrize(
    ("header", "expected_speakers"),
    [("path,role,speaker", ["P1", "P2"]), ("Recording;Speaker;Site", ["-", "-"])],
)
def test_speaker_table_selects_each_participant(
    corpus, turns_directory, store, tiny_model, read_column, header, expected_speakers
):
    rows = "\nv1,SPEAKER_01,P1\nv2.wav,speaker_00,P2".replace(",", ";" if ";" in header else ",")
    table = write_file(turns_directory.parent / "speakers.csv", header + rows)
    result = run_cli(
        "extract",
        corpus,
        store,
        "--model",
        tiny_model,
        "--turns",
        turns_directory,
        "--speaker",
        table,
    )
    assert result.exit_code == 0
    assert read_column("start") == [2, 0]
    assert read_column("speaker") == expected_speakers


def test_speaker_table_with_two_rows_for_a_recording_is_rejected(corpus, turns_directory):
    table = write_file(
        corpus / "speakers.csv", "path,speaker,role\nv1,SPEAKER_00,doctor\nv1,SPEAKER_01,ill"
    )
    with pytest.raises(SourceError, match="Give each recording one row"):
        list_turn_spans(corpus, turns=turns_directory, speaker=table)


def test_manifest_is_combined_with_a_turns_directory(corpus, turns_directory):
    table = write_file(corpus / "m.csv", "path,speaker,role,phq\nv2.wav,P2,SPEAKER_01,9")
    boundaries, segments, _ = list_turn_spans(table, turns=turns_directory)
    assert boundaries == [[2, 4]]
    assert segments[["speaker", "label:phq"]].values.tolist() == [["P2", "9"]]
    assert list_turn_spans(
        corpus / "v1.wav", turns=turns_directory, speaker="SPEAKER_00"
    ).boundaries == [[0, 2]]
    with pytest.raises(UsageError, match="lists whole recordings"):
        list_turn_spans(write_file(table, "path,start\nv2.wav,1"), turns=turns_directory)


def test_unused_adjacent_turn_files_are_reported(corpus, recording_path, extract, read_column):
    extract(corpus)
    write_file(corpus / "p1.cha", CONTENT_BY_FILE_NAME["p1.cha"].replace("*INV", "%com"))
    for source in (recording_path, write_file(corpus / "m.csv", "path\np1.wav")):
        with pytest.raises(SourceError, match=r"encoded whole.*turns=.*corpus="):
            list_turn_spans(source)
    with pytest.raises(SourceError, match="corpus='turns'"):
        extract(corpus)
    assert has_note(extract(corpus, corpus="folder"), "'p1.cha'")
    extract(corpus, corpus="turns")
    assert read_column("start") == [2]


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("p1.TextGrid", b"ooBinaryFile\x08TextGrid", "Save as text file"),
        ("p1.TextGrid", CONTENT_BY_FILE_NAME["p1.TextGrid"][:-30], "ends early"),
        ("p1.eaf", ELAN_XML[:-30], "cannot be read as an ELAN file"),
        ("p1.json", '{"segments": [{"start": 0, "end": 1e99}]}', "cannot be read as Whisper"),
        ("p1.txt", "0\t1\ta\nthen words", "line 2"),
    ],
)
def test_corrupt_turn_file_raises_source_error(corpus, recording_path, filename, content, message):
    write_file(corpus / filename, content)
    with pytest.raises(SourceError, match=message):
        list_turn_spans(corpus)
