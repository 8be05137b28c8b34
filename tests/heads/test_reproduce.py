"""The published protocols on mock corpora, from the download to the report."""

import json
from pathlib import Path

import pytest

import embedstore
from helpers.audio import SAMPLE_RATE, make_noise
from helpers.cli import run_cli
from helpers.mock_corpora import make_interview, write_daic_labels, write_daic_session, write_modma


@pytest.mark.slow
def test_daic_woz_protocol(corpus, store, tiny_model):
    participants = [(number, 0, (2, 7, 12, 20)[number % 4], 0) for number in range(300, 316)]
    for number, *_ in participants:
        tones, turns = make_interview(number)
        # Every mock interview has the same tones, which would count as copied audio.
        write_daic_session(corpus, number, make_noise(len(tones) / SAMPLE_RATE, number), turns)
    test_participants = participants[12:]
    write_daic_labels(
        corpus, participants[:8], participants[8:12], test_participants, test_participants
    )
    command = ["reproduce", "daic-woz", corpus, store, "--model", tiny_model]
    assert "expect roughly" in run_cli(*command, "--dry-run").stderr
    assert not store.exists()

    assert "0.9649" in run_cli(*command, "--frozen").stdout
    assert len(embedstore.open(store).specs) == 1

    output = run_cli(*command, "--epochs", "1", "--grid", "--rate", "1e-4", "--json")
    result = json.loads(output.stdout)
    experiments = result["experiments"]
    assert [(experiment["split"], experiment["folds"]) for experiment in experiments] == 2 * [
        ("segment", "6:2:2"),
        ("speaker", "6:2:2"),
        ("speaker", "the column split"),
    ]
    assert len(list(store.glob("runs/finetune-*"))) == 4 * 2  # experiments times poolings
    assert json.loads(Path(experiments[0]["run"], "settings.json").read_text())["seed"] == 103
    report = Path(result["report"]).read_text()
    for text in ("0.9481", "SPEAKERS OVERLAP", "Changed from the paper"):
        assert text in report


@pytest.mark.slow
def test_modma_protocol(corpus, store, tiny_xlsr_model):
    participants = {f"020100{index + 10}": (("MDD", "HC")[index % 2], index) for index in range(10)}
    source = write_modma(corpus, participants, {1: 7.5, 7: 0.5, 19: 0.5, 20: 0.5})
    result = embedstore.reproduce(
        "modma", source, store, model=tiny_xlsr_model, epochs=1, folds="3:1:1"
    )
    cut_counts = embedstore.open(store).segments["cut"].value_counts().to_dict()
    assert cut_counts == {"none": 30, "window": 20, "whole": 10}
    test_counts = [row["measured"]["segment"]["count"] for row in result["experiments"]]
    assert test_counts == [12] * 6 + [10, 8, 12]
    report = Path(result["report"]).read_text()
    assert "age and sex" in result["experiments"][0]["confounds"]  # every patient is female
    assert "confounded with" in report.partition('class="alarm">')[2].partition("</p>")[0]
    for text in ("0.895", "0.757", "without: interview, neutral"):
        assert text in report
