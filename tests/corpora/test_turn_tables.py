"""Tables of turns, the outputs of whisper.cpp and WhisperX, and turn files that go unused."""

import json

import pytest

from embedstore import SourceError
from embedstore.corpora import list_source, turns
from embedstore.corpora.listing import ReadOptions
from embedstore.corpora.turns import elan
from embedstore.message_log import MessageLog
from helpers.audio import encode_wav, make_noise, write_audio
from helpers.files import write_file
from helpers.results import has_note
from helpers.tables import encode_xlsx
from helpers.turns import format_textgrid, list_turn_spans, write_rttm


@pytest.fixture(autouse=True)
def _write_recording(corpus):
    write_audio(corpus / "p1.wav", make_noise(6))


def format_whisper_cpp_json(*segments):
    """Return the JSON of (start_ms, end_ms, further fields), with the tool's line breaks."""
    entries = [
        f'\t\t{{\n\t\t\t"offsets": {{"from": {start}, "to": {end}}},\n\t\t\t{fields}\n\t\t}}'
        for start, end, fields in segments
    ]
    return '{\n\t"transcription": [\n' + ",\n".join(entries) + "\n\t]\n}\n"


def list_whole_recordings(source, corpus=None):
    notes = MessageLog()
    list_source(source, corpus, ReadOptions(), notes)
    return {"notes": notes}


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("p1.csv", "speaker,start,end\n0,0,2\n1,2,4"),
        ("p1.csv", "Speaker;Start (ms);End (ms)\n0;0;2000\n1;2000;4000"),
        ("p1.csv", "speaker,start,end\n0,0,32000\n1,32000,64000"),
        ("p1.csv", 'speaker,start,end\n0,"00:00:00,000","00:00:02,000"\n1,0:02,0:04'),
        ("p1.wav.csv", 'start,end,speaker,text\n0,2000,0," so"\n2000,4000,1," a ""b"""'),
        ("p1.tsv", "tmin\ttier\ttext\ttmax\n0\t0\tso\t2\n2\t1\tyes\t4\n4\t1\tsil\t6"),
        ("p1.xlsx", encode_xlsx([["who", "start", "duration"], [0, 0, 2], [1, 2, 2]])),
        ("p1.json", '[{"speaker": 0, "start": 0, "end": 2}, {"speaker": 1, "start": 2, "end": 4}]'),
        (
            "p1.wav.json",
            format_whisper_cpp_json(
                (0, 2000, '"text": "\udcc3",\n"speaker": "?"'),
                (2000, 4000, '"text": " yes",\n"speaker": "1"\n"speaker_turn_next": true'),
                (4000, 6000, '"text": " [BLANK_AUDIO]",\n"speaker": "1"'),
            ).encode(errors="surrogateescape"),
        ),
        ("p1.wav.srt", "1\n00:00:02,000 --> 00:00:04,000\n(speaker 1) yes\n"),
        ("p1.wav.vtt", "WEBVTT\n\n00:00:02.000 --> 00:00:04.000\n<v Speaker1> yes\n"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_turns_are_read_in_each_layout_and_unit(corpus, filename, content):
    write_file(corpus / filename, content)
    assert list_turn_spans(corpus, speaker="1").boundaries == [[2, 4]]


def test_samples_count_at_the_rate_of_the_recording(corpus):
    write_file(corpus / "p1.wav", encode_wav(make_noise(3), 8000))
    write_file(corpus / "p1.csv", "speaker,start_sample,end_sample\nPAR,16000,32000")
    assert list_turn_spans(corpus).boundaries == [[2, 4]]


def test_unit_that_does_not_fit_the_recording_is_asked_for(corpus):
    write_file(corpus / "p1.csv", "speaker,start,end\nPAR,100,500")
    with pytest.raises(SourceError, match="states no unit"):
        list_turn_spans(corpus)
    assert list_turn_spans(corpus, times="ms").boundaries == [[0.1, 0.5]]


def test_one_table_has_the_turns_of_several_recordings(corpus, tmp_path):
    write_audio(corpus / "visit2/p1.wav", make_noise(6, 1))
    rows = f"file,speaker,start,end\n{corpus.name}/p1.wav,PAR,1,2\nvisit2/p1.wav,PAR,3,4"
    table = write_file(tmp_path / "turns.csv", rows)
    assert list_turn_spans(corpus, turns=table).boundaries == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("row", "message"), [("PAR,soon,4", "row 3: start 'soon'"), ("PAR,2,4,x", "row 3: it has 4")]
)
def test_invalid_row_of_turns_is_rejected(corpus, row, message):
    write_file(corpus / "p1.csv", f"speaker,start,end\nPAR,0,1\n{row}\nPAR,4,5")
    with pytest.raises(SourceError, match=message):
        list_turn_spans(corpus)


@pytest.mark.parametrize(
    "content", ["speaker,start,end\np1,2021-03-04,2021-06-04", "start,end,f0\n0,1,120"]
)
def test_other_tables_with_times_are_not_turn_files(corpus, content):
    assert turns.detect_turn_format(write_file(corpus / "p1.csv", content)) is None


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("p1.csv", "speaker,start,end\nPAR,2,4\nPAR,4,"),
        ("p1.json", '{"segments": [{"start": 2, "end": 4}, {"text": "no times"}]}'),
        ("p1.srt", "0:00:02,0 --> 0:00:04,0\nyes\n\n0:0x:04 --> 0:00:05\nno"),
        (
            "p1.eaf",
            '<ANNOTATION_DOCUMENT><TIME_SLOT TIME_SLOT_ID="a" TIME_VALUE="2000"/>'
            '<TIME_SLOT TIME_SLOT_ID="b" TIME_VALUE="4000"/><TIME_SLOT TIME_SLOT_ID="c"/>'
            '<TIER TIER_ID="PAR"><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="a" TIME_SLOT_REF2="b"/>'
            '<ALIGNABLE_ANNOTATION TIME_SLOT_REF1="b" TIME_SLOT_REF2="c"/></TIER>'
            "</ANNOTATION_DOCUMENT>",
        ),
    ],
    ids=lambda value: value[:8],
)
def test_turn_without_times_is_counted(corpus, filename, content):
    write_file(corpus / filename, content)
    boundaries, _, result = list_turn_spans(corpus)
    assert boundaries == [[2, 4]]
    assert has_note(result, "Skipped 1 turn with no times")


@pytest.mark.parametrize(
    ("tier_attributes", "expected_turns"),
    [
        ('TIER_ID="PAR"', [(2, 4, "yes no")]),
        ('TIER_ID="words" PARTICIPANT="Zoë"', [(2, 4, "yes no")]),
        ('TIER_ID="speaker"', [(0, 0, "yes"), (0, 0, "no")]),
    ],
)
def test_elan_annotations_that_share_an_unaligned_slot_are_merged_for_one_speaker(
    corpus, tier_attributes, expected_turns
):
    annotations = "".join(
        f'<ALIGNABLE_ANNOTATION TIME_SLOT_REF1="{start}" TIME_SLOT_REF2="{end}">'
        f"<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION>"
        for start, end, text in [("a", "b", "yes"), ("b", "c", "no")]
    )
    path = write_file(
        corpus / "p1.eaf",
        '<ANNOTATION_DOCUMENT><TIME_SLOT TIME_SLOT_ID="a" TIME_VALUE="2000"/>'
        '<TIME_SLOT TIME_SLOT_ID="b"/><TIME_SLOT TIME_SLOT_ID="c" TIME_VALUE="4000"/>'
        f"<TIER {tier_attributes}>{annotations}</TIER></ANNOTATION_DOCUMENT>",
    )
    assert [(turn.start, turn.end, turn.text) for turn in elan.parse_turns(path)] == expected_turns


@pytest.mark.parametrize(
    ("timings", "expected_end"),
    [
        (["0:00:01,5 --> 0:00:03,90"], 3.9),
        (["0:00:01.50 --> 0:00:03.90"], 3.9),
        (["0:0:1.0 --> 0:0:3.0", "0:10:12.0 --> 0:10:13.90"], 613.09),
    ],
)
def test_short_fraction_is_milliseconds_only_in_an_unpadded_file(corpus, timings, expected_end):
    path = write_file(corpus / "p1.vtt", "".join(f"{timing}\nyes\n\n" for timing in timings))
    assert turns.read_turns(path).turns[-1].end == pytest.approx(expected_end)


@pytest.mark.parametrize(
    ("tails", "expected"),
    [
        (["PAR 1 <NA>", "INV 0 <NA>"], ["PAR", "INV"]),
        (["PAR 95 <NA>", "PAR 7 <NA>"], ["PAR", "PAR"]),
        (["PAR 0.95 <NA> <NA>", "Dr Ay 1 <NA>"], ["PAR", "Dr Ay"]),
        (["Speaker 1 1 <NA>", "Speaker 0 <NA>"], ["Speaker 1", "Speaker 0"]),
        (["Patient 1 <NA>", "Patient 2 <NA>"], ["Patient 1", "Patient 2"]),
        (["Patient 1 <NA> <NA>", "7 1 <NA>"], ["Patient 1", "7"]),
    ],
)
def test_rttm_confidence_is_not_part_of_the_name(corpus, tails, expected):
    lines = (f"SPEAKER p1 1 0 1 <NA> <NA> {tail}" for tail in tails)
    path = write_file(corpus / "p1.rttm", "\n".join(lines))
    assert [turn.speaker for turn in turns.read_turns(path).turns] == expected


def test_highlighted_words_are_one_turn(corpus):
    cues = [(2, 3, "<u>very</u> well"), (3, 4, "very well"), (4, 5, "very <u>well</u>")]
    lines = (f"00:0{start}.000 --> 00:0{end}.000\n[A]: {text}\n\n" for start, end, text in cues)
    write_file(corpus / "p1.vtt", "".join(lines))
    assert list_turn_spans(corpus).boundaries == [[2, 5]]


def test_single_words_are_joined_into_sentences(corpus):
    words = ["I", "slept", "badly.", "Very", "badly", "indeed"]
    # The trailing commas are those of `--diarize` on mono audio.
    entries = [(500 * i, 500 * i + 500, f'"text": " {word}",') for i, word in enumerate(words)]
    write_file(corpus / "p1.wav.json", format_whisper_cpp_json(*entries))
    boundaries, _, result = list_turn_spans(corpus)
    assert boundaries == [[0, 1.5], [1.5, 3]]
    assert has_note(result, "Single words are joined")


WHISPERX_WORDS = [
    {"word": "12"},
    {"word": "days", "start": 0, "end": 1, "speaker": "A"},
    {"word": "yes", "start": 1, "end": 2, "speaker": "B"},
]


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("p1.json", json.dumps({"segments": [{"words": WHISPERX_WORDS}]})),
        ("p1.srt", "00:00:00,000 --> 00:00:01,000\n[A]: 12\n<i>days</i>"),
        ("p1.cha", "*PAR:\t&=coughs 12 (.) days [* s] \x150_1000\x15"),
        ("p1.csv", "start,end,text\n0,1,PAR: 12 days"),
        ("p1.TextGrid", format_textgrid(PAR=[(0, 1, "12 days")])),
    ],
    ids=lambda value: value[:8],
)
def test_turn_has_its_words_and_the_listing_does_not(corpus, filename, content):
    path = write_file(corpus / filename, content)
    assert turns.read_turns(path).turns[0].text == "12 days"
    assert "days" not in list_turn_spans(corpus, speaker="all").segments.to_csv()


def test_manifest_with_turn_files_needs_a_choice(corpus):
    write_rttm(corpus / "p1.rttm", [("INV", 0, 2), ("PAR", 2, 4)])
    table = write_file(corpus / "m.csv", "path\np1.wav")
    with pytest.raises(SourceError, match="corpus='manifest'"):
        list_whole_recordings(table)
    assert has_note(list_whole_recordings(table, "manifest"), "will not be used")
    assert list_turn_spans(table, turns=corpus, speaker="PAR").boundaries == [[2, 4]]


@pytest.mark.parametrize("tier_names", [("words", "phones"), ("ORT-MAU", "MAU"), ("sentence",)])
def test_forced_alignment_does_not_stop_a_manifest(corpus, tier_names):
    tiers = {name: [(0, 1, "ah")] for name in tier_names}
    write_file(corpus / "p1.TextGrid", format_textgrid(**tiers))
    table = write_file(corpus / "m.csv", "path\np1.wav")
    assert has_note(list_whole_recordings(table), "will not be used")


@pytest.mark.parametrize("group", ["", "patients"])
def test_turn_files_in_a_sibling_directory_are_reported(tmp_path, group):
    write_audio(tmp_path / "audio" / group / "p1.wav", make_noise(1))
    write_file(tmp_path / "segmentation" / group / "p1.csv", "speaker,begin,end\nPAR,0,900")
    assert has_note(list_whole_recordings(tmp_path / "audio"), "segmentation")
