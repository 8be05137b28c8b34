"""The fused kernels without a GPU: run by Triton's interpreter, and compiled for real GPUs."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embedstore.encoders import parity_check
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.nn import kernel_backends
from embedstore.encoders.nn.packing import PackedLayout
from helpers import compile_kernels
from helpers.audio import make_noise
from helpers.encoders import make_encoder
from helpers.fake_cuda import patch_torch_cuda
from helpers.models import compute_relative_error, save_tiny_model

pytest.importorskip("triton")

from embedstore.encoders.nn import triton_kernels

ODD_WIDTHS = [1, 37, 130]
MAX_SHARED_BYTES = 99 * 1024  # for one block on an A10, an L4 or a consumer GPU
WAVEFORMS = [make_noise(seconds, seed) for seed, seconds in enumerate([0.03, 0.11, 0.07])]


def make_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("width", ODD_WIDTHS)
def test_pooling_matches_each_sequence_pooled_alone(width):
    lengths = [1, 70, 32, 33, 2]
    x = make_tensor(sum(lengths), width) - 1000  # a large mean, and a negative maximum
    actual = PackedLayout(np.array(lengths), x.device).pool_statistics(x, "fused")
    expected = [
        torch.stack([rows.mean(0), rows.std(0, correction=0), rows.amax(0)])
        for rows in x.double().split(lengths)
    ]
    torch.testing.assert_close(actual, torch.stack(expected).float(), rtol=1e-6, atol=1e-4)


def test_pooling_propagates_nan_within_one_sequence():
    x = make_tensor(5, 3)
    x[3, 1] = torch.nan
    pooled = PackedLayout(np.array([3, 2]), x.device).pool_statistics(x, "fused")
    assert pooled[:, 0].isnan().tolist() == [[False] * 3, [False, True, False]]


@pytest.mark.parametrize(
    ("in_width", "out_width", "tap_count", "stride"),
    [(37, 130, 3, 2), (64, 128, 2, 2), (5, 1, 1, 1)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_convolution_matches_conv1d_with_the_exact_gelu(
    in_width, out_width, tap_count, stride, has_bias
):
    x = make_tensor(263, in_width)
    weight = make_tensor(out_width, tap_count, in_width, seed=1) / in_width**0.5
    bias = make_tensor(out_width, seed=2) if has_bias else None
    actual = triton_kernels.convolve_rows(x, weight, bias, stride=stride, gelu=True)
    expected = F.gelu(F.conv1d(x.T, weight.mT, bias, stride)).T
    torch.testing.assert_close(actual, expected)  # the tanh approximation differs by 5e-4


@pytest.mark.parametrize("width", ODD_WIDTHS)
def test_layer_norm_adds_the_residual_and_stores_the_sum(width):
    x, residual = make_tensor(2, 3, width)
    weight, bias = make_tensor(2, width, seed=1)
    expected_sum = x + residual
    actual = triton_kernels.apply_layer_norm(
        x, weight, bias, 1e-3, residual=residual, store_sum=True
    )
    torch.testing.assert_close(actual, F.layer_norm(expected_sum, (width,), weight, bias, 1e-3))
    assert torch.equal(x, expected_sum)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("slot_rows", "tap_count", "width"), [(64, 11, 128), (70, 17, 131)])
def test_clip_filters_match_a_batched_matmul(slot_rows, tap_count, width, has_norm):
    windows = make_tensor(3, slot_rows, tap_count)
    filters = make_tensor(2, tap_count, width, seed=1)
    weight, bias = make_tensor(2, width, seed=2)
    clip_ids = torch.tensor([0, 1, 1])
    norm_parameters = (weight, bias, 1e-3) if has_norm else None
    actual = triton_kernels.apply_clip_filters(
        windows, filters, clip_ids, norm_parameters, torch.float32
    )
    expected = (windows @ filters[clip_ids]).flatten(0, 1)
    if has_norm:
        expected = F.layer_norm(expected, (width,), weight, bias, 1e-3)
    torch.testing.assert_close(actual, F.gelu(expected))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["base", "xlsr", "wavlm", "whisper"])
def test_fused_network_matches_float32_and_ignores_the_batch(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    encoder = make_encoder(model, precision="float16")
    encoder.set_backend("fused")
    outputs = encoder.encode_waveforms(WAVEFORMS)
    (unbatched_output,) = encoder.encode_waveforms(WAVEFORMS[1:2])
    reference_outputs = make_encoder(model).encode_waveforms(WAVEFORMS)
    for output, expected in zip(outputs, reference_outputs, strict=True):
        assert compute_relative_error(output.pooled, expected.pooled) < 0.01
    assert compute_relative_error(unbatched_output.pooled, outputs[1].pooled) < 1e-3


@pytest.mark.parametrize(
    ("gpu_name", "precision", "is_expected"),
    [
        ("H100", "float16", True),
        ("A100", "float16", True),
        ("T4", "float16", False),
        ("H100", "float32", False),
    ],
)
def test_fused_backend_needs_float16_and_a_recent_gpu(gpu_name, precision, is_expected):
    with patch_torch_cuda(gpu_name):
        backends = kernel_backends.list_kernel_backends(torch.device("cuda:0"), precision)
    assert (backends[0] == "fused") == is_expected


@pytest.fixture
def select_backend(tiny_model, tmp_path, monkeypatch):
    """Return a function that selects a backend as a new process would, with a shared disk cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(parity_check, "list_kernel_backends", lambda *_: ["fused", "flash"])
    # The interpreter is too slow for the usual signals.
    monkeypatch.setattr(parity_check, "make_parity_signals", lambda: [make_noise(0.05)] * 2)
    monkeypatch.setattr(parity_check, "make_test_signal", lambda: make_noise(0.05))

    def select_in_new_process():
        monkeypatch.setattr(parity_check, "_parity_results", {})
        encoder = make_encoder(tiny_model, precision="float16")
        checkpoint = find_checkpoint(str(tiny_model))
        assert parity_check.select_kernel_backend(encoder, checkpoint, "digest") is None
        return encoder.backend

    return select_in_new_process


@pytest.mark.slow
def test_plain_kernels_replace_cached_fused_ones_that_no_longer_compile(
    select_backend, monkeypatch, caplog
):
    def raise_compiler_error(*_):
        raise subprocess.CalledProcessError(1, "gcc")

    assert select_backend() == "fused"
    monkeypatch.setattr(triton_kernels, "apply_clip_filters", raise_compiler_error)
    assert select_backend() == "flash"
    assert "The fused kernels are not used" in caplog.text


@pytest.mark.slow
def test_plain_kernels_replace_fused_ones_that_fail_the_parity_check(select_backend, monkeypatch):
    pool_statistics = triton_kernels.pool_statistics
    monkeypatch.setattr(
        triton_kernels, "pool_statistics", lambda *arguments: pool_statistics(*arguments).flip(2)
    )
    assert select_backend() == "flash"


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
def test_kernels_compile_once_for_all_batches_and_use_tensor_cores(
    tmp_path, capability, instruction
):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, compile_kernels.__file__, str(capability)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert Counter(kernel["name"] for kernel in kernels) == {
        "matmul_kernel": 2,
        "layer_norm_kernel": 2,
        "pooling_kernel": 1,
        "clip_filter_kernel": 2,
    }
    assert all(
        instruction in kernel["ptx"] for kernel in kernels if kernel["name"] == "matmul_kernel"
    )
    assert max(kernel["shared_bytes"] for kernel in kernels) <= MAX_SHARED_BYTES
