"""Accuracies over several seeds, and their paired differences under Bonferroni's correction."""

import math

import numpy as np

from pipeline.data.episodes import Indices
from pipeline.evaluation.confidence_intervals import (
    Values,
    compute_episode_ci95,
    compute_jackknife_ci95,
    compute_t_quantile,
)
from pipeline.schemas.comparison import CorrectedDifference, MeanAccuracy

_SIGNIFICANCE_LEVEL = 0.05


def summarize_seeds(accuracies: Values, classes: Indices) -> MeanAccuracy:
    """Average several models' accuracies on the same episodes.

    Args:
        accuracies: [seeds, episodes], in percent.
        classes: [episodes, way], as for `compute_jackknife_ci95`.
    """
    episode_means, seed_ci95 = accuracies.mean(0), None
    if len(accuracies) > 1:
        variance, degrees_of_freedom = _estimate_variance_of_mean(accuracies.mean(1))
        seed_ci95 = compute_t_quantile(degrees_of_freedom) * math.sqrt(variance)
    return MeanAccuracy(
        float(episode_means.mean()),
        compute_episode_ci95(episode_means),
        compute_jackknife_ci95(episode_means, classes),
        seed_ci95,
    )


def compute_corrected_difference(
    candidate: Values, baseline: Values, classes: Indices, comparison_count: int
) -> CorrectedDifference:
    """Test `candidate` minus `baseline`, as one of `comparison_count` comparisons.

    The variance is the sum of the paired difference's variance over test classes, and of each
    side's variance over seeds. Its degrees of freedom are Welch and Satterthwaite's.

    Args:
        candidate: [seeds, episodes], in percent.
        baseline: The same for the same episodes. Its number of seeds may differ.
        classes: [episodes, way], as for `compute_jackknife_ci95`.
        comparison_count: The size of the family whose error rate is limited to 5%.
    """
    # Imported here, because it would delay commands that never compute an interval.
    from scipy.special import stdtr, stdtrit

    differences = candidate.mean(0) - baseline.mean(0)
    mean, class_ci95 = float(differences.mean()), compute_jackknife_ci95(differences, classes)
    if class_ci95 is None:
        components = [_estimate_variance_of_mean(differences)]
    else:
        class_degrees = len(np.unique(classes)) - 1
        components = [((class_ci95 / compute_t_quantile(class_degrees)) ** 2, class_degrees)]
    sides = (candidate, baseline)
    components += [_estimate_variance_of_mean(side.mean(1)) for side in sides if len(side) > 1]
    if variance := sum(component for component, _ in components):
        degrees_of_freedom = variance**2 / sum(part**2 / degrees for part, degrees in components)
        quantile = stdtrit(degrees_of_freedom, 1 - _SIGNIFICANCE_LEVEL / (2 * comparison_count))
        half_width = float(quantile * math.sqrt(variance))
        p_value = 2 * float(stdtr(degrees_of_freedom, -abs(mean) / math.sqrt(variance)))
    else:
        half_width, p_value = 0.0, float(mean == 0)
    if class_ci95 is None:
        verdict = "too_few_classes"
    elif abs(mean) <= half_width:
        verdict = "within_noise"
    elif min(map(len, sides)) < 2:
        verdict = "unconfirmed"
    else:
        verdict = "better" if mean > 0 else "worse"
    return CorrectedDifference(mean, half_width, min(1.0, comparison_count * p_value), verdict)


def _estimate_variance_of_mean(values: Values) -> tuple[float, int]:
    """Return the squared standard error of independent `values`, and its degrees of freedom."""
    return float(values.var(ddof=1)) / len(values), len(values) - 1
