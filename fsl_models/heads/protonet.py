"""The head of Prototypical Networks (Snell et al., 2017)."""

import torch.nn.functional as F
from torch import Tensor

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import class_means, flatten_channels_last, upcast_to_fp32


def negative_squared_distance(queries: Tensor, prototypes: Tensor) -> Tensor:
    """Compute negative squared distances [q, p] of `queries` [q, d] to `prototypes` [p, d].

    Each query's squared norm is omitted, because it cancels in a softmax over the prototypes.
    """
    return 2 * upcast_to_fp32(queries) @ prototypes.T - prototypes.square().sum(1)


class ProtoNetHead(Head):
    """Scores a class by the squared distance or the cosine to the mean of its support vectors."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.use_cosine = options.distance == "cosine"

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return vectors [n, h * w * c]."""
        return flatten_channels_last(feature_maps)

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute prototypes [way, h * w * c]."""
        return [class_means(support, labels, way)]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (prototypes,) = state
        if self.use_cosine:
            return F.normalize(upcast_to_fp32(queries), dim=1) @ F.normalize(prototypes, dim=1).T
        scores = negative_squared_distance(queries, prototypes)
        return scores / queries.shape[1] if self.use_mean else scores
