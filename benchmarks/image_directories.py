"""Image directories for the benchmarks, generated or exported from a prepared dataset."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from data_prep import Dataset
from data_prep.images.worker_pool import count_usable_cores

SplitShapes = Mapping[str, tuple[int, int]]
"""By split name: the number of classes, and the number of images in each."""

MINIIMAGENET_SHAPES = {"train": (64, 600), "val": (16, 600), "test": (20, 600)}
SMALL_SHAPES = {"train": (20, 60), "val": (20, 20), "test": (20, 20)}
_PATTERN_SHAPE = (7, 7, 3)
# Low enough that the accuracy does not saturate in a short search.
_CLASS_PATTERN_WEIGHT = 0.25


def _write_class(directory: Path, image_count: int, image_size: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    class_pattern = _CLASS_PATTERN_WEIGHT * rng.random(_PATTERN_SHAPE)
    noise = (1 - _CLASS_PATTERN_WEIGHT) * rng.random((image_count, *_PATTERN_SHAPE))
    for index, pixels in enumerate((255 * (class_pattern + noise)).astype(np.uint8)):
        Image.fromarray(pixels).resize((image_size, image_size)).save(directory / f"{index}.jpg")


def generate_images(directory: Path, shapes: SplitShapes, image_size: int = 84) -> Path:
    """Write `directory`/SPLIT/CLASS/*.jpg, each a class pattern plus noise. Return `directory`."""
    classes = [
        (directory / split_name / f"{split_name}{label}", image_count)
        for split_name, (class_count, image_count) in shapes.items()
        for label in range(class_count)
    ]
    with ProcessPoolExecutor(count_usable_cores()) as pool:
        futures = [
            pool.submit(_write_class, class_directory, image_count, image_size, seed)
            for seed, (class_directory, image_count) in enumerate(classes)
        ]
        for future in futures:
            future.result()
    return directory


def export_images(
    dataset: Dataset, directory: Path, split_names: Sequence[str], suffix: str
) -> None:
    """Write `dataset` as `directory`/SPLIT/CLASS/*`suffix`, unless an earlier call completed."""
    completion_marker = directory / ".complete"
    if completion_marker.exists():
        return
    for split_name in split_names:
        split = dataset.split(split_name)
        for label, rows in enumerate(np.split(np.arange(len(split)), split.counts.cumsum()[:-1])):
            class_directory = directory / split_name / f"{split_name}{label}"
            class_directory.mkdir(parents=True, exist_ok=True)
            for row, pixels in zip(rows, split.take(rows), strict=True):
                Image.fromarray(pixels.squeeze()).save(class_directory / f"{row}{suffix}")
    completion_marker.touch()
