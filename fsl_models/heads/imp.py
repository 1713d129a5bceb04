"""The head of IMP, Infinite Mixture Prototypes (Allen et al., 2019)."""

import math

import torch
from torch import Tensor

from fsl_models.heads.base import PaddedSupportHead
from fsl_models.heads.protonet import negative_squared_distance
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import LOG_ZERO, flatten_channels_last, group_by_class, upcast_to_fp32
from fsl_models.vmap import get_vmap_batch_size


def _compute_squared_distances(points: Tensor, centers: Tensor) -> Tensor:
    """Compute squared distances [way, s, k] of `points` [way, s, d] to `centers` [way, k, d]."""
    squared_norms = points.square().sum(2)[:, :, None] + centers.square().sum(2)[:, None]
    return squared_norms - 2 * points @ centers.mT


class IMPHead(PaddedSupportHead):
    """Represents each class by a variable number of clusters, and scores by the nearest one.

    The cluster variance is derived from the logit scale, so it is not a separate parameter.
    """

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.log_concentration = math.log(options.concentration)

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return vectors [n, h * w * c]."""
        return flatten_channels_last(feature_maps)

    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Compute cluster centers [way, k, d]. Unused slots repeat their class's first center."""
        points, shots = group_by_class(upcast_to_fp32(support), labels, way, max_shot)
        is_valid = torch.arange(points.shape[1], device=shots.device) < shots[:, None]
        means = points.sum(1, keepdim=True) / shots[:, None, None]
        variance = (support.shape[1] if self.use_mean else 1) / (2 * self.log_scale.exp())
        # Stopping early reads a tensor's value, which neither vmap nor graph capture allows.
        allow_early_stop = get_vmap_batch_size(points) is None and (
            points.is_cpu or max_shot is None
        )
        centers, is_active = self._create_clusters(
            points, is_valid, means, variance, allow_early_stop
        )
        # One step of soft k-means.
        log_likelihoods = -_compute_squared_distances(points, centers) / (2 * variance)
        log_assignments = log_likelihoods.masked_fill(~is_active[:, None], -math.inf).log_softmax(2)
        log_assignments = log_assignments.clamp_min(LOG_ZERO)
        log_assignments = log_assignments.masked_fill(~is_valid[:, :, None], -math.inf)
        centers = log_assignments.softmax(1).mT @ points
        return [torch.where(is_active[:, :, None], centers, centers[:, :1])]

    def _create_clusters(
        self,
        points: Tensor,
        is_valid: Tensor,
        means: Tensor,
        variance: Tensor,
        allow_early_stop: bool,
    ) -> tuple[Tensor, Tensor]:
        """Start from the class means, and add a cluster at each point beyond a distance threshold.

        The farthest point is processed first, so the result does not depend on the support order.

        Args:
            points: The support vectors by class, [way, max_shot, d].
            is_valid: A mask [way, max_shot] that is False for padding.
            means: The class means [way, 1, d].
            variance: The scalar cluster variance.
            allow_early_stop: Whether to stop once no point exceeds the threshold. Otherwise k is
                always `max_shot + 1`, and the additional centers are not in use.

        Returns:
            Centers [way, k, d], and a mask [way, k] of those that are in use.
        """
        way, max_shot, feature_size = points.shape
        between_class_variance = (means - means.mean(0)).square().mean()
        threshold = variance * (
            feature_size * (between_class_variance / variance).log1p() - 2 * self.log_concentration
        )
        class_indices = torch.arange(way, device=points.device)
        centers, is_active = [means], [is_valid[:, 0]]
        # The squared distance to the nearest center; -inf excludes a point from selection.
        min_distances = torch.where(is_valid, math.inf, -math.inf)
        for _ in range(max_shot):
            distances = _compute_squared_distances(points, centers[-1])[:, :, 0].detach()
            min_distances = torch.minimum(min_distances, distances)
            farthest_distance, farthest_index = min_distances.max(1)
            exceeds_threshold = farthest_distance > threshold
            if allow_early_stop and not exceeds_threshold.any():
                break
            # Indexed assignment of a Python scalar would copy it from the host.
            min_distances = min_distances.scatter(1, farthest_index[:, None], -math.inf)
            centers.append(points[class_indices, farthest_index, None])
            is_active.append(exceeds_threshold)
        return torch.cat(centers, 1), torch.stack(is_active, 1)

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (centers,) = state
        cluster_scores = negative_squared_distance(queries, centers.flatten(0, 1))
        scores = cluster_scores.view(-1, *centers.shape[:2]).amax(2)
        return scores / queries.shape[1] if self.use_mean else scores

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Add `clusters_per_class`, the mean number of distinct centers."""
        (centers,) = state
        extra_count = (centers != centers[:, :1]).any(2).sum().item()
        return super().diagnostics(state) | {"clusters_per_class": 1 + extra_count / len(centers)}
