"""Episodic training of any `FewShotModel`."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fsl_models.interface import FewShotModel
from pipeline.data.batch_loader import BatchLoader, RawBatch
from pipeline.data.episodes import Indices, RngStream, create_rng
from pipeline.data.images import to_device
from pipeline.models.factory import can_capture_backbone, copy_state_dict, create_model
from pipeline.schemas.config import Config
from pipeline.schemas.validation_record import ValidationRecord, get_validation_steps
from pipeline.training.checkpoint import read_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.training.loop import TrainingLoop
from pipeline.training.lr_schedules import compute_lr_multiplier
from pipeline.training.optimizer import ParameterGroup, create_optimizer
from pipeline.training.step_schedule import StepSchedule


class EpisodeBatch(NamedTuple):
    """One training episode on the device. The fields follow `FewShotModel.loss`."""

    images: RawBatch
    support_labels: Tensor
    query_labels: Tensor
    way: int
    max_shot: int


class EpisodeIndices(NamedTuple):
    """One training episode, as indices into the training split."""

    rows: Indices
    """The support's rows, then the queries'."""
    support_labels: Indices
    query_labels: Indices
    way: int


class EpisodeSource(ABC):
    """The part of a protocol that the trainer uses."""

    model_count: int
    """How many models are trained together: one, or one per cross-validation fold."""
    keeps_best_weights: bool
    """Whether the weights of the best validation are kept, instead of the last."""
    has_training_episodes = True

    @abstractmethod
    def sample_episode(self, model_index: int, step: int) -> EpisodeIndices:
        """Return the training episode of one model at `step`."""

    @abstractmethod
    def validate(self, models: Sequence[FewShotModel]) -> tuple[float, dict[str, float]]:
        """Return the validation accuracy in percent, and the model's diagnostics."""


class Trainer(TrainingLoop[list[EpisodeBatch]]):
    """Trains a job's models on the episodes of `source`. See `protocols.create_trainer`."""

    def __init__(self, job: TrainingJob, device: torch.device, source: EpisodeSource) -> None:
        self._config = config = job.config
        self._source = source
        self.models = _create_models(job, source.model_count, device)
        self.model = self.models[0]
        # For dropout in a plug-in or a timm model.
        torch.manual_seed(config.seed)
        if config.pretrain.epochs:
            self.model.backbone.load_state_dict(safetensors.torch.load_file(job.pretrained_path))
        self._loader = BatchLoader(self.model, job.train_split)
        backbones = [model.backbone for model in self.models]
        backbone_parameters = list(nn.ModuleList(backbones).parameters())
        parameters = list(nn.ModuleList(self.models).parameters())
        excluded = set(backbone_parameters)
        head_parameters = [parameter for parameter in parameters if parameter not in excluded]
        param_groups = [
            ParameterGroup(backbone_parameters, config.train.lr),
            ParameterGroup(head_parameters, config.train.lr * config.train.head_lr_factor),
        ]
        is_trainable = source.has_training_episodes and any(p.requires_grad for p in parameters)
        skips_backbone = self._loader.uses_feature_cache
        super().__init__(
            _get_checkpointed_module(self.models, config),
            create_optimizer(config.train, backbones, param_groups, config.train.weight_decay),
            job.checkpoint_path,
            StepSchedule(
                config.train.episodes if is_trainable else 0,
                config.train.segment_steps,
                job.time_budget,
            ),
            use_cuda_graph=self.model.supports_cuda_graph
            and (skips_backbone or can_capture_backbone(config)),
            use_fused_kernels=bool(config.train.fused_kernels),
        )

    def get_lr_multiplier(self, step: int) -> float:
        return compute_lr_multiplier(self._config.train, step, self.schedule)

    def load_batch(self, step: int) -> list[EpisodeBatch]:
        """Return one episode for each model."""
        return [self._load_episode(index, step) for index in range(len(self.models))]

    def _load_episode(self, model_index: int, step: int) -> EpisodeBatch:
        options = self._config.train
        rows, support_labels, query_labels, way = self._source.sample_episode(model_index, step)
        rng = create_rng(self._config.seed, RngStream.AUGMENTATION, step)
        return EpisodeBatch(
            self._loader.load_raw_batch(rows, options.augment, options.size, rng),
            to_device(support_labels, self.device),
            to_device(query_labels, self.device),
            way,
            max_shot=int(np.bincount(support_labels).max()),
        )

    def compute_loss(self, batch: list[EpisodeBatch]) -> Tensor:
        losses = [
            model.loss(self._loader.create_inputs(episode.images), *episode[1:])
            for model, episode in zip(self.models, batch, strict=True)
        ]
        return torch.stack(losses).mean()

    def iter_validations(self, deadline: float = math.inf) -> Iterator[ValidationRecord]:
        """Train to the end, yielding each validation after it has been checkpointed.

        A resumed trainer first yields the earlier validations. See `train_until` for `deadline`.
        """
        records = self.history.records
        yield from list(records)
        last_step = records[-1].resource_step if records else 0
        all_steps = get_validation_steps(self._config.eval.validations)
        remaining_steps = [step for step in all_steps if step > last_step]
        validation_seconds = 0.0
        for resource_step in remaining_steps:
            later_steps = [step for step in remaining_steps if step > resource_step]
            milestones = self.schedule.milestones
            # In a very short run several steps fall on one episode, which counts as the last.
            if later_steps and milestones[resource_step - 1] == milestones[later_steps[0] - 1]:
                continue
            reserved_seconds = (1 + len(later_steps)) * validation_seconds
            start_time = time.time()
            loss = self.train_segments(resource_step, deadline, reserved_seconds)
            validation_start_time = time.time()
            accuracy, diagnostics = self._source.validate(self.models)
            validation_seconds = time.time() - validation_start_time
            best = records[-1].score if records and self._source.keeps_best_weights else -math.inf
            if accuracy >= best:
                self.history.best_state_dict = copy_state_dict(self.module)
            record = ValidationRecord(
                episode=self.step,
                resource_step=resource_step,
                score=max(accuracy, best),
                metrics={"train_loss": loss, "val_accuracy": accuracy} | diagnostics,
                seconds=time.time() - start_time,
                timestamp=time.time(),
            )
            records.append(record)
            self.save_checkpoint()
            yield record


def load_trained_models(
    job: TrainingJob, model_count: int, device: torch.device
) -> list[FewShotModel]:
    """Return the job's models with the weights that its checkpoint keeps."""
    models = _create_models(job, model_count, device)
    state_dict = read_checkpoint(job.checkpoint_path).history.best_state_dict
    _get_checkpointed_module(models, job.config).load_state_dict(state_dict)
    return models


def _create_models(job: TrainingJob, count: int, device: torch.device) -> list[FewShotModel]:
    return [create_model(job.config, job.train_split.channels, device) for _ in range(count)]


def _get_checkpointed_module(models: list[FewShotModel], config: Config) -> nn.Module:
    """Return what a checkpoint stores: all models, except for frozen timm weights."""
    modules: list[nn.Module] = list(models)
    if config.uses_frozen_timm_weights:
        modules = [
            nn.ModuleDict(
                {n: child for n, child in model.named_children() if child is not model.backbone}
            )
            for model in models
        ]
    return nn.ModuleList(modules) if config.eval.is_closed_set else modules[0]
