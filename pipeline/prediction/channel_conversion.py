"""Conversion of a split between color and grayscale, for a model that expects the other."""

import copy

import numpy as np
from PIL import Image

from data_prep import Split
from data_prep.images.preprocessing import Pixels


def convert_split_channels(split: Split, channels: int) -> Split:
    """Return `split` with 1 or 3 `channels`. The result is for this process; do not pickle it."""
    if split.channels == channels:
        return split
    converted = copy.copy(split)
    converted.channels = channels
    converted.views = [_convert_pixels(view, channels) for view in split.views]
    # The digest is the key of the feature cache and of the copy on the GPU.
    converted.digest = f"{channels}-channel-{split.digest}"
    return converted


def _convert_pixels(pixels: Pixels, channels: int) -> Pixels:
    """Convert [n, size, size, 1 or 3] as Pillow does for `predict`."""
    if channels == 3:
        return pixels.repeat(3, axis=-1)
    stacked_images = Image.fromarray(pixels.reshape(-1, *pixels.shape[2:]))
    return np.asarray(stacked_images.convert("L")).reshape(*pixels.shape[:-1], 1)
