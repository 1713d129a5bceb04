"""Pre-training: supervised classification of the training classes, shared between trials."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core.atomic_io import get_previous_path
from pipeline.data.batch_loader import BatchLoader, RawBatch
from pipeline.data.episodes import Indices, RngStream, create_rng
from pipeline.data.folds import expand_labels
from pipeline.data.images import to_device
from pipeline.models.factory import (
    can_capture_backbone,
    copy_state_dict,
    initialize_model,
    write_state_dict,
)
from pipeline.schemas.config import Config
from pipeline.schemas.options import PretrainOptions
from pipeline.training.job import TrainingJob
from pipeline.training.loop import TrainingLoop
from pipeline.training.lr_schedules import cosine_with_warmup
from pipeline.training.optimizer import ParameterGroup, create_optimizer
from pipeline.training.step_schedule import SEGMENT_COUNT, StepSchedule, get_segment_lengths

if TYPE_CHECKING:
    from data_prep import Split

TRAINED_VALUES_FIELD = "trained_values"
"""In a timed pre-training's file, the metadata field with the keys that reproduce it, as JSON."""

_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.15
_LABEL_SMOOTHING = 0.1
_INITIAL_COSINE_SCALE = 10.0
_CROP_GROWTH_EXPONENT = 3
_CROP_SIZE_STEP = 4


def get_crop_size(options: PretrainOptions, progress: float) -> int:
    """Return the crop size at `progress` in [0, 1]. It grows late, since small crops are cheap."""
    last_size, first_size = options.size, min(options.first_size, options.size)
    size = first_size * math.pow(last_size / first_size, progress**_CROP_GROWTH_EXPONENT)
    return max(
        first_size, last_size - _CROP_SIZE_STEP * round((last_size - size) / _CROP_SIZE_STEP)
    )


def get_typical_crop_size(options: PretrainOptions) -> int:
    """Return the crop size whose area is the mean over all steps."""
    area = fmean(get_crop_size(options, (percent + 0.5) / 100) ** 2 for percent in range(100))
    return min(options.size, _CROP_SIZE_STEP * round(math.sqrt(area) / _CROP_SIZE_STEP))


@lru_cache(maxsize=1)
def _get_epoch_permutation(seed: int, epoch: int, image_count: int) -> Indices:
    return create_rng(seed, RngStream.PRETRAINING, epoch).permutation(image_count)


class _CosineClassifier(nn.Linear):
    """The classifier of Baseline++: features [n, c] to scaled cosines [n, classes]."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count, bias=False)
        self.log_scale = nn.Parameter(torch.tensor(math.log(_INITIAL_COSINE_SCALE)))

    def forward(self, features: Tensor) -> Tensor:
        return self.log_scale.exp() * F.linear(F.normalize(features), F.normalize(self.weight))


class Pretrainer(TrainingLoop[tuple[RawBatch, Tensor]]):
    """Trains the backbone of `config` with a temporary classifier on all classes of `split`."""

    def __init__(
        self,
        config: Config,
        split: Split,
        device: torch.device,
        checkpoint_path: Path,
        time_budget: float | None = None,
    ) -> None:
        options = config.pretrain
        self._config = config = config.with_values({"seed": options.seed, "model.frozen": False})
        self._split = split
        self._labels = expand_labels(split.counts)
        self.steps_per_epoch = max(1, len(split) // options.batch)
        total_steps = max(1, math.ceil(options.epochs * self.steps_per_epoch))
        schedule = StepSchedule(
            total_steps,
            options.segment_steps,
            time_budget,
            lambda progress: get_crop_size(options, progress) ** 2,
        )
        classifier_class = _CosineClassifier if options.classifier == "cosine" else nn.Linear
        torch.manual_seed(config.seed)
        model = initialize_model(config, split.channels, device)
        self.backbone, self._loader = model.backbone, BatchLoader(model, split)
        self._classifier = classifier_class(self.backbone.widths[-1], len(split.classes))
        module = nn.ModuleList([self.backbone, self._classifier.to(device)])
        param_groups = [ParameterGroup(list(module.parameters()), options.lr)]
        optimizer = create_optimizer(config.train, [self.backbone], param_groups, _WEIGHT_DECAY)
        super().__init__(
            module,
            optimizer,
            checkpoint_path,
            schedule,
            use_cuda_graph=can_capture_backbone(config),
            use_fused_kernels=bool(config.train.fused_kernels),
        )

    def get_lr_multiplier(self, step: int) -> float:
        return cosine_with_warmup(step, self.schedule, _WARMUP_FRACTION)

    def load_batch(self, step: int) -> tuple[RawBatch, Tensor]:
        """Return n images and their labels [n]."""
        config, batch_size = self._config, self._config.pretrain.batch
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        permutation = _get_epoch_permutation(config.seed, epoch, len(self._split))
        rows = permutation[batch_index * batch_size :][:batch_size]
        images = self._loader.load_raw_batch(
            rows,
            config.train.augment,
            get_crop_size(config.pretrain, self.schedule.get_progress(step + 1)),
            create_rng(config.seed, RngStream.AUGMENTATION, step),
        )
        return images, to_device(self._labels[rows], self.device)

    def compute_loss(self, batch: tuple[RawBatch, Tensor]) -> Tensor:
        raw_batch, labels = batch
        images = self._loader.create_inputs(raw_batch)
        pooled = F.adaptive_avg_pool2d(self.backbone(images)[0], 1).flatten(1).float()
        return F.cross_entropy(self._classifier(pooled), labels, label_smoothing=_LABEL_SMOOTHING)


def needs_pretraining(job: TrainingJob) -> bool:
    """Return whether the job starts from a pre-trained backbone that does not exist yet."""
    return bool(job.config.pretrain.epochs) and not job.pretrained_path.exists()


def pretrain_backbone(
    job: TrainingJob, device: torch.device, set_status: Callable[[str], None]
) -> None:
    """Write `job.pretrained_path` if the job needs it, resuming from any checkpoint beside it."""
    if not needs_pretraining(job):
        return
    config, checkpoint_path = job.config, job.pretrained_path.with_suffix(".pt")
    pretrainer = Pretrainer(config, job.train_split, device, checkpoint_path, job.time_budget)
    pretrainer.on_progress = lambda step: set_status(
        f"Pre-training {config.model.backbone}: epoch "
        f"{step / pretrainer.steps_per_epoch:.1f} of "
        f"{pretrainer.total_steps / pretrainer.steps_per_epoch:.1f}"
    )
    pretrainer.train_segments(SEGMENT_COUNT)
    metadata = None
    if pretrainer.schedule.is_timed:
        # Half a step less, because the step count is rounded up.
        epochs = round((pretrainer.total_steps - 0.5) / pretrainer.steps_per_epoch, 6)
        values = {
            "pretrain.epochs": epochs,
            "pretrain.segment_steps": get_segment_lengths(pretrainer.schedule.milestones),
        }
        metadata = {TRAINED_VALUES_FIELD: json.dumps(values)}
    write_state_dict(job.pretrained_path, copy_state_dict(pretrainer.backbone), metadata)
    for path in (checkpoint_path, get_previous_path(checkpoint_path)):
        path.unlink(missing_ok=True)
