"""Group the near-duplicates among images that are not in shards."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.features import Indices
from data_prep.duplicates.groups import resolve_duplicates
from data_prep.duplicates.image_table import ImageTable
from data_prep.shards.writer import Row, write_split


def find_image_groups(pixels: NDArray[np.uint8], labels: NDArray[np.int64]) -> Indices:
    """Return ids [n] that are equal for the copies and burst shots within a class.

    Args:
        pixels: [n, size, size, channels].
        labels: [n], in any order.
    """
    group_ids = np.arange(len(labels))
    if np.bincount(labels).max() < 2:
        return group_ids
    _, size, _, channels = pixels.shape
    order = np.argsort(labels, kind="stable")
    rows = [Row.from_pixels(str(labels[i]), f"{i}.png", pixels[i], None) for i in order]
    digests = np.array([int.from_bytes(row.digest[:8]) for row in rows], np.uint64)
    with tempfile.TemporaryDirectory() as directory:
        record = write_split(Path(directory), "train", rows, size, channels)
        table = ImageTable(Path(directory), {"train": record}, size, channels)
        records, _ = resolve_duplicates(table, digests, keep_conflicts=True)
    for group in records["train"].groups:
        group_ids[order[group]] = order[group[0]]
    return group_ids
