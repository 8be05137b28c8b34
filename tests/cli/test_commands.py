"""Commands' output, exit statuses and start-up."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore.store import export
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import write_file

UNSAFE_LABEL = "=1+1[red]\x1b[2J"  # a formula, rich markup and a terminal escape


@pytest.fixture
def labelled_store(corpus, store, extract):
    for index in range(3):
        write_audio(corpus / f"{index}.wav", make_noise(0.4, index))
    extract(
        write_file(
            corpus / "m.csv",
            f"path,speaker,note,a/b\n0.wav,007,{UNSAFE_LABEL},1\n1.wav,7,抑郁,\n2.wav,,,-3",
        )
    )
    return store


def test_exit_statuses_and_one_json_value(corpus, store, tiny_model):
    write_audio(corpus / "good.wav", make_noise(0.5))
    command = ["extract", corpus, store, "--model", tiny_model]
    result = run_cli(*command, "--json")
    assert result.exit_code == 0
    assert {"segments", "encoded", "reused", "skipped", "audio_seconds", "seconds"} < set(
        json.loads(result.stdout)
    )
    write_file(corpus / "bad.wav", "nonsense")
    skipped = run_cli(*command, "--json")
    assert skipped.exit_code == 3
    assert [item["path"] for item in json.loads(skipped.stdout)["skipped"]] == [
        str(corpus / "bad.wav")
    ]
    assert "bad.wav: not audio" in skipped.stderr
    assert "1 reused, 1 input skipped" in run_cli(*command).stdout
    usage_error = run_cli(*command, "--frames", "13")
    assert usage_error.exit_code == 2
    assert usage_error.stdout == ""
    assert "layers are 0 to 2" in usage_error.stderr
    failed = run_cli("info", corpus, "--json")
    assert failed.exit_code == 1
    assert "not a store" in json.loads(failed.stdout)["error"]


def test_info_and_dry_run_show_labels_as_text(labelled_store, corpus):
    for result in (
        run_cli("info", labelled_store),
        run_cli("extract", corpus / "m.csv", "--dry-run"),
    ):
        assert "3 segments, 2 speakers" in result.stdout
        assert r"=1+1[red]\x1b[2J: 1 (1)" in result.stdout


def test_verify_fails_on_corruption(labelled_store):
    assert run_cli("verify", labelled_store).exit_code == 0
    next(labelled_store.glob("features/[!s]*/**/pooled/c*")).write_bytes(b"")
    result = run_cli("verify", labelled_store)
    assert result.exit_code == 1
    assert ".zarr: it does not match" in result.stdout


def test_extract_reencodes_a_corrupt_part(labelled_store, corpus, extract):
    before = embedstore.open(labelled_store).features().pooled(1)
    next(labelled_store.glob("features/[!s]*/**/pooled/c*")).unlink()
    assert extract(corpus / "m.csv")["encoded"] == 3
    np.testing.assert_allclose(
        embedstore.open(labelled_store).features().pooled(1), before, atol=1e-5
    )


def test_commands_with_nothing_to_encode_import_no_torch(labelled_store, corpus, tiny_model):
    write_file(corpus / "m.csv", (corpus / "m.csv").read_text() + "\nsilent.wav")
    write_file(corpus / "silent.wav", make_noise(1) * 0)
    commands = [
        ["--help"],
        ["info", labelled_store],
        ["extract", corpus / "m.csv", labelled_store, "--model", tiny_model],
        ["extract", corpus, "--dry-run"],
    ]
    command_lines = [list(map(str, command)) for command in commands]
    script = f"""
import sys
from click.testing import CliRunner
from embedstore.cli import main
print([CliRunner().invoke(main, command).exit_code for command in {command_lines!r}])
print(sorted({{"torch", "transformers", "sklearn", "faiss"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output.splitlines() == ["[0, 0, 3, 0]", "[]"]


@pytest.mark.slow
def test_a_command_that_used_an_optimizer_exits_without_warnings():
    script = """
import torch
from embedstore.cli import main
torch.optim.AdamW([torch.zeros(1)])
main(["runs", "--help"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr == ""


@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet", "csv"])
def test_export_round_trips_vectors_and_labels(labelled_store, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(export, "_BLOCK_BYTES", 600)  # several blocks
    output_path = tmp_path / f"out.{suffix}"
    assert (
        run_cli(
            "export", labelled_store, output_path, "--layers", "1-2", "--stats", "mean,max"
        ).exit_code
        == 0
    )
    if suffix == "csv":
        table = pd.read_csv(output_path, dtype={"speaker": str}, encoding="utf-8-sig")
        vectors = table.filter(like="layer2_max_").to_numpy("f4")
    else:
        table = {"npz": np.load, "h5": h5py.File, "parquet": pd.read_parquet}[suffix](output_path)
        vectors = np.stack(list(table["layer2_max"]))

    def read_text_column(name):
        return list(table[name].asstr()[:] if suffix == "h5" else table[name])

    expected_note = f"'{UNSAFE_LABEL}" if suffix == "csv" else UNSAFE_LABEL
    np.testing.assert_array_equal(
        vectors, embedstore.open(labelled_store).features().pooled(2, "max")
    )
    assert read_text_column("speaker")[:2] == ["007", "7"]
    spec = embedstore.open(labelled_store).features().spec
    assert set(read_text_column("encoder_name")) == {spec.name}
    assert set(read_text_column("encoder_revision")) == {f"sha256:{spec.identity['weights'][:12]}"}
    assert read_text_column("note")[:2] == [expected_note, "抑郁"]
    assert table["a/b" if suffix in ("csv", "parquet") else "a%2Fb"][2] == -3
    assert output_path.stat().st_mode & 0o077 == 0


def test_export_replaces_a_file_only_with_force(labelled_store, corpus):
    before = (corpus / "m.csv").read_text()
    assert run_cli("export", labelled_store, corpus / "m.csv").exit_code == 2
    assert (
        run_cli(
            "export", labelled_store, corpus / "m.csv", "--force", "--stats", "median"
        ).exit_code
        == 2
    )
    assert (corpus / "m.csv").read_text() == before
    assert run_cli("export", labelled_store, corpus / "m.csv", "--force").exit_code == 0
    assert "layer0_mean_0" in (corpus / "m.csv").read_text()
