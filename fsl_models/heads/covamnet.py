"""The head of CovaMNet, the Covariance Metric Network (Li et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.base import PaddedSupportHead
from fsl_models.heads.quadratic_forms import compress_descriptors, sum_quadratic_forms
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    class_means,
    group_by_class,
    l2_normalize,
    to_descriptors,
    upcast_to_fp32,
)

# The paper's feature map size. The position weights are interpolated for other sizes.
_WEIGHT_GRID_SIZE = 21


class CovaMNetHead(PaddedSupportHead):
    """Scores a class with covariance C by a weighted sum of x^T C x over query descriptors x."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.log_position_weights = nn.Parameter(torch.zeros(_WEIGHT_GRID_SIZE**2))

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return descriptors [n, h * w, c]."""
        return to_descriptors(feature_maps)

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """L2-normalize each channel over positions, weight the positions, and compress."""
        grid = self.log_position_weights.view(1, 1, _WEIGHT_GRID_SIZE, _WEIGHT_GRID_SIZE)
        log_weights = F.interpolate(grid, feature_maps.shape[2:], mode="bilinear").view(-1, 1)
        descriptors = l2_normalize(upcast_to_fp32(to_descriptors(feature_maps)), dim=1)
        # Scaling x by sqrt(weight) scales its quadratic form by the weight.
        return compress_descriptors(descriptors * (log_weights / 2).exp())

    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Compute the sample covariance of each class's descriptors, [way, c, c]."""
        support = upcast_to_fp32(support)
        centered = support - class_means(support.mean(1, keepdim=True), labels, way)[labels]
        grouped, shots = group_by_class(centered, labels, way, max_shot)
        descriptors = grouped.flatten(1, 2)
        degrees_of_freedom = (shots * support.shape[1] - 1).clamp_min(1)
        return [descriptors.mT @ descriptors / degrees_of_freedom[:, None, None]]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (covariances,) = state
        scores = sum_quadratic_forms(covariances, queries)
        return scores / covariances.shape[1] if self.use_mean else scores
