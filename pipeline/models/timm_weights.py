"""Pretrained timm backbones: downloaded once per machine, and loaded once per process."""

import copy
import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from data_prep.cache import get_cache_directory
from fsl_models.backbones.base import Backbone
from fsl_models.backbones.timm_concatenation import join_backbones
from fsl_models.backbones.timm_legacy import build_legacy_timm_backbone
from fsl_models.backbones.timm_model import TimmBackbone
from fsl_models.backbones.timm_network import (
    NetworkSpec,
    create_network,
    load_pretrained_network,
    read_network_spec,
)
from fsl_models.plugins import LOCAL_PREFIX, TIMM_PREFIX, split_backbone_name
from fsl_models.registry import resolve_pooling
from pipeline.core.atomic_io import write_atomically
from pipeline.schemas.config import Config

logger = logging.getLogger(__name__)

_SPEC_KEY = "__spec__"


def create_timm_backbone(
    config: Config, device: torch.device, bf16: bool, state_dict: dict[str, Tensor] | None
) -> Backbone:
    """Build the timm backbone of `config`. Frozen backbones in one process share their weights.

    Args:
        config: A configuration with a timm backbone.
        device: The device that the caller will move the backbone to.
        bf16: The precision that the caller will set.
        state_dict: The weights of a whole model, which the caller will load. With them, nothing
            is downloaded. Without them, the backbone gets its published weights.

    Raises:
        ModelError: The backbone is unknown, or cannot be downloaded.
    """
    options, is_shared = config.model, config.uses_frozen_timm_weights
    if options.uses_legacy_timm_backbone:
        if state_dict is not None:
            return build_legacy_timm_backbone(options.backbone, pretrained=False)
        backbone = _load_legacy_backbone(options.backbone, device, bf16)
        return backbone if is_shared else _copy_for_training(backbone)
    names, members = split_backbone_name(options.backbone), []
    for index, name in enumerate(names):
        if state_dict is not None:
            prefix = f"backbone.blocks.{index}" if len(names) > 1 else "backbone"
            spec = NetworkSpec.from_tensor(state_dict[f"{prefix}.spec"])
            network = create_network(spec, initializes_weights=False)
        else:
            spec, network = load_shared_network(name, device)
            network = network if is_shared else _copy_for_training(network)
        members.append(TimmBackbone(spec, network, resolve_pooling(options), options.input_size))
    return join_backbones(members)


def needs_download(name: str) -> bool:
    """Return whether the first use of the backbone `name` on this machine downloads it."""
    return LOCAL_PREFIX not in name and not _get_weights_path(name).exists()


@lru_cache(maxsize=6)
def load_shared_network(name: str, device: torch.device) -> tuple[NetworkSpec, Any]:
    """Return the spec and the frozen network of the backbone `name`, one per `device`."""
    if LOCAL_PREFIX in name:
        # Not copied to the cache, so that a change to the directory takes effect.
        spec = read_network_spec(name)
        network = load_pretrained_network(name, spec)
    else:
        tensors = _read_or_download(_get_weights_path(name), lambda: _download_weights(name))
        spec = NetworkSpec.from_tensor(tensors.pop(_SPEC_KEY))
        network = create_network(spec, initializes_weights=False)
        network.load_state_dict(tensors)
    return spec, network.requires_grad_(False).eval()


def _get_weights_path(name: str) -> Path:
    file_name = quote(name.removeprefix(TIMM_PREFIX), safe="")
    return get_cache_directory() / "backbones" / f"{file_name}.network.safetensors"


def _download_weights(name: str) -> dict[str, Tensor]:
    spec = read_network_spec(name)
    logger.debug(f"Downloading the weights of {name} to the cache")
    return {**load_pretrained_network(name, spec).state_dict(), _SPEC_KEY: spec.to_tensor()}


@lru_cache(maxsize=2)
def _load_legacy_backbone(name: str, device: torch.device, bf16: bool) -> Backbone:
    path = get_cache_directory() / "backbones" / f"{name.replace('/', '--')}.safetensors"
    backbone = build_legacy_timm_backbone(name, pretrained=False)
    backbone.load_state_dict(
        _read_or_download(
            path, lambda: build_legacy_timm_backbone(name, pretrained=True).state_dict()
        )
    )
    return backbone.requires_grad_(False).eval()


def _read_or_download(path: Path, download: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Download the weights once, so that later runs use the same ones and need no network."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            tensors = {
                name: tensor.clone(memory_format=torch.contiguous_format)
                for name, tensor in download().items()
            }
            write_atomically(path, safetensors.torch.save(tensors))
    return safetensors.torch.load_file(path)


def _copy_for_training[Module: torch.nn.Module](module: Module) -> Module:
    return copy.deepcopy(module).requires_grad_(True).train()
