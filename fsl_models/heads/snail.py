"""The head of SNAIL, the simple neural attentive meta-learner (Mishra et al., 2018).

Every layer is causal, so the support's part of the sequence is computed once for all queries.
"""

import math
from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.errors import check_fixed_way
from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import upcast_to_fp32

# The key size of each attention block. Its value size is half of that.
_KEY_SIZES = (64, 256, 512)
_FILTER_COUNT = 128


class DenseBlock(nn.Module):
    """A gated causal convolution with kernel size 2, whose output is appended to its input."""

    def __init__(self, in_features: int, dilation: int) -> None:
        super().__init__()
        self.dilation, self.out_features = dilation, in_features + _FILTER_COUNT
        # The kernel's two taps. Each computes the filters and their gates.
        self.current = nn.Linear(in_features, 2 * _FILTER_COUNT)
        self.earlier = nn.Linear(in_features, 2 * _FILTER_COUNT, bias=False)

    def encode_support(self, items: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the new features of `items` [n, d], and what a query at position n needs."""
        # Row t is the contribution of item t - dilation, for t up to n.
        shifted = F.pad(self.earlier(items), (0, 0, self.dilation, 0))[: len(items) + 1]
        return _apply_gate(self.current(items) + shifted[:-1]), [shifted[-1]]

    def encode_queries(self, queries: Tensor, state: Iterator[Tensor]) -> Tensor:
        """Return the new features of `queries` [q, d], consuming this block's part of `state`."""
        return _apply_gate(self.current(queries) + next(state))


def _apply_gate(activations: Tensor) -> Tensor:
    filters, gates = activations.chunk(2, 1)
    return filters.tanh() * gates.sigmoid()


class AttentionBlock(nn.Module):
    """Causal attention, whose output is appended to its input. A query does not attend to itself.

    Args:
        in_features: The size of an item, which starts with its embedding and its one-hot label.
        key_size: The size of the keys.
        channels: The size of the embedding.
        way: The size of the label.
    """

    def __init__(self, in_features: int, key_size: int, channels: int, way: int) -> None:
        super().__init__()
        self.out_features = in_features + key_size // 2
        self.query = nn.Linear(in_features, key_size)
        self.key = nn.Linear(in_features, key_size, bias=False)
        self.value = nn.Linear(in_features, key_size // 2)
        # From a random start, accuracy stays at chance for thousands of episodes. This start
        # attends to similar embeddings, and reads their labels.
        with torch.no_grad():
            deviation = (channels * math.sqrt(key_size / _KEY_SIZES[0])) ** -0.5
            self.query.weight[:, :channels] = self.key.weight[:, :channels].normal_(std=deviation)
            self.value.weight[:, channels : channels + way].normal_()

    def encode_support(self, items: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the new features of `items` [n, d], and their scaled keys and their values."""
        keys, values = self.key(items) / math.sqrt(self.key.out_features), self.value(items)
        logits = self.query(items) @ keys.T
        is_later = torch.ones(logits.shape, dtype=torch.bool, device=logits.device).triu(1)
        return logits.masked_fill(is_later, -math.inf).softmax(1) @ values, [keys, values]

    def encode_queries(self, queries: Tensor, state: Iterator[Tensor]) -> Tensor:
        """Return the new features of `queries` [q, d], consuming this block's part of `state`."""
        keys, values = next(state), next(state)
        logits: Tensor = self.query(queries) @ keys.T
        return logits.softmax(1) @ values


class SNAILHead(Head):
    """Reads the labeled support as a sequence, followed by one query, and outputs its label."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        way = options.task_way
        # ceil(log2(length)), for a sequence of way * shot support items and one query.
        depth = (way * options.task_shot).bit_length()
        blocks: list[AttentionBlock | DenseBlock] = []
        for key_size in _KEY_SIZES:
            for exponent in range(1, depth + 1) if blocks else ():
                blocks.append(DenseBlock(blocks[-1].out_features, 2**exponent))
            in_features = blocks[-1].out_features if blocks else channels + way
            blocks.append(AttentionBlock(in_features, key_size, channels, way))
        self.blocks = nn.ModuleList(blocks)
        self.readout = nn.Linear(blocks[-1].out_features, way)

    def _list_blocks(self) -> list[AttentionBlock | DenseBlock]:
        return cast("list[AttentionBlock | DenseBlock]", list(self.blocks))

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return the spatial means [n, c]."""
        return upcast_to_fp32(feature_maps).mean((2, 3))

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Run the sequence of the support, in its given order, and collect each block's state."""
        check_fixed_way("snail", self.readout.out_features, way)
        items, state = torch.cat([support, F.one_hot(labels, way).to(support.dtype)], 1), []
        for block in self._list_blocks():
            features, block_state = block.encode_support(items)
            items = torch.cat([items, features], 1)
            state += block_state
        return state

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        items, remaining_state = F.pad(queries, (0, self.readout.out_features)), iter(state)
        for block in self._list_blocks():
            items = torch.cat([items, block.encode_queries(items, remaining_state)], 1)
        logits: Tensor = self.readout(items)
        return logits
