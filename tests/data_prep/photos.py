"""Generated photos with enough detail for near-duplicate detection."""

import numpy as np
from PIL import Image

from tests.data_prep.helpers import make_pixels, write_file


def make_photo(name, size=64):
    """Return an image with detail at several scales, which depends only on `name`."""
    layers = [
        np.asarray(Image.fromarray(make_pixels(name, scale, scale)).resize((size, size)), float)
        for scale in (4, 10, 24)
    ]
    return Image.fromarray(np.mean(layers, 0).astype(np.uint8))


def write_photos(root, labels="ab", count=8):
    for label in labels:
        for index in range(count):
            write_file(root / label / f"{index}.png", np.array(make_photo(f"{label}{index}")))
