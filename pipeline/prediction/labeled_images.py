"""Reading of labeled images, in any layout that `data_prep` supports."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import IO, Any

import numpy as np

from data_prep.collection import ImageRecord, Spool, SpoolRange, normalize_name, open_content
from data_prep.errors import DataError, OptionRequiredError, format_truncated_list
from data_prep.file_listing import is_system_file
from data_prep.sources.detect import detect_source
from pipeline.core.errors import UserError
from pipeline.prediction.image_inputs import (
    ImageSource,
    ImageSources,
    UnreadableHandler,
    decode_chunks,
    iter_images,
    raise_unreadable_error,
)
from pipeline.schemas.support_set import SupportSet

logger = logging.getLogger(__name__)

LabeledImages = str | Path | Mapping[str, ImageSources]
"""A directory of class directories, a label table, an archive, or images by class name."""

EXPECTED_LAYOUT = "a directory with one subdirectory of images for each class"


def read_support_set(
    source: LabeledImages,
    preprocessing: Mapping[str, Any],
    on_unreadable: UnreadableHandler = raise_unreadable_error,
) -> SupportSet:
    """Call `read_labeled_images`, and raise UserError if there are fewer than two classes."""
    support = read_labeled_images(source, preprocessing, on_unreadable)
    if len(support.classes) < 2:
        raise UserError(
            f"the support set has only the class {support.classes[0]!r}, and classification needs "
            "at least two. Add another class."
        )
    return support


def read_labeled_images(
    source: LabeledImages,
    preprocessing: Mapping[str, Any],
    on_unreadable: UnreadableHandler = raise_unreadable_error,
) -> SupportSet:
    """Decode all images of `source`, merging any splits that it has.

    An image that is in more than one class has no known label, so it is excluded from all of them.

    Args:
        source: The images and their labels.
        preprocessing: The model's `preprocessing` record.
        on_unreadable: Called for each unreadable image, which is skipped if the call returns.

    Returns:
        The images, with classes sorted by name.

    Raises:
        UserError: If `source` does not exist, or a class has no usable image.
        DataError: If the layout of `source` is not recognized.
    """
    if isinstance(source, Mapping):
        pairs = [(str(name), image) for name in source for image in iter_images(source[name])]
        class_names = [name for name, _ in pairs]
        if empty_classes := sorted({str(name) for name in source} - set(class_names)):
            raise UserError(
                f"these classes have no images: {format_truncated_list(empty_classes)}. Add "
                "images, or remove the classes."
            )
        images: Iterable[ImageSource] = (image for _, image in pairs)
        return _decode_images(class_names, images, None, preprocessing, on_unreadable)
    path = Path(source).expanduser()
    # `detect_source` would take any other string for the name of a dataset to download.
    if not str(source) or not path.exists():
        raise UserError(f"{str(source)!r} does not exist. Pass {EXPECTED_LAYOUT}.")
    with tempfile.TemporaryDirectory() as temp_directory:
        with Path(temp_directory, "spool").open("wb") as spool_file:
            records = _scan_source(path, Path(temp_directory), spool_file)
        class_names = [record.label for record in records]
        paths = [record.path for record in records]
        images = (_load_content(record.content) for record in records)
        return _decode_images(class_names, images, paths, preprocessing, on_unreadable)


def _scan_source(source: Path, temp_directory: Path, spool_file: IO[bytes]) -> list[ImageRecord]:
    """List the images of `source`, and log what was skipped."""
    try:
        collection = detect_source(source.absolute(), []).read(temp_directory, Spool(spool_file))
    except OptionRequiredError as error:
        raise DataError(error.format_without_options()) from None
    for note in collection.notes:
        logger.info(note)
    if skipped := [f"{entry['path']} ({entry['reason']})" for entry in collection.skipped]:
        logger.warning(f"Skipped in {source}: {format_truncated_list(skipped, 3)}.")
    if source.is_dir():
        subdirectories = {
            normalize_name(path.name)
            for path in source.iterdir()
            if path.is_dir() and not is_system_file(path.name)
        }
        used_names = {record.path.partition("/")[0] for record in collection.items}
        if unused_names := sorted(subdirectories - used_names):
            logger.warning(
                f"No image was read from these directories in {source}, so they are not classes: "
                f"{format_truncated_list(unused_names)}."
            )
    return collection.items


def _load_content(content: str | SpoolRange) -> ImageSource:
    opened = open_content(content)
    return opened if isinstance(opened, str | np.ndarray) else opened.read()


def _decode_images(
    class_names: Sequence[str],
    images: Iterable[ImageSource],
    paths: Sequence[str] | None,
    preprocessing: Mapping[str, Any],
    on_unreadable: UnreadableHandler,
) -> SupportSet:
    """Decode `images`. `class_names` and `paths` have one element per image."""
    chunks = list(decode_chunks(images, preprocessing, on_unreadable))
    indices = [index for chunk in chunks for index in chunk.indices]
    if empty_classes := sorted(set(class_names) - {class_names[index] for index in indices}):
        raise UserError(
            f"these classes have no readable image: {format_truncated_list(empty_classes)}. "
            "Replace their images."
        )
    if not indices:
        raise UserError(f"no labeled images were found. Pass {EXPECTED_LAYOUT}.")
    labels_by_name = {name: label for label, name in enumerate(sorted(set(class_names)))}
    indexed_paths = zip(indices, (path for chunk in chunks for path in chunk.paths), strict=True)
    support = SupportSet(
        list(labels_by_name),
        np.array([labels_by_name[class_names[index]] for index in indices], np.int64),
        np.concatenate([chunk.pixels for chunk in chunks]),
        [paths[index] if paths else path or f"image {index}" for index, path in indexed_paths],
    )
    return _exclude_label_conflicts(support)


def _exclude_label_conflicts(images: SupportSet) -> SupportSet:
    """Remove every image whose pixels also occur in another class."""
    digests = [digest.tobytes() for digest in images.image_digests]
    labels_by_digest = defaultdict(set)
    for digest, label in zip(digests, images.labels.tolist(), strict=True):
        labels_by_digest[digest].add(label)
    has_conflict = np.array([len(labels_by_digest[digest]) > 1 for digest in digests])
    if not has_conflict.any():
        return images
    conflicts = format_truncated_list(list(compress(images.paths, has_conflict)))
    is_kept = ~has_conflict
    paths = list(compress(images.paths, is_kept))
    remaining = SupportSet(images.classes, images.labels[is_kept], images.pixels[is_kept], paths)
    if empty_classes := list(compress(images.classes, remaining.shot_counts == 0)):
        raise UserError(
            f"every image of {format_truncated_list(empty_classes)} is also in another class: "
            f"{conflicts}. Remove each image from the wrong class."
        )
    logger.warning(f"Excluded images that are in more than one class: {conflicts}.")
    return remaining
