"""Render a grid of sample images, so that the user can check images and labels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from data_prep.fonts import get_font_path
from data_prep.shards.manifest import CONTACT_SHEET_FILENAME, Manifest
from data_prep.shards.reader import Split

CLASSES_PER_SPLIT = 20
IMAGES_PER_CLASS = 6
TILE_SIZE, CAPTION_HEIGHT, COLUMN_GAP = 64, 18, 24  # pixels


def write_contact_sheet(directory: Path, manifest: Manifest) -> None:
    """Write a PNG into `directory` with one column per split and one row per sampled class."""
    splits = [
        Split(directory, name, manifest.size, manifest.channels, record)
        for name, record in manifest.splits.items()
        if record.classes
    ]
    column_width = IMAGES_PER_CLASS * TILE_SIZE + COLUMN_GAP
    row_height = TILE_SIZE + CAPTION_HEIGHT + 4
    row_count = min(CLASSES_PER_SPLIT, max(len(split.classes) for split in splits))
    sheet = Image.new("RGB", (column_width * len(splits), row_height * row_count), "white")
    font = ImageFont.truetype(get_font_path("DejaVuSans"), 12)
    for column, split in enumerate(splits):
        class_offsets = np.cumsum(split.counts) - split.counts
        for row, label in enumerate(_select_evenly(len(split.classes), CLASSES_PER_SPLIT)):
            row_image = Image.new("RGB", (IMAGES_PER_CLASS * TILE_SIZE, row_height), "white")
            caption = f"{split.name}: {split.classes[label]} ({split.counts[label]})"
            ImageDraw.Draw(row_image).text((0, 3), caption, "black", font)
            indices = np.array(_select_evenly(split.counts[label], IMAGES_PER_CLASS))
            for tile_index, pixels in enumerate(split.take(class_offsets[label] + indices)):
                tile = Image.fromarray(pixels[..., 0] if split.channels == 1 else pixels)
                tile = tile.resize((TILE_SIZE - 2, TILE_SIZE - 2))
                row_image.paste(tile, (tile_index * TILE_SIZE, CAPTION_HEIGHT))
            sheet.paste(row_image, (column * column_width, row * row_height))
    sheet.save(directory / CONTACT_SHEET_FILENAME, compress_level=1)


def _select_evenly(total: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from `range(total)`."""
    count = min(total, max_count)
    return [index * total // count for index in range(count)]
