"""Metric-learning models: a backbone, a neck and a head per output layer, and layer fusion."""

from collections.abc import Callable
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.backbones.base import Backbone
from fsl_models.fusion import Fusion
from fsl_models.heads.base import Head, PaddedSupportHead
from fsl_models.interface import AdaptedState, Embedding, Features, FewShotModel, ModelInputs
from fsl_models.neck import Neck
from fsl_models.options import ModelOptions


class MetricModel(FewShotModel):
    """A model whose heads compare query features with support features.

    There is one head per output layer, or a single head if the layers' embeddings are fused.
    `Features` hold one tensor per head, and the `AdaptedState` is the concatenation of the heads'
    states. Both start with the shallowest layer.

    Args:
        backbone: The feature extractor.
        build_head: Creates a head from its number of input channels and `options`.
        options: The model configuration.
    """

    has_cacheable_embeddings = True

    def __init__(
        self,
        backbone: Backbone,
        build_head: Callable[[int, ModelOptions], Head],
        options: ModelOptions,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.layers = options.layers
        self.mirror = bool(options.mirror)
        self.is_frozen = options.frozen
        if self.is_frozen:
            backbone.requires_grad_(False).eval()
        self.fuses_embeddings = options.fuses_embeddings
        # Projection sizes double with depth, like the layerwise network's 512, 1024 and 2048.
        growth_factor = 1 if self.fuses_embeddings else 2
        necks = [
            Neck(
                backbone.widths[-1 - index_from_end],
                grid_size=options.grid,
                projection_size=options.projection // growth_factor**index_from_end,
                standardize=options.standardise,
                image_centering=options.image_centring,
            )
            for index_from_end in reversed(range(options.layers))
        ]
        self.necks = nn.ModuleList(necks)
        head_necks = necks[-1:] if self.fuses_embeddings else necks
        self.heads = nn.ModuleList(build_head(neck.out_channels, options) for neck in head_necks)
        self.fusion = Fusion(options.layers, options.layer_weights)
        # torch has no batching rule for recurrent layers, which `model.context` adds.
        self.supports_vmap = not any(isinstance(m, nn.RNNBase) for m in self.heads.modules())

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A frozen backbone always stays in eval mode."""
        super().train(mode)
        self.backbone.train(mode and not self.is_frozen)
        return self

    def _zip_with_heads(self, tensors: list[Tensor]) -> list[tuple[Head, Tensor]]:
        return list(zip(cast("list[Head]", self.heads), tensors, strict=True))

    def split_state(self, state: AdaptedState) -> list[tuple[Head, AdaptedState]]:
        """Pair each head with its slice of `state`."""
        tensors_per_head = len(state) // len(self.heads)
        return [
            (head, state[index * tensors_per_head : (index + 1) * tensors_per_head])
            for index, head in enumerate(cast("list[Head]", self.heads))
        ]

    def _call_backbone(self, images: Tensor) -> list[Tensor]:
        return cast("list[Tensor]", self.backbone(images, self.layers))

    def run_backbone(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps [n, c, h, w] of each output layer, which `embed` accepts."""
        if self.training or not self.mirror:
            return self._call_backbone(images)
        layer_outputs = self._call_backbone(torch.cat([images, images.flip(3)]))
        pairs = (feature_maps.unflatten(0, (2, -1)) for feature_maps in layer_outputs)
        return [(original + flipped.flip(3)) / 2 for original, flipped in pairs]

    def _compute_head_inputs(self, images: ModelInputs) -> list[tuple[Head, Tensor]]:
        """Pair each head with its input feature maps [n, c, h, w]."""
        layer_outputs = self.run_backbone(images) if isinstance(images, Tensor) else images
        neck_outputs = [
            neck(feature_maps) for neck, feature_maps in zip(self.necks, layer_outputs, strict=True)
        ]
        if self.fuses_embeddings:
            neck_outputs = [self.fusion.fuse_embeddings(neck_outputs)]
        return self._zip_with_heads(neck_outputs)

    def embed(self, images: ModelInputs) -> Embedding:
        head_inputs = self._compute_head_inputs(images)
        return Embedding(
            [head.as_support(feature_maps) for head, feature_maps in head_inputs],
            [head.as_query(feature_maps) for head, feature_maps in head_inputs],
        )

    def adapt(
        self, support: Features, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        state: AdaptedState = []
        for head, features in self._zip_with_heads(support):
            if isinstance(head, PaddedSupportHead):
                state += head.adapt(features, labels, way, max_shot)
            else:
                state += head.adapt(features, labels, way)
        return state

    def score(self, state: AdaptedState, queries: Features) -> Tensor:
        logits: list[Tensor] = [
            head(head_state, features)
            for (head, head_state), features in zip(self.split_state(state), queries, strict=True)
        ]
        return self._fuse_logits(logits)

    def _fuse_logits(self, logits: list[Tensor]) -> Tensor:
        """Combine each head's logits [queries, way] into log-probabilities."""
        return logits[0].log_softmax(1) if self.fuses_embeddings else self.fusion(logits)

    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        """Return the cross-entropy of the queries plus the mean of the heads' penalties."""
        support, queries = [], []
        for head, feature_maps in self._compute_head_inputs(images):
            support_maps, query_maps = feature_maps.split([len(support_labels), len(query_labels)])
            support.append(head.as_support(support_maps))
            queries.append(head.as_query(query_maps))
        state = self.adapt(support, support_labels, way, max_shot)
        penalties = (head.penalty(head_state) for head, head_state in self.split_state(state))
        mean_penalty = sum(penalties) / len(self.heads)
        return F.nll_loss(self.score(state, queries), query_labels) + mean_penalty

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Return the layer weights and the heads' metrics.

        Names end in `/blockN`, so that runs with different output layers can be compared.
        """
        block_numbers = range(1, len(self.backbone.widths) + 1)
        weights = zip(
            block_numbers[-self.layers :], self.fusion.get_weights().tolist(), strict=True
        )
        metrics = {f"layer_weight/block{number}": weight for number, weight in weights}
        heads = zip(block_numbers[-len(self.heads) :], self.split_state(state), strict=True)
        for number, (head, head_state) in heads:
            for name, value in head.diagnostics(head_state).items():
                metrics[f"{name}/block{number}"] = value
        return metrics
