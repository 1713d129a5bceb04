"""The maximum dot product of descriptors with prototypes: the hot path of LMPNet's head."""

from typing import Any

import torch
from torch import Tensor

from fsl_models.tensors import fast_amax, map_in_chunks


def compute_best_matches(prototypes: Tensor, queries: Tensor) -> Tensor:
    """Compute each query descriptor's maximum dot product with each class's prototypes.

    Args:
        prototypes: Prototypes [prototypes per class, way, c].
        queries: Descriptors [n, positions, c].

    Returns:
        The maxima [way, n, positions].
    """
    prototype_count, way, _ = prototypes.shape
    flat_prototypes = prototypes.flatten(0, 1)

    def match_chunk(descriptors: Tensor) -> Tensor:
        products = (flat_prototypes @ descriptors.T).view(prototype_count, way, -1)
        if not products.requires_grad:
            # Unlike the autograd function, this also works under `torch.func.vmap`.
            return fast_amax(products, 0)
        maxima: Tensor = _MaxOverFirstDim.apply(products)
        return maxima

    maxima = map_in_chunks(match_chunk, queries.flatten(0, 1), len(flat_prototypes), dim=1)
    return maxima.view(way, *queries.shape[:2])


class _MaxOverFirstDim(torch.autograd.Function):
    """`amax(0)` with a backward pass that needs no dtype conversion and no boolean mask.

    As with `amax`, tied maxima share the gradient equally.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        maxima = fast_amax(values, 0)
        ctx.save_for_backward(values, maxima)
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values, maxima = ctx.saved_tensors
        is_maximum = torch.eq(values, maxima, out=torch.empty_like(values))
        return is_maximum.mul_(gradient / is_maximum.sum(0))
