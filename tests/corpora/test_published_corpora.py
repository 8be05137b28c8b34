"""The DAIC-WOZ, E-DAIC and MODMA readers, tested on mock corpora."""

import shutil
import zipfile

import numpy as np
import pytest

import embedstore
from embedstore import SourceError, UsageError
from helpers.audio import encode_wav, estimate_pitches, make_tone_sequence
from helpers.files import write_file
from helpers.mock_corpora import (
    make_interview,
    write_daic_labels,
    write_daic_session,
    write_e_daic,
    write_modma,
)
from helpers.results import has_note

EXPECTED_PITCHES = [[1000, 1100, 1200, 1300, 1400], [1500, 1600]]


@pytest.mark.parametrize("layout", ["zip", "folders", "flat"])
def test_daic_woz_is_read_in_each_layout(
    corpus, extract, store, get_encoder_inputs, read_column, layout
):
    for participant in (300, 301, 409, 487, 490):
        write_daic_session(corpus, participant, *make_interview(participant), layout)
    write_daic_labels(
        corpus,
        train=[(300, 0, 4, 1), (409, 0, 10, 0), (303, 0, 0, 0)],
        dev=[(301, 1, 15, 0)],
        test=[(487, "", "", 1), (490, "", "", 0)],
        full_test=[(487, 0, 9, 1), (490, -1, -1, 0)],
    )
    write_file(corpus / "util.zip", b"junk")
    write_file(
        corpus / "train_split_Depression_AVEC2017 copy.csv", "Participant_ID,PHQ8_Score\n300,24"
    )
    result = extract(corpus)
    assert result["corpus"] == "daic-woz"
    assert result["skipped"] == []
    assert list(map(estimate_pitches, get_encoder_inputs())) == EXPECTED_PITCHES * 5
    labels_by_column = {
        name: read_column(name)[::2]
        for name in ("speaker", "phq8", "depressed", "severity", "gender", "split")
    }
    assert labels_by_column == {
        "speaker": ["300", "301", "409", "487", "490"],
        "phq8": [4, 15, 10, 9, "-"],
        "depressed": [0, 1, 1, 0, "-"],
        "severity": ["non", "severe", "moderate", "mild", "-"],
        "gender": ["male", "female", "female", "male", "female"],
        "split": ["train", "dev", "train", "test", "test"],
    }
    assert (embedstore.open(store).segments["severity"] > "mild").sum() == 4
    assert read_column("start")[0] == 0.5
    assert read_column("end")[0] == 5
    assert read_column("duration")[0] == 2.5
    for message in ("'409' contradicts", "left unlabelled: '490'", "without audio: '303'"):
        assert has_note(result, message)
    assert extract(corpus, errata=False)["encoded"] == 0
    assert read_column("depressed")[4] == 0


def test_unzipped_interviews_are_not_encoded_again(corpus, extract, read_column):
    write_daic_session(corpus, 300, *make_interview(300))
    extract(corpus)
    segment_ids = read_column("id")
    assert read_column("path")[0] == str(corpus / "300_P.zip/300_AUDIO.wav")
    zipfile.ZipFile(corpus / "300_P.zip").extractall(corpus / "300_P")
    assert extract(corpus)["encoded"] == 0
    assert read_column("id") == segment_ids
    assert read_column("path")[0] == str(corpus / "300_P/300_AUDIO.wav")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("participant", "offset_seconds"),
    [(318, 34.319917), (321, 3.8379167), (341, 6.1892), (362, 16.8582)],
)
def test_errata_offset_aligns_the_transcript(
    corpus, extract, get_encoder_inputs, participant, offset_seconds
):
    write_daic_session(corpus, participant, *make_interview(participant, 3, offset_seconds))
    assert has_note(extract(corpus), f"{offset_seconds} s added")
    assert estimate_pitches(get_encoder_inputs()[0]) == EXPECTED_PITCHES[0][:3]
    assert min(np.abs(block).mean() for block in get_encoder_inputs()[0].reshape(-1, 80)) > 0.25
    extract(corpus, errata=False)
    assert np.abs(get_encoder_inputs()[0]).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("participant", "start", "end"), [(373, 352, 428), (444, 286, 387)])
def test_errata_exclude_interruptions(corpus, extract, get_encoder_inputs, participant, start, end):
    waveform = make_tone_sequence(
        end + 1, [(start - 1, start, 1000), (start, end, 300), (end, end + 1, 2000)]
    )
    turn_spans = [(start - 0.5, start + 0.5), (start + 5, start + 6), (end - 1, end + 0.5)]
    write_daic_session(
        corpus,
        participant,
        waveform,
        [(turn_start, turn_end, "Participant", "x") for turn_start, turn_end in turn_spans],
        "flat",
    )
    extract(corpus)
    assert estimate_pitches(get_encoder_inputs()[0]) == [1000, 2000]
    extract(corpus, errata=False)
    assert estimate_pitches(get_encoder_inputs()[0]).count(300) == 5


def test_non_speech_rows_are_dropped_and_overlaps_merged(corpus, extract, get_encoder_inputs):
    waveform = make_tone_sequence(
        12, [(index, index + 1, 1000 + 100 * index) for index in range(12)]
    )
    markers = ["<sync>", "<synch>", "[sync]", "[synch]", "[syncing]", "[synching]", "<sync."]
    rows = [
        (index, index + 0.5, "Participant", text)
        for index, text in enumerate([*markers, "a scrubbed_entry"])
    ]
    rows += [(8, 8.75, "Participant", ""), (8.5, 9, "Participant", "<sync> yes")]
    rows += [("", 10, "Participant", "x"), (10, 10.5, "", "x"), (11, 11.5, "Participant ", "NA")]
    write_daic_session(corpus, 451, waveform, rows)  # The transcript has no interviewer rows.
    assert has_note(extract(corpus, join=2), "without a start before their end: 23")
    assert list(map(estimate_pitches, get_encoder_inputs())) == [[1800, 1800], [2100]]


def test_corrupt_interviews_are_skipped(corpus, extract, read_column):
    for participant in (300, 440, 441, 442, 443):
        waveform, rows = make_interview(participant)
        rows[1] = ("soon", 1, "Participant", "x") if participant == 442 else rows[1]
        write_daic_session(
            corpus, participant, encode_wav(waveform)[: 9000 if participant == 441 else None], rows
        )
    write_file(corpus / "440_P.zip", (corpus / "440_P.zip").read_bytes()[:-500])
    content = (corpus / "443_P.zip").read_bytes()
    write_file(corpus / "443_P.zip", content[:9000] + bytes(99) + content[9099:])
    write_file(corpus / "445_AUDIO.wav", waveform)
    skip_reasons = {
        item["path"].split("/corpus/")[1][:3]: item["reason"] for item in extract(corpus)["skipped"]
    }
    assert read_column("speaker") == ["300", "300", "442", "442"]
    expected_messages = {
        "440": "truncated",
        "441": "truncated",
        "443": "corrupt",
        "445": "its transcript is missing",
    }
    for participant, message in expected_messages.items():
        assert message in skip_reasons[participant]


def test_listing_reads_no_audio(corpus, extract, monkeypatch):
    write_daic_session(corpus, 300, *make_interview(300))
    opened_names = []
    original_open = zipfile.ZipFile.open

    def record_and_open(archive, name):
        opened_names.append(name)
        return original_open(archive, name)

    monkeypatch.setattr(zipfile.ZipFile, "open", record_and_open)
    result = embedstore.extract(corpus, dry_run=True)
    assert result["segments"] == 2
    assert result["audio_seconds"] == 3.5
    assert opened_names == ["300_TRANSCRIPT.csv"]


@pytest.mark.parametrize(
    ("dev_row", "message"),
    [
        ((300, 0, 5, 1), "300 has score 5 here, but 4|300 has score 4 here, but 5"),
        ((301, 0, 25, 1), "row 2: score '25'"),
    ],
)
def test_conflicting_or_invalid_scores_are_rejected(corpus, extract, dev_row, message):
    write_daic_session(corpus, 300, *make_interview(300))
    write_daic_labels(corpus, train=[(300, 0, 4, 1)], dev=[dev_row])
    with pytest.raises(SourceError, match=message):
        extract(corpus)


@pytest.mark.parametrize("archived", [True, False])
def test_e_daic_shares_speaker_ids_with_daic_woz(
    corpus, tmp_path, extract, get_encoder_inputs, read_column, archived
):
    write_daic_session(corpus, 300, *make_interview(300))
    extract(corpus)
    participants = [(318, "female ", 0, 12, "train"), (300, "male", 0, 2, "dev")]
    write_e_daic(tmp_path / "e", participants, archived)
    result = extract(tmp_path / "e" / ("data" if archived else ""))
    assert result["corpus"] == "e-daic"
    # DAIC-WOZ's offset for 318 does not apply, and a last row that spans the others is dropped.
    assert list(map(estimate_pitches, get_encoder_inputs())) == EXPECTED_PITCHES * 3
    assert read_column("speaker")[::2] == ["300", "300", "318"]
    assert read_column("depressed")[2::2] == [0, 1]
    assert read_column("gender")[2::2] == ["male", "female"]


def test_truncated_tar_is_skipped(corpus, extract, read_column):
    write_e_daic(corpus, [(600, "male", 0, 2, "dev"), (601, "male", 0, 2, "dev")])
    archive = corpus / "data/600_P.tar.gz"
    write_file(archive, archive.read_bytes()[:5000])
    assert [item["path"] for item in extract(corpus)["skipped"]] == [str(archive)]
    assert read_column("speaker") == ["601", "601"]


def test_modma_is_windowed_by_task_and_labeled(corpus, extract, store, get_encoder_inputs):
    participants = {"02010004": ("MDD", 3), "02030001": ("HC", 14), "02030009": ("HC", 0)}
    seconds_by_recording = {1: 11, 7: 3, 18: 5, 19: 16, 20: 12, 24: 1, 26: 13, 28: 8, 29: 9}
    root = write_modma(corpus / "wrapper", participants, seconds_by_recording)
    write_file(root / "02010004/24.wav", (root / "02010004/24.wav").read_bytes()[44:])
    (root / "02030009").rename(root / "02030010")
    result = extract(corpus)
    assert result["corpus"] == "modma"
    assert [item["path"] for item in result["skipped"]] == [str(root / "02010004/24.wav")]
    assert has_note(result, "left unlabelled: '02030010'")
    assert has_note(result, "without audio: '02030009'")
    segments = embedstore.open(store).segments.fillna({"valence": "-"})
    control_segments = segments[segments["speaker"] == "02030001"]
    assert control_segments[["recording", "task", "valence", "start", "end"]].values.tolist() == [
        [1, "interview", "positive", 0, 5],
        [1, "interview", "positive", 2.5, 7.5],
        [1, "interview", "positive", 5, 10],
        [7, "interview", "neutral", 0, 3],
        [18, "interview", "negative", 0, 5],
        [19, "passage", "-", 0, 10],
        [19, "passage", "-", 5, 15],
        [20, "words", "positive", 0, 12],
        [24, "words", "neutral", 0, 1],
        [26, "picture", "positive", 0, 8],
        [26, "picture", "positive", 4, 12],
        [28, "picture", "negative", 0, 8],
        [29, "tat", "-", 0, 8],
    ]
    labels_by_speaker = segments.groupby("speaker")[
        ["depressed", "phq9", "age", "gender", "education"]
    ].first()
    assert labels_by_speaker.values.tolist()[:2] == [[1, 3, 20, "F", 12], [0, 14, 21, "M", 12]]
    assert labels_by_speaker.iloc[2].isna().all()
    assert (get_encoder_inputs()[0] * 32768 % 1 != 0).mean() > 0.99  # never rounded to 16 bits

    moved_root = shutil.move(root, corpus / "audio_lanzhou_2015")
    assert extract(moved_root, picture_valence="negative,neutral,positive")["encoded"] == 0
    assert set(embedstore.open(store).segments.query("recording == 26")["valence"]) == {"negative"}
    with pytest.raises(UsageError, match="`picture_valence`"):
        extract(moved_root, picture_valence="sad")


def test_numbered_directories_are_not_detected_as_modma(corpus, extract):
    write_file(corpus / "02010001/01.wav", make_tone_sequence(6, []))
    assert extract(corpus, dry_run=True)["corpus"] == "folder"
    assert extract(corpus, dry_run=True, corpus="modma")["audio_seconds"] == 5


def test_quoted_transcript_is_read_and_unknown_speaker_is_skipped(corpus):
    write_daic_session(corpus, 300, *make_interview(300), layout="flat")
    template = '"start_time"\t"stop_time"\t"speaker"\t"value"\n"1"\t"2"\t"{}"\t"fine"'
    write_file(corpus / "300_TRANSCRIPT.csv", template.format("Participant"))
    assert embedstore.extract(corpus, dry_run=True)["segments"] == 1
    write_file(corpus / "300_TRANSCRIPT.csv", template.format("Participant."))
    assert "neither Ellie nor" in embedstore.extract(corpus, dry_run=True)["skipped"][0]["reason"]
