"""Audio that appears under several speaker ids must not leak across a split."""

import json
from pathlib import Path

import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from embedstore.heads.report.methods import build_methods_paragraph
from embedstore.heads.report.text_summary import summarize_result
from helpers.audio import make_noise, write_audio
from helpers.cli import extract_from_stdin
from helpers.files import write_file
from helpers.results import has_note

pytestmark = pytest.mark.real_figures

SWEEP_OPTIONS = {"target": "y", "heads": "ridge", "folds": 3}


@pytest.fixture
def manifest(corpus):
    """A manifest of eight speakers, p0 to p7, with one 1.5 s recording each."""
    for index in range(8):
        write_audio(corpus / f"{index}.wav", make_noise(1.5, index))
    rows = [f"{index}.wav,p{index},{index % 2}" for index in range(8)]
    return write_file(corpus / "manifest.csv", "\n".join(["path,speaker,y", *rows]))


def write_span_manifest(path, rows):
    return write_file(path, "\n".join(["path,speaker,y,start,end", *rows]))


def assert_same_fold_in_each_repeat(result, speakers):
    predictions = pd.read_parquet(Path(result["run"], "repeats.parquet"))
    predictions = predictions[predictions["speaker"].isin(speakers)]
    assert predictions.groupby("repeat")["fold"].nunique().max() == 1


@pytest.mark.parametrize(
    "rows", [["copy.wav,twin,0,0.2,0.9"], ["0.wav,twin,0,0.2,0.9", "0.wav,x,1,1,"]]
)
def test_one_recording_under_two_ids_stays_in_one_fold(manifest, corpus, extract, store, rows):
    extract(manifest)
    write_file(corpus / "copy.wav", (corpus / "0.wav").read_bytes())
    extract(write_span_manifest(corpus / "other.csv", rows), name="other")
    result = embedstore.sweep(store, repeats=8, **SWEEP_OPTIONS)
    assert_same_fold_in_each_repeat(result, ["p0", "twin"])
    assert has_note(result, "share a recording")
    duplicates = embedstore.similar(store, duplicates=True)["duplicates"]
    assert {"speakers": ["p0", "twin"], "score": 1, "reason": "the same recording"} in duplicates


def test_two_speakers_of_one_conversation_are_not_grouped(manifest, corpus, extract, store):
    write_audio(corpus / "talk.wav", make_noise(2, 99))
    turns = write_span_manifest(corpus / "turns.csv", ["talk.wav,a,0,0,1", "talk.wav,b,1,1,2"])
    extract(manifest)
    extract(turns, name="turns")
    assert not has_note(embedstore.sweep(store, **SWEEP_OPTIONS), "share a")


@pytest.mark.usefixtures("manifest")
def test_interviewer_in_a_separate_source_does_not_group_the_patients(corpus, extract, store):
    patient_rows = [f"{index}.wav,p{index},{index % 2},0,0.7" for index in range(8)]
    doctor_rows = [f"{index}.wav,doc,0,0.8,1.5" for index in range(8)]
    extract(write_span_manifest(corpus / "patients.csv", patient_rows), name="patients")
    extract(write_span_manifest(corpus / "doctor.csv", doctor_rows), name="doctor")
    assert not has_note(embedstore.sweep(store, **SWEEP_OPTIONS), "share a")


def test_piped_windows_of_one_stream_stay_in_one_fold(manifest, extract, store, tmp_path):
    extract(manifest)
    waveform = make_noise(3, 50)
    for speaker, window in (("first", 1), ("second", 0.7)):
        output = extract_from_stdin(store, waveform, "--speaker", speaker, "--window", window)
        assert output.exit_code == 0
    embedstore.label(store, write_file(tmp_path / "labels.csv", "speaker,y\nfirst,0\nsecond,0"))
    result = embedstore.sweep(store, repeats=8, **SWEEP_OPTIONS)
    assert_same_fold_in_each_repeat(result, ["first", "second"])


@pytest.mark.parametrize("is_first_release", [False, True])
def test_finetuning_speakers_are_recognized_in_new_windows_under_new_ids(
    manifest, extract, store, tmp_path, is_first_release
):
    extract(manifest)
    result = embedstore.finetune(store, target="y", schedule="full:1", folds="2:1:1", device="cpu")
    if is_first_release:  # it recorded segment keys, and no recordings
        config_path = Path(result["encoder"], "config.json")
        config = json.loads(config_path.read_text())
        del config["embedstore"]["recordings"]
        config_path.write_text(json.dumps(config))
    new_store = tmp_path / "new"
    extract(manifest, new_store, model=result["encoder"], window=0.5, speaker_prefix="new-")
    with pytest.raises(UsageError, match="there are 2"):  # only the test speakers are unseen
        embedstore.sweep(new_store, target="y")


@pytest.fixture
def extract_two_sites(manifest, corpus, extract, store):
    """Extract `manifest`, and a second source whose q0 and q1 are trimmed copies of p0 and p1."""
    for index in range(6):
        waveform = make_noise(1.5, index if index < 2 else 10 + index)
        write_audio(corpus / f"q{index}.wav", 0.5 * waveform[1234:])
    rows = [f"q{index}.wav,q{index},{index % 2},test" for index in range(6)]
    extract(manifest, name="first")
    extract(write_file(corpus / "q.csv", "\n".join(["path,speaker,y,part", *rows])), name="second")
    embedstore.label(store, pd.DataFrame({"speaker": [f"p{i}" for i in range(8)], "part": "train"}))


@pytest.mark.slow
@pytest.mark.usefixtures("extract_two_sites")
def test_trimmed_copy_stays_in_the_fold_of_its_original(store):
    result = embedstore.sweep(store, repeats=6, **SWEEP_OPTIONS)
    assert_same_fold_in_each_repeat(result, ["p0", "q0"])
    assert_same_fold_in_each_repeat(result, ["p1", "q1"])
    assert result["shared_audio"]["groups"] == 2
    assert "Audio was shared by 4 ids. They formed 2 groups" in build_methods_paragraph(result)


@pytest.mark.slow
@pytest.mark.usefixtures("extract_two_sites")
@pytest.mark.parametrize("split", [{"test_where": "source == second"}, {"folds": "part"}])
def test_copies_are_left_out_of_a_predefined_test_set(store, split):
    result = embedstore.sweep(store, target="y", heads="ridge", **split)
    predictions = pd.read_parquet(Path(result["run"], "predictions.parquet"))
    assert set(predictions["speaker"]) == {"q2", "q3", "q4", "q5"}
    assert result["shared_audio"]["excluded_speakers"] == 2
    assert "2 ids with 2 segments had to be left out" in " ".join(summarize_result(result))


@pytest.mark.usefixtures("extract_two_sites")
def test_test_set_of_nothing_but_copies_is_refused(store):
    with pytest.raises(UsageError, match="Every test speaker has the same audio"):
        embedstore.sweep(store, target="y", test_where="speaker == q0 or speaker == q1")


@pytest.mark.slow
@pytest.mark.usefixtures("extract_two_sites")
def test_copies_of_finetuning_audio_are_never_scored(store, corpus, extract):
    finetuning = {"schedule": "full:1", "folds": "2:1:1", "device": "cpu"}
    tuned = embedstore.finetune(store, target="y", where="source == first", **finetuning)
    unseen_ids = set(pd.read_parquet(Path(tuned["run"], "predictions.parquet"))["speaker"])
    copied_ids = {f"q{index}" for index in range(2) if f"p{index}" not in unseen_ids}
    extract(corpus / "q.csv", name="second", model=tuned["encoder"])
    model = next(spec.id for spec in embedstore.open(store).specs if spec.is_finetuned)
    result = embedstore.sweep(store, where="source == second", model=model, **SWEEP_OPTIONS)
    scored_ids = set(pd.read_parquet(Path(result["run"], "predictions.parquet"))["speaker"])
    assert copied_ids
    assert scored_ids == {f"q{index}" for index in range(6)} - copied_ids
