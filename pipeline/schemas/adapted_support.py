"""adapted_state.safetensors: a stored support set without its images.

The file has the tensors `state.N`, `class_offsets`, optionally `rejection.*` and `temperature`, and
`image_digests`, and a JSON header. This module reads the last two, and does not import torch.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pipeline.core.errors import UserError
from pipeline.schemas.support_set import SupportSet, load_stored_support

# Increase this if any shipped method changes the meaning or the shapes of its adapted state.
FORMAT_VERSION = 1
ADAPTED_STATE_FILE_NAME = "adapted_state.safetensors"


class AdaptedStateHeader(TypedDict):
    """The JSON under the file's only metadata key, `header`."""

    format_version: int
    classes: list[str]
    shot_counts: list[int]
    backend: str
    """The device type and precision that computed the state, such as `cuda-bf16`."""


class SupportSummary(NamedTuple):
    """The attributes of a `SupportSet` that do not contain images."""

    classes: Sequence[str]
    shot_counts: NDArray[np.int64]
    """[classes]: the number of images in each class."""
    image_digests: NDArray[np.uint8]
    """[n, 32]: the SHA-256 of each image's preprocessed pixels."""

    @property
    def median_shot(self) -> float:
        """The median of `shot_counts`."""
        return float(np.median(self.shot_counts))


def read_adapted_state_header(model_directory: Path) -> tuple[SupportSummary, str] | None:
    """Return the support summary and the state's backend, or None if the file is absent.

    Raises:
        UserError: If the file is corrupt, or has another format version.
    """
    path = model_directory / ADAPTED_STATE_FILE_NAME
    if not path.exists():
        return None
    try:
        with safe_open(path, "numpy") as file:
            header: AdaptedStateHeader = json.loads(file.metadata()["header"])
            if header["format_version"] != FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {header['format_version']}, and this release reads "
                    f"version {FORMAT_VERSION}. Use the release that wrote it."
                )
            shot_counts = np.array(header["shot_counts"], np.int64)
            digests = file.get_tensor("image_digests")
            return SupportSummary(header["classes"], shot_counts, digests), header["backend"]
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} cannot be read ({error}). Copy the model directory again."
        ) from error


def load_support_or_summary(model_directory: Path) -> SupportSet | SupportSummary | None:
    """Return the stored support set, its summary if the images were removed, or None."""
    if (support := load_stored_support(model_directory)) is not None:
        return support
    header = read_adapted_state_header(model_directory)
    return header[0] if header else None
