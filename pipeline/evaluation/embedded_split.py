"""Classification of some rows of a closed set with others as the support set, many times over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsl_models.interface import Features, FewShotModel
from pipeline.core.devices import disable_tf32
from pipeline.core.errors import DivergedError
from pipeline.data.batch_loader import BatchLoader
from pipeline.data.episodes import Indices
from pipeline.data.folds import Fold, expand_labels
from pipeline.data.images import get_inference_batch_size, to_device
from pipeline.evaluation.shot_correction import estimate_class_offsets, is_imbalanced
from pipeline.models import rejection
from pipeline.schemas.config import Config

if TYPE_CHECKING:
    from data_prep import Split

_CACHED_FEATURE_BATCH_SIZE = 64


class _EmbeddedRows(NamedTuple):
    as_support: Features
    as_query: Features
    descriptors: Tensor


class EmbeddedSplit:
    """A split as one model embeds it.

    Args:
        model: The model, which is put in eval mode.
        split: The images.
        config: The model's configuration.
        keeps_embeddings: Embed all rows once, instead of the requested ones in each call.

    Attributes:
        diagnostics: The model's diagnostics for the latest support set.
    """

    def __init__(
        self, model: FewShotModel, split: Split, config: Config, *, keeps_embeddings: bool = True
    ) -> None:
        self._model, self._split, self._config = model.eval(), split, config
        self._loader, self._labels = BatchLoader(model, split), expand_labels(split.counts)
        self._kept = self._embed_rows(np.arange(len(split))) if keeps_embeddings else None
        self.diagnostics: dict[str, float] = {}

    @torch.no_grad()
    @disable_tf32()
    def classify_rows(self, support_rows: Indices, query_rows: Indices) -> NDArray[np.float32]:
        """Return log-probabilities [queries, classes]. `support_rows` must cover every class.

        Raises:
            DivergedError: If a prediction is not finite.
        """
        model, device = self._model, self._loader.device
        support, labels = self._get_rows(support_rows), self._labels[support_rows]
        state = model.adapt(support.as_support, to_device(labels, device), len(self._split.classes))
        batch_size = self._get_batch_size()
        batches = np.split(query_rows, range(batch_size, len(query_rows), batch_size))
        scores = torch.cat([model.score(state, self._get_rows(rows).as_query) for rows in batches])
        if not all(tensor.isfinite().all() for tensor in (scores.amax(1), *state)):
            raise DivergedError("the model's predictions are not finite")
        self.diagnostics = model.diagnostics(state)
        scores = scores.float().cpu()
        if self._config.eval.corrects_unequal_shots and is_imbalanced(self._split.counts):
            offsets = estimate_class_offsets(
                model,
                self._config.model.head,
                labels,
                np.arange(len(labels)),
                support.as_support,
                lambda indices: self._get_rows(support_rows[indices]).as_query,
            )
            scores = (scores - offsets).log_softmax(1)
        return scores.numpy()

    def compute_max_similarity(self, support_rows: Indices, query_rows: Indices) -> Tensor | None:
        """Return the value [queries] that a `RejectionRule` thresholds, if the model has one."""
        if not rejection.supports_rejection(self._model):
            return None
        labels = torch.tensor(self._labels[support_rows])
        means = rejection.compute_class_means(self._get_rows(support_rows).descriptors, labels)
        return rejection.compute_max_similarity(self._get_rows(query_rows).descriptors, means)

    def _get_batch_size(self) -> int:
        if self._loader.uses_feature_cache:
            return _CACHED_FEATURE_BATCH_SIZE
        return get_inference_batch_size(self._split.size, self._loader.device)

    def _get_rows(self, rows: Indices) -> _EmbeddedRows:
        if self._kept is None:
            return self._embed_rows(rows)
        indices = to_device(rows, self._loader.device)
        return _EmbeddedRows(
            [tensor[indices] for tensor in self._kept.as_support],
            [tensor[indices] for tensor in self._kept.as_query],
            self._kept.descriptors[torch.from_numpy(rows)],
        )

    @torch.no_grad()
    @disable_tf32()
    def _embed_rows(self, rows: Indices) -> _EmbeddedRows:
        batch_size = self._get_batch_size()
        outputs = [
            rejection.embed_with_descriptors(self._model, self._loader.load_batch(batch))
            for batch in np.split(rows, range(batch_size, len(rows), batch_size))
        ]
        embeddings, descriptors = zip(*outputs, strict=True)
        as_support, as_query = (
            [torch.cat(layer) for layer in zip(*batches, strict=True)]
            for batches in zip(*embeddings, strict=True)
        )
        return _EmbeddedRows(as_support, as_query, torch.cat(descriptors))


def fit_out_of_fold_threshold(
    embedded: Sequence[EmbeddedSplit], folds: Sequence[Fold]
) -> float | None:
    """Return the rejection threshold for the held-out rows, or None if the models have no rule."""
    results = (s.compute_max_similarity(*fold) for s, fold in zip(embedded, folds, strict=True))
    similarities = [values for values in results if values is not None]
    return rejection.fit_threshold(torch.cat(similarities)) if similarities else None
