"""The kind, classes and positive class of a target; derived and recoded targets."""

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS, make_dataset, make_store

SINGLE_REPEAT_OPTIONS = FAST_SWEEP_OPTIONS | {"repeats": 1}


@pytest.mark.parametrize(
    ("labels", "options", "kind", "classes", "positive"),
    [
        ([0, 1, 1], {}, "classes", [0, 1], 1),
        (["MDD", "HC", "MDD"], {}, "classes", ["HC", "MDD"], 1),
        (["case", "control", "case"], {}, "classes", ["case", "control"], 0),
        (["a", "b", "b"], {}, "classes", ["a", "b"], 0),
        (["a", "b", "b"], {"positive": "b"}, "classes", ["a", "b"], 1),
        ([3, 0, 1], {}, "ordered", [0, 1, 3], None),
        (
            ["mid", "low", "top"],
            {"order": "top,mid,low,unused"},
            "ordered",
            ["top", "mid", "low"],
            None,
        ),
        (list(range(7)), {}, "numeric", [], None),
        ([0.5, 1, 2], {}, "numeric", [], None),
        (list(range(7)), {"kind": "classes"}, "classes", list(range(7)), None),
    ],
)
def test_target_is_inferred_from_labels_and_options(labels, options, kind, classes, positive):
    dataset = make_dataset(range(len(labels)), labels, **options)
    assert dataset.target.kind == kind
    assert dataset.target.classes == classes
    assert dataset.target.positive == positive
    assert dataset.target.decode_labels(dataset.y).tolist() == labels


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("depressed", "remitted"),
        ("Depressed", "not depressed"),
        ("depressed", "nondepressed"),
        ("current MDD", "remitted MDD"),
        ("not remitted", "remitted"),
        ("patient", "volunteer"),
        ("yes", "no"),
        ("affected", "unaffected control"),
        ("proband", "unrelated control"),
        ("unmedicated MDD", "volunteer"),
        ("drug-free patient", "comparison"),
        ("unipolar depression", "depression-free"),
        ("manic", "euthymic"),
        ("ALS", "healthy controls"),
    ],
)
def test_positive_class_is_inferred_from_clinical_terms(positive, negative):
    for labels in ([positive, positive, negative], [positive, negative, negative]):
        target = make_dataset(range(3), labels).target
        assert target.classes[target.positive] == positive


@pytest.mark.real_figures
def test_arbitrary_positive_class_is_reported_with_both_recalls(store):
    make_store(store)
    output = run_cli("sweep", store, "--target", "task", "--heads", "ridge", "--layers", "2")
    assert "the later, 'talk', is the positive class" in output.stderr
    assert "of the “talk” segments (sensitivity)" in output.stdout
    assert "of the “read” ones (specificity)" in output.stdout


def test_derived_target_is_null_where_its_source_column_is_null(multi_site_store):
    result = embedstore.sweep(multi_site_store, target="Score >= 10", **SINGLE_REPEAT_OPTIONS)
    predictions = embedstore.predictions(result["run"])
    expected_labels = np.where(predictions["score"] >= 10, "yes", "no").tolist()
    assert result["speakers"] == 29
    assert predictions["truth"].tolist() == expected_labels
    assert result["target"]["classes"][result["target"]["positive"]] == "yes"


def test_derived_target_rejects_an_undeclared_missing_value_code(store):
    embedstore.label(make_store(store), pd.DataFrame({"speaker": ["3"], "phq": [-999]}))
    with pytest.raises(UsageError, match="missing='phq=-999'"):
        embedstore.sweep(store, target="phq >= 10", **SINGLE_REPEAT_OPTIONS)
    result = embedstore.sweep(store, target="phq >= 10", missing=-999, **SINGLE_REPEAT_OPTIONS)
    assert result["speakers"] == 29


@pytest.mark.parametrize(
    ("target", "recode", "speaker_count"),
    [
        ("dx", "MDD=depressed, HC=control", 30),
        ("dx", {"MDD": None, "HC": None}, 15),
        ("ill", ["0=control", "1.0=depressed"], 30),
    ],
)
def test_recode_renames_merges_and_drops_classes(multi_site_store, target, recode, speaker_count):
    result = embedstore.sweep(
        multi_site_store, target=target, recode=recode, **SINGLE_REPEAT_OPTIONS
    )
    predictions = embedstore.predictions(result["run"])
    expected_labels = np.where(predictions["ill"], "depressed", "control").tolist()
    assert result["speakers"] == speaker_count
    assert predictions["truth"].tolist() == expected_labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "phq >="}, "Cannot read `target`"),
        ({"target": "speaker in (1, 2)"}, "speaker is not one"),
        ({"target": "phq >= 10", "covariates": "phq"}, "cannot be a covariate"),
        ({"target": "dx", "recode": "MD=depressed"}, "No segment has dx 'MD'"),
        ({"target": "dx", "recode": "MDD=Depressed"}, "separate classes"),
        ({"target": "dx", "recode": "MDD"}, "OLD=NEW"),
        ({"target": "dx", "recode": "MDD=a,MDD=b"}, "two new names"),
        ({"target": "phq", "sensitivity": 0.9}, "two classes"),
        ({"target": "ill", "prevalence": 10}, "between 0 and 1"),
    ],
    ids=str,
)
def test_invalid_target_options_are_rejected(multi_site_store, options, message):
    with pytest.raises(UsageError, match=message):
        embedstore.sweep(multi_site_store, **FAST_SWEEP_OPTIONS, **options)
