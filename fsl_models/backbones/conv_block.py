"""A block of convolution, batch norm, activation and max-pooling with reduced memory traffic.

It equals the usual sequence of layers, by two identities. Max-pooling commutes with a
non-decreasing activation, so it runs first. Batch norm with known statistics is an affine
transform, so it can be folded into the convolution's weight and bias.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.normalization import MAX_IMAGE_CHANNELS, can_fuse_norm, normalize_and_activate

# The number of convolution output elements per chunk of images, chosen to fit a CPU cache.
_CPU_CHUNK_ELEMENTS = 2_000_000


def _max_pool_without_indices(inputs: Tensor) -> Tensor:
    """Apply 2x2 max-pooling without the argmax indices that `max_pool2d` writes for backward."""
    row_maxima = torch.maximum(inputs[:, :, :-1:2], inputs[:, :, 1::2])
    return torch.maximum(row_maxima[..., :-1:2], row_maxima[..., 1::2])


class ConvBlock(nn.Module):
    """A 3x3 convolution, batch norm, a leaky ReLU and optional 2x2 max-pooling."""

    def __init__(
        self, in_channels: int, out_channels: int, *, negative_slope: float, use_pooling: bool
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.negative_slope = negative_slope
        self.use_pooling = use_pooling

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [n, in_channels, h, w] to [n, out_channels, h, w]. Pooling halves h and w."""
        _, channels, height, width = inputs.shape
        if not self.training:
            return self.forward_folded(inputs, *self._get_running_statistics())
        if (
            channels <= MAX_IMAGE_CHANNELS
            and height % 2 == width % 2 == 0
            and not inputs.requires_grad
            and not can_fuse_norm(inputs, self.norm)
        ):
            return self.forward_folded(inputs, *self._compute_batch_statistics(inputs))
        return normalize_and_activate(
            inputs, self.norm, self.negative_slope, conv=self.conv, use_pooling=self.use_pooling
        )

    def forward_folded(self, inputs: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Run the block, normalizing with the given `mean` and `variance` [out_channels]."""
        scale = self.norm.weight * torch.rsqrt(variance + self.norm.eps)
        weight = self.conv.weight * scale[:, None, None, None]
        bias = self.norm.bias - mean * scale
        chunk_size = len(inputs)
        if inputs.is_cpu:
            chunk_size = max(1, _CPU_CHUNK_ELEMENTS // (len(weight) * inputs[0, 0].numel()))
        outputs = [
            self._pool_and_activate(F.conv2d(chunk, weight, bias, padding=1))
            for chunk in inputs.split(chunk_size)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _pool_and_activate(self, inputs: Tensor) -> Tensor:
        if self.use_pooling:
            needs_indices = inputs.requires_grad
            inputs = F.max_pool2d(inputs, 2) if needs_indices else _max_pool_without_indices(inputs)
        return F.leaky_relu(inputs, self.negative_slope, inplace=True)

    def _get_running_statistics(self) -> tuple[Tensor, Tensor]:
        assert self.norm.running_mean is not None and self.norm.running_var is not None
        return self.norm.running_mean, self.norm.running_var

    def _compute_batch_statistics(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the convolution output's mean and variance, and update the running statistics.

        Both [out_channels] follow from the first two moments of the input patches. Each 4x4
        window at stride 2 contains four 3x3 patches, so unfolding the windows copies less than
        half as much data as unfolding the patches.
        """
        channels = images.shape[1]
        with torch.autocast(images.device.type, enabled=False):
            rows = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).flatten(2)
            windows = rows.unfold(1, 4, 2).unfold(2, 4 * channels, 2 * channels).flatten(0, 2)
            windows = windows.flatten(1)
            # Zero-pad the 3x3 kernel to 4x4, once for each of its offsets within a window.
            paddings = [(x, 1 - x, y, 1 - y) for y in (0, 1) for x in (0, 1)]
            kernels = torch.stack([F.pad(self.conv.weight, padding) for padding in paddings])
            kernels = kernels.permute(0, 1, 3, 4, 2).flatten(2)
            mean = (kernels @ windows.mean(0)).mean(0)
            second_moments = windows.T @ windows / len(windows)
            mean_square = ((kernels @ second_moments) * kernels).sum(2).mean(0)
            variance = (mean_square - mean**2).clamp_min(0)
        patch_count = 4 * len(windows)
        running_mean, running_variance = self._get_running_statistics()
        assert self.norm.momentum is not None
        running_mean.lerp_(mean.detach(), self.norm.momentum)
        unbiased_variance = variance.detach() * patch_count / (patch_count - 1)
        running_variance.lerp_(unbiased_variance, self.norm.momentum)
        return mean, variance
