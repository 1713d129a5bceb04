"""Downsample existing shards to a smaller image size."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_prep.cache import compute_digest, get_shard_cache_directory
from data_prep.images.preprocessing import decode_image
from data_prep.progress import track_progress
from data_prep.shards.directory import build_if_stale
from data_prep.shards.manifest import Manifest
from data_prep.shards.reader import Split
from data_prep.shards.writer import Row, write_split

logger = logging.getLogger(__name__)


def resize_dataset(directory: Path, manifest: Manifest, size: int) -> Path:
    """Return the cache directory of these shards at `size` pixels, building it if necessary."""
    signature = compute_digest(manifest.to_json().decode(), size)

    def iter_resized_rows(name: str) -> Iterator[Row]:
        split = Split(directory, name, manifest.size, manifest.channels, manifest.splits[name])
        labels = np.repeat(np.arange(len(split.classes)), split.counts)
        images = (image for view in split.views for image in view)
        stored_rows = zip(labels, split.get_paths(np.arange(len(split))), images, strict=True)
        digests = split.source_digests
        tracked_rows = track_progress(stored_rows, len(split), f"Resizing {name}")
        for index, (label, path, image) in enumerate(tracked_rows):
            pixels = decode_image(image, manifest.preprocessing["mode"], size).pixels
            source_digest = None if digests is None else int(digests[index])
            yield Row.from_pixels(split.classes[label], path, pixels, source_digest)

    def write_shards(staging_directory: Path) -> Manifest:
        logger.info(f"Resizing {manifest.name} from {manifest.size} px to {size} px")
        split_records = {
            name: replace(
                write_split(
                    staging_directory, name, iter_resized_rows(name), size, manifest.channels
                ),
                groups=record.groups,
            )
            for name, record in manifest.splits.items()
        }
        sizes = [*manifest.preprocessing["sizes"], size]
        return replace(
            manifest,
            size=size,
            default_size=min(size, manifest.default_size),
            preprocessing=manifest.preprocessing | {"sizes": sizes},
            source_signature=signature,
            splits=split_records,
        )

    output_directory = get_shard_cache_directory(signature)
    build_if_stale(output_directory, signature, write_shards)
    return output_directory
