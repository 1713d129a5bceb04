"""The protocol for small collections: all classes at once, with images held out in folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from fsl_models.interface import FewShotModel
from pipeline.data.episodes import (
    ALL_EPISODES,
    EpisodeShard,
    Indices,
    RngStream,
    create_rng,
    find_group_representatives,
    get_duplicate_groups,
)
from pipeline.data.folds import (
    Fold,
    expand_labels,
    make_full_folds,
    make_selection_folds,
    make_test_folds,
)
from pipeline.evaluation.calibration import calibrate_on_predictions
from pipeline.evaluation.embedded_split import EmbeddedSplit, fit_out_of_fold_threshold
from pipeline.evaluation.image_review import (
    compute_shot_curve,
    count_confusions,
    find_suspect_labels,
)
from pipeline.evaluation.nested_cross_validation import NestedCandidate, compute_inner_losses
from pipeline.evaluation.scores import FULL_FOLDS_DESIGN_EFFECT, CrossValidationScore, Score
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.schemas.result import ImageReview, Metric
from pipeline.schemas.support_set import SupportSet
from pipeline.training.job import TrainingJob
from pipeline.training.protocols.base import FinalModel, TrainingProtocol
from pipeline.training.trainer import EpisodeIndices, Trainer

if TYPE_CHECKING:
    from data_prep import Split


class ClosedSetProtocol(TrainingProtocol):
    """Trains one model per fold. `folds` defaults to the selection folds.

    With `eval.selection=nested` those cover all images, and are also the test folds. A search then
    corrects the winner's test score for the selection, with `score_nested_folds`.

    The last weights are kept, because the final model has no validation data.
    """

    name = "closed set"
    keeps_best_weights = False

    def __init__(self, job: TrainingJob, folds: Sequence[Fold] | None = None) -> None:
        super().__init__(job)
        self._split, options = job.train_split, job.config.eval
        self._groups = get_duplicate_groups(self._split, options)
        self._metric: Metric = "balanced_accuracy" if options.is_balanced else "accuracy"
        make_folds = make_full_folds if options.is_nested else make_selection_folds
        self._folds = folds or make_folds(
            self._split.counts, options.folds, options.seed, self._groups
        )
        self._has_duplicates = len(np.unique(self._groups)) < len(self._groups)
        self._labels = expand_labels(self._split.counts)
        self._class_rows = [self._split_trainable_rows(fold.train_rows) for fold in self._folds]
        self.model_count = len(self._folds)
        self.has_training_episodes = all(len(classes) > 1 for classes in self._class_rows)

    def _split_trainable_rows(self, rows: Indices) -> list[Indices]:
        """Split sorted `rows` by class, omitting classes too small for a support and a query."""
        class_rows = np.split(rows, np.bincount(self._labels[rows]).cumsum()[:-1])
        return [part for part in class_rows if len(np.unique(self._groups[part])) > 1]

    def sample_episode(self, model_index: int, step: int) -> EpisodeIndices:
        """`train.way`, `shot` and `query` are upper bounds. At most half of a class are queries."""
        class_rows, shape = self._class_rows[model_index], self.job.config.train.episode_shape
        rng = create_rng(self.job.config.seed, RngStream.TRAINING, step)
        way = min(shape.way, len(class_rows))
        support, queries = [], []
        for class_index in rng.choice(len(class_rows), way, replace=False):
            rows = rng.permutation(class_rows[class_index])
            if self._has_duplicates:
                rows = find_group_representatives(rows, self._groups)
            query_count = min(shape.query, len(rows) // 2)
            queries.append(rows[:query_count])
            support.append(rows[query_count:][: shape.shot])
        support_labels = expand_labels(np.array([len(rows) for rows in support]))
        query_labels = expand_labels(np.array([len(rows) for rows in queries]))
        return EpisodeIndices(np.concatenate(support + queries), support_labels, query_labels, way)

    def validate(self, models: Sequence[FewShotModel]) -> tuple[float, dict[str, float]]:
        score, diagnostics = self._predict_held_out("selection", self._embed_split(models))
        return score.mean, diagnostics

    def score_validation(
        self, device: torch.device, shard: EpisodeShard = ALL_EPISODES
    ) -> CrossValidationScore:
        embedded = self._embed_split(self.load_trained_models(device))
        return self._predict_held_out("selection", embedded)[0]

    def score_test(
        self, test_split: Split, device: torch.device, shard: EpisodeShard = ALL_EPISODES
    ) -> Score:
        """Retrain for each test fold. `test_split` is unused, since a closed set's is empty."""
        protocol = self._create_test_protocol()
        embedded = protocol._embed_split(protocol._retrain(".report.pt", device))
        return protocol._predict_held_out("held-out", embedded)[0]

    def score_nested_folds(self, device: torch.device) -> NestedCandidate:
        """Score a job that needs no training in the outer and inner folds. It has no checkpoint."""
        model = create_model(self.job.config, self._split.channels, device)
        embedded = EmbeddedSplit(model, self._split, self.job.config)
        return NestedCandidate(
            self._predict_held_out("held-out", [embedded] * self.model_count)[0],
            compute_inner_losses(embedded.classify_rows, self._folds, self._labels, self._metric),
        )

    def fit_final_model(self, test_score: Score, device: torch.device) -> FinalModel:
        """Retrain on all images, which also become the model's support set."""
        assert isinstance(test_score, CrossValidationScore)
        rows = np.arange(len(self._split))
        (model,) = ClosedSetProtocol(self.job, [Fold(rows, rows[:0])])._retrain(".final.pt", device)
        review, threshold = self._review_images(test_score, device)
        pixels = self._split.take(rows)
        return FinalModel(
            copy_state_dict(model),
            calibrate_on_predictions(
                test_score.log_probabilities, test_score.labels, test_score.shot
            ),
            SupportSet(self._split.classes, self._labels, pixels, rejection_threshold=threshold),
            review,
        )

    def _review_images(
        self, test_score: CrossValidationScore, device: torch.device
    ) -> tuple[ImageReview, float | None]:
        """Return the review of the images and the rejection threshold, from the test's models."""
        protocol, scores = self._create_test_protocol(), [test_score]
        models = protocol._retrain(".report.pt", device)
        embedded = protocol._embed_split(models)
        if not self.job.config.eval.is_nested:
            scores.append(self.score_validation(device))
        review: ImageReview = {
            "confusion_counts": count_confusions(test_score),
            "suspect_labels": find_suspect_labels(scores),
            "shot_curve": [],
        }
        if not self._is_trained(models[0]):
            review["shot_curve"] = compute_shot_curve(
                embedded[0].classify_rows, protocol._folds, self._labels, self._metric
            )
        return review, fit_out_of_fold_threshold(embedded, protocol._folds)

    def _create_test_protocol(self) -> ClosedSetProtocol:
        options = self.job.config.eval
        if options.is_nested:
            return self
        folds = make_test_folds(self._split.counts, options.folds, options.seed, self._groups)
        return ClosedSetProtocol(self.job, folds)

    def _retrain(self, checkpoint_suffix: str, device: torch.device) -> list[FewShotModel]:
        checkpoint_path = self.job.checkpoint_path.with_suffix(checkpoint_suffix)
        trainer = Trainer(replace(self.job, checkpoint_path=checkpoint_path), device, self)
        trainer.train_until(trainer.total_steps)
        trainer.save_checkpoint()
        return trainer.models

    def _is_trained(self, model: FewShotModel) -> bool:
        return bool(self.job.config.train.episodes) and any(
            p.requires_grad for p in model.parameters()
        )

    def _embed_split(self, models: Sequence[FewShotModel]) -> list[EmbeddedSplit]:
        """Return the split as each fold's model embeds it. Untrained models are all equal."""
        config = self.job.config
        if not self._is_trained(models[0]):
            return [EmbeddedSplit(models[0], self._split, config)] * len(models)
        return [
            EmbeddedSplit(model, self._split, config, keeps_embeddings=False) for model in models
        ]

    def _predict_held_out(
        self, split_name: str, embedded: Sequence[EmbeddedSplit]
    ) -> tuple[CrossValidationScore, dict[str, float]]:
        """Return the out-of-fold score, and the diagnostics of the last fold."""
        pairs = zip(embedded, self._folds, strict=True)
        score = CrossValidationScore.from_folds(
            [split.classify_rows(*fold) for split, fold in pairs],
            self._folds,
            self._split.classes,
            self._labels,
            self._groups,
            metric=self._metric,
            split_name=split_name,
            design_effect=FULL_FOLDS_DESIGN_EFFECT if self.job.config.eval.is_nested else 1,
        )
        return score, embedded[-1].diagnostics
