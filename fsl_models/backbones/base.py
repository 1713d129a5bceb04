"""The base class of all backbones, including plug-ins."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_models.plugins import Hyperparameter


class Backbone(nn.Module):
    """A feature extractor made of sequential blocks, any of which can be an output layer.

    A plug-in subclasses it with the constructor `__init__(self, *, channels, width)`, where
    `channels` is the number of image channels and `width` is `model.width`. That constructor
    builds the blocks and passes them to this one.

    Args:
        blocks: Modules that each map a tensor [n, c, h, w] to the next block's input.
        widths: The number of output channels of each block.

    Attributes:
        bf16: Whether `forward` runs under bf16 autocast. The pipeline sets it from
            `train.precision`.
    """

    hyperparameters: ClassVar[Mapping[str, Hyperparameter]] = {}
    """A plug-in's own keys, `backbone.NAME`. Its constructor gets each as the argument NAME."""

    def __init__(self, blocks: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.widths = tuple(widths)
        self.bf16 = False

    def freeze_all_but_norms(self) -> None:
        """Freeze every parameter except the scales and shifts of the normalization layers."""
        for module in self.modules():
            # By name, because timm's RmsNorm and LayerNorm2d share no base class with BatchNorm2d.
            if "Norm" not in type(module).__name__:
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)

    def forward(self, images: Tensor, layer_count: int = 1) -> list[Tensor]:
        """Run all blocks, in channels-last memory format.

        Args:
            images: A batch [n, channels, height, width] with values in [-1, 1].
            layer_count: The number of output layers, counted from the last block.

        Returns:
            The feature maps [n, widths[j], h_j, w_j] of each output layer j, shallowest first.
        """
        block_outputs = []
        activations = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            for block in self.blocks:
                activations = block(activations)
                block_outputs.append(activations)
        return block_outputs[-layer_count:]


class FeatureMapTap(nn.Identity):
    """Exposes a feature map [n, c, h, w] to Grad-CAM, in a backbone whose output is pooled."""
