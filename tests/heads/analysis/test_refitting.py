"""Ablations and learning curves."""

from pathlib import Path

import pytest

import embedstore
from helpers.cli import run_cli
from helpers.datasets import FAST_SWEEP_OPTIONS

pytestmark = pytest.mark.real_figures


def test_ablation_identifies_the_informative_task(synthetic_store):
    result = embedstore.sweep(synthetic_store, target="ill", ablate="task", **FAST_SWEEP_OPTIONS)
    ablations = {(row["kind"], row["group"]): row for row in result["ablation"]}
    assert ablations["without", "talk"]["change"]["score"] < -0.2
    assert ablations["alone", "talk"]["score"] == ablations["without", "read"]["score"]
    assert ablations["alone", "talk"]["score"] > 0.9
    assert "without each group, and with it alone" in Path(result["report"]).read_text()


def test_learning_curve_ends_at_the_headline_score(multi_site_store):
    result = embedstore.sweep(
        multi_site_store, target="mood", learning_curve=True, repeats=1, **FAST_SWEEP_OPTIONS
    )
    curve = result["learning_curve"]
    assert [point["speakers"] for point in curve] == [3, 6, 12, 18, 24]
    assert curve[-1]["score"] == pytest.approx(result["headline"]["segment"]["uar"])
    assert curve[0]["score"] < curve[-1]["score"]


def test_cli_prints_the_learning_curve(multi_site_store):
    options = ("--target", "mood", "--heads", "ridge", "--layers", 1, "--repeats", 1)
    output = run_cli("sweep", multi_site_store, *options, "--learning-curve")
    assert "Learning curve" in output.stdout
