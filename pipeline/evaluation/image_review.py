"""What a closed set's out-of-fold predictions say about its images: errors, labels and amount."""

from collections.abc import Sequence

import numpy as np

from pipeline.data.episodes import Indices
from pipeline.data.folds import Fold
from pipeline.evaluation.image_accuracy import compute_image_weights
from pipeline.evaluation.nested_cross_validation import RowClassifier
from pipeline.evaluation.scores import CrossValidationScore
from pipeline.evaluation.temperature_scaling import compute_probabilities, fit_temperature
from pipeline.schemas.result import Metric, ShotScore, SuspectLabel

_MAX_SHOT_POINTS = 5
# Small collections repeat the subsampling until each point has about this many predictions.
_PREDICTIONS_PER_POINT, _MAX_REPEATS = 500, 5


def count_confusions(score: CrossValidationScore) -> list[list[int]]:
    """Return the nonzero cells of the confusion matrix, each as [true, predicted, count]."""
    pairs = np.stack([score.labels, score.log_probabilities.argmax(1)], 1)
    cells: list[list[int]] = np.column_stack(np.unique(pairs, axis=0, return_counts=True)).tolist()
    return cells


def find_suspect_labels(scores: Sequence[CrossValidationScore]) -> list[SuspectLabel]:
    """Return the misclassified images of `scores`, which have distinct rows, most suspect first."""
    suspects: list[SuspectLabel] = []
    for score in scores:
        # Each has its own temperature, because their models had different numbers of images.
        temperature = fit_temperature(score.log_probabilities, score.labels, len(score.labels))
        probabilities = compute_probabilities(score.log_probabilities, temperature)
        for row, label, values in zip(score.rows, score.labels, probabilities, strict=True):
            if (predicted := values.argmax()) != label:
                suspects.append(
                    {
                        "row": int(row),
                        "label": score.class_names[label],
                        "predicted": score.class_names[predicted],
                        "score": float(values[predicted] - values[label]),
                    }
                )
    return sorted(suspects, key=lambda suspect: -suspect["score"])


def compute_shot_curve(
    classify: RowClassifier, folds: Sequence[Fold], labels: Indices, metric: Metric
) -> list[ShotScore]:
    """Return the out-of-fold score with all support images, and as their limit per class halves.

    Args:
        classify: A model that needs no training.
        folds: The folds to score.
        labels: [rows].
        metric: The score to compute.
    """
    rng = np.random.default_rng(0)
    rows = np.concatenate([fold.held_out_rows for fold in folds])
    weights, class_count = compute_image_weights(labels[rows], metric), int(labels.max()) + 1
    max_shot = max(int(np.bincount(labels[fold.train_rows]).max()) for fold in folds)
    limits = sorted({-(-max_shot // 2**exponent) for exponent in range(_MAX_SHOT_POINTS)})
    repeat_count = min(_MAX_REPEATS, -(-_PREDICTIONS_PER_POINT // len(rows)))
    curve: list[ShotScore] = []
    for limit in limits:
        support_sizes: list[int] = []
        means = []
        for _ in range(1 if limit == max_shot else repeat_count):
            supports = [_sample_support(fold.train_rows, labels, limit, rng) for fold in folds]
            scores = [classify(s, f.held_out_rows) for s, f in zip(supports, folds, strict=True)]
            means.append(100 * weights @ (np.concatenate(scores).argmax(1) == labels[rows]))
            support_sizes += map(len, supports)
        shot = float(np.mean(support_sizes)) / class_count
        curve.append({"shot": shot, "score": float(np.mean(means))})
    return curve


def _sample_support(
    rows: Indices, labels: Indices, limit: int, rng: np.random.Generator
) -> Indices:
    """Return at most `limit` of the sorted `rows` of each class, sorted."""
    class_rows = np.split(rows, np.bincount(labels[rows]).cumsum()[:-1])
    return np.sort(np.concatenate([rng.permutation(part)[:limit] for part in class_rows]))
