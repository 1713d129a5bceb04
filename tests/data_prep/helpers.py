"""Write small image files to prepare, and inspect the resulting dataset."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from data_prep.catalog.benchmarks import BENCHMARKS

REPOSITORY_ROOT = Path(__file__).parents[2]
SPLIT_NAMES = ("train", "val", "test")
IMAGE_SIZE = 8
CLASS_NAMES = [f"class{index:02d}" for index in range(20)]


def make_pixels(label, index=0, size=IMAGE_SIZE):
    """Return random RGB pixels that depend only on the arguments."""
    rng = np.random.default_rng(zlib.crc32(f"{label} {index}".encode()))
    return rng.integers(0, 256, (size, size, 3), np.uint8)


def encode_image(pixels, image_format="PNG", **save_options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format, **save_options)
    return stream.getvalue()


def write_file(path, content):
    """Write text, bytes or pixels, and return `path`. Pixels are always encoded as PNG."""
    if isinstance(content, np.ndarray):
        content = encode_image(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_class_directories(root, labels, indices=range(2)):
    for label in labels:
        for index in indices:
            write_file(root / label / f"{index}.png", make_pixels(label, index))
    return root


def get_published_keys(benchmark_name, split):
    split_by_key = BENCHMARKS[benchmark_name].split_by_class_key
    return [key for key in split_by_key if split_by_key[key] == split]


def read_images_by_class(dataset):
    images_by_class = {}
    for split in map(dataset.split, SPLIT_NAMES):
        images = np.split(split.take(np.arange(len(split))), np.cumsum(split.counts)[:-1])
        images_by_class.update(zip(split.classes, images, strict=False))
    return images_by_class


def count_classes(dataset):
    """Return the class counts of the train, val and test splits."""
    return tuple(len(dataset.split(name).classes) for name in SPLIT_NAMES)


def join_notes(dataset):
    return " ".join(dataset.manifest.notes)
