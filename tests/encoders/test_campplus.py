"""CAM++, with its makers' weights, against a plain torch implementation."""

import numpy as np
import pytest
import torch
from campplus_peer import PlainCampplus
from modelscope_hub import HubApi
from modelscope_hub.errors import NetworkError

import embedstore
from embedstore import ModelError, UsageError
from embedstore.encoders.campplus import layers, weights_file
from embedstore.encoders.checkpoint import find_architecture, find_checkpoint
from embedstore.encoders.nn import onednn_kernels
from helpers.audio import SAMPLE_RATE, encode_wav, make_noise, make_voice, write_audio
from helpers.encoders import make_encoder
from helpers.models import compute_relative_error
from helpers.service import serve_store

# Odd and even frame counts, the shortest clip, and a clip of several context segments.
WAVEFORMS = [make_voice("low", 1, 0.73), make_noise(0.1, 2), make_voice("high", 3, 2.3)]


@pytest.mark.parametrize("has_onednn", [True, False])
def test_embedding_matches_the_plain_model(campplus_checkpoint, has_onednn, monkeypatch):
    if not has_onednn:  # the path of a GPU
        monkeypatch.setattr(onednn_kernels, "has_onednn", lambda: False)
    reference = PlainCampplus(campplus_checkpoint)
    outputs = make_encoder(campplus_checkpoint).encode_waveforms(WAVEFORMS)
    for waveform, output in zip(WAVEFORMS, outputs, strict=True):
        expected = reference.embed_waveform(np.float32(waveform))
        assert compute_relative_error(output.pooled[0, 0], expected) < 1e-3


def test_embedding_is_independent_of_the_batch(campplus_checkpoint):
    encoder = make_encoder(campplus_checkpoint)
    invalid_waveform = np.full(4000, np.nan, np.float32)
    _, batched, _ = encoder.encode_waveforms([invalid_waveform, WAVEFORMS[0], invalid_waveform])
    (unbatched,) = encoder.encode_waveforms(WAVEFORMS[:1])
    assert compute_relative_error(batched.pooled, unbatched.pooled) < 1e-4


def test_preactivation_folds_negative_and_zero_scales():
    scale = torch.tensor([2.0, -3.0, 0.0, 0.0, 1e-30], dtype=torch.float64)
    shift = torch.tensor([1.0, 0.5, 2.0, -2.0, 1.0], dtype=torch.float64)
    x, weight = torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(0))
    layer = layers.PreactivatedLinear(layers.ChannelAffine(scale, shift), weight, x.device)
    torch.testing.assert_close(layer(x), (x * scale + shift).relu().float() @ weight.T)


@pytest.mark.slow
def test_store_works_with_every_command(campplus_checkpoint, corpus, extract, store):
    for speaker in range(6):
        for kind in ("low", "high"):
            write_audio(corpus / f"s{speaker}/{kind}.wav", make_voice(kind, speaker, 0.5))
    extract(corpus, model=campplus_checkpoint, pattern="{speaker}/{kind}.wav", frames="all")
    reader = embedstore.open(store)
    waveform = reader.audio("corpus/s0/low.wav")
    expected = embedstore.embed(waveform, model=campplus_checkpoint)
    assert expected.shape == (1, 1, 192)
    assert compute_relative_error(reader.features().pooled(0)[1], expected[0, 0]) < 1e-4
    assert extract(corpus, model=None, pattern="{speaker}/{kind}.wav")["encoded"] == 0
    with pytest.raises(UsageError, match="read as the mean"):
        reader.features().pooled(0, "std")

    run = embedstore.train(store, target="kind", heads="ridge", folds="4:1:1")["run"]
    stored_prediction = embedstore.predictions(run).iloc[0]
    (prediction,) = embedstore.predict(run, stored_prediction["path"])["predictions"]
    assert prediction["probabilities"]["low"] == pytest.approx(stored_prediction["p:low"], abs=1e-3)
    assert len(embedstore.similar(store, audio=corpus / "s0/low.wav", k=2)["neighbours"]) == 2
    with serve_store(store) as client:
        response = client.post("/embed", content=encode_wav(waveform))
    assert compute_relative_error(response.json()["embeddings"], expected) < 1e-2


def test_alias_reads_the_hubs_cache(campplus_checkpoint, tmp_path, monkeypatch):
    repository_directory = tmp_path / "models" / weights_file.REPOSITORY.replace("/", "--")
    path = repository_directory / "snapshots" / weights_file.REVISION / weights_file.FILENAME
    path.parent.mkdir(parents=True)
    path.symlink_to(campplus_checkpoint)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path))
    monkeypatch.setattr("socket.socket.connect", None)  # a cached model needs no network
    monkeypatch.setattr("socket.getaddrinfo", None)
    checkpoint = find_checkpoint("campplus")
    assert checkpoint.weights == (path,)
    assert checkpoint.architecture == find_architecture(str(campplus_checkpoint))


def test_failed_download_names_the_file_to_pass(monkeypatch):
    def raise_network_error(*_, **__):
        raise NetworkError("no route")

    monkeypatch.setattr(HubApi, "download_file", raise_network_error)
    with pytest.raises(ModelError, match=r"no route.*campplus_cn_en_common\.pt"):
        find_checkpoint("campplus")


def test_checkpoint_with_pickled_objects_is_refused(tmp_path):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    torch.save({"xvector.dense.linear.weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match="more than plain tensors"):
        embedstore.embed(np.ones(SAMPLE_RATE), model=tmp_path / "model.pt")
    assert not marker_path.exists()


def test_weight_file_of_another_model_is_refused(tiny_model):
    with pytest.raises(ModelError, match=r"not a CAM\+\+ checkpoint.*pass the directory"):
        find_checkpoint(f"{tiny_model}/model.safetensors")
