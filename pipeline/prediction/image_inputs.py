"""Discovery and decoding of input images, with `data_prep`'s preprocessing."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from data_prep.file_listing import IMAGE_SUFFIXES, list_files
from data_prep.images.jpeg_fast_path import decode_jpeg_fast_path
from data_prep.images.preprocessing import (
    Pixels,
    UnreadableImageError,
    preprocess_image,
    read_shorter_side,
)
from data_prep.images.worker_pool import count_usable_cores
from pipeline.core.errors import UserError

ImageSource = str | Path | bytes | Image.Image | Pixels
"""A file, a directory, an encoded image, a Pillow image, or an array [height, width, channels]."""
ImageSources = ImageSource | Iterable[ImageSource]
UnreadableHandler = Callable[[str, str], None]
"""A callback that receives an unreadable image's name and the reason."""

# About 150 images of 84 px.
_PIXELS_PER_CHUNK = 2**20
# Each thread can hold a full-size photo, and the GIL limits the gain from more.
_MAX_THREADS = 8
# The arrays that Pillow can represent.
_ARRAY_CHANNELS = {"uint8": (1, 2, 3, 4), "uint16": (1,), "float32": (1,)}
_PATH_REMEDY = "Pass image files, or directories that contain them."


class DecodedChunk(NamedTuple):
    """Consecutive readable images."""

    indices: list[int]
    """Indices into the input sequence, which includes unreadable images."""
    paths: list[str | None]
    """None for an in-memory image."""
    pixels: Pixels
    """[n, size, size, channels]."""


def raise_unreadable_error(name: str, reason: str) -> None:
    """Raise UserError. This is the default `UnreadableHandler`."""
    raise UserError(f"cannot read {name}: {reason}. Replace or remove it.")


def find_images(paths: Iterable[str | Path]) -> list[str]:
    """Return `paths`, with each directory replaced by the images under it, recursively.

    Relative paths stay relative.

    Raises:
        UserError: If a path does not exist, or a directory contains no images.
    """
    image_paths = []
    for argument in paths:
        path = Path(argument).expanduser()
        if not str(argument) or not path.exists():
            raise UserError(f"{str(argument)!r} does not exist. {_PATH_REMEDY}")
        if not path.is_dir():
            image_paths.append(str(path))
            continue
        prefix = f"{path}/".removeprefix("./")
        matches = [prefix + name for name in list_files(path) if _is_image_file(prefix + name)]
        if not matches:
            raise UserError(f"{argument} contains no images. {_PATH_REMEDY}")
        image_paths += matches
    return image_paths


def _is_image_file(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES) or read_shorter_side(path) is not None


def iter_images(images: ImageSources) -> Iterator[ImageSource]:
    """Yield single images from one source or from an iterable, expanding directories."""
    is_single_source = isinstance(images, str | os.PathLike | bytes | Image.Image) or (
        isinstance(images, np.ndarray) and images.ndim < 4
    )
    sources: Any = [images] if is_single_source else images
    for source in sources:
        if isinstance(source, str | os.PathLike) and not os.path.isfile(source):  # noqa: PTH113
            # A broken symlink counts as an unreadable image, as it does inside a directory.
            is_broken_link = Path(source).is_symlink() and not Path(source).exists()
            yield from [os.fspath(source)] if is_broken_link else find_images([os.fspath(source)])
        else:
            yield source


def decode_chunks(
    images: Iterable[ImageSource],
    preprocessing: Mapping[str, Any],
    on_unreadable: UnreadableHandler = raise_unreadable_error,
) -> Iterator[DecodedChunk]:
    """Decode `images` in parallel, and yield the readable ones in order, in bounded chunks.

    Args:
        images: Single images, not directories. They are consumed lazily.
        preprocessing: The model's `preprocessing` record.
        on_unreadable: Called for each unreadable image, which is skipped if the call returns.
    """
    chunk_size = max(1, _PIXELS_PER_CHUNK // preprocessing["sizes"][-1] ** 2)
    indexed_images, decode_batch = enumerate(images), partial(_decode_batch, preprocessing)
    thread_count = min(count_usable_cores(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        while sources := dict(islice(indexed_images, chunk_size)):
            batches = batched(sources.values(), math.ceil(len(sources) / (2 * thread_count)))
            # Decoding saves and restores the global warning filters, which is not thread-safe.
            with warnings.catch_warnings(action="ignore"):
                results = list(chain.from_iterable(pool.map(decode_batch, batches)))
            decoded = {}
            for index, result in zip(sources, results, strict=True):
                if isinstance(result, str):
                    on_unreadable(_get_path(sources[index]) or f"image {index}", result)
                else:
                    decoded[index] = result
            if decoded:
                paths = [_get_path(sources[index]) for index in decoded]
                yield DecodedChunk(list(decoded), paths, np.stack(list(decoded.values())))


def _get_path(image: ImageSource) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def _decode_batch(
    preprocessing: Mapping[str, Any], images: Iterable[ImageSource]
) -> list[Pixels | str]:
    """Return each image's pixels or, if it is unreadable, the error message."""
    results: list[Pixels | str] = []
    for image in images:
        try:
            results.append(_decode_image(image, preprocessing))
        except UnreadableImageError as error:
            results.append(str(error))
    return results


def _decode_image(image: ImageSource, preprocessing: Mapping[str, Any]) -> Pixels:
    if isinstance(image, bytes):
        return preprocess_image(io.BytesIO(image), preprocessing)
    if isinstance(image, Image.Image):
        return preprocess_image(image, preprocessing)
    if isinstance(image, np.ndarray):
        channels = image.shape[2] if image.ndim == 3 else 1
        if image.ndim not in (2, 3) or channels not in _ARRAY_CHANNELS.get(image.dtype.name, ()):
            raise UnreadableImageError(
                "an array must be uint8 [height, width, channels], or uint16 or float32 "
                f"[height, width], not {image.dtype} {list(image.shape)}"
            )
        return preprocess_image(image, preprocessing)
    if (path := _get_path(image)) is None:
        raise UnreadableImageError(
            f"a {type(image).__name__} is not a path, bytes, a Pillow image or a NumPy array"
        )
    # The fast path reads only opaque 8-bit images, which no recorded conversion changes.
    size, *later_sizes = preprocessing["sizes"]
    buffer = np.empty((size, size, len(preprocessing["mode"])), np.uint8)
    if not later_sizes and decode_jpeg_fast_path(path, buffer):
        return buffer
    return preprocess_image(path, preprocessing)
