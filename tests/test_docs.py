"""Check the docs' links, and run their `sh` and `python` examples with a tiny model."""

import re
import shlex
import shutil
from glob import glob
from typing import Any, NamedTuple

import openpyxl
import pytest

from embedstore.corpora import registry
from helpers.audio import encode_wav, make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import REPOSITORY_ROOT
from helpers.models import REAL_MODEL
from helpers.service import TOKEN, serve_store

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
STUDY_PAGE = DOCS_DIRECTORY / "study.md"
MANUAL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
ALL_PAGES = [
    *MANUAL_PAGES,
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted(DOCS_DIRECTORY.glob("reference/*.md")),
]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
WAV_HEADER_BYTES = 44


class ExampleResults(NamedTuple):
    namespace: dict[str, Any]  # the globals of the `python` examples
    stdout_by_command: dict[str, str]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory, tiny_deep_model):
    """A directory with the `data/` and `demo.store` that the examples assume."""
    directory = tmp_path_factory.mktemp("demo")
    shutil.copytree(REPOSITORY_ROOT / "data", directory / "data")
    manifest_path = directory / "data/sample/manifest.csv"
    result = run_cli("extract", manifest_path, directory / "demo.store", "--model", tiny_deep_model)
    assert result.exit_code == 0, result.output
    return directory


@pytest.fixture
def working_directory(demo_directory, tmp_path, monkeypatch):
    """Change to a copy of `demo_directory`, because the examples modify the store."""
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))


def get_page_id(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


def run_shell_example(code):
    """Run each `embedstore` command in `code`, and return its stdout by subcommand."""
    stdout_by_command = {}
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "embedstore"
        arguments = [
            glob(argument)[0] if argument.endswith("-*") else argument for argument in arguments
        ]
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.output
        stdout_by_command[arguments[0]] = result.stdout
    return stdout_by_command


def run_examples(page, model_directory):
    """Run the examples of `page` in order, with `model_directory` in place of the real model."""
    results = ExampleResults(namespace={}, stdout_by_command={})
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        code = code.replace(REAL_MODEL, str(model_directory))
        if language == "python":
            exec(code, results.namespace)
        elif language == "sh":
            results.stdout_by_command.update(run_shell_example(code))
    return results


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for relative_path, anchor in RELATIVE_LINK_PATTERN.findall(read_prose(page)):
        target_path = page.parent / relative_path if relative_path else page
        if not target_path.exists():
            broken_links.append(relative_path)
        elif anchor and anchor not in list_anchors(target_path):
            broken_links.append(f"{relative_path}#{anchor}")
    return broken_links


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_links_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if page != STUDY_PAGE], ids=get_page_id
)
@pytest.mark.slow
def test_examples_run(page, tiny_deep_model):
    run_examples(page, tiny_deep_model)


@pytest.mark.usefixtures("working_directory")
def test_study_examples_print_the_quoted_output(tiny_deep_model):
    stdout_by_command = run_examples(STUDY_PAGE, tiny_deep_model).stdout_by_command
    sweep_output = " ".join(stdout_by_command["sweep"].split())
    quoted_output = " ".join(re.findall(r"^> (.*)", STUDY_PAGE.read_text(), re.MULTILINE))
    # The scores and verdicts depend on the model, so only the fixed phrases are compared.
    for phrase in (
        "This run predicts phq9 (a number) for each visit, from 84 segments of 14 speakers.",
        "On held-out speakers, the model was typically off by",
        "(RMSE; 95% confidence interval",
        "The baseline, which predicts the training mean, is off by",
        "recording conditions alone",
    ):
        assert phrase in sweep_output
        assert phrase in quoted_output
    assert re.search(r"p15 +3 +-?\d+\.\d", stdout_by_command["predict"])


def test_stream_client_example_receives_each_window(demo_directory, tiny_deep_model):
    namespace = run_examples(DOCS_DIRECTORY / "service.md", tiny_deep_model).namespace
    pcm_bytes = encode_wav(make_noise(3))[WAV_HEADER_BYTES:]
    with serve_store(demo_directory / "demo.store", token=TOKEN) as client:
        messages = namespace["stream_audio"](
            [pcm_bytes], TOKEN, client.url.replace("http", "ws", 1)
        )
    assert [message.get("start") for message in messages] == [0, 1, None]


def test_corpus_reader_example_extracts_labels(
    corpus, extract, read_column, tiny_model, monkeypatch
):
    reader = run_examples(DOCS_DIRECTORY / "contributing.md", tiny_model).namespace["READER"]
    monkeypatch.setattr(registry, "CORPUS_READERS", {"clinic": reader} | registry.CORPUS_READERS)
    workbook = openpyxl.Workbook()
    workbook.active.append(["Patient", "Diagnosis"])
    workbook.active.append(["007", "none"])
    workbook.save(corpus / "patients.xlsx")
    write_audio(corpus / "007.wav", make_noise(0.5))
    assert extract(corpus)["corpus"] == "clinic"
    assert read_column("speaker") == ["007"]
    assert read_column("diagnosis") == ["none"]
