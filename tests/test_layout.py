"""The source has the structure that docs/contributing.md describes."""

import ast
import functools
import graphlib
import re
import tomllib
from collections import Counter

import pytest

from helpers.files import REPOSITORY_ROOT

# A package may import those before it. Modules directly in embedstore/ precede them all.
IMPORT_ORDER = [
    "audio",
    "tables",
    "encoders",
    "embedding",
    "segmentation",
    "diarization",
    "corpora",
    "store",
    "extraction",
    "maintenance",
    "search",
    "service",
    "heads.results",
    "heads.evaluation",
    "heads.models",
    "heads.selection",
    "heads.analysis",
    "heads.report",
    "heads.runs",
    "heads.finetuning",
    "heads",
    "cli",
]


def get_module_name(path):
    """Return the dotted name of a source file within the `embedstore` package."""
    name = ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
    return name.removeprefix("embedstore.").removesuffix(".__init__")


SOURCE_PATHS = {
    get_module_name(path): path
    for directory in ("embedstore", "heads", "cli")
    for path in (REPOSITORY_ROOT / directory).rglob("*.py")
}


def get_import_rank(module):
    if module == "heads":  # its __init__.py is imported with each subpackage
        return -1
    for rank, package in enumerate(IMPORT_ORDER):
        if f"{module}.".startswith(f"{package}."):
            return rank
    return -1


@functools.cache
def list_nodes(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def list_imported_names(path):
    """Return the dotted name of everything that a file imports, inside functions too."""
    names = []
    for node in list_nodes(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def find_imported_modules(module):
    modules = set()
    for name in list_imported_names(SOURCE_PATHS[module]):
        if name.startswith("embedstore."):
            name = name.removeprefix("embedstore.")
            modules.add(name if name in SOURCE_PATHS else name.rpartition(".")[0])
    return modules - {""}


# embedstore/__init__.py is left out: it imports the public names for type checkers.
IMPORT_GRAPH = {
    module: find_imported_modules(module) for module in SOURCE_PATHS.keys() - {"__init__"}
}
IMPORT_EDGES = [(module, other) for module, others in IMPORT_GRAPH.items() for other in others]


def test_imports_follow_the_package_order():
    violations = [
        (module, other)
        for module, other in IMPORT_EDGES
        if get_import_rank(other) > get_import_rank(module)
    ]
    assert violations == []


def test_imports_have_no_cycle():
    sorted_modules = list(graphlib.TopologicalSorter(IMPORT_GRAPH).static_order())
    assert set(sorted_modules) == IMPORT_GRAPH.keys()


def test_only_encoders_import_an_encoder_family():
    family_pattern = re.compile(r"encoders\.(wav2vec2|wavlm|whisper|mfcc|generic)\b")
    violations = [
        (module, other)
        for module, other in IMPORT_EDGES
        if family_pattern.match(other) and not module.startswith("encoders.")
    ]
    assert violations == []


@pytest.mark.parametrize("corpus", ["daic", "modma"])
def test_heads_name_no_corpus(corpus):
    """Docstrings are exempt, since those of public functions document the corpora."""
    violations = set()
    for module, path in SOURCE_PATHS.items():
        if module.startswith("heads."):
            code = re.sub(r'""".*?"""', "", path.read_text("utf-8"), flags=re.DOTALL)
            if corpus in code.lower():
                violations.add(module)
    assert violations == set()


def test_only_one_module_outside_encoders_runs_an_encoder():
    callers = [
        module
        for module, path in SOURCE_PATHS.items()
        if ".encode_waveforms(" in path.read_text("utf-8") and not module.startswith("encoders.")
    ]
    assert callers == ["embedding.encoding"]


def test_public_class_names_are_unique():
    name_counts = Counter(
        node.name
        for path in SOURCE_PATHS.values()
        for node in list_nodes(path)
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in name_counts.items() if count > 1] == []


def test_library_messages_hard_code_no_command_line_option():
    """`format_option` spells an option for the caller's interface.

    An option is accepted after the name of its program or command, as in `serve --audio`.
    """
    option_pattern = re.compile(r"(?<!serve )(?<!extract )(?<!install )(?<!\w)--(?!data-)[a-z]")
    violations = []
    for module, path in SOURCE_PATHS.items():
        if module.startswith("cli") or module == "option_names":
            continue
        nodes = list_nodes(path)
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings = [node for node in nodes if isinstance(node, ast.Constant)]
        for node in set(strings) - docstrings:
            if option_pattern.search(str(node.value)):
                violations.append((module, node.lineno))
    assert violations == []


def test_every_package_is_listed_for_installation():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))
    expected_packages = {
        f"embedstore.{module}".removesuffix(".__init__")
        for module, path in SOURCE_PATHS.items()
        if path.name == "__init__.py"
    }
    assert set(project["tool"]["setuptools"]["packages"]) == expected_packages


def test_no_test_module_imports_another():
    violations = [
        (path.name, name)
        for path in (REPOSITORY_ROOT / "tests").rglob("*.py")
        for name in list_imported_names(path)
        if re.search(r"(^|\.)(test_|conftest)", name)
    ]
    assert violations == []
