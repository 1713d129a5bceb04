"""An approximation of Variational Few-Shot Learning (Zhang et al., 2019)."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState, ModelInputs
from fsl_models.metric import MetricModel
from fsl_models.options import ModelOptions
from fsl_models.tensors import class_means, upcast_to_fp32

# Keeps the precisions bounded.
_MIN_VARIANCE = 0.01


class VariationalHead(Head):
    """Models each image and each class as a diagonal Gaussian, and scores by log-density."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        size = options.embedding_size or channels
        self.mean, self.variance = nn.Linear(channels, size), nn.Linear(channels, size)
        self.kl_weight = options.kl_weight

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return each image's mean and variance, [n, 2, d]."""
        vectors = upcast_to_fp32(feature_maps).mean((2, 3))
        variances = F.softplus(self.variance(vectors)) + _MIN_VARIANCE
        return torch.stack([self.mean(vectors), variances], 1)

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute each class's precision-weighted mean [way, d], and its mean precision."""
        means, variances = support.unbind(1)
        precisions = class_means(1 / variances, labels, way)
        return [class_means(means / variances, labels, way) / precisions, precisions]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (means, precisions), points = state, queries[:, 0]
        constants = (precisions.log() - precisions * means.square()).sum(1)
        scores = points @ (precisions * means).T + (constants - points.square() @ precisions.T) / 2
        return scores / means.shape[1] if self.use_mean else scores

    def compute_kl_penalty(self, posterior: AdaptedState, prior: AdaptedState) -> Tensor:
        """Return `model.kl_weight` times KL(posterior || prior), per class and dimension."""
        (posterior_means, posterior_precisions), (prior_means, prior_precisions) = posterior, prior
        ratios = prior_precisions / posterior_precisions
        distances = prior_precisions * (posterior_means - prior_means).square()
        return self.kl_weight * (ratios - ratios.log() - 1 + distances).mean() / 2


class VariationalModel(MetricModel):
    """Also trains each class's distribution from its support toward that from all its images."""

    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        """Return the cross-entropy of the queries plus the mean of the heads' KL penalties."""
        labels, logits, penalties = torch.cat([support_labels, query_labels]), [], []
        for head, feature_maps in self._compute_head_inputs(images):
            gaussians = head.as_support(feature_maps)
            support, queries = gaussians.split([len(support_labels), len(query_labels)])
            prior = head.adapt(support, support_labels, way)
            logits.append(head(prior, queries))
            posterior = head.adapt(gaussians, labels, way)
            penalties.append(cast("VariationalHead", head).compute_kl_penalty(posterior, prior))
        return F.nll_loss(self._fuse_logits(logits), query_labels) + torch.stack(penalties).mean()
