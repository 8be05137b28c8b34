import pytest

import embedstore
from embedstore import SourceError
from helpers.files import write_file


def test_label_table_channel_selects_the_audio(
    stereo_manifest, corpus, extract, store, read_column, tmp_path
):
    extract(corpus / "audio", labels=stereo_manifest)
    extract(stereo_manifest, tmp_path / "manifest")
    manifest_segments = embedstore.open(tmp_path / "manifest").segments.sort_values("path")
    assert read_column("key") == manifest_segments["key"].tolist()
    with pytest.raises(SourceError, match="channel='mix'"):
        extract(corpus / "audio")
    assert extract(corpus / "audio", channel="right")["encoded"] == 0
    with pytest.raises(SourceError, match="cannot change their audio"):
        embedstore.label(store, write_file(corpus / "l.csv", "path,channel,y\n0.wav,left,1"))
    extract(corpus / "audio", channel="mix")
    assert set(read_column("channel")) == {"-"}


def test_label_table_can_list_both_channels(stereo_manifest, corpus, extract, store, read_column):
    table_text = "path,channel,speaker\n0.wav,left,clinician\n0.wav,right,patient"
    extract(corpus / "audio/0.wav", labels=write_file(corpus / "l.csv", table_text))
    assert read_column("speaker") == ["clinician", "patient"]
    embedstore.label(store, write_file(corpus / "l.csv", "path,channel,phq\n0.wav,1,12"))
    assert read_column("phq") == ["-", 12]
