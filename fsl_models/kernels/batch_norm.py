"""The autograd function that launches the kernels of `batch_norm_kernels`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fsl_models.kernels import batch_norm_kernels as kernels
from fsl_models.kernels.batch_norm_kernels import Operands

_MAX_PROGRAMS = 1024
_MAX_TILE_COLUMNS = 64
# A tile's elements and warps, by whether there is a convolution and by the pooling window's side.
_TILES = {(False, 1): (2048, 4), (False, 2): (1024, 4), (True, 1): (4096, 4), (True, 2): (4096, 4)}


def run_fused_block(
    inputs: Tensor,
    negative_slope: float,
    use_pooling: bool,
    *,
    conv: nn.Conv2d | None = None,
    norm: nn.Module | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Run a function of `fsl_models.normalization`. With `conv`, `inputs` get no gradient."""
    conv_weight = None if conv is None else conv.weight
    norm_parameters = (None, None) if norm is None else (norm.weight, norm.bias)
    pool_size = 2 if use_pooling else 1
    outputs: Tensor = _FusedBlock.apply(
        inputs, conv_weight, *norm_parameters, residual, norm, negative_slope, pool_size
    )
    return outputs


class _Launcher:
    """Launches the tiled kernels for batch norm's input shape [n, h, w, c]."""

    def __init__(self, shape: tuple[int, ...], pool_size: int, in_channels: int) -> None:
        count, height, width, channels = shape
        window_count = count * math.ceil(height / pool_size) * math.ceil(width / pool_size)
        columns = math.gcd(channels, _MAX_TILE_COLUMNS)
        tile_elements, self._warp_count = _TILES[bool(in_channels), pool_size]
        rows = tile_elements // columns
        column_blocks = channels // columns
        self.pixel_count = count * height * width
        self.program_count = min(
            math.ceil(window_count / rows), _MAX_PROGRAMS // column_blocks or 1
        )
        self._grid = self.program_count, column_blocks
        self._sizes = window_count, height, width, channels, pool_size, in_channels, rows, columns

    def launch_kernel(self, kernel: Any, *arguments: object) -> None:
        kernel[self._grid](*arguments, *self._sizes, num_warps=self._warp_count)


def _to_channels_last(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 2, 3, 1).contiguous()


def _to_channels_first(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.permute(0, 3, 1, 2)


def _pad_images(images: Tensor) -> Tensor:
    """Map [n, c, h, w] to [n, h + 2, w + 2, c], in the dtype that autocast gives a convolution."""
    count, channels, height, width = images.shape
    device_type, dtype = images.device.type, images.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    padded = images.new_zeros(count, height + 2, width + 2, channels, dtype=dtype)
    padded[:, 1:-1, 1:-1] = images.permute(0, 2, 3, 1)
    return padded


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        conv_weight: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        residual: Tensor | None,
        norm: nn.BatchNorm2d | None,
        negative_slope: float,
        pool_size: int,
    ) -> Tensor:
        count, in_channels, height, width = inputs.shape
        channels = in_channels if conv_weight is None else len(conv_weight)
        launcher = _Launcher(
            (count, height, width, channels), pool_size, 0 if conv_weight is None else in_channels
        )
        operands = Operands(
            _to_channels_last(inputs) if conv_weight is None else _pad_images(inputs),
            None if conv_weight is None else _to_channels_last(conv_weight),
            None if norm is None else inputs.new_empty(2, channels, dtype=torch.float32),
            norm_weight,
            norm_bias,
            None if residual is None else _to_channels_last(residual),
        )
        if norm is not None:
            partial_sums = inputs.new_empty(
                2, channels, launcher.program_count, dtype=torch.float32
            )
            launcher.launch_kernel(kernels.sum_moments, operands, partial_sums)
            kernels.update_statistics[channels,](
                *(partial_sums, operands.statistics),
                *(norm.running_mean, norm.running_var, norm.num_batches_tracked),
                *(launcher.pixel_count, launcher.program_count, norm.momentum, norm.eps),
                _MAX_PROGRAMS,
            )
        # Not a permuted view, which autograd would forbid the caller to modify.
        outputs = torch.empty(
            (count, channels, height // pool_size, width // pool_size),
            dtype=operands.inputs.dtype,
            device=inputs.device,
            memory_format=torch.channels_last,
        )
        ctx.launcher, ctx.negative_slope = launcher, float(negative_slope)
        launcher.launch_kernel(kernels.compute_outputs, operands, outputs, ctx.negative_slope)
        ctx.save_for_backward(*operands)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands, launcher = Operands(*ctx.saved_tensors), ctx.launcher
        output_gradient = _to_channels_last(output_gradient)
        norm_gradients = None
        if operands.statistics is not None:
            partial_sums = operands.statistics.new_empty(
                *operands.statistics.shape, launcher.program_count
            )
            launcher.launch_kernel(
                kernels.sum_norm_gradients,
                *(operands, output_gradient, partial_sums, ctx.negative_slope),
            )
            norm_gradients = partial_sums.sum(2)
        if (weight := operands.conv_weight) is None:
            gradient = torch.empty_like(operands.inputs)
        else:
            gradient = weight.new_empty(launcher.program_count, *weight.shape)
        launcher.launch_kernel(
            kernels.compute_input_gradients,
            *(operands, output_gradient, norm_gradients, gradient),
            *(1 / launcher.pixel_count, ctx.negative_slope),
        )
        return (
            _to_channels_first(gradient if weight is None else None),
            _to_channels_first(None if weight is None else gradient.sum(0)),
            *((None, None) if norm_gradients is None else norm_gradients),
            _to_channels_first(None if operands.residual is None else gradient),
            *(None, None, None),
        )
