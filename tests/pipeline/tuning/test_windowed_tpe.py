import optuna
import pytest
from optuna.distributions import FloatDistribution

from pipeline.tuning.windowed_tpe import WINDOW_SIZE, WindowedTpeSampler

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def sample_after(sampler_class, scores):
    """Return the next `x`, after a trial for each (x, score) in `scores`."""
    sampler = sampler_class(seed=0, multivariate=True, group=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    distributions = {"x": FloatDistribution(0, 1)}
    study.add_trials(
        optuna.trial.create_trial(params={"x": x}, distributions=distributions, value=score)
        for x, score in scores
    )
    return study.ask().suggest_float("x", 0, 1)


def test_tpe_sees_the_best_trials_and_the_latest_ones():
    best = [(0.3 + index / 1000, 90) for index in range(25)]
    old = [(0.3 + index / 2000, 10) for index in range(50)]
    latest = [(index / WINDOW_SIZE, 50) for index in range(WINDOW_SIZE)]
    tpe = optuna.samplers.TPESampler
    assert sample_after(WindowedTpeSampler, best + old) == sample_after(tpe, best + old)
    windowed_sample = sample_after(WindowedTpeSampler, best + old + latest)
    assert windowed_sample == sample_after(tpe, best + latest)
    assert windowed_sample != sample_after(tpe, best + old + latest)
