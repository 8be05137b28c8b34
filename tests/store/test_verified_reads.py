"""No read returns corrupt vectors, whether or not their part has a checksum for each plane."""

import numpy as np
import pytest

import embedstore
from embedstore.errors import StoreError
from embedstore.store import parts, storage
from helpers.datasets import FAST_SWEEP_OPTIONS, make_store


@pytest.fixture(params=["zarr", "hdf5"])
def format(request):
    return request.param


@pytest.fixture(params=["current", "release 0.2.0"])
def filled_store(request, store, format):
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "current":
            patch.setattr(parts.BACKENDS[format], "write_checksums", lambda *_: None)
        return make_store(store, format=format)


def list_parts(store):
    return embedstore.open(store).features().coverage.parts


def overwrite_with_zeros(store, array_name, *plane):
    region = list_parts(store)[0].regions[array_name].get_subarray(*plane)
    with region.path.open("r+b") as file:
        file.seek(region.offset)
        file.write(bytes(48))


def test_corrupt_vectors_stop_every_reader(filled_store, tmp_path):
    overwrite_with_zeros(filled_store, "pooled", 2, 0)
    features = embedstore.open(filled_store).features()
    for read_vectors in (
        lambda: features.pooled(2),
        lambda: features.pooled(2, rows=[5, 0]),
        lambda: embedstore.export(filled_store, tmp_path / "out.npz"),
        lambda: embedstore.sweep(filled_store, target="ill", **FAST_SWEEP_OPTIONS),
    ):
        with pytest.raises(StoreError, match=r"is corrupt.*verify"):
            read_vectors()
    assert not (tmp_path / "out.npz").exists()


def test_corrupt_frames_stop_a_read_and_a_dataset(filled_store):
    overwrite_with_zeros(filled_store, "frames", 1)
    features = embedstore.open(filled_store).features()
    with pytest.raises(StoreError, match=r"is corrupt.*verify"):
        features.frames(0, 2)
    with pytest.raises(StoreError, match=r"is corrupt.*verify"):
        features.dataset(2, None)


@pytest.mark.parametrize("array_name", ["keys", "index"])
def test_corrupt_metadata_is_not_reported_as_a_mere_gap(filled_store, array_name):
    overwrite_with_zeros(filled_store, array_name)
    with pytest.raises(StoreError, match=r"is corrupt.*verify"):
        embedstore.open(filled_store).features().pooled(2)


def test_read_verifies_only_the_plane_that_it_uses(store, format):
    make_store(store, format=format)
    expected = embedstore.open(store).features().pooled(1)
    overwrite_with_zeros(store, "pooled", 2, 0)
    np.testing.assert_array_equal(embedstore.open(store).features().pooled(1), expected)


def test_compacted_part_is_verified_without_reading_all_of_it(filled_store, monkeypatch):
    embedstore.compact(filled_store)
    features = embedstore.open(filled_store).features()
    monkeypatch.delattr(storage, "is_intact")
    assert features.pooled(1).shape == (240, 24)
