"""Semi-supervised episodes, by the protocol of Ren et al. (2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.core.errors import UserError
from pipeline.data.episodes import (
    Episodes,
    Indices,
    RngStream,
    create_rng,
    find_group_representatives,
    get_duplicate_groups,
    split_rows_by_class,
)
from pipeline.schemas.options import EvalOptions

if TYPE_CHECKING:
    from data_prep import Split

DEFAULT_LABELLED_FRACTION = 0.4
PARTITION_COUNT = 10
"""Episodes cycle through this many random divisions of each class into labelled and unlabelled."""


class UnlabelledOptions(NamedTuple):
    """What an episode has in addition to its support and its queries."""

    images_per_class: int
    distractor_count: int = 0
    """Other classes, which add as many unlabelled images each."""
    labelled_fraction: float = DEFAULT_LABELLED_FRACTION
    """The part of each class from which the support and the queries are sampled."""


class UnlabelledEpisodes(NamedTuple):
    episodes: Episodes
    unlabelled_rows: Indices
    """[episodes, (way + distractors) * images per class], with the distractors' rows last."""


def sample_unlabelled_episodes(
    split: Split, options: EvalOptions, unlabelled: UnlabelledOptions
) -> UnlabelledEpisodes:
    """Sample `options.test_episodes` episodes, using one image of each set of near-duplicates.

    The support and the queries do not depend on the number of unlabelled images or distractors, so
    results that differ in those are paired.

    Raises:
        UserError: If the split has too few classes, or a class too few images.
    """
    groups, (way, shot, _) = get_duplicate_groups(split, options), options.episode_shape
    class_rows = [find_group_representatives(r, groups) for r in split_rows_by_class(split.counts)]
    labelled_counts = [round(unlabelled.labelled_fraction * len(rows)) for rows in class_rows]
    _check_sizes(split, options, unlabelled, list(map(len, class_rows)), labelled_counts)
    partitions = []
    for index in range(PARTITION_COUNT):
        rng = create_rng(options.seed, RngStream.LABEL_PARTITIONS, index)
        pairs = zip(class_rows, labelled_counts, strict=True)
        partitions.append([np.split(rng.permutation(rows), [count]) for rows, count in pairs])
    all_classes, all_rows, all_unlabelled_rows = [], [], []
    for index in range(options.test_episodes):
        rng = create_rng(options.seed, RngStream.UNLABELLED_EPISODES, index)
        classes = rng.permutation(len(class_rows))[: way + unlabelled.distractor_count]
        parts = [partitions[index % PARTITION_COUNT][class_index] for class_index in classes]
        row_count = options.episode_shape.images_per_class
        rows = np.array([rng.choice(labelled, row_count, False) for labelled, _ in parts[:way]])
        all_classes.append(classes[:way])
        all_rows.append(np.concatenate([rows[:, :shot].ravel(), rows[:, shot:].ravel()]))
        selected = [rng.permutation(pool)[: unlabelled.images_per_class] for _, pool in parts]
        all_unlabelled_rows.append(np.concatenate(selected))
    episodes = Episodes(options.episode_shape, np.array(all_classes), np.array(all_rows))
    return UnlabelledEpisodes(episodes, np.array(all_unlabelled_rows))


def _check_sizes(
    split: Split,
    options: EvalOptions,
    unlabelled: UnlabelledOptions,
    class_sizes: list[int],
    labelled_counts: list[int],
) -> None:
    if (spare_count := len(class_sizes) - options.way) < unlabelled.distractor_count:
        raise UserError(
            f"--distractors is {unlabelled.distractor_count}, but the {split.name} split has only "
            f"{spare_count} classes besides an episode's {options.way}. Reduce --distractors."
        )
    required_count = options.episode_shape.images_per_class
    for name, size, count in zip(split.classes, class_sizes, labelled_counts, strict=True):
        if count < required_count or size - count < unlabelled.images_per_class:
            raise UserError(
                f"with --labelled-fraction {unlabelled.labelled_fraction:g}, the class {name} has "
                f"{count} labelled and {size - count} unlabelled images, and an episode needs "
                f"{required_count} and {unlabelled.images_per_class}. Change that fraction, or "
                "reduce --query or --unlabelled."
            )
