"""The head of DN4, the Deep Nearest Neighbor Neural Network (Li et al., 2019)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.heads.base import PaddedSupportHead
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    group_by_class,
    l2_normalize,
    map_in_chunks,
    to_descriptors,
    upcast_to_fp32,
)

# Added to the similarity of padding, which then ranks below every cosine.
_PADDING_BIAS = -4.0
_MIN_GROUP_SIZE = 4


def find_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `values.topk(k)`, faster on a CPU, where `topk` is not vectorized but `amax` is.

    Each row is divided into groups. Its k largest values are in the k groups with the largest
    maxima, so only those are searched.

    Returns:
        The values and the indices [..., k] of the largest of `values` [..., n], in that order.
    """
    length = values.shape[-1]
    group_size = 1
    if values.is_cpu and not torch.compiler.is_exporting():
        sizes = range(1, math.isqrt(length // k) + 1)
        group_size = max(size for size in sizes if length % size == 0)
    if group_size < _MIN_GROUP_SIZE:
        return values.topk(k)
    group_count = length // group_size
    # A group is a column, so that the maxima are computed elementwise over contiguous rows.
    groups = values.unflatten(-1, (group_size, group_count)).amax(-2).topk(k).indices
    candidates = (groups[..., None] + torch.arange(0, length, group_count)).flatten(-2)
    top_values, positions = values.gather(-1, candidates).topk(k)
    return top_values, candidates.gather(-1, positions)


class DN4Head(PaddedSupportHead):
    """Scores a class by the cosines of each query descriptor to its k nearest in that class."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.neighbor_count = options.neighbours

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized descriptors [n, h * w, c]."""
        return l2_normalize(to_descriptors(feature_maps))

    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Collect the descriptors of each class.

        Returns:
            The zero-padded descriptor bank [way, bank_size, c], a bias [way, bank_size] that masks
            the padding, and weights [way, k] that average over the k nearest neighbors, or over
            all descriptors of a class that has fewer than k.
        """
        grouped, shots = group_by_class(support, labels, way, max_shot)
        bank, descriptor_counts = grouped.flatten(1, 2), shots[:, None] * support.shape[1]
        is_valid = torch.arange(bank.shape[1], device=bank.device) < descriptor_counts
        bias = torch.where(is_valid, 0, _PADDING_BIAS).to(bank.dtype)
        neighbor_mask = upcast_to_fp32(is_valid[:, : self.neighbor_count].to(bank.dtype))
        return [bank, bias, neighbor_mask / neighbor_mask.sum(1, keepdim=True)]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        bank, bias, neighbor_weights = state
        way, bank_size, _ = bank.shape
        descriptors, flat_bank = queries.flatten(0, 1), bank.flatten(0, 1)

        def find_neighbors(chunk: Tensor) -> tuple[Tensor, Tensor]:
            cosines = F.linear(chunk, flat_bank, bias.flatten()).view(-1, way, bank_size)
            return find_top_k(cosines, neighbor_weights.shape[1])

        if bank.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_exporting():
            # Only the k nearest neighbors get a gradient. Search without autograd and recompute
            # their cosines, which avoids a dense backward pass. A GPU takes the dense path,
            # because the backward pass of `embedding_bag` may synchronize.
            with torch.no_grad():
                indices = map_in_chunks(
                    lambda chunk: find_neighbors(chunk)[1], descriptors, way * bank_size
                )
            indices += bank_size * torch.arange(way, device=bank.device)[:, None]
            neighbor_means = F.embedding_bag(
                indices.flatten(0, 1),
                upcast_to_fp32(flat_bank),
                mode="sum",
                per_sample_weights=neighbor_weights.repeat(len(descriptors), 1),
            )
            scores = (neighbor_means.view(len(descriptors), way, -1) * descriptors[:, None]).sum(2)
        else:
            top_cosines = map_in_chunks(
                lambda chunk: find_neighbors(chunk)[0], descriptors, way * bank_size
            )
            scores = (top_cosines * neighbor_weights).sum(2)
        scores = scores.view(-1, queries.shape[1], way)
        return scores.mean(1) if self.use_mean else self.neighbor_count * scores.sum(1)
