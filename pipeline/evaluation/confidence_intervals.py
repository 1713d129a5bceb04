"""95% confidence intervals. Each `compute_*_ci95` function returns a half-width."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.data.episodes import Indices

Values = NDArray[np.float64]

_NORMAL_QUANTILE = 1.96


def compute_episode_ci95(values: Values) -> float:
    """Return the interval that papers report for `values` [episodes], with the classes fixed."""
    return float(_NORMAL_QUANTILE * values.std(ddof=1) / math.sqrt(len(values)))


def compute_wilson_bounds(percent: float, sample_count: float) -> tuple[float, float]:
    """Return the bounds of Wilson's interval in percent. It is asymmetric, and within 0 to 100."""
    proportion, prior = percent / 100, _NORMAL_QUANTILE**2 / sample_count
    center = (proportion + prior / 2) / (1 + prior)
    half_width = math.sqrt(prior * proportion * (1 - proportion) + prior**2 / 4) / (1 + prior)
    return max(0.0, 100 * (center - half_width)), min(100.0, 100 * (center + half_width))


def compute_wilson_ci95(percent: float, sample_count: float) -> float:
    """Return the distance from `percent` to the farther bound of Wilson's interval."""
    low, high = compute_wilson_bounds(percent, sample_count)
    return max(percent - low, high - percent)


def compute_effective_sample_size(weights: Values, groups: Indices) -> float:
    """Return Kish's effective size of a weighted sample, in which each group is one observation.

    Args:
        weights: [samples], of any scale.
        groups: [samples], non-negative group ids.
    """
    return float(weights.sum() ** 2 / np.square(np.bincount(groups, weights)).sum())


def compute_clustered_ci95(values: Values, weights: Values, groups: Indices) -> float:
    """Return the interval of a weighted mean, from its cluster-robust standard error.

    Args:
        values: [samples].
        weights: [samples], with sum 1.
        groups: [samples], non-negative ids of at least two independent groups.
    """
    group_residuals = np.bincount(groups, weights * (values - weights @ values))
    degrees_of_freedom = max(1, compute_effective_sample_size(weights, groups) - 1)
    variance = np.square(group_residuals).sum() * (degrees_of_freedom + 1) / degrees_of_freedom
    return compute_t_quantile(degrees_of_freedom) * math.sqrt(variance)


def compute_jackknife_ci95(values: Values, classes: Indices) -> float | None:
    """Return the interval over the choice of classes, by a leave-one-class-out jackknife.

    With few episodes it is conservative, because each episode is left out `way` times.

    Args:
        values: [episodes].
        classes: [episodes, way], the classes of each episode. Dependent classes share an id, and
            are left out together.

    Returns:
        The half-width, or None if some class is in every episode.
    """
    episode_count, sorted_classes = len(classes), np.sort(classes, 1)
    is_first = np.diff(sorted_classes, axis=1, prepend=-1) != 0
    _, labels, counts = np.unique(sorted_classes[is_first], return_inverse=True, return_counts=True)
    if counts.max() == episode_count:
        return None
    class_sums = np.bincount(labels, values.repeat(is_first.sum(1)))
    leave_one_out_means = (values.sum() - class_sums) / (episode_count - counts)
    degrees_of_freedom = len(counts) - 1
    standard_error = math.sqrt(degrees_of_freedom * leave_one_out_means.var())
    return compute_t_quantile(degrees_of_freedom) * standard_error


def compute_seed_ci95(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the interval of the difference of two means over seeds, or None with one seed."""
    if min(len(first), len(second)) < 2:
        return None
    variance = sum(np.var(scores, ddof=1) / len(scores) for scores in (first, second))
    return compute_t_quantile(len(first) + len(second) - 2) * math.sqrt(variance)


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t distribution."""
    # Imported here, because it would delay commands that never compute an interval.
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))
