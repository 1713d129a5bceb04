"""Parameter importance: the searched keys that have a significant effect on the trials' ranking.

TPE concentrates its later, better trials on some value of every key, relevant or not. So a key
that merely correlates with the score proves nothing, and each is tested conditionally on the
others, in an additive regression of the trials' ranks.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.reporting.leaderboard import get_rank_key
from pipeline.schemas.trial import TrialRecord, TrialState
from search_spaces import ConfigValues, Space
from search_spaces.parameters import SEARCHED, Parameter

FloatArray = NDArray[np.float64]

MIN_TRIAL_COUNT = 10
# For all keys together. It is below the usual 5%, because adaptive sampling inflates the F-test.
_SIGNIFICANCE_LEVEL = 0.01
_IDENTIFIABILITY_LEVEL = 0.05
# With hundreds of trials, even the regression's approximation error becomes significant.
_MIN_IMPORTANCE = 0.05
_MAX_POLYNOMIAL_DEGREE = 4
_TRIALS_PER_DEGREE = 10


class _Effect(NamedTuple):
    p_value: float
    variance_fraction: float


def compute_importances(trials: Sequence[TrialRecord], space: Space) -> dict[str, float] | None:
    """Return the fraction of the rank variance that each significant key explains, largest first.

    Ranks make stopped and diverged trials usable, although their scores are not comparable with
    those of complete ones. Failed and timed-out trials are excluded.

    Returns:
        An empty dict if no key is significant. None if there are fewer than `MIN_TRIAL_COUNT`
        usable trials, or fewer than two searched keys.
    """
    usable_states = (TrialState.COMPLETE, TrialState.STOPPED, TrialState.DIVERGED)
    trials = [trial for trial in trials if trial.state in usable_states]
    if len(trials) < MIN_TRIAL_COUNT or len(space.parameters) < 2:
        return None
    ranks = _compute_quantiles([get_rank_key(trial) for trial in trials])
    if not np.ptp(ranks):
        return {}
    configs = [trial.config.to_values() for trial in trials]
    features = {key: _encode_parameter(p, configs) for key, p in space.parameters.items()}
    max_p_value = _SIGNIFICANCE_LEVEL / len(features)  # The Bonferroni correction.

    def test_key(key: str, controlled_keys: Sequence[str]) -> _Effect:
        return _test_effect(ranks, features, key, [k for k in controlled_keys if k != key])

    # Forward selection finds the keys to control for.
    selected_keys: list[str] = []
    while effects := {k: test_key(k, selected_keys) for k in features if k not in selected_keys}:
        best_key = min(effects, key=effects.__getitem__)
        if effects[best_key].p_value > max_p_value:
            break
        selected_keys.append(best_key)
    importances = {}
    for key in selected_keys:
        effect = test_key(key, selected_keys)
        # If any other key could explain the same variance, the data cannot tell the two apart.
        is_identifiable = all(
            test_key(key, [*selected_keys, other_key]).p_value <= _IDENTIFIABILITY_LEVEL
            for other_key in features
        )
        is_significant = effect.p_value <= max_p_value and is_identifiable
        if is_significant and effect.variance_fraction >= _MIN_IMPORTANCE:
            importances[key] = effect.variance_fraction
    return dict(sorted(importances.items(), key=lambda item: -item[1]))


def _compute_quantiles(values: Sequence[Any]) -> FloatArray:
    """Return each value's mid-rank, scaled to (0, 1). Equal values get the same result."""
    indices = {value: index for index, value in enumerate(sorted(set(values)))}
    levels = np.array([indices[value] for value in values], np.int64)
    counts = np.bincount(levels)
    quantiles: FloatArray = (counts.cumsum() - counts / 2)[levels] / len(values)
    return quantiles


def _encode_parameter(parameter: Parameter, configs: Sequence[ConfigValues]) -> FloatArray:
    """Return regressors [trials, columns]: one-hot for a choice, and a polynomial for a range.

    The columns have zero mean over the trials in which the key is active, and are zero in the
    others. Otherwise they would also encode the key that its `when` condition refers to.
    """
    is_active = np.array([parameter.is_active(config) for config in configs])
    values = [config[parameter.name] for config in configs if parameter.is_active(config)]
    if not values:
        return np.zeros((len(configs), 0))
    if parameter.distribution == "choice":
        # Sampled layer weights are all one choice.
        choices = [value if parameter.contains(value) else SEARCHED for value in values]
        columns = np.array([[choice == c for c in parameter.values] for choice in choices], float)
    else:
        degree = int(np.clip(len(values) // _TRIALS_PER_DEGREE, 2, _MAX_POLYNOMIAL_DEGREE))
        columns = (2 * _compute_quantiles(values)[:, None] - 1) ** np.arange(1, degree + 1)
    features = np.zeros((len(configs), columns.shape[1]))
    features[is_active] = columns - columns.mean(0)
    return features


def _test_effect(
    ranks: FloatArray, features: Mapping[str, FloatArray], key: str, controlled_keys: Sequence[str]
) -> _Effect:
    """Return the partial F-test of adding `key` to a regression on `controlled_keys`."""
    # Imported here, because it would delay commands that write no report.
    from scipy.special import fdtrc

    controls = [features[controlled_key] for controlled_key in controlled_keys]
    reduced_error, reduced_rank = _fit_least_squares(ranks, controls)
    full_error, full_rank = _fit_least_squares(ranks, [*controls, features[key]])
    added_dof, residual_dof = full_rank - reduced_rank, len(ranks) - full_rank
    explained_fraction = reduced_error - full_error
    if not added_dof or not residual_dof or explained_fraction < 1e-9:
        return _Effect(1, 0)
    f_statistic = explained_fraction / added_dof / (max(full_error, 1e-12) / residual_dof)
    return _Effect(float(fdtrc(added_dof, residual_dof, f_statistic)), explained_fraction)


def _fit_least_squares(targets: FloatArray, features: Sequence[FloatArray]) -> tuple[float, int]:
    """Return the fraction of the variance that remains, and the rank of the design matrix."""
    design = np.column_stack([np.ones(len(targets)), *features])
    coefficients, _, matrix_rank, _ = np.linalg.lstsq(design, targets, rcond=1e-9)
    return float((targets - design @ coefficients).var() / targets.var()), int(matrix_rank)
