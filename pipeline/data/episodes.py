"""Episode sampling. An episode is a function of the seed, the RNG stream and its index only."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_prep.errors import format_truncated_list
from pipeline.core.errors import UserError
from pipeline.schemas.options import EpisodeShape, EvalOptions

if TYPE_CHECKING:
    from data_prep import Split

Indices = NDArray[np.int64]


class RngStream(IntEnum):
    """Independent random sequences of one seed. Changing a value changes every stored score."""

    TRAINING = 0
    AUGMENTATION = 1
    PRETRAINING = 2
    POOL = 3
    TRIAL_VALIDATION = 4
    SCORING = 5
    FOLDS = 7
    LABEL_PARTITIONS = 20
    UNLABELLED_EPISODES = 21


def create_rng(seed: int, stream: RngStream, index: int = 0) -> np.random.Generator:
    """Return the generator for step or episode number `index` of `stream`."""
    return np.random.default_rng([seed, stream, index])


def make_episode_labels(shape: EpisodeShape) -> tuple[Indices, Indices]:
    """Return the labels of the support [way * shot] and of the queries [way * query]."""
    classes = np.arange(shape.way)
    return classes.repeat(shape.shot), classes.repeat(shape.query)


def split_rows_by_class(class_counts: Indices) -> list[Indices]:
    """Return each class's row indices, for a split whose rows are sorted by label."""
    return np.split(np.arange(class_counts.sum()), class_counts.cumsum()[:-1])


def get_duplicate_groups(split: Split, options: EvalOptions) -> Indices:
    """Return the split's group ids [rows], or distinct ids unless `eval.group_duplicates` is on."""
    return split.groups if options.group_duplicates else np.arange(len(split))


def count_groups(class_counts: Indices, groups: Indices) -> Indices:
    """Return each class's number of images [classes], counting each group of `groups` once."""
    is_used = np.zeros(groups.max(initial=0) + 1, bool)
    is_used[groups] = True
    group_labels = np.zeros(len(is_used), np.int64)
    group_labels[groups] = np.arange(len(class_counts)).repeat(class_counts)
    return np.bincount(group_labels[is_used], minlength=len(class_counts))


def find_group_representatives(rows: Indices, groups: Indices) -> Indices:
    """Return the first of `rows` from each of their groups, in the order of `rows`."""
    _, first_indices = np.unique(groups[rows], return_index=True)
    return rows[np.sort(first_indices)]


def _sort_representatives_first(rows: Indices, groups: Indices) -> Indices:
    representatives = find_group_representatives(rows, groups)
    return np.concatenate([representatives, rows[~np.isin(rows, representatives)]])


class Episodes(NamedTuple):
    """A batch of sampled episodes."""

    shape: EpisodeShape
    classes: Indices
    """[episodes, way]: the split's class index for each episode label."""
    rows: Indices
    """[episodes, way * (shot + query)]: row indices of the support, then of the queries."""


class EpisodeShard(NamedTuple):
    """One of `shard_count` contiguous parts of a sequence of episodes."""

    shard_index: int
    shard_count: int

    def get_indices(self, episode_count: int) -> range:
        """Return this shard's part of `range(episode_count)`."""
        start, end = (episode_count * (self.shard_index + n) // self.shard_count for n in (0, 1))
        return range(start, end)


ALL_EPISODES = EpisodeShard(0, 1)


class EpisodeSampler:
    """Samples classes, and then images of each class, uniformly without replacement.

    Args:
        class_counts: [classes], the number of images in each class of the split.
        shape: The size of each episode.
        seed: The seed of the episodes and of the pool.
        pool_size: If given, all episodes use a fixed subset of about this many images.
        groups: [rows], equal for near-duplicates. A query's group is never in its support.
            Each class needs more than `shape.shot` groups. None means that all images are distinct.
    """

    def __init__(
        self,
        class_counts: Indices,
        shape: EpisodeShape,
        seed: int,
        pool_size: int | None = None,
        groups: Indices | None = None,
    ) -> None:
        self.shape = shape
        self._seed = seed
        self._classes = np.arange(len(class_counts))
        self._class_rows = split_rows_by_class(class_counts)
        self._groups = np.arange(class_counts.sum()) if groups is None else groups
        self._has_duplicates = count_groups(class_counts, self._groups) < class_counts
        if pool_size is not None and pool_size < class_counts.sum():
            rng = create_rng(seed, RngStream.POOL)
            class_count = max(shape.way, pool_size // shape.images_per_class)
            self._classes = rng.permutation(self._classes)[:class_count]
            row_count = max(shape.images_per_class, pool_size // len(self._classes))
            for class_index, rows in enumerate(map(rng.permutation, self._class_rows)):
                if self._has_duplicates[class_index]:
                    rows = _sort_representatives_first(rows, self._groups)
                self._class_rows[class_index] = rows[:row_count]

    def sample_episodes(self, stream: RngStream, indices: Iterable[int]) -> Episodes:
        """Return the episodes with these indices in `stream`."""
        way, shot, _ = self.shape
        row_count = self.shape.images_per_class
        has_duplicates = self._has_duplicates.any()
        all_classes, all_rows = [], []
        for index in indices:
            rng = create_rng(self._seed, stream, index)
            classes = rng.choice(self._classes, way, replace=False)
            rows = np.array([rng.choice(self._class_rows[c], row_count, False) for c in classes])
            if has_duplicates:
                self._resample_duplicates(rng, classes, rows)
            all_classes.append(classes)
            all_rows.append(np.concatenate([rows[:, :shot].ravel(), rows[:, shot:].ravel()]))
        return Episodes(self.shape, np.array(all_classes), np.array(all_rows))

    def _resample_duplicates(
        self, rng: np.random.Generator, classes: Indices, rows: Indices
    ) -> None:
        """Resample, in place, each class of `rows` [way, shot + query] that has a group twice.

        If a class has too few groups, its queries repeat groups, but never those of the support.
        """
        sorted_groups = np.sort(self._groups[rows], axis=1)
        for label in np.flatnonzero((sorted_groups[:, 1:] == sorted_groups[:, :-1]).any(1)):
            shuffled = rng.permutation(self._class_rows[classes[label]])
            candidates = _sort_representatives_first(shuffled, self._groups)
            support = candidates[: self.shape.shot]
            queries = candidates[~np.isin(self._groups[candidates], self._groups[support])]
            rows[label] = np.concatenate([support, np.resize(queries, self.shape.query)])


def check_split_size(
    split: Split,
    shape: EpisodeShape,
    *,
    way_option: str,
    query_option: str,
    group_duplicates: bool = True,
) -> None:
    """Raise UserError if `split` has too few classes or images for episodes of `shape`.

    `way_option` and `query_option` are the options that the message suggests, such as `--way `.
    With `group_duplicates`, a class also needs more groups of near-duplicates than shots.
    """
    class_count = len(split.classes)
    if class_count < shape.way:
        alternative = f", or use {way_option}{class_count}" if class_count > 1 else ""
        raise UserError(
            f"the {split.name} split has {class_count} classes, too few for {shape.way}-way "
            f"episodes. Add classes{alternative}."
        )
    sizes = sorted(zip(split.counts.tolist(), split.classes, strict=True))
    if too_small := [
        f"{name} ({count})" for count, name in sizes if count < shape.images_per_class
    ]:
        max_queries = sizes[0][0] - shape.shot
        alternative = (
            f"use {query_option}{max_queries}" if max_queries > 0 else "reduce shot and query"
        )
        raise UserError(
            f"an episode needs {shape.images_per_class} images per class ({shape.shot} shots and "
            f"{shape.query} queries), but these {split.name} classes have fewer: "
            f"{format_truncated_list(too_small)}. Add images, remove those classes, or "
            f"{alternative}."
        )
    group_counts = count_groups(split.counts, split.groups) if group_duplicates else split.counts
    sizes = sorted(zip(group_counts.tolist(), split.classes, strict=True))
    if too_small := [f"{name} ({count})" for count, name in sizes if count <= shape.shot]:
        raise UserError(
            f"a {shape.shot}-shot episode needs {shape.shot + 1} distinct images per class, but "
            f"with near-duplicates counted once, these {split.name} classes have fewer: "
            f"{format_truncated_list(too_small)}. Add images, remove those classes, or "
            "reduce the shot."
        )
