"""A script that compiles the fused kernels for the compute capability in argv, without a GPU.

The real launchers run against a stub driver, so the kernels get the signatures, constants and
specializations that they get in production. It prints each distinct kernel as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch


def launch_kernels(kernels, row_count):
    """Call each launcher with the widths of wav2vec2, and the convolution with odd widths too."""

    def make_half(*shape):
        return torch.empty(shape, dtype=torch.float16)

    x = make_half(row_count + 2, 512)
    vector = make_half(512)
    kernels.convolve_rows(x, make_half(512, 3, 512), None, stride=2, gelu=True)
    kernels.convolve_rows(make_half(row_count, 240), make_half(200, 1, 240), make_half(200))
    kernels.apply_layer_norm(x, vector, vector, 1e-5, residual=x, store_sum=True)
    kernels.apply_layer_norm(x, vector, vector, 1e-5, gelu=True)
    kernels.pool_statistics(x, torch.zeros(row_count + 1, dtype=torch.int32))
    windows = torch.empty(row_count, 64, 11)
    filters = torch.empty(2, 11, 512)
    clip_ids = torch.zeros(2 * row_count, dtype=torch.int64)[row_count:]  # a tile's slice
    for norm_parameters in (None, (vector, vector, 1e-5)):
        kernels.apply_clip_filters(windows, filters, clip_ids, norm_parameters, torch.float16)


def main():
    import triton
    from triton.backends.compiler import GPUTarget

    from embedstore.encoders.nn import triton_kernels

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled_kernels = {}

    def make_compiler(function, grid):
        def compile_kernel(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            compiled_kernels[kernel.hash] = {
                "name": kernel.name,
                "ptx": kernel.asm["ptx"],
                "shared_bytes": kernel.metadata.shared,
            }

        return compile_kernel

    triton.JITFunction.__getitem__ = make_compiler
    for row_count in (1, 16, 35):  # Triton would specialize on 1 and on multiples of 16
        launch_kernels(triton_kernels, row_count)
    print(json.dumps(list(compiled_kernels.values())))


if __name__ == "__main__":
    main()
