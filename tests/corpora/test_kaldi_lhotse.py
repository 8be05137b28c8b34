import gzip
import json

import numpy as np
import pytest

from embedstore import SourceError
from helpers.audio import estimate_pitches, make_tone_sequence, write_audio
from helpers.files import write_file
from helpers.results import has_note

# Second n has a frequency of 1000 + 100 n Hz.
TONES = [(index, index + 1, 1000 + 100 * index) for index in range(6)]


@pytest.fixture
def recording_path(corpus):
    return write_audio(corpus / "audio/visit one.wav", make_tone_sequence(6, TONES))


def test_kaldi_segments_and_speakers_are_listed(
    corpus, recording_path, extract, get_encoder_inputs, read_column
):
    data_directory = corpus / "data/train"
    write_file(data_directory / "wav.scp", "rec1\taudio/visit one.wav\r\n\r\n")
    write_file(data_directory / "utt2spk", "u1 007\nu2 7\nu3 7\nrec1 7")
    write_file(data_directory / "spk2gender", "007 f")
    assert extract(data_directory)["corpus"] == "kaldi"
    assert read_column("duration") == [6]
    assert read_column("speaker") == ["7"]
    write_file(data_directory / "segments", "u1 rec1 1 2\nu2  rec1 5 -1\nu3 rec1 2 2")
    assert "u3" in extract(data_directory)["skipped"][0]["reason"]
    assert [estimate_pitches(waveform, 1) for waveform in get_encoder_inputs()] == [[1100], [1500]]
    assert read_column("speaker") == ["007", "7"]
    assert read_column("gender") == ["f", "-"]
    write_file(data_directory / "utt2spk", "u1 u1\nu2 u2")
    assert has_note(extract(data_directory), "unknown speakers")
    assert read_column("speaker") == ["-", "-"]


def test_kaldi_channels_labels_and_end_tolerance(corpus, extract, get_encoder_inputs, read_column):
    write_file(
        corpus / "a.wav",
        np.stack([make_tone_sequence(6, [(0, 6, 300)]), make_tone_sequence(6, TONES)], axis=1),
    )
    write_file(corpus / "wav.scp", "r a.wav")
    write_file(corpus / "segments", "u1 r 0 1 0\nu2 r 5 6.45 1\nu3 r 5 6.6 0\nu4 r -0.1 1")
    write_file(corpus / "utt2spk", "u1 A\nu2 B\nu3 A\nu4 A")
    write_file(corpus / "spk2age", "A 41")
    write_file(corpus / "text", "u1\nu2 well  then")
    assert len(extract(corpus)["skipped"]) == 2
    assert [estimate_pitches(waveform, 1) for waveform in get_encoder_inputs()] == [[300], [1500]]
    assert read_column("age") == [41, "-"]
    assert read_column("text") == ["-", "well  then"]


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("wav.scp", "rec1 a.wav\nrec2 touch sprung |", "line 2 is a shell command"),
        ("wav.scp", "rec1 a.wav\nrec1 b.wav", "lines 1 and 2 disagree"),
        ("segments", "u1 rec9 0 1", "no recording 'rec9'"),
        ("segments", "u1 rec1 0 nan", "line 1 is not"),
    ],
)
def test_invalid_kaldi_files_are_rejected(corpus, extract, filename, text, message):
    write_file(corpus / "wav.scp", "rec1 a.wav")
    write_file(corpus / filename, text)
    with pytest.raises(SourceError, match=message):
        extract(corpus)


def write_lhotse_manifests(corpus, source, supervisions):
    """Write the recordings and supervisions manifests, and return the path of the latter."""
    recording = {"id": "r", "sources": [source], "sampling_rate": 16000, "duration": 6}
    for name, records in (("recordings", [recording]), ("supervisions", supervisions)):
        content = "\n".join(map(json.dumps, records)).encode()
        path = write_file(corpus / f"manifests/clinic_{name}_dev.jsonl.gz", gzip.compress(content))
    return path


def test_lhotse_supervisions_are_listed(corpus, extract, get_encoder_inputs, read_column):
    write_file(
        corpus / "a.wav",
        np.stack([make_tone_sequence(6, TONES), make_tone_sequence(6, [(0, 6, 300)])], axis=1),
    )
    supervision = {"recording_id": "r", "start": 2, "duration": 1}
    supervisions_path = write_lhotse_manifests(
        corpus,
        {"type": "file", "channels": [0, 1], "source": "a.wav"},
        [
            supervision | {"id": "s1", "channel": 0, "speaker": "007", "custom": {"PHQ": 12}},
            supervision | {"id": "s2", "channel": [1], "speaker": "7", "gender": "m"},
        ],
    )
    assert extract(supervisions_path.parent)["corpus"] == "lhotse"
    assert [estimate_pitches(waveform, 1) for waveform in get_encoder_inputs()] == [[1200], [300]]
    assert extract(supervisions_path)["encoded"] == 0
    assert read_column("speaker") == ["007", "7"]
    assert read_column("phq") == [12, "-"]
    assert read_column("gender") == ["-", "m"]


def test_lhotse_supervisions_are_merged_across_cuts(
    corpus, recording_path, extract, get_encoder_inputs, read_column
):
    source = {"type": "file", "channels": [0], "source": "audio/visit one.wav"}
    cut = {"duration": 2, "channel": 0, "recording": {"id": "r", "sources": [source]}}
    supervision = {"id": "s", "duration": 2, "channel": 0, "speaker": "B"}
    cuts = [
        cut | {"id": "c1", "start": 0, "supervisions": [supervision | {"start": 1}]},
        cut | {"id": "c2", "start": 2, "supervisions": [supervision | {"start": -1}]},
        cut | {"id": "c3", "start": 4, "supervisions": [], "custom": {"phq": 3}},
    ]
    content = "\r\n".join(map(json.dumps, cuts)).encode("utf-16")
    extract(write_file(corpus / "cuts_dev.jsonl.gz", gzip.compress(content)))
    assert [estimate_pitches(waveform, 1) for waveform in get_encoder_inputs()] == [
        [1100, 1200],
        [1400, 1500],
    ]
    assert read_column("speaker") == ["B", "-"]
    assert read_column("phq") == ["-", 3]
    with pytest.raises(SourceError, match="row 1: it is mixed"):
        extract(write_file(corpus / "m.jsonl", '{"id": "m", "tracks": [], "type": "MixedCut"}'))


@pytest.mark.parametrize("source_type", ["command", "url"])
def test_lhotse_rejects_non_file_sources(corpus, extract, source_type):
    supervision = {"id": "s", "recording_id": "r", "start": 0, "duration": 1}
    with pytest.raises(SourceError, match=r"row 1: .* only files"):
        extract(
            write_lhotse_manifests(
                corpus, {"type": source_type, "channels": [0], "source": "x"}, [supervision]
            )
        )
