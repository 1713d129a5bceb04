"""Batched random crops and color jitter.

The parameters are sampled on the host, so that every device trains on the same batches.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.images import PIXEL_RANGE, to_device


class Augmentation(NamedTuple):
    """The random parameters for one batch."""

    crop_size: int
    transforms: Tensor | None = None
    """Affine matrices [n, 2, 3]. None takes the center crop."""
    color_matrices: Tensor | None = None
    """[n, c, c]."""
    color_offsets: Tensor | None = None
    """[n, 1, 1]."""


def sample_augmentation(
    kind: str,
    image_shape: tuple[int, int, int],
    crop_size: int,
    rng: np.random.Generator,
    device: torch.device,
) -> Augmentation:
    """Sample the parameters of `apply_augmentation`.

    Args:
        kind: A value of `train.augment`.
        image_shape: The number of images, their channels, and their height and width.
        crop_size: The height and width of the output.
        rng: The source of randomness.
        device: Where to put the parameters.
    """
    count, channels, image_size = image_shape
    arrays = []
    if kind == "drawing":
        arrays.append(_sample_drawing_transforms(rng, count, crop_size / image_size))
    elif kind == "photo":
        arrays.append(_sample_photo_transforms(rng, count, crop_size / image_size))
        arrays.extend(_sample_color_jitter(rng, count, channels))
    return Augmentation(
        crop_size, *(to_device(array.astype(np.float32), device) for array in arrays)
    )


def apply_augmentation(images: Tensor, augmentation: Augmentation) -> Tensor:
    """Convert images [n, c, s, s] to augmented crops [n, c, crop_size, crop_size]."""
    crop_size, transforms, color_matrices, color_offsets = augmentation
    if transforms is None:
        start = (images.shape[-1] - crop_size) // 2
        return images[:, :, start : start + crop_size, start : start + crop_size]
    centers = (torch.arange(crop_size, device=images.device) * 2 + 1) / crop_size - 1
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
    grid = (transforms.flatten(0, 1) @ points).view(len(images), 2, crop_size, crop_size)
    crops = F.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
    if color_matrices is None or color_offsets is None:
        return crops
    jittered = (color_matrices @ crops.flatten(2)).add_(color_offsets)
    return jittered.clamp_(*PIXEL_RANGE).view_as(crops)


def _sample_photo_transforms(
    rng: np.random.Generator, count: int, crop_fraction: float
) -> NDArray[np.float64]:
    """Return affine matrices [count, 2, 3]: a zoomed crop, flipped with probability 0.5."""
    log_zoom = rng.uniform(-0.25, 0.3, (count, 1)) + rng.uniform(-0.1, 0.1, (count, 2))
    scales = np.minimum(crop_fraction * np.exp(log_zoom), 1)
    transforms = np.zeros((count, 2, 3))
    transforms[:, 0, 0] = scales[:, 0] * rng.choice([-1, 1], count)
    transforms[:, 1, 1] = scales[:, 1]
    transforms[:, :, 2] = (1 - scales) * rng.uniform(-1, 1, (count, 2))
    return transforms


def _sample_drawing_transforms(
    rng: np.random.Generator, count: int, crop_fraction: float
) -> NDArray[np.float64]:
    """Return affine matrices [count, 2, 3]: a small rotation, shear, scale and translation."""
    transforms = rng.uniform(-0.12, 0.12, (count, 2, 3))
    transforms[:, :, :2] = crop_fraction * (transforms[:, :, :2] + np.eye(2))
    return transforms


def _sample_color_jitter(
    rng: np.random.Generator, count: int, channels: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return saturation and contrast matrices [count, c, c], and brightness [count, 1, 1]."""
    saturation, contrast = np.exp(rng.uniform(-1, 1, (2, count, 1, 1)) * math.log(1.3))
    matrices = contrast * (saturation * np.eye(channels) + (1 - saturation) / channels)
    return matrices, rng.uniform(-0.2, 0.2, (count, 1, 1))
