"""Evaluation of a model with a stored support set, on labeled images outside that set."""

import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from data_prep.errors import format_truncated_list
from data_prep.shards.manifest import is_shard_directory
from pipeline.core.atomic_io import write_atomically
from pipeline.core.errors import UserError
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.evaluation.image_accuracy import summarize_image_accuracy
from pipeline.evaluation.temperature_scaling import compute_calibration_error
from pipeline.prediction.labeled_images import read_labeled_images
from pipeline.prediction.writers import format_csv_row
from pipeline.reporting.formatting import format_score
from pipeline.schemas.adapted_support import SupportSummary
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.result import ScoreSummary
from pipeline.schemas.support_set import SupportSet
from pipeline.workflows.model_loading import load_for_command

logger = logging.getLogger(__name__)

_DATA_REMEDY = "Pass --data a directory of other images, with a subdirectory for each class."
_ERRORS_HEADER = "path,label,predicted,probability\n"
_UNKNOWN = -1


class ClassCounts(TypedDict):
    """The numbers of correctly classified images and of all images, in one class."""

    right: int
    images: int


class RejectionCounts(TypedDict):
    """The numbers of images that `--reject-unknown` rejects, and of all images."""

    rejected: int
    images: int


class Rejections(TypedDict):
    """The effect of `--reject-unknown`."""

    known: RejectionCounts
    """Over all classes of the model."""
    unknown: dict[str, RejectionCounts]
    """For each class that the model lacks."""


class SupportSetEvaluation(TypedDict):
    """The output of `--json` for a model with a stored support set. Scores are percentages.

    If any image is of a known class, it also has `calibration_error` and the fields of
    `ImageAccuracy`, for those images and without rejection.
    """

    way: int
    shot: float
    calibration_error: NotRequired[float]
    by_class: dict[str, ClassCounts]
    rejection: Rejections | None
    """None if the model has no rejection rule."""
    left_out: int
    """The number of images that were excluded because they are in the support set."""
    contaminated: str | None


def evaluate_with_stored_support(
    model_directory: Path,
    metadata: ModelMetadata,
    support: SupportSet | SupportSummary,
    data: str,
    device: str | None,
    errors_file: str | Path | None = None,
) -> SupportSetEvaluation:
    """Classify the labeled images in `data`, except those that are in `support`.

    An image of a class that the model lacks is correct if the rejection rule rejects it. The
    incorrect images are listed in `errors_file`.

    Raises:
        UserError: If `data` is not a source of labeled images or has no image outside the support
            set, if it has unknown classes and the model has no rejection rule, or if `errors_file`
            is another existing file.
    """
    source = Path(data).expanduser()
    if not source.exists() or is_shard_directory(source):
        raise UserError(
            f"this model has a stored support set, and {data} is not a directory of image files. "
            f"{_DATA_REMEDY}"
        )
    errors_path = None if errors_file is None else Path(errors_file).expanduser()
    if errors_path:
        _check_errors_path(errors_path)
    all_images = read_labeled_images(source, metadata.preprocessing)
    images = _exclude_support_images(all_images, support, data)
    labels_by_name = {name: label for label, name in enumerate(support.classes)}
    labels = np.array([labels_by_name.get(name, _UNKNOWN) for name in images.classes])[
        images.labels
    ]
    is_known = labels != _UNKNOWN

    classifier = load_for_command(model_directory, device=device)
    from pipeline.prediction.adaptation_cache import load_or_compute_adaptation

    load_or_compute_adaptation(classifier, model_directory)
    if unknown_classes := [name for name in images.classes if name not in labels_by_name]:
        logger.warning(
            f"The model has no class {format_truncated_list(unknown_classes)}, so those images "
            f"should be rejected. Its classes are {format_truncated_list(labels_by_name, 20)}."
        )
        classifier.get_rejection_rule()
    probabilities, is_rejected = classifier.classify_and_reject(images.pixels)
    is_correct = np.where(is_known, probabilities.argmax(1) == labels, is_rejected)
    if errors_path:
        _write_errors(errors_path, source, images, support.classes, probabilities, is_correct)

    def count_rejections(mask: NDArray[np.bool_]) -> RejectionCounts:
        return {"rejected": int(is_rejected[mask].sum()), "images": int(mask.sum())}

    masks = {name: images.labels == label for label, name in enumerate(images.classes)}
    rejections: Rejections = {
        "known": count_rejections(is_known),
        "unknown": {name: count_rejections(masks[name]) for name in unknown_classes},
    }
    evaluation: SupportSetEvaluation = {
        "way": len(support.classes),
        "shot": support.median_shot,
        "by_class": {
            name: {"right": int(is_correct[mask].sum()), "images": int(mask.sum())}
            for name, mask in masks.items()
            if is_known[mask].any()
        },
        "rejection": rejections if classifier.adaptation.rejection_rule else None,
        "left_out": len(all_images.labels) - len(images.labels),
        "contaminated": get_contamination_warning(metadata.config, metadata.dataset["name"]),
    }
    if not is_known.any():
        return evaluation
    labels, groups = labels[is_known], images.find_groups()[is_known]
    evaluation["calibration_error"] = compute_calibration_error(probabilities[is_known], labels)
    accuracies = 100.0 * is_correct[is_known]
    accuracy = summarize_image_accuracy(accuracies, labels, groups, "balanced_accuracy")
    return cast("SupportSetEvaluation", {**accuracy, **evaluation})


def _find_near_duplicates(images: SupportSet, support: SupportSet) -> NDArray[np.bool_]:
    """Return whether each of `images` is a copy or a burst shot of a support image of its class."""
    names = np.concatenate([np.take(part.classes, part.labels) for part in (support, images)])
    classes, labels = np.unique(names, return_inverse=True)
    pixels = np.concatenate([support.pixels, images.pixels])
    groups = SupportSet(classes.tolist(), labels, pixels).find_groups()
    return np.isin(groups[len(support.labels) :], groups[: len(support.labels)])


def _exclude_support_images(
    images: SupportSet, support: SupportSet | SupportSummary, data: str
) -> SupportSet:
    support_digests = {digest.tobytes() for digest in support.image_digests}
    is_new = np.array([digest.tobytes() not in support_digests for digest in images.image_digests])
    if isinstance(support, SupportSet):
        is_new &= ~_find_near_duplicates(images, support)
    if not is_new.any():
        raise UserError(
            f"every image in {data} is in the model's support set, so none can be scored. The "
            f"run's result.json has its cross-validated score. {_DATA_REMEDY}"
        )
    if excluded_count := int((~is_new).sum()):
        logger.warning(
            f"Excluded {excluded_count:,} images that are in the model's support set, or are "
            "near-duplicates of its images."
        )
    paths = list(compress(images.paths, is_new))
    return SupportSet(images.classes, images.labels[is_new], images.pixels[is_new], paths)


def _check_errors_path(path: Path) -> None:
    """Only the output of an earlier `--errors` may be replaced."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_ERRORS_HEADER)) in (b"", _ERRORS_HEADER.encode()):
                return
    if path.exists():
        raise UserError(f"--errors {path} exists, and is not a list of errors. Pass a new path.")


def _write_errors(
    path: Path,
    source: Path,
    images: SupportSet,
    model_classes: Sequence[str],
    probabilities: NDArray[np.float64],
    is_correct: NDArray[np.bool_],
) -> None:
    """Write the incorrect `images`, the most confident prediction first."""
    confidences, predictions = probabilities.max(1), probabilities.argmax(1)
    rows = [
        format_csv_row(
            str(source / images.paths[index]) if source.is_dir() else images.paths[index],
            images.classes[images.labels[index]],
            model_classes[predictions[index]],
            confidences[index],
        )
        for index in np.argsort(-confidences, kind="stable")
        if not is_correct[index]
    ]
    write_atomically(path, "".join([_ERRORS_HEADER, *rows]).encode(errors="backslashreplace"))
    logger.info(f"Wrote {len(rows):,} errors to {path}.")


def format_support_set_evaluation(evaluation: SupportSetEvaluation) -> str:
    """Format the score and each class's counts, and then the rejections of any unknown classes."""
    lines = []
    if evaluation["by_class"]:
        score = cast("ScoreSummary", evaluation)  # It has the fields that `format_score` reads.
        lines.append(
            f"{evaluation['way']} classes, {score['images']:,} new images: {format_score(score)}"
        )
    for name, counts in evaluation["by_class"].items():
        lines.append(f"  {counts['right']:>4} of {counts['images']:<4} {name}")
    if (rejection := evaluation["rejection"]) and rejection["unknown"]:
        lines.append("Rejected by --reject-unknown:")
        rows = [(f"{name} (unknown)", counts) for name, counts in rejection["unknown"].items()]
        rows.append(("the known classes", rejection["known"]))
        lines += [
            f"  {c['rejected']:>4} of {c['images']:<4} {name}" for name, c in rows if c["images"]
        ]
    return "\n".join(lines)
