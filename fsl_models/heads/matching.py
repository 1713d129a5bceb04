"""The head of Matching Networks (Vinyals et al., 2016)."""

import torch
from torch import Tensor, nn

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    LOG_ZERO,
    compute_class_weights,
    flatten_channels_last,
    l2_normalize,
    upcast_to_fp32,
)


class _FullContextEmbedding(nn.Module):
    """LSTMs that condition the support and query embeddings on the whole support set."""

    def __init__(self, feature_size: int, attention_steps: int) -> None:
        super().__init__()
        self.support_lstm = nn.LSTM(feature_size, feature_size, bidirectional=True)
        self.query_lstm = nn.LSTMCell(2 * feature_size, feature_size)
        self.attention_steps = attention_steps

    def encode_support(self, support: Tensor) -> Tensor:
        """Add the outputs of a bidirectional LSTM to `support` [n, d].

        The LSTM reads the vectors sorted by norm, so the result does not depend on their order.
        """
        order = support.square().sum(1).argsort()
        outputs: Tensor = self.support_lstm(support[order])[0]
        forward_outputs, backward_outputs = outputs[order.argsort()].chunk(2, 1)
        return support + forward_outputs + backward_outputs

    def encode_queries(self, queries: Tensor, support: Tensor) -> Tensor:
        """Refine `queries` [q, d] with an LSTM that attends to the encoded `support` [n, d]."""
        hidden, cell = queries, torch.zeros_like(queries)
        for _ in range(self.attention_steps):
            readout = (hidden @ support.T).softmax(1) @ support
            output, cell = self.query_lstm(torch.cat([queries, readout], 1), (hidden, cell))
            hidden = output + queries
        return hidden


class MatchingNetHead(Head):
    """Scores a class by the query's mean cosine attention to the class's support images."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.context = (
            _FullContextEmbedding(channels, options.inner_steps) if options.context else None
        )

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return vectors [n, h * w * c], or spatial means [n, c] for the fixed-size LSTMs."""
        if self.context is None:
            return flatten_channels_last(feature_maps)
        return upcast_to_fp32(feature_maps).mean((2, 3))

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Return the support vectors [n, d] and the log of their class weights [way, n]."""
        if self.context is None:
            support = upcast_to_fp32(support)
        else:
            support = self.context.encode_support(support)
        class_weights = compute_class_weights(labels, way, support.dtype)
        return [support, class_weights.log().clamp_min(LOG_ZERO)]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        support, log_class_weights = state
        if self.context is not None:
            queries = self.context.encode_queries(queries, support)
        cosines = l2_normalize(upcast_to_fp32(queries)) @ l2_normalize(support).T
        # The scale applies inside the softmax. The division cancels the factor in `forward`.
        scale = self.log_scale.exp()
        return (scale * cosines[:, None] + log_class_weights).logsumexp(2) / scale
