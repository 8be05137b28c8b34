"""Listing and comparing runs."""

from pathlib import Path

import pytest

import embedstore
from helpers.cli import run_cli
from helpers.datasets import make_store


def run_ridge_sweep(store, target, layer, **options):
    return Path(
        embedstore.sweep(store, target=target, heads="ridge", layers=layer, **options)["run"]
    )


def test_a_comparison_reports_the_shared_segments_and_the_better_run(store):
    make_store(store)
    worse_run = run_ridge_sweep(store, "phq", 3)
    better_run = run_ridge_sweep(store, "phq", 2, where="task == talk")
    for order in ([worse_run, better_run], [better_run, worse_run]):
        difference = embedstore.runs(store, compare=order)["runs"][1]["difference"]
        assert difference["better"] == better_run.name
        assert difference["unshared"] == {worse_run.name: 120, better_run.name: 0}
    assert "120 segments of 30 speakers" in run_cli("runs", store, worse_run, better_run).stdout
    reseeded_run = run_ridge_sweep(store, "phq", 3, seed=1)
    assert "Neither is clearly better" in run_cli("runs", store, worse_run, reseeded_run).stdout


@pytest.mark.real_figures
def test_runs_are_listed_and_compared(store):
    make_store(store)
    worse_run = run_ridge_sweep(store, "mood", 3)
    better_run = run_ridge_sweep(store, "mood", 1)
    other_target_run = run_ridge_sweep(store, "ill", 2)
    listed_runs = {record["run"] for record in embedstore.runs(store)["runs"]}
    assert listed_runs == {str(worse_run), str(better_run), str(other_target_run)}
    first, second = embedstore.runs(store, compare=[worse_run, better_run.name])["runs"]
    assert second["difference"]["score"] == pytest.approx(second["score"] - first["score"])
    assert second["difference"]["interval"][0] > 0.4
    assert "change +0." in run_cli("runs", store, worse_run, better_run).stdout
    stderr = run_cli("runs", store, worse_run, other_target_run).stderr
    assert "different segments or labels" in stderr
