"""Cutting a listing into a segment table, without a store."""

from dataclasses import replace

import pytest

import embedstore
from embedstore import corpora
from embedstore.corpora.listing import ReadOptions
from embedstore.extraction.cutting import CutSettings, cut_segments, fingerprint_recordings
from embedstore.message_log import SilentMessageLog


@pytest.fixture
def listing_rows(corpus, clip_waveforms):
    _, listing = corpora.list_source(corpus, None, ReadOptions(window=1), SilentMessageLog())
    return listing.segments


def cut_rows(rows):
    notes = SilentMessageLog()
    fingerprints = fingerprint_recordings(rows, None, notes)
    return cut_segments(rows, fingerprints, CutSettings(), notes).segments


def test_segments_have_the_keys_that_extract_stores(listing_rows, corpus, extract, store):
    keys = cut_rows(listing_rows).rows["key"].tolist()
    extract(corpus, window=1)
    assert keys == embedstore.open(store).segments["key"].tolist()


def test_windowed_stage_rejects_an_undeclared_column(listing_rows):
    with pytest.raises(TypeError, match=r"windowed table has undeclared columns \['extra'\]"):
        cut_rows(listing_rows.assign(extra=0))


def test_segment_stage_rejects_a_missing_column(listing_rows):
    segments = cut_rows(listing_rows)
    with pytest.raises(TypeError, match=r"segment table is missing the columns \['timing'\]"):
        replace(segments, rows=segments.rows.drop(columns="timing"))
