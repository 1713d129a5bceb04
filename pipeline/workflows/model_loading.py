"""The first steps of the commands that use a saved model. Only `load_for_command` imports torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.errors import UserError
from pipeline.core.lazy_imports import suspend_gc_for_imports
from pipeline.prediction.image_inputs import UnreadableHandler, raise_unreadable_error
from pipeline.prediction.labeled_images import EXPECTED_LAYOUT, LabeledImages, read_support_set
from pipeline.prediction.model_paths import find_model_directory
from pipeline.schemas.adapted_support import SupportSummary, load_support_or_summary
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.support_set import SupportSet
from pipeline.tracking.environment import configure_mlflow_environment

if TYPE_CHECKING:
    from pipeline.prediction.classifier import Classifier


def resolve_model_directory(model: str | Path) -> Path:
    """Return the model directory for a path or a `models:/` URI, which is downloaded."""
    if str(model).startswith("models:/"):
        configure_mlflow_environment()
        from pipeline.tracking.model_download import download_model

        model = download_model(str(model))
    return find_model_directory(model)


def resolve_support(
    model_directory: Path,
    source: LabeledImages | None,
    on_unreadable: UnreadableHandler = raise_unreadable_error,
) -> SupportSet | SupportSummary:
    """Read the support set in `source` or, if that is None, the model's stored one.

    For a model that stores an adapted state instead of images, the result is a summary.

    Raises:
        UserError: If the model is invalid, or there is no support set.
    """
    metadata = read_model_metadata(model_directory)
    if source is not None:
        return read_support_set(source, metadata.preprocessing, on_unreadable)
    if (support := load_support_or_summary(model_directory)) is None:
        raise UserError(f"this model has no stored support set. Pass --support: {EXPECTED_LAYOUT}.")
    return support


def load_for_command(
    model_directory: Path,
    support: SupportSet | SupportSummary | None = None,
    *,
    device: str | None,
    precision: str | None = None,
) -> Classifier:
    """Import torch, configure this process for inference, and load the classifier.

    Args:
        model_directory: The saved model.
        support: The result of `resolve_support`. A summary, or None, keeps the stored support set.
        device: As for `pipeline.load_model`.
        precision: As for `pipeline.load_model`.
    """
    # Loading is inside the block, because it imports timm for a timm backbone.
    with suspend_gc_for_imports():
        from pipeline.core.devices import configure_allocator
        from pipeline.prediction.classifier import load_classifier

        configure_allocator()
        classifier = load_classifier(model_directory, device=device, precision=precision)
    return classifier.with_support(support) if isinstance(support, SupportSet) else classifier
