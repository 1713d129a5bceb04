"""The standard input pipeline: `ImageFolder`, torchvision's transforms and a `DataLoader`."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from pipeline.schemas.options import EpisodeShape


def build_transform(
    augment: str, crop_size: int, area_range: tuple[float, float] = (0.5, 1.0)
) -> transforms.Compose:
    """Return a transform from a PIL image to a tensor [c, crop_size, crop_size] in [-1, 1].

    Args:
        augment: A value of `train.augment`.
        crop_size: The output height and width.
        area_range: The minimum and maximum fraction of a photo's area that a crop covers.
    """
    resize = transforms.Resize((crop_size, crop_size))
    augmentations = {
        "none": [resize],
        "drawing": [resize, transforms.RandomAffine(7, (0.06, 0.06), (0.9, 1.1))],
        "photo": [
            transforms.RandomResizedCrop(crop_size, area_range),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3),
        ],
    }[augment]
    return transforms.Compose(
        [*augmentations, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    )


def get_pretraining_area_range(crop_size: int, image_size: int) -> tuple[float, float]:
    """Return the `area_range` at which crops keep about the scale of the stored images."""
    area_fraction = (crop_size / image_size) ** 2
    return 0.6 * area_fraction, min(1, 1.8 * area_fraction)


def iter_batches(
    dataset: ImageFolder, batch_sampler: Iterable[list[int]], worker_count: int, **options: Any
) -> Iterator[Any]:
    """Iterate over a `DataLoader` of `worker_count` processes, passing it `options`."""
    loader = DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        num_workers=worker_count,
        pin_memory=torch.cuda.is_available(),
        # With any other start method, each worker would import torch again.
        multiprocessing_context="fork" if worker_count else None,
        **options,
    )
    return iter(loader)


def iter_episodes(
    dataset: ImageFolder, shape: EpisodeShape, episode_count: int, seed: int, worker_count: int = 0
) -> Iterator[Tensor]:
    """Yield each episode's images [way * (shot + query), c, h, w], grouped by class."""
    rows_by_label = defaultdict(list)
    for row, label in enumerate(dataset.targets):
        rows_by_label[label].append(row)
    rng, class_rows = random.Random(seed), list(rows_by_label.values())
    batch_sampler = (
        [
            row
            for rows in rng.sample(class_rows, shape.way)
            for row in rng.sample(rows, shape.images_per_class)
        ]
        for _ in range(episode_count)
    )
    for images, _ in iter_batches(dataset, batch_sampler, worker_count):
        yield images
