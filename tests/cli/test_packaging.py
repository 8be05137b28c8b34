"""The installed package works without the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers.files import REPOSITORY_ROOT, write_file


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path, tiny_model):
    def run_program(*command, **options):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, **{"cwd": tmp_path} | options
        ).stdout

    repository = tmp_path / "repository"
    for name in ("embedstore", "cli", "heads"):
        shutil.copytree(
            REPOSITORY_ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run_program("git", *command, cwd=repository)
    pip = [sys.executable, "-m", "pip"]
    run_program(*pip, "wheel", "--no-deps", "--wheel-dir", "wheels", f"git+{repository.as_uri()}")
    run_program(
        *pip, "install", "--no-deps", "--target", "site", *map(str, tmp_path.glob("wheels/*.whl"))
    )
    shutil.rmtree(repository)

    write_file(tmp_path / "heads.py", "raise SystemExit('a file of the user was imported')")
    script = """
import sys
sys.path.insert(1, "site")
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import embedstore.cli, embedstore.heads
assert "site/embedstore/cli" in embedstore.cli.__file__
embedstore.cli.main()
"""
    arguments = [
        "extract",
        str(REPOSITORY_ROOT / "data/sample/manifest.csv"),
        "out",
        "--model",
        str(tiny_model),
        "--json",
    ]
    assert json.loads(run_program(sys.executable, "-c", script, *arguments))["encoded"] == 72
