"""The features that a space caches, and estimates of their cost that need no download."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch.utils.flop_counter import FlopCounterMode

from fsl_models.backbones.timm_model import TimmBackbone
from fsl_models.backbones.timm_network import NetworkSpec, create_network, read_network_spec
from fsl_models.plugins import split_backbone_name
from pipeline.core.devices import uses_bf16
from pipeline.data.feature_cache import FeatureKind, find_missing_rows, get_feature_kind
from pipeline.distributed.executor import Executor, Task, TaskContext
from pipeline.models.factory import create_model
from pipeline.models.timm_weights import load_shared_network, needs_download
from pipeline.schemas.config import Config
from search_spaces import Space

if TYPE_CHECKING:
    from data_prep import Dataset, Split
    from pipeline.training.job import TrainingJob

_FEATURE_KEYS = [
    f"model.{name}"
    for name in ("backbone", "input_size", "pooling", "head", "grid", "frozen", "layers", "mirror")
]
_BACKBONE = "model.backbone"
_TIMED_BATCH_SIZES = {"cpu": 3, "cuda": 128}


@dataclass(frozen=True)
class FeatureCost:
    """The work of computing one kind of feature for one split."""

    flops_per_image: float
    missing_count: int
    """The images whose features are not cached."""
    download_bytes: int
    """0 if the machine has the backbone's weights."""


def split_networks(config: Config) -> list[Config]:
    """Return a configuration for each network of the backbone, which may be a concatenation."""
    names = split_backbone_name(config.model.backbone)
    return [config.with_values({_BACKBONE: name}) for name in names]


def list_cached_feature_configs(space: Space) -> dict[FeatureKind, Config]:
    """Return a configuration for each kind of feature that trials read from the cache."""
    all_values = space.enumerate_boundary_configs(_FEATURE_KEYS)
    configs = [member for v in all_values for member in split_networks(Config.from_values(v))]
    # Of each kind, the configuration with the most layers covers the others.
    return {
        get_feature_kind(config.model): config.with_values({"model.layer_weights": "learned"})
        for config in sorted(configs, key=lambda config: config.model.layers)
        if config.uses_frozen_timm_weights and not config.model.mirror
    }


def list_feature_splits(dataset: Dataset) -> list[Split]:
    """Return the splits that have images."""
    names = ["train"] if dataset.closed_set else ["train", "val", "test"]
    return [dataset.split(name) for name in names]


def estimate_feature_cost(context: TaskContext) -> FeatureCost:
    """Return the cost of the features of the job's training split.

    Raises:
        ModelError: If the backbone is unknown, or its description cannot be read.
    """
    config, split = context.job.config, context.job.train_split
    spec, missing_count = _read_spec(context), len(split)
    with torch.device("meta"):
        # Under no_grad, the counter fails on a view of a trainable parameter.
        network = create_network(spec).requires_grad_(False).eval()
        size = TimmBackbone(spec, network, "native", config.model.input_size).input_size
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, size, size))
    download_bytes = sum(parameter.nbytes for parameter in network.parameters())
    if not needs_download(config.model.backbone):
        model, download_bytes = create_model(config, split.channels, context.device), 0
        missing_count = len(find_missing_rows(model, split))
    return FeatureCost(counter.get_total_flops(), missing_count, download_bytes)


@torch.no_grad()
def measure_seconds_per_image(context: TaskContext) -> float:
    """Time the job's one network. Before its download, random weights stand in for its own."""
    config, device, name = context.job.config, context.device, context.job.config.model.backbone
    spec = _read_spec(context)
    network = create_network(spec) if needs_download(name) else load_shared_network(name, device)[1]
    backbone = TimmBackbone(spec, network, "native", config.model.input_size)
    backbone.to(device).eval().bf16 = uses_bf16(config.train.precision, device)
    size, durations = context.job.train_split.size, []
    images = torch.zeros(_TIMED_BATCH_SIZES[device.type], 3, size, size, device=device)
    for _ in range(2):
        start_time = time.perf_counter()
        backbone(images)[0].cpu()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / len(images)


def _read_spec(context: TaskContext) -> NetworkSpec:
    name = context.job.config.model.backbone
    if needs_download(name):
        return read_network_spec(name)
    return load_shared_network(name, context.device)[0]


class PredictionTimer:
    """Measures the time that backbones take per image, once for each network and input size."""

    def __init__(self, executor: Executor, job: TrainingJob) -> None:
        self._executor, self._job = executor, job
        self._seconds: dict[tuple[str, int], float] = {}

    def measure_milliseconds(self, config: Config) -> float:
        """Return the milliseconds per image of the pretrained backbone of `config`, in a batch."""
        seconds = sum(map(self._measure_network, split_networks(config)))
        return 1000 * seconds * (2 if config.model.mirror else 1)

    def _measure_network(self, config: Config) -> float:
        if (key := (config.model.backbone, config.model.input_size)) not in self._seconds:
            task = Task(measure_seconds_per_image, replace(self._job, config=config))
            self._seconds[key] = self._executor.run(task)
        return self._seconds[key]
