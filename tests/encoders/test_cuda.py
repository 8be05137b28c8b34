"""The CUDA path without a GPU: the kernels that it launches, and its handling of faulty GPUs."""

import logging
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embedstore
from embedstore import ModelError, UsageError
from embedstore.embedding.encoding import AudioChunk, EncodeRequest
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders import parity_check
from embedstore.encoders.checkpoint import Checkpoint, find_checkpoint
from embedstore.encoders.inference import BatchEncoder
from embedstore.encoders.loading import load_extractor, load_network
from embedstore.encoders.nn import transformer
from embedstore.encoders.registry import PRETRAINED_MODELS
from embedstore.encoders.runtime import gpu_discovery
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.training import EncoderTrainer, TrainableScope
from embedstore.heads.models import batched_training
from helpers.audio import SAMPLE_RATE, make_noise, write_audio
from helpers.cli import run_cli
from helpers.encoders import compute_min_cosine, load_speech_waveforms, make_encoder, make_trainer
from helpers.fake_cuda import patch_torch_cuda, simulate_gpu
from helpers.models import compute_reference_states, compute_relative_error, save_tiny_model

NATIVE_FAMILIES = ["base", "xlsr", "hubert", "wavlm", "whisper"]
WAVEFORMS = [make_noise(0.5 + index / 7, index) for index in range(40)]
BUCKET_COUNT = 3  # the length buckets of WAVEFORMS


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("cuda")
    checkpoints_by_family = {
        family: find_checkpoint(str(save_tiny_model(root / family, family)))
        for family in [*NATIVE_FAMILIES, "data2vec"]
    }
    return checkpoints_by_family | {"padded": find_checkpoint(f"{root}/whisper:padded")}


def get_expected_attention_kernels(family, gpu_name, block_count):
    if gpu_name != "T4" and family != "wavlm":
        return {("_flash_attention_forward", torch.float16): block_count}
    return {("_scaled_dot_product_efficient_attention", torch.float16): BUCKET_COUNT * block_count}


@pytest.mark.parametrize("gpu_name", ["H100", "A100", "T4"])
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_cuda_encoding_launches_few_kernels_and_synchronizes_once(checkpoints, family, gpu_name):
    network = load_network(checkpoints[family])
    with simulate_gpu(gpu_name) as record_calls:
        device = ComputeDevice("auto")
        network.freeze_for_inference(device.torch_device, device.default_precision)
        encoder = BatchEncoder(network, device, device.default_precision)
        with record_calls() as calls:
            outputs = encoder.encode_waveforms(WAVEFORMS, frame_layers=[1])
        hidden_states = list(network(WAVEFORMS)[0])
    assert [state.device for state in hidden_states] == [torch.device("cuda:0")] * 3
    assert [state.dtype for state in hidden_states] == [torch.float16] * 3
    assert calls.find_kernels("attention") == get_expected_attention_kernels(family, gpu_name, 2)
    assert calls.kernels.total() < (300 if family == "wavlm" else 180)
    assert calls.sync_count == 1
    assert [output.pooled.shape for output in outputs] == [(3, 3, 32)] * 40
    assert [output.pooled.dtype for output in outputs] == [np.float32] * 40


@pytest.mark.parametrize("family", [*NATIVE_FAMILIES, "padded"])
def test_cuda_float32_kernel_count_is_independent_of_clip_count(checkpoints, family):
    network = load_network(checkpoints[family])
    # Padded Whisper encodes 30 s per clip, so its second batch is small too.
    batches = [WAVEFORMS[::13], WAVEFORMS[:4] if family == "padded" else WAVEFORMS]
    kernel_counts = []
    with simulate_gpu("H100") as record_calls:
        network.freeze_for_inference(torch.device("cuda:0"), "float32")
        encoder = BatchEncoder(network, ComputeDevice("cuda"), "float32")
        for batch in batches:
            with record_calls() as calls:
                encoder.encode_waveforms(batch)
            kernel_counts.append(calls.kernels.total())
    assert torch.float16 not in {dtype for _, dtype in calls.kernels}
    assert kernel_counts[0] == kernel_counts[1]


@pytest.mark.parametrize("gpu_name", ["H100", "A100", "T4"])
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_cuda_training_uses_float16_except_for_the_last_attention(checkpoints, family, gpu_name):
    network = load_network(checkpoints[family])
    with simulate_gpu(gpu_name) as record_calls:
        trainer = EncoderTrainer(network, TrainableScope("audio"), ComputeDevice("cuda"), 1e-5, [])
        with record_calls() as calls:
            hidden_states, _ = trainer.compute_hidden_states(WAVEFORMS, 2)
    assert {state.device.type for state in hidden_states.values()} == {"cuda"}
    assert all(state.requires_grad for state in hidden_states.values())
    assert calls.find_kernels("attention") == get_expected_attention_kernels(family, gpu_name, 1)
    assert {dtype for _, dtype in calls.find_kernels("softmax")} == {torch.float32}
    assert calls.kernels.total() < 450
    assert calls.sync_count == 0


def test_cuda_runs_generic_models_through_transformers(checkpoints):
    extractor = load_extractor(checkpoints["data2vec"], torch.device("cpu"), "float32")
    with simulate_gpu("T4") as record_calls:
        extractor._device = torch.device("cuda:0")
        extractor._model.to(extractor._device)
        with record_calls() as calls:
            encoder = BatchEncoder(extractor, ComputeDevice("cuda"), "float32")
            outputs = encoder.encode_waveforms(WAVEFORMS[:2])
    assert [output.frame_count for output in outputs] == [24, 31]
    assert calls.find_kernels("conv")


def test_cuda_workers_reuse_their_streams():
    created_streams = []
    with simulate_gpu("H100"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", created_streams.append)
        for _ in range(5):
            list(ComputeDevice("cuda").map_batches(abs, range(9)))
    assert 1 <= len(created_streams) <= 2


def test_cuda_batch_size_is_limited_by_frame_memory():
    checkpoint = Checkpoint("xlsr", "", None, PRETRAINED_MODELS["xlsr-53"].architecture)
    model = EmbeddingModel(checkpoint, 480_000, None)
    frame_arrays = [f"frames/{layer}" for layer in range(25)]
    request = EncodeRequest.from_arrays(model, ["pooled", *frame_arrays])
    chunk = AudioChunk("", 0, 1, 80_000, make_noise(5), (request,))
    with simulate_gpu("H100"):
        device = ComputeDevice("cuda")
    batch = next(device.iter_batches([chunk] * 200, lambda item: item.compute_batch_cost(device)))
    bytes_per_chunk = 250 * 25 * 1024 * 2  # frames, layers, dim, bytes per float16
    assert 100e6 < len(batch) * bytes_per_chunk < 135e6


def warn_about_old_driver():
    warnings.warn("CUDA initialization: The driver is too old (found 11040). See", stacklevel=1)
    return False


def raise_devices_busy(_):
    raise RuntimeError("CUDA error: all devices are busy\nFor debugging, set this")


@pytest.mark.parametrize(
    ("gpu_name", "overrides", "message"),
    [
        ("V100", {}, "no code for the V100.*Install a build"),
        ("H100", {"is_available": warn_about_old_driver}, "too old.*update the driver"),
        ("H100", {"get_device_capability": raise_devices_busy}, "are busy.*nvidia-smi"),
    ],
)
def test_cuda_failure_falls_back_with_auto_and_raises_otherwise(
    gpu_name, overrides, message, caplog
):
    with patch_torch_cuda(gpu_name, **overrides), caplog.at_level(logging.WARNING, "embedstore"):
        assert not ComputeDevice("auto").is_gpu
        with pytest.raises(UsageError, match=message):
            ComputeDevice("cuda")
    assert "Using the CPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "expected"), [((8, 6), True), ((7, 0), False), ((6, 1), False), ((13, 0), True)]
)
def test_cuda_code_is_forward_compatible(capability, expected):
    compiled_archs = ("sm_75", "sm_80", "compute_120")
    matches = [gpu_discovery._is_arch_compatible(arch, capability) for arch in compiled_archs]
    assert any(matches) == expected


@pytest.fixture
def gpu_faults(monkeypatch, tmp_path):
    """Make the CPU report itself as a GPU, and return the set of faults to inject in attention.

    "flash" corrupts flash attention, "signature" makes it raise, and a dtype corrupts all attention
    in that dtype. Only batches of several clips are corrupted.
    """
    faults = set()
    original_attention = transformer.compute_attention
    original_init = ComputeDevice.__init__

    def init_as_gpu(self, name="auto"):
        original_init(self, "cpu")
        if name != "cpu":
            self.is_gpu = True
            self.default_precision = "float16"

    def compute_faulty_attention(qkv, layout, bias, allow_flash):
        output = original_attention(qkv.float(), layout, bias).to(qkv.dtype)
        is_flash = allow_flash and qkv.dtype == torch.float16
        if is_flash and "signature" in faults:
            raise TypeError("unknown argument")
        is_corrupted = (is_flash and "flash" in faults) or qkv.dtype in faults
        return output.flip(1) if is_corrupted and len(layout.lengths) > 1 else output

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(ComputeDevice, "__init__", init_as_gpu)
    monkeypatch.setattr(transformer, "compute_attention", compute_faulty_attention)
    monkeypatch.setattr(parity_check, "_parity_results", {})
    stream = SimpleNamespace(synchronize=lambda: None)
    with patch_torch_cuda("H100", current_stream=lambda _: stream, Stream=lambda _: stream):
        yield faults
    embedstore.unload()


@pytest.mark.parametrize(
    ("fault", "expected_precision"),
    [(None, "float16"), ("flash", "float16"), ("signature", "float16"), (torch.float16, "float32")],
)
def test_cuda_selects_the_fastest_path_that_passes_the_parity_check(
    gpu_faults, fault, expected_precision, extract, corpus, clip_waveforms, store, tiny_model
):
    gpu_faults.add(fault)
    extract(corpus, device="cuda")
    reader = embedstore.open(store)
    (spec,) = reader.specs
    expected = np.array(
        [compute_reference_states(tiny_model, waveform)[2].mean(0) for waveform in clip_waveforms]
    )
    embeddings = embedstore.embed(clip_waveforms, model=tiny_model, layers=2)
    assert spec.precision == expected_precision
    assert compute_relative_error(reader.features().pooled(2), expected) < 0.01
    assert compute_relative_error(embeddings[:, 0], expected) < 0.01


def test_cuda_parity_failure_leaves_an_existing_feature_set_unchanged(
    gpu_faults, extract, corpus, clip_waveforms, store, monkeypatch, tiny_model
):
    extract(corpus, device="cuda")
    gpu_faults.add(torch.float16)
    write_audio(corpus / "c.wav", make_noise(1, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "other GPU")
    message = "in float16 fails the parity check on the other GPU: its cosine"
    with pytest.raises(ModelError, match=message):
        extract(corpus, device="cuda")
    assert len(embedstore.open(store).segments) == 3

    result = run_cli("doctor", "--model", tiny_model)
    assert result.exit_code == 1
    assert "Problem: In float16, its cosine" in result.stdout


def test_cuda_parity_result_is_cached_on_disk(gpu_faults, clip_waveforms, tiny_model, monkeypatch):
    gpu_faults.add("flash")
    expected = embedstore.embed(clip_waveforms, model=tiny_model)
    embedstore.unload()
    monkeypatch.setattr(parity_check, "_parity_results", {})
    monkeypatch.setattr(parity_check, "compute_reference_embeddings", None)
    actual = embedstore.embed(clip_waveforms, model=tiny_model)
    assert compute_relative_error(actual, expected) < 1e-6


def test_cuda_out_of_memory_in_heads_or_loading_names_an_option(
    extract_finetuning_corpus, store, tiny_model, monkeypatch
):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    extract_finetuning_corpus()
    embedstore.unload()
    monkeypatch.setattr(batched_training, "init_head", raise_out_of_memory)
    monkeypatch.setattr(transformer.EncoderNetwork, "freeze_for_inference", raise_out_of_memory)
    with pytest.raises(ModelError, match=r"for the torch heads.*`layers`"):
        embedstore.sweep(store, target="kind", heads="linear", layers=1)
    with pytest.raises(ModelError, match=r"to load tiny.*`device='cpu'`"):
        embedstore.embed(make_noise(1), model=tiny_model)


@pytest.mark.parametrize("matmul_precision", ["high", "medium"])
def test_cuda_tf32_is_disabled_during_encoding_and_then_restored(tiny_model, matmul_precision):
    encoder = make_encoder(tiny_model)
    precisions_during_encoding = []

    def record_precisions(*_):
        precisions_during_encoding.append(torch.backends.cuda.matmul.fp32_precision)
        precisions_during_encoding.append(torch.backends.mkldnn.matmul.fp32_precision)

    encoder.network.feature_encoder.register_forward_hook(record_precisions)
    torch.set_float32_matmul_precision(matmul_precision)
    try:
        encoder.encode_waveforms([make_noise(1)])
        assert torch.get_float32_matmul_precision() == matmul_precision
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert precisions_during_encoding == ["ieee", "ieee"]


@pytest.mark.parametrize(("precision", "min_cosine"), [("float16", 0.999), ("bfloat16", 0.995)])
@pytest.mark.parametrize("model", ["facebook/wav2vec2-base-960h", "whisper-tiny"])
def test_cuda_half_precision_is_accurate_on_narrowband_and_very_quiet_speech(
    real_data_directory, model, precision, min_cosine
):
    if precision == "bfloat16" and not ComputeDevice("cpu").supports_precision(precision):
        pytest.skip("needs a CPU with bfloat16")
    speech = load_speech_waveforms(real_data_directory, 1)[0][4000:16_000]
    frequencies = np.fft.rfftfreq(len(speech), 1 / SAMPLE_RATE)
    telephone_band = (frequencies > 300) & (frequencies < 3400)
    narrowband_speech = np.fft.irfft(np.fft.rfft(speech) * telephone_band).astype(np.float32)
    quiet_speech = np.round(speech * 100) / 32768  # about -65 dB, quantized to 16 bits
    waveforms = [speech, narrowband_speech, quiet_speech]
    actual = make_encoder(model, precision=precision).encode_waveforms(waveforms)
    expected = make_encoder(model).encode_waveforms(waveforms)
    assert compute_min_cosine(actual, expected) >= min_cosine


@pytest.mark.slow
def test_cuda_mixed_precision_preserves_the_last_blocks_gradients(real_model, real_data_directory):
    """That block's attention scores reach 18,000. bfloat16 is coarser than a GPU's float16."""
    trainer = make_trainer(real_model, "frames/8")
    waveforms = load_speech_waveforms(real_data_directory, 1)
    (output,) = make_encoder(real_model).encode_waveforms(waveforms, frame_layers=[8])

    def compute_embedding_and_qkv_gradients(autocast_dtype):
        trainer.autocast_dtype = autocast_dtype
        trainer.network.zero_grad()
        hidden_states, layout = trainer.compute_hidden_states([output.frames[8]], 12)
        embedding = layout.pool_statistics(hidden_states[12])[0, 0]
        (embedding * torch.arange(768.0).sin()).sum().backward()
        return [embedding, *trainer.network.blocks[-1].qkv_proj.weight.grad.flatten().chunk(3)]

    float32_tensors = compute_embedding_and_qkv_gradients(None)
    bfloat16_tensors = compute_embedding_and_qkv_gradients(torch.bfloat16)
    for expected, actual in zip(float32_tensors, bfloat16_tensors, strict=True):
        assert torch.cosine_similarity(expected.double(), actual.double(), 0) > 0.99
