"""The rule that decides whether a new model of a collection replaces its champion."""

import math
from typing import NamedTuple

import numpy as np

from pipeline.data.episodes import Indices
from pipeline.evaluation.confidence_intervals import compute_clustered_ci95
from pipeline.tracking.validation_scores import ValidationScores

CHAMPION_ALIAS = "champion"
_MIN_GAIN = 1e-9
# An interval from fewer images is unreliable, and often has zero width.
_MIN_SHARED_IMAGES = 10


class PromotionDecision(NamedTuple):
    """Whether a candidate becomes the champion, and a clause that tells the user why."""

    is_promoted: bool
    reason: str


class _Comparison(NamedTuple):
    gain: float
    ci95: float
    summary: str
    is_exact: bool
    """Whether the candidate was scored on all of the champion's samples, in the same way."""


def compare_with_champion(
    candidate: ValidationScores, champion: ValidationScores
) -> PromotionDecision:
    """Decide between two models of one collection. docs/mlflow.md states the rule for users."""
    has_same_images = _has_same_images(candidate, champion)
    if not has_same_images and candidate.start_time < champion.start_time:
        return PromotionDecision(False, "the new model is from an earlier state of the collection")
    if candidate.is_closed_set and candidate.collection.classes != champion.collection.classes:
        return PromotionDecision(True, "the collection's classes have changed")
    if candidate.has_grouped_duplicates and not champion.has_grouped_duplicates:
        return PromotionDecision(True, "the previous one was validated without grouping duplicates")
    if not has_same_images:
        return _decide_for_changed_images(candidate, champion)
    if champion.has_grouped_duplicates and not candidate.has_grouped_duplicates:
        return PromotionDecision(False, "the new model was validated without grouping duplicates")
    comparison = _compare_paired(candidate, champion, has_same_images=True)
    gain, ci95, summary, is_exact = comparison or _compare_unpaired(candidate, champion)
    if gain < _MIN_GAIN:
        return PromotionDecision(False, f"the new model scores {summary}")
    if not is_exact and gain <= ci95:
        return PromotionDecision(False, f"the new model's {summary} is within noise (±{ci95:.2f})")
    return PromotionDecision(True, f"it scores {summary}")


def _decide_for_changed_images(
    candidate: ValidationScores, champion: ValidationScores
) -> PromotionDecision:
    """Prefer the model of the current images, unless it is significantly worse."""
    # Added images can be harder, so a closed set is compared only on those that both have.
    comparison = (
        _compare_paired(candidate, champion, has_same_images=False)
        if candidate.is_closed_set
        else _compare_unpaired(candidate, champion)
    )
    if comparison and comparison.gain < -comparison.ci95 - _MIN_GAIN:
        reason = f"the images have changed, but the new model scores only {comparison.summary}"
        return PromotionDecision(False, reason)
    return PromotionDecision(True, "the collection's images have changed")


def _has_same_images(candidate: ValidationScores, champion: ValidationScores) -> bool:
    if candidate.pixel_digest == champion.pixel_digest:
        return True
    if candidate.source_digest and champion.source_digest:
        return candidate.source_digest == champion.source_digest
    # Without source digests, only the classes and the image count can show a change.
    return not candidate.is_closed_set or (
        candidate.collection.classes == champion.collection.classes
        and len(candidate.accuracies) == len(champion.accuracies)
    )


def _pair_samples(
    candidate: ValidationScores, champion: ValidationScores, *, has_same_images: bool
) -> tuple[Indices, Indices] | None:
    """Return each model's indices of the samples that both were scored on, if these are known."""
    if candidate.image_digests and champion.image_digests:
        _, candidate_indices, champion_indices = np.intersect1d(
            np.array(candidate.image_digests, np.uint64),
            np.array(champion.image_digests, np.uint64),
            return_indices=True,
        )
        if len(champion_indices) >= min(_MIN_SHARED_IMAGES, len(champion.accuracies)):
            return candidate_indices, champion_indices
    counts = len(candidate.accuracies), len(champion.accuracies)
    if not has_same_images or candidate.task != champion.task:
        return None
    if candidate.is_closed_set and counts[0] != counts[1]:
        return None
    # Both were scored on a prefix of one seeded sequence.
    return np.arange(min(counts)), np.arange(min(counts))


def _compare_paired(
    candidate: ValidationScores, champion: ValidationScores, *, has_same_images: bool
) -> _Comparison | None:
    """Compare on the shared samples, weighting both models by the candidate's metric."""
    if (pairs := _pair_samples(candidate, champion, has_same_images=has_same_images)) is None:
        return None
    indices, champion_indices = pairs
    new, old = (
        np.take(candidate.accuracies, indices),
        np.take(champion.accuracies, champion_indices),
    )
    weights = np.take(candidate.weights, indices) if candidate.weights else np.ones(len(indices))
    weights = weights / weights.sum()
    groups = np.take(candidate.groups, indices) if candidate.groups else indices
    unit = "selection images" if candidate.is_closed_set else "validation episodes"
    return _Comparison(
        gain=float(weights @ (new - old)),
        ci95=compute_clustered_ci95(new - old, weights, groups),
        summary=f"{weights @ new:.2f}% against {weights @ old:.2f}% on {len(indices):,} {unit}",
        is_exact=len(indices) == len(champion.accuracies) and candidate.task == champion.task,
    )


def _compare_unpaired(candidate: ValidationScores, champion: ValidationScores) -> _Comparison:
    return _Comparison(
        gain=candidate.mean - champion.mean,
        ci95=math.hypot(candidate.ci95, champion.ci95),
        summary=f"{candidate.mean:.2f}% against {champion.mean:.2f}% on different validation data",
        is_exact=False,
    )
