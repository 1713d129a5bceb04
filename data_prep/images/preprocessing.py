"""Convert an image to stored pixels. Dataset preparation and prediction share this code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from data_prep.errors import DataError
from data_prep.images.conversion import (
    BACKGROUND_LEVELS,
    DEFAULT_CONVERSION,
    FULL_16_BIT_RANGE,
    Conversion,
    ImageStatistics,
    choose_background,
    choose_value_range,
    find_hiding_backgrounds,
    measure_samples,
    scale_samples,
)
from data_prep.images.deep_samples import (
    apply_exif_orientation,
    has_deep_color,
    read_color_samples,
    read_gray_samples,
)
from data_prep.images.opening import EncodedImage, open_image, request_reduced_decoding

Pixels = NDArray[np.uint8]
ImageInput = EncodedImage | Pixels | Image.Image
"""A file path, a stream with an encoded image, a pixel array or a Pillow image."""

# Version 2 marks a conversion that the releases that read only version 1 would not apply.
PREPROCESSING_VERSIONS = (1, 2)


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message gives the reason, but not the file name."""


class DecodedImage(NamedTuple):
    """The result of `decode_image`."""

    pixels: Pixels
    """Read-only, [size, size, channels]."""
    shorter_side: int
    """The shorter side of the original image, in pixels."""
    statistics: ImageStatistics | None
    """None for an opaque 8-bit image, which no conversion changes."""


def make_preprocessing_record(
    mode: str, size: int, conversion: Conversion | None = None
) -> dict[str, Any]:
    """Return the `preprocessing` record for `decode_image(..., mode, size, conversion)`.

    Manifests and saved models store it, so that `read_image` can repeat the same steps.
    """
    conversion = conversion or Conversion()
    stored_conversion = conversion.fill_defaults()
    return {
        "version": 1 if stored_conversion == DEFAULT_CONVERSION else 2,
        "orientation": "exif",
        "background": stored_conversion.background,
        "value_range": list(conversion.value_range or FULL_16_BIT_RANGE),
        "per_image": [key for key, value in vars(conversion).items() if value is None],
        "mode": mode,
        "resize": "stretch",
        "filter": "lanczos",
        "jpeg_draft": True,
        "sizes": [size],
    }


def read_image(path: str | Path, preprocessing: Mapping[str, Any]) -> Pixels:
    """Read an image file and preprocess it exactly as the images of a dataset were.

    Args:
        path: The image file.
        preprocessing: The record from `Dataset.preprocessing`, or from a model's metadata.

    Returns:
        A uint8 array [size, size, channels].

    Raises:
        DataError: If the file is unreadable, or the record's version is unsupported.
    """
    try:
        return preprocess_image(str(path), preprocessing)
    except UnreadableImageError as error:
        raise DataError(f"Cannot read {path}: {error}. Replace or remove the file.") from None


def preprocess_image(source: ImageInput, preprocessing: Mapping[str, Any]) -> Pixels:
    """Apply a `preprocessing` record to `source`, and return uint8 [size, size, channels].

    Raises:
        UnreadableImageError: If `source` cannot be decoded.
        DataError: If the record's version is unsupported.
    """
    if preprocessing.get("version") not in PREPROCESSING_VERSIONS:
        raise DataError(
            f"Preprocessing version {preprocessing.get('version')} is not supported: this release "
            f"reads up to version {PREPROCESSING_VERSIONS[-1]}. Use the release that wrote the "
            "dataset or model."
        )
    first_size, *later_sizes = preprocessing["sizes"]
    mode = preprocessing["mode"]
    decoded = decode_image(source, mode, first_size, _parse_conversion(preprocessing))
    is_deep = decoded.statistics and decoded.statistics.samples
    if is_deep and "value_range" not in preprocessing and _has_float_samples(source):
        raise UnreadableImageError(
            "it has floating-point pixels, and this model records no range for them; save it "
            "with 8 or 16 bits"
        )
    for size in later_sizes:
        decoded = decode_image(decoded.pixels, mode, size)
    return decoded.pixels.copy()


def decode_image(
    source: ImageInput, mode: str, size: int, conversion: Conversion = DEFAULT_CONVERSION
) -> DecodedImage:
    """Decode `source`, apply its EXIF orientation, convert it to `mode` and resize it to a square.

    Raises:
        UnreadableImageError: If `source` is corrupt, too large or in an unsupported format.
    """
    try:
        # A copy of an unloaded Pillow image would lose the low bytes or the sign of its samples.
        if isinstance(source, ImageFile.ImageFile) and source.tile and source.tell() == 0:
            is_deep = source.mode == "I" or has_deep_color(source)
            source = os.fsdecode(source.filename) if is_deep and source.filename else source
        with _open_input(source) as original:
            shorter_side = min(original.size)
            with request_reduced_decoding(original, size):
                image, statistics = _load_opaque_image(source, original, conversion)
                if image.mode != mode:
                    image = image.convert(mode)
                if image.size != (size, size):
                    image = image.resize((size, size), Image.Resampling.LANCZOS)
                pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, -1)
                original.close()  # Frees its memory before the next process gets the lock.
            return DecodedImage(pixels, shorter_side, statistics)
    except UnidentifiedImageError:
        raise UnreadableImageError(
            "it is not an image in a supported format, such as JPEG"
        ) from None
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def read_shorter_side(source: ImageInput) -> int | None:
    """Return min(width, height) from the header, or None if `source` is not a supported image."""
    try:
        with _open_input(source) as image:
            return min(image.size)
    except Exception:
        return None


def _parse_conversion(preprocessing: Mapping[str, Any]) -> Conversion:
    per_image_keys = preprocessing.get("per_image", ())
    low, high = preprocessing.get("value_range", FULL_16_BIT_RANGE)
    return Conversion(
        None if "value_range" in per_image_keys else (low, high),
        None if "background" in per_image_keys else preprocessing.get("background", "white"),
    )


def _has_float_samples(source: ImageInput) -> bool:
    with _open_input(source) as image:
        return image.mode == "F"


def _open_input(source: ImageInput) -> Image.Image:
    if isinstance(source, Image.Image):
        return source.copy()
    if isinstance(source, np.ndarray):
        return Image.fromarray(source[..., 0] if source.shape[-1] == 1 else source)
    return open_image(source)


def _load_opaque_image(
    source: ImageInput, image: Image.Image, conversion: Conversion
) -> tuple[Image.Image, ImageStatistics | None]:
    """Load `image`, which was opened from `source`, as an upright and opaque 8-bit image."""
    is_deep_color = has_deep_color(image)
    image = apply_exif_orientation(image)
    samples = sample_statistics = hiding_backgrounds = None
    if is_deep_color and not isinstance(source, Image.Image | np.ndarray):
        samples = read_color_samples(source, image)
    elif image.mode.startswith(("I", "F")):
        samples = read_gray_samples(image)
    if samples is not None:
        sample_statistics = measure_samples(samples)
        value_range = conversion.value_range or choose_value_range([sample_statistics])
        scaled = _open_input(scale_samples(samples, value_range))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    if image.has_transparency_data:
        image = image.convert("RGBA")
        hiding_backgrounds = find_hiding_backgrounds(image)
        name = conversion.background or choose_background([hiding_backgrounds or ()])
        background = Image.new("RGBA", image.size, (BACKGROUND_LEVELS[name],) * 3)
        image = Image.alpha_composite(background, image)
    statistics = ImageStatistics(sample_statistics, hiding_backgrounds)
    return image, None if statistics == ImageStatistics() else statistics
