"""A model's predictions on many episodes, or on one task of any shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsl_models.interface import AdaptedState, Features, FewShotModel
from pipeline.core.devices import disable_tf32
from pipeline.core.errors import DivergedError
from pipeline.data.episodes import Episodes, Indices, make_episode_labels
from pipeline.data.images import to_device
from pipeline.evaluation.embedding_cache import (
    Embedder,
    get_cache_bytes,
)
from pipeline.schemas.options import EpisodeShape

if TYPE_CHECKING:
    from data_prep import Split

# The embeddings that one batch of episodes gathers on a GPU.
_GPU_BATCH_BYTES = 500_000_000


class EvaluationOutput(NamedTuple):
    accuracies: NDArray[np.float64]
    """[episodes], in percent."""
    diagnostics: dict[str, float]
    """The model's diagnostics on the last episode."""
    predictions: Indices
    """[episodes, way * query]: the predicted label of each query."""


@torch.no_grad()
@disable_tf32()
def evaluate_episodes(
    model: FewShotModel,
    split: Split,
    episodes: Episodes,
    cache_bytes: int | None = None,
    episode_batch_size: int | None = None,
) -> EvaluationOutput:
    """Classify the queries of `episodes`.

    Args:
        model: The model, which is put in eval mode.
        split: The images that `episodes` index.
        episodes: The episodes.
        cache_bytes: The memory limit for embeddings. The default depends on the device.
        episode_batch_size: How many episodes are scored in one call. The default is 1 on a CPU,
            whose cache holds no more, and as many as fit a fixed amount of memory on a GPU.

    Raises:
        DivergedError: If a prediction is not finite.
    """
    embedder, shape = Embedder(model.eval(), split), episodes.shape
    device = embedder.device
    cache_bytes = get_cache_bytes(device) if cache_bytes is None else cache_bytes
    batch_size = episode_batch_size or _get_episode_batch_size(model, embedder, shape)
    support_labels, query_labels = make_episode_labels(shape)
    support_rows, query_rows = np.split(episodes.rows, [len(support_labels)], axis=1)
    # With an episode's queries sorted by row, those in one chunk are a contiguous slice.
    query_order = query_rows.argsort(1)
    query_rows, labels = np.sort(query_rows, 1), to_device(support_labels, device)
    top_scores = torch.zeros(query_order.size, device=device)
    top_labels = torch.zeros_like(top_scores, dtype=torch.int64)

    def adapt_to_support(support: Features) -> AdaptedState:
        return model.adapt(support, labels, shape.way, shape.shot)

    def score_episode(support: Features, queries: Features) -> Tensor:
        return model.score(adapt_to_support(support), queries)

    for chunk, support, queries in embedder.iter_chunks(support_rows, query_rows, cache_bytes):
        for batch, columns in _iter_episode_batches(query_rows, chunk, queries.rows, batch_size):
            support_features = support.select_rows(support_rows[batch])
            query_features = queries.select_rows(query_rows[batch[..., None], columns])
            score = torch.func.vmap(score_episode) if batch.ndim else score_episode
            scores, argmax = score(support_features, query_features).flatten(0, -2).max(1)
            positions = (batch[..., None] * query_rows.shape[1] + columns).ravel()
            targets = to_device(positions, device)
            top_scores.index_copy_(0, targets, scores.float())
            top_labels.index_copy_(0, targets, argmax)
    state = adapt_to_support(support.select_rows(support_rows[batch.max()]))
    _check_finite(top_scores, *state)
    sorted_predictions = top_labels.cpu().numpy().reshape(query_order.shape)
    predictions = np.take_along_axis(sorted_predictions, query_order.argsort(1), 1)
    accuracies = 100 * (predictions == query_labels).sum(1) / len(query_labels)
    return EvaluationOutput(accuracies, model.diagnostics(state), predictions)


def _get_episode_batch_size(model: FewShotModel, embedder: Embedder, shape: EpisodeShape) -> int:
    if embedder.device.type == "cpu" or not model.supports_vmap:
        return 1
    support_bytes = shape.shot * embedder.support_bytes_per_image
    episode_bytes = shape.way * (support_bytes + shape.query * embedder.query_bytes_per_image)
    return max(1, _GPU_BATCH_BYTES // episode_bytes)


def _iter_episode_batches(
    query_rows: Indices, chunk: range, cached_rows: Indices, batch_size: int
) -> Iterator[tuple[Indices, Indices]]:
    """Yield the episodes of `chunk` that have queries among `cached_rows`, and those queries.

    Args:
        query_rows: [all episodes, queries], sorted within each episode.
        chunk: The episodes to consider.
        cached_rows: A sorted, gapless part of the rows that `chunk` uses.
        batch_size: The maximum number of episodes in a batch.

    Yields:
        Episode indices [batch] and columns of `query_rows` [batch, n], where an episode with
        fewer than n cached queries repeats its last. A single episode has no batch dimension.
    """
    starts = (query_rows[chunk] < cached_rows[0]).sum(1)
    ends = (query_rows[chunk] <= cached_rows[-1]).sum(1)
    indices = np.flatnonzero(starts < ends)
    for offset in range(0, len(indices), batch_size):
        batch = indices[offset : offset + batch_size]
        columns = starts[batch, None] + np.arange((ends[batch] - starts[batch]).max())
        columns = np.minimum(columns, ends[batch, None] - 1)
        episodes = chunk.start + batch
        yield (episodes, columns) if len(batch) > 1 else (episodes.squeeze(), columns[0])


@torch.no_grad()
@disable_tf32()
def classify_queries(
    model: FewShotModel,
    split: Split,
    support_rows: Indices,
    support_labels: Indices,
    query_rows: Indices,
) -> tuple[Tensor, dict[str, float]]:
    """Return log-probabilities [queries, all classes of `split`] on the CPU, and diagnostics."""
    embedder = Embedder(model.eval(), split)
    batches = [embedding.as_support for embedding in embedder.iter_batches(support_rows)]
    support = [torch.cat(layer) for layer in zip(*batches, strict=True)]
    state = model.adapt(support, to_device(support_labels, embedder.device), len(split.classes))
    scores = torch.cat([model.score(state, e.as_query) for e in embedder.iter_batches(query_rows)])
    _check_finite(scores.amax(1), *state)
    return scores.float().cpu(), model.diagnostics(state)


def _check_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergedError("the model's predictions are not finite")
