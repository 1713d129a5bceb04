import numpy as np
import pytest

from pipeline.data.folds import expand_labels, make_full_folds
from pipeline.evaluation.confidence_intervals import compute_wilson_bounds
from pipeline.evaluation.image_review import compute_shot_curve
from pipeline.evaluation.nested_cross_validation import (
    NestedCandidate,
    compute_inner_losses,
    score_selection,
)
from pipeline.evaluation.scores import CrossValidationScore
from pipeline.evaluation.temperature_scaling import compute_calibrated_log_loss

COUNTS = np.array([8] * 5)
LABELS = expand_labels(COUNTS)
FOLDS = make_full_folds(COUNTS, 4, seed=0)


def create_classifier(rng, signal):
    """Return a nearest-mean classifier on new features, in which the classes are `signal` apart."""
    features = rng.normal(size=(len(LABELS), 5)) + signal * np.eye(5)[LABELS]

    def classify_rows(support_rows, query_rows):
        assert set(support_rows).isdisjoint(query_rows)
        means = [features[support_rows[LABELS[support_rows] == c]].mean(0) for c in range(5)]
        return -np.square(features[query_rows, None] - means).sum(2)

    return classify_rows


def score_candidate(classify_rows):
    outer_score = CrossValidationScore.from_folds(
        [classify_rows(*fold) for fold in FOLDS],
        FOLDS,
        tuple("abcde"),
        LABELS,
        np.arange(len(LABELS)),
    )
    return NestedCandidate(
        outer_score, compute_inner_losses(classify_rows, FOLDS, LABELS, "accuracy")
    )


def test_inner_losses_equal_separate_cross_validations_without_the_outer_fold():
    classify_rows = create_classifier(np.random.default_rng(0), signal=1.5)
    expected = []
    for outer in FOLDS:
        inner_rows = [fold.held_out_rows for fold in FOLDS if fold is not outer]
        scores = [classify_rows(np.setdiff1d(outer.train_rows, rows), rows) for rows in inner_rows]
        labels = LABELS[np.concatenate(inner_rows)]
        weights = np.full(len(labels), 1 / len(labels))
        expected.append(compute_calibrated_log_loss(np.concatenate(scores), labels, weights))
    actual = compute_inner_losses(classify_rows, FOLDS, LABELS, "accuracy")
    assert actual == pytest.approx(expected, rel=1e-3)


def test_selection_among_random_candidates_scores_chance():
    rng, best_scores, nested_scores = np.random.default_rng(0), [], []
    for _ in range(15):
        candidates = [score_candidate(create_classifier(rng, signal=0)) for _ in range(8)]
        best_scores.append(min((c.outer_score for c in candidates), key=lambda s: s.log_loss).mean)
        nested_scores.append(score_selection(candidates)[0].mean)
    assert np.mean(best_scores) > 25
    assert np.mean(nested_scores) == pytest.approx(20, abs=4)


def test_every_fold_selects_the_first_informative_candidate():
    rng = np.random.default_rng(0)
    random, informative = (score_candidate(create_classifier(rng, signal)) for signal in (0, 20))
    score, selected = score_selection([random, informative, informative])
    assert (score.mean, selected) == (100, [1] * 4)


def test_shot_curve_rises_to_the_cross_validation_score():
    classify_rows = create_classifier(np.random.default_rng(0), signal=2.5)
    curve = compute_shot_curve(classify_rows, FOLDS, LABELS, "balanced_accuracy")
    assert [point["shot"] for point in curve] == [1, 2, 3, 6]
    assert curve[0]["score"] + 5 < curve[-1]["score"]
    assert curve[-1]["score"] == pytest.approx(score_candidate(classify_rows).outer_score.mean)


def test_interval_counts_half_of_the_images():
    candidate = score_candidate(create_classifier(np.random.default_rng(0), signal=20))
    score, _ = score_selection([candidate])
    assert score.summarize()["interval"] == pytest.approx(compute_wilson_bounds(100, 20))
