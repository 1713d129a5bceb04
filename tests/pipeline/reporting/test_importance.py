"""Parameter importance on simulated searches, in which the relevant keys are known."""

import math
from collections import Counter

import numpy as np
import optuna
import pytest

from pipeline.reporting.importance import MIN_TRIAL_COUNT, compute_importances
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.trial import TrialRecord, TrialState
from pipeline.schemas.validation_record import ValidationRecord
from search_spaces import Space
from search_spaces.parameters import Parameter

PARAMETERS = [
    Parameter("train.lr", "log", [1e-5, 1e-1]),
    Parameter("train.weight_decay", "uniform", [0, 0.1]),
    Parameter("model.prototypes", "choice", [4, 8, 16]),
    Parameter("model.layers", "int", [1, 3]),
    Parameter("model.layer_weights", "choice", ["learned", "searched"], {"model.layers": [2, 3]}),
]
SPACE = Space("simulated", SCHEMA.get_defaults(), {p.name: p for p in PARAMETERS})


def create_trial(number, values, score, state=TrialState.COMPLETE):
    record = ValidationRecord(
        episode=9, resource_step=9, score=score, metrics={}, seconds=1, timestamp=0
    )
    return TrialRecord(number, Config.from_values(values), state, validations=[record])


def simulate_search(objective, trial_count, seed=0, noise_std=0.0, sampler=None):
    """Return trials whose score is `objective(values)` plus Gaussian noise."""
    sampler = sampler or optuna.samplers.RandomSampler(seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    rng, trials = np.random.default_rng(seed), []
    for number in range(trial_count):
        values = SPACE.sample(optuna_trial := study.ask())
        score = 50 + objective(values) + rng.normal(0, noise_std)
        study.tell(optuna_trial, score)
        trials.append(create_trial(number, values, score))
    return trials


def score_by_lr(values):
    """Has its maximum inside the range, so that a linear model would miss it."""
    return -((math.log10(values["train.lr"]) + 3) ** 2)


def test_only_the_relevant_key_is_reported():
    importances = compute_importances(simulate_search(score_by_lr, 60, noise_std=0.1), SPACE)
    assert list(importances) == ["train.lr"]
    assert importances["train.lr"] > 0.8


def test_relevant_keys_are_sorted_by_effect():
    trials = simulate_search(lambda v: score_by_lr(v) + 4 * (v["model.prototypes"] == 8), 60)
    importances = compute_importances(trials, SPACE)
    assert list(importances) == ["model.prototypes", "train.lr"]
    assert sum(importances.values()) < 1


def test_tied_scores_are_not_ranked_by_trial_number():
    """Two keys drift with the trial number, but trials that differ only in those score the same."""
    trials = []
    for number in range(12):
        values = {"train.lr": 1e-5 * 2**number, "train.weight_decay": number / 200}
        values["model.prototypes"] = (4, 8)[number % 2]
        trials.append(create_trial(number, values, score=80 + values["model.prototypes"]))
    assert compute_importances(trials, SPACE) == {"model.prototypes": pytest.approx(1)}


def test_keys_that_always_changed_together_are_not_reported():
    trials = [
        create_trial(
            number, {"train.lr": 1e-5 * 2**number, "train.weight_decay": number / 200}, number
        )
        for number in range(12)
    ]
    assert compute_importances(trials, SPACE) == {}


def test_conditional_key_does_not_inherit_the_effect_of_its_parent():
    trials = simulate_search(lambda values: values["model.layers"] > 1, 60, noise_std=0.2)
    assert list(compute_importances(trials, SPACE)) == ["model.layers"]


def test_equal_scores_give_no_important_key():
    assert compute_importances(simulate_search(lambda values: 0, 20), SPACE) == {}


def test_failed_trials_do_not_count_toward_the_minimum():
    trials = simulate_search(score_by_lr, MIN_TRIAL_COUNT)
    assert compute_importances(trials, SPACE) is not None
    trials[0].state = TrialState.FAILED
    assert compute_importances(trials, SPACE) is None


@pytest.mark.integration
@pytest.mark.parametrize("has_relevant_key", [False, True])
def test_irrelevant_keys_are_rarely_reported_under_tpe(has_relevant_key):
    search_count, key_counts = 30, Counter()
    objective = score_by_lr if has_relevant_key else lambda values: 0
    for seed in range(search_count):
        sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=seed)
        trials = simulate_search(objective, 25, seed, noise_std=0.1, sampler=sampler)
        key_counts.update(list(compute_importances(trials, SPACE)))
    if has_relevant_key:
        assert key_counts.pop("train.lr") >= 0.8 * search_count
    assert key_counts.total() <= 0.1 * search_count
