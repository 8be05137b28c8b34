"""A stored feature set keeps its encoder when the hub's cache, or a correction, changes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import embedstore
from embedstore.encoders import hub
from embedstore.encoders.generic.config import GenericArchitecture
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.extraction.spec_model import find_spec_model
from helpers.audio import make_noise, write_audio
from helpers.encoders import make_encoder
from helpers.files import write_file
from helpers.models import save_tiny_model

HUB_NAME = "lab/tiny"
COMMIT_HASH = "a" * 40
WEIGHT_FILENAMES = ("pytorch_model.bin", "model.safetensors")


@pytest.fixture
def cache_weights(tmp_path, tiny_model, monkeypatch):
    """A function that leaves only the named weights in the cache of a mock hub that has both."""
    remote = shutil.copytree(tiny_model, tmp_path / "remote")
    torch.save(load_file(remote / "model.safetensors"), remote / "pytorch_model.bin")
    repository = tmp_path / "hub/models--lab--tiny"
    write_file(repository / "refs/main", COMMIT_HASH)
    snapshot = shutil.copytree(remote, repository / "snapshots" / COMMIT_HASH)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def download_file(repository, revision, filename):
        if (remote / filename).exists():
            shutil.copy(remote / filename, snapshot)
            return snapshot / filename
        return None

    def set_cached_weights(*filenames):
        for filename in WEIGHT_FILENAMES:
            (snapshot / filename).unlink(missing_ok=True)
        for filename in filenames:
            shutil.copy(remote / filename, snapshot)

    monkeypatch.setattr(hub, "download_file", download_file)
    return set_cached_weights


@pytest.mark.parametrize(
    ("first_filename", "later_filenames"),
    [
        ("pytorch_model.bin", WEIGHT_FILENAMES),
        ("pytorch_model.bin", ["model.safetensors"]),
        ("model.safetensors", ["pytorch_model.bin"]),
    ],
)
def test_one_revision_is_one_feature_set_in_either_weight_format(
    cache_weights, extract, corpus, store, first_filename, later_filenames
):
    write_audio(corpus / "a.wav", make_noise(0.2))
    cache_weights(first_filename)
    extract(corpus, model=HUB_NAME)
    (spec,) = embedstore.open(store).specs

    cache_weights(*later_filenames)
    assert find_spec_model(spec).checkpoint.weights[0].name == first_filename
    cache_weights(*later_filenames)
    assert FeatureSetTarget.from_spec(store, spec, []).resolved_spec == spec
    cache_weights(*later_filenames)
    assert extract(corpus, model=HUB_NAME)["encoded"] == 0
    assert embedstore.open(store).specs == [spec]


@pytest.mark.slow
def test_w2v_bert_pools_no_padding_and_keeps_earlier_vectors_apart(
    extract, corpus, store, tmp_path, monkeypatch
):
    model = save_tiny_model(tmp_path / "bert", "w2v-bert")
    waveform = make_noise(0.23)  # 21 mel frames, which are stacked in pairs
    assert make_encoder(model).encode_waveforms([waveform])[0].frame_count == 10

    write_audio(corpus / "a.wav", waveform)
    parse_config = GenericArchitecture.from_config
    with monkeypatch.context() as patch:  # as in release 0.2.0
        patch.setattr(
            GenericArchitecture,
            "from_config",
            lambda config: replace(parse_config(config), drops_masked_frames=False),
        )
        extract(corpus, model=model)
    (old_spec,) = embedstore.open(store).specs
    old_vectors = embedstore.open(store).features().pooled(1)

    assert "drops_masked_frames" not in old_spec.identity["architecture"]
    assert extract(corpus, model=model)["encoded"] == 1
    snapshot = embedstore.open(store)
    assert len(snapshot.specs) == 2
    np.testing.assert_array_equal(snapshot.features(old_spec.id).pooled(1), old_vectors)
    assert not find_spec_model(old_spec).architecture.drops_masked_frames
