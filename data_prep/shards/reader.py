"""Read one split from memory-mapped shards."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_prep.shards.integrity import verify_shard
from data_prep.shards.manifest import SplitRecord

RowIndices = NDArray[np.integer[Any]]


class Split:
    """A picklable reader of one split, which verifies and memory-maps its shards on first use.

    It has no reference to the other splits, so code that receives it cannot read them.

    Attributes:
        name: "train", "val" or "test".
        size: The height and width of each image, in pixels.
        channels: 1 or 3.
        classes: The class names. Label `i` is `classes[i]`.
        counts: The number of rows with each label. Rows are sorted by label.
        digest: A SHA-256 hex digest of all pixels.
        directory: The directory that contains the shard files.
        shards: The manifest entries of the shard files, in row order.
    """

    def __init__(
        self, directory: Path, name: str, size: int, channels: int, record: SplitRecord
    ) -> None:
        self.name = name
        self.size = size
        self.channels = channels
        self.classes = tuple(record.classes)
        self.counts: NDArray[np.int64] = np.array(list(record.classes.values()), np.int64)
        self.digest = record.pixels_sha256
        self.directory = directory
        self.shards = record.shards
        self._group_rows = record.groups
        self._shard_offsets = np.cumsum([0, *(shard.row_count for shard in record.shards)])

    def __len__(self) -> int:
        return int(self._shard_offsets[-1])

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the cached memory maps, whose pixels would be copied into the pickle."""
        cached_names = ("_batches", "views", "groups", "source_digests")
        return {key: value for key, value in vars(self).items() if key not in cached_names}

    def take(self, rows: RowIndices) -> NDArray[np.uint8]:
        """Return a writable copy of the images at `rows`: uint8 [len(rows), size, size, channels].

        Raises:
            IndexError: If an index is negative or not less than `len(self)`.
            DataError: If a shard is missing or corrupt.
        """
        images = np.empty((len(rows), self.size, self.size, self.channels), np.uint8)
        views = self.views
        for output_index, (shard_index, shard_row) in enumerate(self._locate_rows(rows)):
            images[output_index] = views[shard_index][shard_row]
        return images

    def get_paths(self, rows: RowIndices) -> list[str]:
        """Return the original path of each image at `rows`, relative to the source."""
        columns = [batch.column("path") for batch in self._batches]
        return [
            columns[shard_index][shard_row].as_py()
            for shard_index, shard_row in self._locate_rows(rows)
        ]

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """The group id of each row, [rows]: the index of the first row that it nearly duplicates.

        An image without near-duplicates has its own index, as does every image of shards that
        were written without groups. Reading this does not open the shard files.
        """
        group_ids = np.arange(len(self), dtype=np.int64)
        for rows in self._group_rows:
            group_ids[rows] = rows[0]
        return group_ids

    @cached_property
    def source_digests(self) -> NDArray[np.uint64] | None:
        """A digest of each row's source file, [rows], or None if the shards do not store them.

        It does not depend on the file's name or on the stored image size.
        """
        digests = [np.empty(0, np.uint64)]
        for batch in self._batches:
            if "source_digest" not in batch.schema.names:
                return None
            buffer = batch.column("source_digest").buffers()[1]
            digests.append(np.frombuffer(buffer, np.uint64, batch.num_rows))
        return np.concatenate(digests)

    @cached_property
    def views(self) -> list[NDArray[np.uint8]]:
        """A read-only, zero-copy view of each shard's pixels: [rows, size, size, channels]."""
        shape = (-1, self.size, self.size, self.channels)
        # Arrow's own conversion to NumPy imports pandas if it is installed, which is slow.
        buffers = [batch.column("image").storage.values.buffers()[1] for batch in self._batches]
        byte_counts = [shard.row_count * self.size**2 * self.channels for shard in self.shards]
        return [
            np.frombuffer(buffer, np.uint8, byte_count).reshape(shape)
            for buffer, byte_count in zip(buffers, byte_counts, strict=True)
        ]

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        batches = []
        for shard in self.shards:
            verify_shard(self.directory, shard)
            with pa.memory_map(str(self.directory / shard.file)) as file:
                batches.append(pa.ipc.open_file(file).get_batch(0))
        return batches

    def _locate_rows(self, rows: RowIndices) -> Iterator[tuple[int, int]]:
        """Convert each row index to (shard index, row index within that shard)."""
        rows = np.asarray(rows)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(
                f"Row indices of the {self.name} split must be from 0 to {len(self) - 1}, "
                f"got {rows.min()} to {rows.max()}."
            )
        shard_indices = self._shard_offsets.searchsorted(rows, side="right") - 1
        shard_rows = rows - self._shard_offsets[shard_indices]
        return zip(shard_indices.tolist(), shard_rows.tolist(), strict=True)
