"""An approximation of shot-free meta-training with embedded class models (Ravichandran et al.)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.baselinepp import BaselinePlusPlusHead
from fsl_models.interface import ModelInputs
from fsl_models.metric import MetricModel
from fsl_models.options import ModelOptions
from fsl_models.tensors import l2_normalize, upcast_to_fp32


class ShotFreeHead(BaselinePlusPlusHead):
    """Lifts embeddings to a larger sphere, on which each prototype minimizes the support's loss."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.lift = nn.Linear(channels, options.embedding_size or channels, bias=False)

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return the lifted, L2-normalized spatial means [n, d]."""
        return l2_normalize(self.lift(l2_normalize(upcast_to_fp32(feature_maps).mean((2, 3)))))


class ShotFreeModel(MetricModel):
    """Trains without a division into support and queries, so that no shot is favored."""

    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        """Return the cross-entropy of every image, against the class means of all other images."""
        labels = torch.cat([support_labels, query_labels])
        logits = [
            head.log_scale.exp() * _score_leave_one_out(head.as_support(feature_maps), labels, way)
            for head, feature_maps in self._compute_head_inputs(images)
        ]
        return F.nll_loss(self._fuse_logits(logits), labels)


def _score_leave_one_out(embeddings: Tensor, labels: Tensor, way: int) -> Tensor:
    """Return the cosines [n, way] of unit `embeddings` [n, d] to class sums that exclude them."""
    one_hot = F.one_hot(labels, way).to(embeddings.dtype)
    sums = one_hot.T @ embeddings
    own_cosines = (embeddings * l2_normalize(one_hot @ sums - embeddings)).sum(1, keepdim=True)
    return torch.where(one_hot > 0, own_cosines, embeddings @ l2_normalize(sums).T)
