"""The head of FRN, the Feature Map Reconstruction Network (Wertheimer et al., 2021)."""

import math

import torch
from torch import Tensor, nn

from fsl_models.heads.base import PaddedSupportHead
from fsl_models.heads.quadratic_forms import compress_descriptors, sum_quadratic_forms
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    group_by_class,
    solve_positive_definite,
    to_descriptors,
    upcast_to_fp32,
)


class FRNHead(PaddedSupportHead):
    """Scores a class by how well ridge regression on its descriptors reconstructs a query's."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        # The logs of the ridge penalty and of the factor on the reconstruction.
        self.log_ridge = nn.Parameter(torch.zeros(()))
        self.log_gain = nn.Parameter(torch.zeros(()))

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return descriptors [n, h * w, c]."""
        return to_descriptors(feature_maps)

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """Return compressed descriptors. With `use_mean`, they are scaled to give a mean error."""
        divisor = math.prod(feature_maps.shape[1:]) if self.use_mean else 1
        descriptors = upcast_to_fp32(to_descriptors(feature_maps))
        return compress_descriptors(descriptors / math.sqrt(divisor))

    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Compute matrices A [way, c, c] such that x^T A x is x's squared reconstruction error."""
        _, position_count, channels = support.shape
        grouped, shots = group_by_class(upcast_to_fp32(support), labels, way, max_shot)
        descriptors = grouped.flatten(1, 2)
        second_moments = descriptors.mT @ descriptors / (shots * position_count)[:, None, None]
        identity = torch.eye(channels, dtype=second_moments.dtype, device=second_moments.device)
        regularized = second_moments + self.log_ridge.exp() * identity
        reconstruction = solve_positive_definite(regularized, second_moments)
        residual = self.log_gain.exp() * reconstruction - identity
        return [residual @ residual.mT]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (error_matrices,) = state
        return -sum_quadratic_forms(error_matrices, queries)
