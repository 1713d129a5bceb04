"""support.safetensors: a model's stored support set. Reading it does not import torch."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pipeline.core.atomic_io import write_atomically
from pipeline.core.errors import UserError

SUPPORT_FILE_NAME = "support.safetensors"


class SupportSet(NamedTuple):
    """Preprocessed images with their labels."""

    classes: Sequence[str]
    labels: NDArray[np.int64]
    """[n]: indices into `classes`."""
    pixels: NDArray[np.uint8]
    """[n, size, size, channels], after the model's preprocessing."""
    paths: Sequence[str] = ()
    """The source path of each image, if known. These are not saved."""
    rejection_threshold: float | None = None
    """The `RejectionRule` threshold that a closed-set run fitted on its out-of-fold images."""

    @property
    def shot_counts(self) -> NDArray[np.int64]:
        """[classes]: the number of images in each class."""
        return np.bincount(self.labels, minlength=len(self.classes))

    @property
    def median_shot(self) -> float:
        """The median of `shot_counts`."""
        return float(np.median(self.shot_counts))

    def find_groups(self) -> NDArray[np.int64]:
        """Return ids [n], which are equal for the near-duplicates within a class."""
        from data_prep.duplicates.in_memory import find_image_groups  # Imports PyArrow.

        return find_image_groups(self.pixels, self.labels)

    @property
    def image_digests(self) -> NDArray[np.uint8]:
        """[n, 32]: the SHA-256 of each image's pixels."""
        digests = b"".join(hashlib.sha256(image.tobytes()).digest() for image in self.pixels)
        return np.frombuffer(digests, np.uint8).reshape(len(self.pixels), 32)


def write_support(model_directory: Path, support: SupportSet) -> None:
    """Write support.safetensors atomically."""
    arrays: dict[str, NDArray[Any]] = {
        "labels": np.ascontiguousarray(support.labels, np.int64),
        "pixels": np.ascontiguousarray(support.pixels),
    }
    if support.rejection_threshold is not None:
        arrays["rejection_threshold"] = np.array([support.rejection_threshold])
    metadata = {"classes": json.dumps(list(support.classes))}
    write_atomically(model_directory / SUPPORT_FILE_NAME, safetensors.numpy.save(arrays, metadata))


def load_stored_support(model_directory: Path) -> SupportSet | None:
    """Read support.safetensors. Return None if it is absent, and raise UserError if corrupt."""
    path = model_directory / SUPPORT_FILE_NAME
    if not path.exists():
        return None
    try:
        with safe_open(path, "numpy") as file:
            classes = json.loads(file.metadata()["classes"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(
            f"{path} cannot be read ({error}). Copy the model directory again."
        ) from error
    threshold = arrays["rejection_threshold"].item() if "rejection_threshold" in arrays else None
    return SupportSet(classes, arrays["labels"], arrays["pixels"], rejection_threshold=threshold)
