"""Adapting a saved model to a support set."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsl_models.interface import AdaptedState, Features, FewShotModel
from pipeline.core.devices import disable_tf32
from pipeline.data.episodes import Indices
from pipeline.evaluation.shot_correction import estimate_class_offsets, is_imbalanced
from pipeline.models import rejection
from pipeline.models.adapted_support import AdaptedSupport, get_backend
from pipeline.prediction.pixel_embedder import PixelEmbedder, concatenate_batches
from pipeline.schemas.adapted_support import SupportSummary
from pipeline.schemas.support_set import SupportSet


class Adaptation(NamedTuple):
    """The result of adapting a model to a support set."""

    state: AdaptedState
    class_offsets: Tensor
    """[classes], fp32 on the CPU: subtracted from the scores. Zero for a balanced support set."""
    rejection_rule: rejection.RejectionRule | None = None
    """None if the method or the support set allows none."""


def convert_stored_state(embedder: PixelEmbedder, support: AdaptedSupport) -> AdaptedState:
    """Return the state on the embedder's device, with the dtypes that `score` expects there."""
    if support.backend == get_backend(embedder.model):
        return [tensor.to(embedder.device) for tensor in support.state]
    # Each method chooses which tensors follow the precision, so adapt a dummy task to see.
    way = embedder.model.fixed_way or 2
    pixels = np.random.default_rng(0).integers(0, 256, (way, *embedder.image_shape), np.uint8)
    names = list(map(str, range(way)))
    templates = compute_adaptation(embedder, SupportSet(names, np.arange(way), pixels)).state
    pairs = zip(support.state, templates, strict=True)
    return [tensor.to(template.device, template.dtype) for tensor, template in pairs]


@torch.no_grad()
@disable_tf32()
def compute_adaptation(embedder: PixelEmbedder, support: SupportSet) -> Adaptation:
    """Adapt the model to `support`, and fit the class offsets and the rejection rule."""

    def embed_queries(indices: Indices) -> Features:
        batches = embedder.embed_batches(support.pixels[indices])
        return concatenate_batches([embedding.as_query for embedding, _ in batches])

    batches = [(e.as_support, vectors) for e, vectors in embedder.embed_support(support.pixels)]
    features = concatenate_batches([batch_features for batch_features, _ in batches])
    rule = _fit_rejection_rule(
        embedder.model, support, torch.cat([vectors for _, vectors in batches])
    )
    del batches
    class_offsets = torch.zeros(len(support.classes))
    config = embedder.metadata.config
    if is_imbalanced(support.shot_counts) and config.eval.corrects_unequal_shots:
        # Sorted by content, so that the result does not depend on the order of the files.
        order = np.lexsort(support.image_digests.T)
        class_offsets = estimate_class_offsets(
            embedder.model, config.model.head, support.labels, order, features, embed_queries
        )
    labels = torch.tensor(support.labels, device=embedder.device)
    state = embedder.model.adapt(features, labels, len(support.classes))
    return Adaptation(state, class_offsets, rule)


def _fit_rejection_rule(
    model: FewShotModel, support: SupportSet, descriptors: Tensor
) -> rejection.RejectionRule | None:
    if not rejection.supports_rejection(model):
        return None
    labels, threshold = torch.tensor(support.labels), support.rejection_threshold
    if threshold is None:
        groups = torch.tensor(support.find_groups())
        threshold = rejection.fit_leave_one_out_threshold(descriptors, labels, groups)
    if threshold is None:
        return None
    return rejection.RejectionRule(rejection.compute_class_means(descriptors, labels), threshold)


def explain_missing_rule(embedder: PixelEmbedder, support: SupportSet | SupportSummary) -> str:
    """Return why an adaptation to `support` has no rejection rule, and the remedy."""
    if not rejection.supports_rejection(embedder.model):
        return (
            f"model.head={embedder.metadata.config.model.head} adapts its backbone, so it has no "
            "fixed features to compare. Use a model with another head"
        )
    if isinstance(support, SupportSet) or support.shot_counts.max() < 2:
        return (
            "the threshold is fitted on held-out support images, and no class has two "
            "different ones. Add support images"
        )
    return (
        "the model was stored without a threshold. Use the best/ directory of its run, or "
        "pass the support set again"
    )
