"""Temperature scaling (Guo et al., 2017): fitting, calibration error and interpolation.

Log-probabilities are divided by the temperature, which does not change the ranking of classes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.schemas.result import Calibration

Scores = NDArray[np.floating[Any]]
"""Log-probabilities [n, way]."""
Labels = NDArray[np.int64]

_BIN_COUNT = 10
_MAX_ABS_LOG_TEMPERATURE = 9.0
_MIN_SCORE = -1e6
_CONFIDENCE_TOLERANCE = 1e-3
# A shot count within this factor of the measured range counts as measured.
_SHOT_TOLERANCE_FACTOR = 1.5


def compute_probabilities(scores: Scores, temperature: float) -> NDArray[np.float64]:
    """Return the softmax [n, way] of `scores / temperature`."""
    scaled = scores.astype(np.float64) / temperature
    probabilities: NDArray[np.float64] = np.exp(scaled - scaled.max(1, keepdims=True))
    probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities


def fit_temperature(scores: Scores, labels: Labels, image_count: int) -> float:
    """Return the maximum-likelihood temperature.

    As in Platt scaling, the labels are smoothed by one pseudo-observation, here of the runner-up
    class. Otherwise a few correct predictions would drive the temperature to zero.

    Args:
        scores: Log-probabilities [n, way].
        labels: The true labels [n].
        image_count: The number of distinct images among the n rows.
    """
    scores = np.maximum(scores.astype(np.float64), _MIN_SCORE)
    is_true_class = np.arange(scores.shape[1]) == labels[:, None]
    smoothing = 1 / (image_count + 2)
    runner_up_scores = np.where(is_true_class, -np.inf, scores).max(1)
    observed = (1 - smoothing) * scores[is_true_class].mean() + smoothing * runner_up_scores.mean()
    # The expected score equals `observed` at the optimum.
    return _bisect_temperature(
        lambda value: (compute_probabilities(scores, value) * scores).sum(1).mean(), observed
    )


def match_confidence(scores: Scores, reference_scores: Scores, temperature: float) -> float:
    """Return the temperature that gives `scores` the mean confidence of `reference_scores`.

    Args:
        scores: Log-probabilities [n, way].
        reference_scores: Another classifier's log-probabilities for the same images.
        temperature: That classifier's temperature.
    """
    target = compute_probabilities(reference_scores, temperature).max(1).mean()

    def compute_confidence(value: float) -> float:
        return float(compute_probabilities(scores, value).max(1).mean())

    # Saturated probabilities do not determine a temperature.
    if abs(compute_confidence(temperature) - target) < _CONFIDENCE_TOLERANCE:
        return temperature
    return _bisect_temperature(compute_confidence, min(target, 1 - _CONFIDENCE_TOLERANCE))


def _bisect_temperature(compute_statistic: Callable[[float], float], target: float) -> float:
    """Return the temperature at which a statistic that falls with temperature equals `target`."""
    low, high = -_MAX_ABS_LOG_TEMPERATURE, _MAX_ABS_LOG_TEMPERATURE
    while high - low > 1e-3:
        midpoint = (low + high) / 2
        is_too_low = compute_statistic(np.exp(midpoint)) > target
        low, high = (midpoint, high) if is_too_low else (low, midpoint)
    return float(np.exp((low + high) / 2))


def compute_calibrated_log_loss(
    scores: Scores, labels: Labels, weights: NDArray[np.float64]
) -> float:
    """Return the log loss of `scores` at their best temperature. `weights` [n] have sum 1."""
    probabilities = compute_probabilities(scores, fit_temperature(scores, labels, len(labels)))
    likelihoods = probabilities[np.arange(len(labels)), labels].clip(min=np.finfo(float).tiny)
    return float(-weights @ np.log(likelihoods))


def compute_calibration_error(probabilities: NDArray[np.float64], labels: Labels) -> float:
    """Return the expected calibration error in percent, over ten equal-width confidence bins."""
    confidence = probabilities.max(1)
    bin_indices = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    differences = np.bincount(bin_indices, confidence - (probabilities.argmax(1) == labels))
    return float(100 * np.abs(differences).sum() / len(labels))


def interpolate_temperature(calibration: Calibration | None, way: int, shot: float) -> float:
    """Interpolate log-linearly between the measured tasks. Outside them, use the nearest one."""
    if calibration is None:
        return 1.0
    # Over way first, because the temperature depends more on shot and the grid can have gaps.
    temperatures_by_shot: dict[float, dict[float, float]] = {}
    for task in calibration["tasks"]:
        temperatures_by_shot.setdefault(task["shot"], {})[task["way"]] = task["temperature"]
    temperatures = {k: _interpolate_log_log(way, row) for k, row in temperatures_by_shot.items()}
    return _interpolate_log_log(shot, temperatures)


def _interpolate_log_log(x: float, points: dict[float, float]) -> float:
    log_xs, log_ys = np.log(sorted(points.items())).T
    return float(np.exp(np.interp(np.log(x), log_xs, log_ys)))


def describe_calibration(calibration: Calibration | None, way: int, shot: float) -> str:
    """Describe the calibration error of the measured task that is nearest to `way` and `shot`."""
    if calibration is None:
        return "This model has no calibration, so its probabilities only rank the classes."
    tasks = calibration["tasks"]
    nearest = min(tasks, key=lambda t: (abs(np.log(t["shot"] / shot)), abs(np.log(t["way"] / way))))
    ways = [task["way"] for task in tasks if task["shot"] == nearest["shot"]]
    shots = [task["shot"] for task in tasks]
    nearest_name = f"{nearest['way']}-way {nearest['shot']:g}-shot"
    if not min(ways) <= way <= max(ways):
        unmeasured_task = f"{way} classes"
    elif not min(shots) / _SHOT_TOLERANCE_FACTOR <= shot <= max(shots) * _SHOT_TOLERANCE_FACTOR:
        unmeasured_task = f"{shot:g}-shot tasks"
    else:
        prefix = f"Calibration error on {nearest['images']:,} held-out images, {nearest_name}"
        error_before, error_after = nearest["error_before"], nearest["error_after"]
        if error_after == error_before and interpolate_temperature(calibration, way, shot) == 1:
            return f"{prefix}: {error_before:.1f}%. No temperature is applied, as it did not help."
        return f"{prefix}: {error_before:.1f}% before, {error_after:.1f}% after."
    return (
        f"The calibration error was not measured for {unmeasured_task}. The nearest measured task "
        f"is {nearest_name}."
    )
