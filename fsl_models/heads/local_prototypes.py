"""The multi-prototype similarity that the LMPNet and k-means heads share."""

from torch import Tensor

from fsl_models.heads.base import Head
from fsl_models.heads.best_match import compute_best_matches
from fsl_models.interface import AdaptedState
from fsl_models.tensors import l2_normalize, to_descriptors, upcast_to_fp32


class LocalPrototypeHead(Head):
    """Scores a class by the cosine of each query descriptor to the class's nearest prototype.

    A subclass's `adapt` returns L2-normalized prototypes [prototypes per class, way, c].
    """

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized descriptors [n, h * w, c]."""
        return l2_normalize(to_descriptors(feature_maps))

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (prototypes,) = state
        cosines = upcast_to_fp32(compute_best_matches(prototypes.to(queries.dtype), queries))
        return (cosines.mean(2) if self.use_mean else cosines.sum(2)).T

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Add `prototype_diversity`: one minus the mean pairwise cosine, so 0 means collapse."""
        (prototypes,) = state
        diversity = 0.0
        if len(prototypes) > 1:
            diversity = 1 - compute_mean_pairwise_cosine(prototypes).item()
        return super().diagnostics(state) | {"prototype_diversity": diversity}


def compute_mean_pairwise_cosine(prototypes: Tensor) -> Tensor:
    """Average the cosine over all pairs of different prototypes of the same class.

    Args:
        prototypes: L2-normalized prototypes [at least 2, way, c].
    """
    count = len(prototypes)
    # The squared norm of their sum adds up all count * count cosines, of which `count` are 1.
    return (prototypes.sum(0).square().sum(1).mean() - count) / (count * (count - 1))
