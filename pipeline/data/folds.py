"""Cross-validation splits for the closed-set protocol.

Either all images are divided into folds, or each class is first divided into a selection half,
which chooses the model, and a test half. The unit of each division is a group of near-duplicate
images.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.episodes import Indices, RngStream, create_rng, split_rows_by_class

MIN_IMAGES_PER_CLASS = 3
"""A support image and a query for selection, and a test image, each from a different group."""


class Fold(NamedTuple):
    train_rows: Indices
    """The rows that a model trains on, and then uses as its support set."""
    held_out_rows: Indices


def expand_labels(class_counts: Indices) -> Indices:
    """Convert counts [classes] to the label of each row [rows]."""
    return np.arange(len(class_counts)).repeat(class_counts)


def make_full_folds(
    class_counts: Indices, fold_count: int, seed: int, groups: Indices | None = None
) -> list[Fold]:
    """Return folds that hold out each row once. The arguments are those of `make_selection_folds`.

    With three folds or more, every class has an image outside any two of them.
    """
    group_ids, class_ids = _shuffle_groups(class_counts, seed, groups)
    is_available = np.ones(len(group_ids), bool)
    return _split_stratified(group_ids, np.concatenate(class_ids), is_available, fold_count)


def make_selection_folds(
    class_counts: Indices, fold_count: int, seed: int, groups: Indices | None = None
) -> list[Fold]:
    """Return cross-validation folds of the selection half. They contain no row of the test half.

    Args:
        class_counts: [classes], the number of rows in each class.
        fold_count: The maximum number of folds. There are fewer if the half has fewer groups.
        seed: The seed of the division.
        groups: [rows], equal for near-duplicates. None means that all images are distinct.
    """
    group_ids, selection_ids, _ = _split_halves(class_counts, seed, groups)
    return _split_stratified(
        group_ids, selection_ids, np.isin(group_ids, selection_ids), fold_count
    )


def make_test_folds(
    class_counts: Indices, fold_count: int, seed: int, groups: Indices | None = None
) -> list[Fold]:
    """Return folds that hold out each row of the test half once, and train on all other rows.

    The arguments are those of `make_selection_folds`.
    """
    group_ids, _, test_ids = _split_halves(class_counts, seed, groups)
    return _split_stratified(group_ids, test_ids, np.ones(len(group_ids), bool), fold_count)


def _shuffle_groups(
    class_counts: Indices, seed: int, groups: Indices | None
) -> tuple[Indices, list[Indices]]:
    """Return each row's group id [rows], and each class's ids in random order."""
    group_ids = np.arange(class_counts.sum()) if groups is None else groups
    rng = create_rng(seed, RngStream.FOLDS)
    class_rows = split_rows_by_class(class_counts)
    return group_ids, [rng.permutation(np.unique(group_ids[rows])) for rows in class_rows]


def _split_halves(
    class_counts: Indices, seed: int, groups: Indices | None
) -> tuple[Indices, Indices, Indices]:
    """Return each row's group id [rows], and the ids in the selection half and in the test half."""
    group_ids, class_ids = _shuffle_groups(class_counts, seed, groups)
    halves = [np.split(ids, [(len(ids) + 1) // 2]) for ids in class_ids]
    selection_ids, test_ids = (np.concatenate(half) for half in zip(*halves, strict=True))
    return group_ids, selection_ids, test_ids


def _split_stratified(
    group_ids: Indices, held_out_ids: Indices, is_available: NDArray[np.bool_], fold_count: int
) -> list[Fold]:
    """`held_out_ids` are sorted by class, so assigning them round-robin stratifies the folds."""
    masks = [
        np.isin(group_ids, held_out_ids[offset::fold_count])
        for offset in range(min(fold_count, len(held_out_ids)))
    ]
    return [Fold(np.flatnonzero(is_available & ~mask), np.flatnonzero(mask)) for mask in masks]
