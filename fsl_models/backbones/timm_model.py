"""A timm network as a backbone, with its own input size, normalization, final norm and pooling."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.backbones.base import Backbone, FeatureMapTap
from fsl_models.backbones.timm_class_token import compute_class_tokens, is_class_token_transformer
from fsl_models.backbones.timm_network import NetworkSpec
from fsl_models.errors import ModelError

BLOCK_COUNT = 4
# Larger feature maps are downsampled, which limits the cost of the head and of the feature cache.
_MAX_FEATURE_MAP_SIZE = 8
# Callers size their batches by the images, which may be far smaller than the network's input.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 450_000, 8_000_000


class CacheableBackbone(Backbone):
    """A timm backbone, whose outputs are worth storing. `blocks[0]` is the timm network."""

    mean: Tensor
    deviation: Tensor
    """The standard deviation for input normalization. The name is a state_dict key."""

    def register_normalization(self, mean: list[float], std: list[float]) -> None:
        """Store timm's statistics, converted from pixels in [0, 1] to pixels in [-1, 1]."""
        self.register_buffer("mean", 2 * torch.tensor(mean)[:, None, None] - 1)
        self.register_buffer("deviation", 2 * torch.tensor(std)[:, None, None])

    def get_cache_key(self) -> list[Any]:
        """Return all that determines `compute_features`, except for the network's weights."""
        return [type(self).__name__, self.bf16, self.mean.tolist(), self.deviation.tolist()]

    def compute_features(self, images: Tensor, layer_count: int) -> list[Tensor]:
        """Compute the feature maps to store, of which `forward` returns the first channels."""
        feature_maps: list[Tensor] = self(images, layer_count)
        return feature_maps

    def select_channels(self, features: list[Tensor]) -> list[Tensor]:
        """Convert the result of `compute_features` to that of `forward`."""
        widths = self.widths[-len(features) :]
        return [maps[:, :width] for maps, width in zip(features, widths, strict=True)]


class TimmBackbone(CacheableBackbone):
    """Exposes the last four stages of a convolutional network, or blocks of a transformer.

    Args:
        spec: The description of `network`. It is part of the state_dict, so that a saved model
            does not depend on the repository or directory that it came from.
        network: The timm model.
        pooling: `native` for timm's pooled features as a 1x1 map, `native_and_mean` to append
            the mean of the network's last feature map to them, or `none` for feature maps.
        input_size: The size that images are resized to, or 0 for the network's own.
    """

    def __init__(self, spec: NetworkSpec, network: Any, pooling: str, input_size: int = 0) -> None:
        self._spec, self._returns_maps = spec, pooling == "none"
        self._has_tokens = hasattr(network, "num_prefix_tokens") and hasattr(network, "blocks")
        self._is_nhwc = getattr(network, "output_fmt", None) == "NHWC"
        self._has_intermediate_class_tokens = (
            self._has_tokens
            and network.num_prefix_tokens > 0
            and hasattr(network, "forward_intermediates")
            and "return_prefix_tokens"
            in inspect.signature(network.forward_intermediates).parameters
        )
        self._is_class_token_only = pooling == "native" and is_class_token_transformer(network)
        super().__init__([network], self._compute_widths(network, pooling))
        self.input_size = _get_input_size(spec, network, input_size)
        self.tap = FeatureMapTap()
        self.register_normalization(spec.mean, spec.std)
        self.register_buffer("spec", spec.to_tensor())

    def _compute_widths(self, network: Any, pooling: str) -> list[int]:
        stages = network.feature_info if hasattr(network, "forward_intermediates") else []
        widths = [stage["num_chs"] for stage in list(stages)[-BLOCK_COUNT:-1]]
        if self._has_intermediate_class_tokens and pooling != "native":
            widths = [2 * width for width in widths]
        is_concatenated = pooling == "native_and_mean" or (pooling == "none" and self._has_tokens)
        return [*widths, network.head_hidden_size + is_concatenated * network.num_features]

    def get_cache_key(self) -> list[Any]:
        # Other than for a class token, both kinds of pooled vector come from one stored tensor.
        output = "class_token" if self._is_class_token_only else self._returns_maps
        return [*super().get_cache_key(), repr(self._spec), self.input_size, output]

    def forward(self, images: Tensor, layer_count: int = 1) -> list[Tensor]:
        """Map images [n, 1 or 3, h, w] of any size to feature maps of at most 8x8."""
        return self.select_channels(self.compute_features(images, layer_count))

    def compute_features(self, images: Tensor, layer_count: int) -> list[Tensor]:
        batch_pixels = _CPU_BATCH_PIXELS if images.is_cpu else _GPU_BATCH_PIXELS
        # Batch norm in training, and Grad-CAM, need the whole batch in one pass.
        is_one_pass = self.training or images.requires_grad
        batch_size = len(images) if is_one_pass else max(1, batch_pixels // self.input_size**2)
        batches = [self._run_network(batch, layer_count) for batch in images.split(batch_size)]
        dtype = torch.bfloat16 if self.bf16 else images.dtype
        return [
            torch.cat(layer).to(dtype, memory_format=torch.channels_last)
            for layer in zip(*batches, strict=True)
        ]

    def _run_network(self, images: Tensor, layer_count: int) -> list[Tensor]:
        network: Any = self.blocks[0]
        if images.shape[-2:] != (self.input_size, self.input_size):
            # With antialiasing, this is Pillow's bicubic filter, which timm's transforms use.
            images = F.interpolate(images, self.input_size, mode="bicubic", antialias=True)
            images = images.clamp(-1, 1)
        images = (images - self.mean) / self.deviation
        images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            is_inference = not (network.training or torch.is_grad_enabled())
            if self._is_class_token_only and is_inference and layer_count == 1:
                return [compute_class_tokens(network, images)[:, :, None, None]]
            if self._has_tokens and images.requires_grad and not self._returns_maps:
                # The last block's patch outputs do not reach a class token, but its inputs do.
                with network.blocks[-1].register_forward_pre_hook(self._tap_tokens):
                    features, earlier = self._extract_layers(images, layer_count)
            else:
                features, earlier = self._extract_layers(images, layer_count)
            layers = [*earlier, self._convert_last_layer(features)]
            return self.select_channels(layers) if self._is_class_token_only else layers

    def _extract_layers(self, images: Tensor, layer_count: int) -> tuple[Tensor, list[Tensor]]:
        """Return timm's unpooled final features, and the outputs of the earlier layers."""
        network: Any = self.blocks[0]
        if layer_count == 1:
            return network.forward_features(images), []
        if self._has_intermediate_class_tokens:
            features, layers = network.forward_intermediates(
                images, layer_count, norm=True, return_prefix_tokens=True
            )
            return features, [self._join(prefix[:, 0], maps) for maps, prefix in layers[:-1]]
        features, layers = network.forward_intermediates(images, layer_count, norm=True)
        return features, [self._reduce(maps) for maps in layers[:-1]]

    def _convert_last_layer(self, features: Tensor) -> Tensor:
        network: Any = self.blocks[0]
        if features.dim() == 3:
            patches = features[:, getattr(network, "num_prefix_tokens", 0) :]
            if not self._returns_maps:
                maps = patches.mean(1)[:, :, None, None]
            elif self._has_tokens and _is_square(patches.shape[1]):
                maps = _to_feature_maps(patches)
            else:
                raise ModelError(
                    f"timm/{self._spec.architecture} has no spatial feature map. Set "
                    "model.pooling=native, or choose another model.backbone."
                )
            return self._join(network.forward_head(features, pre_logits=True), maps)
        maps = features.permute(0, 3, 1, 2) if self._is_nhwc else features
        if not self._returns_maps:
            maps = self.tap(maps)
            return self._join(self._pool_feature_maps(maps), maps)
        # ConvNeXt and MobileNet have layers after their pooling. Each position passes them.
        maps = downsample_feature_maps(maps).permute(0, 2, 3, 1)
        descriptors = self._pool_feature_maps(maps.flatten(0, 2)[:, :, None, None])
        return torch.unflatten(descriptors, 0, maps.shape[:3]).permute(0, 3, 1, 2)

    def _pool_feature_maps(self, maps: Tensor) -> Tensor:
        network: Any = self.blocks[0]
        features = maps.permute(0, 2, 3, 1) if self._is_nhwc else maps
        vectors: Tensor = network.forward_head(features, pre_logits=True)
        return vectors

    def _reduce(self, maps: Tensor) -> Tensor:
        return downsample_feature_maps(maps) if self._returns_maps else maps.mean((2, 3), True)

    def _join(self, vectors: Tensor, maps: Tensor) -> Tensor:
        """Prepend `vectors` [n, d] to each position of the reduced `maps` [n, c, h, w]."""
        maps = self._reduce(maps)
        return torch.cat([vectors[:, :, None, None].expand(-1, -1, *maps.shape[2:]), maps], 1)

    def _tap_tokens(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        network: Any = self.blocks[0]
        tokens, prefix_count = inputs[0], network.num_prefix_tokens
        if tokens.dim() != 3 or not _is_square(tokens.shape[1] - prefix_count):
            return inputs
        patches = self.tap(_to_feature_maps(tokens[:, prefix_count:])).flatten(2).mT
        return torch.cat([tokens[:, :prefix_count], patches], 1), *inputs[1:]


def downsample_feature_maps(feature_maps: Tensor) -> Tensor:
    """Halve the height and width of [n, c, h, w] until they are at most 8."""
    while feature_maps.shape[-1] > _MAX_FEATURE_MAP_SIZE:
        feature_maps = F.avg_pool2d(feature_maps, 2, ceil_mode=True)
    return feature_maps


def _get_input_size(spec: NetworkSpec, network: Any, requested_size: int) -> int:
    if spec.has_fixed_size or not requested_size:
        return spec.input_size
    patch_sizes = (module.patch_size for module in network.modules() if _is_patch_layer(module))
    stride: int = next(patch_sizes, (1,))[0]
    return stride * max(1, round(requested_size / stride))


def _is_patch_layer(module: nn.Module) -> bool:
    return isinstance(getattr(module, "patch_size", None), tuple)


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count


def _to_feature_maps(patch_tokens: Tensor) -> Tensor:
    """Reshape [n, h * h, c] to [n, c, h, h]."""
    size = math.isqrt(patch_tokens.shape[1])
    return torch.unflatten(patch_tokens.mT, 2, (size, size))
