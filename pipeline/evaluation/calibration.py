"""Fitting of calibration temperatures on validation data.

A temperature is kept only if it improves the predictions for images that did not fit it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.overrides import TorchFunctionMode

from fsl_models.interface import Features, FewShotModel
from pipeline.data.episodes import Indices, make_episode_labels
from pipeline.data.images import to_device
from pipeline.evaluation.embedding_cache import Embedder
from pipeline.evaluation.temperature_scaling import (
    Labels,
    Scores,
    compute_calibration_error,
    compute_probabilities,
    fit_temperature,
)
from pipeline.schemas.config import Config
from pipeline.schemas.options import EpisodeShape
from pipeline.schemas.result import Calibration, TaskCalibration

if TYPE_CHECKING:
    from data_prep import Split

# 600 images at 84 px; more of smaller images, and fewer of larger ones.
_POOL_PIXELS = 600 * 84**2
_POOL_SIZE_RANGE = (300, 2000)
_WAYS = (2, 5, 15, 40)
_SHOTS = (1, 5, 20)
_QUERIES_PER_CLASS = 5
_PREDICTIONS_PER_TASK = 1000
_FOLD_COUNT = 5

# Costs are counts of computed tensor elements. A timer would make the result irreproducible.
DEFAULT_COST_BUDGET = 1e9
_COST_PER_OPERATION = 5000
# For methods that run the backbone in each episode, and backpropagate, which is not counted.
_UNCACHED_COST_FACTOR = 4


@torch.no_grad()
def calibrate_on_episodes(
    model: FewShotModel, split: Split, config: Config, *, cost_budget: float = DEFAULT_COST_BUDGET
) -> Calibration:
    """Fit a temperature for each of several (way, shot) tasks, starting with the configured one.

    Args:
        model: The trained model.
        split: The validation split.
        config: Its `eval` options give the main task and the seed.
        cost_budget: The number of tensor elements that the episodes may compute. An expensive
            method gets fewer episodes and tasks, but at least one episode of the main task.
    """
    shape = config.eval.episode_shape
    pool = _EmbeddingPool(model.eval(), split, shape, config.eval.seed)
    main_shot = min(shape.shot, pool.max_shot)
    main_task, cost = pool.calibrate_task(shape.way, main_shot, cost_budget / 2)
    tasks, remaining_budget = [main_task], cost_budget - cost
    pending_tasks = pool.list_other_tasks(shape.way, main_shot)
    while pending_tasks and remaining_budget > 0:
        task_budget = max(remaining_budget / len(pending_tasks), cost_budget / 6)
        task, cost = pool.calibrate_task(*pending_tasks.pop(0), task_budget)
        tasks.append(task)
        remaining_budget -= cost
    return {**main_task, "tasks": tasks}


def calibrate_on_predictions(
    log_probabilities: ArrayLike, labels: ArrayLike, shot: float
) -> Calibration:
    """Fit one temperature for a closed set, and measure its error by cross-validation.

    Args:
        log_probabilities: Each image's out-of-fold prediction [n, way].
        labels: The true labels [n].
        shot: The number of support images per class behind those predictions.
    """
    scores, labels = np.asarray(log_probabilities, np.float64), np.asarray(labels, np.int64)
    fold_indices = np.random.default_rng(0).permutation(len(labels)) % _FOLD_COUNT
    calibrated = np.empty_like(scores)
    for fold_index in np.unique(fold_indices):
        is_fit = fold_indices != fold_index
        temperature = fit_temperature(scores[is_fit], labels[is_fit], int(is_fit.sum()))
        calibrated[~is_fit] = compute_probabilities(scores[~is_fit], temperature)
    held_out = _Predictions(scores, labels, np.arange(len(labels)))
    temperature = fit_temperature(scores, labels, len(labels))
    task = _select_temperature(shot, temperature, held_out, calibrated)
    return {**task, "tasks": [task]}


class _Predictions(NamedTuple):
    scores: Scores
    labels: Labels
    image_indices: Indices
    """[n]. An image can be a query in several episodes."""

    @property
    def image_count(self) -> int:
        return len(np.unique(self.image_indices))


def _select_temperature(
    shot: float, temperature: float, held_out: _Predictions, calibrated: NDArray[np.float64]
) -> TaskCalibration:
    """Keep `temperature` if `calibrated` [n, way] improves on `held_out`, and otherwise use 1."""
    uncalibrated = compute_probabilities(held_out.scores, 1)
    error_before = compute_calibration_error(uncalibrated, held_out.labels)
    error_after = compute_calibration_error(calibrated, held_out.labels)
    # The binned error is noisy on a few images, so the likelihood must improve too.
    rows = np.arange(len(held_out.labels))
    log_likelihood_before, log_likelihood_after = (
        np.log(probabilities[rows, held_out.labels].clip(min=np.finfo(float).tiny)).mean()
        for probabilities in (uncalibrated, calibrated)
    )
    is_better = error_after < error_before and log_likelihood_after > log_likelihood_before
    return {
        "way": held_out.scores.shape[1],
        "shot": shot,
        "temperature": temperature if is_better else 1.0,
        "error_before": error_before,
        "error_after": error_after if is_better else error_before,
        "images": held_out.image_count,
    }


class _CostCounter(TorchFunctionMode):
    """Counts the elements that torch operations compute, as a deterministic measure of time."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            is_view = result._base is not None
            self.cost += _COST_PER_OPERATION + (0 if is_view else result.numel())
        return result


class _EmbeddingPool:
    """A sample of a split's images, embedded once.

    A third of each class is held out from the fit, and used only as queries to measure the error.
    """

    def __init__(self, model: FewShotModel, split: Split, shape: EpisodeShape, seed: int) -> None:
        self._model, self._seed = model, seed
        rows = _sample_pool_rows(split, shape, np.random.default_rng(seed))
        embedder = Embedder(model, split)
        self._device = embedder.device
        self._support_features, self._query_features = (
            [torch.cat(layer) for layer in zip(*batches, strict=True)]
            for batches in zip(*embedder.iter_batches(rows.ravel()), strict=True)
        )
        fit_count = rows.shape[1] - max(1, rows.shape[1] // 3)
        indices = np.arange(rows.size).reshape(rows.shape)
        self._fit_indices, self._held_out_indices = np.split(indices, [fit_count], axis=1)
        self.max_shot = max(1, fit_count - 2)

    def list_other_tasks(self, main_way: int, main_shot: int) -> list[tuple[int, int]]:
        """Return (way, shot) pairs: first those with `main_way`, and then by support set size."""
        max_way = len(self._fit_indices)
        ways = {main_way, max_way, *(way for way in _WAYS if 1.3 * way < max_way)}
        ways = {main_way} if self._model.fixed_way else ways
        shots = {main_shot, *(min(shot, self.max_shot) for shot in _SHOTS)}
        tasks = {(way, shot) for way in ways for shot in shots} - {(main_way, main_shot)}
        return sorted(tasks, key=lambda task: (task[0] != main_way, task[0] * task[1], task))

    def calibrate_task(self, way: int, shot: int, budget: float) -> tuple[TaskCalibration, int]:
        """Calibrate on as many episodes as `budget` allows, at least one. Also return the cost."""
        rng = np.random.default_rng([self._seed, way, shot])
        with _CostCounter() as counter:
            episodes = [self._run_episode(rng, way, shot)]
        episode_cost = counter.cost * (
            1 if self._model.has_cacheable_embeddings else _UNCACHED_COST_FACTOR
        )
        max_episodes = math.ceil(_PREDICTIONS_PER_TASK / (way * _QUERIES_PER_CLASS))
        while len(episodes) < max_episodes and (len(episodes) + 1) * episode_cost <= budget:
            episodes.append(self._run_episode(rng, way, shot))
        columns = [np.concatenate(column) for column in zip(*episodes, strict=True)]
        is_held_out = np.isin(columns[-1], self._held_out_indices)
        fit = _Predictions(*(column[~is_held_out] for column in columns))
        held_out = _Predictions(*(column[is_held_out] for column in columns))
        # With two images per class, one is the support and the other is held out.
        temperature = 1.0
        if fit.image_count:
            temperature = fit_temperature(fit.scores, fit.labels, fit.image_count)
        calibrated = compute_probabilities(held_out.scores, temperature)
        task = _select_temperature(shot, temperature, held_out, calibrated)
        return task, len(episodes) * episode_cost

    def _run_episode(self, rng: np.random.Generator, way: int, shot: int) -> _Predictions:
        """Adapt once, and classify both fit images and held-out images."""
        classes = rng.choice(len(self._fit_indices), way, replace=False)
        support, fit_queries = np.split(rng.permuted(self._fit_indices[classes], axis=1), [shot], 1)
        held_out_queries = rng.permuted(self._held_out_indices[classes], axis=1)
        queries = np.hstack([q[:, :_QUERIES_PER_CLASS] for q in (fit_queries, held_out_queries)])
        support_labels, labels = make_episode_labels(EpisodeShape(way, shot, queries.shape[1]))
        features = self._select_features(self._support_features, support)
        state = self._model.adapt(features, to_device(support_labels, self._device), way)
        scores = self._model.score(state, self._select_features(self._query_features, queries))
        return _Predictions(scores.float().cpu().numpy(), labels, queries.ravel())

    def _select_features(self, features: Features, indices: Indices) -> Features:
        flat_indices = to_device(indices.ravel(), self._device)
        return [tensor.index_select(0, flat_indices) for tensor in features]


def _sample_pool_rows(split: Split, shape: EpisodeShape, rng: np.random.Generator) -> Indices:
    """Return rows [classes, images per class], with no two near-duplicates in a class."""
    class_rows = []
    for rows in np.split(np.arange(len(split)), split.counts.cumsum()[:-1]):
        distinct_rows = rows[np.unique(split.groups[rows], return_index=True)[1]]
        class_rows.append(distinct_rows if len(distinct_rows) > 1 else rows)
    counts = np.array([len(rows) for rows in class_rows])
    pool_size = int(np.clip(_POOL_PIXELS // split.size**2, *_POOL_SIZE_RANGE))
    min_per_class = min(int(counts.min()), max(20, 2 * shape.shot))
    classes = rng.permutation(len(counts))[: max(shape.way, pool_size // min_per_class)]
    per_class = min(int(counts[classes].min()), max(min_per_class, pool_size // len(classes)))
    return np.stack([rng.choice(class_rows[index], per_class, replace=False) for index in classes])
