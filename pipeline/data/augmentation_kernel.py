"""`normalize_pixels` and `apply_augmentation` on gathered rows, as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_PIXELS = 256


def augment_rows(
    pixels: Tensor,
    rows: Tensor,
    crop_size: int,
    transforms: Tensor,
    color_matrices: Tensor | None,
    color_offsets: Tensor | None,
) -> Tensor:
    """Map `rows` [n] of uint8 `pixels` [images, s, s, c] to crops [n, c, crop_size, crop_size].

    The other arguments are the fields of `Augmentation`. The result is channels-last.
    """
    _, image_size, _, channels = pixels.shape
    crops = pixels.new_empty(len(rows), crop_size, crop_size, channels, dtype=torch.float32)
    _write_crops[len(rows), triton.cdiv(crop_size**2, _BLOCK_PIXELS)](
        *(pixels, rows, transforms, color_matrices, color_offsets, crops, image_size, crop_size),
        *(channels, triton.next_power_of_2(channels), _BLOCK_PIXELS),
    )
    return crops.permute(0, 3, 1, 2)


@triton.jit
def _find_neighbors(
    transform_row: tl.tensor, x: tl.tensor, y: tl.tensor, image_size: tl.tensor
) -> tl.tuple:
    """Along one axis, return the two nearest source pixels and the weight of the second."""
    point = tl.load(transform_row) * x + tl.load(transform_row + 1) * y + tl.load(transform_row + 2)
    position = tl.minimum(tl.maximum(((point + 1) * image_size - 1) / 2, 0), image_size - 1)
    first = position.to(tl.int32)
    return first, tl.minimum(first + 1, image_size - 1), position - first


@triton.jit
def _interpolate_row(
    row: tl.tensor, left: tl.tensor, right: tl.tensor, weight: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    return (1 - weight) * tl.load(row + left * CHANNELS) + weight * tl.load(row + right * CHANNELS)


@triton.jit(do_not_specialize=["image_size", "crop_size"])
def _write_crops(
    pixels: tl.tensor,
    rows: tl.tensor,
    transforms: tl.tensor,
    color_matrices: tl.tensor,
    color_offsets: tl.tensor,
    crops: tl.tensor,
    image_size: tl.tensor,
    crop_size: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    points = tl.program_id(1) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    x = (points % crop_size * 2 + 1) / crop_size - 1
    y = (points // crop_size * 2 + 1) / crop_size - 1
    left, right, x_weight = _find_neighbors(transforms + 6 * index, x, y, image_size)
    top, bottom, y_weight = _find_neighbors(transforms + 6 * index + 3, x, y, image_size)
    row_stride = image_size * CHANNELS
    image = pixels + tl.load(rows + index) * image_size * row_stride
    channels = tl.arange(0, CHANNEL_BLOCK)[None, :]
    colors = tl.zeros((BLOCK_PIXELS, CHANNEL_BLOCK), tl.float32)
    for channel in tl.static_range(CHANNELS):
        upper = _interpolate_row(
            image + channel + top * row_stride, left, right, x_weight, CHANNELS
        )
        lower = _interpolate_row(
            image + channel + bottom * row_stride, left, right, x_weight, CHANNELS
        )
        values = (upper + y_weight * (lower - upper)) / 127.5 - 1
        if color_matrices is None:
            colors = tl.where(channels == channel, values, colors)
        else:
            column = color_matrices + (index * CHANNELS + channels) * CHANNELS + channel
            colors += values * tl.load(column, channels < CHANNELS, 0)
    if color_offsets is not None:
        colors = tl.clamp(colors + tl.load(color_offsets + index), -1, 1)
    offsets = (index.to(tl.int64) * crop_size * crop_size + points) * CHANNELS + channels
    tl.store(crops + offsets, colors, (points < crop_size * crop_size) & (channels < CHANNELS))
