"""Accuracy and balanced accuracy over individually scored images, with their intervals.

In every function, `labels` and `groups` are [images]. Near-duplicates have equal `groups` and
count as one observation in an interval.
"""

import numpy as np

from pipeline.data.episodes import Indices
from pipeline.evaluation.confidence_intervals import (
    Values,
    compute_effective_sample_size,
    compute_wilson_bounds,
    compute_wilson_ci95,
)
from pipeline.schemas.result import ImageAccuracy, Metric


def compute_image_weights(labels: Indices, metric: Metric) -> Values:
    """Return the weights [images], with sum 1, under which the mean accuracy is `metric`."""
    if metric == "accuracy":
        return np.full(len(labels), 1 / len(labels))
    _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights: Values = 1 / (len(class_counts) * class_counts[class_indices])
    return weights


def compute_balanced_accuracy(accuracies: Values, labels: Indices) -> float:
    """Return the mean, over the classes in `labels`, of each class's mean of `accuracies`."""
    return float(np.mean([accuracies[labels == label].mean() for label in np.unique(labels)]))


def summarize_image_accuracy(
    accuracies: Values, labels: Indices, groups: Indices, metric: Metric, design_effect: float = 1
) -> ImageAccuracy:
    """Return both metrics of `accuracies` [images], each 0 or 100. `metric` is the reported one.

    `design_effect` divides every sample size, for predictions that are not independent.
    """
    accuracy = float(accuracies.mean())
    balanced_accuracy = compute_balanced_accuracy(accuracies, labels)
    sample_size = compute_effective_sample_size(np.ones(len(groups)), groups) / design_effect
    low, high = _compute_balanced_bounds(accuracies, labels, groups, design_effect)
    interval = compute_wilson_bounds(accuracy, sample_size) if metric == "accuracy" else (low, high)
    return {
        "metric": metric,
        "accuracy": accuracy,
        "ci95": compute_wilson_ci95(accuracy, sample_size),
        "balanced_accuracy": balanced_accuracy,
        "balanced_ci95": max(balanced_accuracy - low, high - balanced_accuracy),
        "interval": list(interval),
        "images": len(labels),
        "groups": len(np.unique(groups)),
    }


def _compute_balanced_bounds(
    accuracies: Values, labels: Indices, groups: Indices, design_effect: float
) -> tuple[float, float]:
    """Return 95% bounds of the balanced accuracy: Wilson's, at an effective sample size."""
    masks = [labels == label for label in np.unique(labels)]
    recalls = np.array([accuracies[mask].mean() for mask in masks])
    sizes = np.array([compute_effective_sample_size(np.ones(m.sum()), groups[m]) for m in masks])
    sizes /= design_effect
    mean, class_count = float(recalls.mean()), len(masks)
    # Kish's size assumes equal recalls, and is too large if the errors are in the small classes.
    kish_size = class_count**2 / float((1 / sizes).sum())
    low, high = compute_wilson_bounds(mean, min(kish_size, _match_variance(recalls / 100, sizes)))
    # If one tiny class dominates the uncertainty, its own interval reaches farther.
    class_bounds = np.array(list(map(compute_wilson_bounds, recalls, sizes)))
    offsets = (class_bounds - recalls[:, None]) / class_count
    return min(low, mean + float(offsets.min())), max(high, mean + float(offsets.max()))


def _match_variance(proportions: Values, sizes: Values) -> float:
    """Return the size of a binomial sample that has the variance of the mean of `proportions`."""
    # Two successes and two failures, spread over the classes, keep each variance above zero.
    pseudo_count = 2 / len(sizes)
    smoothed = (proportions * sizes + pseudo_count) / (sizes + 2 * pseudo_count)
    variance = (smoothed * (1 - smoothed) / sizes).sum() / len(sizes) ** 2
    return float(smoothed.mean() * (1 - smoothed.mean()) / variance)
