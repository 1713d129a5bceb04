"""Transfer of images to the device, and their normalization."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.episodes import Indices

if TYPE_CHECKING:
    from data_prep import Split

PIXEL_RANGE = (-1.0, 1.0)
# On a CPU, few enough that a batch's feature maps stay in cache.
_INFERENCE_BATCH_PIXELS = {"cpu": 100_000, "cuda": 2_000_000}
# The limit as a fraction of a GPU's free memory. Each process on the GPU has its own copy.
_MAX_DEVICE_COPY_FRACTION = 0.2
_device_cache: dict[tuple[str, int], Tensor | None] = {}


def get_inference_batch_size(image_size: int, device: torch.device, minimum: int = 1) -> int:
    """Return the batch size for a forward pass without gradients."""
    return max(minimum, _INFERENCE_BATCH_PIXELS[device.type] // image_size**2)


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Convert an array to a tensor on `device`, without waiting for queued GPU work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def load_entire_split(split: Split, device: torch.device) -> Tensor:
    """Return uint8 [images, size, size, channels] on `device`, copying one shard at a time."""
    shape = (len(split), split.size, split.size, split.channels)
    pixels = torch.empty(shape, dtype=torch.uint8, device=device)
    targets = pixels.split([len(view) for view in split.views])
    for target, view in zip(targets, split.views, strict=True):
        target.copy_(torch.from_numpy(view.copy()))
    return pixels


def get_device_copy(split: Split, device: torch.device) -> Tensor | None:
    """Return the split on the GPU, where it stays for later trials, or None if it does not fit."""
    if device.type != "cuda":
        return None
    key = (split.digest, split.size)
    if key not in _device_cache:
        free_bytes, _ = torch.cuda.mem_get_info(device)
        fits = len(split) * split.size**2 * split.channels < _MAX_DEVICE_COPY_FRACTION * free_bytes
        _device_cache[key] = load_entire_split(split, device) if fits else None
    return _device_cache[key]


def load_images(split: Split, rows: Indices, device: torch.device) -> Tensor:
    """Return these rows as [n, channels, size, size] in `PIXEL_RANGE`, channels-last."""
    if (device_copy := get_device_copy(split, device)) is not None:
        return normalize_pixels(device_copy[to_device(rows, device)])
    return normalize_pixels(to_device(split.take(rows), device))


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 [n, size, size, channels] to [n, channels, size, size] in `PIXEL_RANGE`."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)
