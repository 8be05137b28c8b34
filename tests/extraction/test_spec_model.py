"""Finding the model of a feature set, without a store."""

import shutil

import pytest

import embedstore
from embedstore import ModelError
from embedstore.extraction.spec_model import build_spec, find_spec_model


@pytest.fixture
def spec(extract, corpus, store, clip_waveforms):
    extract(corpus)
    return embedstore.open(store).specs[0]


def test_model_reproduces_its_spec(spec):
    assert build_spec(find_spec_model(spec), spec.precision).id == spec.id


def test_moved_checkpoint_is_accepted(spec, tiny_model, tmp_path):
    moved_directory = shutil.copytree(tiny_model, tmp_path / "moved")
    model = find_spec_model(spec, str(moved_directory))
    assert build_spec(model, spec.precision).id == spec.id


def test_different_checkpoint_is_rejected(spec, tiny_xlsr_model):
    with pytest.raises(ModelError, match=r"is not the encoder.*`encoder`"):
        find_spec_model(spec, str(tiny_xlsr_model))
