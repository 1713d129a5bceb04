"""Compile every fused kernel for the CUDA architecture in argv[1], and print the kernels' names."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fsl_models.backbones.resnet import build_resnet12_wide
from fsl_models.kernels import enable_fused_kernels
from pipeline.data.augmentation_kernel import augment_rows


def create_compiling_launcher(kernel, grid):
    return lambda *args, **kwargs: print(kernel.run(*args, grid=grid, warmup=True, **kwargs).name)


if __name__ == "__main__":
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = create_compiling_launcher
    colors = torch.zeros(2, 3, 3), torch.zeros(2, 1, 1)
    pixels = torch.zeros(4, 16, 16, 3, dtype=torch.uint8)
    images = augment_rows(pixels, torch.arange(2), 16, torch.zeros(2, 2, 3), *colors)
    backbone = build_resnet12_wide(channels=3, width=32)
    with enable_fused_kernels(), torch.autocast("cpu", torch.bfloat16):
        outputs = backbone.blocks[0](images)
    outputs.sum().backward()
