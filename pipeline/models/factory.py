"""Model construction from a configuration."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fsl_models import BACKBONES, build_model
from fsl_models.interface import FewShotModel
from pipeline.core.atomic_io import write_atomically
from pipeline.core.devices import uses_bf16
from pipeline.models.timm_weights import create_timm_backbone
from pipeline.schemas.config import Config

StateDict = dict[str, Tensor]


def can_capture_backbone(config: Config) -> bool:
    """Return whether to run the backbone in a CUDA graph, which skips any Python-side logic."""
    return bool(config.train.capture) and config.model.backbone in BACKBONES


def create_model(
    config: Config, channels: int, device: torch.device, state_dict: StateDict | None = None
) -> FewShotModel:
    """Call `initialize_model` under `config.seed`, without changing the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return initialize_model(config, channels, device, state_dict)


def initialize_model(
    config: Config, channels: int, device: torch.device, state_dict: StateDict | None = None
) -> FewShotModel:
    """Build a channels-last model, drawing its initial weights from torch's global generator.

    Args:
        config: The configuration, which also selects the precision.
        channels: The number of image channels.
        device: The target device.
        state_dict: Weights to load. Without them, a timm backbone gets its published weights.
    """
    bf16, backbone = uses_bf16(config.train.precision, device), None
    if config.model.uses_timm_backbone:
        backbone = create_timm_backbone(config, device, bf16, state_dict)
    model = build_model(config.model, channels, backbone=backbone)
    if state_dict is not None:
        model.load_state_dict(state_dict)
    model.backbone.bf16 = bf16
    model.supports_cuda_graph &= bool(config.train.capture)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def copy_state_dict(module: torch.nn.Module) -> StateDict:
    """Return a contiguous copy on the CPU, which further training does not modify."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }


def write_state_dict(
    path: Path, state_dict: StateDict, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file atomically."""
    write_atomically(path, safetensors.torch.save(state_dict, metadata))
