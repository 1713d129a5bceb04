import numpy as np
import pytest
import torch

from pipeline.data.augmentation import apply_augmentation, sample_augmentation
from pipeline.data.augmentation_kernel import augment_rows
from pipeline.data.images import normalize_pixels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("crop_size", [7, 20])
@pytest.mark.parametrize(
    ("kind", "channels"), [("photo", 3), ("photo", 1), ("drawing", 1), ("drawing", 3)]
)
def test_kernel_equals_torch(kind, channels, crop_size):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(0, 256, (6, 20, 20, channels), np.uint8)).to(DEVICE)
    rows = torch.tensor([5, 0, 5], device=DEVICE)
    augmentation = sample_augmentation(kind, (len(rows), channels, 20), crop_size, rng, DEVICE)
    expected = apply_augmentation(normalize_pixels(pixels[rows]), augmentation)
    torch.testing.assert_close(
        augment_rows(pixels, rows, *augmentation), expected, atol=1e-4, rtol=0
    )
