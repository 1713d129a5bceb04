"""Decide which images to exclude because another class has a copy of them."""

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.alignment import Matches
from data_prep.duplicates.features import Indices, make_resize_operator
from data_prep.duplicates.image_table import ImageTable
from data_prep.errors import DataError, format_truncated_list

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# Higher than within a class: excluding an image costs more than grouping it.
_MIN_CROSS_SPLIT_SCORE = 1.4


def find_label_conflicts(table: ImageTable, pairs: Indices, group_ids: Indices) -> dict[int, str]:
    """Return row -> reason for each image that has two labels, exactly or as a re-encoded copy.

    Args:
        table: The images.
        pairs: The identical or matching rows, [pairs, 2].
        group_ids: Each row's group within its class.

    Raises:
        DataError: If that applies to most images of a class.
    """
    labels = table.labels
    counterparts: dict[int, int] = {}
    for row, other in pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]].tolist():
        if _is_same_image(table.read_image(row), table.read_image(other)):
            counterparts.setdefault(row, other)
            counterparts.setdefault(other, row)
    # The search returns only the nearest few of an image's copies.
    counterpart_by_group = {group_ids[row]: other for row, other in counterparts.items()}
    for row in np.flatnonzero(np.isin(group_ids, list(counterpart_by_group))).tolist():
        other = counterpart_by_group[group_ids[row]]
        if _is_same_image(table.read_image(row), table.read_image(other)):
            counterparts.setdefault(row, other)

    for label in _find_majority_labels(table, list(counterparts)):
        rows = sorted(row for row in counterparts if labels[row] == label)
        examples = (f"{table.paths[row]} = {table.paths[counterparts[row]]}" for row in rows)
        raise DataError(
            f"{len(rows):,} of the {len(table.get_class_rows(label)):,} images of class "
            f"{table.classes[label]!r} also have another label: "
            f"{format_truncated_list(examples, 3)}. Keep each image in one class."
        )
    return {
        row: f"also labeled {table.classes[labels[other]]!r}, as {table.paths[other]}"
        for row, other in counterparts.items()
    }


def find_split_leaks(table: ImageTable, matches: Matches, group_ids: Indices) -> dict[int, str]:
    """Return row -> reason for each image whose group has a near-duplicate in an earlier split.

    A class that mostly consists of such images is kept, because the transform then defines the
    class, as with the rotations or the colors of one object.
    """
    pairs = np.sort(matches.pairs[matches.scores > _MIN_CROSS_SPLIT_SCORE], 1)
    pairs = pairs[table.split_indices[pairs[:, 0]] != table.split_indices[pairs[:, 1]]]
    earlier_by_group = {group_ids[later]: earlier for earlier, later in pairs.tolist()}
    rows = np.flatnonzero(np.isin(group_ids, list(earlier_by_group))).tolist()
    kept_labels = _find_majority_labels(table, rows)
    reasons = {}
    for row in rows:
        if table.labels[row] not in kept_labels:
            earlier = earlier_by_group[group_ids[row]]
            split_name = table.splits[table.split_indices[earlier]].name
            reasons[row] = f"a near-duplicate of {table.paths[earlier]} in the {split_name} split"
    return reasons


def _find_majority_labels(table: ImageTable, rows: list[int]) -> list[int]:
    """Return the labels that have more than half of their images in `rows`."""
    counts = np.bincount(table.labels[rows], minlength=len(table.classes))
    return [int(label) for label in np.flatnonzero(2 * counts > np.diff(table.class_offsets))]


def _is_same_image(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> bool:
    """Return whether two images [size, size, channels] differ only by compression and resizing.

    Every region must agree, since a small defect or a change of color can define a class.
    """
    size, _, channels = first.shape
    differences = np.moveaxis(first.astype(np.float32) - second, -1, 0)
    luma_differences = np.tensordot(_LUMA_WEIGHTS, differences, 1) if channels == 3 else differences
    # JPEG stores color at a lower resolution than brightness.
    luma_operator = make_resize_operator(size, max(1, min(32, size // 3)))
    color_operator = make_resize_operator(size, max(1, min(8, size // 8)))
    tolerance = 4 + 0.15 * first.std()
    return bool(
        np.abs(luma_operator @ luma_differences @ luma_operator.T).max() <= tolerance
        and np.abs(color_operator @ differences @ color_operator.T).max() <= tolerance
        and np.abs(differences.mean((1, 2))).max() <= 4
    )
