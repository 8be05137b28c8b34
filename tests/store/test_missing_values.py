"""A suspected missing-value code such as -999 is not used until the user declares it."""

import json

import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from embedstore.store.missing_codes import detect_missing_codes
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS, make_store
from helpers.files import write_file
from helpers.results import has_note


@pytest.mark.parametrize(
    ("values", "expected_codes"),
    [
        ([0, 3, 27, -999], [-999]),
        ([0, 3, 27, -99, -98, 999], [-99, -98, 999]),
        ([0, 1, -9], [-9]),
        ([0, 1, 9], [9]),
        ([0, 5, 12, 20, -1], [-1]),
        ([0.5, 3, 27, 99], [99]),
        (["mild", "severe", "-999"], ["-999"]),
        ([*range(28), -1, -3], [-3, -1]),
        ([*range(28), -1, -9], [-9, -1]),
        ([1, 2, 8, 9], [8, 9]),
        ([0, 1, 2, 3, 7, 9], [7, 9]),
        ([0, 20, 44, 77, 88], [77, 88]),
        ([0, 20, 63, 88, 99], [88, 99]),
        (list(range(10)), []),
        ([18, 45, 70, 85, 88, 99], []),
        ([-2, -1, 0, 1, 2], []),
        ([-1, 1], []),
        ([0, 3, 9], []),
        ([-120, -99, -40], []),
    ],
)
def test_outlying_codes_are_detected(values, expected_codes):
    assert detect_missing_codes(pd.Series(values)) == expected_codes


@pytest.fixture
def coded_table(store, tmp_path):
    """Fill `store`, label it with undeclared codes, and return the path of that label table."""
    make_store(store)
    table = write_file(tmp_path / "l.csv", "speaker,phq,age,ill\n0,-999,,\n1,-99.0,,\n2,,-999,-99")
    embedstore.label(store, table)
    return table


def count_swept_speakers(store, **options):
    return embedstore.sweep(store, **options, **FAST_SWEEP_OPTIONS)["speakers"]


@pytest.mark.parametrize(
    "options",
    [
        {"target": "phq"},
        {"target": "ill"},
        {"target": "mood", "covariates": "age"},
        {"target": "mood", "where": "age < 40"},
        {"target": "mood", "stratify": "age"},
        {"target": "mood", "by": "ill"},
        {"target": "mood", "ablate": "ill"},
        {"target": "mood", "folds": "ill"},
    ],
)
def test_any_use_of_an_undeclared_code_is_rejected(coded_table, store, options):
    with pytest.raises(UsageError, match=r"missing='\w+=-99"):
        embedstore.sweep(store, **options)


def test_commands_apply_the_declaration(coded_table, store, tmp_path):
    assert count_swept_speakers(store, target="mood", where="age > 32") > 10
    assert count_swept_speakers(store, target="phq", missing=[-999, -99]) == 28
    assert count_swept_speakers(store, target="phq", missing="none") == 30
    with pytest.raises(UsageError, match="phq is -99 in"):
        embedstore.sweep(store, target="phq", missing=-999)
    for command in ("train", "finetune"):
        assert "--missing phq=-999,-99" in run_cli(command, store, "--target", "phq").stderr
    search_arguments = ("similar", store, "--speaker", "5", "--where", "age < 40")
    assert run_cli(*search_arguments).exit_code == 2
    assert run_cli(*search_arguments, "--missing", "-999").exit_code == 0
    with pytest.raises(UsageError, match="missing="):
        embedstore.open(store).features().dataset(1, target="phq")
    assert "phq contains '-999', '-99'" in run_cli("info", store).stdout
    run_cli("export", store, tmp_path / "out.parquet", "--missing", "-999,-99")
    assert pd.read_parquet(tmp_path / "out.parquet")["phq"].min() == 0


def test_suggested_declaration_applies_only_to_its_label(coded_table, store):
    declaration = "phq=-999,-99"
    assert count_swept_speakers(store, target="phq", missing=declaration) == 28
    assert embedstore.open(store, missing=declaration).segments["ill"].min() == -99


def test_label_saves_the_declaration(coded_table, store):
    result = embedstore.label(store, coded_table, missing="-999,-99")
    assert has_note(result, "phq counts as missing")
    sweep_result = embedstore.sweep(store, target="ill", **FAST_SWEEP_OPTIONS)
    assert sweep_result["target"]["classes"] == [0, 1]
    assert embedstore.open(store, missing="none").segments["phq"].min() == 0
    assert embedstore.open(store, missing="phq=none").segments["phq"].min() == -999
    embedstore.label(store, coded_table, missing="phq=none")
    assert count_swept_speakers(store, target="phq") == 30
    assert embedstore.verify(store)["ok"]


def test_extract_saves_the_declaration(store, corpus, extract):
    for name in "abc":
        write_audio(corpus / f"{name}.wav", make_noise(0.2, ord(name)))
    manifest = write_file(corpus / "m.csv", "path,phq\na.wav,3\nb.wav,refused\nc.wav,-999")
    dry_run = run_cli("extract", manifest, "--dry-run", "--missing", "refused,-999", "--json")
    assert json.loads(dry_run.stdout)["labels"]["phq"]["missing"] == 2
    extract(manifest, missing=["Refused", -999])
    assert embedstore.open(store).segments["phq"].fillna(0).tolist() == [3, 0, 0]
