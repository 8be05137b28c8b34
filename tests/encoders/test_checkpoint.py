import json
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from embedstore import ModelError
from embedstore.encoders import hub
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.loading import build_network
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from helpers.audio import make_noise
from helpers.encoders import assert_matches_reference, make_encoder
from helpers.files import write_file
from helpers.models import make_random_model, save_tiny_model


def test_bin_checkpoint_with_legacy_tensor_names_matches_reference(tmp_path):
    model = make_random_model("xlsr", class_suffix="ForPreTraining")
    legacy_state = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("parametrizations.weight.original0", "weight_g")
        name = name.replace("parametrizations.weight.original1", "weight_v")
        legacy_state[name] = tensor
    assert "wav2vec2.encoder.pos_conv_embed.conv.weight_g" in legacy_state
    assert "quantizer.codevectors" in legacy_state

    model.wav2vec2.save_pretrained(tmp_path / "reference")
    model.config.save_pretrained(tmp_path / "legacy")
    torch.save(legacy_state, tmp_path / "legacy/pytorch_model.bin")
    for name in ("reference", "legacy"):
        write_file(tmp_path / name / "preprocessor_config.json", '{"do_normalize": true}')
    waveforms = [make_noise(1), make_noise(0.4, 1)]
    assert_matches_reference(tmp_path / "reference", waveforms, make_encoder(tmp_path / "legacy"))


def test_sharded_checkpoint_matches_reference(tmp_path):
    make_random_model("base").save_pretrained(tmp_path, max_shard_size="30KB")
    write_file(tmp_path / "preprocessor_config.json", '{"do_normalize": true}')
    assert len(find_checkpoint(str(tmp_path)).weights) > 1
    assert_matches_reference(tmp_path, [make_noise(1)])


def test_any_missing_encoder_weight_is_an_error(tmp_path):
    state = load_file(save_tiny_model(tmp_path, "xlsr") / "model.safetensors")
    architecture = find_checkpoint(str(tmp_path)).architecture
    for missing_name in state.keys() - {"masked_spec_embed"}:
        tensors = {name: tensor for name, tensor in state.items() if name != missing_name}
        with pytest.raises(ModelError, match="missing the encoder weight"):
            build_network(architecture, CheckpointWeights(tensors))


def test_weight_with_wrong_shape_is_an_error(tmp_path):
    weights_path = save_tiny_model(tmp_path, "base") / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(weights_path).items()}
    state["encoder.layer_norm.bias"] = torch.zeros(1)
    save_file(state, weights_path)
    with pytest.raises(ModelError, match="has shape"):
        make_encoder(tmp_path)


def test_bin_file_cannot_execute_code(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    torch.save({"x": CreatesFileWhenUnpickled()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than plain tensors"):
        CheckpointWeights.from_files([tmp_path / "pytorch_model.bin"])
    assert not marker_path.exists()


def test_architecture_defaults_match_transformers():
    from transformers import HubertConfig, Wav2Vec2Config

    for config in (Wav2Vec2Config(), HubertConfig()):
        architecture = Wav2Vec2Architecture.from_config(config.to_dict())
        assert asdict(architecture) == asdict(Wav2Vec2Architecture())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "wavlm"}, "missing the encoder weight"),
        ({"adapter_attn_dim": 16}, "missing the encoder weight"),
        ({"sampling_rate": 8000}, "sampling_rate"),
    ],
)
def test_config_that_does_not_match_the_weights_is_rejected(tmp_path, overrides, message):
    config_path = save_tiny_model(tmp_path, "xlsr") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(ModelError, match=message):
        make_encoder(tmp_path)


def test_unavailable_model_gives_advice_and_has_no_fallback(monkeypatch, tmp_path):
    requested_repositories = []

    def fail_download(repository, filename, revision):
        requested_repositories.append(repository)
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setattr(hub, "find_cached_file", lambda *_: None)
    with pytest.raises(ModelError, match="pass its directory"):
        find_checkpoint("xlsr-53")
    with pytest.raises(ModelError, match="Pass one of"):
        find_checkpoint(str(tmp_path / "missing"))
    assert requested_repositories == ["facebook/wav2vec2-large-xlsr-53"]
