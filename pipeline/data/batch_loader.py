"""Conversion of a split's row indices to model inputs."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from fsl_models.interface import FewShotModel, ModelInputs
from fsl_models.kernels import uses_fused_kernels
from pipeline.data.augmentation import Augmentation, apply_augmentation, sample_augmentation
from pipeline.data.episodes import Indices
from pipeline.data.feature_cache import FeatureCache, open_feature_cache, uses_feature_cache
from pipeline.data.images import get_device_copy, load_images, normalize_pixels, to_device

if TYPE_CHECKING:
    from data_prep import Split


class RawBatch(NamedTuple):
    """The host's contribution to a training batch, already on the device."""

    source: Tensor | list[Tensor]
    """Row indices [n] into the GPU's copy of the split, uint8 [n, s, s, c], or feature maps."""
    augmentation: Augmentation | None


class BatchLoader:
    """Loads images or, for a frozen timm backbone, their cached feature maps.

    A training batch takes two calls, so that the second can be part of a CUDA graph.
    """

    def __init__(self, model: FewShotModel, split: Split) -> None:
        self._model, self._split = model, split
        self.device = next(model.parameters()).device
        self.uses_feature_cache = uses_feature_cache(model)

    @cached_property
    def _feature_cache(self) -> FeatureCache:
        return open_feature_cache(self._model, self._split)

    @cached_property
    def _device_copy(self) -> Tensor | None:
        return get_device_copy(self._split, self.device)

    def load_batch(self, rows: Indices) -> ModelInputs:
        """Return the inputs for `rows`, without augmentation."""
        if self.uses_feature_cache:
            return self._feature_cache.load_feature_maps(rows, self.device)
        return load_images(self._split, rows, self.device)

    def load_raw_batch(
        self, rows: Indices, kind: str, crop_size: int, rng: np.random.Generator
    ) -> RawBatch:
        """Sample the augmentation for `rows`. See `sample_augmentation` for the arguments."""
        split, augmentation = self._split, None
        if kind != "none" or crop_size != split.size:
            image_shape = (len(rows), split.channels, split.size)
            augmentation = sample_augmentation(kind, image_shape, crop_size, rng, self.device)
        elif self.uses_feature_cache:
            return RawBatch(self.load_batch(rows), None)
        source = split.take(rows) if self._device_copy is None else rows
        return RawBatch(to_device(source, self.device), augmentation)

    def create_inputs(self, batch: RawBatch) -> ModelInputs:
        """Gather, normalize and augment `batch`, using only the device."""
        source, augmentation = batch
        if not isinstance(source, Tensor):
            return source
        is_resampled = augmentation is not None and augmentation.transforms is not None
        if is_resampled and self._device_copy is not None and uses_fused_kernels(source):
            from pipeline.data.augmentation_kernel import augment_rows

            return augment_rows(self._device_copy, source, *augmentation)  # type: ignore[misc]
        pixels = source if self._device_copy is None else self._device_copy.index_select(0, source)
        images = normalize_pixels(pixels)
        return images if augmentation is None else apply_augmentation(images, augmentation)
