"""Correction of the bias that unequal shot counts cause.

A class with more support images has a less noisy prototype, or more neighbors to match, so it
scores higher on any query. Uncorrected, DN4 almost never predicts a much smaller class.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fsl_models.interface import Features, FewShotModel
from pipeline.data.episodes import Indices

_MIN_IMBALANCE_RATIO = 4
_MAX_PROBE_COUNT = 32
_SUBSAMPLE_COUNT = 6
# Part of a large class's advantage is real evidence, so removing all of it lowers the accuracy.
_DEFAULT_CORRECTION_FRACTION = 0.5
# DN4's bias is far larger than that evidence, and half of it still hides the small classes.
_CORRECTION_FRACTION_BY_HEAD = {"dn4": 1.0}
_MIN_SCORE = -1e4


def is_imbalanced(shot_counts: Indices) -> bool:
    """Return whether the largest class has at least four times the images of the smallest."""
    return bool(shot_counts.max() >= _MIN_IMBALANCE_RATIO * shot_counts.min())


def compute_remaining_bias(shot_counts: Indices, unlabelled_count: int) -> float:
    """Return the fraction of the bias that remains once unlabelled images refine the classes.

    A prototype's noise is inversely proportional to its image count, and each class gains an equal
    part of the unlabelled images.
    """
    added_count = unlabelled_count / len(shot_counts)
    extremes = np.array([shot_counts.min(), shot_counts.max()])
    return float(np.prod(extremes / (extremes + added_count)))


@torch.no_grad()
def estimate_class_offsets(
    model: FewShotModel,
    head_name: str,
    labels: Indices,
    order: Indices,
    features: Features,
    embed_queries: Callable[[Indices], Features],
) -> Tensor:
    """Return the offsets [way] to subtract from log-probabilities, for an imbalanced support set.

    Probe images are held out from the large classes. A class's bias is its mean score on them with
    all other support images, minus its mean score with class-balanced subsamples of those.

    Args:
        model: The model, in eval mode.
        head_name: The value of `model.head`.
        labels: The labels [n] of the support images, which cover every class.
        order: A permutation [n] of the images, from which the probes and subsamples are drawn.
        features: Their `as_support` features.
        embed_queries: Returns the `as_query` features of the support images at given indices.
    """
    shot_counts, device = np.bincount(labels), features[0].device
    way, min_shot = len(shot_counts), int(shot_counts.min())
    # A fold of an imbalanced collection can be somewhat less imbalanced.
    large_shot = min(_MIN_IMBALANCE_RATIO * min_shot, int(shot_counts.max()))
    rng = np.random.default_rng(0)
    class_indices = [order[labels[order] == label] for label in range(way)]
    candidates = [
        indices[: len(indices) // 4] for indices in class_indices if len(indices) >= large_shot
    ]
    probes = rng.permutation(np.concatenate(candidates))[:_MAX_PROBE_COUNT]
    if not len(probes):
        return torch.zeros(way)
    class_indices = [indices[~np.isin(indices, probes)] for indices in class_indices]
    queries = embed_queries(probes)

    def compute_mean_scores(selection: list[Indices]) -> Tensor:
        indices = np.concatenate(selection)
        selected = [tensor[torch.tensor(indices, device=device)] for tensor in features]
        state = model.adapt(selected, torch.tensor(labels[indices], device=device), way)
        return model.score(state, queries).float().clamp_min(_MIN_SCORE).mean(0)

    balanced_scores = [
        compute_mean_scores([rng.permutation(indices)[:min_shot] for indices in class_indices])
        for _ in range(_SUBSAMPLE_COUNT)
    ]
    bias = compute_mean_scores(class_indices) - torch.stack(balanced_scores).mean(0)
    fraction = _CORRECTION_FRACTION_BY_HEAD.get(head_name, _DEFAULT_CORRECTION_FRACTION)
    return fraction * (bias - bias.mean()).cpu()
