"""The score of a model under each protocol, and the paired comparison of two configurations."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from fsl_models.interface import FewShotModel
from pipeline.data.episodes import (
    ALL_EPISODES,
    Episodes,
    EpisodeSampler,
    EpisodeShard,
    Indices,
    RngStream,
    get_duplicate_groups,
    make_episode_labels,
)
from pipeline.data.folds import Fold, expand_labels
from pipeline.evaluation.confidence_intervals import (
    Values,
    compute_clustered_ci95,
    compute_episode_ci95,
    compute_jackknife_ci95,
    compute_seed_ci95,
)
from pipeline.evaluation.confusions import find_top_confusions
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.evaluation.image_accuracy import (
    compute_balanced_accuracy,
    compute_image_weights,
    summarize_image_accuracy,
)
from pipeline.evaluation.temperature_scaling import compute_calibrated_log_loss
from pipeline.schemas.options import EvalOptions
from pipeline.schemas.result import (
    Confusion,
    Metric,
    PairedDifference,
    ScoreSummary,
    ValidationEpisodes,
    Verdict,
)

if TYPE_CHECKING:
    from data_prep import Split

FULL_FOLDS_DESIGN_EFFECT = 2.0
"""The variance of a cross-validation score on all images, relative to that of independent ones.

Each image is also a support image of the others, so errors are correlated. With 1, 95% intervals
covered as few as 85% of the draws of `benchmarks.interval_coverage`.
"""

_ROTATION_SUFFIX = re.compile(r"/rot\d{3}$")


@dataclass(frozen=True)
class Score(ABC):
    """A model's predictions on the samples of one split: episodes, or single images."""

    split_name: str
    class_names: tuple[str, ...]
    accuracies: Values
    """[samples], in percent."""

    @property
    def mean(self) -> float:
        """The value that selects among models, and that is reported."""
        return self.compute_mean(self.accuracies)

    def compute_mean(self, values: Values) -> float:
        """Average `values` [samples] with the weights of this score's metric."""
        return float(values.mean())

    def to_validation_episodes(self, data_digest: str) -> ValidationEpisodes:
        """Return the per-sample record with which the registry compares two models."""
        return {"data": data_digest, "accuracies": self.accuracies.round(3).tolist()}

    @abstractmethod
    def summarize(self) -> ScoreSummary:
        """Return the accuracy with its intervals, as result.json stores it."""

    @abstractmethod
    def find_confusions(self) -> list[Confusion]:
        """Return the pairs of classes with the most errors."""

    @abstractmethod
    def compute_sample_ci95(self, values: Values) -> float:
        """Return the interval of the mean of `values` [samples] over the choice of samples."""

    @abstractmethod
    def compute_class_ci95(self, values: Values) -> float | None:
        """Return the interval of the mean of `values` [samples] over the choice of classes."""

    @abstractmethod
    def compute_generalization_ci95(self, values: Values) -> float | None:
        """Return the interval of the mean of `values` over every source of sampling error."""


@dataclass(frozen=True)
class EpisodeScore(Score):
    """Predictions on episodes of held-out classes."""

    episodes: Episodes
    predictions: Indices
    """[episodes, way * query]."""

    def summarize(self) -> ScoreSummary:
        way, shot, query = self.episodes.shape
        return {
            "accuracy": self.mean,
            "ci95": compute_episode_ci95(self.accuracies),
            "class_ci95": self.compute_class_ci95(self.accuracies),
            "split": self.split_name,
            "episodes": len(self.accuracies),
            "way": way,
            "shot": shot,
            "query": query,
        }

    def find_confusions(self) -> list[Confusion]:
        shape, classes, rows = self.episodes
        support_labels, query_labels = make_episode_labels(shape)
        pair_counts = np.zeros((len(self.class_names),) * 2, np.int64)
        np.add.at(pair_counts, (classes[:, :, None], classes[:, None, :]), shape.query)
        return find_top_confusions(
            self.split_name,
            self.class_names,
            rows[:, len(support_labels) :].ravel(),
            classes[:, query_labels].ravel(),
            np.take_along_axis(classes, self.predictions, 1).ravel(),
            pair_counts,
        )

    def compute_sample_ci95(self, values: Values) -> float:
        return compute_episode_ci95(values)

    def compute_class_ci95(self, values: Values) -> float | None:
        classes = get_independent_classes(self.class_names, self.episodes)
        return compute_jackknife_ci95(values, classes)

    def compute_generalization_ci95(self, values: Values) -> float | None:
        return self.compute_class_ci95(values)


@dataclass(frozen=True)
class CrossValidationScore(Score):
    """Out-of-fold predictions on the images of a closed set. Each accuracy is 0 or 100."""

    rows: Indices
    """[images]."""
    labels: Indices
    """[images]."""
    groups: Indices
    """[images], equal for near-duplicates."""
    log_probabilities: NDArray[np.float32]
    """[images, classes]."""
    fold_indices: Indices
    """[images], the fold that held each one out."""
    shot: int
    """The mean number of support images per class."""
    metric: Metric
    design_effect: float = 1
    """Multiplies the variance in every interval."""

    @classmethod
    def from_folds(
        cls,
        fold_outputs: Sequence[NDArray[np.float32]],
        folds: Sequence[Fold],
        class_names: tuple[str, ...],
        labels: Indices,
        groups: Indices,
        *,
        metric: Metric = "balanced_accuracy",
        split_name: str = "held-out",
        design_effect: float = FULL_FOLDS_DESIGN_EFFECT,
    ) -> Self:
        """Score each fold's log-probabilities. `labels` and `groups` cover the whole split."""
        log_probabilities = np.concatenate(fold_outputs)
        rows = np.concatenate([fold.held_out_rows for fold in folds])
        return cls(
            split_name=split_name,
            class_names=class_names,
            accuracies=100.0 * (log_probabilities.argmax(1) == labels[rows]),
            rows=rows,
            labels=labels[rows],
            groups=groups[rows],
            log_probabilities=log_probabilities,
            fold_indices=expand_labels(np.array([len(fold.held_out_rows) for fold in folds])),
            shot=max(1, round(len(folds[0].train_rows) / len(class_names))),
            metric=metric,
            design_effect=design_effect,
        )

    @property
    def fold_count(self) -> int:
        return int(self.fold_indices.max()) + 1

    @property
    def weights(self) -> Values:
        """[images], each image's weight in the metric."""
        return compute_image_weights(self.labels, self.metric)

    @cached_property
    def log_loss(self) -> float:
        """After calibration. On a few images, it ranks models with less noise than `mean`."""
        return compute_calibrated_log_loss(self.log_probabilities, self.labels, self.weights)

    def compute_mean(self, values: Values) -> float:
        if self.metric == "accuracy":
            return float(values.mean())
        return compute_balanced_accuracy(values, self.labels)

    def to_validation_episodes(self, data_digest: str) -> ValidationEpisodes:
        record = super().to_validation_episodes(data_digest)
        record["weights"], record["groups"] = self.weights.tolist(), self.groups.tolist()
        record["rows"] = self.rows.tolist()
        return record

    def summarize(self) -> ScoreSummary:
        image_count, way = self.log_probabilities.shape
        return {
            **summarize_image_accuracy(
                self.accuracies, self.labels, self.groups, self.metric, self.design_effect
            ),
            "class_ci95": None,
            "split": self.split_name,
            "folds": self.fold_count,
            "episodes": self.fold_count,
            "way": way,
            "shot": self.shot,
            "query": max(1, round(image_count / way / self.fold_count)),
        }

    def find_confusions(self) -> list[Confusion]:
        way = len(self.class_names)
        pair_counts = np.bincount(self.labels, minlength=way)[:, None].repeat(way, 1)
        predictions = self.log_probabilities.argmax(1)
        return find_top_confusions(
            "train", self.class_names, self.rows, self.labels, predictions, pair_counts
        )

    def compute_sample_ci95(self, values: Values) -> float:
        return math.sqrt(self.design_effect) * compute_clustered_ci95(
            values, self.weights, self.groups
        )

    def compute_class_ci95(self, values: Values) -> None:
        """The model is only ever used on these classes, so they are not a sample."""

    def compute_generalization_ci95(self, values: Values) -> float:
        return self.compute_sample_ci95(values)


def get_independent_classes(class_names: Sequence[str], episodes: Episodes) -> Indices:
    """Return class ids [episodes, way] that are equal for the rotations of one character.

    Those are separate classes, but not independent samples.
    """
    base_names = [_ROTATION_SUFFIX.sub("", name) for name in class_names]
    _, base_classes = np.unique(base_names, return_inverse=True)
    return base_classes[episodes.classes]


def sample_scoring_episodes(split: Split, options: EvalOptions, indices: range) -> Episodes:
    """Return the episodes of `score_split` that have these indices."""
    groups = get_duplicate_groups(split, options)
    sampler = EpisodeSampler(split.counts, options.episode_shape, options.seed, groups=groups)
    return sampler.sample_episodes(RngStream.SCORING, indices)


def score_split(
    model: FewShotModel,
    split: Split,
    options: EvalOptions,
    episode_count: int,
    shard: EpisodeShard = ALL_EPISODES,
) -> EpisodeScore:
    """Score episodes from the whole of `split`, independent of any trial's validation episodes."""
    episodes = sample_scoring_episodes(split, options, shard.get_indices(episode_count))
    output = evaluate_episodes(model, split, episodes)
    return EpisodeScore(split.name, split.classes, output.accuracies, episodes, output.predictions)


def compare_scores(candidate: Sequence[Score], reference: Sequence[Score]) -> PairedDifference:
    """Return `candidate` minus `reference`. Each has one score per seed, on the same samples."""
    differences = np.mean([score.accuracies for score in candidate], 0)
    differences -= np.mean([score.accuracies for score in reference], 0)
    mean_difference = candidate[0].compute_mean(differences)
    data_ci95 = candidate[0].compute_generalization_ci95(differences)
    seed_ci95 = compute_seed_ci95([s.mean for s in candidate], [s.mean for s in reference])
    verdict: Verdict
    if data_ci95 is None:
        verdict = "too_few_classes"
    elif abs(mean_difference) <= math.hypot(data_ci95, seed_ci95 or 0):
        verdict = "within_noise"
    elif seed_ci95 is None:
        verdict = "unconfirmed"
    else:
        verdict = "better" if mean_difference > 0 else "worse"
    return {
        "mean": mean_difference,
        "ci95": candidate[0].compute_sample_ci95(differences),
        "class_ci95": candidate[0].compute_class_ci95(differences),
        "seed_ci95": seed_ci95,
        "verdict": verdict,
    }
