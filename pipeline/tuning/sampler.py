"""The sampler of a search's first trials, after PriorBand (Mallik et al., 2023)."""

import math
from itertools import compress
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

_MUTATION_PROBABILITY = 0.5
# The standard deviation of a mutation, as a fraction of the parameter's range.
_MUTATION_DEVIATION = 0.25


class MutationSampler(optuna.samplers.RandomSampler):
    """Samples near the parameters of `parent`, a good trial.

    One parameter is mutated, and each other one with probability 0.5: a number by a Gaussian step,
    and a choice to another. A parameter that the parent lacks is sampled uniformly.
    """

    def __init__(self, parent: FrozenTrial, seed: int) -> None:
        super().__init__(seed)
        self._parent_params, self._generator = parent.params, np.random.default_rng(seed)
        names = sorted(n for n, values in parent.distributions.items() if not values.single())
        self._generator.shuffle(names)
        is_mutated = self._generator.random(len(names)) < _MUTATION_PROBABILITY
        self._mutated_names = {*names[:1], *compress(names, is_mutated)}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if param_name not in self._parent_params:
            return super().sample_independent(study, trial, param_name, param_distribution)
        value = self._parent_params[param_name]
        if param_name not in self._mutated_names:
            return value
        if isinstance(param_distribution, CategoricalDistribution):
            others = [choice for choice in param_distribution.choices if choice != value]
            return others[self._generator.integers(len(others))]
        assert isinstance(param_distribution, FloatDistribution | IntDistribution)
        return self._mutate_number(value, param_distribution)

    def _mutate_number(
        self, value: float, distribution: FloatDistribution | IntDistribution
    ) -> float:
        """Sample until the result is in range and differs from `value`."""
        low, high = distribution.low, distribution.high
        while True:
            step = self._generator.normal(0, _MUTATION_DEVIATION)
            if distribution.log:
                mutated = value * math.exp(step * math.log(high / low))
            else:
                mutated = value + step * (high - low)
            if isinstance(distribution, IntDistribution):
                mutated = round(mutated)
            if low <= mutated <= high and mutated != value:
                return mutated
