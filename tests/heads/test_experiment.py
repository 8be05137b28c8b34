"""What `sweep`, `train` and `finetune` share: their options, and the format of their results."""

import inspect
import json
import pickle
from dataclasses import MISSING, fields
from html import escape
from pathlib import Path
from types import SimpleNamespace

import pytest

import embedstore
from embedstore import StoreError
from embedstore.heads.finetuning.options import FinetuneOptions
from embedstore.heads.report.text_summary import summarize_result
from embedstore.heads.runs.run_directory import read_run_result
from embedstore.heads.selection.options import SweepOptions
from embedstore.store import checksum_manifest
from helpers.datasets import FAST_SWEEP_OPTIONS, MARKUP_LABEL, make_store


@pytest.mark.parametrize(
    ("command", "options_class"),
    [("sweep", SweepOptions), ("train", SweepOptions), ("finetune", FinetuneOptions)],
)
def test_keyword_parameters_match_the_options_class_and_are_documented(command, options_class):
    function = getattr(embedstore, command)
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    assert defaults == {
        field.name: inspect.Parameter.empty if field.default is MISSING else field.default
        for field in fields(options_class)
    }
    for name in defaults:
        assert f"\n{name} : " in inspect.getdoc(function)


@pytest.fixture
def sweep_result(store):
    return embedstore.sweep(make_store(store), target="mood", **FAST_SWEEP_OPTIONS)


def set_run_format(run_directory, version):
    """Rewrite the format version of a finished run, or remove it if `version` is None."""
    result_path = run_directory / "result.json"
    result = json.loads(result_path.read_text())
    del result["format"]
    if version is not None:
        result["format"] = version
    checksum_manifest.remove_entries(run_directory, [result_path])
    result_path.write_text(json.dumps(result))
    checksum_manifest.update_manifest(run_directory)


def test_format_version_is_in_the_result_and_not_in_the_settings(sweep_result):
    run_directory = Path(sweep_result["run"])
    assert sweep_result["format"] == 1
    assert json.loads((run_directory / "result.json").read_text())["format"] == 1
    assert "format" not in json.loads((run_directory / "settings.json").read_text())


def test_run_without_a_format_version_opens(sweep_result, store):
    run_directory = Path(sweep_result["run"])
    set_run_format(run_directory, None)
    assert read_run_result(run_directory)["headline"] == sweep_result["headline"]
    assert len(embedstore.predictions(run_directory)) == 240
    (listed_run,) = embedstore.runs(store)["runs"]
    assert listed_run["finished"] == sweep_result["finished"]


def test_run_of_a_newer_format_raises_a_store_error(sweep_result):
    run_directory = Path(sweep_result["run"])
    set_run_format(run_directory, 2)
    with pytest.raises(StoreError, match=r"has run format 2.*up to 1\. Upgrade embedstore"):
        embedstore.predictions(run_directory)


def test_finetune_does_not_overwrite_a_run_of_a_newer_format(
    extract_finetuning_corpus, run_finetune
):
    extract_finetuning_corpus()
    set_run_format(Path(run_finetune(schedule="head:1")["run"]), 2)
    with pytest.raises(StoreError, match="Upgrade embedstore"):
        run_finetune(schedule="head:1")


def assert_is_a_displayable_dict(result):
    assert isinstance(result, dict)
    assert json.loads(json.dumps(result)) == result
    unpickled = pickle.loads(pickle.dumps(result))
    assert unpickled == result
    printed = []
    unpickled._repr_pretty_(SimpleNamespace(text=printed.append), False)
    (text,) = printed
    assert text.startswith("\n".join(summarize_result(result)))
    assert text.endswith(f"Run: {result['run']}")
    assert escape(text) in unpickled._repr_html_()


@pytest.mark.parametrize("command", ["sweep", "train"])
def test_result_is_a_dict_that_displays_its_escaped_summary(store, command):
    result = getattr(embedstore, command)(make_store(store), target="mood", **FAST_SWEEP_OPTIONS)
    assert_is_a_displayable_dict(result)
    assert escape(MARKUP_LABEL) in result._repr_html_()
    assert MARKUP_LABEL not in result._repr_html_()


def test_new_and_stored_finetune_results_are_displayable(extract_finetuning_corpus, run_finetune):
    extract_finetuning_corpus()
    new_result = run_finetune(schedule="head:1")
    stored_result = run_finetune(schedule="head:1")
    assert stored_result == new_result
    assert_is_a_displayable_dict(new_result)
    assert_is_a_displayable_dict(stored_result)
