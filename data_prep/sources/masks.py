"""Recognize segmentation masks by their pixels, and by the file names of their images."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_prep.sources.sampling import sample_evenly

_MASK_SUFFIX = re.compile(
    r"[-_ .](mask|gt|seg|segmentation|label|annotation|trimap)s?([-_ ]?\d+)?$", re.IGNORECASE
)
_SAMPLE_COUNT = 7
_SAMPLE_SIZE = 64
_MAX_REGION_VALUES = 8
_MIN_REGION_FRACTION = 0.9


def get_stem(image: str) -> str:
    """Return the file name of the relative path `image`, without its extension."""
    name = image.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def strip_mask_suffix(stem: str) -> str:
    """Return the stem of the image that a mask belongs to: `007` for `007_mask`."""
    return _MASK_SUFFIX.sub("", stem)


def have_mask_pixels(root: Path, images: Sequence[str], other_images: Sequence[str]) -> bool:
    """Return whether `images` consist of a few uniform regions, and `other_images` do not.

    The comparison keeps a dataset of line drawings from being taken for masks.
    """
    return _are_mostly_uniform(root, images) and not _are_mostly_uniform(root, other_images)


def find_mask_files(root: Path, images: list[str]) -> set[str]:
    """Return the masks that are in the same directory as their image, such as `007_mask.png`."""
    stems = {image: image.rpartition(".")[0] for image in images}
    candidates = [image for image, stem in stems.items() if _MASK_SUFFIX.search(stem[-20:])]
    if not candidates:
        return set()
    image_by_stem = {stem: image for image, stem in stems.items()}
    image_by_mask = {
        mask: image
        for mask in candidates
        if (image := image_by_stem.get(strip_mask_suffix(stems[mask])))
    }
    are_masks = have_mask_pixels(root, list(image_by_mask), list(image_by_mask.values()))
    return set(image_by_mask) if are_masks else set()


def _are_mostly_uniform(root: Path, images: Sequence[str]) -> bool:
    sample = sample_evenly(images, _SAMPLE_COUNT)
    return 2 * sum(_has_uniform_regions(root / image) for image in sample) > len(sample)


def _has_uniform_regions(path: Path) -> bool:
    from PIL import Image

    from data_prep.images.preprocessing import read_shorter_side

    if read_shorter_side(str(path)) is None:  # Also checks the format and the pixel limit.
        return False
    try:
        with Image.open(path) as image:
            is_lossy = image.format == "JPEG"
            image.draft(None, (_SAMPLE_SIZE, _SAMPLE_SIZE))
            sample = image.resize((_SAMPLE_SIZE, _SAMPLE_SIZE), Image.Resampling.NEAREST)
    except Exception:  # Decoding reports the corrupt file later.
        return False
    pixels = np.asarray(sample).reshape(_SAMPLE_SIZE**2, -1)
    if is_lossy:  # Compression adds noise, so only black and white regions can be recognized.
        return bool(((pixels < 16) | (pixels > 239)).all(1).mean() >= _MIN_REGION_FRACTION)
    counts = np.sort(np.unique(pixels, axis=0, return_counts=True)[1])
    return bool(counts[-_MAX_REGION_VALUES:].sum() >= _MIN_REGION_FRACTION * len(pixels))
