"""The head of Meta DeepBDC, deep Brownian distance covariance (Xie et al., 2022)."""

import torch
from torch import Tensor, nn

from fsl_models.heads.protonet import ProtoNetHead
from fsl_models.options import ModelOptions
from fsl_models.tensors import autocast_like, to_descriptors, upcast_to_fp32

_EPSILON = 1e-5


class DeepBDCHead(ProtoNetHead):
    """ProtoNet on the double-centered matrix of distances between a feature map's channels."""

    upper_indices: Tensor

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        size = options.embedding_size or channels
        self.reduction: nn.Module = nn.Identity()
        if size != channels:
            convolution = nn.Conv2d(channels, size, 1, bias=False)
            self.reduction = nn.Sequential(convolution, nn.BatchNorm2d(size), nn.ReLU())
        # Relative to the paper's initial value, 1 / (2 h w), so that any image size works.
        self.log_temperature = nn.Parameter(torch.zeros(()))
        rows, columns = torch.triu_indices(size, size)
        self.register_buffer("upper_indices", rows * size + columns, persistent=False)

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return the upper triangle of each image's matrix, [n, d * (d + 1) / 2]."""
        with autocast_like(feature_maps):
            descriptors = to_descriptors(self.reduction(feature_maps))
        # The distances are differences of inner products, which bf16 would cancel to noise.
        descriptors = upcast_to_fp32(descriptors)
        gram = descriptors.mT @ descriptors
        squared_norms = gram.diagonal(dim1=1, dim2=2)
        squared_distances = (squared_norms[:, None] + squared_norms[..., None]).sub(gram, alpha=2)
        temperature = self.log_temperature.exp() / (2 * descriptors.shape[1])
        distances = (temperature * squared_distances.relu() + _EPSILON).sqrt()
        # The matrix is symmetric, so its row means are its column means.
        means = distances.mean(2)
        offsets = means - means.mean(1, keepdim=True) / 2
        centered = distances - offsets[:, None] - offsets[..., None]
        return centered.flatten(1).index_select(1, self.upper_indices)
