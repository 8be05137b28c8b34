"""Repair of the stored recording conditions."""

import shutil

import pandas as pd

import embedstore
from embedstore.store.conditions import CONDITIONS_SPEC
from helpers.conditions import read_stored_conditions


def test_lost_conditions_are_measured_again_from_source_files(extract_tone_corpus, store):
    extract_tone_corpus(keep_audio=True, window=0.5)
    expected_conditions = read_stored_conditions(store)
    shutil.rmtree(next(CONDITIONS_SPEC.get_parts_directory(store).glob("*.zarr")))
    assert not embedstore.verify(store)["ok"]
    assert embedstore.verify(store, repair=True)["ok"]
    pd.testing.assert_frame_equal(read_stored_conditions(store), expected_conditions)
