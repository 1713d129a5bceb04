"""The standard few-shot protocol: training, validation and test classes are disjoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from fsl_models.interface import FewShotModel
from pipeline.data.episodes import (
    ALL_EPISODES,
    Episodes,
    EpisodeSampler,
    EpisodeShard,
    RngStream,
    count_groups,
    get_duplicate_groups,
    make_episode_labels,
)
from pipeline.evaluation.calibration import calibrate_on_episodes
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.evaluation.scores import EpisodeScore, Score, score_split
from pipeline.models.factory import copy_state_dict
from pipeline.training.job import TrainingJob
from pipeline.training.protocols.base import FinalModel, TrainingProtocol
from pipeline.training.trainer import EpisodeIndices

if TYPE_CHECKING:
    from data_prep import Split


class HeldOutClassProtocol(TrainingProtocol):
    """Trains one model, and keeps the weights of its best validation."""

    name = "held-out classes"
    model_count = 1
    keeps_best_weights = True

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job)
        config = job.config
        self._options = config.eval
        groups = get_duplicate_groups(job.train_split, config.eval)
        self._sampler = EpisodeSampler(
            job.train_split.counts, config.train.episode_shape, config.seed, groups=groups
        )

    @property
    def max_shard_count(self) -> int:
        return self._options.final_validation_episodes

    def sample_episode(self, model_index: int, step: int) -> EpisodeIndices:
        shape, _, rows = self._sampler.sample_episodes(RngStream.TRAINING, [step])
        return EpisodeIndices(rows[0], *make_episode_labels(shape), shape.way)

    @cached_property
    def _validation_episodes(self) -> Episodes:
        options, split = self._options, self.job.val_split
        groups = get_duplicate_groups(split, options)
        sampler = EpisodeSampler(
            split.counts, options.episode_shape, options.seed, options.pool, groups
        )
        return sampler.sample_episodes(RngStream.TRIAL_VALIDATION, range(options.episodes))

    def validate(self, models: Sequence[FewShotModel]) -> tuple[float, dict[str, float]]:
        output = evaluate_episodes(models[0], self.job.val_split, self._validation_episodes)
        return float(output.accuracies.mean()), output.diagnostics

    def score_validation(self, device: torch.device, shard: EpisodeShard = ALL_EPISODES) -> Score:
        (model,), options = self.load_trained_models(device), self._options
        return score_split(
            model, self.job.val_split, options, options.final_validation_episodes, shard
        )

    def score_test(
        self, test_split: Split, device: torch.device, shard: EpisodeShard = ALL_EPISODES
    ) -> Score:
        (model,) = self.load_trained_models(device)
        return score_split(model, test_split, self._options, self._options.test_episodes, shard)

    def merge_scores(self, shard_scores: Sequence[Score]) -> Score:
        scores = cast("Sequence[EpisodeScore]", shard_scores)
        return replace(
            scores[0],
            accuracies=np.concatenate([score.accuracies for score in scores]),
            predictions=np.concatenate([score.predictions for score in scores]),
            episodes=scores[0].episodes._replace(
                classes=np.concatenate([score.episodes.classes for score in scores]),
                rows=np.concatenate([score.episodes.rows for score in scores]),
            ),
        )

    def score_other_shot(self, test_split: Split, device: torch.device) -> Score | None:
        options = replace(self._options, shot=5 if self._options.shot == 1 else 1)
        group_counts = count_groups(test_split.counts, get_duplicate_groups(test_split, options))
        has_enough_images = (
            test_split.counts.min() >= options.episode_shape.images_per_class
            and group_counts.min() > options.shot
        )
        if not options.other_shot_episodes or not has_enough_images:
            return None
        (model,) = self.load_trained_models(device)
        return score_split(model, test_split, options, options.other_shot_episodes)

    def fit_final_model(self, test_score: Score, device: torch.device) -> FinalModel:
        (model,) = self.load_trained_models(device)
        calibration = calibrate_on_episodes(model, self.job.val_split, self.job.config)
        return FinalModel(copy_state_dict(model), calibration, None)
