"""embedstore's encoder and its baselines (transformers, ONNX Runtime, OpenVINO) in one interface.

Each `make_*_runner` returns a function from a list of 16 kHz waveforms to pooled statistics of
shape (clips, layers, 3, dim): the mean, standard deviation and maximum over frames.
"""

import sys

import numpy as np
import torch
from padded_peer import PooledModel, normalize_waveform, pad_waveforms
from timing import SAMPLE_RATE
from transformers import Wav2Vec2Config, Wav2Vec2Model, WavLMConfig, WavLMModel

from embedstore.encoders import loading
from embedstore.encoders.inference import BatchEncoder
from embedstore.encoders.nn.kernel_backends import list_kernel_backends
from embedstore.encoders.nn.weights import CheckpointWeights
from embedstore.encoders.registry import parse_architecture
from embedstore.encoders.runtime.device import ComputeDevice

XLSR_CONFIG = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "conv_bias": True,
}


def make_random_model(name):
    """Return a transformers model with random weights. `name` is "base", "xlsr-53" or "wavlm"."""
    torch.manual_seed(0)
    if name == "wavlm":
        return WavLMModel(WavLMConfig()).eval()
    settings = XLSR_CONFIG if name == "xlsr-53" else {}
    return Wav2Vec2Model(Wav2Vec2Config(**settings)).eval()


def save_random_model(directory, **settings):
    """Save a wav2vec2 checkpoint with random weights in `directory`, and return `directory`."""
    torch.manual_seed(0)
    Wav2Vec2Model(Wav2Vec2Config(**settings)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"do_normalize": true}')
    return directory


class StackedHiddenStates(torch.nn.Module):
    """A transformers model that returns all hidden states as (batch, layers, frames, dim)."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, attention_mask=None):
        output = self.model(inputs, attention_mask=attention_mask, output_hidden_states=True)
        return torch.stack([*output.hidden_states[:-1], output.last_hidden_state], dim=1)


def pool_statistics(hidden_states):
    """Reduce (layers, frames, dim) to float32 (layers, 3, dim)."""
    hidden_states = torch.as_tensor(hidden_states).float()
    mean = hidden_states.mean(1, keepdim=True)
    std = (hidden_states - mean).square().mean(1).sqrt()
    return torch.stack([mean[:, 0], std, hidden_states.amax(1)], dim=1)


def sum_audio_seconds(waveforms):
    return sum(map(len, waveforms)) / SAMPLE_RATE


def convert_model(model, architecture=None):
    """Return embedstore's network with a CPU copy of the transformers `model`'s weights."""
    architecture = architecture or parse_architecture(model.config.to_dict())
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    return loading.build_network(architecture, CheckpointWeights(tensors))


def make_batch_encoder(model, device, precision=None, architecture=None):
    """Return a BatchEncoder with the weights of `model`, on the ComputeDevice `device`."""
    precision = precision or device.default_precision
    network = convert_model(model, architecture)
    network = network.freeze_for_inference(device.torch_device, precision)
    return BatchEncoder(network, device, precision)


def make_embedstore_runner(model, device_name="cpu", precision=None, backend=None):
    """Run embedstore with the kernel `backend`, by default the fastest that the device has."""
    device = ComputeDevice(device_name)
    encoder = make_batch_encoder(model, device, precision)
    encoder.set_backend(backend or list_kernel_backends(device.torch_device, encoder.precision)[0])

    def encode_waveforms(waveforms):
        batches = device.map_batches(encoder.encode_waveforms, device.iter_batches(waveforms, len))
        return np.stack([output.pooled for batch in batches for output in batch])

    return encode_waveforms


def make_unbatched_runner(model):
    """Run transformers on one clip at a time."""
    network = StackedHiddenStates(model)

    @torch.inference_mode()
    def encode_waveforms(waveforms):
        pooled = []
        for waveform in waveforms:
            inputs = torch.from_numpy(normalize_waveform(waveform))[None]
            pooled.append(pool_statistics(network(inputs.to(model.device, model.dtype))[0]))
        return torch.stack(pooled).cpu().numpy()

    return encode_waveforms


def make_padded_runner(model, batch_size=8):
    """Run transformers on padded batches of clips, sorted by length. See `PooledModel`."""
    network = PooledModel(model)

    @torch.inference_mode()
    def encode_waveforms(waveforms):
        order = np.argsort([len(waveform) for waveform in waveforms])
        pooled = []
        for start in range(0, len(order), batch_size):
            batch = [waveforms[index] for index in order[start : start + batch_size]]
            inputs, lengths = pad_waveforms(batch)
            pooled.append(network(inputs.to(model.device, model.dtype), lengths.to(model.device)))
        return torch.cat(pooled).cpu().numpy()[np.argsort(order)]

    return encode_waveforms


def export_onnx(module, example_input, path):
    """Export `module` to `path`, with a dynamic last input axis, and return `path`."""
    torch.onnx.export(
        module.eval(),
        (example_input,),
        path,
        input_names=["inputs"],
        dynamic_axes={"inputs": {example_input.ndim - 1: "length"}},
        dynamo=False,
    )
    return path


def export_wav2vec2_onnx(model, directory):
    """Export all hidden states of `model` to a file in `directory`, and return its path."""
    example_input = torch.zeros(1, SAMPLE_RATE)
    return export_onnx(StackedHiddenStates(model), example_input, f"{directory}/model.onnx")


def quantize_onnx(path):
    """Write a dynamic int8 copy of the model at `path`, and return the copy's path."""
    from onnxruntime.quantization import quantize_dynamic

    quantized_path = f"{path}.int8"
    # Quantizing the convolutions too makes the model slower.
    quantize_dynamic(path, quantized_path, op_types_to_quantize=["MatMul"])
    return quantized_path


def _prepare_waveform(waveform):
    return normalize_waveform(waveform)[None]


def _pool_outputs(outputs):
    """Pool a runtime's finished `outputs`. Pooling earlier would contend with its threads."""
    return np.stack([pool_statistics(output[0]).numpy() for output in outputs])


def make_onnx_runner(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def encode_waveforms(waveforms):
        outputs = [
            session.run(None, {"inputs": _prepare_waveform(waveform)})[0] for waveform in waveforms
        ]
        return _pool_outputs(outputs)

    return encode_waveforms


def make_openvino_runner(path, precision="f32", prepare_input=_prepare_waveform):
    """Run OpenVINO in its fastest configuration: throughput mode, with one clip for each core."""
    sys.modules["openvino_telemetry"] = None  # otherwise the import sends usage statistics
    import openvino

    settings = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": torch.get_num_threads(),
    }
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(path, "CPU", settings))

    def encode_waveforms(waveforms):
        outputs = [None] * len(waveforms)

        def store_output(request, index):
            outputs[index] = request.get_output_tensor(0).data.copy()

        queue.set_callback(store_output)
        for index, waveform in enumerate(waveforms):
            queue.start_async(prepare_input(waveform), index)
        queue.wait_all()
        return _pool_outputs(outputs)

    return encode_waveforms


def compute_max_relative_error(actual, expected):
    """Return the largest relative L2 error of any clip's layer."""
    shape = (*expected.shape[:2], -1)
    error_norms = np.linalg.norm((actual - expected).reshape(shape), axis=-1)
    return float((error_norms / np.linalg.norm(expected.reshape(shape), axis=-1)).max())


def compute_min_cosine(actual, expected):
    """Return the smallest cosine similarity along the last axis."""
    similarities = torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected), dim=-1)
    return float(similarities.min())
