"""Choose how a dataset's deep samples become 8 bits, and which color replaces transparency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_prep.images.deep_samples import Samples

ValueRange = tuple[float, float]
"""The sample values that map to 0 and to 256."""

FULL_16_BIT_RANGE = (0, 2**16)
BACKGROUND_LEVELS = {"white": 255, "black": 0, "gray": 128}  # in order of preference
_MIN_VISIBLE_CONTRAST = 32
# Larger magnitudes are the "no data" markers of floating-point rasters.
_MAX_VALID_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Conversion:
    """The conversion to opaque 8-bit pixels. A field that is None is chosen for each image."""

    value_range: ValueRange | None = None
    background: str | None = None
    """A key of `BACKGROUND_LEVELS`."""

    def fill_defaults(self) -> "Conversion":
        """Return this conversion with the full 16-bit range and white in place of None."""
        return Conversion(self.value_range or FULL_16_BIT_RANGE, self.background or "white")


DEFAULT_CONVERSION = Conversion().fill_defaults()


class SampleStatistics(NamedTuple):
    """The extremes of a deep image. The robust ones ignore isolated hot and dead pixels."""

    minimum: float
    robust_minimum: float
    robust_maximum: float
    maximum: float


class ImageStatistics(NamedTuple):
    """What the choice of a conversion needs to know about one image."""

    samples: SampleStatistics | None = None
    """None for an 8-bit image."""
    hiding_backgrounds: tuple[str, ...] | None = None
    """The backgrounds that its content would blend into. None for an opaque image."""


def choose_conversion(statistics: Sequence[ImageStatistics]) -> Conversion:
    """Return one conversion for all of these images. A field is None if no image needs it."""
    samples = [image.samples for image in statistics if image.samples]
    hiding = [image.hiding_backgrounds for image in statistics]
    hiding_lists = [names for names in hiding if names is not None]
    return Conversion(
        choose_value_range(samples) if samples else None,
        choose_background(hiding_lists) if hiding_lists else None,
    )


def describe_conversion(conversion: Conversion) -> list[str]:
    """Return a note for each field of `conversion` that is set and is not the default."""
    notes = []
    if conversion.value_range and conversion.value_range != FULL_16_BIT_RANGE:
        low, high = conversion.value_range
        notes.append(f"Pixel values from {low:g} to {high:g} were scaled to 8 bits.")
    if conversion.background not in (None, "white"):
        notes.append(f"Transparency became {conversion.background}, since white hides some images.")
    return notes


def choose_value_range(statistics: Sequence[SampleStatistics]) -> ValueRange:
    """Return the range of the samples' bit depth, or their own if that is under a quarter."""
    extremes = np.array(statistics)
    low = float(np.quantile(extremes[:, 1], 0.1, method="higher"))
    high = float(np.quantile(extremes[:, 2], 0.9, method="lower"))
    # Only values far outside the range of most images are clipped.
    margin = 2 * (high - low) if high > low else np.inf
    inliers = extremes[(low - margin <= extremes) & (extremes <= high + margin)]
    low, high = float(inliers.min()), float(inliers.max())
    if low >= 0:
        depth_limit = 1 if high <= 1 else 2 ** int(high).bit_length()
        for limit in (FULL_16_BIT_RANGE[1], depth_limit):
            if high <= limit and (high - low >= limit / 4 or high == low >= 256):
                return 0, limit
    return (low, high) if high > low else (min(low, 0), max(high, 1))


def choose_background(hiding_backgrounds: Sequence[tuple[str, ...]]) -> str:
    """Return the background that hides the fewest images, given those that hide each image."""
    return min(
        BACKGROUND_LEVELS, key=lambda name: sum(name in names for names in hiding_backgrounds)
    )


def measure_samples(samples: Samples) -> SampleStatistics:
    """Return the extremes of the valid `samples`, or zeros if there are none."""
    if samples.dtype.kind == "f":
        is_valid = np.abs(samples) < _MAX_VALID_MAGNITUDE
        if not is_valid.all():
            samples = np.where(is_valid, samples, samples[is_valid][0] if is_valid.any() else 0)
    lower = upper = samples
    if min(samples.shape[:2]) > 1:
        corners = samples[1:, 1:], samples[1:, :-1], samples[:-1, 1:], samples[:-1, :-1]
        lower, upper = reduce(np.minimum, corners), reduce(np.maximum, corners)
    robust_minimum, robust_maximum = sorted([float(upper.min()), float(lower.max())])
    return SampleStatistics(
        float(samples.min()), robust_minimum, robust_maximum, float(samples.max())
    )


def scale_samples(samples: Samples, value_range: ValueRange) -> NDArray[np.uint8]:
    """Map `value_range` linearly to 8 bits. Values outside it are clipped, and NaN becomes 0."""
    low, high = value_range
    scaled: Samples = samples.astype(np.float32 if samples.itemsize <= 2 else np.float64)
    scaled -= low
    scaled *= 256 / (high - low)
    return np.asarray(np.nan_to_num(scaled, copy=False).clip(0, 255), np.uint8)


def find_hiding_backgrounds(image: Image.Image) -> tuple[str, ...] | None:
    """Return the backgrounds that would hide an RGBA image's content, or None if it is opaque."""
    step = math.ceil(max(image.size) / 256)
    sample_size = math.ceil(image.width / step), math.ceil(image.height / step)
    pixels = np.asarray(image.resize(sample_size, Image.Resampling.NEAREST)).reshape(-1, 4)
    red, green, blue, alpha = pixels.T.astype(np.float32)
    if alpha.min() == 255:
        return None
    darkest, brightest = (
        reduce(np.minimum, (red, green, blue)),
        reduce(np.maximum, (red, green, blue)),
    )
    # A mostly opaque image, such as a page with rounded corners, does not depend on its outline.
    max_hidden_fraction = 0.75 if alpha.mean() < 128 else 0.98
    return tuple(
        name
        for name, level in BACKGROUND_LEVELS.items()
        if alpha[np.maximum(brightest - level, level - darkest) < _MIN_VISIBLE_CONTRAST].sum()
        > max_hidden_fraction * alpha.sum()
    )
