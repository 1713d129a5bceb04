"""The timm backbone of models and runs that were stored without `model.pooling`.

It feeds images at their own size and omits timm's pooling. It must not change, because those
models keep their predictions.
"""

import copy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fsl_models.backbones.base import Backbone
from fsl_models.backbones.timm_model import BLOCK_COUNT, CacheableBackbone, downsample_feature_maps
from fsl_models.backbones.timm_network import import_timm
from fsl_models.errors import ModelError
from fsl_models.plugins import TIMM_PREFIX


class LegacyTimmBackbone(CacheableBackbone):
    """Exposes the last four stages of a convolutional network, or blocks of a vision transformer.

    A transformer's class token is concatenated to every patch token. The spatial mean of the
    feature map then contains both the mean patch token and the class token, the two features
    that linear probes commonly use.

    Args:
        name: The timm model name, for error messages.
        network: The timm model: a vision transformer, or one created with `features_only`.
    """

    def __init__(self, name: str, network: Any) -> None:
        self._name = name
        self._has_class_token = _is_vision_transformer(network)
        if self._has_class_token:
            widths = [2 * network.embed_dim] * BLOCK_COUNT
        else:
            widths = network.feature_info.channels()
        super().__init__([network], widths)
        config = network.pretrained_cfg
        has_fixed_size = config.get("fixed_input_size") and not self._has_class_token
        self._fixed_size = config["input_size"][-1] if has_fixed_size else None
        self.register_normalization(config["mean"], config["std"])

    def forward(self, images: Tensor, layer_count: int = 1) -> list[Tensor]:
        """Map images [n, 1 or 3, h, w] to the output layers' feature maps, each at most 8x8.

        Raises:
            ModelError: The model requires a different image size.
        """
        if self._fixed_size not in (None, images.shape[-1]):
            raise ModelError(
                f"timm/{self._name} requires {self._fixed_size} px images, got "
                f"{images.shape[-1]} px. Set data.size and train.size to {self._fixed_size}, or "
                "choose another model.backbone."
            )
        images = ((images - self.mean) / self.deviation).contiguous(
            memory_format=torch.channels_last
        )
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            layer_outputs = self._run_network(images, layer_count)
        dtype = torch.bfloat16 if self.bf16 else images.dtype
        return [output.to(dtype, memory_format=torch.channels_last) for output in layer_outputs]

    def _run_network(self, images: Tensor, layer_count: int) -> list[Tensor]:
        network: Any = self.blocks[0]
        if not self._has_class_token:
            is_nhwc = getattr(network, "output_fmt", None) == "NHWC"
            return [
                downsample_feature_maps(output.permute(0, 3, 1, 2) if is_nhwc else output)
                for output in network(images)[-layer_count:]
            ]
        intermediates = network.forward_intermediates(
            images, layer_count, return_prefix_tokens=True, norm=True, intermediates_only=True
        )
        tokens = [
            (downsample_feature_maps(patch_tokens), prefix_tokens[:, 0, :, None, None])
            for patch_tokens, prefix_tokens in intermediates
        ]
        return [
            torch.cat([patch_tokens, class_token.expand_as(patch_tokens)], 1)
            for patch_tokens, class_token in tokens
        ]


def _is_vision_transformer(model: nn.Module) -> bool:
    """Return whether `model` has a class token and timm's `dynamic_img_size` option."""
    return hasattr(model, "dynamic_img_size") and getattr(model, "cls_token", None) is not None


@lru_cache(maxsize=2)
def _create_network(name: str, pretrained: bool) -> Any:
    timm = import_timm(f"timm/{name}")
    if not timm.is_model(name):
        raise ModelError(f"timm has no model {name!r}. Choose one from `timm.list_pretrained()`.")
    try:
        with torch.device("meta"):
            meta_network: Any = timm.create_model(name)
        if _is_vision_transformer(meta_network):
            network = timm.create_model(
                name, pretrained, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True
            )
        else:
            indices = tuple(range(len(meta_network.feature_info)))[-BLOCK_COUNT:]
            network = timm.create_model(name, pretrained, features_only=True, out_indices=indices)
    except Exception as error:
        raise ModelError(
            f"timm/{name} cannot be loaded ({error}). Check the name, and that this machine "
            "can connect to huggingface.co."
        ) from error
    return network


def build_legacy_timm_backbone(name: str, *, pretrained: bool) -> Backbone:
    """Build the backbone of the timm model `name`, which is `timm/NAME`.

    Raises:
        ModelError: timm is not installed, or the model is unknown or cannot be loaded.
    """
    name = name.removeprefix(TIMM_PREFIX)
    # Without the fork, later random numbers would depend on whether the network was cached.
    with torch.random.fork_rng(devices=[]):
        return LegacyTimmBackbone(name, copy.deepcopy(_create_network(name, pretrained)))
