"""Balanced accuracy and the intervals of a closed set."""

import numpy as np
import pytest
from scipy.stats import binomtest

from pipeline.data.folds import expand_labels
from pipeline.evaluation.image_accuracy import summarize_image_accuracy
from pipeline.evaluation.scores import CrossValidationScore, compare_scores


def summarize_accuracy(is_correct, labels, groups=None, metric="balanced_accuracy"):
    groups = np.arange(len(labels)) if groups is None else groups
    return summarize_image_accuracy(100.0 * is_correct, labels, groups, metric)


def create_score(is_correct, labels, groups=None):
    rows = np.arange(len(labels))
    return CrossValidationScore(
        split_name="held-out",
        class_names=(),
        accuracies=100.0 * is_correct,
        rows=rows,
        labels=labels,
        groups=rows if groups is None else groups,
        log_probabilities=np.zeros((len(labels), labels.max() + 1)),
        fold_indices=np.arange(len(labels)) % 4,
        shot=1,
        metric="balanced_accuracy",
    )


def test_predicting_the_largest_class_scores_chance():
    labels = expand_labels(np.array([190, 5, 5]))
    summary = summarize_accuracy(labels == 0, labels)
    assert summary["accuracy"] == pytest.approx(95)
    assert summary["balanced_accuracy"] == pytest.approx(100 / 3)
    low, high = summary["interval"]
    assert low < 20 and high > 50


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize("correct_count", [0, 31, 55, 60])
def test_equal_class_sizes_give_scipys_wilson_interval(metric, correct_count):
    labels = expand_labels(np.full(4, 15))
    is_correct = np.random.default_rng(0).permutation(60) < correct_count
    expected = 100 * np.array(binomtest(correct_count, 60).proportion_ci(method="wilson"))
    assert summarize_accuracy(is_correct, labels, metric=metric)["interval"] == pytest.approx(
        expected, abs=0.1
    )


@pytest.mark.parametrize(
    ("class_counts", "recalls"),
    [
        ([95, 2, 2], [0.9, 0.1, 0.1]),
        ([95, 5, 5], [0.99, 0.5, 0.5]),
        ([100] * 5 + [2], [1] * 5 + [0.5]),
        ([100] * 5 + [4] * 5, [1] * 5 + [0.5] * 5),
        ([1] * 12, [0.5] * 12),
        ([30, 10, 5], [0.95, 0.9, 0.8]),
    ],
)
def test_balanced_interval_has_nominal_coverage(class_counts, recalls):
    rng, labels = np.random.default_rng(0), expand_labels(np.array(class_counts))
    samples = rng.random((300, len(labels))) < np.array(recalls)[labels]
    intervals = np.array(
        [summarize_accuracy(is_correct, labels)["interval"] for is_correct in samples]
    )
    true_value = 100 * np.mean(recalls)
    assert np.mean((intervals[:, 0] <= true_value) & (true_value <= intervals[:, 1])) > 0.92


def test_copies_do_not_narrow_any_interval():
    rng, labels = np.random.default_rng(0), expand_labels(np.array([20, 6, 4]))
    first, second = rng.random((2, len(labels))) < 0.7
    groups = np.arange(len(labels)).repeat(3)
    scores = [create_score(is_correct, labels) for is_correct in (first, second)]
    copied = [
        create_score(is_correct[groups], labels[groups], groups) for is_correct in (first, second)
    ]
    for key in ("ci95", "balanced_ci95", "interval", "groups"):
        assert copied[0].summarize()[key] == pytest.approx(scores[0].summarize()[key])
    expected_ci95 = compare_scores(scores[:1], scores[1:])["ci95"]
    assert compare_scores(copied[:1], copied[1:])["ci95"] == pytest.approx(expected_ci95)


def test_selection_and_paired_difference_weight_classes_equally():
    labels = expand_labels(np.array([90, 10]))
    majority = create_score(labels == 0, labels)
    both_classes = create_score(np.arange(100) >= 18, labels)
    assert (majority.mean, both_classes.mean) == pytest.approx((50, 90))
    assert compare_scores([both_classes], [majority])["mean"] == pytest.approx(40)
    record = both_classes.to_validation_episodes("digest")
    assert np.dot(record["weights"], record["accuracies"]) == pytest.approx(90)


@pytest.mark.parametrize("class_counts", [[95, 2, 2], [20, 20, 20]])
def test_equally_good_models_rarely_differ_significantly(class_counts):
    rng, labels = np.random.default_rng(0), expand_labels(np.array(class_counts))
    verdicts = [
        compare_scores([create_score(first, labels)], [create_score(second, labels)])["verdict"]
        for first, second in rng.random((400, 2, len(labels))) < 0.6
    ]
    assert verdicts.count("within_noise") > 0.92 * len(verdicts)
