"""Weighted fusion of the predictions or embeddings of several output layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Fusion(nn.Module):
    """A weighted mean of the output layers' class probabilities or embeddings.

    Args:
        layer_count: The number of output layers.
        weights: "learned" (initialized uniformly), "equal", or one positive number per layer.
    """

    def __init__(self, layer_count: int, weights: str | Sequence[float]) -> None:
        super().__init__()
        initial_weights = (
            torch.ones(layer_count) if isinstance(weights, str) else torch.tensor(weights).float()
        )
        if len(initial_weights) != layer_count:
            raise ValueError(f"expected {layer_count} layer weights, got {len(initial_weights)}")
        is_trainable = weights == "learned" and layer_count > 1
        self.log_weights = nn.Parameter(initial_weights.log(), requires_grad=is_trainable)

    def get_weights(self) -> Tensor:
        """Return the layer weights [layer_count], normalized to sum to one."""
        return self.log_weights.softmax(0)

    def forward(self, logits: Sequence[Tensor]) -> Tensor:
        """Fuse per-layer logits [queries, way] into log-probabilities [queries, way]."""
        log_probabilities = torch.stack(list(logits)).log_softmax(2)
        return (log_probabilities + self.log_weights.log_softmax(0)[:, None, None]).logsumexp(0)

    def fuse_embeddings(self, embeddings: Sequence[Tensor]) -> Tensor:
        """Return the weighted mean of per-layer embeddings, which must have the same shape."""
        return (
            (torch.stack(list(embeddings), -1) * self.get_weights()).sum(-1).to(embeddings[0].dtype)
        )
