"""The intervals and the corrected differences of a comparison."""

import numpy as np
import pytest
from scipy import stats

from pipeline.evaluation.multiple_comparisons import compute_corrected_difference, summarize_seeds

CLASS_COUNT, WAY, EPISODE_COUNT = 20, 5, 300


def sample_classes(rng):
    return rng.random((EPISODE_COUNT, CLASS_COUNT)).argsort(1)[:, :WAY]


def simulate_method(rng, classes, seed_count=3, mean=60):
    """Return accuracies [seeds, episodes] with an effect of each class, seed and episode."""
    class_effects = rng.normal(0, 3, CLASS_COUNT)[classes].mean(1)
    noise = rng.normal(0, 2, (seed_count, EPISODE_COUNT))
    return mean + class_effects + rng.normal(0, 0.7, (seed_count, 1)) + noise


def test_seed_interval_is_students_t_interval():
    rng = np.random.default_rng(0)
    accuracies = simulate_method(rng, classes := sample_classes(rng))
    summary = summarize_seeds(accuracies, classes)
    interval = stats.ttest_1samp(accuracies.mean(1), 0).confidence_interval()
    assert (summary.mean - summary.seed_ci95, summary.mean + summary.seed_ci95) == pytest.approx(
        tuple(interval)
    )
    assert summary.class_ci95 > summary.episode_ci95
    assert summarize_seeds(accuracies[:1], classes).seed_ci95 is None


def test_difference_that_varies_only_by_seed_is_welchs_test():
    classes = sample_classes(np.random.default_rng(0))
    first, second = np.array([61.0, 63, 62.5]), np.array([58.0, 60.5])
    sides = [np.repeat(means[:, None], EPISODE_COUNT, 1) for means in (first, second)]
    expected = stats.ttest_ind(first, second, equal_var=False)
    difference = compute_corrected_difference(*sides, classes, comparison_count=3)
    assert difference.p_value == pytest.approx(3 * expected.pvalue)
    upper_bound = expected.confidence_interval(1 - 0.05 / 3).high
    assert difference.mean + difference.ci95 == pytest.approx(upper_bound)


def test_correction_limits_the_familywise_error_rate():
    rng, family_size, error_counts = np.random.default_rng(0), 8, {1: 0, 8: 0}
    for _ in range(60):
        classes = sample_classes(rng)
        baseline, *others = (simulate_method(rng, classes) for _ in range(1 + family_size))
        for count in error_counts:
            verdicts = {
                compute_corrected_difference(other, baseline, classes, count).verdict
                for other in others
            }
            error_counts[count] += verdicts != {"within_noise"}
    assert error_counts[8] <= 3 < error_counts[1]


@pytest.mark.parametrize(
    ("mean", "seed_count", "expected_verdict"),
    [(75, 3, "better"), (45, 3, "worse"), (75, 1, "unconfirmed"), (60, 3, "within_noise")],
)
def test_verdict_agrees_with_the_p_value(mean, seed_count, expected_verdict):
    rng = np.random.default_rng(0)
    classes = sample_classes(rng)
    sides = simulate_method(rng, classes, seed_count, mean), simulate_method(rng, classes)
    difference = compute_corrected_difference(*sides, classes, 4)
    assert difference.verdict == expected_verdict
    assert (difference.p_value < 0.05) == (expected_verdict != "within_noise")


def test_identical_results_and_too_few_classes_are_not_significant():
    accuracies = np.full((2, EPISODE_COUNT), 100.0)
    classes = sample_classes(np.random.default_rng(0))
    difference = compute_corrected_difference(accuracies, accuracies, classes, 1)
    assert difference == (0, 0, 1, "within_noise")
    same_classes = np.tile(np.arange(WAY), (EPISODE_COUNT, 1))
    difference = compute_corrected_difference(accuracies, accuracies - 9, same_classes, 1)
    assert difference.verdict == "too_few_classes"
