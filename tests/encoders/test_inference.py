import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedstore import ModelError, UsageError
from embedstore.encoders.loading import build_network
from embedstore.encoders.nn import onednn_kernels
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from embedstore.encoders.wav2vec2.winograd import prepack_winograd_convolution
from helpers.audio import SAMPLE_RATE, make_noise
from helpers.encoders import (
    assert_matches_reference,
    compute_min_cosine,
    load_speech_waveforms,
    make_encoder,
)
from helpers.files import write_file
from helpers.models import (
    XLSR_OVERRIDES,
    compute_reference_states,
    compute_relative_error,
    make_random_model,
    save_tiny_model,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def encode_on_workers(encoder, waveforms, **options):
    batches = encoder.device.iter_batches(waveforms, len)
    batch_outputs = encoder.device.map_batches(
        lambda batch: encoder.encode_waveforms(batch, **options), batches
    )
    return [output for outputs in batch_outputs for output in outputs]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("base", {}),
        ("base", {"conv_bias": True, "normalize": False}),
        ("base", {"num_conv_pos_embeddings": 19}),
        ("base", {"conv_dim": (8, 12, 16), "conv_kernel": (10, 8, 4), "conv_stride": (5, 4, 3)}),
        ("xlsr", {}),
        ("hubert", {"feat_proj_layer_norm": False}),
    ],
)
def test_every_layer_matches_unbatched_transformers(tmp_path, family, overrides):
    quiet_with_offset = make_noise(1.3, 3, amplitude=0.01) + 0.02
    waveforms = [make_noise(0.7, 1), make_noise(6, 2), quiet_with_offset, make_noise(0.025, 4)]
    assert_matches_reference(save_tiny_model(tmp_path, family, **overrides), waveforms)


@given(st.lists(st.integers(400, 9000), min_size=1, max_size=5), st.booleans())
def test_arbitrary_clip_lengths_match_reference(tiny_model, tiny_xlsr_model, lengths, pre_norm):
    waveforms = [make_noise(length / SAMPLE_RATE, seed=length) for length in lengths]
    assert_matches_reference(tiny_xlsr_model if pre_norm else tiny_model, waveforms)


@pytest.mark.skipif(not onednn_kernels.has_onednn(), reason="needs oneDNN")
@given(st.integers(3, 60))
def test_winograd_convolution_matches_conv1d(row_count):
    torch.manual_seed(row_count)
    x = torch.randn(row_count, 8)
    weight = torch.randn(5, 3, 8)
    bias = torch.randn(5)
    actual = prepack_winograd_convolution(weight, bias, gelu=False)(x)
    expected = torch.conv1d(x.T, weight.mT, bias, stride=2).T
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_kernels_without_onednn_match_reference(tiny_model, tiny_xlsr_model, monkeypatch):
    """GPUs and CPUs without AVX2 use these kernels."""
    monkeypatch.setattr(onednn_kernels, "has_onednn", lambda: False)
    for model in (tiny_model, tiny_xlsr_model):
        assert_matches_reference(model, [make_noise(4), make_noise(0.025, 1), make_noise(0.7, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_low_precisions_are_accurate_and_batch_invariant(
    real_model, tiny_xlsr_model, real_data_directory, precision
):
    if not ComputeDevice("cpu").supports_precision(precision):
        pytest.skip(f"needs a CPU with {precision}")
    speech = load_speech_waveforms(real_data_directory, 6)
    waveforms = [*speech, make_noise(0.025)]
    for model in (real_model, tiny_xlsr_model):
        encoder = make_encoder(model, precision=precision)
        batched_outputs = encoder.encode_waveforms(waveforms)
        float32_outputs = make_encoder(model).encode_waveforms(speech)
        assert 0.99 <= compute_min_cosine(batched_outputs[:-1], float32_outputs) < 0.999999
        for waveform, batched in zip(waveforms[::2], batched_outputs[::2], strict=True):
            (unbatched,) = encoder.encode_waveforms([waveform])
            assert compute_relative_error(unbatched.pooled, batched.pooled) < 1e-5


@pytest.mark.slow
def test_pretrained_weights_match_reference_on_real_speech(real_model, real_data_directory):
    first, second, third = load_speech_waveforms(real_data_directory, 3)
    encoder = make_encoder(real_model)
    waveforms = [first[4000:15200], np.concatenate([second, third]), third * 0.01]
    assert_matches_reference(real_model, waveforms, encoder)
    assert_matches_reference(real_model, waveforms[::-1], encoder)


@pytest.mark.slow
def test_full_width_xlsr_matches_reference(tmp_path):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    torch.manual_seed(0)
    config = Wav2Vec2Config(
        hidden_size=1024,
        num_attention_heads=16,
        intermediate_size=4096,
        num_hidden_layers=3,
        **XLSR_OVERRIDES,
    )
    Wav2Vec2Model(config).save_pretrained(tmp_path)
    write_file(tmp_path / "preprocessor_config.json", '{"do_normalize": true}')
    assert_matches_reference(tmp_path, [make_noise(0.7, 1), make_noise(3, 2)])


def test_pooled_statistics_and_frames_match_reference(tiny_model):
    waveforms = [make_noise(1, 1), make_noise(0.025, 2)]
    outputs = make_encoder(tiny_model).encode_waveforms(waveforms, frame_layers=[1])
    for waveform, output in zip(waveforms, outputs, strict=True):
        states = compute_reference_states(tiny_model, waveform)
        expected = np.stack([states.mean(1), states.std(1), states.max(1)], axis=1)
        np.testing.assert_allclose(output.pooled, expected, atol=1e-4)
        assert output.frames[1].dtype == np.float16
        assert compute_relative_error(output.frames[1], states[1]) < 1e-3
    assert outputs[-1].frame_count == 1


def test_blocks_after_max_layer_do_not_run(tiny_model):
    encoder = make_encoder(tiny_model)
    encoder.network.blocks[1].forward = None
    (output,) = encoder.encode_waveforms([make_noise(1)], frame_layers=[1], max_layer=1)
    assert len(output.pooled) == 2
    assert list(output.frames) == [1]


def test_nan_clips_do_not_affect_the_rest_of_the_batch(tiny_model):
    encoder = make_encoder(tiny_model)
    waveform = make_noise(0.64)
    nan_waveform = np.full(6400, np.nan, np.float32)
    before, batched, after = encoder.encode_waveforms([nan_waveform, waveform, nan_waveform])
    (unbatched,) = encoder.encode_waveforms([waveform])
    assert "not finite" in before.error
    assert "not finite" in after.error
    assert compute_relative_error(batched.pooled, unbatched.pooled) < 1e-5


def test_frames_that_overflow_float16_are_an_error(tiny_xlsr_model):
    encoder = make_encoder(tiny_xlsr_model)
    encoder.network.positional_conv.bias[3] = 1e5
    (unnormalized,) = encoder.encode_waveforms([make_noise(1)], frame_layers=[0])
    (normalized,) = encoder.encode_waveforms([make_noise(1)], frame_layers=[2])
    assert "layer 0's frames overflow" in unnormalized.error
    assert normalized.error is None


@pytest.mark.parametrize("use_onednn", sorted({False, onednn_kernels.has_onednn()}))
@pytest.mark.parametrize("family", ["base", "xlsr"])
def test_gradients_match_transformers(family, use_onednn, monkeypatch):
    monkeypatch.setattr(onednn_kernels, "has_onednn", lambda: use_onednn)
    reference_model = make_random_model(family)
    config = reference_model.config.to_dict() | {"do_normalize": False}
    tensors = {name: tensor.clone() for name, tensor in reference_model.state_dict().items()}
    network = build_network(Wav2Vec2Architecture.from_config(config), CheckpointWeights(tensors))

    waveform = make_noise(0.9)
    reference_output = reference_model(torch.from_numpy(waveform)[None]).last_hidden_state[0]
    output_gradient = torch.randn_like(reference_output)
    (reference_output * output_gradient).sum().backward()
    *_, output = network([waveform])[0]
    (output * output_gradient).sum().backward()

    # Export the gradients as if they were weights, to get transformers' names and shapes.
    for parameter in network.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    actual_gradients = network.export_state_dict()
    expected_gradients = {
        name: parameter.grad
        for name, parameter in reference_model.named_parameters()
        if parameter.grad is not None
    }
    assert len(expected_gradients) == len(actual_gradients) - 1  # the mask embedding is unused
    # Some gradients, such as the key bias's, are zero apart from rounding.
    absolute_tolerance = 1e-6 * max(gradient.norm() for gradient in expected_gradients.values())
    for name, expected in expected_gradients.items():
        error = (actual_gradients[name] - expected).norm()
        assert error < 1e-3 * expected.norm() + absolute_tolerance, name


def test_out_of_memory_halves_the_batch(tiny_model, monkeypatch):
    encoder = make_encoder(tiny_model)
    waveforms = [make_noise(1, seed) for seed in range(5)]
    expected = encoder.encode_waveforms(waveforms)
    original_extract = encoder.network.extract_features
    max_batch_size = 2

    def extract_with_limited_memory(batch):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return original_extract(batch)

    monkeypatch.setattr(encoder.network, "extract_features", extract_with_limited_memory)
    assert compute_min_cosine(encoder.encode_waveforms(waveforms), expected) > 0.99999
    assert encoder.device.max_batch_samples <= 2 * SAMPLE_RATE
    max_batch_size = 0
    with pytest.raises(ModelError, match="too little free memory"):
        encoder.encode_waveforms(waveforms)


def test_workers_preserve_order_and_restore_the_thread_count(tiny_model):
    encoder = make_encoder(tiny_model)
    encoder.device.max_batch_samples = 20_000
    initial_thread_count = torch.get_num_threads()
    waveforms = [make_noise(0.1 * index, index) for index in range(1, 14)]
    outputs = encode_on_workers(encoder, waveforms)
    assert compute_min_cosine(outputs, encoder.encode_waveforms(waveforms)) > 0.99999
    assert torch.get_num_threads() == initial_thread_count


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_unknown_device_is_rejected(name):
    with pytest.raises(UsageError):
        ComputeDevice(name)


@pytest.mark.slow
def test_float16_on_the_cpu_is_accurate_on_real_speech(real_model, real_data_directory):
    speech = load_speech_waveforms(real_data_directory, 1)[0][4000:12000]
    waveforms = [speech, speech[:5000] * 0.01]
    actual = make_encoder(real_model, precision="float16").encode_waveforms(waveforms)
    expected = make_encoder(real_model).encode_waveforms(waveforms)
    assert compute_min_cosine(actual, expected) >= 0.999


@requires_gpu
@pytest.mark.parametrize("family", ["base", "xlsr"])
def test_gpu_float32_matches_reference(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    waveforms = [make_noise(0.7, 1), make_noise(6, 2)]
    assert_matches_reference(model, waveforms, make_encoder(model, "cuda", "float32"))


@requires_gpu
@pytest.mark.parametrize("family", ["base", "xlsr"])
def test_gpu_float16_on_worker_streams_matches_the_cpu(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    waveforms = [make_noise(0.3 + index % 7, index) for index in range(60)]
    encoder = make_encoder(model, "auto")
    assert encoder.device.is_gpu
    assert encoder.precision == "float16"
    encoder.device.max_batch_samples = 20 * SAMPLE_RATE
    gpu_outputs = encode_on_workers(encoder, waveforms, frame_layers=[1])
    cpu_outputs = make_encoder(model).encode_waveforms(waveforms, frame_layers=[1])
    assert compute_min_cosine(gpu_outputs, cpu_outputs) >= 0.999
    for actual, expected in zip(gpu_outputs, cpu_outputs, strict=True):
        assert compute_relative_error(actual.frames[1], np.float32(expected.frames[1])) < 0.02


@requires_gpu
def test_gpu_float16_is_accurate_on_real_speech(real_model, real_data_directory):
    waveforms = load_speech_waveforms(real_data_directory, 8)
    actual = make_encoder(real_model, "cuda").encode_waveforms(waveforms)
    expected = make_encoder(real_model).encode_waveforms(waveforms)
    assert compute_min_cosine(actual, expected) >= 0.999
