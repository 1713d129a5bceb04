"""A fast path for JPEGs that already have the target size, as in most copies of benchmarks.

For such files, Pillow's overhead is over half of the decoding time. simplejpeg and Pillow both use
libjpeg-turbo and produce the same pixels, so every other case falls back to Pillow.
"""

from data_prep.images.preprocessing import Pixels

try:
    import simplejpeg
except ImportError:  # Prebuilt GPU machine images may not have it.
    simplejpeg = None

_MAX_FILE_BYTES = 2**16
_END_OF_IMAGE_MARKER = b"\xff\xd9"


def decode_jpeg_fast_path(path: str, buffer: Pixels) -> bool:
    """Decode `path` into `buffer` [size, size, 3] if it is a color JPEG of that size without EXIF.

    Returns:
        Whether the image was decoded. If not, the contents of `buffer` are undefined.
    """
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path.open is 10% slower)
            return decode_jpeg_bytes(file.read(_MAX_FILE_BYTES), buffer)
    except OSError:
        return False


def decode_jpeg_bytes(data: bytes, buffer: Pixels) -> bool:
    """Do the same as `decode_jpeg_fast_path`, given the file's content."""
    if simplejpeg is None or buffer.shape[-1] != 3 or len(data) > _MAX_FILE_BYTES:
        return False
    if not data.endswith(_END_OF_IMAGE_MARKER) or b"Exif\0" in data:
        return False
    try:
        if simplejpeg.decode_jpeg_header(data)[:3] != (*buffer.shape[:2], "YCbCr"):
            return False
        simplejpeg.decode_jpeg(data, buffer=buffer)
    except (ValueError, KeyError):
        return False
    return True
