"""The rule that rejects an image as belonging to none of the support set's classes.

It compares descriptors, which are pooled backbone features, so it is the same for every head. The
head's probabilities are unsuitable: they sum to 1 however unlike every class the image is.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.interface import Embedding, FewShotModel, ModelInputs
from fsl_models.metric import MetricModel

KNOWN_REJECTION_RATE = 0.05
"""The fraction of the images of known classes that a fitted threshold rejects."""


class RejectionRule(NamedTuple):
    """Rejects an image whose cosine similarity to every class mean is below `threshold`."""

    class_means: Tensor
    """[classes, d]: unit vectors, in fp32 on the CPU."""
    threshold: float

    def find_unknown(self, descriptors: Tensor) -> Tensor:
        """Return whether each of `descriptors` [n, d] is rejected, as bool [n]."""
        return compute_max_similarity(descriptors, self.class_means) < self.threshold


def supports_rejection(model: FewShotModel) -> bool:
    """Return whether `model` has descriptors, which one that adapts its backbone lacks."""
    return isinstance(model, MetricModel)


def embed_with_descriptors(model: FewShotModel, inputs: ModelInputs) -> tuple[Embedding, Tensor]:
    """Return `model.embed(inputs)` and unit descriptors [n, d] on the CPU, from one forward pass.

    For a model without `supports_rejection`, d is 0.
    """
    if not isinstance(model, MetricModel):
        return model.embed(inputs), torch.empty(len(inputs), 0)
    feature_maps = model.run_backbone(inputs) if isinstance(inputs, Tensor) else inputs
    descriptors = F.normalize(feature_maps[-1].float().mean((2, 3)))
    return model.embed(feature_maps), descriptors.cpu()


def compute_class_means(descriptors: Tensor, labels: Tensor) -> Tensor:
    """Return the normalized mean [classes, d] of each class's `descriptors` [n, d]."""
    return F.normalize(_sum_by_index(descriptors, labels))


def compute_max_similarity(descriptors: Tensor, class_means: Tensor) -> Tensor:
    """Return the cosine similarity [n] of each descriptor to its nearest class mean."""
    return (descriptors @ class_means.T).amax(1)


def fit_threshold(similarities: Tensor) -> float:
    """Return the threshold for the `similarities` [n] of held-out images of known classes.

    A new image falls below the k-th smallest of n with probability k / (n + 1), which is what
    Weibull's quantile interpolates. With n below 19, the rate is 1 / (n + 1).
    """
    return float(np.quantile(similarities.numpy(), KNOWN_REJECTION_RATE, method="weibull"))


def fit_leave_one_out_threshold(
    descriptors: Tensor, labels: Tensor, groups: Tensor
) -> float | None:
    """Fit the threshold by leaving each group of copies out of its class mean.

    Args:
        descriptors: [n, d], of the support images.
        labels: [n].
        groups: [n], equal for copies of an image, which are in one class.

    Returns:
        None if no class has two groups.
    """
    is_scored = labels.bincount()[labels] > groups.bincount()[groups]
    if not is_scored.any():
        return None
    class_sums, group_sums = _sum_by_index(descriptors, labels), _sum_by_index(descriptors, groups)
    similarities = descriptors @ F.normalize(class_sums).T
    own_means = F.normalize(class_sums[labels] - group_sums[groups])
    similarities[torch.arange(len(labels)), labels] = (descriptors * own_means).sum(1)
    return fit_threshold(similarities[is_scored].amax(1))


def _sum_by_index(vectors: Tensor, indices: Tensor) -> Tensor:
    return vectors.new_zeros(int(indices.max()) + 1, vectors.shape[1]).index_add(
        0, indices, vectors
    )


def encode_rule(rule: RejectionRule | None) -> dict[str, Tensor]:
    """Return the entries that store `rule` in a safetensors file."""
    if rule is None:
        return {}
    threshold = torch.tensor(rule.threshold, dtype=torch.float64)
    return {"rejection.class_means": rule.class_means, "rejection.threshold": threshold}


def decode_rule(tensors: dict[str, Tensor]) -> RejectionRule | None:
    """Invert `encode_rule`. `tensors` may have other entries."""
    if "rejection.threshold" not in tensors:
        return None
    return RejectionRule(
        tensors["rejection.class_means"].cpu(), tensors["rejection.threshold"].item()
    )
