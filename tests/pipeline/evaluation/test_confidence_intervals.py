import numpy as np
import pytest
from scipy.stats import binomtest

from pipeline.evaluation.confidence_intervals import (
    compute_episode_ci95,
    compute_jackknife_ci95,
    compute_t_quantile,
    compute_wilson_ci95,
)
from tests.pipeline.evaluation.simulation import simulate_episodes


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (2, 4.303), (19, 2.093), (1000, 1.962)]
)
def test_t_quantile_matches_the_published_table(degrees_of_freedom, expected):
    assert compute_t_quantile(degrees_of_freedom) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("class_std", [0, 2, 10])
def test_only_the_jackknife_interval_keeps_its_coverage_under_class_effects(class_std):
    rng = np.random.default_rng(0)
    simulations = [simulate_episodes(rng, class_std) for _ in range(400)]
    errors = np.array([abs(values.mean()) for values, _ in simulations])
    jackknife_coverage = np.mean(errors < [compute_jackknife_ci95(*pair) for pair in simulations])
    episode_coverage = np.mean(errors < [compute_episode_ci95(values) for values, _ in simulations])
    assert jackknife_coverage > 0.93
    assert jackknife_coverage < 0.98 or class_std < 10
    assert (episode_coverage > 0.91) == (class_std == 0)


def test_the_jackknife_interval_is_none_if_every_episode_has_every_class():
    values, classes = simulate_episodes(np.random.default_rng(0), class_std=1, class_count=5)
    assert compute_jackknife_ci95(values, classes) is None


@pytest.mark.parametrize("correct_count", [0, 31, 55, 60])
def test_the_wilson_half_width_reaches_the_farther_bound_of_scipys_interval(correct_count):
    low, high = binomtest(correct_count, 60).proportion_ci(method="wilson")
    proportion = correct_count / 60
    expected = 100 * max(proportion - low, high - proportion)
    assert compute_wilson_ci95(100 * proportion, 60) == pytest.approx(expected, abs=0.01)
