from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.folds import (
    MIN_IMAGES_PER_CLASS,
    expand_labels,
    make_full_folds,
    make_selection_folds,
    make_test_folds,
)

CLASS_COUNTS = st.lists(st.integers(MIN_IMAGES_PER_CLASS, 12), min_size=2, max_size=9).map(np.array)


@given(CLASS_COUNTS, st.integers(2, 10), st.integers(0, 99))
def test_selection_and_test_folds_partition_the_rows(class_counts, fold_count, seed):
    selection_folds = make_selection_folds(class_counts, fold_count, seed)
    test_folds = make_test_folds(class_counts, fold_count, seed)
    row_count, labels = class_counts.sum(), expand_labels(class_counts)
    all_classes = set(range(len(class_counts)))

    selection_rows = {row for fold in selection_folds for rows in fold for row in rows}
    test_rows = [row for fold in test_folds for row in fold.held_out_rows]
    assert sorted([*selection_rows, *test_rows]) == list(range(row_count))
    assert set(labels[test_rows]) == all_classes

    for train_rows, held_out_rows in selection_folds + test_folds:
        assert len(held_out_rows) and set(train_rows).isdisjoint(held_out_rows)
        assert set(labels[train_rows]) == all_classes
    assert all(len(fold.train_rows) + len(fold.held_out_rows) == row_count for fold in test_folds)


@given(CLASS_COUNTS, st.integers(3, 10), st.integers(0, 99))
def test_full_folds_keep_groups_together_and_every_class_outside_any_two(counts, fold_count, seed):
    groups, labels = np.arange(counts.sum()).repeat(2), expand_labels(2 * counts)
    folds = make_full_folds(2 * counts, fold_count, seed, groups)
    assert sorted(row for fold in folds for row in fold.held_out_rows) == list(range(len(labels)))
    for first, second in combinations(folds, 2):
        assert set(groups[first.held_out_rows]).isdisjoint(groups[second.held_out_rows])
        assert set(labels[np.intersect1d(first.train_rows, second.train_rows)]) == set(labels)
