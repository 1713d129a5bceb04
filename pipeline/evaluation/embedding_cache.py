"""Embeddings for many episodes, computed as few times as a memory limit allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from fsl_models.interface import Embedding, Features, FewShotModel
from pipeline.data.batch_loader import BatchLoader
from pipeline.data.episodes import Indices
from pipeline.data.images import get_inference_batch_size, to_device

if TYPE_CHECKING:
    from data_prep import Split

_MIN_CACHE_BYTES = 2_000_000_000
_GPU_CACHE_FRACTION = 0.1
_MAX_SUPPORT_FRACTION = 0.8
_CACHED_FEATURE_BATCH_SIZE = 64


class CachedEmbeddings(NamedTuple):
    rows: Indices
    """The sorted row indices that `features` belong to."""
    features: Features

    def select_rows(self, rows: Indices) -> Features:
        """Return the features [*rows.shape, ...] of `rows`, which must all be cached."""
        indices = to_device(self.rows.searchsorted(rows.ravel()), self.features[0].device)
        return [
            tensor.index_select(0, indices).unflatten(0, rows.shape) for tensor in self.features
        ]


def get_cache_bytes(device: torch.device) -> int:
    """Return the memory that an evaluation may use for embeddings."""
    if device.type == "cpu":
        return _MIN_CACHE_BYTES
    _, total_bytes = torch.cuda.mem_get_info(device)
    return max(_MIN_CACHE_BYTES, int(_GPU_CACHE_FRACTION * total_bytes))


class Embedder:
    """Embeds the images of `split`. The model must be in eval mode, with gradients disabled."""

    def __init__(self, model: FewShotModel, split: Split) -> None:
        self._model, self._loader = model, BatchLoader(model, split)
        self.device = self._loader.device
        self.batch_size = get_inference_batch_size(split.size, self.device)
        if self._loader.uses_feature_cache:
            self.batch_size = _CACHED_FEATURE_BATCH_SIZE
        self._example = self.embed(np.arange(1))
        self.support_bytes_per_image = sum(tensor.nbytes for tensor in self._example.as_support)
        self.query_bytes_per_image = sum(tensor.nbytes for tensor in self._example.as_query)

    def embed(self, rows: Indices) -> Embedding:
        """Embed `rows` as one batch."""
        return self._model.embed(self._loader.load_batch(rows))

    def iter_batches(self, rows: Indices) -> Iterator[Embedding]:
        """Embed `rows` in order, `batch_size` at a time."""
        for start in range(0, len(rows), self.batch_size):
            yield self.embed(rows[start : start + self.batch_size])

    def iter_chunks(
        self, support_rows: Indices, query_rows: Indices, cache_bytes: int
    ) -> Iterator[tuple[range, CachedEmbeddings, CachedEmbeddings]]:
        """Yield `(episode_range, support_embeddings, query_embeddings)` within `cache_bytes`.

        If all embeddings fit, each image is embedded once. Otherwise the support's embeddings
        stay in memory while the queries are streamed, so an image can be embedded twice. Each
        query is in exactly one chunk, and each chunk overwrites the previous one's tensors.

        Args:
            support_rows: [episodes, way * shot].
            query_rows: [episodes, way * query].
            cache_bytes: The memory limit. One episode is always kept, whatever its size.
        """
        cache_bytes = cache_bytes if self._model.has_cacheable_embeddings else 0
        support_bytes, query_bytes = self.support_bytes_per_image, self.query_bytes_per_image
        rows = np.union1d(support_rows, query_rows)
        if len(rows) * (support_bytes + query_bytes) <= cache_bytes:
            buffer = self._allocate_buffer(len(rows), len(rows))
            self._fill_buffer(buffer, rows)
            support, queries = (CachedEmbeddings(rows, features) for features in buffer)
            yield range(len(support_rows)), support, queries
            return
        support_capacity = min(
            len(np.unique(support_rows)), int(_MAX_SUPPORT_FRACTION * cache_bytes) // support_bytes
        )
        query_capacity = min(
            len(rows), (cache_bytes - support_capacity * support_bytes) // query_bytes
        )
        support_capacity = max(support_capacity, support_rows.shape[1])
        query_capacity = max(query_capacity, query_rows.shape[1])
        buffer = self._allocate_buffer(support_capacity, query_capacity)
        for episode_range in _group_episodes(support_rows, support_capacity):
            support = CachedEmbeddings(np.unique(support_rows[episode_range]), buffer.as_support)
            self._fill_buffer(Embedding(buffer.as_support, []), support.rows)
            rows = np.unique(query_rows[episode_range])
            for chunk in np.split(rows, range(query_capacity, len(rows), query_capacity)):
                self._fill_buffer(Embedding([], buffer.as_query), chunk)
                yield episode_range, support, CachedEmbeddings(chunk, buffer.as_query)

    def iter_episode_groups(
        self, rows: Indices, cache_bytes: int
    ) -> Iterator[tuple[range, CachedEmbeddings, CachedEmbeddings]]:
        """Like `iter_chunks`, but with both kinds of features for all `rows` [episodes, n].

        Each episode is in exactly one group.
        """
        image_bytes = self.support_bytes_per_image + self.query_bytes_per_image
        capacity = max(rows.shape[1], min(len(np.unique(rows)), cache_bytes // image_bytes))
        buffer = self._allocate_buffer(capacity, capacity)
        for episode_range in _group_episodes(rows, capacity):
            self._fill_buffer(buffer, group_rows := np.unique(rows[episode_range]))
            support, queries = (CachedEmbeddings(group_rows, features) for features in buffer)
            yield episode_range, support, queries

    def _allocate_buffer(self, support_count: int, query_count: int) -> Embedding:
        return Embedding(
            [t.new_empty(support_count, *t.shape[1:]) for t in self._example.as_support],
            [t.new_empty(query_count, *t.shape[1:]) for t in self._example.as_query],
        )

    def _fill_buffer(self, buffer: Embedding, rows: Indices) -> None:
        """Embed `rows` into the start of `buffer`, skipping a role whose list is empty."""
        for index, embedding in enumerate(self.iter_batches(rows)):
            start = index * self.batch_size
            for targets, features in zip(buffer, embedding, strict=True):
                for target, values in zip(targets, features, strict=False):
                    target[start : start + len(values)] = values


def _group_episodes(rows: Indices, capacity: int) -> Iterator[range]:
    """Yield maximal ranges of episodes that use at most `capacity` distinct `rows`."""
    start, used_rows = 0, set[int]()
    for index, episode_rows in enumerate(rows.tolist()):
        used_rows.update(episode_rows)
        if len(used_rows) > capacity:
            yield range(start, index)
            start, used_rows = index, set(episode_rows)
    yield range(start, len(rows))
