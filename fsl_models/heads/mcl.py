"""The head of MCL-Katz, mutual centralized learning (Liu et al., 2022)."""

import torch
from torch import Tensor

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.tensors import (
    class_means,
    l2_normalize,
    map_in_chunks,
    to_descriptors,
    upcast_to_fp32,
)

_ATTENUATION = 0.5
# The inverse temperature of a step to the query, relative to that of a step to the support.
_RETURN_SCALE_RATIO = 0.5
# The series then has 2^(1 + this) terms, and its relative error is below 1e-9.
_SQUARING_COUNT = 3


class MCLHead(Head):
    """Scores a class by its Katz centrality in a random walk between query and support descriptors.

    The logit scale is the inverse temperature of the walk's steps from the query to the support.
    """

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return descriptors [n, h * w, c]."""
        return to_descriptors(feature_maps)

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized descriptors [n, h * w, c]."""
        return l2_normalize(upcast_to_fp32(to_descriptors(feature_maps)))

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute the L2-normalized descriptors of each class's mean map, [way, h * w, c]."""
        return [l2_normalize(class_means(support, labels, way))]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        """Return the log of each class's centrality, [queries, way]."""
        (class_descriptors,) = state
        support = self.log_scale.exp() * class_descriptors.flatten(0, 1)

        def score_chunk(chunk: Tensor) -> Tensor:
            centrality = _compute_support_centrality(chunk @ support.T)
            class_centrality = centrality.unflatten(1, class_descriptors.shape[:2]).sum(2)
            return torch.log(class_centrality.clamp_min(torch.finfo(chunk.dtype).tiny))

        return map_in_chunks(score_chunk, queries, 3 * queries.shape[1] * len(support))

    def forward(self, state: AdaptedState, queries: Tensor) -> Tensor:
        """Return `similarity`, which has already applied the scale."""
        return self.similarity(state, queries)


def _compute_support_centrality(logits: Tensor) -> Tensor:
    """Compute the support nodes' Katz centrality, up to a constant factor.

    The graph is bipartite, so the paper's inverse over all nodes reduces to one over the query's
    nodes. That is a geometric series, which needs no solver that a CUDA graph cannot capture.

    Args:
        logits: Scaled cosines [queries, query nodes, support nodes].

    Returns:
        [queries, support nodes].
    """
    to_support, to_query = logits.softmax(2), (_RETURN_SCALE_RATIO * logits).softmax(1).mT
    round_trip = _ATTENUATION**2 * (to_support @ to_query)
    visits = 1 + _ATTENUATION * to_query.sum(1, keepdim=True)
    for _ in range(_SQUARING_COUNT):
        visits, round_trip = visits + visits @ round_trip, round_trip @ round_trip
    return ((visits + visits @ round_trip) @ to_support)[:, 0]
