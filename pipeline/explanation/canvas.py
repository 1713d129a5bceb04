"""Figure layout, from lines of text and rows of captioned tiles, and heatmap rendering."""

import textwrap
from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from data_prep.fonts import get_font_path
from data_prep.images.preprocessing import Pixels

Heatmap = NDArray[np.floating]

# Lengths in pixels.
_CONTENT_WIDTH = 1100
_MARGIN = 20
_TILE_SPACING = 12
_LINE_HEIGHT = 18
_BAR_HEIGHT = 10

_TEXT_COLOR = "#1f2430"
_SECONDARY_TEXT_COLOR = "#566173"
_BAR_COLOR = "#1d4ed8"
_BAR_BACKGROUND_COLOR = "#e3e6ea"


class Tile(NamedTuple):
    """An image, with an optional horizontal bar and a caption below it."""

    image: Image.Image
    caption: str = ""
    bar_fraction: float | None = None
    """The filled fraction of the bar, from 0 to 1. None draws no bar."""


@cache
def _load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(get_font_path("DejaVuSans-Bold" if bold else "DejaVuSans"), size)


class Canvas:
    """A fixed-width figure. Each `add_*` method appends rows at the bottom."""

    def __init__(self, title: str) -> None:
        self._rows: list[Image.Image] = []
        self._add_text(title, _load_font(19, bold=True), _TEXT_COLOR, top_padding=4)

    def add_section(self, heading: str, text: str) -> None:
        """Append a heading and a paragraph."""
        self._add_text(heading, _load_font(15, bold=True), _TEXT_COLOR, top_padding=16)
        self.add_paragraph(text)

    def add_paragraph(self, text: str) -> None:
        """Append `text`, wrapped to the figure's width."""
        self._add_text(text, _load_font(13), _SECONDARY_TEXT_COLOR, top_padding=2)

    def add_tiles(self, tiles: Sequence[Tile]) -> None:
        """Append `tiles`, which must have equal sizes, wrapped to the figure's width."""
        width, height = tiles[0].image.size
        column_count = max(1, (_CONTENT_WIDTH + _TILE_SPACING) // (width + _TILE_SPACING))
        for row_tiles in batched(tiles, column_count):
            has_bars = any(tile.bar_fraction is not None for tile in row_tiles)
            caption_top = 6 + height + (_BAR_HEIGHT + 4) * has_bars
            line_count = max(len(tile.caption.splitlines()) for tile in row_tiles)
            row, draw = self._add_row(caption_top + 2 + _LINE_HEIGHT * line_count)
            for column, tile in enumerate(row_tiles):
                left = column * (width + _TILE_SPACING)
                row.paste(tile.image, (left, 6))
                if tile.bar_fraction is not None:
                    bars = ((1, _BAR_BACKGROUND_COLOR), (tile.bar_fraction, _BAR_COLOR))
                    for fraction, color in bars:
                        right = left + fraction * (width - 1)
                        draw.rectangle((left, caption_top - _BAR_HEIGHT, right, caption_top), color)
                draw.text((left, caption_top + 3), tile.caption, _TEXT_COLOR, _load_font(13))

    def render(self) -> Image.Image:
        """Return the figure as an RGB image."""
        height = sum(row.height for row in self._rows)
        figure = Image.new("RGB", (_CONTENT_WIDTH + 2 * _MARGIN, height + 2 * _MARGIN), "white")
        top = _MARGIN
        for row in self._rows:
            figure.paste(row, (_MARGIN, top))
            top += row.height
        return figure

    def _add_text(
        self, text: str, font: ImageFont.FreeTypeFont, color: str, top_padding: int
    ) -> None:
        text = text.encode(errors="replace").decode()  # A file name can contain surrogates.
        text_width = font.getlength(" ".join(text.split()))
        lines = textwrap.wrap(text, int(0.95 * len(text) * _CONTENT_WIDTH / text_width))
        _, draw = self._add_row(top_padding + (int(font.size) + 5) * len(lines))
        draw.text((0, top_padding), "\n".join(lines), color, font)

    def _add_row(self, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
        self._rows.append(row := Image.new("RGB", (_CONTENT_WIDTH, height), "white"))
        return row, ImageDraw.Draw(row)


def render_pixels(pixels: Pixels, tile_size: int) -> Image.Image:
    """Convert uint8 [size, size, channels] to a square RGB image of `tile_size` pixels."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
    return image.resize((tile_size, tile_size), Image.Resampling.BICUBIC)


def render_heatmap(
    pixels: Pixels, heatmap: Heatmap, tile_size: int, max_value: float | None = None
) -> Image.Image:
    """Blend `heatmap` [h, w] with a grayscale copy of `pixels`.

    The color map runs from blue at 0 to red at `max_value`, which defaults to the maximum.
    """
    scaled = (heatmap / ((heatmap.max() if max_value is None else max_value) or 1)).astype("f4")
    upsampled = Image.fromarray(scaled).resize((tile_size, tile_size), Image.Resampling.BILINEAR)
    colors = colormaps["turbo"](0.04 + 0.88 * np.asarray(upsampled).clip(0, 1), bytes=True)
    background = render_pixels(pixels, tile_size).convert("L").convert("RGB")
    return Image.blend(background, Image.fromarray(colors[..., :3]), 0.55)


def render_signed_values(values: Heatmap, tile_size: int) -> Image.Image:
    """Render `values` [size, size, channels] with 0 as mid-gray, clipping the top 0.5%."""
    limit = np.quantile(np.abs(values), 0.995) or np.abs(values).max() or 1
    return render_pixels((127.5 * (1 + (values / limit).clip(-1, 1))).astype(np.uint8), tile_size)


def concatenate_images(images: Sequence[Image.Image]) -> Image.Image:
    """Concatenate images of equal size horizontally, two pixels apart."""
    width, height = images[0].size
    row = Image.new("RGB", ((width + 2) * len(images) - 2, height), "white")
    for index, image in enumerate(images):
        row.paste(image, (index * (width + 2), 0))
    return row
