"""Several timm networks as one backbone, whose features are concatenated."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.backbones.base import Backbone
from fsl_models.backbones.timm_model import TimmBackbone


class ConcatenatedBackbone(Backbone):
    """Runs `blocks` side by side, and concatenates their channels at each output layer.

    Args:
        members: The backbones. Each has its own input size and normalization.
    """

    def __init__(self, members: Sequence[TimmBackbone]) -> None:
        widths_from_end = zip(*(reversed(member.widths) for member in members), strict=False)
        super().__init__(members, [sum(widths) for widths in widths_from_end][::-1])

    @property
    def members(self) -> list[TimmBackbone]:
        return cast("list[TimmBackbone]", list(self.blocks))

    @property
    def bf16(self) -> bool:
        return self.members[0].bf16

    @bf16.setter
    def bf16(self, value: bool) -> None:
        for member in self.members:
            member.bf16 = value

    def forward(self, images: Tensor, layer_count: int = 1) -> list[Tensor]:
        return concatenate_outputs([member(images, layer_count) for member in self.members])


def concatenate_outputs(outputs: Sequence[list[Tensor]]) -> list[Tensor]:
    """Join the members' feature maps [n, c, h, w], layer by layer, at the smallest h and w.

    At each position, every member gets the same norm, and the result has a mean square of 1.
    """
    layers = []
    for all_maps in zip(*outputs, strict=True):
        size, parts = min(maps.shape[2:] for maps in all_maps), []
        for maps in all_maps:
            resized = maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")
            parts.append(F.normalize(resized.float()))
        joined = torch.cat(parts, 1)
        layers.append((joined * (joined.shape[1] / len(parts)) ** 0.5).to(all_maps[0].dtype))
    return layers


def join_backbones(members: Sequence[TimmBackbone]) -> Backbone:
    """Return the only one of `members`, or their concatenation."""
    return members[0] if len(members) == 1 else ConcatenatedBackbone(members)
