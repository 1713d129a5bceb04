"""Copies of a model that predict from their adapted state, and contain no support image."""

import logging
import shutil
from pathlib import Path

from pipeline.core.errors import UserError
from pipeline.schemas.adapted_support import ADAPTED_STATE_FILE_NAME
from pipeline.schemas.support_set import SUPPORT_FILE_NAME

logger = logging.getLogger(__name__)


def write_model_without_images(source_directory: Path, target_directory: Path) -> None:
    """Copy a model directory, with support.safetensors replaced by adapted_state.safetensors.

    If the source has no support images, or already has an adapted state, this only copies files.
    Otherwise the state comes from the adaptation cache, or is computed on the default device.
    The state of a plug-in method can contain the images. The copy then has no support set.

    Args:
        source_directory: A saved model. It is not modified.
        target_directory: A new or empty directory.
    """
    has_images = (source_directory / SUPPORT_FILE_NAME).exists()
    target_directory.mkdir(parents=True, exist_ok=True)
    # An explicit list, because a user may have added images to the directory.
    for name in ("model.json", "model.safetensors"):
        shutil.copyfile(source_directory / name, target_directory / name)
    if (state_path := source_directory / ADAPTED_STATE_FILE_NAME).exists():
        shutil.copyfile(state_path, target_directory / ADAPTED_STATE_FILE_NAME)
    elif has_images:
        _compute_and_write_state(source_directory, target_directory)


def _compute_and_write_state(source_directory: Path, target_directory: Path) -> None:
    from pipeline.models.adapted_support import write_adapted_support
    from pipeline.prediction.adaptation_cache import load_or_compute_adaptation
    from pipeline.prediction.classifier import load_classifier

    classifier = load_classifier(source_directory)
    load_or_compute_adaptation(classifier, source_directory)
    try:
        support = classifier.get_adapted_support()
    except UserError as error:
        logger.warning(f"The copy of {source_directory} needs --support to predict: {error}")
    else:
        write_adapted_support(target_directory, support)
