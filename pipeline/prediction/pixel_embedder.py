"""`PixelEmbedder`: runs a saved model's backbone on preprocessed images, in batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from data_prep.images.preprocessing import Pixels
from fsl_models.interface import Embedding, Features, FewShotModel
from pipeline.data.feature_cache import find_cached_features
from pipeline.data.images import get_inference_batch_size, normalize_pixels
from pipeline.models import rejection
from pipeline.schemas.model_metadata import ModelMetadata

# A transformer resamples its position embeddings once for each batch.
_MIN_TIMM_BATCH_SIZE = 8


class PixelEmbedder:
    """Embeds uint8 images [n, size, size, channels] on the device of `model`."""

    def __init__(self, model: FewShotModel, metadata: ModelMetadata) -> None:
        self.model = model
        self.metadata = metadata
        self.device = next(model.parameters()).device
        size = metadata.preprocessing["sizes"][-1]
        self.image_shape: tuple[int, int, int] = size, size, metadata.channels

    def to_model_input(self, pixels: Pixels) -> Tensor:
        """Convert uint8 [n, size, size, channels] to normalized [n, channels, size, size]."""
        return normalize_pixels(torch.tensor(pixels, device=self.device))

    def embed_support(self, pixels: Pixels) -> Iterator[tuple[Embedding, Tensor]]:
        """Reuse the features that the search on this machine has computed, if there are any."""
        if cache := find_cached_features(self.model, pixels):
            for rows in np.array_split(np.arange(len(pixels)), 1 + len(pixels) // 64):
                feature_maps = cache.load_feature_maps(rows, self.device)
                yield rejection.embed_with_descriptors(self.model, feature_maps)
        else:
            yield from self.embed_batches(pixels)

    def embed_batches(self, pixels: Pixels) -> Iterator[tuple[Embedding, Tensor]]:
        """Yield the embedding and the descriptors [batch, d] of each batch of `pixels`."""
        minimum = _MIN_TIMM_BATCH_SIZE if self.metadata.config.model.uses_timm_backbone else 1
        batch_size = get_inference_batch_size(pixels.shape[1], self.device, minimum)
        for start in range(0, len(pixels), batch_size):
            images = self.to_model_input(pixels[start : start + batch_size])
            yield rejection.embed_with_descriptors(self.model, images)


def concatenate_batches(batches: list[Features]) -> Features:
    """Concatenate the batches of each layer."""
    return [torch.cat(layer) for layer in zip(*batches, strict=True)]
