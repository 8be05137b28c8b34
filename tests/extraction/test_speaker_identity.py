"""One speaker id for two people, in `extract`, `label` and `import`."""

import pandas as pd
import pytest

import embedstore
from embedstore import SourceError, UsageError
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note

NAMES = ("HC/01_F30_2010", "HC/02_M40_2010", "PT/01_F41_2020")
COMPOUND_PATTERN = "{speaker.group}/{speaker.code}_{sex:1}{age}_*"


@pytest.fixture
def extract_pattern(corpus, extract):
    for seed, name in enumerate(NAMES):
        write_audio(corpus / f"{name}.wav", make_noise(0.3, seed))
    return lambda pattern, **options: extract(corpus, pattern=pattern, model="mfcc", **options)


def test_extract_stops_until_the_id_is_confirmed(extract_pattern, read_column):
    pattern = "{group}/{speaker}_?{age}_*"
    with pytest.raises(SourceError, match=r"'01' has '30', '41'.*speaker\.group"):
        extract_pattern(pattern)
    assert read_column("id") == []
    assert has_note(extract_pattern(pattern, same_speakers=True), "taken as one person")
    assert not has_note(extract_pattern(pattern), "conflicts")


def test_dry_run_stops_where_extract_would(extract_pattern, tmp_path):
    pattern = "{group}/{speaker}_?{age}_*"
    with pytest.raises(SourceError, match="'01' has '30', '41'"):
        extract_pattern(pattern, dry_run=True)
    table = write_file(tmp_path / "l.csv", "speaker,sex\n02,F")
    with pytest.raises(SourceError, match="'02' has 'M', 'F'"):
        extract_pattern("*/{speaker}_{sex:1}*", labels=table, dry_run=True)
    extract_pattern(pattern, same_speakers=True)
    assert not has_note(extract_pattern(pattern, dry_run=True), "conflicts")


def test_time_between_visits_explains_an_age_gap(extract_pattern, read_column):
    extract_pattern("*/{speaker}_?{age}_{year}.wav")
    assert read_column("age") == [30, 40, 41]


def test_pattern_builds_the_speaker_from_several_fields(extract_pattern, read_column):
    extract_pattern(COMPOUND_PATTERN)
    assert read_column("speaker") == ["HC-01", "HC-02", "PT-01"]
    assert read_column("code") == ["01", "02", "01"]
    with pytest.raises(UsageError, match="both"):
        extract_pattern("{speaker.group}/{speaker}_*")


def test_label_table_of_extract_cannot_replace_a_person(extract_pattern, tmp_path):
    table = write_file(tmp_path / "l.csv", "speaker,sex\n02,F")
    with pytest.raises(SourceError, match="'02' has 'M', 'F'"):
        extract_pattern("*/{speaker}_{sex:1}*", labels=table)


@pytest.mark.parametrize(
    "cells", [{"age": [60]}, {"sex": ["male"]}, {"speaker": ["HC-02"]}], ids=str
)
def test_label_stops_until_the_id_is_confirmed(extract_pattern, store, cells):
    extract_pattern(COMPOUND_PATTERN)
    table = pd.DataFrame({"path": [NAMES[0]], **cells})
    with pytest.raises(SourceError, match="same_speakers=True"):
        embedstore.label(store, table)
    assert embedstore.label(store, table, same_speakers=True)["replaced"] == dict.fromkeys(cells, 1)


def test_smaller_age_gaps_stop_label_if_several_ids_have_them(extract_pattern, store):
    extract_pattern(COMPOUND_PATTERN)
    table = pd.DataFrame({"speaker": ["HC-01", "HC-02"], "age": [36, 47]})
    with pytest.raises(SourceError, match="2 speaker ids"):
        embedstore.label(store, table)
    assert embedstore.label(store, table[:1])["replaced"] == {"age": 1}


def test_label_names_the_values_that_it_replaces(extract_pattern, store, tmp_path, read_column):
    extract_pattern(COMPOUND_PATTERN)
    table = write_file(tmp_path / "l.csv", "id,age,sex\n1,31,Female\n2,-999,M")
    options = ("--on", "code=id", "--where", "group == HC", "--missing", "-999")
    result = run_cli("label", store, table, *options)
    assert "Replacing the age of 2 segments: '30' by '31' (HC-01)" in result.stderr
    assert read_column("age") == [31, "-", 41]


def test_import_compares_excluded_demographics(extract_pattern, store):
    extract_pattern(COMPOUND_PATTERN)
    table = pd.DataFrame({"speaker": ["HC-01"], "sex": ["M"], "f0": [200]})
    with pytest.raises(SourceError, match="'HC-01' has 'F', 'M'"):
        embedstore.import_features(store, table, name="f", exclude="sex")
    result = embedstore.import_features(store, table, name="f", exclude="sex", same_speakers=True)
    assert result["columns"] == ["f0"]


def test_label_keeps_spellings_that_a_spreadsheet_changed(extract_pattern, store, read_column):
    extract_pattern("*/{speaker}_*")
    embedstore.label(store, pd.DataFrame({"path": NAMES[:2], "smoker": [True, False]}))
    table = pd.DataFrame({"path": NAMES[1:], "speaker": ["2", "1.0"], "smoker": ["FALSE", "TRUE"]})
    assert embedstore.label(store, table)["changed"] == {"speaker": 0, "smoker": 1}
    assert read_column("smoker") == ["True", "False", "True"]


@pytest.mark.parametrize(
    ("speakers", "message"), [(["7", "7.0"], "decimal point"), (["1.23457E+11"] * 2, "rounded")]
)
def test_corrupted_speaker_ids_are_rejected(extract_pattern, corpus, extract, speakers, message):
    paths = [str(corpus / f"{name}.wav") for name in NAMES[:2]]
    with pytest.raises(SourceError, match=message):
        extract(pd.DataFrame({"path": paths, "speaker": speakers}), model="mfcc", name="study")


def test_class_nat_is_not_the_missing_time_of_pandas(extract_pattern, store, read_column):
    extract_pattern(COMPOUND_PATTERN)
    embedstore.label(store, pd.DataFrame({"path": NAMES, "voice": ["nat", "syn", "nat"]}))
    assert read_column("voice") == ["nat", "syn", "nat"]


def test_null_words_are_missing_and_na_is_a_suspected_code(extract_pattern, store, read_column):
    extract_pattern(COMPOUND_PATTERN)
    table = pd.DataFrame({"path": NAMES, "dx": ["mdd", "n/a", "NA"]})
    embedstore.label(store, table)
    assert read_column("dx") == ["mdd", "-", "NA"]
    with pytest.raises(UsageError, match="dx=na"):
        embedstore.sweep(store, target="dx")
    embedstore.label(store, table, missing="dx=none")
    assert read_column("dx") == ["mdd", "n/a", "NA"]
