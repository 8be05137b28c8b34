"""Mock DAIC-WOZ, E-DAIC and MODMA: the published layouts, with synthetic audio and labels."""

import io
import tarfile
import zipfile

import numpy as np
import openpyxl

from helpers.audio import encode_wav, make_tone_sequence
from helpers.files import write_file

TRANSCRIPT_HEADER = "start_time\tstop_time\tspeaker\tvalue"
PHQ8_ITEM_COLUMNS = ",".join(f"PHQ8_Item{index}" for index in range(8))
MODMA_SAMPLE_RATE = 44_100


def _join_fields(fields, separator=","):
    return separator.join(map(str, fields))


def format_transcript(rows):
    """Return a DAIC-WOZ transcript. Each row is (start, end, speaker, text)."""
    lines = [TRANSCRIPT_HEADER, *(_join_fields(row, "\t") for row in rows)]
    return "\r\n\r\n".join(lines) + "\r\n"


def make_interview(participant_id, turn_count=7, audio_offset=0.0):
    """Return (waveform, transcript rows), with the audio delayed by `audio_offset` seconds.

    The interviewer, Ellie, is a 200 Hz tone. The participant's nth turn is 0.5 s of
    1000 + 100 n Hz.
    """
    rows = []
    tones = []
    for index in range(turn_count):
        rows.append((index, index + 0.4, "Ellie", 'how are "you'))
        rows.append((index + 0.5, index + 1, "Participant", "fine"))
        start = index + audio_offset
        tones.append((start, start + 0.4, 200))
        tones.append((start + 0.5, start + 1, 1000 + 100 * index))
    return make_tone_sequence(turn_count + audio_offset + 1, tones, seed=participant_id), rows


def write_daic_session(directory, participant_id, audio, rows, layout="zip"):
    """Write one DAIC-WOZ session.

    `audio` is a waveform or WAV bytes, and `layout` is "zip", "folders" or "flat".
    """
    members = {
        f"._{participant_id}_TRANSCRIPT.csv": b"\x00\x05\x16\x07",
        f"{participant_id}_COVAREP.csv": b"1,2,3",
        f"{participant_id}_AUDIO.wav": audio if isinstance(audio, bytes) else encode_wav(audio),
        f"{participant_id}_TRANSCRIPT.csv": format_transcript(rows).encode(),
    }
    directory.mkdir(parents=True, exist_ok=True)
    if layout == "zip":
        archive_path = directory / f"{participant_id}_P.zip"
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return
    session_directory = directory / f"{participant_id}_P" if layout == "folders" else directory
    for name, content in members.items():
        write_file(session_directory / name, content)


def write_daic_labels(directory, train=(), dev=(), test=(), full_test=None):
    """Write DAIC-WOZ's split tables. Each participant is (id, binary label, score, gender)."""
    for split, participants in (("train", train), ("dev", dev)):
        lines = [f"Participant_ID,PHQ8_Binary,PHQ8_Score,Gender,{PHQ8_ITEM_COLUMNS}"]
        lines += [_join_fields(participant) + ",0,,0,0,0,0,0,0" for participant in participants]
        write_file(directory / f"{split}_split_Depression_AVEC2017.csv", "\r\n".join(lines))
    lines = ["participant_ID,Gender"]
    lines += [f"{participant_id},{gender}" for participant_id, _, _, gender in test]
    write_file(directory / "test_split_Depression_AVEC2017.csv", "\n".join(lines))
    if full_test:
        lines = ["Participant_ID,PHQ_Binary,PHQ_Score,Gender", *map(_join_fields, full_test)]
        write_file(directory / "full_test_split.csv", "\n".join(lines))


def write_e_daic(directory, participants, archived=True):
    """Write E-DAIC. Each participant is (id, gender, binary label, score, split)."""
    for participant_id, *_ in participants:
        waveform, rows = make_interview(participant_id + 1000)
        lines = ["Start_Time,End_Time,Text,Confidence"]
        lines += [
            f'{start},{end},"well, fine",0.9'
            for start, end, speaker, _ in rows
            if speaker == "Participant"
        ]
        lines.append("0.1,7.9,all of it,0.5")
        members = {
            f"{participant_id}_P/{participant_id}_AUDIO.wav": encode_wav(waveform),
            f"{participant_id}_P/{participant_id}_Transcript.csv": "\n".join(lines).encode(),
        }
        if archived:
            _write_tar(directory / f"data/{participant_id}_P.tar.gz", members)
        else:
            for name, content in members.items():
                write_file(directory / "data" / name, content)
    for split in ("train", "dev", "test"):
        lines = ["Participant_ID,Gender,PHQ_Binary,PHQ_Score,PCL-C (PTSD),PTSD Severity"]
        lines += [
            _join_fields(fields) + ",0,20"
            for *fields, participant_split in participants
            if participant_split == split
        ]
        write_file(directory / f"labels/{split}_split.csv", "\n".join(lines))


def _write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def write_modma(directory, participants, durations):
    """Write MODMA, and return its root directory.

    `participants` maps ids to (type, PHQ-9), and `durations` maps recording numbers to seconds.
    """
    root = directory / "audio_lanzhou_2015"
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(
        ["subject id", "type", "age", "gender", "education（years）", "PHQ-9", "GAD-7", None, None]
    )
    for index, (participant_id, (diagnosis, score)) in enumerate(participants.items()):
        age = 20 + index
        gender = "FM"[index % 2]
        sheet.append([int(participant_id), diagnosis, age, gender, 12, score, 3, None, "legend"])
        for number, seconds in durations.items():
            rng = np.random.default_rng([int(participant_id), number])
            waveform = rng.normal(0, 0.003, int(seconds * MODMA_SAMPLE_RATE))
            name = f"{number}.wav" if index == 1 else f"{number:02}.wav"
            content = encode_wav(waveform, MODMA_SAMPLE_RATE, sample_width=3)
            write_file(root / participant_id / name, content)
    sheet.append([None] * 8 + ["PHQ-9: Patient Health Questionnaire"])
    workbook.save(root / "subjects_information_audio_lanzhou_2015.xlsx")
    return root
