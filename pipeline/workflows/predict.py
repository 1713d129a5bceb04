"""The body of `pipeline.predict`. Input is validated before torch is imported."""

import logging
from collections.abc import Sequence
from typing import TextIO

from data_prep.errors import format_truncated_list
from pipeline.core.errors import UserError
from pipeline.prediction.image_inputs import find_images
from pipeline.prediction.writers import write_csv, write_json
from pipeline.schemas.adapted_support import SupportSummary
from pipeline.schemas.support_set import SupportSet
from pipeline.workflows.model_loading import (
    load_for_command,
    resolve_model_directory,
    resolve_support,
)

logger = logging.getLogger(__name__)

_UNREADABLE_REMEDY = "Replace or remove those files, or pass --skip-unreadable."


def predict_images(
    model: str,
    images: Sequence[str],
    stream: TextIO,
    *,
    support: str | None = None,
    top_k: int = 1,
    reject_unknown: bool = False,
    unlabelled: str | None = None,
    refinement: str | None = None,
    as_json: bool = False,
    skip_unreadable: bool = False,
    device: str | None = None,
) -> None:
    """Classify `images`, and write the predictions to `stream`. docs/predict.md has the options.

    Raises:
        UserError: If the input is invalid. For an unreadable query image, it is raised after all
            other predictions have been written.
    """
    unreadable: list[str] = []

    def record_unreadable(name: str, reason: str) -> None:
        unreadable.append(f"{name} ({reason})")

    if refinement and unlabelled is None:
        raise UserError("--refinement applies to unlabelled images. Add --unlabelled DIR.")
    paths = find_images(images)
    unlabelled_paths = [] if unlabelled is None else find_images([unlabelled])
    model_directory = resolve_model_directory(model)
    support_set = resolve_support(model_directory, support, record_unreadable)
    if unreadable and not skip_unreadable:
        raise UserError(
            f"cannot read {format_truncated_list(unreadable, 3)} in the support set. "
            f"{_UNREADABLE_REMEDY}"
        )

    classifier = load_for_command(model_directory, support_set, device=device)
    from pipeline.prediction.adaptation_cache import load_or_compute_adaptation

    _log_support(support_set)
    load_or_compute_adaptation(classifier, model_directory)
    if unlabelled_paths:
        classifier = classifier.with_unlabelled(
            unlabelled_paths, refinement=refinement, on_unreadable=record_unreadable
        )
        if unreadable and not skip_unreadable:
            raise UserError(
                f"cannot read {format_truncated_list(unreadable, 3)} in --unlabelled. "
                f"{_UNREADABLE_REMEDY}"
            )
    logger.info(classifier.calibration)
    if reject_unknown:
        classifier.get_rejection_rule()  # Fails before the header is written.
    predictions = classifier.stream(
        paths, top_k=top_k, reject_unknown=reject_unknown, on_unreadable=record_unreadable
    )
    (write_json if as_json else write_csv)(predictions, stream)
    stream.flush()
    if unreadable and not skip_unreadable:
        raise UserError(
            f"cannot read {format_truncated_list(unreadable, 3)}. All other images were "
            f"classified. {_UNREADABLE_REMEDY}"
        )
    for entry in unreadable:
        logger.warning(f"Skipped {entry}.")


def _log_support(support: SupportSet | SupportSummary) -> None:
    min_shot, max_shot = support.shot_counts.min(), support.shot_counts.max()
    shot_range = f"{min_shot} to {max_shot}" if min_shot < max_shot else f"{max_shot}"
    logger.info(
        f"{len(support.classes)} classes ({format_truncated_list(support.classes, 8)}), with "
        f"{shot_range} support {'images' if max_shot > 1 else 'image'} each."
    )
