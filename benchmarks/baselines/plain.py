"""The plain baseline: eager PyTorch, with images that a `DataLoader` decodes and augments.

With `tuned=True`, it also uses bf16 autocast and the channels-last memory format.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler, Sampler
from torchvision.datasets import ImageFolder

from benchmarks.baselines.data import (
    build_transform,
    get_pretraining_area_range,
    iter_batches,
    iter_episodes,
)
from benchmarks.baselines.model import (
    BaselineModel,
    build_backbone,
    build_classifier,
    make_query_labels,
)
from benchmarks.timing import Workload
from data_prep.images.worker_pool import count_usable_cores
from pipeline.schemas.config import Config

# More than any measurement consumes.
MAX_STEPS = 10**6


def get_worker_count(device: torch.device) -> int:
    """Return the number of loader processes. On a CPU, they would only slow the network."""
    return min(8, count_usable_cores()) if device.type == "cuda" else 0


def _move_to_device[Value: (Tensor, nn.Module)](
    value: Value, device: torch.device, tuned: bool
) -> Value:
    memory_format = torch.channels_last if tuned else torch.contiguous_format
    return value.to(device, non_blocking=True, memory_format=memory_format)  # type: ignore[call-overload,no-any-return]


def update_parameters(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one step of `optimizer` on the gradient of `loss`."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def create_training_workload(
    config: Config, image_directory: Path, device: torch.device, *, tuned: bool = False
) -> Workload:
    """Return a workload whose step trains on one episode."""
    shape = config.train.episode_shape
    model = _move_to_device(BaselineModel(config.model), device, tuned)
    optimizer = torch.optim.Adam(model.parameters())
    dataset = ImageFolder(image_directory / "train", build_transform("photo", config.train.size))
    episodes = iter_episodes(dataset, shape, MAX_STEPS, 0, get_worker_count(device))
    labels = make_query_labels(shape.way, shape.query, device)

    def run_step() -> None:
        images = _move_to_device(next(episodes), device, tuned)
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
            log_probabilities = model(images, shape.way, shape.shot)
        update_parameters(optimizer, F.nll_loss(log_probabilities, labels))

    return Workload(run_step)


def create_pretraining_workload(
    config: Config, image_directory: Path, device: torch.device, *, tuned: bool = False
) -> Workload:
    """Return a workload whose step trains a classifier on `pretrain.batch` images."""
    crop_size, batch_size = config.pretrain.size, config.pretrain.batch
    area_range = get_pretraining_area_range(crop_size, config.data.size)
    transform = build_transform("photo", crop_size, area_range)
    dataset = ImageFolder(image_directory / "train", transform)
    model = build_classifier(config.model.backbone, len(dataset.classes))
    _move_to_device(model, device, tuned)
    optimizer = torch.optim.AdamW(model.parameters())
    sampler = RandomSampler(dataset, num_samples=MAX_STEPS * batch_size)
    batch_sampler = BatchSampler(sampler, batch_size, drop_last=True)
    batches = iter_batches(dataset, batch_sampler, get_worker_count(device))

    def run_step() -> None:
        images, labels = next(batches)
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
            logits = model(_move_to_device(images, device, tuned))
        labels = labels.to(device, non_blocking=True)
        update_parameters(optimizer, F.cross_entropy(logits.float(), labels, label_smoothing=0.1))

    return Workload(run_step, items_per_step=batch_size)


def create_test_workload(
    config: Config, image_directory: Path, device: torch.device, *, tuned: bool = False
) -> Workload:
    """Return a workload whose step embeds and classifies one test episode."""
    shape = config.eval.episode_shape
    model = _move_to_device(BaselineModel(config.model).eval(), device, tuned)
    dataset = ImageFolder(image_directory / "test", build_transform("none", config.data.size))
    episodes = iter_episodes(dataset, shape, MAX_STEPS, 0, get_worker_count(device))
    labels = make_query_labels(shape.way, shape.query, device)

    @torch.no_grad()
    def count_correct() -> object:
        images = _move_to_device(next(episodes), device, tuned)
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
            return (model(images, shape.way, shape.shot).argmax(1) == labels).sum().item()

    return Workload(count_correct)


def create_easyfsl_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a workload whose step trains the easyfsl library's ProtoNet on one episode."""
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler

    transform = build_transform("photo", config.train.size)
    dataset: Any = ImageFolder(image_directory / "train", transform)
    dataset.get_labels = lambda: dataset.targets
    # TaskSampler passes `data_source`, which torch's Sampler no longer accepts.
    with patch.object(Sampler, "__init__", lambda self, data_source=None: None):
        sampler = TaskSampler(dataset, *config.train.episode_shape, n_tasks=MAX_STEPS)
    worker_count = get_worker_count(device)
    episodes = iter_batches(dataset, sampler, worker_count, collate_fn=sampler.episodic_collate_fn)
    backbone, _ = build_backbone(config.model.backbone)
    model = PrototypicalNetworks(backbone.append(nn.Flatten())).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def run_step() -> None:
        support, support_labels, queries, query_labels = (t.to(device) for t in next(episodes)[:4])
        model.process_support_set(support, support_labels)
        update_parameters(optimizer, F.cross_entropy(model(queries), query_labels))

    return Workload(run_step)
