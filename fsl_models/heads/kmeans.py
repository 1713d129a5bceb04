"""The head of LMPNet's k-means ablation."""

import torch
from torch import Tensor

from fsl_models.heads.base import PaddedSupportHead
from fsl_models.heads.local_prototypes import LocalPrototypeHead
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import group_by_class, l2_normalize, upcast_to_fp32


class KMeansHead(LocalPrototypeHead, PaddedSupportHead):
    """Finds a class's prototypes by spherical (cosine) k-means on its descriptors."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.cluster_count = options.prototypes
        self.iteration_count = options.inner_steps

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized descriptors [n, h * w, c]."""
        return self.as_query(feature_maps)

    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Compute L2-normalized cluster centers [at most cluster_count, way, c]."""
        points = upcast_to_fp32(group_by_class(support, labels, way, max_shot)[0]).flatten(1, 2)
        if points.shape[1] <= self.cluster_count:
            # Every descriptor is a prototype. Padding repeats the first, which changes no maximum.
            is_valid = points.any(2, keepdim=True)
            return [torch.where(is_valid, points, points[:, :1]).transpose(0, 1)]
        centers = _init_farthest_point(points, self.cluster_count)
        zeros = points.new_zeros(()).expand(*points.shape[:2], self.cluster_count)
        for _ in range(self.iteration_count):
            assignments = (points @ centers.mT).argmax(2, keepdim=True)
            # The in-place `scatter_` has no batching rule for vmap.
            sums = zeros.scatter(2, assignments, 1).mT @ points
            # An empty cluster keeps its center.
            centers = torch.where(sums.any(2, keepdim=True), l2_normalize(sums), centers)
        return [centers.transpose(0, 1)]


def _init_farthest_point(points: Tensor, cluster_count: int) -> Tensor:
    """Choose initial centers: the mean, then repeatedly the point farthest from all centers.

    Unlike random initialization, this is deterministic and independent of the points' order.

    Args:
        points: L2-normalized points [way, m, c]. Zero vectors are padding and are never chosen.
        cluster_count: The number of centers per class.

    Returns:
        Centers [way, cluster_count, c].
    """
    class_indices = torch.arange(len(points), device=points.device)
    centers = [l2_normalize(points.sum(1))]
    # The cosine to the nearest center starts below every cosine, or above for padding.
    max_cosines = torch.where(points.any(2), -2.0, 2.0)
    transposed_points = points.detach().mT.contiguous()
    for _ in range(cluster_count - 1):
        cosines = (centers[-1].detach()[:, None] @ transposed_points)[:, 0]
        max_cosines = torch.maximum(max_cosines, cosines)
        centers.append(points[class_indices, max_cosines.argmin(1)])
    return torch.stack(centers, 1)
