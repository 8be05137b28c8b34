"""`forget` removes a speaker's id and labels from runs, even from corrupt ones."""

import json
from pathlib import Path

import pytest

import embedstore
from helpers.datasets import FAST_SWEEP_OPTIONS, PRIVATE_LABEL, WITHDRAWN_SPEAKER, make_store
from helpers.files import find_files_containing, write_file

IDENTIFIERS = [WITHDRAWN_SPEAKER.encode(), PRIVATE_LABEL.encode()]
SECOND_SITE_LABELS = ["speaker,site", "1,south", "2,south"]


@pytest.fixture(autouse=True)
def _fill_store(store):
    """Fill `store`, so that only the withdrawn speaker has the site `PRIVATE_LABEL`."""
    make_store(store)
    lines = ["path,speaker,site"]
    lines += [f"/{index},{WITHDRAWN_SPEAKER},{PRIVATE_LABEL}" for index in range(8)]
    lines += [f"/{index},,north" for index in range(8, 240)]
    apply_labels(store, lines)


def apply_labels(store, csv_lines):
    embedstore.label(store, write_file(store.parent / "l.csv", "\n".join(csv_lines)))


def train_model(store, **options):
    options = {"target": "mood", **FAST_SWEEP_OPTIONS, **options}
    return Path(embedstore.train(store, **options)["run"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"by": "site,speaker"},
        {"ablate": "site"},
        {"ablate": "speaker,sex"},
        {"folds": "speaker"},
        {"folds": "site"},
        {"where": f"speaker != {WITHDRAWN_SPEAKER} and site != '{PRIVATE_LABEL}'"},
        {"covariates": "site", "test_where": f"speaker in ({WITHDRAWN_SPEAKER}, 1, 2, 3)"},
        {"target": "site"},
        {"split": "segment", "folds": "3:1:1"},
        {"target": "site", "split": "segment"},
    ],
    ids=str,
)
@pytest.mark.real_figures
def test_the_id_and_a_unique_label_are_removed(store, options, monkeypatch):
    if options.get("folds") == "site":  # one speaker cannot be a training set
        apply_labels(store, SECOND_SITE_LABELS)
    if "target" in options:  # a class with one speaker is normally rejected
        monkeypatch.setattr(
            "embedstore.heads.evaluation.splits._validate_class_coverage", lambda *_: None
        )
    run = train_model(store, **options)
    assert find_files_containing(run, IDENTIFIERS)
    embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)
    assert find_files_containing(store, IDENTIFIERS) == []
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"target": f"site == '{PRIVATE_LABEL}' or ill == 1"},
        {"target": "site", "recode": {PRIVATE_LABEL: "south"}},
        {"target": "\uff53ite", "recode": {PRIVATE_LABEL: "south"}},  # a full-width "s"
    ],
)
def test_a_unique_label_is_removed_from_a_derived_or_recoded_target(store, options):
    apply_labels(store, SECOND_SITE_LABELS)
    run = train_model(store, **options)
    assert find_files_containing(run, [PRIVATE_LABEL.encode()])
    embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)
    assert find_files_containing(store, IDENTIFIERS) == []
    assert embedstore.verify(store)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "filename",
    ["folds.parquet", "predictions.parquet", "result.json", "model.json", "settings.json"],
)
def test_a_corrupt_run_does_not_block_forget(store, filename):
    corrupt_path = train_model(store, target="mood", by="site") / filename
    intact_run = train_model(store, target="sex", by="site")
    write_file(corrupt_path, corrupt_path.read_bytes()[:-40])
    assert embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)["done"]
    assert find_files_containing(store, IDENTIFIERS) == []
    assert (intact_run / "result.json").exists()
    problems = embedstore.verify(store)["problems"]
    assert [Path(problem["path"]) for problem in problems] == [corrupt_path]
    assert len(embedstore.runs(store)["runs"]) == 2


@pytest.mark.slow
def test_shared_labels_are_kept_and_a_former_unique_label_is_removed(store):
    where = f"phq >= 10 or site != '{PRIVATE_LABEL}' or speaker == 10"
    result = embedstore.sweep(store, target="mood", by="sex", where=where, **FAST_SWEEP_OPTIONS)
    run = Path(result["run"])
    lines = ["speaker,sex,site", f"{WITHDRAWN_SPEAKER},x,north"]
    lines += [f"{speaker},x," for speaker in range(1, 30)]
    apply_labels(store, lines)
    for speaker in (WITHDRAWN_SPEAKER, "10"):
        embedstore.forget(store, speaker=speaker, yes=True)
    assert json.loads((run / "result.json").read_text())["by"]["sex"].keys() == {"f", "m"}
    redacted_where = json.loads((run / "settings.json").read_text())["where"]
    assert redacted_where == "phq >= 10 or site != (forgotten) or speaker == (forgotten)"
    with pytest.raises(embedstore.UsageError, match="outside the store"):
        embedstore.sweep(store, target="mood", out=store / "runs/batch")


def test_verify_still_reports_a_corrupt_file_that_forget_did_not_rewrite(store):
    corrupt_path = write_file(train_model(store) / "model.npz", b"corrupt")
    embedstore.forget(store, speaker=WITHDRAWN_SPEAKER, yes=True)
    problems = embedstore.verify(store)["problems"]
    assert [problem["path"] for problem in problems] == [str(corrupt_path)]
    corrupt_path.unlink()
    assert embedstore.verify(store, accept_losses=True)["ok"]
