"""The measured cost of a space's models, which the profiler produces and the budget consumes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self


@dataclass(frozen=True)
class ModelTimings:
    """One configuration's costs, with the resources of one trial."""

    step_seconds: float
    """One training episode."""
    embedding_seconds: float
    """One image, at inference."""
    episode_seconds: float
    """One evaluation episode, from cached embeddings."""
    cache_capacity: float
    """How many images' embeddings an evaluation can keep in memory."""


@dataclass(frozen=True)
class SpaceTimings:
    """The costs of the configurations that a space can reach."""

    reference: ModelTimings
    heads: dict[str, ModelTimings]
    """Each with its most expensive settings, on the reference's backbone."""
    backbone_ratios: dict[str, float]
    """Each backbone's embedding time, relative to that of the reference."""
    epoch_seconds: float
    """One pre-training epoch of the reference's backbone."""

    def without_choice(self, key: str, value: str) -> Self:
        """Return a copy without one value of `model.head` or `model.backbone`."""
        if key == "model.head":
            return replace(self, heads={n: t for n, t in self.heads.items() if n != value})
        ratios = {name: ratio for name, ratio in self.backbone_ratios.items() if name != value}
        return replace(self, backbone_ratios=ratios)

    def estimate_worst_case(self) -> ModelTimings:
        """Return the costs of the slowest head on the slowest backbone."""
        return self._aggregate_timings(max)

    def estimate_typical(self) -> ModelTimings:
        """Return the costs of a typical trial: between the reference's and the most expensive."""
        mean, reference, heads = self._aggregate_timings(fmean), self.reference, self.heads.values()
        step_ratio = min(1, reference.step_seconds / min(head.step_seconds for head in heads))
        episode_ratio = min(1, reference.episode_seconds / min(h.episode_seconds for h in heads))
        return replace(
            mean,
            step_seconds=mean.step_seconds * math.sqrt(step_ratio),
            episode_seconds=mean.episode_seconds * math.sqrt(episode_ratio),
        )

    def _aggregate_timings(self, reduce: Callable[[list[float]], float]) -> ModelTimings:
        heads, ratio = self.heads.values(), reduce(list(self.backbone_ratios.values()))
        # The head's time and memory grow with about the square root of the backbone's cost.
        return ModelTimings(
            step_seconds=reduce([head.step_seconds for head in heads]) * ratio,
            embedding_seconds=reduce([head.embedding_seconds for head in heads]) * ratio,
            episode_seconds=reduce([head.episode_seconds for head in heads]) * math.sqrt(ratio),
            cache_capacity=min(head.cache_capacity for head in heads) / math.sqrt(ratio),
        )
