"""Nested cross-validation: the score of a selection among models that need no training.

For each outer fold, the candidate with the lowest cross-validated log loss on the other folds
classifies it. So no image is scored by a candidate that it helped to select.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.episodes import Indices
from pipeline.data.folds import Fold
from pipeline.evaluation.confidence_intervals import Values
from pipeline.evaluation.image_accuracy import compute_image_weights
from pipeline.evaluation.scores import CrossValidationScore
from pipeline.evaluation.temperature_scaling import compute_calibrated_log_loss
from pipeline.schemas.result import Metric

RowClassifier = Callable[[Indices, Indices], NDArray[np.float32]]
"""Maps support rows and query rows to log-probabilities [queries, classes]."""


class NestedCandidate(NamedTuple):
    """One configuration's results in the outer folds and in their inner cross-validations."""

    outer_score: CrossValidationScore
    inner_losses: Values
    """[folds]: the log loss of the cross-validation without each fold."""


def compute_inner_losses(
    classify: RowClassifier, folds: Sequence[Fold], labels: Indices, metric: Metric
) -> Values:
    """Return, for each fold, the calibrated log loss of a cross-validation over the other folds.

    Args:
        classify: The candidate.
        folds: At least three, which hold out each row once.
        labels: [rows].
        metric: Gives each image's weight.
    """
    scores = np.zeros((len(folds), len(labels), labels.max() + 1), np.float32)
    # A fit without two folds serves both: each is an inner fold where the other is the outer one.
    for first, second in combinations(range(len(folds)), 2):
        first_rows, second_rows = folds[first].held_out_rows, folds[second].held_out_rows
        support_rows = np.setdiff1d(folds[first].train_rows, second_rows)
        outputs = classify(support_rows, np.concatenate([first_rows, second_rows]))
        scores[second, first_rows], scores[first, second_rows] = np.split(
            outputs, [len(first_rows)]
        )
    losses = []
    for fold_scores, (rows, _) in zip(scores, folds, strict=True):
        weights = compute_image_weights(labels[rows], metric)
        losses.append(compute_calibrated_log_loss(fold_scores[rows], labels[rows], weights))
    return np.array(losses)


def score_selection(
    candidates: Sequence[NestedCandidate],
) -> tuple[CrossValidationScore, list[int]]:
    """Return the nested score, and the index of each fold's candidate. The first wins a tie."""
    selected = np.argmin([candidate.inner_losses for candidate in candidates], 0)
    template = candidates[0].outer_score
    indices = selected[template.fold_indices], np.arange(len(template.rows))
    outer_scores = [candidate.outer_score for candidate in candidates]
    score = replace(
        template,
        split_name="nested",
        accuracies=np.stack([score.accuracies for score in outer_scores])[indices],
        log_probabilities=np.stack([score.log_probabilities for score in outer_scores])[indices],
    )
    return score, selected.tolist()
