"""Near-duplicates never fall on both sides of a fold or of an episode."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.errors import UserError
from pipeline.data.episodes import EpisodeSampler, RngStream, check_split_size, make_episode_labels
from pipeline.data.folds import expand_labels, make_selection_folds, make_test_folds
from pipeline.schemas.options import EpisodeShape

# For each class, the size of each of its groups.
GROUP_SIZES = st.lists(st.lists(st.integers(1, 6), min_size=4, max_size=9), min_size=3, max_size=5)


def create_groups(group_sizes):
    """Return the class counts, and group ids that are interleaved within each class."""
    rng, class_ids, next_id = np.random.default_rng(0), [], 0
    for sizes in group_sizes:
        class_ids.append(rng.permutation(next_id + expand_labels(np.array(sizes))))
        next_id += len(sizes)
    return np.array([sum(sizes) for sizes in group_sizes]), np.concatenate(class_ids)


@given(GROUP_SIZES, st.integers(2, 6), st.integers(0, 99))
def test_each_group_is_in_one_half_and_one_fold(group_sizes, fold_count, seed):
    class_counts, groups = create_groups(group_sizes)
    selection_folds = make_selection_folds(class_counts, fold_count, seed, groups)
    test_folds = make_test_folds(class_counts, fold_count, seed, groups)
    held_out_rows = [fold.held_out_rows for fold in selection_folds + test_folds]
    assert sorted(np.concatenate(held_out_rows)) == list(range(len(groups)))
    assert sum(len(set(groups[rows])) for rows in held_out_rows) == len(set(groups))
    for train_rows, rows in selection_folds + test_folds:
        assert set(groups[train_rows]).isdisjoint(groups[rows])
        assert len(set(expand_labels(class_counts)[train_rows])) == len(class_counts)
    test_groups = {group for fold in test_folds for group in groups[fold.held_out_rows]}
    assert all(test_groups.isdisjoint(groups[fold.train_rows]) for fold in selection_folds)


@given(GROUP_SIZES, st.integers(1, 3), st.integers(1, 12), st.none() | st.integers(1, 60))
def test_no_query_has_a_near_duplicate_in_its_support(group_sizes, shot, query, pool_size):
    class_counts, groups = create_groups(group_sizes)
    shape = EpisodeShape(3, shot, min(query, class_counts.min() - shot))
    sampler = EpisodeSampler(class_counts, shape, 0, pool_size, groups)
    episodes = sampler.sample_episodes(RngStream.SCORING, range(10))
    labels = np.concatenate(make_episode_labels(shape))
    for classes, rows in zip(episodes.classes, episodes.rows, strict=True):
        support_groups, query_groups = np.split(groups[rows], [shape.way * shot])
        assert len(set(support_groups)) == len(support_groups)
        assert set(support_groups).isdisjoint(query_groups)
        assert (expand_labels(class_counts)[rows] == classes[labels]).all()


def test_queries_are_distinct_if_the_class_has_enough_groups():
    class_counts, groups = create_groups([[4] * 6] * 3)
    sampler = EpisodeSampler(class_counts, EpisodeShape(3, 2, 4), 0, groups=groups)
    for rows in sampler.sample_episodes(RngStream.SCORING, range(10)).rows:
        assert len(set(groups[rows])) == len(rows)


@pytest.mark.parametrize("pool_size", [None, 40])
def test_distinct_groups_do_not_change_the_episodes(pool_size):
    rows = [
        EpisodeSampler(np.full(6, 20), EpisodeShape(3, 2, 4), 0, pool_size, groups)
        .sample_episodes(RngStream.SCORING, range(10))
        .rows
        for groups in (None, np.arange(120))
    ]
    np.testing.assert_array_equal(*rows)


def test_class_with_no_more_groups_than_shots_is_rejected():
    class_counts, groups = create_groups([[10, 10], [7, 7, 7]])
    split = SimpleNamespace(name="val", classes=("cat", "dog"), counts=class_counts, groups=groups)
    options = {"way_option": "--way ", "query_option": "--query "}
    check_split_size(split, EpisodeShape(2, 1, 15), **options)
    with pytest.raises(UserError, match=r"3 distinct images.*: cat \(2\)\."):
        check_split_size(split, EpisodeShape(2, 2, 15), **options)
