"""The summary, the methods text and the tables of a report."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore.audio.conversion import encode_wav
from embedstore.corpora.turn_provenance import get_provenance_path, serialize_provenance
from embedstore.heads.evaluation.prediction_tables import average_by_unit
from embedstore.heads.report import text_summary
from embedstore.heads.report.plots import compute_confusion_matrix
from embedstore.heads.report.rendering import render_report
from embedstore.heads.serve import StoreRunRepository
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS, MARKUP_LABEL, make_signal_store, make_store
from helpers.files import find_files_containing, write_file
from helpers.results import read_predictions

pytestmark = pytest.mark.real_figures

SWEEP_OPTIONS = {"heads": "ridge", "repeats": 1}
CLI_OPTIONS = ("--heads", "ridge", "--repeats", 1)


def test_summary_of_a_null_result_claims_no_improvement(weak_signal_store):
    options = ("--target", "coin", "--where", "ill == 0", *CLI_OPTIONS)
    output = run_cli("sweep", weak_signal_store, *options).stdout
    assert "predicts coin (a number) for each speaker" in output
    assert "200 speakers, using only those with “ill == 0”" in output
    assert "was typically off by" in output
    assert "clearly better," not in output
    assert "is clearly better" not in output
    assert "Exploration" not in output


def test_report_and_terminal_share_the_summary(weak_signal_store):
    result = embedstore.sweep(weak_signal_store, target="phq", **SWEEP_OPTIONS)
    paragraphs = text_summary.summarize_result(result)
    report = Path(result["report"]).read_text()
    output = run_cli(
        "sweep", weak_signal_store, "--target", "phq", *CLI_OPTIONS, "--explore"
    ).stdout
    assert "is clearly better" in paragraphs[1]
    assert Path(result["run"]).name in report
    assert "Exploration" in output
    for paragraph in paragraphs:
        assert paragraph in report
        assert paragraph in output


def test_paper_directory_has_methods_tables_and_figures(store):
    labels = pd.DataFrame({"speaker": ["0", "1"], "sex": ["=cmd()", MARKUP_LABEL]})
    embedstore.label(make_store(store), labels)
    result = embedstore.sweep(
        store, target="phq >= 10", where="fold < 4", seed=7, **FAST_SWEEP_OPTIONS
    )
    paper_directory = Path(result["run"], "paper")
    methods = (paper_directory / "methods.txt").read_text()
    for phrase in ("“fold < 4”", "seed 7", "24 speakers", f"numpy {np.__version__}", "phq >= 10"):
        assert phrase in methods

    participants = pd.read_csv(next(paper_directory.glob("*participants.csv")), index_col=0)
    case_ages = 30 + 20 + np.arange(0, 24, 3) % 5
    assert participants.loc["Speakers", ["All", "no", "yes"]].tolist() == [24, 16, 8]
    assert participants["yes"]["age: mean (SD)"] == pytest.approx(case_ages.mean())
    assert participants["yes: SD"]["age: mean (SD)"] == pytest.approx(case_ages.std(ddof=1), 1e-5)
    (exclusions,) = pd.read_csv(next(paper_directory.glob("*left-out.csv"))).to_dict("records")
    assert [exclusions[f"{name}: segments"] for name in ("All", "no", "yes")] == [48, 32, 16]
    assert [exclusions[f"{name}: speakers"] for name in ("All", "no", "yes")] == [6, 4, 2]
    assert len([ElementTree.parse(path) for path in paper_directory.glob("*.svg")]) >= 3

    result = embedstore.sweep(store, target="ill", by="sex", **FAST_SWEEP_OPTIONS)
    assert "'=cmd()" in next(Path(result["run"]).glob("paper/*by-sex.csv")).read_text()


def test_participant_means_allow_nulls_and_are_removed_by_forget(store):
    table = pd.DataFrame({"speaker": np.arange(20), "ill": np.arange(20) % 2})
    table["age"] = np.where(table["ill"], table["speaker"] + 30, None)
    make_signal_store(store, table, table["ill"])
    result = embedstore.sweep(store, target="ill", where="path != /0", **SWEEP_OPTIONS)
    mean_ages = [group["columns"]["age"].get("mean") for group in result["participants"]]
    assert mean_ages == [40, None, 40]
    assert "path != (a path)" in Path(result["report"]).read_text()
    embedstore.forget(store, speaker="3", yes=True)
    assert find_files_containing(Path(result["run"]), [b"age: mean", b'"deviation"']) == []


def test_methods_state_the_preprocessing_and_the_head_input(store):
    result = embedstore.sweep(
        make_store(store), target="mood", layers=2, per_speaker=True, **SWEEP_OPTIONS
    )
    methods = Path(result["run"], "paper/methods.txt").read_text()
    assert "standardised within each speaker" in methods
    assert "The model was ridge on the mean of layer 2." in methods


def test_audio_duration_counts_overlapping_windows_once(corpus, extract, store):
    for index in range(6):
        write_audio(corpus / f"{index}.wav", make_noise(4, index))
    rows = [f"{index}.wav,s{index},{index % 2},1,3" for index in range(6)]
    manifest = write_file(corpus / "manifest.csv", "\n".join(["path,speaker,ill,start,end", *rows]))
    extract(manifest, window=1, hop=0.5)
    result = embedstore.sweep(store, target="ill", layers=1, folds=3, **SWEEP_OPTIONS)
    assert result["participants"][0]["minutes"] == pytest.approx(12 / 60)
    assert [group["kept_share"] for group in result["participants"]] == [0.5] * 3
    methods = Path(result["run"], "paper/methods.txt").read_text()
    assert "windows of 1 s every 0.5 s" in methods
    assert "diarization" not in methods


def test_result_of_an_early_version_still_renders(synthetic_store):
    result = embedstore.sweep(synthetic_store, target="mood", layers=1, **SWEEP_OPTIONS)
    early_keys = (
        *("run", "finished", "notes", "target", "split", "folds", "metric", "level", "chosen"),
        *(
            "segments",
            "speakers",
            "tested_speakers",
            "overlapping_speakers",
            "headline",
            "majority",
        ),
    )
    report = render_report({key: result[key] for key in early_keys}, read_predictions(result))
    assert "so the model is clearly better" in report.html
    assert "predates the check of the recording conditions" in report.html
    assert "methods.txt" not in report.paper_files


@pytest.mark.slow
def test_figures_and_page_use_the_repeats_of_the_headline(store):
    table = pd.DataFrame({"speaker": np.arange(40), "ill": (np.arange(40) % 4 == 0).astype(int)})
    make_signal_store(store, table, 0.25 * table["ill"])
    result = embedstore.sweep(store, target="ill", heads="ridge", repeats=3)
    scores = result["headline"]["speaker"]
    repeats = embedstore.predictions(result["run"], all_repeats=True)
    errors = repeats[repeats["truth"] != repeats["prediction"]]
    assert errors.groupby("repeat").size().nunique() > 1  # otherwise any one repeat would pass

    confusion = compute_confusion_matrix(result, average_by_unit(result, repeats))
    np.testing.assert_allclose(confusion, scores["confusion"])
    assert confusion[1, 1] / 10 == pytest.approx(scores["sensitivity"])
    assert confusion[0, 0] / 30 == pytest.approx(scores["specificity"])
    figure = Path(result["run"], "paper/figure-confusion.svg").read_text()
    assert f">{confusion[0, 0]:.1f}".removesuffix(".0") + "<" in figure

    repository = StoreRunRepository(embedstore.open(store))
    name = Path(result["run"]).name
    wrong_counts = {
        row["speaker"]: row["wrong_repeats"] for row in repository.list_worst_errors(name, 40)
    }
    assert wrong_counts == errors["speaker"].value_counts().to_dict()
    (record,) = repository.list_speaker_predictions(name, "4")
    assert record["probabilities"]["1"] == pytest.approx(
        repeats.loc[repeats["speaker"] == "4", "p:1"].mean()
    )


@pytest.mark.slow
def test_methods_state_the_source_sample_rates_and_the_diarization(corpus, extract, store):
    for index in range(6):
        sample_rate = (8_000, 44_100)[index % 2]
        path = write_file(corpus / f"{index}.wav", encode_wav(make_noise(3, index), sample_rate))
        rttm_line = f"SPEAKER {index} 1 0.2 0.8 <NA> <NA> s{index} <NA> <NA>"
        turn_path = write_file(corpus / f"{index}.rttm", rttm_line)
        get_provenance_path(turn_path).write_bytes(serialize_provenance(path, 0))
    extract(corpus, speaker="all")
    labels = {"speaker": [f"s{index}" for index in range(6)], "ill": [0, 0, 0, 1, 1, 1]}
    embedstore.label(store, pd.DataFrame(labels))
    result = embedstore.sweep(store, target="ill", layers=1, folds=3, **SWEEP_OPTIONS)
    methods = Path(result["run"], "paper/methods.txt").read_text()
    assert "sampled at 8 and 44.1 kHz, and was resampled to 16 kHz" in methods
    assert "automatic diarization" in methods
