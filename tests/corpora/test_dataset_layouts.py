"""Hugging Face datasets, Common Voice, BIDS, SpeechBrain and audformat."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedstore
from embedstore import SourceError
from embedstore.audio import parquet_audio
from embedstore.audio.recordings import Recording
from embedstore.corpora import list_source
from embedstore.corpora.listing import ReadOptions
from embedstore.errors import AudioError
from embedstore.message_log import MessageLog
from helpers.audio import encode_wav, make_noise
from helpers.files import write_file
from helpers.service import serve_store
from helpers.turns import write_rttm

AUDIO_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def list_dataset(source, expected_corpus, **options):
    """Return the columns of the listing as lists, with `notes` and `skipped`."""
    notes = MessageLog()
    corpus, listing = list_source(source, None, ReadOptions(**options), notes)
    assert corpus == expected_corpus
    columns = listing.segments.rename(columns=lambda name: name.removeprefix("label:"))
    return columns.to_dict("list") | {"notes": " ".join(notes), "skipped": listing.skipped}


def write_files(directory, *names):
    for name in names:
        write_file(directory / name, b"not decoded")


def write_shard(path, files, /, row_group_size=None, **columns):
    """Write (bytes, path) pairs as `datasets` does. The column `label` is a ClassLabel."""
    features = {"label": {"names": ["control", "depressed"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"audio": pa.array(files, AUDIO_TYPE), **columns}, metadata=metadata)
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_audiofolder_takes_labels_from_its_metadata(corpus, suffix):
    write_files(corpus, "train/1.wav", "test/1.wav", "test/extra.wav")
    for split, speaker in (("train", "007"), ("test", "7")):
        table = pd.DataFrame({"file_name": ["1.wav"], "speaker_id": [speaker], "phq": [3]})
        contents = {
            "csv": table.to_csv(index=False),
            "jsonl": table.to_json(orient="records", lines=True),
            "parquet": table.to_parquet(),
        }
        write_file(corpus / split / f"metadata.{suffix}", contents[suffix])
    columns = list_dataset(corpus, "huggingface")
    assert columns["name"] == ["test/1.wav", "train/1.wav"]
    assert columns["speaker"] == ["7", "007"]
    assert columns["split"] == ["test", "train"]
    assert columns["phq"] == ["3", "3"]
    assert "leave out 1 audio file: 'extra.wav'" in columns["notes"]


def test_audiofolder_takes_classes_from_its_directories(corpus):
    write_files(corpus, "train/control/a.wav", "train/ill/b.wav", "test/ill/c.wav")
    columns = list_dataset(corpus, "huggingface")
    assert columns["label"] == ["ill", "control", "ill"]
    assert columns["split"] == ["test", "train", "train"]
    assert columns["speaker"] == ["", "", ""]
    assert list_dataset(corpus, "folder", pattern="*/*/{speaker}.wav")["speaker"] == ["c", "a", "b"]


def test_shards_have_splits_and_class_names(corpus):
    write_files(corpus, "clips/b.wav")
    files = [(b"a", "a.wav"), (None, "clips/b.wav"), (None, None)]
    extra_columns = {"path": ["/x/a.wav"] * 3, "begin_time": [60] * 3, "mel": [[0.5]] * 3}
    write_shard(
        corpus / "data/train-00000-of-00001.parquet", files, label=[1, -1, 0], **extra_columns
    )
    write_shard(corpus / "data/unseen-00000-of-00001.parquet", [(b"c", None)], label=[0])
    columns = list_dataset(corpus, "huggingface")
    assert columns["member"] == ["0/a.wav", "", "0"]
    assert columns["path"][1] == f"{corpus}/clips/b.wav"
    assert columns["label"] == ["depressed", "", "control"]
    assert columns["split"] == ["train", "train", "unseen"]
    assert columns["spans"] == ["0:"] * 3
    assert [entry.reason for entry in columns["skipped"]] == ["row 3: path '' is empty"]
    assert "Ignored the columns of arrays or files: 'mel'" in columns["notes"]


def test_truncated_shard_is_rejected(corpus):
    path = write_shard(corpus / "train-00000-of-00002.parquet", [(b"a", "a.wav")])
    write_file(corpus / "train-00001-of-00002.parquet", path.read_bytes()[:-9])
    with pytest.raises(SourceError, match=r"00001-of-00002\.parquet is not readable"):
        list_dataset(corpus, "huggingface")


def test_embedded_rows_are_read_in_any_order(corpus, monkeypatch):
    monkeypatch.setattr(parquet_audio, "_MAX_RECENT_BYTES", 5)
    files = [(b"row %d" % index, "a.wav") for index in range(20)]
    path = str(write_shard(corpus / "a.parquet", files, row_group_size=7))
    for index in random.Random(0).choices(range(20), k=60):
        with Recording(path, f"{index}/a.wav").open() as file:
            assert file.read() == files[index][0]
    with pytest.raises(AudioError, match="has changed"), Recording(path, "20/a.wav").open():
        pass


@pytest.mark.slow
def test_embedded_audio_is_extracted_played_and_forgotten(corpus, store, extract, read_column):
    files = [(encode_wav(make_noise(1, seed)), f"{seed}.wav") for seed in range(3)]
    path = write_shard(corpus / "a.parquet", files, speaker_id=["A", "B", "C"])
    labels = pd.DataFrame({"path": ["0.wav", "1.wav", "2.wav"], "phq": [4, 5, 6]})
    assert extract(path, labels=labels)["encoded"] == 3
    assert read_column("phq") == [4, 5, 6]
    with serve_store(store, audio=True) as client:
        response = client.get("/audio", params={"id": read_column("id")[1]})
    assert len(response.content) == len(files[1][0])
    embedstore.forget(store, speaker="B", yes=True)
    assert extract(path)["encoded"] == 0
    assert read_column("speaker") == ["A", "C"]


def test_common_voice_clips_have_speakers_and_splits(corpus):
    write_files(corpus, "en/clips/a.mp3", "en/clips/b.mp3")
    lines = ["client_id\tpath\tsentence\tgender", 'f0\ta.mp3\t"Come in.\tmale', 'f1\tb.mp3\tNo."\t']
    table = write_file(corpus / "en/validated.tsv", "\n".join(lines))
    write_file(corpus / "en/dev.tsv", "\n".join(lines[:2]))
    for source in (corpus, corpus / "en", table):
        columns = list_dataset(source, "common-voice")
        assert columns["path"] == [f"{corpus}/en/clips/{name}.mp3" for name in "ab"]
        assert columns["speaker"] == ["f0", "f1"]
        assert columns["split"] == ["dev", ""]


def test_common_voice_spontaneous_speech_is_listed(corpus):
    write_files(corpus, "audios/a.mp3")
    text = "client_id\taudio_id\taudio_file\tduration_ms\tprompt\nf0\t1\ta.mp3\t900\tWhy?"
    write_file(corpus / "ss-corpus-en.tsv", text)
    assert list_dataset(corpus, "common-voice")["name"] == ["audios/a.mp3"]


@pytest.fixture
def bids_directory(corpus):
    write_files(
        corpus,
        "sub-01/ses-1/beh/sub-01_ses-1_task-read_audio.wav",
        "sub-01/ses-2/beh/sub-01_ses-2_task-talk_run-2_audio.wav",
        "sub-02/ses-1/beh/sub-02_ses-1_task-read_audio.wav",
        "stimuli/beep.wav",
    )
    write_file(
        corpus / "participants.tsv", "participant_id\tage\nsub-01\t40\nsub-02\tn/a\nsub-03\t9"
    )
    return corpus


def test_bids_tables_are_joined_to_the_recordings(bids_directory):
    for name, text in {
        "sub-01/sub-01_sessions.tsv": "session_id\tmood\nses-1\tlow\nses-2\tfair",
        "sub-02/ses-1/sub-02_ses-1_scans.tsv": "filename\troom\n"
        "beh/sub-02_ses-1_task-read_audio.wav\tB\nanat/T1w.nii\tC",
        "phenotype/phq.tsv": "participant_id\tsession_id\ttotal\nsub-01\tses-2\t12",
        "phenotype/gad.tsv": "participant_id\ttotal\nsub-01\t5\nsub-02\t6\nsub-02\t7",
    }.items():
        write_file(bids_directory / name, text)
    columns = list_dataset(bids_directory, "bids")
    assert columns["speaker"] == ["sub-01", "sub-01", "sub-02"]
    assert columns["session"] == ["1", "2", "1"]
    assert columns["task"] == ["read", "talk", "read"]
    assert columns["age"] == ["40", "40", ""]
    assert columns["mood"] == ["low", "fair", ""]
    assert columns["room"] == ["", "", "B"]
    assert columns["phq.total"] == ["", "12", ""]
    assert columns["gad.total"] == ["5", "5", ""]
    assert "1 row without audio: '03'" in columns["notes"]
    assert "several different rows for '02'" in columns["notes"]


def test_dataset_with_turn_files_keeps_its_labels(bids_directory):
    path = bids_directory / "sub-01/ses-1/beh/sub-01_ses-1_task-read_audio.rttm"
    write_rttm(path, [("INV", 0, 1), ("PAR", 1, 2)])
    columns = list_dataset(bids_directory, "turns", speaker="PAR")
    assert columns["spans"] == ["16000:32000"]
    assert columns["speaker"] == ["sub-01"]
    assert columns["age"] == ["40"]


SPEECHBRAIN_UTTERANCES = {
    "u1": {"wav": {"file": "{data_root}/a.wav", "start": 8000, "stop": 16000}, "spk_id": "A"},
    "u2": {"wav": "{data_root}/a.wav", "length": 2.0, "spk_id": "B"},
}


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("train.json", json.dumps(SPEECHBRAIN_UTTERANCES, indent=2)),
        (
            "train.csv",
            "ID,duration,wav,start,stop,spk_id\n"
            "u1,2.0,$data_root/a.wav,8000,16000,A\nu2,2.0,$data_root/a.wav,0,0,B",
        ),
        ("train.csv", "ID,duration,wav,start,stop,spk_id\nu1,1,a.wav,1,2,A\nu2,2,a.wav,0,,B"),
    ],
    ids=["json", "samples", "seconds"],
)
def test_speechbrain_manifest_is_listed(corpus, filename, content):
    path = write_file(corpus / "a.wav", encode_wav(make_noise(1), 8000))
    columns = list_dataset(write_file(corpus / "save" / filename, content), "speechbrain")
    assert columns["path"] == [str(path)] * 2
    assert columns["spans"] == ["16000:32000", "0:"]
    assert columns["speaker"] == ["A", "B"]
    assert columns["label_id"] == ["u1", "u2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"u": {"wav": "a.wav"}, "u": {"wav": "b.wav"}}', "'u' occurs twice"),
        ('{"u": {"wav": "{data_root}/absent.wav"}}', "that the placeholder stands for"),
    ],
)
def test_invalid_speechbrain_manifest_is_rejected(corpus, content, message):
    with pytest.raises(SourceError, match=message):
        list_dataset(write_file(corpus / "train.json", content), "speechbrain")


@pytest.mark.parametrize("storage_format", ["csv", "parquet"])
def test_audformat_tables_are_combined(corpus, storage_format):
    audformat = pytest.importorskip("audformat")
    database = audformat.Database("study")
    database["speaker"] = audformat.MiscTable(pd.Index([3, 8], name="speaker", dtype="Int64"))
    database["speaker"]["age"] = audformat.Column()
    database["speaker"]["age"].set([31, 34])
    database.schemes["speaker"] = audformat.Scheme("int", labels="speaker")
    database.schemes["room"] = audformat.Scheme(labels={"A": {"size": "large"}})
    database.splits["training"] = audformat.Split("train")
    database["files"] = audformat.Table(audformat.filewise_index(["a.wav", "b.wav"]))
    index = audformat.segmented_index(["a.wav", "a.wav"], ["0s", "1s"], ["1s", pd.NaT])
    database["mood.train"] = audformat.Table(index, split_id="training")
    for table_id, name, scheme_id, values in (
        ("files", "speaker", "speaker", [3, 8]),
        ("files", "room", "room", ["A", None]),
        ("mood.train", "mood", None, ["sad", "calm"]),
    ):
        database[table_id][name] = audformat.Column(scheme_id=scheme_id)
        database[table_id][name].set(values)
    database.save(str(corpus), storage_format=storage_format)
    columns = list_dataset(corpus, "audformat")
    assert columns["name"] == ["b.wav", "a.wav", "a.wav"]
    assert columns["spans"] == ["0:", "0:16000", "16000:"]
    assert columns["speaker"] == ["8", "3", "3"]
    assert columns["age"] == ["34", "31", "31"]
    assert columns["size"] == ["", "large", "large"]
    assert columns["mood"] == ["", "sad", "calm"]
    assert columns["split"] == ["", "train", "train"]


def test_pickled_audformat_table_is_rejected(corpus):
    write_file(corpus / "db.yaml", "name: study\ntables:\n  files: {type: filewise}")
    write_files(corpus, "db.files.pkl")
    with pytest.raises(SourceError, match="has no Parquet or CSV file"):
        list_dataset(corpus, "audformat")
