"""`AdaptedSupport`: a model's adapted state, as a replacement for its support images."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from fsl_models.interface import AdaptedState, FewShotModel
from pipeline.core.atomic_io import write_atomically
from pipeline.core.errors import UserError
from pipeline.data.images import normalize_pixels
from pipeline.models.rejection import RejectionRule, decode_rule, encode_rule
from pipeline.schemas.adapted_support import (
    ADAPTED_STATE_FILE_NAME,
    FORMAT_VERSION,
    AdaptedStateHeader,
    SupportSummary,
    read_adapted_state_header,
)
from pipeline.schemas.support_set import SupportSet

# Above the rounding error of bf16 in [-1, 1].
_PIXEL_TOLERANCE = 0.005


class AdaptedSupport(NamedTuple):
    """Everything that prediction needs from a support set."""

    summary: SupportSummary
    state: AdaptedState
    """Contiguous tensors on the CPU."""
    backend: str
    """The value of `get_backend` for the model that computed `state`."""
    class_offsets: Tensor
    """[classes]: subtracted from the scores, to correct for unequal shot counts."""
    rejection_rule: RejectionRule | None = None
    temperature: float | None = None
    """Set for a refined state, to which the model's own calibration does not apply."""

    @classmethod
    def from_state(
        cls,
        model: FewShotModel,
        support: SupportSet,
        state: AdaptedState,
        class_offsets: Tensor | None = None,
        rejection_rule: RejectionRule | None = None,
    ) -> Self:
        """Copy `state`, the result of adapting `model` to `support`. Offsets default to zero.

        Raises:
            UserError: If `state` contains the images, as that of a plug-in method can.
        """
        state = [
            tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for tensor in state
        ]
        if any(_contains_support_image(tensor, support) for tensor in state):
            raise UserError(
                f"the adapted state of {type(model).__name__} contains the support images, so it "
                "cannot be stored without them. Make `adapt` return features instead of pixels."
            )
        summary = SupportSummary(support.classes, support.shot_counts, support.image_digests)
        if class_offsets is None:
            class_offsets = torch.zeros(len(support.classes))
        return cls(summary, state, get_backend(model), class_offsets, rejection_rule)


def get_backend(model: FewShotModel) -> str:
    """Return the device type and precision, which determine the dtypes of an adapted state."""
    return f"{next(model.parameters()).device.type}-{'bf16' if model.backbone.bf16 else 'fp32'}"


def _contains_support_image(tensor: Tensor, support: SupportSet) -> bool:
    """Return whether `tensor` is a batch of model inputs, in any layout, with a support image."""
    if tensor.numel() % support.pixels[0].size:
        return False
    # A constant image could match padding, so take one with contrast.
    pixels = max(support.pixels, key=lambda image: int(image.max()) - int(image.min()))
    image = normalize_pixels(torch.tensor(pixels[None]))[0]
    rows = tensor.reshape(-1, image.numel())
    return any(
        bool((row - layout).abs().max() < _PIXEL_TOLERANCE)
        for layout in (image.flatten(), image.permute(1, 2, 0).flatten())
        for row in rows[(rows[:, 0] - layout[0]).abs() < _PIXEL_TOLERANCE]
    )


def write_adapted_support(model_directory: Path, support: AdaptedSupport) -> None:
    """Write adapted_state.safetensors atomically. Equal input gives identical bytes."""
    header: AdaptedStateHeader = {
        "format_version": FORMAT_VERSION,
        "classes": list(support.summary.classes),
        "shot_counts": support.summary.shot_counts.tolist(),
        "backend": support.backend,
    }
    tensors = {f"state.{index}": tensor for index, tensor in enumerate(support.state)}
    tensors["image_digests"] = torch.tensor(support.summary.image_digests)
    tensors["class_offsets"] = support.class_offsets
    tensors |= encode_rule(support.rejection_rule)
    if support.temperature is not None:
        tensors["temperature"] = torch.tensor(support.temperature, dtype=torch.float64)
    # One metadata key, because safetensors writes several in a random order.
    content = safetensors.torch.save(tensors, {"header": json.dumps(header)})
    write_atomically(model_directory / ADAPTED_STATE_FILE_NAME, content)


def load_adapted_support(model_directory: Path) -> AdaptedSupport | None:
    """Read adapted_state.safetensors. Return None if it is absent; raise UserError if corrupt."""
    if (header := read_adapted_state_header(model_directory)) is None:
        return None
    summary, backend = header
    tensors = safetensors.torch.load_file(model_directory / ADAPTED_STATE_FILE_NAME)
    tensor_count = sum(name.startswith("state.") for name in tensors)
    state = [tensors[f"state.{index}"] for index in range(tensor_count)]
    temperature = tensors["temperature"].item() if "temperature" in tensors else None
    offsets, rule = tensors["class_offsets"], decode_rule(tensors)
    return AdaptedSupport(summary, state, backend, offsets, rule, temperature)
