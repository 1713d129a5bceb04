"""Open an image without decoding it, and bound the memory that decoding will take."""

import io
import os
import tempfile
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

EncodedImage = str | IO[bytes]
"""A file path, or a seekable stream."""

# Detected from file content. EPS is excluded because Pillow runs an external program for it.
SUPPORTED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
MAX_PIXELS = 260_000_000
# Above this, only a camera format or a file with a photo's compression ratio is decoded.
MAX_UNCHECKED_PIXELS = 120_000_000
_MAX_PIXELS_PER_BYTE = 100
_CAMERA_FORMATS = ("JPEG", "MPO", "HEIF")
_MAX_CONCURRENT_PIXELS = 40_000_000
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

_pillow_limit_lock = threading.Lock()


def open_image(source: EncodedImage) -> Image.Image:
    """Read the header of `source`.

    Raises:
        UnidentifiedImageError: If its format is not supported.
        ValueError: If it has too many pixels, or is HEIF and pillow-heif is not installed.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            image: Image.Image = Image.open(source, formats=SUPPORTED_FORMATS)
        except Image.DecompressionBombError:
            image = _open_with_raised_limit(source)
        except UnidentifiedImageError:
            header = _read_header(source)
            if header[4:8] != b"ftyp" or header[8:12] not in _HEIF_BRANDS:
                raise
            image = _open_heif(source)
    pixel_count = image.width * image.height
    if pixel_count > MAX_UNCHECKED_PIXELS:
        is_photo = (
            image.format in _CAMERA_FORMATS
            or pixel_count <= _MAX_PIXELS_PER_BYTE * _count_bytes(source)
        )
        if pixel_count > (limit := MAX_PIXELS if is_photo else MAX_UNCHECKED_PIXELS):
            image.close()
            scope = "" if is_photo else " for a file that is compressed this much"
            raise ValueError(f"it exceeds the limit of {limit:,} pixels{scope}")
    return image


def request_reduced_decoding(image: Image.Image, size: int) -> AbstractContextManager[object]:
    """Make `image` decode at a reduced size of at least `size` pixels, if its format can.

    Returns:
        A context to decode it in. For a very large image this is a lock that all of the user's
        processes share, so that peak memory does not grow with the number of workers.
    """
    full_pixel_count = image.width * image.height
    image.draft(None, (size, size))
    # A progressive JPEG is held at full size until its last scan.
    pixel_count = full_pixel_count if image.info.get("progressive") else image.width * image.height
    if pixel_count <= _MAX_CONCURRENT_PIXELS:
        return nullcontext()
    from filelock import FileLock

    return FileLock(Path(tempfile.gettempdir(), f"fewshot-search-{os.getuid()}-decoding.lock"))


def _open_with_raised_limit(source: EncodedImage) -> Image.Image:
    """Read the header with Pillow's process-wide limit raised to `MAX_PIXELS` for that long."""
    with _pillow_limit_lock:
        # Pillow raises an error at twice its setting.
        original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
        try:
            return Image.open(source, formats=SUPPORTED_FORMATS)
        except Image.DecompressionBombError:
            raise ValueError(f"it exceeds the limit of {MAX_PIXELS:,} pixels") from None
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _open_heif(source: EncodedImage) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError("it is a HEIF image, which needs `pip install pillow-heif`") from None
    image: Image.Image = HeifImageFile(source)
    return image


def _read_header(source: EncodedImage) -> bytes:
    """Return the first 16 bytes, and rewind a stream."""
    if isinstance(source, str):
        with Path(source).open("rb") as file:
            return file.read(16)
    source.seek(0)
    header = source.read(16)
    source.seek(0)
    return header


def _count_bytes(source: EncodedImage) -> int:
    return Path(source).stat().st_size if isinstance(source, str) else source.seek(0, io.SEEK_END)
