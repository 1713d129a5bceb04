"""Decode a split's images in parallel, and record unreadable, duplicate and upsampled ones."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

import numpy as np

from data_prep.collection import ImageRecord, SpoolRange, open_content
from data_prep.errors import OptionRemedy, OptionRequiredError
from data_prep.images.conversion import DEFAULT_CONVERSION, Conversion, ImageStatistics
from data_prep.images.jpeg_fast_path import decode_jpeg_bytes
from data_prep.images.preprocessing import (
    ImageInput,
    Pixels,
    UnreadableImageError,
    decode_image,
    read_shorter_side,
)
from data_prep.images.worker_pool import map_into_buffers
from data_prep.progress import track_progress
from data_prep.shards.manifest import DuplicateImage, SkippedFile
from data_prep.shards.writer import Row, compute_pixel_digest, compute_source_digest

_SIZE_SAMPLE_COUNT = 100
_MAX_BUFFERED_FILE_BYTES = 2**24


@dataclass
class Decoder:
    """Decodes the splits of one dataset, and accumulates statistics for its manifest.

    Of two identical images, the one that is decoded later is the duplicate.
    """

    mode: str
    """The Pillow mode, "L" or "RGB"."""
    size: int
    skip_unreadable: bool
    keep_duplicates: bool
    closed_set: bool
    conversion: Conversion = DEFAULT_CONVERSION
    statistics: list[ImageStatistics] = field(default_factory=list)
    """One entry for each image that is transparent or has more than 8 bits per channel."""
    skipped: list[SkippedFile] = field(default_factory=list)
    duplicates: list[DuplicateImage] = field(default_factory=list)
    upsampled_count: int = 0
    class_counts: Counter[str] = field(default_factory=Counter)
    """The number of images kept in each class."""
    _first_by_digest: dict[bytes, tuple[str, ImageRecord]] = field(default_factory=dict)
    """Pixel digest -> the split and item in which it first occurred."""

    def decode_split(self, split: str, items: list[ImageRecord]) -> Generator[Row, None, None]:
        """Yield a row for each item that is kept. The next row may overwrite its pixel buffer.

        Raises:
            DataError: If an image is unreadable and `skip_unreadable` is false.
        """
        shape = (self.size, self.size, len(self.mode))
        contents = [item.content for item in items]
        decode = partial(_decode_into_buffer, self.mode, self.conversion)
        results = map_into_buffers(decode, contents, shape)
        tracked_results = track_progress(results, len(items), f"Decoding {split}")
        # Closing stops the workers and the progress bar before an error is printed.
        with closing(results), closing(tracked_results):
            for (result, pixels), item in zip(tracked_results, items, strict=True):
                if isinstance(result, str):
                    self._handle_unreadable(item, result)
                    continue
                digest, source_digest, original_size, statistics = result
                if statistics:
                    self.statistics.append(statistics)
                if self._should_keep(split, item, digest):
                    self.class_counts[item.label] += 1
                    self.upsampled_count += original_size < self.size
                    yield Row(item.label, item.path, pixels, digest, source_digest)

    def _handle_unreadable(self, item: ImageRecord, reason: str) -> None:
        if not self.skip_unreadable:
            remedy = OptionRemedy(
                "--skip-unreadable",
                "Replace or remove it, or skip such files with --skip-unreadable.",
                "Replace or remove it.",
            )
            raise OptionRequiredError(f"Cannot read {item.path}: {reason}.", remedy)
        self.skipped.append({"path": item.path, "reason": reason})

    def _should_keep(self, split: str, item: ImageRecord, digest: bytes) -> bool:
        """Return whether to store `item`, and record it if it is a duplicate."""
        # Identical images with different labels are left to `duplicates.conflicts`.
        key = digest if self.keep_duplicates else digest + item.label.encode()
        first_split, first_item = self._first_by_digest.setdefault(key, (split, item))
        if first_item is item:
            return True
        is_removed = self.closed_set and not self.keep_duplicates
        self.duplicates.append(
            {
                "path": item.path,
                "split": split,
                "same_as": first_item.path,
                "same_as_split": first_split,
                "removed": is_removed,
            }
        )
        return not is_removed


def estimate_median_size(items: list[ImageRecord]) -> int | None:
    """Return the median shorter side of a sample of `items`, or None if none is readable."""
    sample = items[:: max(1, len(items) // _SIZE_SAMPLE_COUNT)]
    sizes = [size for item in sample if (size := read_shorter_side(open_content(item.content)))]
    return median_low(sizes) if sizes else None


def _decode_into_buffer(
    mode: str, conversion: Conversion, content: str | SpoolRange, buffer: Pixels
) -> tuple[bytes, int, int, ImageStatistics | None] | str:
    """Decode into `buffer`.

    Returns:
        The pixel digest, the source digest, the original's shorter side and its statistics, or an
        error message.
    """
    size = len(buffer)
    try:
        source, source_digest = _read_source(content)
    except OSError as error:
        return error.strerror or str(error)
    if isinstance(source, io.BytesIO) and decode_jpeg_bytes(source.getvalue(), buffer):
        return compute_pixel_digest(buffer), source_digest, size, None
    try:
        buffer[:], shorter_side, statistics = decode_image(source, mode, size, conversion)
    except UnreadableImageError as error:
        return str(error)
    return compute_pixel_digest(buffer), source_digest, shorter_side, statistics


def _read_source(content: str | SpoolRange) -> tuple[ImageInput, int]:
    """Return the input for `decode_image` and its source digest, reading a small file only once."""
    if not isinstance(content, str):
        source = open_content(content)
        assert isinstance(source, io.BytesIO | np.ndarray)
        data = source.getvalue() if isinstance(source, io.BytesIO) else source.tobytes()
        return source, compute_source_digest(data)
    with open(content, "rb", buffering=0) as file:  # noqa: PTH123 (Path.open is 10% slower)
        if os.fstat(file.fileno()).st_size > _MAX_BUFFERED_FILE_BYTES:
            return content, int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
        data = file.read()
    return io.BytesIO(data), compute_source_digest(data)
