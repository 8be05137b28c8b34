"""The listing's schema, and DataFrames as sources."""

import pandas as pd
import pytest

from embedstore import UsageError
from embedstore.corpora import ReadOptions, SourceListing, list_source, serialize_read_options
from embedstore.corpora.listing import build_segments
from embedstore.message_log import MessageLog

ROW = {"name": "a.wav", "path": "/a.wav"}


@pytest.mark.parametrize(
    ("row", "message"), [({"name": "a.wav"}, "missing.*'path'"), (ROW | {"age": 3}, "undeclared")]
)
def test_row_outside_the_schema_is_rejected(row, message):
    with pytest.raises(TypeError, match=message):
        build_segments([row])


def test_listing_with_a_wrong_dtype_is_rejected():
    with pytest.raises(TypeError, match="'window' has dtype float64"):
        SourceListing(build_segments([ROW]).assign(window=0.5))


def test_dataframe_paths_are_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, listing = list_source(pd.DataFrame({"path": ["a.wav"]}), None, ReadOptions(), MessageLog())
    assert listing.segments["path"].tolist() == [str(tmp_path / "a.wav")]
    assert not listing.is_exhaustive


def test_dataframe_option_is_recorded_by_its_location(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ReadOptions(speaker=pd.DataFrame({"path": ["a.wav"]}), join=2)
    assert serialize_read_options(options) == {"join": 2, "speaker": str(tmp_path / "DataFrame")}


def test_directory_reader_rejects_a_dataframe():
    with pytest.raises(UsageError, match="`corpus='kaldi'` needs a path"):
        list_source(pd.DataFrame({"path": ["a.wav"]}), "kaldi", ReadOptions(), MessageLog())
