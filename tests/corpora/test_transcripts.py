"""Each kind of source gives every segment its own speaker's words."""

import json

import pandas as pd
import pytest

from embedstore.corpora import list_source
from embedstore.corpora.listing import ReadOptions, build_segments
from embedstore.corpora.transcript_columns import move_transcripts, validate_has_words
from embedstore.corpora.transcripts import Transcript, Utterance, list_segment_texts
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.mock_corpora import make_interview, write_daic_session, write_e_daic
from helpers.turns import format_textgrid, write_rttm

TURNS = [("INV", 0, 1, "how are you"), ("PAR", 1, 2, "very tired"), ("PAR", 3, 4, "no sleep")]


def list_texts(source, **options):
    rows = list_source(source, None, ReadOptions(**options), MessageLog()).listing.segments
    return list_segment_texts(rows, [0] * len(rows))


def format_tiers():
    tiers = {}
    for speaker, start, end, text in TURNS:
        tiers.setdefault(speaker, []).append((start, end, text))
    return format_textgrid(**tiers)


def format_name_and_word_tiers():
    return format_textgrid(
        speaker=[(start, end, speaker) for speaker, start, end, _ in TURNS],
        words=[
            (start + index / 4, start + (index + 1) / 4, word)
            for _, start, _, text in TURNS
            for index, word in enumerate(text.split())
        ],
    )


def format_elan():
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="{s}" TIME_VALUE="{s}000"/>' for s in range(5))
    tiers = "".join(
        f'<TIER TIER_ID="{speaker}"><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="{start}" '
        f'TIME_SLOT_REF2="{end}"><ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>'
        "</ALIGNABLE_ANNOTATION></TIER>"
        for speaker, start, end, text in TURNS
    )
    return f"<ANNOTATION_DOCUMENT>{slots}{tiers}</ANNOTATION_DOCUMENT>"


def format_lines(template, header=""):
    return header + "".join(template.format(*turn) for turn in TURNS)


def format_whisper_json():
    keys = ("speaker", "start", "end", "text")
    return json.dumps({"segments": [dict(zip(keys, turn, strict=True)) for turn in TURNS]})


@pytest.fixture
def recording(corpus):
    return write_audio(corpus / "p1.wav", make_noise(6))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".TextGrid", format_tiers()),
        (".TextGrid", format_name_and_word_tiers()),
        (".eaf", format_elan()),
        (".cha", format_lines("*{0}:\t&=sighs {3} xxx \x15{1}000_{2}000\x15\n")),
        (".srt", format_lines("00:00:0{1},000 --> 00:00:0{2},000\n{0}: {3} [laughs]\n\n")),
        (".vtt", format_lines("00:0{1}.000 --> 00:0{2}.000\n<v {0}>{3}\n\n", "WEBVTT\n\n")),
        (".json", format_whisper_json()),
        (".csv", format_lines("{0},{1},{2},{3}\n", "speaker,start,end,text\n")),
    ],
    ids=["tiers", "word tier", "elan", "chat", "srt", "vtt", "whisper", "table"],
)
def test_turn_files_give_only_the_selected_speakers_words(recording, suffix, content):
    write_file(recording.with_suffix(suffix), content)
    assert list_texts(recording.parent, speaker="PAR") == ["very tired", "no sleep"]
    assert list_texts(recording.parent, speaker="PAR", join=2) == ["very tired no sleep"]


def test_a_cue_of_two_speakers_has_no_words(recording):
    cue = "WEBVTT\n\n00:00.000 --> 00:02.000\n<v INV>how are you\n<v PAR>tired\n"
    write_file(recording.with_suffix(".vtt"), cue)
    assert list_texts(recording.parent, speaker="PAR", keep_overlap=True) == [""]


def test_a_tier_of_repeated_marks_has_no_words(recording):
    write_file(recording.with_suffix(".TextGrid"), format_textgrid(PAR=[(0, 1, "x"), (2, 3, "x")]))
    assert list_texts(recording.parent) == ["", ""]


def test_rttm_is_reported_as_having_no_words(recording):
    write_rttm(recording.with_suffix(".rttm"), [("PAR", 0, 1)])
    rows = list_source(recording.parent, None, ReadOptions(), MessageLog()).listing.segments
    with pytest.raises(SourceError, match="RTTM has none"):
        validate_has_words(rows, "No transcript")


def test_daic_woz_leaves_out_the_interviewer_and_annotations(corpus):
    audio, rows = make_interview(300)
    rows[1] = (*rows[1][:3], "<laughter> okay")
    write_daic_session(corpus, 300, audio, rows)
    assert list_texts(corpus) == ["okay fine fine fine fine", "fine fine"]


def test_e_daic_leaves_out_the_row_that_spans_the_interview(corpus):
    write_e_daic(corpus, [(600, "male", 0, 3, "train")])
    assert list_texts(corpus, join=7) == [" ".join(["well, fine"] * 7)]


@pytest.mark.parametrize(
    ("text", "segments", "expected"),
    [
        ("aa bb cc dd", [[(0, 50)], [(50, None)]], ["aa bb", "cc dd"]),
        ("aa bb cc dd", [[(0, 50)], [(25, 75)], [(50, 100)]], ["aa bb", "bb cc", "cc dd"]),
        ("aa bb cc dd", [[(0, 10)], [(90, 100)]], ["aa bb", "cc dd"]),  # none falls in the pause
        ("我很累啊", [[(0, 40)], [(40, 100)]], ["我很", "累啊"]),
        ("[noise] .", [[(0, 50)], [(50, 100)]], ["", ""]),
    ],
)
def test_words_are_divided_among_windows(text, segments, expected):
    assert Transcript.from_text(text).divide_text(segments, 100) == expected


def test_word_times_follow_the_turns():
    transcript = Transcript([Utterance((0, 10), "a long first turn"), Utterance((20, 30), "no")])
    assert transcript.divide_text([[(0, 10)], [(20, 30)]], 30) == ["a long first turn", "no"]


def build_rows(texts, spans="0:"):
    return build_segments(
        {"name": "a", "path": "a", "spans": spans, "label:text": t} for t in texts
    )


def test_a_text_column_becomes_the_transcript_and_is_no_label():
    rows = build_rows(["yes", "", "I slept 4 hours"])
    rows, _ = move_transcripts(rows, rows[[]], MessageLog())
    assert list_segment_texts(rows, [0] * 3) == ["yes", "", "I slept 4 hours"]
    assert "label:text" not in rows


def test_a_column_of_sentence_codes_stays_a_label():
    rows = build_rows(["a01", "b10"])
    rows, _ = move_transcripts(rows, rows[[]], MessageLog())
    assert rows["label:text"].tolist() == ["a01", "b10"]
    with pytest.raises(SourceError, match="has codes, not words"):
        validate_has_words(rows, "No transcript")


@pytest.mark.parametrize(("spans", "expected"), [("0:", "all of it"), ("0:100", "")])
def test_a_label_tables_text_is_used_only_for_a_whole_recording(spans, expected):
    label_cells = pd.DataFrame({"label:transcript": ["all of it"]})
    rows, label_cells = move_transcripts(build_rows([""], spans), label_cells, MessageLog())
    assert list_segment_texts(rows, [0]) == [expected]
    assert label_cells.columns.empty
