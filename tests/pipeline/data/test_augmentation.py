import numpy as np
import pytest
import torch

from pipeline.data.augmentation import apply_augmentation, sample_augmentation
from tests.support import CPU


@pytest.mark.parametrize(
    ("kind", "expects_flips"), [("none", False), ("drawing", False), ("photo", True)]
)
def test_crops_are_deterministic_and_only_photos_are_flipped(kind, expects_flips):
    horizontal_gradients = torch.linspace(-0.5, 0.5, 20).expand(64, 3, 20, 20)

    def augment_gradients():
        augmentation = sample_augmentation(kind, (64, 3, 20), 16, np.random.default_rng(0), CPU)
        return apply_augmentation(horizontal_gradients, augmentation)

    crops = augment_gradients()
    assert crops.shape == (64, 3, 16, 16)
    assert torch.equal(crops, augment_gradients())
    is_flipped = crops[:, 0, 8, 3] > crops[:, 0, 8, 12]
    assert bool(is_flipped.any()) == expects_flips
