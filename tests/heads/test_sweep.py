"""`sweep` and `train` on stores of synthetic vectors."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from synthetic import make_segment_key, write_store

import embedstore
from embedstore import CoverageError, UsageError
from embedstore.heads.models.registry import HEAD_NAMES
from embedstore.heads.runs.saved_model import load_model
from embedstore.heads.selection import fitting, grid
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS, make_store
from helpers.files import write_file
from helpers.results import has_note, read_predictions

pytestmark = pytest.mark.real_figures


@pytest.mark.slow
@pytest.mark.default_heads
@pytest.mark.real_fsync
def test_default_sweep_end_to_end(synthetic_store):
    output = run_cli("sweep", synthetic_store, "--target", "mood", "--by", "sex", "--json")
    assert output.exit_code == 0
    result = json.loads(output.stdout)
    assert result["split"] == "speaker"
    assert list(result["headline"]) == ["segment"]
    scores = result["headline"]["segment"]
    for metric in ("accuracy", "uar", "f1", "macro_f1"):
        assert scores[metric] > 0.95
    assert result["majority"]["segment"]["uar"] == pytest.approx(1 / 3)
    assert {row["head"] for row in result["grid"]} == set(HEAD_NAMES)
    ridge_scores_by_layer = {
        row["layers"][0]: row["score"]
        for row in result["grid"]
        if row["head"] == "ridge" and len(row["layers"]) == 1
    }
    assert ridge_scores_by_layer[1] > 0.95
    assert ridge_scores_by_layer[3] < 0.5
    assert [group["segment"]["count"] for group in result["by"]["sex"].values()] == [120, 120]

    predictions = read_predictions(result)
    assert len(predictions) == 240
    assert (predictions.groupby("speaker")["fold"].nunique() == 1).all()
    accuracy = (predictions["truth"] == predictions["prediction"]).mean()
    assert accuracy == pytest.approx(scores["accuracy"])
    np.testing.assert_allclose(predictions.filter(like="p:").sum(axis=1), 1)

    run_directory = Path(result["run"])
    assert pd.read_parquet(run_directory / "grid.parquet").shape == (240, 1 + len(result["grid"]))
    inputs = json.loads((run_directory / "inputs.json").read_text())
    assert inputs["snapshot"] == embedstore.open(synthetic_store).delta_names
    report = (run_directory / "report.html").read_text()
    assert report.count("<svg") == 4
    assert "<script" not in report
    assert "&lt;script&gt;$\\x$" in report
    assert not re.search(r'(src|href)="[^#]', report)


@pytest.mark.slow
@pytest.mark.default_heads
@pytest.mark.real_fsync
def test_default_train_end_to_end(extract_tone_corpus, store, corpus):
    extract_tone_corpus()
    result = embedstore.train(store, target="kind")
    assert result["repeats"] == 3
    assert {row["head"] for row in result["grid"]} == set(HEAD_NAMES) - {"attention"}
    assert result["headline"]["segment"]["uar"] > 0.9
    assert "<svg" in Path(result["report"]).read_text()
    (member,) = load_model(Path(result["run"])).members
    assert member.head == result["model"]["head"]
    for kind in ("low", "high"):
        (prediction,) = embedstore.predict(result["run"], corpus / f"s0/{kind}.wav")["predictions"]
        assert prediction["prediction"] == kind
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
def test_speaker_level_target_is_also_scored_by_speaker(synthetic_store):
    result = embedstore.sweep(
        synthetic_store,
        target="ill",
        where="task == talk",
        covariates="age,sex",
        **FAST_SWEEP_OPTIONS,
    )
    assert result["headline"]["speaker"]["count"] == 30
    assert result["headline"]["speaker"]["uar"] > 0.9
    assert result["majority"]["speaker"]["accuracy"] == pytest.approx(2 / 3)
    assert result["covariates"]["speaker"]["uar"] == 1
    assert {model["input"] for model in result["chosen"]} == {"mean of layer 2"}


def test_regression_on_a_single_split(synthetic_store):
    result = embedstore.sweep(
        synthetic_store,
        target="phq",
        where="task == talk",
        folds="8:1:1",
        heads="ridge,svm,knn,linear",
    )
    assert result["headline"]["speaker"]["rmse"] < result["majority"]["speaker"]["rmse"] * 0.6
    folds = pd.read_parquet(Path(result["run"], "folds.parquet"))
    speaker_counts = folds.groupby("fold")["speaker"].nunique()
    assert speaker_counts.sum() == 30
    assert set(speaker_counts.index) == {"train", "validation", "test"}


@pytest.mark.slow
def test_test_fold_labels_do_not_affect_its_selection_or_predictions(synthetic_store, tmp_path):
    flipped_store = make_store(tmp_path / "flipped", flipped_fold=0)
    original = embedstore.sweep(synthetic_store, target="ill", folds="fold")
    flipped = embedstore.sweep(flipped_store, target="ill", folds="fold")
    assert original["chosen"][0] == flipped["chosen"][0]
    original_rows = read_predictions(original).query("fold == '0'")
    flipped_rows = read_predictions(flipped).query("fold == '0'")
    assert (original_rows["truth"] != flipped_rows["truth"]).all()
    np.testing.assert_allclose(original_rows["p:1"], flipped_rows["p:1"], atol=1e-4)


@pytest.mark.slow
def test_per_speaker_standardization_changes_the_predictions(synthetic_store):
    options = {"target": "mood", "heads": "knn", "layers": "0:3"}
    baseline = embedstore.sweep(synthetic_store, **options)
    standardized = embedstore.sweep(synthetic_store, per_speaker=True, **options)
    assert standardized["headline"]["segment"]["uar"] > 0.95
    assert not read_predictions(standardized).equals(read_predictions(baseline))


@pytest.mark.slow
def test_sweep_accepts_estimators_and_layer_groups(synthetic_store):
    result = embedstore.sweep(
        synthetic_store,
        target="mood",
        heads=[GaussianNB(), LinearSVC(), "rf"],
        layers=[1, (0, 1)],
        pooling="max,mean+std",
        folds=3,
        repeats=1,
    )
    assert len(result["grid"]) == 3 * 2 * 2
    assert min(row["score"] for row in result["grid"]) > 0.85


def test_train_rejects_estimators(synthetic_store):
    with pytest.raises(UsageError, match="pickling"):
        embedstore.train(synthetic_store, target="mood", heads=[GaussianNB()])


@pytest.fixture
def store_with_finetuned_set(store):
    """`store`, with two pretrained sets and one that was fine-tuned on speakers 0 to 12."""
    make_store(store, "weak", signal_strength=0)
    make_store(store, "strong")
    training_record = {"speakers": list(map(str, range(12))), "keys": [make_segment_key(100)]}
    return make_store(store, "tuned", extra=training_record)


@pytest.mark.slow
def test_sweep_selects_the_better_pretrained_encoder(store_with_finetuned_set):
    result = embedstore.sweep(store_with_finetuned_set, target="mood", **FAST_SWEEP_OPTIONS)
    assert {row["model"] for row in result["grid"]} == {"weak", "strong"}
    assert {model["model"] for model in result["chosen"]} == {"strong"}


def test_speakers_seen_in_finetuning_are_never_scored(store_with_finetuned_set):
    result = embedstore.sweep(
        store_with_finetuned_set, target="mood", model="tuned", **FAST_SWEEP_OPTIONS
    )
    assert has_note(result, "13 speakers")
    assert set(read_predictions(result)["speaker"]) == set(map(str, range(13, 30)))


def test_default_candidate_averages_layers_in_a_large_store(synthetic_store, monkeypatch):
    monkeypatch.setattr(grid, "_MAX_ROWS_FOR_JOINED_LAYERS", 100)
    default_cell = embedstore.sweep(synthetic_store, target="mood", folds="3:1:1")["grid"][0]
    assert default_cell["input"] == "mean+std of layers 0:2 averaged"
    assert default_cell["score"] > 0.7


@pytest.mark.slow
def test_interrupted_sweep_resumes_to_the_same_result(synthetic_store, monkeypatch):
    options = {"target": "mood", "heads": "lda,linear", "seed": 5}
    uninterrupted = embedstore.sweep(synthetic_store, **options)
    expected_predictions = read_predictions(uninterrupted)
    write_arrays = fitting.write_arrays
    call_count = 0

    def interrupt_third_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return write_arrays(*arguments)

    monkeypatch.setattr(fitting, "write_arrays", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        embedstore.sweep(synthetic_store, **options)
    resumed = embedstore.sweep(synthetic_store, **options)
    assert call_count == len(resumed["grid"]) + 1  # only the interrupted candidate is written twice
    assert has_note(resumed, "Resuming")
    assert resumed["grid"] == uninterrupted["grid"]
    pd.testing.assert_frame_equal(read_predictions(resumed), expected_predictions)
    reseeded = embedstore.sweep(synthetic_store, **options | {"seed": 6})
    assert not read_predictions(reseeded).equals(expected_predictions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "mod"}, "no column 'mod'. It has: speaker, ill"),
        ({"where": "ill == 1"}, "only one class"),
        ({"where": "age > 99"}, "No segment meets"),
        (
            {"where": "speaker in (0, 1, 3, 4)"},
            "5 folds need at least 5 speakers to score, and there are 4",
        ),
        ({"where": "ill == 0 or speaker == 0"}, "class 1 of ill has 1 speaker"),
        ({"folds": "1"}, "2 or more"),
        ({"folds": "1:0:1"}, "too few"),
        ({"heads": "tree"}, "Unknown head 'tree'"),
        ({"layers": "4"}, "0 to 3"),
        ({"pooling": "median"}, "Unknown `pooling='median'`"),
        ({"target": "phq", "heads": "lda"}, "needs classes"),
        ({"covariates": "ill"}, "cannot be a covariate"),
        ({"by": "id"}, "240 groups"),
        ({"per_speaker": True}, "would erase it"),
        ({"permutations": -1}, "`permutations` must be from 0 to 10,000, not -1"),
    ],
)
def test_invalid_option_raises_a_usage_error(synthetic_store, options, message):
    with pytest.raises(UsageError, match=message):
        embedstore.sweep(synthetic_store, **{"target": "ill"} | options)


def test_attention_on_a_layer_without_frames_raises_a_coverage_error(synthetic_store):
    with pytest.raises(CoverageError, match="frames=3"):
        embedstore.sweep(synthetic_store, target="ill", heads="attention", layers=3)


def test_unlabeled_segments_are_excluded(store, tmp_path):
    make_store(store)
    labels = write_file(tmp_path / "labels.csv", "speaker,ill\n0,\n1,")
    embedstore.label(store, labels, clear_blanks=True)
    result = embedstore.sweep(store, target="ill", **FAST_SWEEP_OPTIONS)
    assert result["segments"] == 224
    assert has_note(result, "16 segments with no ill")


def test_segments_without_a_speaker_are_rejected(store):
    table = pd.DataFrame({"speaker": None, "y": [0, 1] * 5})
    write_store(store, table, np.ones((10, 1, 3, 2), np.float32))
    with pytest.raises(UsageError, match=r"no speaker.*pattern="):
        embedstore.sweep(store, target="y")


def test_text_in_a_numeric_target_is_rejected_but_full_width_digits_are_parsed(store, tmp_path):
    make_store(store)
    embedstore.label(store, write_file(tmp_path / "labels.csv", "speaker,phq\n0,about 12"))
    with pytest.raises(UsageError, match="holds numbers, but also 'about 12'"):
        embedstore.sweep(store, target="phq")
    embedstore.label(store, write_file(tmp_path / "labels.csv", "speaker,phq\n0,１２"))
    assert embedstore.open(store).segments["phq"][0] == 12
