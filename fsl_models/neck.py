"""The neck: pooling, projection and normalization between a backbone block and its head."""

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.normalization import normalize_and_activate
from fsl_models.tensors import autocast_like, flatten_channels_last


class Neck(nn.Module):
    """Transforms one output layer's feature maps. The steps run in the order of the arguments.

    Args:
        in_channels: The number of channels of the input feature maps.
        grid_size: Average-pool larger feature maps to this height and width; 0 disables pooling.
        projection_size: Project the pooled feature map to a vector of this size; 0 disables the
            projection. It requires `grid_size`, which makes its input size fixed.
        standardize: Whether to apply batch norm.
        image_centering: The fraction of each image's mean descriptor to subtract from all of its
            descriptors.
    """

    def __init__(
        self,
        in_channels: int,
        *,
        grid_size: int,
        projection_size: int = 0,
        standardize: bool = False,
        image_centering: float = 0.0,
    ) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.projection = (
            nn.Linear(in_channels * grid_size**2, projection_size) if projection_size else None
        )
        self.out_channels = projection_size or in_channels
        # Features after a ReLU are non-negative, so without centering all cosines are high.
        self.norm = nn.BatchNorm2d(self.out_channels) if standardize else nn.Identity()
        self.image_centering = image_centering

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Map [n, in_channels, h, w] to [n, out_channels, h', w']; a projection is 1x1."""
        normalized = normalize_and_activate(self._pool_and_project(feature_maps), self.norm)
        if not self.image_centering:
            return normalized
        return normalized.sub(F.adaptive_avg_pool2d(normalized, 1), alpha=self.image_centering)

    def _pool_and_project(self, feature_maps: Tensor) -> Tensor:
        if self.projection is None:
            if 0 < self.grid_size < feature_maps.shape[2]:
                return F.adaptive_avg_pool2d(feature_maps, self.grid_size)
            return feature_maps
        pooled = flatten_channels_last(F.adaptive_avg_pool2d(feature_maps, self.grid_size))
        with autocast_like(feature_maps):
            vectors: Tensor = self.projection(pooled)
        return vectors[:, :, None, None]
