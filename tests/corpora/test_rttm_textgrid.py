import numpy as np
import pytest

from embedstore import SourceError
from helpers.audio import estimate_pitches, make_tone_sequence, write_audio
from helpers.files import write_file
from helpers.results import has_note
from helpers.turns import write_rttm

# Second n has a frequency of 1000 + 100 n Hz.
TONES = [(index, index + 1, 1000 + 100 * index) for index in range(6)]


def write_textgrid(path, turns, short=False, encoding="utf-16"):
    tiers = {}
    for speaker, start, end in turns:
        tiers.setdefault(speaker, []).append((start, end, "说话"))
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]

    def add_heading(heading):
        if not short:
            lines.append(heading)

    def add_entries(*entries):
        lines.extend(f"{value}" if short else f"    {name}{value} " for name, value in entries)

    add_entries(("xmin = ", 0), ("xmax = ", 6), ("tiers? ", "<exists>"), ("size = ", len(tiers)))
    add_heading("item []:")
    for tier_number, (speaker, intervals) in enumerate(tiers.items(), 1):
        intervals.append((5.5, 6, " "))
        add_heading(f"    item [{tier_number}]:")
        add_entries(
            ("class = ", '"IntervalTier"'),
            ("name = ", f'"{speaker}"'),
            ("xmin = ", 0),
            ("xmax = ", 6),
        )
        add_entries(("intervals: size = ", len(intervals)))
        for interval_number, (start, end, text) in enumerate(intervals, 1):
            add_heading(f"        intervals [{interval_number}]:")
            add_entries(("xmin = ", start), ("xmax = ", end), ("text = ", f'"{text}"'))
    return write_file(path, "\r\n".join(lines).encode(encoding))


TURNS = [("Doctor", 0, 1), ("Patient", 1, 3), ("Doctor", 2, 2.5), ("Patient", 4, 5)]
WRITERS_BY_FORMAT = {
    "rttm": lambda path, turns: write_rttm(path.with_suffix(".rttm"), turns),
    "long": lambda path, turns: write_textgrid(path.with_suffix(".TextGrid"), turns),
    "short": lambda path, turns: write_textgrid(
        path.with_suffix(".textgrid"), turns, short=True, encoding="utf-8"
    ),
}


@pytest.mark.parametrize("format_name", WRITERS_BY_FORMAT)
def test_unselected_speaker_is_excluded(
    corpus, extract, get_encoder_inputs, read_column, format_name
):
    turns_path = WRITERS_BY_FORMAT[format_name](
        write_audio(corpus / "p1.wav", make_tone_sequence(6, TONES)), TURNS
    )
    with pytest.raises(SourceError, match=r"'Doctor', 'Patient'\. Choose with `speaker="):
        extract(corpus)
    with pytest.raises(SourceError, match="No speaker or tier is 'client'"):
        extract(corpus, speaker="client")
    extract(turns_path, speaker="patient", pattern="{speaker}.wav")
    assert list(map(estimate_pitches, get_encoder_inputs())) == [[1100, 1100, 1200], [1400, 1400]]
    assert read_column("speaker") == ["p1", "p1"]
    assert read_column("role") == ["Patient", "Patient"]
    extract(turns_path, speaker="Pat*", keep_overlap=True, join=2)
    assert [estimate_pitches(waveform, 1) for waveform in get_encoder_inputs()] == [
        [1100, 1200, 1400]
    ]


def test_shared_roles_do_not_become_speaker_ids(corpus, extract, read_column):
    for number in (1, 2):
        write_audio(corpus / f"wav/v{number}.wav", make_tone_sequence(6, TONES, number))
        write_rttm(corpus / f"rttm/v{number}.rttm", [("SPEAKER_00", 0, 1), ("SPEAKER_01", 1, 3)])
    write_audio(corpus / "wav/v3.wav", make_tone_sequence(1, []))
    write_rttm(corpus / "rttm/v4.rttm", [("SPEAKER_00", 0, 1)])
    result = extract(corpus, speaker="v1:SPEAKER_00,v2:SPEAKER_01")
    assert has_note(result, "left unknown")
    assert has_note(result, "without turns: 'wav/v3.wav'")
    assert "no audio file called v4" in result["skipped"][0]["reason"]
    assert read_column("speaker") == ["-", "-"]
    assert read_column("duration") == [1, 2]
    extract(corpus, speaker="all", pattern="{speaker}")
    assert read_column("speaker") == ["SPEAKER_00", "SPEAKER_01"] * 2
    with pytest.raises(SourceError, match="gives one id to"):
        extract(corpus, speaker="all", pattern="wav/{speaker}.wav")


def test_rttm_channel_selects_the_audio(corpus, extract, get_encoder_inputs):
    write_file(
        corpus / "call.wav",
        np.stack([make_tone_sequence(2, [(0, 2, 300)]), make_tone_sequence(2, TONES[:2])], axis=1),
    )
    lines = [
        write_rttm(corpus / "call.rttm", [(speaker, 0, 2)], channel).read_text()
        for channel, speaker in enumerate("AB", 1)
    ]
    extract(write_file(corpus / "call.rttm", "\n".join(lines)), speaker="B")
    assert estimate_pitches(get_encoder_inputs()[0], 1) == [1000, 1100]


def test_mostly_overlapped_speaker_raises_source_error(corpus, extract, read_column):
    write_audio(corpus / "a.wav", make_tone_sequence(6, TONES))
    write_textgrid(corpus / "a.TextGrid", [("Patient", 1, 3), ("words", 1, 2.9)])
    with pytest.raises(SourceError, match="keep_overlap=True"):
        extract(corpus, speaker="Patient")


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("a.rttm", "SPEAKER a 1 x 1 <NA> <NA> s"),
        ("a.rttm", "SPEAKER a 1 0 1"),
        ("a.TextGrid", "hello"),
    ],
)
def test_malformed_turn_file_is_named_in_the_error(corpus, extract, filename, text):
    write_audio(corpus / "a.wav", make_tone_sequence(1, []))
    with pytest.raises(SourceError, match=filename):
        extract(write_file(corpus / filename, text))
