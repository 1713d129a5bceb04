"""Read the samples of images with more than 8 bits per channel."""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from data_prep.images.opening import EncodedImage, open_image

Samples = NDArray[Any]
"""Integers or floats, [height, width, 1 or 3]."""

_DEEP_COLOR_PATTERN = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def has_deep_color(image: Image.Image) -> bool:
    """Return whether `image` is an unloaded PNG or TIFF with several channels of 16 bits."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.tile:
        is_deep = image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))[0] == 16
        if is_deep and len(_get_raw_mode(image)) == 1:  # Pillow would read each byte as a sample.
            raise ValueError("it has 16-bit channels in separate planes; save it interleaved")
    return image.format in ("PNG", "TIFF") and bool(
        _DEEP_COLOR_PATTERN.fullmatch(_get_raw_mode(image))
    )


def read_gray_samples(image: Image.Image) -> Samples:
    """Return the samples of an image whose mode is F, I or I;16."""
    samples = np.asarray(image)[..., None]
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode == "I":
        is_unsigned = image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
        return samples.view(np.uint32) if is_unsigned else samples
    return samples


def read_color_samples(source: EncodedImage, high_bytes: Image.Image) -> Samples:
    """Return the 16-bit samples of `source`, of which Pillow has decoded only the `high_bytes`.

    Decoding it again with the opposite byte order gives the low bytes.
    """
    with open_image(source) as image:
        assert isinstance(image, ImageFile.ImageFile)
        channels, byte_order = _get_raw_mode(image).split(";16")
        is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
        # Gray and alpha have no little-endian mode, but their four bytes fit into RGBA.
        raw_mode = "RGBA" if channels == "LA" else f"{channels};16{'L' if is_big_endian else 'B'}"
        image.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in image.tile
        ]
        low_bytes = np.asarray(apply_exif_orientation(image))
    low_bytes = low_bytes[..., 1:2] if channels == "LA" else low_bytes[..., :3]
    return np.asarray(high_bytes)[..., :3].astype(np.uint16) << 8 | low_bytes


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Load `image`, rotate it in place as its EXIF data says, and return it."""
    image.load()  # In a PNG, the EXIF chunk may come after the pixel data.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_raw_mode(image: Image.Image) -> str:
    """Return Pillow's name for the layout of the file's samples, or "" once they are loaded."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
