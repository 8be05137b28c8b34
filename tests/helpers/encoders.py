"""Building embedstore's encoders and trainers, and comparing their outputs."""

import numpy as np
import torch

from embedstore.audio import decoding
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.inference import BatchEncoder
from embedstore.encoders.loading import load_extractor, load_network
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.training import EncoderTrainer, TrainableScope
from helpers.models import compute_reference_states, compute_relative_error


def make_encoder(model, device_name="cpu", precision=None):
    """Return an inference encoder for `model`, by default in the device's precision."""
    checkpoint = find_checkpoint(str(model))
    device = ComputeDevice(device_name)
    precision = precision or device.default_precision
    network = load_extractor(checkpoint, device.torch_device, precision)
    return BatchEncoder(network, device, precision)


def make_trainer(model, input_array="audio", device="cpu"):
    """Return a trainer for `model` that updates the weights after `input_array`."""
    network = load_network(find_checkpoint(str(model)))
    return EncoderTrainer(network, TrainableScope(input_array), ComputeDevice(device), 1e-3, [])


def assert_matches_reference(model, waveforms, encoder=None):
    """Assert that every layer of one batch matches transformers' output for each clip alone."""
    layers, layout = (encoder or make_encoder(model)).network(waveforms)
    clip_states = torch.stack(list(layers)).cpu().split(layout.lengths.tolist(), dim=1)
    for waveform, actual in zip(waveforms, clip_states, strict=True):
        expected = compute_reference_states(model, waveform)
        assert actual.shape == expected.shape
        assert max(map(compute_relative_error, actual.numpy(), expected)) < 1e-4


def load_speech_waveforms(data_directory, count):
    """Return the waveforms of every 40th EmoDB clip, up to `count` of them."""
    waveforms = []
    for path in sorted((data_directory / "speech/emodb/audio").iterdir())[::40][:count]:
        with path.open("rb") as file:
            waveform = decoding.decode_audio(file)[-1]
        waveforms.append(waveform.read([(0, waveform.sample_count)]))
    return waveforms


def compute_min_cosine(actual_clips, expected_clips):
    """Return the lowest cosine similarity between corresponding pooled vectors."""
    actual = torch.tensor(np.array([clip.pooled for clip in actual_clips]))
    expected = torch.tensor(np.array([clip.pooled for clip in expected_clips]))
    return torch.cosine_similarity(actual, expected, dim=-1).min()
