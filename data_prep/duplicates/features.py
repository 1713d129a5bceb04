"""Thumbnails, and the contrast-normalized feature maps that images are compared by.

Coordinates run from -1 to 1 across a square image. Only the inscribed disk is used, because a
rotated copy has fill color in its corners.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Thumbnails = NDArray[np.uint8]
"""Grayscale [n, THUMBNAIL_SIZE, THUMBNAIL_SIZE]."""

THUMBNAIL_SIZE = 64
COARSE_SIZE = 24
# In gray levels. Contrast below this is not amplified, since it is mostly compression noise.
_CONTRAST_FLOOR = 1.0


def make_thumbnails(images: NDArray[np.uint8]) -> Thumbnails:
    """Convert images [n, size, size, channels] to thumbnails."""
    count, size, _, channels = images.shape
    # One tall image needs fewer Pillow calls, and the box filter does not mix adjacent images.
    strip = Image.frombytes("L" if channels == 1 else "RGB", (size, count * size), images.data)
    strip = strip.convert("L")
    if size < 2 * THUMBNAIL_SIZE:
        operator = make_resize_operator(size, THUMBNAIL_SIZE)
        resized = operator @ np.asarray(strip, np.float32).reshape(count, size, size) @ operator.T
        return np.asarray(resized + 0.5, np.uint8)
    strip = strip.resize((THUMBNAIL_SIZE, count * THUMBNAIL_SIZE), Image.Resampling.BOX)
    return np.asarray(strip).reshape(count, THUMBNAIL_SIZE, THUMBNAIL_SIZE)


def compute_coarse_features(thumbnails: Thumbnails) -> Floats:
    """Return maps [n, COARSE_SIZE, COARSE_SIZE] that tolerate a misalignment of about 5%."""
    operator = make_resize_operator(THUMBNAIL_SIZE, COARSE_SIZE)
    return _normalize_contrast(operator @ thumbnails.astype(np.float32) @ operator.T, 0.7, 2.5)


def compute_fine_features(thumbnails: Thumbnails) -> Floats:
    """Return maps [n, THUMBNAIL_SIZE, THUMBNAIL_SIZE] of the detail that only copies share."""
    return _normalize_contrast(thumbnails.astype(np.float32), 0.8, 2.0)


def get_pixel_centers(size: int) -> Floats:
    """Return the coordinates [size] of the pixel centers along one axis."""
    return ((2 * np.arange(size) + 1) / size - 1).astype(np.float32)


def normalize_rows(vectors: Floats) -> Floats:
    """Scale each vector along the last axis to unit length. A zero vector stays zero."""
    lengths = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    return np.asarray(vectors / (lengths + np.float32(1e-6)))


@cache
def make_resize_operator(input_size: int, output_size: int) -> Floats:
    """Return the matrix [output_size, input_size] of antialiased linear resampling."""
    distances = get_pixel_centers(output_size)[:, None] - get_pixel_centers(input_size)
    weights = np.maximum(0, 1 - np.abs(distances) * min(input_size, output_size) / 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _normalize_contrast(images: Floats, inner_sigma: float, outer_sigma: float) -> Floats:
    """Band-pass filter `images` [n, size, size], and divide by the local contrast.

    Brightness and contrast changes then cancel, and one strong edge does not outweigh the rest.
    """
    detail = _blur_disk(images, inner_sigma) - _blur_disk(images, outer_sigma)
    energy = detail * detail
    floor = _CONTRAST_FLOOR**2 + 0.05 * energy.mean((1, 2), keepdims=True)
    return np.divide(detail, np.sqrt(_blur_disk(energy, 1.5 * outer_sigma) + floor))


def _blur_disk(images: Floats, sigma: float) -> Floats:
    """Apply a Gaussian blur that reads only the inscribed disk, and is zero outside it."""
    kernel, mask, scale = _make_blur_operator(images.shape[-1], sigma)
    return np.asarray(kernel @ (images * mask) @ kernel * scale)


@cache
def _make_blur_operator(size: int, sigma: float) -> tuple[Floats, Floats, Floats]:
    offsets = np.arange(size)[:, None] - np.arange(size)
    kernel = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= 4 * sigma)
    centers = get_pixel_centers(size)
    mask = np.hypot(centers[:, None], centers) < 1
    scale = mask / (kernel @ mask @ kernel + 1e-9)
    return kernel.astype(np.float32), mask.astype(np.float32), scale.astype(np.float32)
