"""Which encoder an extraction uses, and which feature set receives its vectors."""

import shutil
from dataclasses import dataclass
from itertools import count

import pytest
import torch

import embedstore
from embedstore import ModelError
from embedstore.audio import fingerprints
from embedstore.encoders.checkpoint import Checkpoint, find_checkpoint
from embedstore.encoders.mfcc.config import MfccArchitecture
from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from embedstore.encoders.wavlm.config import WavLMArchitecture
from embedstore.encoders.whisper.config import WhisperArchitecture
from embedstore.extraction.feature_set_target import FeatureSetTarget
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.models import (
    XLSR_OVERRIDES,
    compute_reference_states,
    compute_relative_error,
    save_tiny_model,
)


def compute_feature_set_id(store, checkpoint, precision="float32"):
    return FeatureSetTarget(store, checkpoint, [], 480_000, precision).resolved_spec.id


def test_weights_preprocessing_and_context_identify_a_feature_set(
    extract, corpus, store, clip_waveforms, tmp_path, tiny_model
):
    extract(corpus)
    copied_model = shutil.copytree(tiny_model, tmp_path / "copy")
    assert extract(corpus, model=copied_model)["encoded"] == 0
    assert extract(corpus, context=10)["encoded"] == 3
    overwritten_model = save_tiny_model(copied_model, "base", seed=1)
    assert extract(corpus, model=overwritten_model)["encoded"] == 3
    unnormalized_model = save_tiny_model(tmp_path / "raw", "base", normalize=False)
    assert extract(corpus, model=unnormalized_model)["encoded"] == 3
    assert len(embedstore.open(store).specs) == 4


def test_feature_set_never_mixes_precisions(extract, corpus, store, clip_waveforms, monkeypatch):
    def load_in_float16(self, device):
        self.try_load_encoder(device, "float16")
        return self.build_spec("float16")

    with monkeypatch.context() as patch:
        patch.setattr(FeatureSetTarget, "load_for_extraction", load_in_float16)
        extract(corpus)
    assert extract(corpus)["encoded"] == 0
    write_audio(corpus / "c.wav", make_noise(1, 8))
    with pytest.raises(ModelError, match="never mixes"):
        extract(corpus)
    assert extract(corpus, precision="float32")["encoded"] == 4


def test_stored_model_is_found_by_default_and_by_name(extract, corpus, store):
    write_audio(corpus / "a.wav", make_noise(0.5))
    extract(corpus)
    for model in (None, "tiny"):
        assert extract(corpus, model=model)["reused"] == 1


def test_encoder_is_cached_until_it_changes_or_is_unloaded(corpus, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "base")
    audio_path = write_audio(corpus / "a.wav", make_noise(1))
    store_paths = (tmp_path / str(index) for index in count())
    weight_reads = []
    original_from_files = CheckpointWeights.from_files

    def record_read(paths):
        weight_reads.append(paths)
        return original_from_files(paths)

    def extract_vector():
        store_path = next(store_paths)
        embedstore.extract(audio_path, store_path, model=model, device="cpu")
        return embedstore.open(store_path).features().pooled(2)[0]

    monkeypatch.setattr(CheckpointWeights, "from_files", record_read)
    # Lets the digest of a newly written file be cached too.
    monkeypatch.setattr(fingerprints, "_TIMESTAMP_RESOLUTION_NS", 0)

    embedstore.unload()
    first_vector = extract_vector()
    assert compute_relative_error(extract_vector(), first_vector) == 0
    assert len(weight_reads) == 1

    embedstore.unload()
    assert compute_relative_error(extract_vector(), first_vector) == 0
    assert len(weight_reads) == 2

    save_tiny_model(model, "base", seed=1)
    assert compute_relative_error(extract_vector(), first_vector) > 0.1
    new_vector = extract_vector()
    save_tiny_model(model, "base", seed=1, normalize=False)  # the same weights
    assert compute_relative_error(extract_vector(), new_vector) > 1e-6
    assert len(weight_reads) == 4


@pytest.mark.parametrize("use_onednn", sorted({False, onednn_kernels.has_onednn()}))
def test_cached_encoder_is_unaffected_by_autocast_and_overwritten_weight_files(
    corpus, extract, tiny_model, tmp_path, monkeypatch, use_onednn
):
    monkeypatch.setattr(onednn_kernels, "has_onednn", lambda: use_onednn)
    audio_path = write_audio(corpus / "a.wav", make_noise(1))
    copied_model = shutil.copytree(tiny_model, tmp_path / "copy")
    embedstore.unload()
    with torch.autocast("cpu"):
        extract(audio_path, tmp_path / "first", model=copied_model)
    other_model = save_tiny_model(tmp_path / "other", "base", seed=1)
    shutil.copyfile(other_model / "model.safetensors", copied_model / "model.safetensors")
    extract(audio_path, tmp_path / "second")
    embedstore.unload()

    expected = compute_reference_states(tiny_model, make_noise(1))[2].mean(0)
    for store_name in ("first", "second"):
        actual = embedstore.open(tmp_path / store_name).features().pooled(2)[0]
        assert compute_relative_error(actual, expected) < 1e-5


# Never change the ids below: another id would orphan every feature set that users have stored.
@pytest.mark.parametrize(
    ("architecture", "precision", "expected_id"),
    [
        (Wav2Vec2Architecture(), "float32", "c79ed0e7575cab63"),
        (Wav2Vec2Architecture(), "float16", "fe57ab4c96a0f94d"),
        (
            Wav2Vec2Architecture(hidden_size=1024, num_hidden_layers=24, **XLSR_OVERRIDES),
            "float32",
            "666de3de710b27d6",
        ),
    ],
)
def test_wav2vec2_feature_set_ids_are_stable(store, tmp_path, architecture, precision, expected_id):
    weights = (write_file(tmp_path / "weights", b"weights"),)
    checkpoint = Checkpoint("any", "any", None, architecture, weights)
    assert compute_feature_set_id(store, checkpoint, precision) == expected_id


@pytest.mark.parametrize(
    ("architecture", "expected_id"),
    [
        (MfccArchitecture(), "d4d59c731902c262"),
        (WhisperArchitecture(), "a75e2c6fc130afcc"),
        (WhisperArchitecture(padded=True), "f72a334ba5a99dcd"),
        (WavLMArchitecture(), "3a60acfc73fad07c"),
        (WavLMArchitecture(last_layer=4), "468d224923d695c6"),
    ],
)
def test_other_families_feature_set_ids_are_stable(store, architecture, expected_id):
    checkpoint = Checkpoint("any", "any", None, architecture)
    assert compute_feature_set_id(store, checkpoint) == expected_id


def test_pretrained_model_feature_set_id_is_stable(store, real_model):
    assert compute_feature_set_id(store, find_checkpoint(real_model)) == "5fbd63412330ac5f"


def test_new_field_changes_the_identity_only_if_it_is_not_default():
    @dataclass(frozen=True)
    class ExtendedArchitecture(Wav2Vec2Architecture):
        buckets: int = 0

    base_identity = Wav2Vec2Architecture().identity
    assert ExtendedArchitecture().identity == base_identity
    assert ExtendedArchitecture(buckets=320).identity == base_identity | {"buckets": 320}
