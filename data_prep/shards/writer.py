"""Write one split as Arrow files of bounded size."""

import hashlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_prep.cache import compute_digest
from data_prep.shards.integrity import compute_crc32, mark_verified
from data_prep.shards.manifest import Shard, SplitRecord

MAX_SHARD_PIXEL_BYTES = 32 * 2**20


class Row(NamedTuple):
    """One decoded image to write."""

    label: str
    path: str
    pixels: NDArray[np.uint8]
    """[size, size, channels]."""
    digest: bytes
    """`compute_pixel_digest(pixels)`. It is a field so that worker processes can compute it."""
    source_digest: int | None
    """`compute_source_digest` of the source file. None if resized from shards that have none."""

    @classmethod
    def from_pixels(
        cls, label: str, path: str, pixels: NDArray[np.uint8], source_digest: int | None
    ) -> "Row":
        """Create a row, computing its pixel digest."""
        return cls(label, path, pixels, compute_pixel_digest(pixels), source_digest)


def compute_source_digest(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 digest of `content`, an encoded image or pixels."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_pixel_digest(pixels: NDArray[np.uint8]) -> bytes:
    """Return the SHA-256 digest of `pixels` in C order."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()


def write_split(
    directory: Path, name: str, rows: Iterable[Row], size: int, channels: int
) -> SplitRecord:
    """Write the shards of the split `name`, and return its manifest entry.

    `rows` must be grouped by label. Only one shard is in memory at a time.
    """
    rows_per_shard = max(1, MAX_SHARD_PIXEL_BYTES // (size * size * channels))
    pixels = np.empty((rows_per_shard, size, size, channels), np.uint8)
    class_counts: dict[str, int] = {}
    shards: list[Shard] = []
    hasher = hashlib.sha256()
    row_iterator = iter(rows)
    while True:
        labels, paths, source_digests = [], [], []
        for index, row in enumerate(islice(row_iterator, rows_per_shard)):
            class_counts[row.label] = class_counts.get(row.label, 0) + 1
            pixels[index] = row.pixels
            hasher.update(row.digest)
            labels.append(len(class_counts) - 1)
            paths.append(row.path)
            if row.source_digest is not None:
                source_digests.append(row.source_digest)
        if not paths:
            return SplitRecord(class_counts, hasher.hexdigest(), shards)
        batch = _make_record_batch(pixels[: len(paths)], labels, paths, source_digests)
        path_prefix = directory / f"{name}-{len(shards):05d}"
        shards.append(_write_shard(path_prefix, batch, hasher.hexdigest()))


def _make_record_batch(
    pixels: NDArray[np.uint8], labels: list[int], paths: list[str], source_digests: list[int]
) -> pa.RecordBatch:
    # Avoids `pa.array`, which imports pandas: that takes longer than writing a small dataset.
    def make_array(data_type: pa.DataType, length: int, *buffers: object) -> pa.Array:
        return pa.Array.from_buffers(data_type, length, [None, *map(pa.py_buffer, buffers)])

    tensor_type = pa.fixed_shape_tensor(pa.uint8(), pixels.shape[1:])
    tensor_storage = pa.FixedSizeListArray.from_arrays(
        make_array(pa.uint8(), pixels.size, pixels), pixels[0].size
    )
    encoded_paths = [path.encode() for path in paths]
    path_offsets = np.cumsum([0, *map(len, encoded_paths)], dtype=np.int32)
    columns = [
        pa.ExtensionArray.from_storage(tensor_type, tensor_storage),
        make_array(pa.int32(), len(labels), np.array(labels, np.int32)),
        make_array(pa.string(), len(paths), path_offsets, b"".join(encoded_paths)),
    ]
    names = ["image", "label", "path"]
    if source_digests:
        columns.append(make_array(pa.uint64(), len(paths), np.array(source_digests, np.uint64)))
        names.append("source_digest")
    return pa.RecordBatch.from_arrays(columns, names=names)


def _write_shard(path_prefix: Path, batch: pa.RecordBatch, content_digest: str) -> Shard:
    with pa.OSFile(str(path_prefix), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    # The name includes a content hash, so a rebuild never changes a file that a reader expects.
    crc32 = compute_crc32(path_prefix)
    path = path_prefix.rename(f"{path_prefix}-{compute_digest(content_digest, crc32)[:12]}.arrow")
    shard = Shard(path.name, batch.num_rows, path.stat().st_size, crc32)
    mark_verified(path.parent, shard)
    return shard
