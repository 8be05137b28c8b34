"""The paths that commands accept."""

import os
from pathlib import Path

import pytest

import embedstore
from embedstore import UsageError


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("gs://bucket/x"), "https://example.org/x"])
def test_url_is_rejected_and_creates_no_directory(
    clip_waveforms, corpus, extract, trained_store, tmp_path, monkeypatch, url
):
    working_directory = tmp_path / "cwd"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    for run_command in (
        lambda: extract(corpus, url),
        lambda: extract(url, tmp_path / "new"),
        lambda: embedstore.info(url),
        lambda: embedstore.export(trained_store, f"{url}.npz"),
        lambda: embedstore.sweep(trained_store, target="ill", out=url),
        lambda: embedstore.predict(url, corpus),
    ):
        with pytest.raises(UsageError, match="rclone"):
            run_command()
    assert os.listdir(working_directory) == []
