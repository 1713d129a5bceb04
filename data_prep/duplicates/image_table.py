"""`ImageTable`, the rows of all splits under one index."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.features import Indices
from data_prep.shards.manifest import SplitRecord
from data_prep.shards.reader import Split
from data_prep.shards.writer import Row, write_split


class ImageTable:
    """The newly written shards of a dataset, with the rows of train, val and test concatenated.

    Attributes:
        classes: The class names of all splits.
        class_offsets: The first row of each class, and then the row count.
        labels: Each row's index into `classes`.
        split_indices: Each row's index into `splits`.
        paths: Each row's path in the source.
    """

    def __init__(
        self, directory: Path, records: dict[str, SplitRecord], size: int, channels: int
    ) -> None:
        self.directory = directory
        self.size = size
        self.channels = channels
        self._records = records
        self.splits = [Split(directory, name, size, channels, records[name]) for name in records]
        self.classes = [name for split in self.splits for name in split.classes]
        class_counts = np.concatenate([split.counts for split in self.splits])
        split_lengths = [len(split) for split in self.splits]
        self.class_offsets = np.cumsum([0, *class_counts])
        self._split_offsets = np.cumsum([0, *split_lengths])
        self.labels = np.repeat(np.arange(len(self.classes)), class_counts)
        self.split_indices = np.repeat(np.arange(len(self.splits)), split_lengths)
        self.paths = [
            path for split in self.splits for path in split.get_paths(np.arange(len(split)))
        ]

    def __len__(self) -> int:
        return len(self.labels)

    def get_class_rows(self, label: int) -> Indices:
        """Return the rows of `classes[label]`."""
        return np.arange(self.class_offsets[label], self.class_offsets[label + 1])

    def read_image(self, row: int) -> NDArray[np.uint8]:
        """Return the pixels [size, size, channels] of `row`."""
        split_index = self.split_indices[row]
        split_row = row - self._split_offsets[split_index]
        return np.asarray(self.splits[split_index].take(np.array([split_row]))[0])

    def write_records(
        self, group_ids: Indices, is_kept: NDArray[np.bool_]
    ) -> dict[str, SplitRecord]:
        """Return the split records with their groups, rewriting the splits that lose rows."""
        records = {}
        for split, start in zip(self.splits, self._split_offsets, strict=False):
            record = self._records[split.name]
            kept_rows = np.flatnonzero(is_kept[start : start + len(split)])
            if len(kept_rows) < len(split):
                rows = self._iter_rows(split, start, kept_rows)
                record = write_split(self.directory, split.name, rows, self.size, self.channels)
            records[split.name] = replace(record, groups=_list_groups(group_ids[start + kept_rows]))
        return records

    def _iter_rows(self, split: Split, start: int, split_rows: Indices) -> Iterator[Row]:
        digests = split.source_digests
        assert digests is not None
        for row in (start + split_rows).tolist():
            label, digest = self.classes[self.labels[row]], int(digests[row - start])
            yield Row.from_pixels(label, self.paths[row], self.read_image(row), digest)


def _list_groups(group_ids: Indices) -> list[list[int]]:
    """Return the indices of each id that occurs more than once."""
    _, inverse, counts = np.unique(group_ids, return_inverse=True, return_counts=True)
    rows_by_id: dict[int, list[int]] = {}
    for row in np.flatnonzero(counts[inverse] > 1).tolist():
        rows_by_id.setdefault(int(group_ids[row]), []).append(row)
    return list(rows_by_id.values())
