"""Saving a model to a directory, and loading it."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from fsl_models.interface import FewShotModel
from pipeline.core.errors import UserError
from pipeline.models.adapted_support import AdaptedSupport, write_adapted_support
from pipeline.models.factory import StateDict, create_model, write_state_dict
from pipeline.schemas.model_metadata import (
    ModelMetadata,
    read_model_metadata,
    write_model_metadata,
)
from pipeline.schemas.support_set import SupportSet, write_support

_WEIGHTS_FILE = "model.safetensors"


def save_model(
    directory: Path,
    state_dict: StateDict,
    metadata: ModelMetadata,
    support: SupportSet | None = None,
    adapted_support: AdaptedSupport | None = None,
) -> None:
    """Write a model. `directory` is replaced as a whole, so it never mixes two models' files.

    Args:
        directory: The model directory.
        state_dict: The network's weights.
        metadata: The content of model.json.
        support: A support set to store, with its images.
        adapted_support: An adapted state to store. Beside `support`, it saves
            `write_model_without_images` from computing it.
    """
    partial_directory = directory.with_name(f".{directory.name}.partial")
    replaced_directory = directory.with_name(f".{directory.name}.replaced")
    shutil.rmtree(partial_directory, ignore_errors=True)
    write_state_dict(partial_directory / _WEIGHTS_FILE, state_dict)
    if support is not None:
        write_support(partial_directory, support)
    if adapted_support is not None:
        write_adapted_support(partial_directory, adapted_support)
    write_model_metadata(partial_directory, metadata)
    if directory.exists():
        shutil.rmtree(replaced_directory, ignore_errors=True)
        directory.rename(replaced_directory)
    partial_directory.rename(directory)
    shutil.rmtree(replaced_directory, ignore_errors=True)


def load_network(
    directory: Path, device: torch.device, precision: str | None = None
) -> FewShotModel:
    """Load a saved model's network in eval mode. `precision` overrides its `train.precision`."""
    metadata = read_model_metadata(directory)
    config = metadata.config.with_values({"train.precision": precision} if precision else {})
    try:
        state_dict = safetensors.torch.load_file(directory / _WEIGHTS_FILE)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"{directory / _WEIGHTS_FILE} cannot be read ({error}). Copy the model directory again."
        ) from error
    return create_model(config, metadata.channels, device, state_dict).eval()
