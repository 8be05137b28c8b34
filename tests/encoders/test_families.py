"""The contract suite for all encoder families. A new family adds an entry to FAMILIES."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import embedstore
from embedstore import ModelError, UsageError
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.nn import attention, onednn_kernels, transformer
from embedstore.encoders.runtime.device import ComputeDevice
from helpers.audio import SAMPLE_RATE, encode_wav, make_noise, make_voice, write_audio
from helpers.cli import run_cli
from helpers.encoders import (
    assert_matches_reference,
    compute_min_cosine,
    load_speech_waveforms,
    make_encoder,
)
from helpers.files import write_file
from helpers.models import compute_reference_states, compute_relative_error, save_tiny_model
from helpers.results import has_note
from helpers.service import serve_store

TUNABLE_FAMILIES = ["base", "xlsr", "hubert", "wavlm", "wavlm-large", "whisper"]
FAMILIES = [*TUNABLE_FAMILIES, "whisper:padded", "data2vec", "w2v-bert"]


@pytest.fixture(scope="module")
def get_tiny_model(tmp_path_factory):
    """A function that returns the `model` argument for an entry of FAMILIES."""
    root = tmp_path_factory.mktemp("families")

    def get_model(family):
        directory = root / family.partition(":")[0]
        if not directory.exists():
            save_tiny_model(directory, directory.name)
        return str(root / family)

    return get_model


@pytest.fixture(params=FAMILIES)
def model(request, get_tiny_model):
    return get_tiny_model(request.param)


@pytest.fixture
def extract_voices(corpus, extract):
    """Write a low and a high voice for six speakers, and return a function that extracts them."""
    for speaker in range(6):
        for kind in ("low", "high"):
            write_audio(corpus / f"s{speaker}/{kind}.wav", make_voice(kind, speaker, 0.5))
    return functools.partial(extract, corpus, pattern="{speaker}/{kind}.wav")


def test_pooled_statistics_match_unbatched_transformers(model):
    min_seconds = find_checkpoint(model).architecture.min_samples / SAMPLE_RATE
    waveforms = [
        make_noise(0.73, 1),
        make_noise(5.5, 2),
        make_noise(1.31, 3, 0.01) + 0.02,
        make_noise(min_seconds, 4),
    ]
    outputs = make_encoder(model).encode_waveforms(waveforms)
    for waveform, output in zip(waveforms, outputs, strict=True):
        states = compute_reference_states(model, waveform)
        expected = np.stack([states.mean(1), states.std(1), states.max(1)], axis=1)
        assert output.frame_count == states.shape[1]
        assert max(map(compute_relative_error, output.pooled, expected)) < 1e-4


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_output_is_independent_of_the_batch(model, precision):
    if not ComputeDevice("cpu").supports_precision(precision):
        pytest.skip(f"needs a CPU with {precision}")
    encoder = make_encoder(model, precision=precision)
    waveform = make_noise(0.9)
    batch = [make_noise(2.1, 1, 0.5), waveform, np.full(4000, np.nan, np.float32)]
    _, batched, nan_output = encoder.encode_waveforms(batch)
    (unbatched,) = encoder.encode_waveforms([waveform])
    assert compute_relative_error(batched.pooled, unbatched.pooled) < 1e-5
    assert nan_output.error


@pytest.mark.parametrize("family", TUNABLE_FAMILIES)
def test_grouped_attention_matches_reference(get_tiny_model, family, monkeypatch):
    def compute_grouped_attention(qkv, layout, bias, allow_flash):
        return attention.compute_grouped_attention(qkv, layout, bias)

    monkeypatch.setattr(attention, "_MAX_SCORE_COUNT", 40_000)
    monkeypatch.setattr(transformer, "compute_attention", compute_grouped_attention)
    waveforms = [make_noise(0.7, 1), make_noise(3, 2), make_noise(0.025, 3), make_noise(1.9, 4)]
    assert_matches_reference(get_tiny_model(family), waveforms)


def test_extracted_store_works_with_every_command(model, extract_voices, store, tmp_path):
    extract_voices(model=model, frames=1)
    reader = embedstore.open(store)
    features = reader.features()
    waveform = reader.audio("corpus/s0/low.wav")
    expected_frames = compute_reference_states(model, waveform)[1]
    expected_pooled = embedstore.embed(waveform, model=model)[0, 2]
    assert compute_relative_error(features.frames("corpus/s0/low.wav", 1), expected_frames) < 1e-3
    assert compute_relative_error(features.pooled(2)[1], expected_pooled) < 1e-5
    assert extract_voices(model=None)["encoded"] == 0

    run = embedstore.train(store, target="kind", heads="ridge", layers=2, folds="4:1:1")["run"]
    stored_prediction = embedstore.predictions(run).iloc[0]
    (prediction,) = embedstore.predict(run, stored_prediction["path"])["predictions"]
    assert prediction["probabilities"]["low"] == pytest.approx(stored_prediction["p:low"], abs=1e-3)

    query_path = write_audio(tmp_path / "new.wav", make_voice("high", 9, 0.5))
    assert len(embedstore.similar(store, audio=query_path, k=2)["neighbours"]) == 2

    with serve_store(store) as client:
        response = client.post("/embed", content=encode_wav(waveform * 0.5))
    expected_embeddings = embedstore.embed(waveform * 0.5, model=model)
    assert compute_relative_error(response.json()["embeddings"], expected_embeddings) < 1e-2


def test_last_layer_preserves_the_earlier_layers(model, clip_waveforms, corpus, extract, store):
    extract(corpus, model=model, last_layer=1)
    features = embedstore.open(store).features()
    expected = embedstore.embed(clip_waveforms, model=model)[:, 1]
    assert features.layers == 2
    assert compute_relative_error(features.pooled(-1), expected) < 1e-5

    second_result = extract(corpus, model=model)
    assert has_note(second_result, "at layer 1, as the store does")
    assert second_result["encoded"] == 0
    assert extract(corpus, model=model, last_layer=-1)["encoded"] == 3
    assert extract(corpus, model=model, last_layer=2)["encoded"] == 0


@pytest.mark.parametrize(
    ("family", "depth", "last_layer"),
    [
        ("whisper", "all", None),
        ("whisper", "transformer", 1),
        ("wavlm", "all", None),
        ("wavlm", 1, None),
    ],
)
def test_finetuned_encoder_is_consistent_with_its_feature_set(
    get_tiny_model, extract_voices, store, family, depth, last_layer
):
    base_model = get_tiny_model(family)
    extract_voices(model=base_model, last_layer=last_layer)
    result = embedstore.finetune(
        store, target="kind", schedule="full:1", rate=1e-2, batch=1, depth=depth, folds="4:1:1"
    )
    phase = result["phases"][0]
    reader = embedstore.open(store)
    tuned_vectors = reader.features(phase["feature_set"]).pooled(-1)
    states = compute_reference_states(result["encoder"], reader.audio("corpus/s0/high.wav"))
    assert compute_relative_error(tuned_vectors[0], states[last_layer or 2].mean(0)) < 1e-4
    assert compute_relative_error(tuned_vectors, reader.features().pooled(-1)) > 1e-3

    loss_during_training = result["curves"]["test"][0]["validation"]
    assert loss_during_training == pytest.approx(phase["validation_loss"], rel=0.02)

    saved_names = load_file(Path(result["encoder"], "model.safetensors")).keys()
    base_names = load_file(Path(base_model, "model.safetensors")).keys()
    assert saved_names == {name for name in base_names if not name.startswith("decoder.")}


@pytest.mark.parametrize("family", ["whisper:padded", "data2vec"])
def test_finetuning_an_untunable_family_is_rejected(get_tiny_model, extract_voices, store, family):
    extract_voices(model=get_tiny_model(family))
    with pytest.raises(UsageError, match="cannot be tuned"):
        embedstore.finetune(store, target="kind", folds="4:1:1")


def test_pretrained_whisper_matches_reference_on_real_speech(real_data_directory):
    waveforms = load_speech_waveforms(real_data_directory, 3)
    waveforms[2] = waveforms[2] * 0.01
    assert_matches_reference("openai/whisper-tiny", waveforms)
    assert_matches_reference("openai/whisper-tiny:padded", waveforms[:1])
    expected = make_encoder("whisper-tiny").encode_waveforms(waveforms)
    for precision in filter(ComputeDevice("cpu").supports_precision, ("bfloat16", "int8")):
        actual = make_encoder("whisper-tiny", precision=precision).encode_waveforms(waveforms)
        assert compute_min_cosine(actual, expected) > 0.99


def test_whisper_with_128_mel_bands_splits_audio_over_30_seconds(tmp_path):
    model = save_tiny_model(tmp_path, "whisper", num_mel_bins=128)
    waveform = make_noise(32)
    half_states = [compute_reference_states(model, half) for half in np.split(waveform, 2)]
    expected = np.concatenate(half_states, axis=1).mean(1)
    assert compute_relative_error(embedstore.embed(waveform, model=model)[0], expected) < 1e-4
    with pytest.raises(UsageError, match="at most 30 s"):
        embedstore.embed(waveform, model=model, context=40)


def test_unsupported_setting_falls_back_to_transformers(tmp_path):
    model = save_tiny_model(tmp_path, "base", hidden_act="relu")
    waveform = make_noise(1)
    expected = compute_reference_states(model, waveform).mean(1)
    assert compute_relative_error(embedstore.embed(waveform, model=model)[0], expected) < 1e-4
    with pytest.raises(ModelError, match="only Whisper"):
        find_checkpoint(f"{model}:padded")


def test_custom_model_code_is_never_executed(tmp_path):
    config_path = save_tiny_model(tmp_path, "data2vec") / "config.json"
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    config = json.loads(config_path.read_text()) | {"model_type": "custom", "auto_map": auto_map}
    config_path.write_text(json.dumps(config))
    marker_path = tmp_path / "executed"
    write_file(tmp_path / "custom.py", f"open({str(marker_path)!r}, 'w')")
    with pytest.raises(ModelError, match="never runs"):
        embedstore.embed(make_noise(1), model=tmp_path)
    assert not marker_path.exists()


def test_model_with_fixed_length_input_is_rejected(tmp_path):
    from transformers import ASTConfig, ASTFeatureExtractor, ASTModel

    config = ASTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, max_length=64)
    ASTModel(config).save_pretrained(tmp_path)
    ASTFeatureExtractor(max_length=64).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="to one length"):
        embedstore.embed(make_noise(1), model=tmp_path)


def test_finding_a_checkpoint_does_not_import_torch(get_tiny_model):
    script = """
import sys
from embedstore.encoders.checkpoint import find_checkpoint
print({find_checkpoint(model).architecture.layer_count for model in sys.argv[1:]})
print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, *map(get_tiny_model, FAMILIES)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    layer_counts, imported_torch = process.stdout.splitlines()
    assert layer_counts == "{3}"
    assert imported_torch == "False"


def test_dry_run_estimates_the_size_for_model_aliases(corpus, clip_waveforms):
    def estimate_bytes(*options):
        result = run_cli("extract", corpus, "--dry-run", "--json", *options)
        return json.loads(result.stdout)["disk_bytes"]

    # Clips, layers, statistics, dim, bytes per float32.
    assert estimate_bytes("--model", "whisper-base") == 3 * 7 * 3 * 512 * 4
    assert estimate_bytes("--model", "wavlm-large", "--last-layer", 4) == 3 * 5 * 3 * 1024 * 4


def test_private_operator_with_changed_behaviour_is_not_used(get_tiny_model, monkeypatch):
    monkeypatch.setattr(onednn_kernels, "_run_onednn_linear", lambda *_: torch.zeros(1))
    uncached_probe = onednn_kernels.has_onednn.__wrapped__
    monkeypatch.setattr(onednn_kernels, "has_onednn", functools.cache(uncached_probe))
    assert_matches_reference(get_tiny_model("base"), [make_noise(6)])
