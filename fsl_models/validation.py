"""Checks that a model can be built, made without torch and before any training."""

from collections.abc import Mapping

from fsl_models.errors import ModelError
from fsl_models.options import ModelOptions
from fsl_models.plugins import split_backbone_name
from fsl_models.registry import (
    check_layer_count,
    get_backbone_entry,
    get_head_entry,
)

_MIN_INPUT_SIZE = 32


def validate_model_options(options: ModelOptions, image_sizes: Mapping[str, int | None]) -> None:
    """Raise ModelError if no model can be built from `options`.

    Args:
        options: The model's options.
        image_sizes: Each input size in pixels, by the name of its key. None is not checked.
    """
    _validate_backbone(options, image_sizes)
    _validate_concatenation(options)
    _validate_tuned_weights(options)
    _validate_head(options)
    _validate_projection(options)


def _validate_backbone(options: ModelOptions, image_sizes: Mapping[str, int | None]) -> None:
    entry = get_backbone_entry(options.backbone)
    check_layer_count(options, entry.block_count)
    if 0 < options.input_size < _MIN_INPUT_SIZE:
        raise ModelError(
            f"model.input_size is {options.input_size}. Use at least {_MIN_INPUT_SIZE}, or 0 for "
            "the backbone's own size."
        )
    for name, size in image_sizes.items():
        if size is not None and size < entry.min_image_size:
            raise ModelError(
                f"{name} is {size}, but {options.backbone} needs at least "
                f"{entry.min_image_size} px. Increase {name}, or choose another backbone."
            )


def _validate_concatenation(options: ModelOptions) -> None:
    names = split_backbone_name(options.backbone)
    if len(set(names)) < len(names):
        raise ModelError(f"model.backbone={options.backbone} has a network twice. Remove one.")


def _validate_tuned_weights(options: ModelOptions) -> None:
    if options.tuned_weights == "all":
        return
    if not options.uses_timm_backbone or get_head_entry(options.head).adapts_backbone:
        raise ModelError(
            f"model.tuned_weights={options.tuned_weights} needs a pretrained backbone and a head "
            f"that does not adapt it, not {options.head} on {options.backbone}. Remove that key."
        )


def _validate_head(options: ModelOptions) -> None:
    entry = get_head_entry(options.head)
    if entry.modulates_backbone and options.uses_timm_backbone:
        raise ModelError(
            f"{options.head} rescales a backbone's convolutions, and does not support the timm "
            f"backbone {options.backbone}. Choose a built-in backbone, or another head."
        )
    if not entry.adapts_backbone:
        return
    required_values = {"frozen": False, "mirror": False, "layers": 1, "projection": 0}
    for name, required in required_values.items():
        if getattr(options, name) not in (required, None):
            raise ModelError(
                f"{options.head} fine-tunes the backbone under one linear classifier. "
                f"Set model.{name}={str(required).lower()}, or choose another head."
            )


def _validate_projection(options: ModelOptions) -> None:
    if options.projection and not options.grid:
        raise ModelError("model.projection needs a model.grid of at least 1, such as 4.")
    if 0 < options.projection < (min_size := 2**options.layers):
        raise ModelError(f"model.projection halves at each layer: use 0, or at least {min_size}.")
    if options.fuses_embeddings and not options.projection:
        raise ModelError(
            "model.fusion=embeddings adds the layers' vectors, which must have the same size. "
            "Set model.projection to that size, such as 512."
        )
