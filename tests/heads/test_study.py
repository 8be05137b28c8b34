"""Study files: `run`, and the `study.toml` of a run."""

import json
import os
import shutil
import tarfile
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import embedstore
from embedstore.extraction import interview_diarization
from embedstore.extraction.step_records import read_finished_diarization
from embedstore.heads.study_file import load_study
from embedstore.store.step_history import read_step_history
from helpers.audio import make_voice, write_audio
from helpers.cli import run_cli
from helpers.diarized import segment_with_result, write_two_tone_recording
from helpers.files import REPOSITORY_ROOT, find_files_containing, write_file

STEPS = """
[[step]]
command = "extract"
source = "audio"
pattern = "{speaker}/{kind}.wav"
model = "mfcc"

[[step]]
command = "label"
table = "labels.csv"

[[step]]
command = "import"
table = "features.csv"
name = "table"

[[step]]
command = "sweep"
target = "kind"
heads = "ridge"
folds = 2
repeats = 1
no-balance = true
"""
SWEEP_OPTIONS = {"target": "kind", "heads": "ridge", "folds": 2, "repeats": 1}
SPEAKERS = [f"person{index}" for index in range(6)]


def write_speaker_table(path, column, values):
    pd.DataFrame({"speaker": SPEAKERS, column: values}).to_csv(path, index=False)
    return path


def write_speaker_audio(directory, speaker, seed):
    for kind in ("low", "high"):
        write_audio(directory / f"{speaker}/{kind}.wav", make_voice(kind, seed, 0.2))


@pytest.fixture
def study(corpus):
    """The path of a study file of `STEPS`, whose store is the fixture `store`."""
    for index, speaker in enumerate(SPEAKERS):
        write_speaker_audio(corpus / "audio", speaker, index)
    write_speaker_table(corpus / "labels.csv", "site", ["north", "south"] * 3)
    write_speaker_table(corpus / "features.csv", "x", [0.5, 0.1, 0.4, 0.2, 0.3, 0.7])
    return write_file(corpus / "study.toml", f'store = "../study.store"\n{STEPS}')


@pytest.fixture
def preparation_study(study):
    """`study`, without its sweep."""
    return write_file(study, study.read_text().rpartition("[[step]]")[0])


def list_done_flags(study):
    return [step["already_done"] for step in embedstore.run(study)["steps"]]


def get_run_study(result):
    return Path(result["run"], "study.toml")


def read_steps(study):
    return tomllib.loads(study.read_text())["step"]


def list_commands(study):
    return [step["command"] for step in read_steps(study)]


def read_header(study):
    return " ".join(line[2:] for line in study.read_text().splitlines() if line.startswith("# "))


def test_second_call_skips_every_step(study, store):
    first = embedstore.run(study)
    assert first["store"] == str(store)
    assert [step["already_done"] for step in first["steps"]] == [False] * 4
    second = embedstore.run(study)
    assert [step["already_done"] for step in second["steps"]] == [True] * 4
    assert second["steps"][-1]["result"] == first["steps"][-1]["result"]


def test_new_recording_repeats_the_later_steps(preparation_study, corpus, read_column):
    (corpus / "audio/person5/low.wav").rename(corpus / "low.wav")
    embedstore.run(preparation_study)
    (corpus / "low.wav").rename(corpus / "audio/person5/low.wav")
    assert list_done_flags(preparation_study) == [False, False, False]
    assert "-" not in read_column("site")
    assert embedstore.open(corpus.parent / "study.store").features("table").covered().all()


def test_edited_table_repeats_its_step_and_the_sweep(study, corpus, read_column):
    embedstore.run(study)
    write_speaker_table(corpus / "labels.csv", "site", "east")
    assert list_done_flags(study) == [True, False, False, False]
    assert set(read_column("site")) == {"east"}


def test_tables_are_applied_again_after_another_one(preparation_study, store, corpus, read_column):
    embedstore.run(preparation_study)
    embedstore.label(store, write_speaker_table(corpus / "other.csv", "site", "east"))
    embedstore.run(preparation_study)
    assert set(read_column("site")) == {"north", "south"}
    assert list_done_flags(preparation_study) == [True] * 3


def test_removed_feature_set_is_imported_again(preparation_study, store):
    embedstore.run(preparation_study)
    embedstore.remove(store, model="table", yes=True)
    assert list_done_flags(preparation_study) == [True, True, False]


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ('command = "swep"', r"step 5: The key 'command' cannot be 'swep'. Did you mean 'sweep'"),
        ('target = "kind"', r"step 5: The key 'command' is required"),
        ('command = "sweep"', r"step 5 \(sweep\): The key 'target' is required"),
        ('command = "train"\ntraget = "y"', r"Unknown key 'traget'. Did you mean 'target'"),
        ('command = "sweep"\ntarget = "y"\nseed = "x"', r"`seed` takes an integer"),
        ('command = "sweep"\ntarget = "y"\nheads = "rige"', r"Unknown head 'rige'"),
        ('command = "sweep"\ntarget = "y"\nbalance = true\nno-balance = true', r"repeats the"),
        ('command = "train"\ntarget = "y"\nside-by-side = "task"', r"cannot be saved"),
        ('command = "finetune"\ntarget = "y"\nschedule = "x"', r"Cannot parse `schedule="),
        ('command = "label"\ntable = "absent.csv"', r"'table' names .*absent.csv, which does not"),
        ('command = "label"\ntable = "labels.csv"\nstore = "s"', r"All steps share one store"),
        ('command = "extract"\nsource = "audio"\nwatch = true', r"'watch' does not apply"),
        ('command = "extract"\nsource = "audio"\nhop = 1', r"`hop` needs `window`"),
        ('command = "extract"\nsource = "audio"\nmodel = "./absent"', r"'model' names"),
        ("[sweep]", r"unknown top-level key 'sweep'"),
        ("command = sweep", r"is not a TOML file: .*line 27"),
    ],
)
def test_invalid_step_stops_before_the_first_step(study, store, table, expected_message):
    write_file(study, f"{study.read_text()}\n[[step]]\n{table}\n")
    with pytest.raises(embedstore.EmbedstoreError, match=expected_message):
        embedstore.run(study)
    assert not store.exists()


def test_error_of_a_running_step_has_its_number(study):
    write_file(study, study.read_text().replace('target = "kind"', 'target = "absent"'))
    result = run_cli("run", study)
    assert result.exit_code == 2
    assert "study.toml, step 4 (sweep): " in result.stderr


def test_only_paths_are_resolved_against_the_file(corpus):
    (corpus / "participant").mkdir()
    (corpus / "checkpoint").mkdir()
    options = (
        'speaker = "participant"\nmodel = ["checkpoint:padded", "org/name"]\n"--last-layer" = 2'
    )
    study = write_file(corpus / "s.toml", f'[[step]]\ncommand = "extract"\nsource = "."\n{options}')
    assert load_study(study, "s.store").steps[0]["options"] == {
        "source": str(corpus),
        "speaker": "participant",
        "model": [f"{corpus}/checkpoint:padded", "org/name"],
        "last_layer": 2,
    }
    with pytest.raises(embedstore.UsageError, match="names no store"):
        load_study(study, None)


def test_demo_study_is_valid():
    plan = load_study(REPOSITORY_ROOT / "data/clinic/study.toml", None)
    assert plan.store == REPOSITORY_ROOT / "demo/clinic.store"


@pytest.mark.slow
def test_run_of_separate_commands_is_reproduced_in_a_new_store(study, store, tmp_path, monkeypatch):
    monkeypatch.chdir(study.parent)
    for _ in range(2):
        run_cli("extract", "audio", store, "--pattern", "{speaker}/{kind}.wav", "--model", "mfcc")
        run_cli("label", store, "labels.csv")
        run_cli("import", store, "features.csv", "--name", "table")
    options = SWEEP_OPTIONS | {"model": ["mfcc", "table"], "by": ("site",), "recode": {"low": "a"}}
    original = embedstore.train(store, **options)
    assert list_commands(get_run_study(original)) == ["extract", "label", "import", "train"]
    assert "Incomplete" not in read_header(get_run_study(original))

    monkeypatch.chdir(tmp_path)
    output = run_cli("run", get_run_study(original), "--store", "copy.store", "--json").stdout
    reproduced = json.loads(output)["steps"][-1]["result"]
    assert Path(reproduced["run"]) == tmp_path / "copy.store/runs" / Path(original["run"]).name
    assert reproduced["headline"] == original["headline"]
    assert embedstore.verify(store)["ok"]


def test_settings_repeat_the_run(preparation_study, store):
    embedstore.run(preparation_study)
    result = embedstore.sweep(store, **SWEEP_OPTIONS)
    settings = json.loads(Path(result["run"], "settings.json").read_text())
    assert embedstore.sweep(store, **settings)["run"] == result["run"]


def test_settings_of_an_earlier_release_name_every_key_to_remove(store):
    settings = SWEEP_OPTIONS | {"command": "sweep", "feature_sets": [], "copies": {}}
    expected_message = r"Remove or rename each of: command, feature_sets, copies\. It takes"
    with pytest.raises(embedstore.UsageError, match=expected_message):
        embedstore.sweep(store, **settings)


def test_exported_model_has_no_path(preparation_study, store, corpus, tmp_path):
    embedstore.run(preparation_study)
    embedstore.export_model(embedstore.train(store, **SWEEP_OPTIONS)["run"], tmp_path / "model")
    assert find_files_containing(tmp_path / "model", [bytes(corpus)]) == []


def test_moved_inputs_and_removed_sets_are_not_written(study, store, corpus, tiny_model, extract):
    extract(corpus / "audio", pattern="{speaker}/{kind}.wav", model=tiny_model)
    embedstore.label(store, corpus / "labels.csv")
    moved = shutil.move(corpus, corpus.with_name("moved"))
    embedstore.remove(store, model="tiny", yes=True)
    result = embedstore.run(Path(moved, "study.toml"))["steps"][-1]["result"]
    assert list_commands(get_run_study(result)) == ["extract", "label", "import", "sweep"]
    assert read_steps(get_run_study(result))[0]["model"] == ["mfcc"]
    assert str(corpus) not in get_run_study(result).read_text()


def test_dataframe_is_reported_and_cannot_run(preparation_study, store, tmp_path):
    embedstore.run(preparation_study)
    embedstore.label(store, pd.DataFrame({"speaker": SPEAKERS, "arm": "a"}))
    run_study = get_run_study(embedstore.sweep(store, **SWEEP_OPTIONS))
    assert "Incomplete: save each <DataFrame>" in read_header(run_study)
    with pytest.raises(embedstore.SourceError, match=r"step 4 \(label\)"):
        embedstore.run(run_study, store=tmp_path / "copy.store")


def test_store_of_an_earlier_release_is_reported_as_incomplete(tmp_path):
    with tarfile.open(REPOSITORY_ROOT / "tests/released/0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run_study = get_run_study(embedstore.sweep(tmp_path / "study.store", layers=1, **SWEEP_OPTIONS))
    assert "did not record its first steps" in read_header(run_study)
    assert read_steps(run_study)[0]["command"] == "extract"


@pytest.mark.slow
def test_forget_removes_the_speaker_from_recorded_steps(preparation_study, store, corpus):
    embedstore.run(preparation_study)
    write_speaker_audio(corpus / "late", "withdrawn", 7)
    embedstore.extract(corpus / "late", store, pattern="{speaker}/{kind}.wav")
    embedstore.label(store, write_file(corpus / "fix_withdrawn.csv", "speaker,arm\nwithdrawn,a"))
    embedstore.label(store, corpus / "labels.csv", where="speaker != withdrawn")
    run_study = get_run_study(
        embedstore.sweep(store, where="speaker != withdrawn", **SWEEP_OPTIONS)
    )

    embedstore.forget(store, speaker="withdrawn", yes=True)
    assert find_files_containing(store, [b"withdrawn"]) == []
    assert list_commands(run_study) == ["extract", "label", "import", "label", "sweep"]
    assert "A speaker was forgotten" in read_header(run_study)
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
def test_sweep_of_a_fine_tuned_set_is_reproduced(extract_finetuning_corpus, run_finetune, store):
    extract_finetuning_corpus()
    run_finetune(folds="2:1:2")
    (name,) = [spec.name for spec in embedstore.open(store).specs if spec.is_finetuned]
    result = embedstore.sweep(store, model=name, layers=1, **SWEEP_OPTIONS)
    assert list_commands(get_run_study(result)) == ["extract", "finetune", "sweep"]
    reproduced = embedstore.run(get_run_study(result), store=store.with_name("copy.store"))
    assert reproduced["steps"][-1]["result"]["encoders"][0]["name"] == name


@pytest.mark.parametrize("is_added", [False, True])
def test_recording_added_during_diarization_repeats_the_step(corpus, monkeypatch, is_added):
    write_two_tone_recording(corpus / "audio/a.wav")
    write_two_tone_recording(corpus / "audio/b.wav")

    def add_recording(_interviewer):
        if is_added:
            write_two_tone_recording(corpus / "audio/late.wav")
        return []

    monkeypatch.setattr(interview_diarization, "load_enrollments", add_recording)
    segment_with_result(corpus / "audio", corpus / "turns")
    study = write_file(
        corpus / "s.toml", '[[step]]\ncommand="segment"\nsource="audio"\nout="turns"'
    )
    result = read_finished_diarization(load_study(study, None).steps[0])
    assert (result is None) == is_added


@pytest.mark.slow
def test_diarization_is_skipped_and_recorded(corpus, store):
    clinic = REPOSITORY_ROOT / "data/clinic"
    write_file(corpus / "audio/p01/visit1.ogg", (clinic / "interviews/p01/visit1.ogg").read_bytes())
    steps = f"""
        store = "../study.store"
        [[step]]
        command = "segment"
        source = "audio"
        out = "turns"
        interviewer = "{clinic}/interviewer.ogg"
        [[step]]
        command = "extract"
        source = "audio"
        turns = "turns"
        speaker = "participant"
        model = "mfcc"
    """
    study = write_file(corpus / "study.toml", steps)
    assert list_done_flags(study) == [False, False]
    assert list_done_flags(study) == [True, True]
    (record,) = read_step_history(store).records
    assert record["diarization"] == load_study(study, None).steps[:1]
    os.utime(corpus / "audio/p01/visit1.ogg", (0, 0))
    assert read_finished_diarization(record["diarization"][0]) is None
