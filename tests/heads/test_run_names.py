"""Run names and fit cache keys, as release 0.2.0 computed them. Never update these values.

A changed name orphans the runs that users have stored, and a changed key their resume state.
"""

import tarfile

import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB

import embedstore
from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.runs.run_directory import RunDirectory
from embedstore.heads.selection.fitting import Candidate, compute_cache_key
from helpers.files import REPOSITORY_ROOT


class RunStartedError(Exception):
    """Stops a run before it trains. Its message is the run's name."""


@pytest.mark.parametrize(
    ("expected_name", "options"),
    [
        (
            "sweep-kind-43d4d25e",
            {"heads": ["ridge", "lda"], "layers": [1, (0, 2)], "pooling": ["mean", "max"]},
        ),
        (
            "sweep-kind-3dbf1ba0",
            {"heads": "ridge", "layers": range(2), "folds": "3", "order": ("low", "high")},
        ),
        (
            "sweep-kind-60de23c9",
            {
                "heads": "ridge",
                "recode": {"low": "a", "high": "b"},
                "missing": -999,
                "by": ["kind"],
                "sensitivity": 0.9,
            },
        ),
        (
            "sweep-kind-4c5eeca3",
            {"heads": [GaussianNB()], "layers": np.int64(1), "seed": np.int64(3), "balance": 0},
        ),
        ("finetune-kind-71c42f8c", {"encoder": "encoder"}),
        (
            "finetune-kind-bfd635be",
            {
                "encoder": "encoder",
                "schedule": "head:1",
                "layers": [1, 2],
                "depth": 1,
                "rate": 1,
                "by": ("site",),
            },
        ),
    ],
)
def test_run_name_is_stable(tmp_path, monkeypatch, expected_name, options):
    with tarfile.open(REPOSITORY_ROOT / "tests/released/0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def raise_run_name(run, notes):
        raise RunStartedError(run.path.name)

    monkeypatch.setattr(RunDirectory, "start_run", raise_run_name)
    command = getattr(embedstore, expected_name.partition("-")[0])
    with pytest.raises(RunStartedError, match=f"^{expected_name}$"):
        command("study.store", target="kind", device="cpu", **options)


def test_fit_cache_key_is_stable():
    candidate = Candidate(HeadInput("0123abcd", (2,), "mean+std", "stacked"), "weighted")
    fits = [FitRows(np.arange(3), np.arange(3, 5))]
    assert compute_cache_key(candidate, np.arange(5) % 2, fits) == "4911db73631bfbb3a72bdff8"
