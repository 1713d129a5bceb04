"""A model's scores on semi-supervised episodes, before and after refinement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from fsl_models.interface import Embedding, FewShotModel
from fsl_models.refinement import refine_state
from pipeline.core.devices import disable_tf32
from pipeline.core.errors import DivergedError
from pipeline.data.episodes import make_episode_labels
from pipeline.data.images import to_device
from pipeline.data.unlabelled_episodes import UnlabelledEpisodes
from pipeline.evaluation.embedding_cache import Embedder, get_cache_bytes
from pipeline.evaluation.scores import EpisodeScore

if TYPE_CHECKING:
    from data_prep import Split


@torch.no_grad()
@disable_tf32()
def score_with_unlabelled(
    model: FewShotModel,
    split: Split,
    sample: UnlabelledEpisodes,
    methods: Sequence[str],
    cache_bytes: int | None = None,
) -> list[EpisodeScore]:
    """Return the score with the labelled support alone, and then with each of `methods`.

    Args:
        model: The model, which is put in eval mode.
        split: The images that `sample` indexes.
        sample: The episodes.
        methods: Methods of `refine_state` that the model's head supports.
        cache_bytes: The memory limit for embeddings. The default depends on the device.

    Raises:
        DivergedError: If a prediction is not finite.
    """
    (episodes, unlabelled_rows), embedder = sample, Embedder(model.eval(), split)
    support_labels, query_labels = make_episode_labels(episodes.shape)
    support_rows, query_rows = np.split(episodes.rows, [len(support_labels)], axis=1)
    labels = to_device(support_labels, embedder.device)
    predictions = np.empty((1 + len(methods), *query_rows.shape), np.int64)
    all_rows = np.hstack([episodes.rows, unlabelled_rows])
    groups = embedder.iter_episode_groups(all_rows, cache_bytes or get_cache_bytes(embedder.device))
    for episode_range, as_support, as_query in groups:
        for index in episode_range:
            support, rows = as_support.select_rows(support_rows[index]), unlabelled_rows[index]
            batches = [Embedding(as_support.select_rows(rows), as_query.select_rows(rows))]
            state = model.adapt(support, labels, episodes.shape.way, episodes.shape.shot)
            refined = [refine_state(model, state, support, labels, batches, m) for m in methods]
            queries = as_query.select_rows(query_rows[index])
            scores, argmax = torch.stack([model.score(s, queries) for s in (state, *refined)]).max(
                2
            )
            if not scores.isfinite().all():
                raise DivergedError("the model's predictions are not finite")
            predictions[:, index] = argmax.cpu().numpy()
    return [
        EpisodeScore(split.name, split.classes, 100 * (p == query_labels).mean(1), episodes, p)
        for p in predictions
    ]
