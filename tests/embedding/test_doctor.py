import json

import torch

from helpers.cli import run_cli


def test_cpu_report_passes_and_contains_no_directory(tiny_model):
    result = run_cli("doctor", "--model", tiny_model, "--device", "cpu")
    assert result.exit_code == 0
    assert f"torch: {torch.__version__.partition('+')[0]}" in result.stdout
    assert "float32: passed" in result.stdout
    assert str(tiny_model.parent) not in result.stdout


def test_invalid_model_is_reported_without_its_directory(tiny_model):
    report = json.loads(run_cli("doctor", "--model", tiny_model.parent, "--json").stdout)
    assert "has no config.json" in report["problems"][0]
    assert str(tiny_model.parent) not in str(report)
