"""The head of LMPNet, the local descriptor-based multi-prototype network (Huang et al., 2021)."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.heads.local_prototypes import LocalPrototypeHead, compute_mean_pairwise_cosine
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import autocast_like, class_means, to_descriptors

# With the paper's initialization every gate is near 0.5, so all prototypes collapse to the class
# mean. With large weights and a negative bias, each gate selects a few different descriptors.
_SHARP_WEIGHT_NORM = 4.0
_SHARP_BIAS = -3.0


class LMPNetHead(LocalPrototypeHead):
    """Builds each prototype as a sum of a class's descriptors, weighted by a sigmoid gate."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.diversity_weight = options.diversity if options.prototypes > 1 else 0.0
        use_sharp_gates = options.gates == "sharp"
        self.gates = nn.Linear(channels, options.prototypes, bias=use_sharp_gates)
        if use_sharp_gates:
            nn.init.normal_(self.gates.weight, std=_SHARP_WEIGHT_NORM / math.sqrt(channels))
            nn.init.constant_(self.gates.bias, _SHARP_BIAS)

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return each image's gate-weighted sums of descriptors, [n, prototypes, c]."""
        descriptors = to_descriptors(feature_maps)
        with autocast_like(feature_maps):
            gate_values: Tensor = self.gates(descriptors).sigmoid()
        return gate_values.mT @ descriptors

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Compute L2-normalized prototypes [prototypes, way, c].

        The paper sums over a class's images. After normalization, that equals their mean.
        """
        return [F.normalize(class_means(support, labels, way), dim=2).transpose(0, 1)]

    def penalty(self, state: AdaptedState) -> Tensor | float:
        """Return `model.diversity` times the mean cosine between prototypes of the same class."""
        if not self.diversity_weight:
            return 0.0
        return self.diversity_weight * compute_mean_pairwise_cosine(state[0])
