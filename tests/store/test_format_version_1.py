"""Stores that the first release wrote. Never regenerate them: they stand for users' data."""

import shutil

import numpy as np
import pytest

import embedstore
from helpers.files import REPOSITORY_ROOT


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_version_1_store_is_readable_before_and_after_compaction(format, tmp_path):
    store = shutil.copytree(REPOSITORY_ROOT / f"tests/stores/v1-{format}", tmp_path / "store")
    expected = np.load(REPOSITORY_ROOT / "tests/stores/v1-expected.npz")
    for _ in range(2):
        snapshot = embedstore.open(store)
        assert snapshot.segments["speaker"].tolist() == ["007", "NA"]
        assert snapshot.segments["group"].tolist() == ["corrected", "b"]
        features = snapshot.features()
        np.testing.assert_array_equal(features.pooled(2, "mean+std+max"), expected["pooled"])
        for name in ("frames/1", "conv", "audio"):
            expected_array = expected[name.replace("/", "")]
            np.testing.assert_array_equal(features.read_array(1, name), expected_array)
        assert embedstore.verify(store)["ok"]
        embedstore.compact(store)
