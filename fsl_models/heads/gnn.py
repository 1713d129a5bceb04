"""The head of the few-shot graph neural network (Garcia and Bruna, 2018)."""

from itertools import pairwise
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import LOG_ZERO, autocast_like, map_in_chunks, upcast_to_fp32

_EDGE_HIDDEN_SIZES = (192, 192, 96, 96)
_LAYER_COUNT = 2
# The number of channels that each layer appends to a node's features and label features.
_FEATURE_GROWTH = 48
_LABEL_FEATURE_GROWTH = 8
_NEGATIVE_SLOPE = 0.01


class Nodes(NamedTuple):
    """The states of n graph nodes, one per image."""

    features: Tensor
    """Image features [n, d]."""
    label_features: Tensor
    """Per-class features [n, way, e]. Channel 0 is the one-hot label, or zero for a query.

    All classes share the weights that transform them, so the head works with any way.
    """


class _EdgeMLP(nn.Sequential):
    """Scores an edge from its nodes' absolute feature difference and whether their labels match."""

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        for in_features, out_features in pairwise((feature_size + 1, *_EDGE_HIDDEN_SIZES)):
            linear = nn.Linear(in_features, out_features)
            nn.init.kaiming_normal_(linear.weight)
            self.extend(nn.Sequential(linear, nn.LeakyReLU(_NEGATIVE_SLOPE)))
        self.append(nn.Linear(_EDGE_HIDDEN_SIZES[-1], 1, bias=False))

    def compute_adjacency(self, nodes: Nodes, support: Nodes) -> Tensor:
        """Compute edge weights [nodes, support nodes] without self-loops. Each row sums to one."""
        feature_size, one_hot = nodes.features.shape[1], support.label_features[:, :, 0]
        same_label = (nodes.label_features[:, :, 0] @ one_hot.T).to(nodes.features.dtype)

        def compute_logits(rows: Tensor) -> Tensor:
            differences = (rows[:, None, :feature_size] - support.features).abs()
            with autocast_like(differences):
                edge_inputs = torch.cat([differences, rows[:, feature_size:, None]], 2)
                return upcast_to_fp32(self(edge_inputs)[:, :, 0])

        # One tensor, so that both are split into the same chunks.
        rows = torch.cat([nodes.features, same_label], 1)
        elements_per_row = len(one_hot) * max(feature_size, *_EDGE_HIDDEN_SIZES)
        logits = map_in_chunks(compute_logits, rows, elements_per_row)
        if nodes is support:
            logits = logits + LOG_ZERO * torch.eye(len(logits), device=logits.device)
        # Divide each weight by the shot of its class, so that larger classes are not favored.
        return (logits - (one_hot @ one_hot.sum(0)).log()).softmax(1)


def _concatenate_messages(node_values: Tensor, adjacency: Tensor, support_values: Tensor) -> Tensor:
    """Append the weighted mean of `support_values` to `node_values`, doubling the last axis."""
    return torch.cat(
        [
            upcast_to_fp32(node_values),
            torch.tensordot(adjacency, upcast_to_fp32(support_values), 1),
        ],
        -1,
    )


class _MessagePassingLayer(nn.Module):
    """Aggregates messages from the support nodes, and appends new channels to each node."""

    def __init__(self, feature_size: int, label_feature_size: int) -> None:
        super().__init__()
        # These names are state_dict keys. `evidence` transforms the label features.
        self.edges = _EdgeMLP(feature_size)
        self.features = nn.Linear(2 * feature_size, _FEATURE_GROWTH)
        self.evidence = nn.Linear(2 * label_feature_size, _LABEL_FEATURE_GROWTH)

    def forward(self, nodes: Nodes, support: Nodes) -> Nodes:
        adjacency = self.edges.compute_adjacency(nodes, support)

        def append_channels(linear: nn.Linear, values: Tensor, support_values: Tensor) -> Tensor:
            inputs = _concatenate_messages(values, adjacency, support_values)
            new_channels = F.leaky_relu(linear(inputs), _NEGATIVE_SLOPE)
            return torch.cat([values, new_channels.to(values.dtype)], -1)

        return Nodes(
            append_channels(self.features, nodes.features, support.features),
            append_channels(self.evidence, nodes.label_features, support.label_features),
        )


class GNNHead(Head):
    """Propagates labels from the support nodes to each query node along learned edges.

    Queries receive messages but send none, so the support nodes are computed once, in `adapt`.
    """

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        input_sizes = [
            (channels + depth * _FEATURE_GROWTH, 1 + depth * _LABEL_FEATURE_GROWTH)
            for depth in range(_LAYER_COUNT + 1)
        ]
        feature_size, label_feature_size = input_sizes.pop()
        self.layers = nn.ModuleList(_MessagePassingLayer(*sizes) for sizes in input_sizes)
        self.edges = _EdgeMLP(feature_size)
        self.readout = nn.Linear(2 * label_feature_size, 1, bias=False)
        # This input is the total edge weight to a class's support nodes: a useful initial score.
        self.readout.weight.data[0, label_feature_size] = 1

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Apply global average pooling and layer norm, giving [n, c]."""
        return F.layer_norm(feature_maps.mean((2, 3)), feature_maps.shape[1:2])

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute the support nodes after the last layer."""
        one_hot = upcast_to_fp32(F.one_hot(labels, way)[:, :, None].to(support.dtype))
        nodes = Nodes(support, one_hot)
        for layer in self.layers:
            nodes = layer(nodes, nodes)
        return list(nodes)

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        support = Nodes(*state)
        way = support.label_features.shape[1]
        nodes = Nodes(queries, support.label_features.new_zeros(queries.shape[0], way, 1))
        for layer in self.layers:
            # Layers only append channels, so this layer's support input is a prefix of the state.
            layer_support = Nodes(
                support.features[..., : nodes.features.shape[-1]],
                support.label_features[..., : nodes.label_features.shape[-1]],
            )
            nodes = layer(nodes, layer_support)
        adjacency = self.edges.compute_adjacency(nodes, support)
        inputs = _concatenate_messages(nodes.label_features, adjacency, support.label_features)
        return cast("Tensor", self.readout(inputs))[:, :, 0]
