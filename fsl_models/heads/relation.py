"""The head of the Relation Network (Sung et al., 2018)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    autocast_like,
    class_means,
    flatten_channels_last,
    map_in_chunks,
    upcast_to_fp32,
)
from fsl_models.vmap import call_with_merged_batch

_CONV_CHANNELS = 64
_POOLED_SIZE = 3
_HIDDEN_SIZE = 8
# The MLP already outputs a logit, so it is divided by the default of `model.scale`.
_DEFAULT_LOGIT_SCALE = 30


def _build_norm_pool_relu() -> list[nn.Module]:
    return [nn.BatchNorm2d(_CONV_CHANNELS), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU(inplace=True)]


class RelationNetHead(Head):
    """Scores each pair of a class's mean feature map and a query's with a small CNN.

    The paper's first convolution takes the two feature maps concatenated along the channels. That
    equals the sum of a convolution of each, so it runs once per image instead of once per pair.
    """

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.support_conv = nn.Conv2d(channels, _CONV_CHANNELS, 3, padding=1, bias=False)
        self.query_conv = nn.Conv2d(channels, _CONV_CHANNELS, 3, padding=1, bias=False)
        self.blocks = nn.Sequential(
            *_build_norm_pool_relu(),
            nn.Conv2d(_CONV_CHANNELS, _CONV_CHANNELS, 3, padding=1, bias=False),
            *_build_norm_pool_relu(),
        )
        # The MLP that outputs the relation score. The name is a state_dict key.
        self.judge = nn.Sequential(
            nn.Linear(_CONV_CHANNELS * _POOLED_SIZE**2, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, 1, bias=False),
        )

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Apply the support half of the first convolution, giving [n, h, w, 64]."""
        return _convolve_to_nhwc(self.support_conv, feature_maps)

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """Apply the query half of the first convolution, giving [n, h, w, 64]."""
        return _convolve_to_nhwc(self.query_conv, feature_maps)

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute class means [way, h, w, 64]."""
        return [class_means(support, labels, way)]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        prototypes = state[0].to(queries.dtype)

        def score_pairs(chunk: Tensor) -> Tensor:
            pairs = (chunk[:, None] + prototypes).flatten(0, 1)
            # vmap's batching rule for batch norm rejects bf16 inputs with float32 statistics.
            scores = call_with_merged_batch(self._run_relation_module, pairs)
            return scores.view(-1, len(prototypes)) / _DEFAULT_LOGIT_SCALE

        if self.training:
            # Batch norm needs all pairs in one batch.
            return score_pairs(queries)
        return map_in_chunks(score_pairs, queries, prototypes.numel())

    def _run_relation_module(self, pairs: Tensor) -> Tensor:
        """Map the first convolution's outputs [pairs, h, w, 64] to scores [pairs, 1]."""
        with autocast_like(pairs):
            pooled = F.adaptive_avg_pool2d(self.blocks(pairs.permute(0, 3, 1, 2)), _POOLED_SIZE)
        scores: Tensor = self.judge(flatten_channels_last(upcast_to_fp32(pooled)))
        return scores


def _convolve_to_nhwc(conv: nn.Conv2d, feature_maps: Tensor) -> Tensor:
    with autocast_like(feature_maps):
        outputs: Tensor = conv(feature_maps)
    return outputs.permute(0, 2, 3, 1)
