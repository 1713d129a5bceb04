"""Refinement of an adapted state with unlabelled images, by one step of soft k-means.

The images are not the queries, so each prediction stays independent of the other queries.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.interface import AdaptedState, Embedding, Features, FewShotModel
from fsl_models.metric import MetricModel
from fsl_models.tensors import class_means, l2_normalize, upcast_to_fp32


class UnlabelledSums(NamedTuple):
    """What a set of unlabelled images adds to the classes."""

    features: list[Tensor]
    """For each layer, the weighted sums [way, ...] or, for `descriptors`, [prototypes, way, c]."""
    weights: Tensor
    """[way]: the sum of the images' weights."""

    def subtract(self, subset: "UnlabelledSums") -> "UnlabelledSums":
        """Return the sums without those of a `subset` of the images."""
        pairs = zip(self.features, subset.features, strict=True)
        return UnlabelledSums(
            [total - part for total, part in pairs], self.weights - subset.weights
        )


def refine_state(
    model: FewShotModel,
    state: AdaptedState,
    support: Features,
    labels: Tensor,
    unlabelled: Iterable[Embedding],
    method: str,
    class_offsets: Tensor | float = 0.0,
) -> AdaptedState:
    """Add each unlabelled image to each class, weighted by the model's probability for it.

    Args:
        model: A model in eval mode, whose head has `method` among its `refinements`.
        state: The result of `model.adapt` for `support` and `labels`.
        support: The `as_support` features of n labelled images.
        labels: Their labels [n].
        unlabelled: At least one batch of embedded images. One batch is in memory at a time.
        method: `means` updates each class's mean feature (Ren et al., 2018). `descriptors` moves
            each local prototype toward the unlabelled descriptors that are nearest to it.
        class_offsets: [way], subtracted from the scores before they become probabilities.

    Returns:
        A state for `model.score`.
    """
    sums = sum_unlabelled(model, state, unlabelled, method, class_offsets)
    return apply_unlabelled_sums(model, state, support, labels, sums, method)


def sum_unlabelled(
    model: FewShotModel,
    state: AdaptedState,
    unlabelled: Iterable[Embedding],
    method: str,
    class_offsets: Tensor | float,
) -> UnlabelledSums:
    """Perform the first half of `refine_state`, which describes the arguments."""
    assert isinstance(model, MetricModel)
    head_states = model.split_state(state)
    sums = [torch.zeros(()) for _ in head_states]
    total_weights = torch.zeros(())
    for batch in unlabelled:
        weights = (model.score(state, batch.as_query) - class_offsets).softmax(1)
        total_weights = total_weights + weights.sum(0)
        for index, (_, head_state) in enumerate(head_states):
            if method == "means":
                features = upcast_to_fp32(batch.as_support[index])
                sums[index] = sums[index] + torch.tensordot(weights.T, features, 1)
            else:
                descriptors = upcast_to_fp32(batch.as_query[index])
                sums[index] = sums[index] + _sum_by_prototype(head_state[0], descriptors, weights)
    return UnlabelledSums(sums, total_weights)


def apply_unlabelled_sums(
    model: FewShotModel,
    state: AdaptedState,
    support: Features,
    labels: Tensor,
    unlabelled: UnlabelledSums,
    method: str,
) -> AdaptedState:
    """Perform the second half of `refine_state`, on the result of `sum_unlabelled`."""
    (sums, total_weights), shots = unlabelled, labels.bincount()
    if method == "descriptors":
        # A labelled image gives each of its class's prototypes an equal part of its descriptors.
        return [
            l2_normalize(prototypes * shots[:, None] / len(prototypes) + descriptor_sums)
            for prototypes, descriptor_sums in zip(state, sums, strict=True)
        ]
    way, means = len(shots), []
    for features, unlabelled_sums in zip(support, sums, strict=True):
        shape = (way, *[1] * (features.ndim - 1))
        all_sums = shots.view(shape) * class_means(features, labels, way) + unlabelled_sums
        means.append(all_sums / (shots + total_weights).view(shape))
    return model.adapt(means, torch.arange(way, device=labels.device), way)


def _sum_by_prototype(prototypes: Tensor, descriptors: Tensor, weights: Tensor) -> Tensor:
    """In every class, add each descriptor to its nearest prototype, with its image's weight.

    Args:
        prototypes: Unit vectors [prototypes, way, c].
        descriptors: Unit vectors [images, positions, c].
        weights: [images, way]. An image's weight is divided equally among its positions.

    Returns:
        [prototypes, way, c].
    """
    points, position_count, sums = descriptors.flatten(0, 1), descriptors.shape[1], []
    for class_prototypes, class_weights in zip(prototypes.unbind(1), weights.T, strict=True):
        nearest = (points @ class_prototypes.T).argmax(1)
        point_weights = (class_weights / position_count).repeat_interleave(position_count)
        # A product instead of `index_add`, whose order of summation varies on a GPU.
        sums.append((F.one_hot(nearest, len(prototypes)).T * point_weights) @ points)
    return torch.stack(sums, 1)
