"""The encoder's forward and backward passes under the options of a full phase."""

import pytest
import torch

from embedstore.encoders.nn.regularization import RegularizationConfig
from helpers.audio import make_noise
from helpers.encoders import make_trainer
from helpers.models import compute_relative_error


def test_layerdrop_keeps_the_layer_indices(tiny_model):
    trainer = make_trainer(tiny_model)
    waveforms = [make_noise(0.5)]
    regularization = RegularizationConfig(layerdrop=0.5)
    with trainer.use_seed(0):
        passes = [trainer.compute_hidden_states(waveforms, 2, regularization)[0] for _ in range(20)]
    expected_states, _ = trainer.compute_hidden_states(waveforms, 2)
    for states in passes:
        assert list(states) == [0, 1, 2]
        assert any(torch.equal(states[1], expected_states[layer]) for layer in (0, 1))
    assert {torch.equal(states[1], states[0]) for states in passes} == {True, False}


def compute_gradients(model_path, batches, half_dtype=None, **regularization):
    trainer = make_trainer(model_path, device="auto" if half_dtype else "cpu")
    trainer.autocast_dtype = half_dtype and (trainer.autocast_dtype or half_dtype)
    for batch in batches:
        states, layout = trainer.compute_hidden_states(
            batch, 2, RegularizationConfig(**regularization)
        )
        layout.pool_statistics(states[2])[:, 0, ::2].sum().backward()
    gradients = [tensor.grad.flatten() for tensor in trainer.parameters if tensor.grad is not None]
    return torch.cat(gradients).cpu().numpy()


@pytest.mark.parametrize("model_fixture", ["tiny_model", "tiny_xlsr_model"])
def test_packing_checkpointing_and_half_precision_preserve_the_gradients(request, model_fixture):
    model_path = request.getfixturevalue(model_fixture)
    waveforms = [make_noise(1.5), make_noise(0.3, 1)]
    expected = compute_gradients(model_path, [[waveform] for waveform in waveforms])
    packed = compute_gradients(model_path, [waveforms])
    checkpointed = compute_gradients(model_path, [waveforms], recompute=True)
    half_precision = compute_gradients(model_path, [waveforms], torch.bfloat16)
    assert compute_relative_error(packed, expected) < 1e-4
    assert compute_relative_error(checkpointed, expected) < 1e-4
    assert 1e-4 < compute_relative_error(half_precision, expected) < 0.15
