"""Baselines for Whisper's encoder. Each runner takes waveforms, and computes their spectrograms."""

import dataclasses
from functools import partial

import numpy as np
import peers
import torch
from timing import SAMPLE_RATE
from torch.nn.functional import gelu
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel

from embedstore.encoders.registry import parse_architecture
from embedstore.encoders.runtime.device import ComputeDevice

MODEL = "openai/whisper-base"
MEL_BIN_COUNT = 80
PADDED_FRAME_COUNT = 3000
_PADDED_SAMPLE_COUNT = 30 * SAMPLE_RATE
_FEATURE_EXTRACTOR = WhisperFeatureExtractor()


def make_random_model():
    """Return a model with the encoder architecture of Whisper base, and random weights."""
    torch.manual_seed(0)
    config = WhisperConfig(
        d_model=512,
        encoder_layers=6,
        encoder_ffn_dim=2048,
        encoder_attention_heads=8,
        decoder_layers=1,
        decoder_attention_heads=8,
    )
    return WhisperModel(config).eval()


def compute_log_mel(waveform, padded):
    """Return the (1, bins, frames) spectrogram of `waveform`, padded to 30 s if `padded`."""
    if padded:
        waveform = np.pad(waveform, (0, _PADDED_SAMPLE_COUNT - len(waveform)))
    # The NumPy implementation, so that torch's threads do not contend with a runtime's.
    return np.float32(_FEATURE_EXTRACTOR._np_extract_fbank_features(waveform[None], "cpu"))


class StackedHiddenStates(torch.nn.Module):
    """transformers' encoder modules, with the positional embeddings truncated to the input.

    Returns all hidden states as (batch, layers, frames, dim).
    """

    def __init__(self, model):
        super().__init__()
        self.encoder = model.encoder

    def forward(self, inputs):
        encoder = self.encoder
        features = gelu(encoder.conv2(gelu(encoder.conv1(inputs)))).transpose(1, 2)
        hidden_states = [features + encoder.embed_positions.weight[: features.shape[1]]]
        for layer in encoder.layers:
            hidden_states.append(layer(hidden_states[-1], None))
        return torch.stack([*hidden_states[:-1], encoder.layer_norm(hidden_states[-1])], dim=1)


def make_unpadded_transformers_runner(model):
    network = StackedHiddenStates(model)

    @torch.inference_mode()
    def encode_waveforms(waveforms):
        pooled = []
        for waveform in waveforms:
            inputs = torch.from_numpy(compute_log_mel(waveform, padded=False)).to(model.device)
            pooled.append(peers.pool_statistics(network(inputs)[0]))
        return torch.stack(pooled).cpu().numpy()

    return encode_waveforms


def make_padded_transformers_runner(model):
    """Run transformers as its documentation does. The hidden states are not pooled."""

    @torch.inference_mode()
    def encode_waveforms(waveforms):
        outputs = []
        for waveform in waveforms:
            inputs = _FEATURE_EXTRACTOR(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            outputs.append(model.encoder(**inputs, output_hidden_states=True))
        return outputs

    return encode_waveforms


def make_openvino_runner(model, directory, padded):
    example_input = torch.zeros(1, MEL_BIN_COUNT, PADDED_FRAME_COUNT if padded else 300)
    path = f"{directory}/{'padded' if padded else 'unpadded'}.onnx"
    peers.export_onnx(StackedHiddenStates(model), example_input, path)
    return peers.make_openvino_runner(path, prepare_input=partial(compute_log_mel, padded=padded))


def make_ctranslate2_runner(directory):
    """Run MODEL in float32 on padded clips. CTranslate2 returns only the last layer."""
    import ctranslate2

    path = ctranslate2.converters.TransformersConverter(MODEL).convert(f"{directory}/ct2")
    runtime = ctranslate2.models.Whisper(path, compute_type="float32")

    def encode_waveforms(waveforms):
        outputs = []
        for waveform in waveforms:
            log_mel = np.ascontiguousarray(compute_log_mel(waveform, padded=True))
            outputs.append(runtime.encode(ctranslate2.StorageView.from_array(log_mel)))
        return outputs

    return encode_waveforms


def make_padded_embedstore_runner(model):
    """Run embedstore's `:padded` variant of `model`, with one clip in each batch."""
    architecture = dataclasses.replace(parse_architecture(model.config.to_dict()), padded=True)
    device = ComputeDevice("cpu")
    encoder = peers.make_batch_encoder(model, device, "float32", architecture)

    def encode_waveforms(waveforms):
        batches = ([waveform] for waveform in waveforms)
        return list(device.map_batches(encoder.encode_waveforms, batches))

    return encode_waveforms
