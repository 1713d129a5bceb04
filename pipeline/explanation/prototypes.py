"""LMPNet's prototypes: their attention on support images, and their matches in a query."""

import math

import torch
from torch import Tensor, nn

from fsl_models.heads.lmpnet import LMPNetHead
from fsl_models.interface import FewShotModel
from pipeline.explanation.grad_cam import ForwardCall, record_forward_calls


@torch.no_grad()
def compute_attention_maps(model: FewShotModel, images: Tensor) -> list[Tensor]:
    """Return each LMPNet head's gate values [prototypes, n, h, w] on n support `images`."""
    gates = [module.gates for module in model.modules() if isinstance(module, LMPNetHead)]
    if not gates:
        return []
    with record_forward_calls(nn.ModuleList(gates), nn.Linear) as calls:
        model.embed(images)
    return [_unflatten_positions(call.output.sigmoid().permute(2, 0, 1)) for call in calls]


@torch.no_grad()
def compute_match_maps(head_call: ForwardCall, label: int) -> Tensor:
    """Return the cosine similarities [prototypes, h, w] of a query with class `label`.

    At each spatial position, all but the nearest prototype are set to 0. The sum over prototypes,
    averaged over positions, is the class's unscaled score.
    """
    (prototypes,), descriptors = head_call.inputs
    cosines = prototypes[:, label] @ descriptors[0].T
    max_cosines, nearest_indices = cosines.max(0, keepdim=True)
    return _unflatten_positions(torch.zeros_like(cosines).scatter(0, nearest_indices, max_cosines))


def _unflatten_positions(values: Tensor) -> Tensor:
    """Reshape [..., h * w] to [..., h, w], for a square feature map."""
    return values.reshape(*values.shape[:-1], math.isqrt(values.shape[-1]), -1)
