"""The head of Baseline++ (Chen et al., 2019)."""

import torch.nn.functional as F
from torch import Tensor

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    compute_class_weights,
    flatten_channels_last,
    l2_normalize,
    upcast_to_fp32,
)


class BaselinePlusPlusHead(Head):
    """Trains a new cosine classifier on each support set."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.inner_steps = options.inner_steps
        self.inner_lr = options.inner_lr

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized vectors [n, h * w * c]."""
        return l2_normalize(upcast_to_fp32(flatten_channels_last(feature_maps)))

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Fit L2-normalized classifier weights [way, d] by gradient descent from the class means.

        The loss is the sum over classes of the mean cross-entropy. Its gradient is computed in
        closed form, which is faster than autograd and also works in inference mode.
        """
        class_weights = compute_class_weights(labels, way, support.dtype)
        targets, sample_weights = F.one_hot(labels, way).T, class_weights.sum(0)
        scale = self.log_scale.exp()
        classifier = l2_normalize(class_weights @ support)
        for _ in range(self.inner_steps):
            logit_gradient = (scale * (classifier @ support.T)).softmax(0) - targets
            gradient = (logit_gradient * (scale * sample_weights)) @ support
            tangent_gradient = gradient - classifier * (gradient * classifier).sum(1, keepdim=True)
            classifier = l2_normalize(classifier - self.inner_lr * tangent_gradient)
        return [classifier]

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (classifier,) = state
        return queries @ classifier.T
