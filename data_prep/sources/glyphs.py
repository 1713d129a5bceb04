"""Generate the demo dataset `glyphs`: distorted letters of many scripts, from Matplotlib's fonts.

The arithmetic and the order of the random draws determine the pixels, and so the dataset
fingerprint that existing runs store.
"""

import unicodedata
from typing import Any

import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from data_prep.collection import ImageCollection, ImageRecord, Spool
from data_prep.fonts import get_font_path

IMAGE_SIZE = 28
IMAGES_PER_CLASS = 40
# A script is the first word of a letter's Unicode name. Of two homoglyphs, the one whose script
# comes first here is kept.
SCRIPTS_BY_SPLIT = {
    "test": ("GEORGIAN", "HEBREW"),
    "val": ("ARMENIAN", "LAO", "ARABIC", "NKO"),
    "train": ("LATIN", "GREEK", "CYRILLIC", "COPTIC", "TIFINAGH", "CANADIAN"),
}
FONT_NAMES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral"),
)
# Two letters are homoglyphs if their blurred shapes correlate above this in any one font.
HOMOGLYPH_CORRELATION = 0.82
# The sizes, in pixels, of an undistorted rendering and of the letter within it.
_CANVAS_SIZE, _LETTER_SIZE = 40, 20

FloatArray = NDArray[np.floating[Any]]
Renderings = dict[str, dict[str, Image.Image]]
"""Letter -> font name -> undistorted image, white on black."""


def generate_glyphs(spool: Spool) -> ImageCollection:
    """Generate `IMAGES_PER_CLASS` images of each letter into `spool`, split by script."""
    items = []
    for letter, images_by_font in _remove_homoglyphs(render_letters()).items():
        script, label = _get_script(letter), get_letter_label(letter)
        split = next(split for split, scripts in SCRIPTS_BY_SPLIT.items() if script in scripts)
        masks = np.stack([np.asarray(image, np.float32) / 255 for image in images_by_font.values()])
        images = _generate_distorted_images(masks, np.random.default_rng(ord(letter)))
        for index, image in enumerate(images):
            items.append(ImageRecord(label, f"{label}/{index:02d}", spool.add(image), split))
    return ImageCollection(items, benchmark="glyphs")


def get_letter_label(letter: str) -> str:
    """Return the class name of `letter`, such as `greek/capital alpha`."""
    return unicodedata.name(letter).lower().replace(" letter", "").replace(" ", "/", 1)


def render_letters() -> Renderings:
    """Render each base letter of the first font in every font that has it, in script order."""
    scripts = [script for group in SCRIPTS_BY_SPLIT.values() for script in group]
    renderings: Renderings = {}
    for font_name in FONT_NAMES:
        font_path = get_font_path(font_name)
        font = ImageFont.truetype(font_path, 48, layout_engine=ImageFont.Layout.BASIC)
        for letter in map(chr, sorted(FT2Font(font_path).get_charmap())):
            is_in_first_font = letter in renderings or font_name == FONT_NAMES[0]
            if is_in_first_font and _is_base_letter(letter) and _get_script(letter) in scripts:
                renderings.setdefault(letter, {})[font_name] = _render_letter(letter, font)
    return dict(sorted(renderings.items(), key=lambda entry: scripts.index(_get_script(entry[0]))))


def _get_script(letter: str) -> str:
    return unicodedata.name(letter).split()[0]


def _is_base_letter(letter: str) -> bool:
    """Return whether this is a letter without diacritics, which are too small at `IMAGE_SIZE`."""
    if unicodedata.category(letter) not in ("Lu", "Ll", "Lo") or unicodedata.decomposition(letter):
        return False
    return " WITH " not in unicodedata.name(letter)


def _render_letter(letter: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Render `letter` centered on the canvas, with its longer side scaled to `_LETTER_SIZE`."""
    image = Image.new("L", (256, 256))
    ImageDraw.Draw(image).text((128, 128), letter, 255, font, "mm")
    left, top, right, bottom = image.getbbox() or (127, 127, 129, 129)
    center_x, center_y = (left + right) / 2, (top + bottom) / 2
    radius = max(right - left, bottom - top) * _CANVAS_SIZE / _LETTER_SIZE / 2
    crop_box = (center_x - radius, center_y - radius, center_x + radius, center_y + radius)
    return image.resize((_CANVAS_SIZE, _CANVAS_SIZE), Image.Resampling.BILINEAR, crop_box)


def _remove_homoglyphs(renderings: Renderings) -> Renderings:
    """Keep the first of each group of homoglyphs, such as Latin A, Greek Alpha and Cyrillic A."""
    letter_count = len(renderings)
    is_similar = np.zeros((letter_count, letter_count), bool)
    for font_name in FONT_NAMES:
        images = [images_by_font.get(font_name) for images_by_font in renderings.values()]
        descriptors = {
            degrees: np.stack([_compute_shape_descriptor(image, degrees) for image in images])
            for degrees in (0, -12, 12)
        }
        for rotated_descriptors in descriptors.values():
            is_similar |= descriptors[0] @ rotated_descriptors.T > HOMOGLYPH_CORRELATION
    is_similar |= is_similar.T
    keep_mask = np.zeros(letter_count, bool)
    for index in range(letter_count):
        keep_mask[index] = not (is_similar[index] & keep_mask).any()
    return {
        letter: renderings[letter]
        for letter, is_kept in zip(renderings, keep_mask, strict=True)
        if is_kept
    }


def _compute_shape_descriptor(image: Image.Image | None, rotation_degrees: int) -> FloatArray:
    """Return a zero-mean unit vector [256] of the blurred letter, or zeros if `image` is None.

    The letter is stretched to a square, because the distortions also change its aspect ratio.
    """
    if image is None:
        return np.zeros(16 * 16, np.float32)
    image = image.rotate(rotation_degrees, Image.Resampling.BILINEAR)
    thumbnail = image.resize((16, 16), Image.Resampling.BILINEAR, image.getbbox())
    descriptor = np.asarray(thumbnail.filter(ImageFilter.GaussianBlur(0.8)), np.float32).ravel()
    descriptor -= descriptor.mean()
    return descriptor / (float(np.linalg.norm(descriptor)) + 1e-6)


def _generate_distorted_images(masks: FloatArray, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Convert letter masks [fonts, canvas, canvas] in [0, 1] to images [n, size, size, 1].

    Each image uses a random font, and is dark on a light background.
    """

    def sample_uniform(low: float, high: float) -> FloatArray:
        return rng.uniform(low, high, (IMAGES_PER_CLASS, 1, 1)).astype(np.float32)

    # (x, y) is an output pixel, and (u, v) is the position in the mask that it samples.
    y, x = np.indices((IMAGE_SIZE, IMAGE_SIZE), np.float32) - (IMAGE_SIZE - 1) / 2
    # Translate, rotate, shear and scale, then apply a sinusoidal warp.
    u, v = x + sample_uniform(-3, 3), y + sample_uniform(-3, 3)
    angle = sample_uniform(-0.5, 0.5)
    u, v = u * np.cos(angle) - v * np.sin(angle), u * np.sin(angle) + v * np.cos(angle)
    u, v = (
        (u + v * sample_uniform(-0.3, 0.3)) * sample_uniform(0.95, 1.4),
        v * sample_uniform(0.95, 1.4),
    )
    u = u + 1.2 * np.sin(y * sample_uniform(0.15, 0.4) + sample_uniform(0, 7))
    v = v + 1.2 * np.sin(x * sample_uniform(0.15, 0.4) + sample_uniform(0, 7))
    font_indices = rng.integers(len(masks), size=(IMAGES_PER_CLASS, 1, 1))
    foreground = _sample_bilinear(masks, font_indices, u, v)
    for _ in range(2):  # Add curved distractor lines.
        angle = sample_uniform(0, np.pi)
        line_distance = x * np.cos(angle) + y * np.sin(angle) + sample_uniform(-11, 11)
        curve_offset = 2 * np.sin(
            (y * np.cos(angle) - x * np.sin(angle)) * 0.2 + sample_uniform(0, 7)
        )
        line = (1 - np.abs(line_distance + curve_offset)) * sample_uniform(0.2, 0.9)
        foreground = np.maximum(foreground, line)
    background = (
        sample_uniform(0.7, 0.95)
        + x * sample_uniform(-0.006, 0.006)
        + y * sample_uniform(-0.006, 0.006)
    )
    noise = rng.standard_normal(foreground.shape, np.float32) * sample_uniform(0.02, 0.08)
    images = background * (1 - foreground * sample_uniform(0.55, 1)) + noise
    return np.asarray((images.clip(0, 1) * 255).round(), np.uint8)[..., None]


def _sample_bilinear(
    masks: FloatArray, font_indices: NDArray[np.int64], x: FloatArray, y: FloatArray
) -> FloatArray:
    """Interpolate `masks[font_indices]` at positions [n, size, size] relative to the center."""
    x, y = ((axis + (_CANVAS_SIZE - 1) / 2).clip(0, _CANVAS_SIZE - 2) for axis in (x, y))
    left, top = np.floor(x), np.floor(y)
    row_indices = font_indices * _CANVAS_SIZE + top.astype(np.int64)
    top_left_indices = row_indices * _CANVAS_SIZE + left.astype(np.int64)
    upper_row, lower_row = (
        masks.take(indices) * (1 - (x - left)) + masks.take(indices + 1) * (x - left)
        for indices in (top_left_indices, top_left_indices + _CANVAS_SIZE)
    )
    values: FloatArray = upper_row * (1 - (y - top)) + lower_row * (y - top)
    return values
