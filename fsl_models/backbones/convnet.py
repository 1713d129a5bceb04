"""Convolutional backbones without residual connections: Conv-4 and Conv-3."""

from itertools import pairwise

from fsl_models.backbones.base import Backbone
from fsl_models.backbones.conv_block import ConvBlock


def _build_convnet(
    channels: int, width: int, *, block_count: int, pooled_block_count: int, negative_slope: float
) -> Backbone:
    blocks = [
        ConvBlock(
            width if index else channels,
            width,
            negative_slope=negative_slope,
            use_pooling=index < pooled_block_count,
        )
        for index in range(block_count)
    ]
    return Backbone(blocks, [width] * block_count)


def build_conv4(*, channels: int, width: int) -> Backbone:
    """Build LMPNet's Conv-64F, which maps [n, c, 84, 84] to [n, width, 21, 21]."""
    return _build_convnet(channels, width, block_count=4, pooled_block_count=2, negative_slope=0.2)


def build_conv4_pooled(*, channels: int, width: int) -> Backbone:
    """Build ProtoNet's Conv-4, which maps [n, c, 84, 84] to [n, width, 5, 5]."""
    return _build_convnet(channels, width, block_count=4, pooled_block_count=4, negative_slope=0.0)


def build_conv3(*, channels: int, width: int) -> Backbone:
    """Build the layerwise network's Conv-3, which maps [n, c, 84, 84] to [n, width, 10, 10]."""
    return _build_convnet(channels, width, block_count=3, pooled_block_count=3, negative_slope=0.0)


def build_conv3_wide(*, channels: int, width: int) -> Backbone:
    """Build a Conv-3 whose blocks have 512, 1024 and 2048 channels when `width` is 64."""
    widths = (8 * width, 16 * width, 32 * width)
    blocks = [
        ConvBlock(in_channels, out_channels, negative_slope=0.0, use_pooling=True)
        for in_channels, out_channels in pairwise((channels, *widths))
    ]
    return Backbone(blocks, widths)
